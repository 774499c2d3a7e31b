"""A back end that is built outside the library, and loaded by its name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
from tinsmith import CustomKernel, Tensor
doubled = Tensor([1.0, 2.0]) * 2
print(doubled.device, doubled.tolist())
try:
    CustomKernel("empty", source={"NAIVE": "text"})(Tensor.empty(1)).realize()
except NotImplementedError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def on_the_plugin(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("plugin"), ROOT / "examples" / "backend" / "naive.c"
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run(
        [*compiler, "-shared", "-fPIC", source, "-I", ROOT / "include", "-o", folder / "libtinsmith_naive.so"],
        check=True,
    )
    return {**os.environ, "DEV": "NAIVE", "LD_LIBRARY_PATH": str(folder)}


def test_python_gets_its_results_and_its_errors(on_the_plugin):
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=on_the_plugin, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["NAIVE [2.0, 4.0]", "NAIVE takes no source text"], result.stderr


def test_it_passes_the_conformance_suite(on_the_plugin, built):
    environment = {**on_the_plugin, "ONLY": "device", "PROGRAMS": "100"}
    result = subprocess.run([built("test_random_programs")], env=environment, capture_output=True, text=True)
    assert (result.returncode, "[       OK ] device" in result.stdout) == (0, True), result.stdout + result.stderr
