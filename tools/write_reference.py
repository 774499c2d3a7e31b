"""Prints the reference of the C API, docs/c-api.md, from the public headers. `make format` updates that page."""

import re
from collections.abc import Iterator
from pathlib import Path

HEADERS = Path(__file__).resolve().parents[1] / "include/tinsmith"
FIRST = ["core.h", "dtype.h", "dim.h", "tensor.h", "primitives.h"]
# A comment at the margin, or else a run of lines up to the next such comment.
PIECE = re.compile(r"^/\*.*?\*/\n|(?:^(?!/\*)[^\n]*\n)+", re.MULTILINE | re.DOTALL)


def prose(comment: str) -> str:
    text = re.sub(r"^ \* ?", "", comment.strip().removeprefix("/*").removesuffix("*/").lstrip("*"), flags=re.MULTILINE)
    lines = text.partition("@python")[0].strip().splitlines()
    if any(re.search(r"\S   +\S", line) for line in lines):  # a table
        return "\n".join(["```", *lines, "```"])
    return "\n".join(re.sub(r"(`.*?`)|([*<])", lambda m: m[1] or "\\" + m[2], line.strip()) for line in lines)


def paragraphs(header: Path) -> Iterator[str]:
    yield f"## {header.relative_to(HEADERS)}"
    text = re.sub(r"^#ifndef (\w+)\n#define \1\n|^#include .*\n|#endif\n\Z", "", header.read_text(), flags=re.MULTILINE)
    description = ""  # of the next declarations, which it follows on the page
    for piece in PIECE.findall(text):
        if piece.startswith("/**"):
            description = prose(piece)
        elif piece.startswith("/*"):
            yield prose(piece)
        elif piece.strip():
            code = re.sub(r"^TIN_API |^ {8}(?= {8})", "", piece.strip(), flags=re.MULTILINE)
            yield f"```c\n{code}\n```\n{description}".strip()
            description = ""


headers = [HEADERS / name for name in FIRST] + sorted(path for path in HEADERS.glob("*.h") if path.name not in FIRST)
headers += sorted(HEADERS.glob("models/*.h"))
print("# The C API\n\nMade from the headers in `include/tinsmith/`: change those, then run `make format`.\n")
names = [header.relative_to(HEADERS).as_posix() for header in headers]
print(" · ".join(f"[{name}](#{re.sub('[/.]', '', name)})" for name in names))
for header in headers:
    print("", "\n\n".join(paragraphs(header)), sep="\n")
