"""Prints the lines of the given requirements files that this environment does not meet.

A line is `name` or `name==version`. Asking pip takes seconds, and this runs before every `make test`.
"""

import sys
from importlib import metadata
from pathlib import Path


def is_met(requirement: str) -> bool:
    name, _, version = requirement.partition("==")
    try:
        return version in ("", metadata.version(name))
    except metadata.PackageNotFoundError:
        return False


for path in sys.argv[1:]:
    for requirement in Path(path).read_text().split():
        if not is_met(requirement):
            print(requirement)
