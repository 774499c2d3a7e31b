"""Between text and tokens: the tokenizer, the chat template and the tokens that end an answer."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .loading import read_json, require

CONTROL, USER_DEFINED = 3, 4  # GGUF's kinds of token
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN_KINDS = ("qwen2", "deepseek-r1-qwen")
# For each kind of tokenizer that a GGUF file names, the patterns that cut text into words, one after another.
WORD_PATTERNS = {
    "gpt-2": [GPT2_WORDS],
    "default": [r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"],
    "smollm": [r"\p{N}", GPT2_WORDS],
    "llama-bpe": [WORDS % r"\p{N}{1,3}"],
    **{kind: [WORDS % r"\p{N}"] for kind in QWEN_KINDS},
}
# Many GGUF files name only one of the tokens with which their model ends a turn.
STOP_TEXTS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
# What templates call each special token, and what GGUF does, misspelling and all.
NAMED_TOKENS = {f"{role}_token": f"{role}_token_id" for role in ("bos", "eos", "cls", "mask")} | {
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",
    "pad_token": "padding_token_id",
}


def render_chat(template: str, **variables: Any) -> str:
    """Runs a chat template with what `transformers` gives one."""
    from jinja2 import TemplateError
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes from the model's file

    class Generation(Extension):
        """A block that marks the model's own words for training, and prints them as they are."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, ensure_ascii=False, **rest: json.dumps(
        x, ensure_ascii=ensure_ascii, **rest
    )
    helpers = {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    try:
        return environment.from_string(template).render(tools=None, documents=None, **helpers, **variables)
    except TemplateError as error:
        raise ValueError(f"the chat template failed: {error}") from None


@dataclass
class Vocabulary:
    tokenizer: Tokenizer
    stop_tokens: set[int]
    template: str | None
    named_tokens: dict[str, str] = field(default_factory=dict)  # under "bos_token" and the like
    add_start: bool = False  # for a tokenizer that does not do so itself

    def encode(self, text: str) -> list[int]:
        """The tokens of text that the model is to continue."""
        return self.tokenizer.encode(self.named_tokens.get("bos_token", "") + text if self.add_start else text).ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """The tokens of a conversation, ready for the model's turn."""
        text = render_chat(self.template or "", messages=messages, add_generation_prompt=True, **self.named_tokens)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` as they come. A character that spans several tokens waits until it is whole."""
        shown = prompt
        waiting: list[int] = []

        def new_text() -> str:  # a token's spacing depends on what it follows
            return self.tokenizer.decode(shown + waiting)[len(self.tokenizer.decode(shown)) :]

        for token in tokens:
            waiting.append(token)
            if not (text := new_text()).endswith("\ufffd"):
                yield text
                shown, waiting = waiting, []
        if waiting:
            yield new_text()


def read_tokenizer(path: Path) -> Tokenizer:
    text = path.read_text("utf-8-sig")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the package raises nothing narrower
        raise ValueError(f"{path}: {error}") from None
    # A tokenizer that was saved after training remembers the length of the training's batches.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def from_folder(folder: Path) -> Vocabulary:
    settings: dict[str, Any] = {}
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        settings |= read_json(folder / name) if (folder / name).exists() else {}
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8-sig")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")

    stops = settings.get("eos_token_id")
    tokenizer = read_tokenizer(folder / "tokenizer.json")
    for number, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([AddedToken(**token)])
            if tokenizer.token_to_id(token["content"]) != int(number):
                raise ValueError(f"{folder}: the added token {token['content']} does not follow those before it")
    if "added_tokens_decoder" not in settings and (folder / "special_tokens_map.json").exists():
        settings |= read_json(folder / "special_tokens_map.json")

    stop_tokens = set(stops if isinstance(stops, list) else [] if stops is None else [stops])
    named = {name: settings[name] for name in NAMED_TOKENS if settings.get(name)}
    texts = {name: token["content"] if isinstance(token, dict) else token for name, token in named.items()}
    return Vocabulary(tokenizer, stop_tokens, template, texts)


def byte_level_tokenizer(ids: dict[str, int], settings: dict[str, Any]) -> Tokenizer:
    require(settings, pre=tuple(WORD_PATTERNS))
    kind = settings.get("pre", "gpt-2")
    merges = [tuple(merge.split(" ")) for merge in settings["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=kind == "llama-bpe"))
    if kind in QWEN_KINDS:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in WORD_PATTERNS[kind]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece_tokenizer(ids: dict[str, int], settings: dict[str, Any]) -> Tokenizer:
    """SentencePiece lists no merges: it joins whichever two neighbours make the token with the best score."""
    by_score = sorted(ids, key=lambda token: -settings["scores"][ids[token]])
    splits = ((token[:cut], token[cut:]) for token in by_score for cut in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if settings.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def from_gguf(metadata: dict[str, Any]) -> Vocabulary:
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    require(settings, model=("gpt2", "llama"))
    tokens = settings["tokens"]
    ids = {token: number for number, token in enumerate(tokens)}
    is_sentencepiece = settings["model"] == "llama"
    tokenizer = (sentencepiece_tokenizer if is_sentencepiece else byte_level_tokenizer)(ids, settings)
    kinds = zip(tokens, settings.get("token_type", []))
    whole = [(token, kind) for token, kind in kinds if kind in (CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=kind == CONTROL) for token, kind in whole])

    stops = {settings[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in settings}
    stops |= {ids[text] for text in STOP_TEXTS if text in ids}
    named = {
        name: tokens[settings[key]] for name, key in NAMED_TOKENS.items() if settings.get(key, -1) in range(len(tokens))
    }
    add_start = settings.get("add_bos_token", is_sentencepiece or settings.get("pre") == "llama-bpe")
    return Vocabulary(tokenizer, stops, metadata.get("tokenizer.chat_template"), named, add_start)


def load_vocabulary(path: Path, metadata: dict[str, Any]) -> Vocabulary:
    try:
        return from_folder(path) if path.is_dir() else from_gguf(metadata)
    except KeyError as error:
        raise ValueError(f"{path}: the tokenizer's settings lack {error}") from None
