"""The fused cells of nn.LSTM and nn.GRU. What a forward op calls its workspace is whatever its backward op needs."""

from __future__ import annotations

from typing import Any

from ..tensor import Tensor
from .table import adjoint, op


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@op("_thnn_fused_lstm_cell")
def lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    scores = plus(from_input, input_bias) + plus(from_hidden, hidden_bias)
    return *scores.lstm_step(cell), scores


@op("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    to_hidden: Any, to_cell: Any, cell: Tensor, next_cell: Tensor, scores: Tensor, has_bias: bool
) -> Any:
    gradient = Tensor.stack([cell.const_like(0) if each is None else each for each in (to_hidden, to_cell)])
    to_scores, to_cell = adjoint(lambda scores, cell: Tensor.stack(scores.lstm_step(cell)), gradient, scores, cell)
    return to_scores, to_cell, to_scores.sum(0) if has_bias else None


@op("_thnn_fused_gru_cell")
def gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    """The workspace has room for five parts, so it holds the sum of the two sides for each gate."""
    from_input, from_hidden, gates = plus(from_input, input_bias), plus(from_hidden, hidden_bias), 2 * hidden.shape[1]
    parts = (from_input + from_hidden)[:, :gates], from_input[:, gates:], from_hidden[:, gates:], hidden
    return from_input.gru_step(from_hidden, hidden), Tensor.cat(*parts, dim=1)


@op("_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    width = gradient.shape[1]
    from_input, recalled, hidden = workspace.split([3 * width, width, width], 1)
    gradients = adjoint(Tensor.gru_step, gradient, from_input, recalled.pad((2 * width, 0)), hidden)
    return *gradients, *[each.sum(0) if has_bias else None for each in gradients[:2]]
