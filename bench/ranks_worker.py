"""One rank of a data-parallel training step, on one thread. run.py starts it under mpirun.

Usage: ranks_worker.py REQUEST RESULT_FILE, where both are JSON.
"""

import json
import os
import statistics
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from libraries import LEARNING_RATE, Array, Library, Step, open_library
from workloads import WORKLOADS, Case

RANK, SIZE = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
FIRST_STEPS, TIMED_STEPS = 3, 20


def tinsmith_step(library: Library, case: Case, parameters: dict[str, Array], inputs: list[Array]) -> Step:
    from tinsmith import Context, TinyJit, distributed, nn

    distributed.init()
    optimizer = nn.optim.Adam(list(parameters.values()), LEARNING_RATE)

    @TinyJit
    @Context(TRAINING=1)
    def step() -> Array:
        optimizer.zero_grad()
        loss = case.function(library, parameters, *inputs).backward()
        distributed.average_gradients(optimizer.params)
        return loss.realize(*optimizer.schedule_step())

    return step


def torch_step(library: Library, case: Case, parameters: dict[str, Array], inputs: list[Array]) -> Step:
    import torch

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(parameters.values())

        def forward(self, *arguments: Array) -> Array:
            return case.function(library, dict(zip(parameters, self.weights)), *arguments)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}.store", rank=RANK, world_size=SIZE)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def step() -> Array:
        optimizer.zero_grad()
        loss = model(*inputs)
        loss.backward()
        optimizer.step()
        return loss

    return step


def measure(request: dict[str, Any]) -> dict[str, Any]:
    (batch,) = request["arguments"]
    whole, case = (WORKLOADS[request["workload"]].make(size) for size in (batch, batch // SIZE))
    library, generator = open_library(request["library"], "CPU"), np.random.default_rng(0)
    parameters = {name: library.array(each.draw(generator), "float32") for name, each in whole.parameters.items()}
    inputs = [library.array(np.split(each.draw(generator), SIZE)[RANK], "float32") for each in whole.inputs.values()]
    step = (torch_step if request["library"] == "torch" else tinsmith_step)(library, case, parameters, inputs)

    losses = [library.numpy(step()).item() for _ in range(FIRST_STEPS)]
    timings = []
    for _ in range(TIMED_STEPS):
        start = perf_counter()
        library.wait(step())
        timings.append(perf_counter() - start)
    return {"seconds": statistics.median(timings), "answer": losses}


if __name__ == "__main__":
    result = measure(json.loads(sys.argv[1]))
    if RANK == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
