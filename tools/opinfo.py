"""Runs PyTorch's OpInfo database on the device "tiny" in float32, and counts the entries that match the CPU.

An entry passes if every one of its samples does, with no fallback. The exit status is 1 if any gave a wrong value or
crashed, or if those that raised an error are not the ones in opinfo_refusals.txt. Entries run in child processes.
A second count is of the differentiable entries whose gradients match too, for which an error is no surprise.
"""

from __future__ import annotations

import argparse
import collections
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import tinsmith.torch
from tinsmith.aten.table import decompositions

# Their values are unset or random, so only shapes and dtypes can agree.
UNSET = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
RANDOM = {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"}
RANDOM |= {"rand_like", "randint", "randint_like", "randn", "randn_like", "svd_lowrank"}

# Eigenvectors and singular vectors have no set sign, and a basis is not unique beyond the rank.
UP_TO_SIGN = {"linalg.eigh", "linalg.svd", "svd"}
# On their samples, PyTorch's own gradients in float32 are less exact than the usual tolerance.
GRADIENT_TOLERANCES = {"logcumsumexp": 1e-2, "native_layer_norm": 1e-3}


def is_random(entry: Any, sample: Any) -> bool:
    if entry.name in RANDOM or "dropout" in entry.name or "rrelu" in entry.name:
        return True
    if entry.name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] > 0
    return sample.kwargs.get("dropout_p", 0) > 0


def moved(value: Any) -> Any:
    """A tensor moves with its whole storage, so that it keeps its strides and its offset."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return "tiny"
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided:
        raise NotImplementedError(f"Tinsmith has no {value.layout}")
    elements = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    twin = elements.to("tiny").as_strided(value.shape, value.stride(), value.storage_offset())
    return twin.requires_grad_(value.requires_grad)


def results_of(entry: Any, first: Any, args: Any, kwargs: Any) -> Any:
    results = entry(first, *args, **kwargs)
    if entry.name.endswith("_lowrank"):  # its signs are random too
        u, values, v = results
        return values, u * values.unsqueeze(-2) @ v.mT
    if entry.name not in UP_TO_SIGN:
        return results
    if entry.name != "linalg.eigh":
        u, values, v = results
        rank = values.shape[-1]
        results = (u[..., :rank], values, (v if entry.name == "svd" else v.mT)[..., :rank])
    return [each if number == (entry.name != "linalg.eigh") else each.abs() for number, each in enumerate(results)]


def gradients_of(results: Any, operands: Any) -> Any:
    """Those of a fixed mix of the results."""
    outputs = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor) and each.requires_grad]
    leaves = [each for each in tree_leaves(operands) if isinstance(each, torch.Tensor) and each.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, dtype=each.dtype, generator=generator).to(each.device) for each in outputs]
    return torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True) if outputs and leaves else ()


def compare(entry: Any, sample: Any, got: Any, expected: Any, atol: float) -> None:
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        elif entry.name in UNSET or is_random(entry, sample):
            assert (ours.cpu().shape, ours.dtype) == (theirs.shape, theirs.dtype), "the shape or dtype differs"
        else:
            # Sums of large terms cancel differently in another order, so the absolute error may grow with the result.
            finite = theirs[theirs.isfinite()] if theirs.is_floating_point() else theirs.new_zeros(0)
            scale = max(1.0, finite.abs().max().item()) if finite.numel() else 1.0
            torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=atol * scale, equal_nan=True)


def check(entry: Any, backward: bool) -> tuple[str, str]:
    """The entry's verdict, and the reason. A wrong value outranks an error in another sample."""
    torch.manual_seed(0)
    verdict = ("pass", "")
    for number, sample in enumerate(entry.sample_inputs("cpu", torch.float32, requires_grad=backward)):
        operands = (sample.input, sample.args, sample.kwargs)
        try:
            first, args, kwargs = tree_map(moved, operands)
            if entry.name == "tensor_split":
                args = sample.args  # PyTorch wants these positions on the CPU
            expected, got = results_of(entry, *operands), results_of(entry, first, args, kwargs)
            if backward:
                expected, got = gradients_of(expected, operands), gradients_of(got, (first, args, kwargs))
            tinsmith.torch.synchronize()
        except Exception as error:
            verdict = ("uncovered" if isinstance(error, NotImplementedError) else "error", f"sample {number}: {error}")
            continue
        try:
            # A gradient that cancels to 0, as that of a norm over one element does, keeps the rounding of larger terms.
            compare(entry, sample, got, expected, atol=GRADIENT_TOLERANCES.get(entry.name, 1e-4) if backward else 1e-5)
        except (AssertionError, ValueError) as error:
            return "wrong", f"sample {number}: {error}"
    return verdict


def check_in_child(entry: Any, backward: bool = False) -> tuple[str, str]:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, "\n".join(check(entry, backward)).encode()[:4000])
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, errors="replace") as pipe:
        verdict, _, reason = pipe.read().partition("\n")
    status = os.waitpid(child, 0)[1]
    return (verdict, " ".join(reason.split())) if verdict else ("crash", f"wait status {status}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run; all of them if none is given")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only each Nth entry")
    parser.add_argument("--forward-only", action="store_true", help="leave out the gradients")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    decompositions()  # once, and not in each child

    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    entries = [entry for entry in entries if not options.names or entry.full_name in options.names][:: options.every]
    counts: collections.Counter[str] = collections.Counter()
    gradient_counts: collections.Counter[str] = collections.Counter()
    listed, surprises = set(Path(__file__).with_name("opinfo_refusals.txt").read_text().split()), []
    for entry in entries:
        verdict, reason = check_in_child(entry)
        counts[verdict] += 1
        if verdict not in (("uncovered", "error") if entry.full_name in listed else ("pass",)):
            surprises.append(f"{entry.full_name} ({verdict})")
        if verdict != "pass":
            print(f"{verdict:9} {entry.full_name}: {reason[:200]}", flush=True)
        if (
            options.forward_only
            or torch.float32 not in entry.supported_backward_dtypes("cpu")
            or not entry.supports_autograd
        ):
            continue
        verdict, reason = check_in_child(entry, backward=True) if verdict == "pass" else ("fails forward", "")
        gradient_counts[verdict] += 1
        if verdict in ("wrong", "crash"):
            surprises.append(f"the gradient of {entry.full_name} ({verdict})")
        if reason:
            print(f"{verdict:9} the gradient of {entry.full_name}: {reason[:200]}", flush=True)
    print(f"PyTorch {torch.__version__}: {counts['pass']} of {len(entries)} entries pass; {dict(counts)}")
    print(f"gradients: {gradient_counts['pass']} of {gradient_counts.total()} entries pass; {dict(gradient_counts)}")
    if surprises:
        print(f"not as opinfo_refusals.txt expects: {', '.join(surprises)}")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
