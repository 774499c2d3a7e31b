"""PyTorch on Tinsmith. The device and the subclass each change a whole process, so their cases run in children."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:logging")  # PyTorch would print each graph for it


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env={**os.environ, **environment}
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("route", ["device", "subclass"])
def test_eager(route):
    files = ["eager", "training", *(["device_attention"] if route == "device" else [])]
    run(*PYTEST, *(HERE / f"pytorch/{name}_cases.py" for name in files), ROUTE=route)


@pytest.mark.parametrize("cases", ["compile", "backend", "saved", "attention", "control", "size"])
def test_compile(cases):
    run(*PYTEST, HERE / f"pytorch/{cases}_cases.py")


def test_compiled_training():
    run(*PYTEST, HERE / "pytorch/training_cases.py")


THREADS = """
import glob, os, torch
from tinsmith import Context
from tinsmith.aten.compiler import backend
def count_own():
    return sum(open(name).read() == "tinsmith\\n" for name in glob.glob("/proc/self/task/*/comm"))
x = torch.randn(512, 512)
wanted, compiled = (x @ x).softmax(1).numpy(), torch.compile(lambda x: (x @ x).softmax(1), backend=backend)
def is_right():
    return abs(compiled(x).numpy() - wanted).max() < 1e-3
def fork():  # where OpenMP would wait for threads that are gone
    if not (child := os.fork()):
        os._exit(not (is_right() and count_own()))
    print(os.waitpid(child, 0)[1])
fork()
for threads in 2, 1, 5, 2:
    torch.set_num_threads(threads)
    print(is_right() and is_right(), count_own())
fork()
with Context(NUM_CPU_THREADS=3):
    print(is_right(), count_own())
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it counts Linux's threads")
def test_compiled_graphs_run_on_pytorchs_threads():
    assert run("-c", THREADS, NUM_CPU_THREADS="0").split() == ["0", *["True", "0"] * 4, "0", "True", "2"]


def test_a_slice_of_opinfo():
    output = run(HERE.parents[1] / "tools/opinfo.py", "--every", "12", "--forward-only", DEV="CPU", INTERPRET="1")
    assert "entries pass" in output


def test_a_slice_of_the_architectures():
    output = run(HERE.parents[1] / "tools/architectures.py", "--only", "mixtral,eva,flux", DEV="CPU", INTERPRET="1")
    assert "3 of 3 architectures agree" in output and output.count("in PyTorch: nothing") == 3
