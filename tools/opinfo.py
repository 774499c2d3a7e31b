"""Runs PyTorch's OpInfo database on the device "tiny" in float32, forward, and counts the entries that match the CPU.

An entry passes if every one of its samples does, with no fallback. The exit status is 1 if any gave a wrong value or
crashed, or if those that raised an error are not the ones in opinfo_refusals.txt. Entries run in child processes.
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
RANDOM |= {"rand_like", "randint", "randint_like", "randn", "randn_like"}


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
    return elements.to("tiny").as_strided(value.shape, value.stride(), value.storage_offset())


def compare(entry: Any, sample: Any, got: Any, expected: Any) -> None:
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        elif entry.name in UNSET or is_random(entry, sample):
            assert (ours.cpu().shape, ours.dtype) == (theirs.shape, theirs.dtype), "the shape or dtype differs"
        else:
            # Sums of large terms cancel differently in another order, so the absolute error may grow with the result.
            finite = theirs[theirs.isfinite()] if theirs.is_floating_point() else theirs.new_zeros(0)
            scale = max(1.0, finite.abs().max().item()) if finite.numel() else 1.0
            torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5 * scale, equal_nan=True)


def check(entry: Any) -> tuple[str, str]:
    """The entry's verdict, and the reason. A wrong value outranks an error in another sample."""
    torch.manual_seed(0)
    verdict = ("pass", "")
    for number, sample in enumerate(entry.sample_inputs("cpu", torch.float32)):
        operands = (sample.input, sample.args, sample.kwargs)
        try:
            first, args, kwargs = tree_map(moved, operands)
            if entry.name == "tensor_split":
                args = sample.args  # PyTorch wants these positions on the CPU
            expected = entry(sample.input, *sample.args, **sample.kwargs)
            got = entry(first, *args, **kwargs)
            tinsmith.torch.synchronize()
        except Exception as error:
            verdict = ("uncovered" if isinstance(error, NotImplementedError) else "error", f"sample {number}: {error}")
            continue
        try:
            compare(entry, sample, got, expected)
        except (AssertionError, ValueError) as error:
            return "wrong", f"sample {number}: {error}"
    return verdict


def check_in_child(entry: Any) -> tuple[str, str]:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, "\n".join(check(entry)).encode()[:4000])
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
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    decompositions()  # once, and not in each child

    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    entries = [entry for entry in entries if not options.names or entry.full_name in options.names][:: options.every]
    counts: collections.Counter[str] = collections.Counter()
    listed, surprises = set(Path(__file__).with_name("opinfo_refusals.txt").read_text().split()), []
    for entry in entries:
        verdict, reason = check_in_child(entry)
        counts[verdict] += 1
        if verdict not in (("uncovered", "error") if entry.full_name in listed else ("pass",)):
            surprises.append(f"{entry.full_name} ({verdict})")
        if verdict != "pass":
            print(f"{verdict:9} {entry.full_name}: {reason[:200]}", flush=True)
    print(f"PyTorch {torch.__version__}: {counts['pass']} of {len(entries)} entries pass; {dict(counts)}")
    if surprises:
        print(f"not as opinfo_refusals.txt expects: {', '.join(surprises)}")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
