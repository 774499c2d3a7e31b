"""Custom kernels: source text or a Python function (CustomKernel), or loops built from nodes (Tensor.custom_kernel)."""

from __future__ import annotations

from . import _core
from .uop.ops import KernelInfo, UOp, node_rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    from .dtype import DType
    from .tensor import Tensor


class CustomKernel:
    """A kernel that writes its first `outputs` tensors and reads the rest.

    `source` maps a back end ("CPU", "CUDA", "CL") to text that defines the function `name`, with a pointer for each
    tensor and then a 64-bit value for each integer. On other devices `host` runs, with a NumPy array for each tensor
    and then the integers. `gradient` gets the gradient of each output, every argument as it was, and each output; it
    returns a gradient, or None, for each argument.
    """

    def __init__(
        self,
        name: str,
        *,
        outputs: int = 1,
        source: Mapping[str, str] | None = None,
        host: Callable[..., object] | None = None,
        gradient: Callable[..., Sequence[Tensor | None]] | None = None,
    ) -> None:
        self.outputs = outputs
        self.kernel = _core.custom_new(name, outputs)
        for backend, text in (source or {}).items():
            _core.custom_set_source(self.kernel, backend, text)
        if host is not None:
            _core.custom_set_host(self.kernel, on_arrays(host))
        if gradient is not None:
            _core.custom_set_gradient(self.kernel, lambda *given: [0 if g is None else g for g in gradient(*given)])

    def __call__(self, *args: Any, global_size: Sequence[int] = (), local_size: Sequence[int] = ()) -> Any:
        """Applies the kernel, and returns its output or a tuple of them.

        On a GPU, `global_size` counts threads along up to three axes; without it, each element of the first tensor
        has one. `local_size` is the size of a block.
        """
        if local_size and not global_size:
            raise _core.BadValueError("a local_size needs a global_size")
        grid = [size for sizes in (global_size, local_size) if sizes for size in (*sizes, *[1] * (3 - len(sizes)))]
        _core.custom_run(self.kernel, args, grid)
        return args[0] if self.outputs == 1 else args[: self.outputs]


def on_arrays(host: Callable[..., object]) -> Callable[..., None]:
    import numpy as np  # imported late so that NumPy stays optional

    def kind(dtype: DType) -> str:
        return dtype.tin_name if dtype.fmt else f"uint{8 * dtype.itemsize}"  # the bits of a type that NumPy lacks

    def run(arrays: list[tuple[bytearray, DType, tuple[int, ...]]], integers: tuple[int, ...]) -> None:
        host(*(np.frombuffer(data, kind(dtype)).reshape(shape) for data, dtype, shape in arrays), *integers)

    return run


class Placeholder(UOp):
    """Stands for one tensor while a kernel's loops are built."""

    position: int
    written_by: Statement | None = None  # the stores that `Element.set` has made
    all_sets: list[Statement]  # those of every placeholder of the kernel

    def _like(self, kind: Any, handle: _core.Handle) -> Any:
        node = _core.adopt(kind.__new__(kind), handle)
        node.position, node.written_by, node.all_sets, node.source = self.position, self.written_by, self.all_sets, self
        return node

    def _statement(self) -> Statement:
        if self.written_by is None:
            raise _core.BadValueError("custom_kernel: nothing was set in this placeholder")
        return self.written_by

    def after(self, *ranges: Any) -> Any:
        """Itself, as an element is read when the statement that uses it runs."""
        if any(isinstance(each, Statement) for each in ranges):
            raise _core.BadTypeError("after: in a kernel, put statements in order with `group`")
        return self

    def end(self, *ranges: UOp) -> Statement:
        """The stores that `set` has made, inside these loops."""
        return self._statement().end(*ranges)

    def sink(self, *others: Any, arg: KernelInfo | None = None) -> Statement:
        return self._statement().sink(*others, arg=arg)

    def index(self, *indices: Any) -> Element:
        """The element at one integer for each axis, or at one that counts through all of them."""
        return self._like(Element, _core.element(self, indices))

    def __getitem__(self, key: Any) -> Any:
        return self.index(*key) if isinstance(key, tuple) else self.index(key)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(Placeholder, super().reshape(*args, **kwargs))

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(Placeholder, super().flatten(*args, **kwargs))

    def permute(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(Placeholder, super().permute(*args, **kwargs))


class Element(UOp):
    """One element of a placeholder. As a value, it is read when the statement that uses it runs."""

    position: int
    source: Placeholder

    def load(self) -> UOp:
        return self

    def store(self, value: Any) -> Any:
        """The statement that sets this element."""
        return Statement(_core.set_element(self, value), frozenset([self.position]))

    def set(self, value: Any, end: UOp | Sequence[UOp] = ()) -> Placeholder:
        """The placeholder once this element is set, inside the loops `end`, after what was set in it before."""
        store, earlier = self.store(value), self.source.written_by
        self.source.all_sets.append(store)
        loop = store.end(*([end] if isinstance(end, UOp) else end))
        changed = self.source.reshape(self.source.shape)
        changed.written_by = earlier.group(loop) if earlier else loop
        return changed


class Statement:
    """Stores and the loops around them."""

    def __init__(
        self, body: Any, written: frozenset[int], parts: Sequence[Statement] = (), name: str = "custom"
    ) -> None:
        self.body, self.written, self.name = body, written, name
        self.stores: frozenset[Any] = frozenset().union(*(part.stores for part in parts)) or frozenset([body])

    def end(self, *ranges: UOp) -> Statement:
        """This statement inside a loop for each UOp.range, of which the first is the outermost."""
        body = self.body
        for counter in reversed(ranges):
            if "count" not in vars(counter):
                raise _core.BadValueError(f"end: {counter!r} was not made by UOp.range")
            body = _core.for_each(counter, vars(counter)["count"], body)
        return Statement(body, self.written, [self])

    def group(self, *others: Statement) -> Statement:
        """This statement and then the others."""
        body = self.body
        for other in others:
            body = _core.then(body, other.body)
        return Statement(body, self.written.union(*(other.written for other in others)), [self, *others])

    def simplify(self) -> Statement:
        """This statement: the compiler simplifies it later."""
        return self

    def sink(self, *others: Statement, arg: KernelInfo | None = None) -> Statement:
        """The finished kernel: this statement and then the others."""
        whole = self.group(*others)
        return Statement(whole.body, whole.written, [whole], (arg or KernelInfo()).name)


def run_loops(tensors: list[Tensor], fxn: Callable[..., Any], grad_fxn: Callable[..., Any] | None) -> list[Tensor]:
    placeholders = []
    all_sets: list[Statement] = []
    for position, tensor in enumerate(tensors):
        placeholders.append(_core.adopt(Placeholder.__new__(Placeholder), tensor.as_param(position)))
        placeholders[-1].position, placeholders[-1].all_sets = position, all_sets
    statement = fxn(*placeholders)
    if not isinstance(statement, Statement):
        raise _core.BadTypeError(f"custom_kernel: the function must return its stores and loops, not {statement!r}")
    if any(each.body not in statement.stores for each in all_sets):
        raise _core.BadValueError(
            "custom_kernel: an element was `set`, but that is no part of the kernel that was returned"
        )

    kernel = _core.custom_from_loops(statement.name, statement.body)
    if grad_fxn is not None:
        _core.custom_set_gradient(kernel, node_rule(grad_fxn, len(statement.written)))
    _core.custom_run(kernel, tensors)
    return tensors
