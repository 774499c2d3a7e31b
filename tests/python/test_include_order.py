"""Each folder of src/ includes only what the table in docs/architecture.md allows it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ROWS = re.findall(r"^\| src/(\w+)/ \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
# A row names whole folders, or in backquotes single headers.
ALLOWED = {folder: set(re.findall(r"[\w/.]+", cell)) for folder, cell in ROWS}


def includes(folder):
    """The headers of other folders that one includes, each with a file that does."""
    return {
        header: path.relative_to(ROOT)
        for path in (ROOT / "src" / folder).rglob("*.[ch]")
        for header in re.findall(r'^#include "(\w+/.*)"', path.read_text(), re.MULTILINE)
        if header.split("/")[0] not in (folder, "tinsmith")
    }


def usable_folders(folder):
    named = ALLOWED[folder] & ALLOWED.keys()
    return named.union(*map(usable_folders, named))


def test_the_table_has_every_folder_below_those_that_it_uses():
    order = [folder for folder, _ in ROWS]
    assert sorted(order) == sorted(path.name for path in (ROOT / "src").iterdir())
    for i, folder in enumerate(order):
        assert ALLOWED[folder] & set(order[i:]) == set(), folder


def test_includes_follow_the_table():
    for folder, allowed in ALLOWED.items():
        usable = usable_folders(folder)
        beyond = {header: path for header, path in includes(folder).items() if header.split("/")[0] not in usable}
        assert {header: path for header, path in beyond.items() if header not in allowed} == {}
        assert allowed - ALLOWED.keys() <= beyond.keys(), f"{folder} no longer needs an exception"
