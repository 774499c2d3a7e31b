"""Writes src/models/text/unicode_tables.c, by asking the installed `tokenizers` package about every character.

python tools/unicode_tables.py && make format
"""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

OLDEST_SYSTEM = "14.0.0"  # the Unicode of PCRE2 10.40, utf8proc 2.7 and Python 3.11
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Cf".split()
CODES = {*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)}  # the rest is empty or private
TEXT = "".join(map(chr, sorted(CODES)))
CHUNKS = [TEXT[start : start + 2000] for start in range(0, len(TEXT), 2000)]


def removed_by(normalizer: normalizers.Normalizer) -> set[int]:
    return CODES - {ord(character) for chunk in CHUNKS for character in normalizer.normalize_str(chunk)}


def having(name: str) -> set[int]:
    return removed_by(normalizers.Replace(Regex(rf"\p{{{name}}}"), ""))


def split_off_by(splitter: pre_tokenizers.PreTokenizer) -> set[int]:
    return {code for code in CODES if len(splitter.pre_tokenize_str(f"a{chr(code)}")) == 2}


def not_normalized() -> set[int]:
    """Where the package's normal forms are older than Python's, with the parts that it would not compose."""
    form, codes = normalizers.NFKD(), set()
    for code in CODES:
        for probe in (f"\u0345{chr(code)}", f"{chr(code)}\u0334"):  # the highest combining class, and the lowest
            if form.normalize_str(probe) != unicodedata.normalize("NFKD", probe):
                codes |= {code, *map(ord, unicodedata.normalize("NFD", chr(code)))}
    return codes


def runs(codes: Iterable[int]) -> list[list[int]]:
    found: list[list[int]] = []
    for code in sorted(codes):
        if found and found[-1][1] == code - 1:
            found[-1][1] = code
        else:
            found.append([code, code])
    return found


def spell(rows: list[list[int]]) -> str:
    return ", ".join("{" + ", ".join(map(hex, row)) + "}" for row in rows)


def main() -> None:
    if unicodedata.unidata_version != OLDEST_SYSTEM:
        sys.exit(f"This needs a Python with Unicode {OLDEST_SYSTEM}, such as 3.11.")
    recent = {code for code in CODES if unicodedata.category(chr(code)) == "Cn"}
    strips, lowers = normalizers.BertNormalizer(False, False, True, False), normalizers.Lowercase()
    classes = {name: codes for name in [*CATEGORIES, "Han"] if (codes := having(name) & recent)}
    classes |= {
        "own_accent": {code for code in CODES if not strips.normalize_str(chr(code))},
        "own_control": removed_by(normalizers.BertNormalizer(True, False, False, False)) - {0x20},
        "own_digit": split_off_by(pre_tokenizers.Digits(individual_digits=True)),
        "own_mark": removed_by(normalizers.StripAccents()),
        "own_punctuation": split_off_by(pre_tokenizers.Punctuation()),
    }
    classes["own_control"] -= having("Z") | {0x9, 0xA, 0xD}  # which become spaces
    late = runs(not_normalized() | (recent - having("Cn")))
    cases = [[code, ord(lower)] for code in sorted(recent) if (lower := lowers.normalize_str(chr(code))) != chr(code)]

    rows = [
        f'{{"{name}", {len(runs(codes))}, (const tn_code_range[]){{{spell(runs(codes))}}}}},'
        for name, codes in classes.items()
    ]
    lines = [
        f"/* Written by tools/unicode_tables.py, from the behaviour of tokenizers {tokenizers.__version__}. */",
        '#include "models/text/unicode_tables.h"\n',
        "const tn_code_class tn_code_classes[] = {", *rows, "{0}};\n",
        f'const tn_code_class tn_not_normalized = {{"", {len(late)}, (const tn_code_range[]){{{spell(late)}}}}};\n',
        f"const tn_case_pair tn_recent_cases[] = {{{spell(cases)}, {{0}}}};\n",
    ]  # fmt: skip
    (Path(__file__).parents[1] / "src/models/text/unicode_tables.c").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
