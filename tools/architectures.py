"""Compiles architectures from transformers, timm and diffusers with the backend "tinsmith", and counts those whose
values and gradients agree with eager PyTorch's, in float32 and under bfloat16 autocast.

Each line gives the errors against eager float32, the number of graphs, and the ops that ran in PyTorch. Architectures
whose package is not installed are skipped. The exit status is 1 if any other fails. Each runs in a child process.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import multiprocessing.connection
import sys
import warnings
from collections.abc import Callable

import torch
from architecture_list import ARCHITECTURES, Inputs
from torch.utils._pytree import tree_leaves

from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts

BATCHES = 3
FLOAT32_ERROR = 2e-3
# Under autocast a tensor's error may be this many times eager's own, or else a few roundings of bfloat16.
AUTOCAST_FACTOR, AUTOCAST_ERROR = 3, 3e-2

Results = dict[str, torch.Tensor]


def step(model: torch.nn.Module, forward: Callable[..., object], inputs: Inputs, autocast: bool) -> Results:
    """The outputs, and the parameters' gradients of a fixed random mix of them."""
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        leaves = tree_leaves(forward(**inputs))
    outputs = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    torch.autograd.backward(outputs, [torch.randn(x.shape, generator=generator).to(x) for x in outputs])
    results = {f"output {i}": x for i, x in enumerate(outputs)}
    results |= {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}
    return {name: x.detach().to(torch.float64, copy=True) for name, x in results.items()}


def relative_errors(got: Results, expected: Results) -> torch.Tensor:
    """One for each tensor. A gradient that cancels to nothing is measured by a typical one."""
    sizes = torch.stack([x.norm() for x in expected.values()])
    errors = torch.stack([(got[name] - x).norm() for name, x in expected.items()])
    return (errors / sizes.maximum(0.1 * sizes.median())).nan_to_num(torch.inf)


def check(name: str, device: str, precisions: list[str]) -> tuple[bool, str]:
    torch.manual_seed(0)
    model = ARCHITECTURES[name].build().to(device).train()
    batches = [{key: x.to(device) for key, x in ARCHITECTURES[name].inputs().items()} for _ in range(BATCHES)]
    expected = [step(model, model, batch, autocast=False) for batch in batches]

    def errors_of(forward: Callable[..., object], autocast: bool) -> torch.Tensor:
        """Of shape (batches, tensors)."""
        results = (step(model, forward, batch, autocast) for batch in batches)
        return torch.stack(list(map(relative_errors, results, expected)))

    compiled, agrees, notes = torch.compile(model, backend=backend), True, []
    for precision in precisions:
        if precision == "float32":
            errors = errors_of(compiled, autocast=False).amax(0)
            allowed = torch.full_like(errors, FLOAT32_ERROR)
        else:
            # In any one batch, rounding may send a ReLU or a router the other way. A fault shows in all of them.
            errors, eager = errors_of(compiled, autocast=True).amin(0), errors_of(model, autocast=True).mean(0)
            allowed = (AUTOCAST_FACTOR * eager.maximum(eager.median())).clamp(min=AUTOCAST_ERROR)
        worst = int((errors / allowed).argmax())
        notes.append(f"{precision} {errors[worst]:.0e}")
        if errors[worst] > allowed[worst]:
            agrees = False
            notes[-1] += f" in {list(expected[0])[worst]}, over {allowed[worst]:.0e}"
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    notes += [f"{graphs} graphs", f"in PyTorch: {', '.join(sorted(fallback_counts)) or 'nothing'}"]
    return agrees and graphs > 0, "; ".join(notes)


def report(name: str, device: str, precisions: list[str]) -> None:
    """The work of a child process."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    agrees, notes = check(name, device, precisions)
    print(f"{name:21} {'agrees' if agrees else 'WRONG '} {notes}", flush=True)
    sys.exit(not agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="NAME,...", help=f"from {', '.join(ARCHITECTURES)}")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="both if it is not given")
    parser.add_argument("--jobs", type=int, default=1, help="how many run side by side")
    options = parser.parse_args()
    asked = options.only.split(",") if options.only else list(ARCHITECTURES)
    if unknown := set(asked) - set(ARCHITECTURES):
        parser.error(f"there is no architecture named {', '.join(sorted(unknown))}")
    names = [name for name in asked if importlib.util.find_spec(ARCHITECTURES[name].package)]
    precisions = [options.precision] if options.precision else ["float32", "bfloat16"]

    # A forked child saves the seconds that imports take, but cannot use CUDA if an import has looked for it.
    context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
    if options.device == "cpu":
        for name in {ARCHITECTURES[name].package: name for name in names}.values():
            ARCHITECTURES[name].build()
    children = [context.Process(target=report, args=(name, options.device, precisions), name=name) for name in names]
    for child in children:
        while len(running := multiprocessing.active_children()) >= options.jobs:
            multiprocessing.connection.wait([each.sentinel for each in running])
        child.start()
    for child in children:
        child.join()

    failed = [child.name for child in children if child.exitcode]
    print(f"PyTorch {torch.__version__}: {len(names) - len(failed)} of {len(names)} architectures agree with eager")
    for label, listed in (("failed", failed), ("not installed", [name for name in asked if name not in names])):
        if listed:
            print(f"{label}: {','.join(listed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
