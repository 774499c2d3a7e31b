"""Between text and tokens: the tokenizer, the chat template and the tokens that end an answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .loading import read_json, require

CONTROL, USER_DEFINED = 3, 4  # GGUF's kinds of token
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORD_PATTERNS = {"llama-bpe": WORDS % r"\p{N}{1,3}", "qwen2": WORDS % r"\p{N}"}


@dataclass
class Vocabulary:
    tokenizer: Tokenizer
    stop_tokens: set[int]
    template: str | None
    start_text: str = ""
    end_text: str = ""
    add_start: bool = False  # for a tokenizer that does not do so itself

    def encode(self, text: str) -> list[int]:
        """The tokens of text that the model is to continue."""
        return self.tokenizer.encode(self.start_text + text if self.add_start else text).ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """The tokens of a conversation, ready for the model's turn."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes from the model's file

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            text = environment.from_string(self.template or "").render(
                messages=messages,
                add_generation_prompt=True,
                bos_token=self.start_text,
                eos_token=self.end_text,
                raise_exception=refuse,
                strftime_now=datetime.now().strftime,
            )
        except TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from None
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

    def text_of(name: str) -> str:
        token = settings.get(name) or ""
        return token["content"] if isinstance(token, dict) else token

    stops = settings.get("eos_token_id")
    tokenizer = read_tokenizer(folder / "tokenizer.json")
    stop_tokens = set(stops if isinstance(stops, list) else [] if stops is None else [stops])
    return Vocabulary(tokenizer, stop_tokens, template, text_of("bos_token"), text_of("eos_token"))


def byte_level_tokenizer(ids: dict[str, int], settings: dict[str, Any]) -> Tokenizer:
    require(settings, pre=("gpt-2", "default", "smollm", *WORD_PATTERNS))
    kind = settings.get("pre", "gpt-2")
    merges = [tuple(merge.split(" ")) for merge in settings["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=kind == "llama-bpe"))
    stages = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in WORD_PATTERNS)]
    if kind in WORD_PATTERNS:
        stages.insert(0, pre_tokenizers.Split(Regex(WORD_PATTERNS[kind]), "isolated"))
    if kind == "smollm":
        stages.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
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

    stops = {settings[key] for key in ("eos_token_id", "eot_token_id") if key in settings}
    start, end = (tokens[settings[key]] if key in settings else "" for key in ("bos_token_id", "eos_token_id"))
    add_start = settings.get("add_bos_token", is_sentencepiece or settings.get("pre") == "llama-bpe")
    return Vocabulary(tokenizer, stops, metadata.get("tokenizer.chat_template"), start, end, add_start)


def load_vocabulary(path: Path, metadata: dict[str, Any]) -> Vocabulary:
    try:
        return from_folder(path) if path.is_dir() else from_gguf(metadata)
    except KeyError as error:
        raise ValueError(f"{path}: the tokenizer's settings lack {error}") from None
