"""nn.LSTM, nn.GRU and nn.RNN by way of the op `tinsmith::recurrent`: one direction of one layer, as a loop in a plan.

Its operands are those of `OPERANDS`, with None for any that a layer lacks. It gives the outputs and the last states.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _core
from ..tensor import Tensor
from ..transforms import with_gradients
from .attention.ops import FLOATS, is_transformed
from .table import TABLE, Function

aten = torch.ops.aten
OPERANDS = ("x", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "h", "c", "projection", "lengths")
LAYERS = {"lstm": aten.lstm, "gru": aten.gru, "tanh": aten.rnn_tanh, "relu": aten.rnn_relu}

ARGUMENTS = "str cell, bool reverse, Tensor?[] operands"
torch.library.define("tinsmith::recurrent", f"({ARGUMENTS}) -> Tensor[]")
torch.library.define("tinsmith::recurrent_backward", f"({ARGUMENTS}, int[] wanted, Tensor?[] gradients) -> Tensor[]")


def recurrent(cell: str, reverse: bool, operands: Sequence[Any]) -> list[Tensor]:
    results = _core.nn_recurrent(cell, **dict(zip(OPERANDS, operands)), reverse=reverse)
    return [x for x in results if x is not None]


def recurrent_backward(
    cell: str, reverse: bool, operands: Sequence[Any], wanted: Sequence[int], gradients: Sequence[Tensor | None]
) -> list[Tensor]:
    """Builds the forward loop again. A plan that has both runs it once."""
    leaves = [x if x is None else x.detach() for x in operands]

    def weighed() -> Tensor:
        pairs = zip(recurrent(cell, reverse, leaves), gradients)
        return functools.reduce(Tensor.add, [(y * gradient).sum() for y, gradient in pairs if gradient is not None])

    return with_gradients(weighed)().gradient(*(leaves[i] for i in wanted))


TABLE[torch.ops.tinsmith.recurrent.default] = recurrent
TABLE[torch.ops.tinsmith.recurrent_backward.default] = recurrent_backward


@torch.library.register_fake("tinsmith::recurrent")
def fake_recurrent(cell: str, reverse: bool, operands: Sequence[Any]) -> list[torch.Tensor]:
    x, (hidden, *others) = operands[0], states_of(operands)
    return [x.new_empty(x.shape[0], *hidden.shape), *(x.new_empty(each.shape) for each in (hidden, *others))]


@torch.library.register_fake("tinsmith::recurrent_backward")
def fake_backward(cell: str, reverse: bool, operands: Any, wanted: Any, gradients: Any) -> list[torch.Tensor]:
    return [operands[i].new_empty(operands[i].shape) for i in wanted]


def states_of(operands: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in operands[OPERANDS.index("h") : OPERANDS.index("c") + 1] if x is not None]


def spelled_out(overload: Any) -> Function:
    return functools.partial(overload._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def by_formula(cell: str, reverse: bool, operands: Sequence[Any]) -> list[torch.Tensor]:
    """The op in PyTorch's own, which have every kind of derivative."""
    x, *weights, _, _, projection, lengths = operands
    parameters = [each for each in (*weights, projection) if each is not None]
    states, outputs = [each[None] for each in states_of(operands)], []
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        options = weights[2] is not None, 1, 0.0, True, False, False
        y, *after = spelled_out(LAYERS[cell].input)(
            x[t, None], states if cell == "lstm" else states[0], parameters, *options
        )
        if lengths is not None:
            lasts = t < lengths[:, None]
            y, after = y.where(lasts, 0), [new.where(lasts, old) for new, old in zip(after, states)]
        states = after
        outputs.append(y)
    return [torch.cat(outputs[::-1] if reverse else outputs), *(each[0].clone() for each in states)]


@torch.library.impl("tinsmith::recurrent", ("cpu", "cuda"))
def recurrent_in_torch(cell: str, reverse: bool, operands: Sequence[Any]) -> list[torch.Tensor]:
    """For the parts of a graph that the compile backend leaves to PyTorch."""
    return by_formula(cell, reverse, operands)


@torch.library.impl("tinsmith::recurrent_backward", ("cpu", "cuda"))
def backward_in_torch(cell: str, reverse: bool, operands: Any, wanted: Any, gradients: Any) -> list[torch.Tensor]:
    def results(*targets: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(wanted, targets))
        found = by_formula(cell, reverse, [given.get(i, x) for i, x in enumerate(operands)])
        return [y for y, gradient in zip(found, gradients) if gradient is not None]

    pull_back = torch.func.vjp(results, *(operands[i] for i in wanted))[1]
    return [x.contiguous() for x in pull_back([each for each in gradients if each is not None])]


class Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: str, reverse: bool, *operands: Any) -> tuple[torch.Tensor, ...]:
        ctx.options = cell, reverse
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(torch.ops.tinsmith.recurrent(cell, reverse, operands))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (cell, reverse), operands, needs = ctx.options, ctx.saved_tensors, ctx.needs_input_grad[2:]
        wanted = [i for i, is_wanted in enumerate(needs) if is_wanted and any(x is not None for x in gradients)]
        if not wanted:
            return (None,) * (2 + len(needs))
        if torch.is_grad_enabled():  # the gradient is to have a gradient
            operands = [x if x is None else x.view_as(x) for x in operands]  # which tells equal operands apart
            pairs = [pair for pair in zip(by_formula(cell, reverse, operands), gradients) if pair[1] is not None]
            results, seeds = zip(*pairs)
            found = torch.autograd.grad(
                results, [operands[i] for i in wanted], seeds, create_graph=True, allow_unused=True
            )
        else:
            found = torch.ops.tinsmith.recurrent_backward(cell, reverse, operands, wanted, gradients)
        return None, None, *map(dict(zip(wanted, found)).get, range(len(needs)))


def stack_of_layers(
    cell: str,
    x: torch.Tensor,
    lengths: torch.Tensor | None,
    states: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
    has_biases: bool,
    n_layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[torch.Tensor, ...]:
    directions, last = 1 + is_bidirectional, []
    count = len(parameters) // (n_layers * directions)
    for layer in range(n_layers):
        x, outputs = torch.dropout(x, dropout, is_training) if layer else x, []
        for number in range(layer * directions, (layer + 1) * directions):
            names = [*OPERANDS[1 : 5 if has_biases else 3], "projection"]
            given = dict(zip(names, parameters[number * count : (number + 1) * count]), x=x, lengths=lengths)
            given |= {name: state[number] for name, state in zip("hc", states)}
            output, *ends = Recurrent.apply(cell, number % directions == 1, *map(given.get, OPERANDS))
            outputs.append(output)
            last.append(ends)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*last))


def is_taken(x: torch.Tensor, states: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]) -> bool:
    """What the op does not take, or is an error, is left to PyTorch."""
    is_uniform = all((each.dtype, each.device) == (x.dtype, x.device) for each in (*states, *parameters))
    is_plain = not is_transformed() and not torch.is_autocast_enabled(x.device.type)
    return is_uniform and is_plain and x.dtype in FLOATS and x.numel() > 0


def padded_layers(cell: str, theirs: Function, x: torch.Tensor, hx: Any, parameters: Any, *options: Any) -> Any:
    """The overload `input`, whose last option is `batch_first`."""
    states, batch_first = hx if cell == "lstm" else [hx], options[-1]
    if not is_taken(x, states, parameters):
        return theirs(x, hx, parameters, *options)
    y, *last = stack_of_layers(cell, x.transpose(0, 1) if batch_first else x, None, states, parameters, *options[:-1])
    return y.transpose(0, 1) if batch_first else y, *last


def packed_layers(
    cell: str, theirs: Function, data: Any, batch_sizes: Any, hx: Any, parameters: Any, *options: Any
) -> Any:
    """The overload `data`, for a PackedSequence, which is padded for the loop and then packed again."""
    states = hx if cell == "lstm" else [hx]
    if not is_taken(data, states, parameters):
        return theirs(data, batch_sizes, hx, parameters, *options)
    lasts = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    places = lasts.flatten().nonzero()[:, 0].to(data.device)
    x = data.new_zeros(lasts.numel(), data.shape[1]).index_copy(0, places, data).unflatten(0, lasts.shape)
    y, *last = stack_of_layers(cell, x, lasts.sum(0).to(data.device), states, parameters, *options)
    return y.flatten(0, 1)[places], *last


def layer_composites() -> dict[Any, Function]:
    forms: dict[str, Function] = {"input": padded_layers, "data": packed_layers}
    overloads = [(cell, getattr(packet, name), form) for cell, packet in LAYERS.items() for name, form in forms.items()]
    return {op: functools.partial(form, cell, spelled_out(op)) for cell, op, form in overloads}
