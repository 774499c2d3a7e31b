"""Recurrent layers over whole sequences, with PyTorch's arguments and the names of its parameters."""

from __future__ import annotations

from .. import _core
from ..tensor import Tensor
from .layers import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PARTS = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


class Recurrent(Layer):
    """Layers of one cell, each a loop inside the plan. A state is (layers * directions, batch, width)."""

    def __init__(
        self,
        cell: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        if min(input_size, hidden_size, num_layers) < 1 or not 0 <= proj_size < hidden_size:
            raise ValueError("the sizes of a recurrent layer must be positive, and proj_size below hidden_size")
        self.cell, self.num_layers, self.batch_first, self.dropout = cell, num_layers, batch_first, dropout
        self.input_size, self.hidden_size, self.bidirectional = input_size, hidden_size, bidirectional
        rows, width, bound = PARTS[cell] * hidden_size, proj_size or hidden_size, hidden_size**-0.5
        for layer in range(num_layers):
            inputs = width * (1 + bidirectional) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs), "weight_hh": (rows, width)}
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            shapes |= {"weight_hr": (proj_size, hidden_size)} if proj_size else {}
            for suffix in self._suffixes(layer):
                for name, shape in shapes.items():
                    setattr(self, name + suffix, Tensor.uniform(shape, low=-bound, high=bound))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def __call__(self, x: Tensor, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        """The last layer's outputs, and the last state. Past its entry in `lengths`, a sequence gives zeros."""
        states = [] if state is None else list(state) if self.cell == "lstm" else [state]
        count = self.num_layers * (1 + self.bidirectional)
        if any(each.shape[0] != count for each in states):
            raise ValueError(f"a state has one row for each layer and direction, {count}, not shape {states[0].shape}")
        is_batch = x.ndim != 2
        if not is_batch:
            x, states = x.unsqueeze(1), [each.unsqueeze(1) for each in states]
        elif self.batch_first:
            x = x.transpose(0, 1)
        x, last = self._run(x, states, lengths)
        if not is_batch:
            x, last = x.squeeze(1), [each.squeeze(1) for each in last]
        elif self.batch_first:
            x = x.transpose(0, 1)
        return x, tuple(last) if self.cell == "lstm" else last[0]

    def _run(self, x: Tensor, states: list[Tensor], lengths: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        last: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, outputs = x.dropout(self.dropout) if layer else x, []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                own = {name.removesuffix(suffix): value for name, value in vars(self).items() if name.endswith(suffix)}
                own["projection"] = own.pop("weight_hr", None)
                own |= dict(zip("hc", (each[len(last)] for each in states)))
                output, *ends = _core.nn_recurrent(self.cell, x, **own, lengths=lengths, reverse=reverse)
                outputs.append(output)
                last.append([each for each in ends if each is not None])
            x = Tensor.cat(*outputs, dim=-1) if self.bidirectional else outputs[0]
        return x, [Tensor.stack(*each) for each in zip(*last)]


class LSTM(Recurrent):
    """`outputs, (hidden, cell) = lstm(x)` for `x` of (steps, batch, inputs). See `Recurrent` for the options."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("lstm", input_size, hidden_size, *args, **options)


class GRU(Recurrent):
    """`outputs, hidden = gru(x)` for `x` of (steps, batch, inputs). See `Recurrent` for the options."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("gru", input_size, hidden_size, *args, **options)


class RNN(Recurrent):
    """`outputs, hidden = rnn(x)` for `x` of (steps, batch, inputs). See `Recurrent` for the options."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"the nonlinearity is tanh or relu, not {nonlinearity!r}")
        super().__init__(nonlinearity, input_size, hidden_size, num_layers, *args, **options)
