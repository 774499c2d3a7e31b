"""How the CPU device finds, runs and spares the C compiler."""

import os
import shutil
import subprocess
import sys

import pytest

PROGRAM = """
from tinsmith import Tensor
x = Tensor.ones(1, 40, 24, 24).contiguous().realize()
y = x.conv2d(Tensor.ones(48, 40, 3, 3).contiguous(), padding=1).half().float().sqrt().sin().softmax()
y = y.scaled_dot_product_attention(y, y, is_causal=True)
print(round(y.sum().item()))
"""
ANSWER = str(48 * 24)


@pytest.fixture
def run(tmp_path):
    def run_program(**settings):
        environment = os.environ | {"DEV": "CPU", "INTERPRET": "0", "XDG_CACHE_HOME": str(tmp_path)} | settings
        return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)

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
    assert "PHASE(contraction" in warm.stderr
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


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_the_source_compiles_for_neon(run, tmp_path):
    compiler = wrapper(tmp_path, "clang --target=aarch64-linux-gnu -O1 -w -c $f -o /dev/null")
    result = run(CC=compiler, CPU_VECTOR_BITS="128")
    assert result.stdout.strip() == ANSWER, result.stderr
