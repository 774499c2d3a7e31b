"""Branches and loops. Their conditions are read on the host, so each is unrolled into the lazy graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...tensor import Tensor
from .registry import operator
from .values import Ints, Value, to_host, to_tensor


@operator
def If(condition: bool, then_branch: Any, else_branch: Any, scope: Any) -> list[Value]:
    return (then_branch if condition else else_branch).run([], scope)


def stacked(steps: list[list[Value]], device: str | None) -> list[Tensor]:
    if not steps:
        raise NotImplementedError("a loop that collects outputs must run at least once")
    return [Tensor.stack([to_tensor(value, device) for value in column]) for column in zip(*steps)]


@operator
def Loop(*inputs: Value, body: Any, scope: Any, device: str | None) -> list[Value]:
    limit, condition, *state = inputs
    trips = np.inf if limit is None else to_host(limit).item()
    going = np.array(True) if condition is None else condition
    steps: list[list[Value]] = []
    while len(steps) < trips and (condition is None or to_host(going).item()):
        going, *results = body.run([np.array(len(steps), np.int64), going, *state], scope)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return [*state, *stacked(steps, device)] if len(body.outputs) > 1 + len(state) else state


@operator
def Scan(
    *inputs: Tensor,
    body: Any,
    num_scan_inputs: int,
    scope: Any,
    opset: int,
    device: str | None,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> list[Value]:
    if opset < 9:
        raise NotImplementedError("opsets before 9 are not supported")
    state: list[Value] = list(inputs[:-num_scan_inputs])
    sequences = []
    for i, x in enumerate(inputs[-num_scan_inputs:]):
        axis = scan_input_axes[i] % x.ndim if scan_input_axes else 0
        x = x.permute(axis, *[other for other in range(x.ndim) if other != axis])
        sequences.append(x.flip(0) if scan_input_directions and scan_input_directions[i] else x)

    steps = []
    for elements in zip(*sequences, strict=True):
        results = body.run([*state, *elements], scope)
        state = results[: len(state)]
        steps.append(results[len(state) :])

    for i, x in enumerate(stacked(steps, device)):
        order = list(range(1, x.ndim))
        order.insert(scan_output_axes[i] % x.ndim if scan_output_axes else 0, 0)
        state.append((x.flip(0) if scan_output_directions and scan_output_directions[i] else x).permute(order))
    return state
