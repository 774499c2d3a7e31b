"""Small tokenizers of each family, trained on random text, and GGUF files of their vocabularies."""

import json
import runpy
from functools import cache
from pathlib import Path

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

comparison = runpy.run_path(str(Path(__file__).parents[2] / "tools/compare_tokenizers.py"))
random_texts, differences = comparison["random_texts"], comparison["differences"]

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LLAMA_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
START = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def trained(model, trainer, alphabet=(), options=None, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    options = {"initial_alphabet": list(alphabet)} | (options or {}) if alphabet or options else {}
    training = trainer(vocab_size=700, special_tokens=SPECIAL, show_progress=False, **options)
    tokenizer.train_from_iterator(["".join(c for c in text if c < "\u0500") for text in random_texts(7, 300)], training)
    return tokenizer


def with_byte_tokens(tokenizer):
    description = json.loads(tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary += [[token, 0.0] for token in BYTES]
    else:
        vocabulary |= {token: len(vocabulary) + byte for byte, token in enumerate(BYTES)}
    description["model"]["byte_fallback"] = True
    return Tokenizer.from_str(json.dumps(description))


def byte_level(model, *splits, **parts):
    spelled = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    cuts = pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(each), "isolated") for each in splits), spelled])
    return trained(
        model, trainers.BpeTrainer, spelled.alphabet(), pre_tokenizer=cuts, decoder=decoders.ByteLevel(), **parts
    )


def sentencepiece(**parts):
    model, words = models.BPE(unk_token="<unk>", fuse_unk=True), pre_tokenizers.Metaspace()
    tokenizer = with_byte_tokens(trained(model, trainers.BpeTrainer, pre_tokenizer=words, post_processor=START))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.pre_tokenizer, tokenizer.normalizer = parts.get("pre_tokenizer"), parts.get("normalizer")
    return tokenizer


def unigram():
    return trained(
        models.Unigram(),
        trainers.UnigramTrainer,
        options={"unk_token": "<unk>"},
        pre_tokenizer=pre_tokenizers.Metaspace(),
        post_processor=processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)]),
        decoder=decoders.Metaspace(),
    )


def bert(lowercase):
    return trained(
        models.WordPiece(unk_token="<unk>"),
        trainers.WordPieceTrainer,
        normalizer=normalizers.BertNormalizer(lowercase=lowercase),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        post_processor=processors.BertProcessing(("</s>", 2), ("<s>", 1)),
        decoder=decoders.WordPiece(),
    )


def with_added_tokens(tokenizer):
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens([AddedToken("Tin", single_word=True), AddedToken("  ", normalized=False), "Cups of", "cup"])
    tokenizer.add_special_tokens(
        [AddedToken("<mask>", lstrip=True), AddedToken("<|end|>", rstrip=True, normalized=True)]
    )
    return tokenizer


FAMILIES = {
    "gpt2": lambda: byte_level(models.BPE()),
    "llama3": lambda: byte_level(models.BPE(ignore_merges=True), LLAMA_WORDS, post_processor=START),
    "qwen2": lambda: byte_level(models.BPE(), LLAMA_WORDS.replace("{1,3}", ""), normalizer=normalizers.NFC()),
    "added tokens": lambda: with_added_tokens(byte_level(models.BPE())),
    "llama2": lambda: sentencepiece(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "mistral": lambda: sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "word ends": lambda: trained(
        models.BPE(unk_token="<unk>", end_of_word_suffix="</w>", continuing_subword_prefix="@"),
        trainers.BpeTrainer,
        options={"end_of_word_suffix": "</w>", "continuing_subword_prefix": "@"},
        pre_tokenizer=pre_tokenizers.Whitespace(),
        decoder=decoders.BPEDecoder(),
    ),
    "unigram": unigram,
    "unigram with bytes": lambda: with_byte_tokens(unigram()),
    "bert": lambda: bert(lowercase=True),
    "cased bert": lambda: bert(lowercase=False),
    "words": lambda: trained(
        models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer, pre_tokenizer=pre_tokenizers.WhitespaceSplit()
    ),
}


@cache
def description_of(family):
    return FAMILIES[family]().to_str()


def small_tokenizer(family="gpt2"):
    return Tokenizer.from_str(description_of(family))


def save_folder(folder, tokenizer, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | settings))
    return folder


def write_vocabulary(path, architecture="llama", **settings):
    """A GGUF file with no tensors. The settings are those under tokenizer.ggml."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        add = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}.get(type(value), writer.add_array)
        add("tokenizer.chat_template" if key == "chat_template" else f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
