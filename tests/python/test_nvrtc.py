"""Which NVRTC a GPU gets, when it runs, and which grid. The driver runs nothing, and the libraries compile nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tinsmith import CustomKernel, Device, Tensor

CC = os.environ.get("CC", "cc")
DRIVER = Path(__file__).parents[1] / "gpu/idle_driver.c"
ODD_GPU = 77  # which no real NVRTC serves
NVRTC = """
#include <stdio.h>
int nvrtcVersion(int *major, int *minor) { *major = MAJOR, *minor = MINOR; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int *list) { list[0] = 50, list[1] = NEWEST; return 0; }
int nvrtcCreateProgram(void **program) { *program = program; return 0; }
int nvrtcCompileProgram(void *program, int count, const char **options) {
  printf("%d.%d", MAJOR, MINOR);
  for (int i = 0; i < count; i++) printf(" %s", options[i]);
  return puts("") < 0;
}
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 1; return 0; }
"""
NVRTC += "".join(
    f"int nvrtc{name}(void) {{ return 0; }}\n"
    for name in "GetErrorString DestroyProgram GetProgramLogSize GetProgramLog GetCUBIN".split()
)
PROGRAM = """
import sys
from tinsmith import Tensor
x = (Tensor([1.0, 2.0]) + 1).realize()
print(x.device, "torch" in sys.modules)
"""


def make_nvrtc(folder, major, minor, newest, source=NVRTC):
    folder.mkdir(parents=True)
    numbers = [f"-DMAJOR={major}", f"-DMINOR={minor}", f"-DNEWEST={newest}", f"-Wl,-soname,libnvrtc.so.{major}"]
    command = [CC, "-shared", "-fPIC", *numbers, "-xc", "-", "-o", folder / f"libnvrtc.so.{major}"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


@pytest.fixture
def run(tmp_path):
    driver = tmp_path / "libcuda.so.1"
    subprocess.run([CC, "-shared", "-fPIC", f"-DARCHITECTURE={ODD_GPU}", DRIVER, "-o", driver], check=True)

    def run_program(*folders, program=PROGRAM, device=""):
        variables = os.environ | {"DEV": device, "CUBLAS": "0", "CACHELEVEL": "0"}
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, [tmp_path, *folders]))
        program = f"import sys; sys.path.append({str(tmp_path)!r})\n{program}"
        return subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)

    return run_program


def test_a_gpu_that_no_nvrtc_serves_is_not_the_default(run, tmp_path):
    folder = make_nvrtc(tmp_path / "old", 13, 1, 75)
    by_default, asked_for = run(folder), run(folder, device="CUDA")
    assert (by_default.stdout, by_default.stderr.count("\n"), asked_for.returncode) == ("CPU False\n", 1, 1)
    for message in by_default.stderr, asked_for.stderr:
        assert "Idle (sm_77)" in message and "NVRTC 13.1 compiles for sm_50 to sm_75" in message


def test_the_first_that_serves_it_is_taken(run, tmp_path):
    releases = [(13, 0, 75), (12, 6, 75), (12, 9, ODD_GPU), (12, 8, ODD_GPU)]
    result = run(*[make_nvrtc(tmp_path / str(release), *release) for release in releases])
    assert sorted(result.stdout.splitlines()) == ["12.9 -arch=sm_77 -std=c++17 -w -no-cache", "CUDA False"]


def test_pips_is_found_and_an_older_one_gets_only_options_that_it_knows(run, tmp_path):
    make_nvrtc(tmp_path / "nvidia/cuda_nvrtc/lib", 12, 1, ODD_GPU)
    assert sorted(run().stdout.splitlines()) == ["12.1 -arch=sm_77 -std=c++17 -w", "CUDA False"]


# Takes a second source only once the first compiles, and finishes the third only once a kernel has been launched.
IMPATIENT_NVRTC = NVRTC.replace("nvrtcCreateProgram", "unused1").replace("nvrtcCompileProgram", "unused2")
IMPATIENT_NVRTC += """
#include <dlfcn.h>
#include <unistd.h>
static _Atomic int sources, compiles;
static void await(_Atomic int *count, const char *what) {
  for (int i = 0; i < 2000 && !*count; i++) usleep(10000);
  if (*count) puts(what);
}
int nvrtcCreateProgram(long *program) {
  if ((*program = ++sources) == 2) await(&compiles, "compiling");
  return 0;
}
int nvrtcCompileProgram(long program) {
  compiles++;
  if (program == 3) await(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "idle_launches"), "launched");
  return 0;
}
"""
THREE_KERNELS = """
from tinsmith import Tensor, _core, dtypes
def chain(x):
    return x.cumsum(0).sort()[0].cumprod(0)
"""
PLAN = "chain(Tensor.empty(64)).realize()"
EXECUTABLE = """
x = _core.param(0, (64,), dtypes.float32, "CUDA")
_core.executable_run(_core.executable("CUDA", [x], [chain(x)], 0, []), False, [4096, 8192, 0, 12288], 1)
"""


@pytest.mark.parametrize("program", [PLAN, EXECUTABLE], ids=["plan", "executable"])
def test_kernels_are_written_compiled_and_launched_side_by_side(run, tmp_path, program):
    result = run(make_nvrtc(tmp_path / "lib", 12, 1, ODD_GPU, IMPATIENT_NVRTC), program=THREE_KERNELS + program)
    assert (result.stdout.split(), result.stderr) == (["compiling", "launched"], "")


def test_host_memory_that_the_gpu_cannot_reach_is_refused(run, tmp_path):
    program = "import numpy, tinsmith; a = numpy.zeros(4, 'f'); tinsmith.Tensor.from_blob(a.ctypes.data, (4,))"
    assert "is not memory of CUDA" in run(make_nvrtc(tmp_path / "lib", 12, 1, ODD_GPU), program=program).stderr


GRID = """
from tinsmith import CustomKernel, Tensor
for rows in 100_000, 100_003:  # the second is prime
    kernel = CustomKernel("rows", source={"CUDA": "void rows(float *x) {}"})
    kernel(Tensor.empty(1), global_size=(256, rows)).realize()
    print("launched", flush=True)
"""


def test_a_custom_kernels_blocks_are_chosen_to_fit_cudas_grid(run, tmp_path):
    result = run(make_nvrtc(tmp_path / "lib", 12, 1, ODD_GPU), program=GRID)
    assert result.stdout.count("launched") == 1 and "100003 threads on axis 1 do not make up to 65535" in result.stderr


@pytest.mark.parametrize("gpu", ["CL", "CUDA"])
def test_a_custom_kernel_with_more_rows_than_cudas_grid_has(gpu):
    if gpu not in Device.get_available_devices():
        pytest.skip(f"there is no {gpu} device")
    sources = {
        "CL": "__kernel void mark(__global int *x) { x[get_global_id(1) * 256 + get_global_id(0)] = 1; }",
        "CUDA": """extern "C" __global__ void mark(int *x) {
            x[(blockIdx.y * blockDim.y + threadIdx.y) * 256 + blockIdx.x * blockDim.x + threadIdx.x] = 1;
        }""",
    }
    mark = CustomKernel("mark", source=sources)
    assert mark(Tensor.zeros(70_000, 256, dtype="int32", device=gpu), global_size=(256, 70_000)).min().item() == 1
