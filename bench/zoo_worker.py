"""Measures one model of the zoo in each of several ways: eager, and under torch.compile. zoo.py starts it.

Usage: zoo_worker.py REQUEST RESULT_FILE, where both are JSON.
"""

import collections
import fcntl
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

import zoo_models
from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts
from worker import median_seconds

Step = Callable[[], torch.Tensor]
COMPILE_OPTIONS: dict[str, Any] = {
    "compile": {},
    "graphs": {"mode": "reduce-overhead"},
    "backend": {"backend": backend},
}
ROUNDS = 3
PROFILED_STEPS = 3
LEAST_BATCH = 5  # of steps on a GPU, whose host runs ahead as it does in a real loop


def stepper(model: Any, run: Any, inputs: dict[str, Any], request: dict[str, Any]) -> Step:
    def step() -> torch.Tensor:
        model.zero_grad()
        autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=request["autocast"])
        with torch.set_grad_enabled(model.training), autocast:
            outputs = run(**inputs)
        if model.training:
            outputs.loss.backward()
        return outputs.logits

    return step


def answer(model: Any, logits: torch.Tensor) -> list[torch.Tensor]:
    gradients = [p.grad.flatten()[:20000] for p in model.parameters() if p.grad is not None]
    parts = [logits.detach().flatten()[:200000], *([torch.cat(gradients)] if gradients else [])]
    return [part.double().cpu() for part in parts]


def profile_gpu(model: Any, step: Step) -> dict[str, Any]:
    """The peak of PyTorch's allocator, the time during which some kernel runs, and the time of each kernel."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    busy, end, totals = 0.0, 0.0, collections.defaultdict(lambda: [0.0, 0.0])
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.start):
        busy += max(kernel.time_range.end - max(kernel.time_range.start, end), 0)
        end = max(end, kernel.time_range.end)
        totals[kernel.name][0] += 1e-6 * kernel.time_range.elapsed_us() / PROFILED_STEPS
        totals[kernel.name][1] += 1 / PROFILED_STEPS
    return {"peak": torch.cuda.max_memory_allocated(), "busy": 1e-6 * busy / PROFILED_STEPS, "kernels": totals}


def measure(request: dict[str, Any]) -> dict[str, Any]:
    # Workers that run together share this lock to warm up. Each then holds it alone, until its process ends.
    lock = os.open(request["lock"], os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_SH)
    on_gpu = request["device"] == "CUDA"
    model, inputs = zoo_models.make(request["model"], "cuda" if on_gpu else "cpu", request["mode"] == "train")
    wait = (lambda _: torch.cuda.synchronize()) if on_gpu else (lambda _: None)

    steps, results, expected = {}, {}, None
    for way in request["ways"]:
        step = stepper(
            model, model if way == "torch" else torch.compile(model, **COMPILE_OPTIONS[way]), inputs, request
        )
        try:
            start = perf_counter()
            for _ in range(3):
                wait(step())
            results[way] = {"first_steps": perf_counter() - start}
            got = answer(model, step())
        except Exception as error:
            results[way] = {"error": " ".join(str(error).split())[:300] or repr(error)}
            continue
        expected = expected or got
        results[way]["difference"] = max(((a - b).norm() / b.norm()).item() for a, b in zip(got, expected))
        steps[way] = step
        model.zero_grad()
        if on_gpu:
            torch.cuda.empty_cache()

    fcntl.flock(lock, fcntl.LOCK_EX)
    seconds = request["seconds"] / ROUNDS
    rounds = [
        {way: median_seconds(step, wait, seconds, LEAST_BATCH if on_gpu else 1) for way, step in steps.items()}
        for _ in range(ROUNDS)
    ]
    for way, step in steps.items():
        results[way]["seconds"] = sorted(each[way] for each in rounds)[ROUNDS // 2]
        if on_gpu and way != "graphs":
            results[way] |= profile_gpu(model, step)
    results.get("backend", {})["fallbacks"] = sorted(fallback_counts)
    return results


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(sys.argv[1]))))
