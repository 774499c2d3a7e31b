"""Starts the measured processes, each with one library, the chosen device and a cache of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

HERE = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 600

AVX2_ONLY = {
    "CPU_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}

FIRST_RESULT = {
    "tinsmith": "from tinsmith import Tensor; (Tensor([1.0, 2.0]) * 2 + 1).relu().tolist()",
    "tinygrad": "from tinygrad import Tensor; (Tensor([1.0, 2.0]) * 2 + 1).relu().tolist()",
    "torch": "import torch; (torch.tensor([1.0, 2.0], device='{device}') * 2 + 1).relu().tolist()",
    "jax": "import jax; jax.nn.relu(jax.numpy.array([1.0, 2.0]) * 2 + 1).tolist()",
}


def environment(library: str, device: str, cache: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    variables["DEV"] = device
    variables["JAX_PLATFORMS"] = "cuda" if device == "CUDA" else "cpu"
    variables["ALLOW_TF32"] = str(int(device == "CUDA"))  # the peers' default for convolutions
    variables["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(HERE.parent / "python")])
    variables.setdefault("HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
    for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR"):
        variables[name] = str(cache)
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other workers may share the GPU
    if library == "generated":
        variables["CUBLAS"] = "0"
    if library == "tinygrad":  # its kernels need a recent clang
        variables["CC"] = next(filter(shutil.which, (f"clang-{n}" for n in range(30, 14, -1))), "clang")
    return variables


def run_python(arguments: list[str], variables: dict[str, str], folder: Path, launcher: tuple[str, ...] = ()) -> str:
    """Runs Python, and returns the reason if it failed. With DEBUG set, its output is shown."""
    errors = None if variables.get("DEBUG") else subprocess.PIPE
    command = [*launcher, sys.executable, *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=variables, stderr=errors, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"not done after {TIMEOUT_SECONDS} s"
    if done.returncode == 0:
        return ""
    return " ".join([f"exit status {done.returncode}", *(done.stderr or "").strip().splitlines()[-1:]])


def run_worker(request: dict[str, Any], cache: Path, script: str = "worker.py", **variables: str) -> dict[str, Any]:
    """The worker's result, or {"error": reason}."""
    result = cache / "result.json"
    variables = environment(request["library"], request["device"], cache) | variables
    launcher = (
        ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(request.get("ranks")))
        if "ranks" in request
        else ()
    )
    error = run_python([str(HERE / script), json.dumps(request), str(result)], variables, cache, launcher)
    return {"error": error} if error else json.loads(result.read_text())


def time_scheduling(request: dict[str, Any], cache: Path) -> dict[str, Any]:
    """The time of the longest schedule in a profile of the worker."""
    result = run_worker(request, cache, PROFILE="1")
    if "error" in result:
        return result
    events = json.loads((cache / "tinsmith-trace.json").read_text())["traceEvents"]
    return {"seconds": 1e-6 * max(event["dur"] for event in events if event["name"].startswith("schedule"))}


def time_first_result(library: str, device: str, cache: Path) -> dict[str, Any]:
    """The whole life of a process that imports the library and computes one small thing."""
    program = FIRST_RESULT[library].format(device="cuda" if device == "CUDA" else "cpu")
    start = perf_counter()
    error = run_python(["-c", program], environment(library, device, cache), cache)
    return {"error": error} if error else {"seconds": perf_counter() - start}


def measure_cpu_limits(folder: Path) -> tuple[float, float]:
    """Operations and bytes a second."""
    program = folder / "limits"
    build = [os.getenv("CC", "cc"), "-O2", "-march=native", "-pthread", str(HERE / "limits.c"), "-o", str(program)]
    subprocess.run(build, check=True)
    operations, bandwidth = subprocess.run([program], check=True, capture_output=True, text=True).stdout.split()
    return float(operations), float(bandwidth)
