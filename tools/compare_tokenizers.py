"""Holds Tinsmith's tokenizer to the `tokenizers` package on published models, with seeded random text.

Usage: python tools/compare_tokenizers.py [--texts N] [NAME_OR_FOLDER...]
"""

import argparse
import random
import sys
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import tokenizers

from tinsmith import llm

MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-multilingual-cased",
]
WORDS = """the tin cups of Cornwall It's I'M we'll don't n't do not 2026 3.14159 1,000,000 x_1 (a+b)=c; #include ##ing
    naïve café Straße İstanbul ΟΔΟΣ ǅ ﬁne ½ ² Ⅷ Ⓐ \uff21\uff42\uff43 ｶﾞ 日本語 中文 한국어 русский العربية हिन्दी ไทย
    \u1112\u1161\u11ab \uac00\u11a7 ▁ Ġ e\u0301 a\u0323\u0307 q\u0307\u0323 \u212b '\u017f 😀 👩\u200d💻 🇸🇪 ✌\ufe0f
    . , ! ? ' ... -- < | >""".split()
SPACES = [" "] * 12 + ["", "", "  ", "   ", "\n", "\n\n", "\r\n", "\t", " \n ", *"\0\x0b\x1c\x85\xa0\xad\u180e\u200b"]
SPACES += [*"\u2028\u3000\ufeff\ufffd"]


def random_texts(seed: int, count: int, extra_words: Sequence[str] = ()) -> Iterator[str]:
    draw = random.Random(seed)

    def word() -> str:
        if draw.random() < 0.7:
            return draw.choice(extra_words if extra_words and draw.random() < 0.15 else WORDS)
        start = draw.randrange(draw.choice([0x80, 0x400, 0x3400, 0x10000, 0x21000]))
        codes = [start + draw.randrange(48) for _ in range(draw.randint(1, 6))]
        return "".join(chr(code) for code in codes if not 0xD800 <= code < 0xE000)

    for _ in range(count):
        yield "".join(word() if draw.random() < 0.55 else draw.choice(SPACES) for _ in range(draw.randrange(24)))


def differences(ours: llm.Tokenizer, theirs: Any, count: int) -> Iterator[str]:
    """Encodes random texts, and decodes their tokens and random ones."""
    draw = random.Random(1)
    added = [token.content for token in theirs.get_added_tokens_decoder().values()]
    for text in random_texts(0, count, added):
        wanted = theirs.encode(text).ids
        if (found := ours.encode(text)) != wanted:
            yield f"{text!a} has the tokens {found}, not {wanted}"
        for tokens in (wanted, draw.choices(range(len(ours)), k=6)):
            for skips in (False, True):
                if (spelled := ours.decode(tokens, skips)) != theirs.decode(tokens, skips):
                    yield f"{tokens} has the text {spelled!a}, not {theirs.decode(tokens, skips)!a}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=5000)
    options = parser.parse_args()
    long_text, failed = " ".join(random_texts(2, 20000)), False
    for name in options.models:
        path = llm.locate(name, weights=False) / "tokenizer.json"
        ours, theirs = llm.load_tokenizer(path), tokenizers.Tokenizer.from_file(str(path))
        theirs.no_truncation()
        theirs.no_padding()
        found = list(differences(ours, theirs, options.texts))
        start, our_tokens, middle = perf_counter(), ours.encode(long_text), perf_counter()
        their_encoding, end = theirs.encode(long_text), perf_counter()
        found += ["the long text has other tokens"] * (our_tokens != their_encoding.ids)
        megabytes = len(long_text.encode()) / 1e6
        speeds = f"{megabytes / (middle - start):.1f} MB/s, beside {megabytes / (end - middle):.1f}"
        print(f"{name}: {len(found)} differences in {options.texts} texts; {speeds}", *found[:3], sep="\n  ")
        failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
