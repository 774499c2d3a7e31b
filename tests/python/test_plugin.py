"""A back end that is built outside the library, and loaded by its name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "examples" / "backend" / "naive.c"
PROGRAM = """
from tinsmith import CustomKernel, Tensor
doubled = Tensor([1.0, 2.0]) * 2
print(doubled.device, doubled.tolist())
try:
    CustomKernel("empty", source={"NAIVE": "text"})(Tensor.empty(1)).realize()
except NotImplementedError as error:
    print(error)
"""


def build_plugin(source, folder):
    """Returns the environment that runs on it."""
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run(
        [*compiler, "-shared", "-fPIC", source, "-I", ROOT / "include", "-o", folder / "libtinsmith_naive.so"],
        check=True,
    )
    return {**os.environ, "DEV": "NAIVE", "LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="module")
def on_the_plugin(tmp_path_factory):
    return build_plugin(SOURCE, tmp_path_factory.mktemp("plugin"))


def test_python_gets_its_results_and_its_errors(on_the_plugin):
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=on_the_plugin, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["NAIVE [2.0, 4.0]", "NAIVE takes no source text"], result.stderr


def test_it_passes_the_conformance_suite(on_the_plugin, built):
    environment = {**on_the_plugin, "ONLY": "device", "PROGRAMS": "100"}
    result = subprocess.run([built("test_random_programs")], env=environment, capture_output=True, text=True)
    assert (result.returncode, "[       OK ] device" in result.stdout) == (0, True), result.stdout + result.stderr


def test_the_suite_finds_a_wrong_op_and_shrinks_the_program(built, tmp_path):
    wrong = SOURCE.read_text().replace("evaluate(expr->op,", "evaluate(expr->op == TIN_OP_MAX ? TIN_OP_ADD : expr->op,")
    (tmp_path / "wrong.c").write_text(wrong)
    environment = build_plugin(tmp_path / "wrong.c", tmp_path) | {"ONLY": "device", "PROGRAMS": "100"}
    result = subprocess.run([built("test_random_programs")], env=environment, capture_output=True, text=True)
    reports = result.stderr.split("Shrunk, it is:")[1:]
    assert result.returncode != 0 and reports
    assert all(re.search("MAX|RELU", report) for report in reports), result.stderr
    assert min(len(re.findall(r"^t\d+ = ", report, re.MULTILINE)) for report in reports) <= 3, result.stderr
