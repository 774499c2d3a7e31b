"""Generates the extension's glue and type stubs from C headers. The build runs this."""

import argparse
import sys
from pathlib import Path

from glue import glue_text, result_code, symbol
from headers import HeaderError, read_entry, read_enums, read_functions
from matching import Match, match
from stubs import stub_text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glue", type=Path, required=True)
    parser.add_argument("--stub", type=Path, required=True)
    parser.add_argument("--strict", action="store_true", help="fail on a bad @python line, instead of skipping it")
    parser.add_argument("headers", type=Path, nargs="+")
    options = parser.parse_args()

    texts = {path: path.read_text(encoding="utf-8") for path in options.headers}
    enums = read_enums("".join(texts.values()))
    matches: dict[str, Match] = {}
    skipped = 0
    for path, text in texts.items():
        for function in read_functions(text):
            for line in function.lines:
                try:
                    found = match(read_entry(function, line), enums)
                    result_code(found, enums)
                    if matches.setdefault(symbol(found.entry), found) is not found:
                        raise HeaderError("that name is taken")
                except HeaderError as error:
                    print(f"{path}: warning: skipping `@python {line}`: {error}", file=sys.stderr)
                    skipped += 1
    if skipped and options.strict:
        return 1

    includes = [path.as_posix() for path, text in texts.items() if "@python" in text]
    options.glue.write_text(glue_text(list(matches.values()), enums, includes), encoding="utf-8")
    options.stub.write_text(stub_text(list(matches.values()), enums), encoding="utf-8")
    return 0


sys.exit(main())
