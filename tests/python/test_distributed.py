"""Jobs of several processes, under mpirun."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tinsmith import Device, Tensor, distributed

PROGRAM = Path(__file__).with_name("ranks_program.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_parallel.py"
DATA = Path("/usr/share/datasets/fashion-mnist")
needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs Debian's dataset-fashion-mnist")


OPEN_MPI = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPICH = ["mpiexec.hydra", "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
with_either_mpi = pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH], ids=["Open MPI", "MPICH"])


def launch(ranks, *command, launcher=OPEN_MPI):
    if not shutil.which(launcher[0]):
        pytest.skip(f"needs {launcher[0]}")
    # Shared memory alone, and ranks that give way to each other while they wait.
    settings = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_mpi_yield_when_idle": "1"}
    environment = {**os.environ, **settings, "UCX_TLS": "self,sm", "NUM_CPU_THREADS": "1"}
    words = map(str, [*launcher, "-n", ranks, *command])
    return subprocess.run(list(words), env=environment, capture_output=True, text=True, timeout=200)


def losses(result):
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_a_process_alone_is_a_job_of_one():
    distributed.init()
    assert (distributed.rank(), distributed.world_size()) == (0, 1)
    assert distributed.all_reduce(Tensor([1.0, 2.0]), "mean").tolist() == [1, 2]
    with pytest.raises(IndexError, match="no rank 1"):
        distributed.broadcast(Tensor([1.0]), 1)


@pytest.mark.parametrize("variable, package", [("PMIX_RANK", "openmpi-bin"), ("PMI_FD", "mpich")])
def test_a_rank_without_mpi_says_what_to_install(tmp_path, variable, package):
    for name in "libmpi.so.40", "libmpi.so.12", "libmpich.so.12":
        (tmp_path / name).touch()  # it hides the real one
    program = "from tinsmith import distributed; distributed.init()"
    environment = {**os.environ, variable: "0", "LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and package in result.stderr


@pytest.mark.parametrize(
    "variables, is_refused",
    [
        ("RANK=0 WORLD_SIZE=2", True),
        ("SLURM_PROCID=1", True),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0", True),
        ("PMI_RANK=0", True),
        ("RANK=0 WORLD_SIZE=1", False),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID=7", False),  # a batch script
    ],
)
def test_a_launcher_that_would_leave_each_rank_alone_is_refused(monkeypatch, variables, is_refused):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(NotImplementedError, match="mpirun") if is_refused else contextlib.nullcontext():
        distributed.init()
    assert distributed.world_size() == 1


COUNT_CORES = """
import os
from tinsmith import Tensor
x = Tensor.ones(300, 300, device="CPU").contiguous()
(x @ x).realize()
print(len(os.sched_getaffinity(0)))
"""


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_a_rank_leaves_its_core_unless_it_was_bound_on_purpose():
    def cores(*options):
        wrapper = ["sh", "-c", '"$@"; exit $?', "sh"]
        command = ["mpirun", "--allow-run-as-root", *options, "-n", "1", *wrapper, sys.executable, "-c", COUNT_CORES]
        return int(subprocess.check_output(command, timeout=100))

    assert (cores(), cores("--bind-to", "hwthread")) == (cores("--bind-to", "none"), 1)


def finish(ranks, folder, *names, launcher=OPEN_MPI):
    result = launch(ranks, sys.executable, PROGRAM, folder, *names, launcher=launcher)
    assert (result.returncode, result.stdout.count("done")) == (0, ranks), result.stderr


@pytest.mark.parametrize(
    "ranks, launcher", [(1, OPEN_MPI), (2, OPEN_MPI), (3, OPEN_MPI), (2, MPICH)], ids=["1", "2", "3", "2 of MPICH"]
)
def test_ranks_compute_what_one_process_does(ranks, launcher, tmp_path):
    finish(ranks, tmp_path, "collectives", "shares", "sharding", "training", launcher=launcher)


@with_either_mpi
def test_gradients_travel_during_the_backward_pass(launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("DEV", "CPU")  # a GPU's exchanges join its stream instead
    finish(2, tmp_path, "overlap", launcher=launcher)


@with_either_mpi
def test_errors_leave_no_rank_waiting(launcher, tmp_path):
    finish(2, tmp_path, "disagreement", "failure_during_an_exchange", "early_exit", launcher=launcher)


@pytest.mark.skipif("CUDA" not in Device.get_available_devices(), reason="needs a CUDA device, and NCCL")
def test_nccl_with_one_rank(tmp_path):
    environment = {**os.environ, "DEV": "CUDA", "NCCL": "2"}
    result = subprocess.run(
        [sys.executable, PROGRAM, tmp_path, "collectives"], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.count("done")) == (0, 1), result.stderr


@with_either_mpi
def test_a_killed_rank_ends_the_job_and_leaves_the_last_checkpoint(launcher, tmp_path):
    result = launch(2, sys.executable, PROGRAM, tmp_path, "killed_after_a_checkpoint", launcher=launcher)
    assert result.returncode != 0
    assert "done" not in result.stdout
    for ranks in (1, 3) if launcher is OPEN_MPI else (1,):
        finish(ranks, tmp_path, "resuming", launcher=launcher)


@needs_data
@pytest.mark.parametrize("language", ["C", "Python"])
def test_the_examples_give_the_losses_of_one_process_and_resume(language, built, tmp_path):
    def train(ranks, steps, *checkpoint):
        c, python = (built("train_parallel"), DATA, steps, 120), (sys.executable, EXAMPLE, steps)
        return losses(launch(ranks, *(c if language == "C" else python), *checkpoint))

    checkpoint = tmp_path / "model.safetensors"
    alone, resumed = train(1, 11), train(2, 7, checkpoint) + train(3, 11, checkpoint)
    assert len(alone) == 3
    np.testing.assert_allclose(resumed, alone, atol=2e-3)
