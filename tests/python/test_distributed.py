"""Jobs of several processes, under mpirun."""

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


def launch(ranks, *command):
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    # Shared memory alone, and ranks that give way to each other while they wait.
    settings = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_mpi_yield_when_idle": "1"}
    environment = {**os.environ, **settings, "NUM_CPU_THREADS": "1"}
    return subprocess.run([*launcher, *map(str, command)], env=environment, capture_output=True, text=True, timeout=200)


def losses(result):
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_a_process_alone_is_a_job_of_one():
    distributed.init()
    assert (distributed.rank(), distributed.world_size()) == (0, 1)
    assert distributed.all_reduce(Tensor([1.0, 2.0]), "mean").tolist() == [1, 2]
    with pytest.raises(IndexError, match="no rank 1"):
        distributed.broadcast(Tensor([1.0]), 1)


@pytest.mark.parametrize(
    ("ranks", "name"),
    [(1, "collectives"), (2, "collectives"), (3, "collectives"), (2, "disagreement"), (2, "early_exit")],
)
def test_every_rank_finishes(ranks, name):
    result = launch(ranks, sys.executable, PROGRAM, name)
    assert (result.returncode, result.stdout.count("done")) == (0, ranks), result.stderr


@pytest.mark.skipif("CUDA" not in Device.get_available_devices(), reason="needs a CUDA device, and NCCL")
def test_nccl_with_one_rank():
    environment = {**os.environ, "DEV": "CUDA", "NCCL": "2"}
    result = subprocess.run([sys.executable, PROGRAM, "collectives"], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("done")) == (0, 1), result.stderr


def test_a_killed_rank_ends_the_job():
    result = launch(2, sys.executable, PROGRAM, "killed")
    assert result.returncode != 0
    assert "done" not in result.stdout


@needs_data
def test_the_c_example_gives_the_losses_of_one_process(built):
    alone, together = (losses(launch(ranks, built("train_parallel"), DATA, 11)) for ranks in (1, 2))
    assert len(alone) == 3
    np.testing.assert_allclose(together, alone, atol=2e-3)


@needs_data
def test_the_python_example_resumes_on_any_number_of_ranks(tmp_path):
    checkpoint = tmp_path / "model.safetensors"
    alone = losses(launch(1, sys.executable, EXAMPLE, 11))
    resumed = losses(launch(2, sys.executable, EXAMPLE, 4, checkpoint))
    resumed += losses(launch(3, sys.executable, EXAMPLE, 11, checkpoint))
    assert len(alone) == 3
    np.testing.assert_allclose(resumed, alone, atol=2e-3)
