"""Whole programs on the simulated accelerator. tests/c/test_cherry.c checks single ops and instruction counts."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

DATA = Path("/usr/share/datasets/fashion-mnist")


def run(*command, **settings):
    result = subprocess.run(list(map(str, command)), env={**os.environ, **settings}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(not DATA.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_a_convnet_trains_with_the_losses_of_the_cpu(built):
    steps, batch = 21, 16
    cpu, cherry = (run(built("train_parallel"), DATA, steps, batch, DEV=device) for device in ("CPU", "CHERRY"))
    expected, actual = ([float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)] for result in (cpu, cherry))
    assert len(expected) == 5
    np.testing.assert_allclose(actual, expected, atol=5e-4)
    assert "the host does it" not in cherry.stderr


def test_the_resnet_example_reports_and_disassembles(built):
    result = run(built("cherry_resnet"), DEBUG="4", INTERPRET="1")
    assert re.search(r"^contraction_\w+ +\d+ +\d+ +\d+ +\d+ +\d+%$", result.stdout, re.MULTILINE)
    assert "with 0 float operations on the host" in result.stdout
    assert re.search(r"^  load weights sram\[.*\n  matmul$", result.stderr, re.MULTILINE)


def test_random_programs_agree_with_the_reference(built):
    run(built("test_random_programs"), DEV="CHERRY", ONLY="device", PROGRAMS="300")
