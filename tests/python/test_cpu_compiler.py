"""How the CPU device finds, runs and spares the C compiler."""

import os
import platform
import re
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


PRODUCTS = """
import numpy as np
from tinsmith import Tensor
for rows, width in (3, 16), (29, 40), (70, 64), (200, 100):
    x = Tensor(np.ones((1, 2, rows, width), "f"))
    y = x.scaled_dot_product_attention(x, x) @ Tensor(np.ones((width, 90), "f"))
    assert np.allclose(y.numpy(), width) and np.allclose(y.sum().gradient(x)[0].numpy(), 90, atol=0.1)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="helpers are prebuilt for x86-64")
@pytest.mark.parametrize("bits", ["256", "512"])
def test_the_helpers_of_products_and_attention_come_with_the_library(run, tmp_path, bits):
    log = tmp_path / "log"
    result = run(PRODUCTS, CC=wrapper(tmp_path, f"cat $f >> {log}"), CPU_VECTOR_BITS=bits)
    assert result.returncode == 0, result.stderr
    assert "(*microkernel_" in log.read_text() and "(*attend_back_" in log.read_text()
    assert not re.findall(r"(?:microkernel|attend)_\w+_0\(", log.read_text())


TRAINING = """
import os, sys, threading
import numpy as np
from tinsmith import Tensor
draws = np.random.default_rng(0)
sizes = [96 + 8 * i for i in range(9)]
first = [draws.standard_normal(pair, "f") / 10 for pair in zip(sizes, sizes[1:])]
x, weights = Tensor(draws.standard_normal((256, 96), "f")), [Tensor(each).realize() for each in first]
count = Tensor([1.0]).realize()
count += 1
loss = (x / count).sequential([lambda x, w=w: (x @ w).tanh() for w in weights]).square().sum()
for w, gradient in zip(weights, loss.gradient(*weights)):
    w -= gradient / 1000
%s
Tensor.realize(count, loss, *weights)
print(*(repr(each.numpy().sum(dtype="d").item()) for each in (count, loss, *weights)))
"""
on_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core compiles all in one file")


def held_back(folder, then):
    """A compiler that does `then` for a build's second file, once a kernel has run and so started the pool."""
    has_run = "grep -qsx tinsmith /proc/$PPID/task/*/comm"
    wait = f"for i in $(seq 600); do {has_run} && break; sleep 0.05; done; {has_run} && touch {folder}/ran"
    return {"CC": wrapper(folder, f"case $f in */1.c) {wait}; {then};; esac"), "NUM_CPU_THREADS": "2"}


@pytest.fixture(scope="module")
def trained():
    """What the step prints when all its kernels are there before it starts."""
    command = [sys.executable, "-c", TRAINING % ""]
    environment = os.environ | {"DEV": "CPU", "INTERPRET": "0", "NUM_CPU_THREADS": "2"}
    return [subprocess.check_output(command, env=environment, text=True) for _ in range(2)][1]


@on_two_cores
def test_the_first_kernels_run_while_later_ones_compile(run, tmp_path, trained):
    result = run(TRAINING % "", **held_back(tmp_path, "true"))
    assert (result.stdout, result.stderr) == (trained, "") and (tmp_path / "ran").exists()


@on_two_cores
def test_a_compile_that_fails_after_kernels_have_run_loses_nothing(run, tmp_path, trained):
    attempt = """
try:
    Tensor.realize(count, loss, *weights)
except RuntimeError as error:
    print("out of ink" in str(error), file=sys.stderr)
"""
    once = f"! mkdir {tmp_path}/failed 2> /dev/null || ! echo out of ink"
    result = run(TRAINING % attempt, **held_back(tmp_path, once))
    assert (result.stdout, result.stderr) == (trained, "True\n") and (tmp_path / "ran").exists()


PASSES = """
import numpy as np
from tinsmith import _core, dtypes
def block(size):  # of floats, at a multiple of 64 bytes
    memory = np.zeros(size + 16, "f")
    return memory[-memory.ctypes.data % 64 // 4 :][:size]
x, count = (_core.param(i, shape, dtypes.float32, "CPU") for i, shape in enumerate([(256, 200), (1,)]))
count += 1
y = x / count
for width in range(192, 120, -8):
    y = (y @ x[: y.shape[1], :width] / 100).tanh()
executable = _core.executable("CPU", [x, count], [y, y.sum().gradient(x)[0]], 1, [])
arrays = [block(size) for size in (256 * 200, 1, 256 * 128, 256 * 200, _core.executable_saved_bytes(executable) // 4)]
arrays[0][:] = np.random.default_rng(0).random(256 * 200)
addresses = [each.ctypes.data for each in arrays] + [0]
try:
    _core.executable_run(executable, False, addresses, 0)
except RuntimeError:
    print("failed at", arrays[1][0])
    _core.executable_run(executable, False, addresses, 0)
_core.executable_run(executable, True, addresses, 0)
print(*(each.sum(dtype="d") for each in arrays[1:4]))
"""


@on_two_cores
def test_an_executable_starts_while_it_compiles_and_loses_nothing_if_that_fails(run, tmp_path):
    failed = run(PASSES, **held_back(tmp_path, f"! mkdir {tmp_path}/failed 2> /dev/null"))
    right = run(PASSES, NUM_CPU_THREADS="2").stdout
    assert right.startswith("1.0 ") and (tmp_path / "ran").exists()
    assert (failed.stdout, failed.stderr) == ("failed at 0.0\n" + right, "")


@on_two_cores
def test_interpreted_results_do_not_depend_on_how_far_compiled_kernels_came(run, tmp_path):
    late = run(TRAINING % "", **held_back(tmp_path, "false"), INTERPRET="-1")
    never = run(TRAINING % "", CC="false", NUM_CPU_THREADS="2", INTERPRET="-1")
    assert late.stdout == never.stdout != "" and "interpreted" in late.stderr and (tmp_path / "ran").exists()


@on_two_cores
def test_other_threads_and_forks_work_while_a_run_waits_for_its_compiler(run, tmp_path, trained):
    meanwhile = f"""
import time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
def is_right():
    return np.allclose((Tensor(np.ones((256, 96), "f")) @ Tensor(first[0])).numpy(), first[0].sum(0), atol=1e-4)
def work():
    while not os.path.exists("{tmp_path}/ran"):
        time.sleep(0.01)
    if not (child := os.fork()):
        os._exit(not is_right())
    print(is_right(), os.waitpid(child, 0)[1], file=sys.stderr)
    os.mkdir("{tmp_path}/done")
threading.Thread(target=work, daemon=True).start()
"""
    until_done = f"timeout 60 sh -c 'until [ -d {tmp_path}/done ]; do sleep 0.05; done'"
    wait = f"! mkdir {tmp_path}/held 2> /dev/null || {until_done}"
    result = run(TRAINING % meanwhile, **held_back(tmp_path, wait))
    assert (result.stdout, result.stderr) == (trained, "True 0\n")
