"""What a whole process sees of the runtime: the disk cache, a missing compiler, profiles and pictures."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tinsmith import Device

PRODUCT = """
from tinsmith import Tensor
x = Tensor([[1.0, 2], [3, 4]])
print((x @ x).sum().item(), (x + 1).max().item())
"""
ANSWER = "54.0 5.0\n"


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / 'it\'s a "folder" $HOME'
    path.mkdir()
    return path


def start(folder, program=PRODUCT, **settings):
    if not (folder / "model.py").exists():
        (folder / "model.py").write_text(program)
    environment = {**os.environ, "DEV": "CPU", "INTERPRET": "0", "XDG_CACHE_HOME": str(folder), **settings}
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "model.py"], cwd=folder, env=environment, **pipes)


def run(folder, program=PRODUCT, **settings):
    return start(folder, program, **settings).communicate()


@pytest.fixture
def counted_compiler(tmp_path):
    """The path of a compiler, and a function that tells whether it has run since the last time of asking."""
    script, mark = tmp_path / "counted-cc", tmp_path / "ran"
    script.write_text(f'#!/bin/sh\ntouch "{mark}"\nexec cc "$@"\n')
    script.chmod(0o700)

    def has_run():
        ran = mark.exists()
        mark.unlink(missing_ok=True)
        return ran

    return str(script), has_run


def test_processes_fill_one_cache_which_then_serves_alone(folder, counted_compiler):
    compiler, has_run = counted_compiler
    children = [start(folder, CC=compiler) for _ in range(4)]
    assert [child.communicate() for child in children] == [(ANSWER, "")] * len(children)
    assert has_run()
    assert run(folder, CC=compiler) == (ANSWER, "")
    assert not has_run()
    assert all(path.is_file() for path in (folder / "tinsmith").iterdir())


def test_a_damaged_cache_is_mended(folder, counted_compiler):
    compiler, has_run = counted_compiler
    run(folder, CC=compiler)
    for path in (folder / "tinsmith").iterdir():
        contents = path.read_bytes()
        if len(contents) > 1000:
            path.write_bytes(contents[:500] + bytes(500) + contents[1000:])
    for compiles in (True, False):
        has_run()
        assert run(folder, CC=compiler) == (ANSWER, "")
        assert has_run() == compiles


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it needs two instruction sets")
def test_code_for_another_cpu_is_not_used(folder, counted_compiler):
    compiler, has_run = counted_compiler
    for bits in ("256", "128"):
        assert run(folder, CC=compiler, CPU_VECTOR_BITS=bits) == (ANSWER, "")
        assert has_run()


def test_a_cache_that_others_can_write_is_left_alone(folder):
    (folder / "tinsmith").mkdir()
    (folder / "tinsmith").chmod(0o777)
    assert run(folder) == (ANSWER, "")
    assert not any((folder / "tinsmith").iterdir())


def test_with_no_compiler_there_is_one_warning(folder):
    attention = "q = Tensor.ones(1, 1, 16, 4)\nprint(q.scaled_dot_product_attention(q, q).sum().item())"
    output, warnings = run(folder, PRODUCT + attention, CC="no-such-compiler")
    assert output == ANSWER + "64.0\n"
    assert len(warnings.splitlines()) == 1 and "interpreted" in warnings


def test_a_broken_compiler_is_an_error_only_when_compiled_code_was_asked_for(folder):
    program = "from tinsmith import Tensor\nx = Tensor.ones(400, 400).realize()\nprint((x @ x).max().item())"
    output, warnings = run(folder, program, CC="false", INTERPRET="-1")
    assert output == "400.0\n" and warnings.count("interpreted") == 1
    output, error = run(folder, program, CC="false")
    assert output == "" and "could not compile" in error


STEP = """from tinsmith import Tensor
x, w = Tensor.ones(2, 3, 8, 8).realize(), Tensor.ones(4, 3, 3, 3).realize()
y = x.conv2d(w)
z = y.softmax(1)
(z * z).sum().backward()
w.grad.realize()
"""


def test_a_profile_names_kernels_by_their_ops_and_lines(folder):
    _, table = run(folder, STEP, PROFILE="1", INTERPRET="1")
    events = json.loads((folder / "tinsmith-trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X"]
    assert "schedule" in names
    assert sum(name.startswith("contraction") and name.endswith("model.py:3") for name in names) == 2
    assert any("EXP" in name for name in names)
    assert "GFLOP/s" in table and "model.py:3" in table


def test_a_picture_shows_each_kernel(folder):
    run(folder, STEP, VIZ="1", INTERPRET="1")
    picture = sorted((folder / "tinsmith-viz").glob("*.dot"))[-1]
    assert picture.read_text().count('label="contraction') == 2
    if shutil.which("dot"):
        assert "contraction" in picture.with_suffix(".dot.svg").read_text()


NAMES = r"""from tinsmith import CustomKernel, Tensor, Variable
from tinsmith.uop.ops import KernelInfo
name = '*/ "%s" \\ é\n#error'
x = Tensor([1.0, 2.0, 3.0])
(x,) = x.custom_kernel(fxn=lambda x: x[0].store(x[2]).sink(arg=KernelInfo(name=name)))
x = CustomKernel(name, host=lambda out, x: out.fill(x[0]))(Tensor.empty(3), x)
print(x[: Variable(name, 1, 3).bind(2)].sum().item())
"""


@pytest.mark.parametrize("device", ["CPU", "CL"])
def test_the_names_of_kernels_and_variables_stay_text(folder, device):
    output, errors = run(folder, NAMES, DEV=device, PROFILE="1", VIZ="1")
    assert output == "6.0\n", errors
    events = json.loads((folder / "tinsmith-trace.json").read_text())["traceEvents"]
    assert any(event["name"].startswith('*/ "%s" \\ é\n#error') for event in events)
    assert any(r'label="*/ \"%s\" \\ é' in picture.read_text() for picture in (folder / "tinsmith-viz").glob("*.dot"))


def test_the_devices_command(built):
    lines = subprocess.check_output([built("tinsmith"), "devices"], env={**os.environ, "DEV": "INTERP"}, text=True)
    assert "  CPU       works" in lines and "* INTERP    works" in lines
    lines = subprocess.check_output([built("tinsmith"), "devices"], env={**os.environ, "CC": "false"}, text=True)
    assert "CPU       unavailable: " in lines


@pytest.mark.parametrize("device", ["CL", "CUDA"])
def test_random_programs_agree_with_the_reference(built, device):
    try:
        Device[device]
    except RuntimeError as error:
        pytest.skip(str(error))
    settings = {"DEV": device, "ONLY": "device", "PROGRAMS": "12"}
    result = subprocess.run([built("test_random_programs")], env={**os.environ, **settings}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
