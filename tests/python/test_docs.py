"""The manual against the product: its examples run and print what it shows, and what it names exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    """Each block of code, and the block of text after it, which is its output."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    found = re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def output_of(command, folder):
    paths = [os.path.abspath(path) for path in os.getenv("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"DEV": "CPU", "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


@pytest.mark.parametrize("page", ["README.md", "docs/c.md"])
def test_c_examples(page, built, tmp_path):
    for source, shown in examples(page, "c"):
        (tmp_path / "main.c").write_text(source)
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-Wl,-rpath,{built('')}"]
        subprocess.run(["cc", *flags, "main.c", built("libtinsmith.so")], cwd=tmp_path, check=True)
        assert output_of(["./a.out"], tmp_path) == shown


@pytest.mark.parametrize(
    "page",
    [
        "docs/control.md",
        "README.md",
        "docs/python.md",
        "docs/training.md",
        "docs/semantics.md",
        "docs/numerics.md",
        "docs/signals.md",
        "docs/custom-kernels.md",
        "docs/parallel.md",
    ],
)
def test_python_examples(page, tmp_path):
    sources, outputs = zip(*examples(page, "python"))
    (tmp_path / "page.py").write_text("\n".join(sources))
    printed = output_of([sys.executable, "page.py"], tmp_path)
    assert printed == "".join(outputs) or not any(outputs)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_paths_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
        for path in re.findall(r"`((?:src|include|python|examples|tests|tools|bench)/[\w./*-]*)`", text):
            assert any(ROOT.glob(path.rstrip("/"))), f"{page.name}: {path}"


def test_every_page_is_in_the_readme():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_c_name_is_in_a_header():
    def names(files):
        return {name for file in files for name in re.findall(r"\btin_[a-z]\w*|\bTIN_\w+", file.read_text())}

    assert names(PAGES) - names(ROOT.glob("include/tinsmith/**/*.h")) == set()
