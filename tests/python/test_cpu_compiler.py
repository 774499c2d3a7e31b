"""How the CPU device finds, runs and spares the C compiler."""

import os
import shutil
import subprocess
import sys

import pytest

INPUTS = """
import numpy as np
from tinsmith import Tensor
from tinsmith.export import export
image, weight = (np.random.default_rng(0).integers(2, size=n).astype("f") for n in [(1, 40, 24, 24), (48, 40, 3, 3)])
def model(x):
    y = x.conv2d(Tensor(weight)).half().float().sqrt().sin().softmax() * 20
    return y.scaled_dot_product_attention(y, y, is_causal=True)
"""
PROGRAM = f"""{INPUTS}
def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
windows = np.lib.stride_tricks.sliding_window_view(image[0], (3, 3), (1, 2))
y = softmax(np.sin(np.sqrt(np.tensordot(weight.astype("d"), windows, [(1, 2, 3), (0, 3, 4)])))) * 20
scores = np.where(np.tri(22), y @ y.swapaxes(1, 2) / 22**0.5, -np.inf)
np.testing.assert_allclose(model(Tensor(image)).numpy()[0], softmax(scores) @ y, rtol=1e-4)
print("right")
"""
ANSWER = "right"


@pytest.fixture
def run(tmp_path):
    def run_program(program=PROGRAM, **settings):
        environment = os.environ | {"DEV": "CPU", "INTERPRET": "0", "XDG_CACHE_HOME": str(tmp_path)} | settings
        environment = {name: value for name, value in environment.items() if value is not None}
        return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)

    return run_program


def wrapper(folder, first_step):
    """A compiler that runs the shell command `first_step` for each source file, and then does the real work."""
    script = folder / "wrapper"
    script.write_text(f'#!/bin/sh\nfor f; do case $f in *.c) {first_step} || exit 1;; esac; done\nexec cc "$@"\n')
    script.chmod(0o755)
    return str(script)


def test_a_warm_cache_needs_no_compile_and_other_flags_do(run, tmp_path):
    log = tmp_path / "log"
    compiler = wrapper(tmp_path, f"echo >> {log}")
    assert run(CC=compiler).stdout.strip() == ANSWER
    log.unlink()
    warm = run(CC=compiler, DEBUG="4")
    assert warm.stdout.strip() == ANSWER
    assert "void contraction" in warm.stderr
    assert not log.exists()
    assert run(CC=f"{compiler} -DOTHER").stdout.strip() == ANSWER
    assert log.exists()


NO_ROOM = """#include <sys/statvfs.h>
int statvfs(const char *path, struct statvfs *disk) { *disk = (struct statvfs){.f_frsize = 4096}; return 0; }
int statvfs64(const char *path, struct statvfs *disk) { return statvfs(path, disk); }
"""


def test_kernels_are_compiled_elsewhere_when_the_caches_disk_is_full(run, tmp_path):
    log, elsewhere, full = tmp_path / "log", tmp_path / "elsewhere", tmp_path / "full.so"
    elsewhere.mkdir()
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", full], input=NO_ROOM, text=True, check=True)
    result = run(CC=wrapper(tmp_path, f"realpath $f >> {log}"), LD_PRELOAD=str(full), TMPDIR=str(elsewhere))
    assert (result.stdout.strip(), result.stderr) == (ANSWER, "")
    assert all(source.startswith(str(elsewhere)) for source in log.read_text().splitlines())


def test_a_failed_compile_shows_the_compilers_message(run, tmp_path):
    result = run(CC=wrapper(tmp_path, "echo out of ink >&2; false"))
    assert "could not compile a kernel:\nout of ink" in result.stderr


def test_without_a_compiler_kernels_are_interpreted(run):
    result = run(CC="no-such-compiler", INTERPRET="-1")
    assert result.stdout.strip() == ANSWER


def test_a_warm_cache_serves_without_a_compiler(run):
    assert run(INTERPRET="-1").stdout.strip() == ANSWER
    warm = run(CC="no-such-compiler", INTERPRET="-1")
    assert (warm.stdout.strip(), warm.stderr) == (ANSWER, "")

    partly = f"""{INPUTS}
from tinsmith import GlobalCounters
x = Tensor(image).conv2d(Tensor(weight)).realize()
print(GlobalCounters.compile_count)
"""
    cached = run(partly).stdout
    both = partly.replace(".realize()", "; other = Tensor(image).cumsum(2); Tensor.realize(x, other)")
    result = run(both, CC="no-such-compiler")
    assert result.stdout == cached != "0\n" and "interpreted" in result.stderr


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_the_schedules_for_neon_compile_for_it(run, tmp_path):
    result = run(f"{INPUTS}export(model, Tensor(image), folder={str(tmp_path)!r}, cpu='neon')")
    assert result.returncode == 0, result.stderr
    command = [
        "clang",
        "--target=aarch64-linux-gnu",
        "-ffreestanding",
        "-O1",
        "-w",
        "-S",
        "-o",
        "-",
        tmp_path / "model.c",
    ]
    assert "fmla" in subprocess.check_output(command, text=True)


def test_the_compiler_is_found_with_no_path(run):
    for result in run(PATH=""), run(PATH=None, CACHELEVEL="0"):
        assert (result.stdout.strip(), result.stderr) == (ANSWER, "")


def test_a_compiler_that_a_signal_ended_runs_again(run, tmp_path):
    mark = tmp_path / "interrupted"
    result = run(CC=wrapper(tmp_path, f"! mkdir {mark} 2> /dev/null || kill -TERM $$"))
    assert (result.stdout.strip(), result.stderr) == (ANSWER, "") and mark.exists()


RECOVERY = """
import os, resource
from tinsmith import GlobalCounters, Tensor, TinyJit
x = Tensor.ones(200, 200).contiguous().realize()
square = TinyJit(lambda x: x @ x)
path, files = os.environ["PATH"], resource.getrlimit(resource.RLIMIT_NOFILE)
compiles = GlobalCounters.compile_count
%s
assert all(square(x).numpy().min() == 200 for _ in range(3)) and GlobalCounters.compile_count == compiles
os.environ["PATH"] = path
resource.setrlimit(resource.RLIMIT_NOFILE, files)
assert all(square(x).numpy().min() == 200 for _ in range(40))
print(GlobalCounters.compile_count - compiles)
"""


@pytest.mark.parametrize(
    "trouble", ["os.environ['PATH'] = '/nowhere'", "resource.setrlimit(resource.RLIMIT_NOFILE, (3, files[1]))"]
)
def test_a_compile_is_tried_again_when_the_trouble_has_passed(run, trouble):
    result = run(RECOVERY % f"x.numpy(); {trouble}", INTERPRET="-1", CC=None)
    assert result.stdout.strip() == "1" and result.stderr.count("interpreted") == 1, result.stderr
