"""Tensor. Nearly every method is generated from the C headers; those here deal with Python's own objects.

creation.py and argument_forms.py have the rest that is written by hand.
"""

from __future__ import annotations

import weakref

from . import _core, conversion, habits
from .argument_forms import ArgumentForms
from .context import NO_GRAD, TRAINING, Context
from .creation import Creation
from .device import disk_path, library_name
from .dtype import BY_CODE, CODES, DType, _from_np_dtype, _to_np_dtype, dtypes, strong_dtype, to_dtype
from .uop.ops import UOp, as_node, node_rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    import numpy as np

    from .dtype import DTypeLike

    DeviceLike = str | Sequence[str] | None

__all__ = ["Tensor", "_from_np_dtype", "_to_np_dtype"]


def no_grad(mode: Any = True) -> Any:
    """`Context(NO_GRAD=mode)`: no gradient flows back from what this thread computes. A decorator needs no ()."""
    return Context(NO_GRAD=True)(mode) if callable(mode) and not isinstance(mode, int) else Context(NO_GRAD=bool(mode))


class NoGradSetting(int):
    """`Tensor.no_grad` is a truth value to tinygrad's programs, and a context to those that call it as PyTorch's."""

    __call__ = staticmethod(no_grad)

    def __repr__(self) -> str:
        return repr(bool(self))


class TensorType(type):
    """Gives the class the switches of tinygrad's older spelling."""

    @property
    def no_grad(cls) -> Any:
        return NoGradSetting(NO_GRAD.value)

    @no_grad.setter
    def no_grad(cls, mode: bool) -> None:
        NO_GRAD.value = bool(mode)

    @property
    def _seed(cls) -> int:
        return _core.current_seed()

    @property
    def training(cls) -> bool:
        return bool(TRAINING)

    @training.setter
    def training(cls, mode: bool) -> None:
        TRAINING.value = mode

    def __dir__(cls) -> list[str]:
        return habits.without_advice(cls, super().__dir__())


class Tensor(Creation, ArgumentForms, habits.TorchSpelling, metaclass=TensorType):
    """A lazy array. Ops record what to compute; `realize`, `numpy`, `tolist` and `item` compute it.

    `data` is a number, nested lists, bytes, a NumPy array, which are copied; or a UOp; or the path of a file.
    """

    __array_priority__ = 1000  # `array + tensor` is the tensor's job
    is_param = True  # whether an optimizer trains it

    def __init__(
        self,
        data: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        dtype = None if dtype is None else to_dtype(dtype)
        if isinstance(data, UOp):
            made = _from_node(data, dtype, device)
        elif hasattr(data, "__fspath__"):
            made = _disk().whole_file(data, dtype or dtypes.uint8)
            made = made if device is None else made.to(device)
        elif device is None or (isinstance(device, str) and not disk_path(device)):
            made = conversion.from_data(data, dtype, device)
        else:
            made = conversion.from_data(data, dtype, "CPU").to(device)
        if requires_grad and made.device is None:
            made = made.clone(device)  # a gradient needs a device to live on
        if type(made) is Tensor:
            _core.adopt(self, made)
        else:
            _disk().take_place(self, made)
        if requires_grad is not None:
            self.requires_grad = requires_grad

    # Reading.

    def numpy(self) -> np.ndarray:
        """Computes this tensor and returns a copy of its values. bfloat16 and fp8 come as float32."""
        return conversion.to_numpy(self)

    def tolist(self) -> Any:
        """Computes this tensor and returns its values as nested lists."""
        return conversion.to_lists(self)

    data = habits.DataMethod()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __str__(self) -> str:
        return _printing().as_str(self)

    def __repr__(self) -> str:
        return _printing().as_repr(self)

    def __format__(self, spec: str) -> str:
        if not spec or _core.is_tracing():
            return str(self)
        if self.numel() != 1:
            raise _core.BadTypeError(f"the format {spec!r} needs one element, not shape {self.shape}; see tolist()")
        return format(self.item(), spec)

    def _data(self) -> memoryview:
        return memoryview(conversion.to_bytes(self)).toreadonly()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Tensor becomes an array by copying; numpy.from_dlpack shares its memory")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return conversion.dlpack_device(self.device)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        # Exporting waits for the device, so the values are ready for any stream.
        return conversion.to_dlpack(self, max_version, dl_device, copy)

    # Queries.

    @property
    def max_shape(self) -> tuple[int, ...]:
        """The shape, with each symbolic size at its upper bound."""
        return tuple(map(_core.dim_hi, self.shape))

    def max_numel(self) -> int:
        return _core.dim_hi(self.numel())

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[dim]

    def element_size(self) -> int:
        if self.dtype in dtypes.weaks:
            raise _core.BadTypeError(f"element_size: {self.dtype} has no size; cast it first")
        return self.dtype.itemsize

    def nbytes(self) -> int:
        return self.numel() * self.element_size()

    def is_floating_point(self) -> bool:
        return dtypes.is_float(self.dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, reversed(range(len(self))))

    def __bool__(self) -> bool:
        raise TypeError(
            "__bool__ on Tensor is not defined; write `if t.item():`, or t.any().item() for several elements"
        )

    def __dir__(self) -> list[str]:
        return habits.without_advice(type(self), super().__dir__())

    # Copies and writes.

    def assign(self, x: Any) -> Tensor:
        """Writes `x`, broadcast to this shape, into this tensor's storage, where every view sees it."""
        if not isinstance(x, _core.Handle | int | float):
            x = Tensor(x, self.device, self.dtype)
        super().assign(x)
        if self._bits_of:
            self._write_back()
        return self

    def _write_back(self) -> None:
        if self._bits_of and _core.same_storage(self, self._bits_of[1]):
            self._bits_of[0].assign(self.bitcast(self._bits_of[0].dtype))

    _bits_of: tuple[Tensor, Tensor] | None = None  # what a `bitcast` copied, and a view of the copy

    def bitcast(self, dtype: DTypeLike | None) -> Tensor:
        """A view of these bytes as `dtype`. For another size it is a copy, and writing that writes this tensor too."""
        result = super().bitcast(dtype)
        result._bits_of = self._bits_of if _core.same_storage(result, self) else (self, result.detach())
        return result

    def clone(self, device: DeviceLike = None) -> Tensor:
        """The same values, and gradient, in a new storage."""
        return self._pass_state_to(super().clone(device))

    def to(self, device: Any = ..., dtype: DTypeLike | None = None, non_blocking: bool = False) -> Tensor:
        """A copy on `device`, with its gradient, or this tensor if it is there already; cast to `dtype` if given.

        A dtype may stand alone, and another tensor stands for its device and dtype. `non_blocking` has no effect.
        """
        device, dtype = habits.destination(device, dtype)
        if device is ...:
            return self if dtype is None else self.cast(dtype)
        if dtype is not None:
            return self.cast(dtype).to(device)
        if path := disk_path(device):
            return _disk().empty(path, self.shape, self.dtype).assign(self)
        moved = super().to(device)
        return self if moved is self else self._pass_state_to(moved)

    def to_(self, device: DeviceLike) -> Tensor:
        """Moves this tensor, and its gradient, to `device`."""
        return _disk().take_place(self, self.to(device).realize()) if disk_path(device) else super().to_(device)

    def shard(self, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """A copy on `devices`, with its gradient: split evenly along `axis`, or whole on each for None."""
        moved = _core.shard(self, devices, axis)
        return self if moved is self else self._pass_state_to(moved)

    def shard_(self, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """Moves this tensor, and its gradient, as `shard` would copy it."""
        moved = self.shard(devices, axis)
        self.grad = moved.grad
        return self.replace(moved)

    def shard_like(self, y: Tensor) -> Tensor:
        """A copy on the devices of `y`, split along the same axis."""
        moved = _core.shard_like(self, y)
        return self if moved is self else self._pass_state_to(moved)

    def _pass_state_to(self, copy: Tensor) -> Tensor:
        if not self.is_param:
            copy.is_param = False
        if (gradient := self._usable_grad()) is not None:
            copy.grad = gradient.clone(copy.device)
        return copy

    def __copy__(self) -> Tensor:
        """Another tensor on the same storage."""
        twin = Tensor(self.uop)
        twin.grad, twin.requires_grad = self._usable_grad(), self.requires_grad
        twin.__class__ = type(self)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in ("_known_grad", "_bits_of")}
        is_number = self.dtype in dtypes.weaks and not self.ndim
        values = self.item() if is_number else conversion.to_bytes(self.pad_to(self.max_shape))
        layout = (self.shape, self.dtype, self.device, _core.shard_axis(self))
        return _unpickle, (values, *layout, self._usable_grad(), self.requires_grad), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """An independent tensor. No gradient is lost unnoticed on its way to what this one was computed from."""
        from copy import deepcopy

        rebuild, arguments, state = self.__reduce__()
        twin = memo[id(self)] = rebuild(*deepcopy(arguments, memo))
        vars(twin).update(deepcopy(state, memo))
        _core.mark_copy(twin, self)
        return twin

    # Gradients.

    _known_grad: Callable[[], Tensor | None] | None = None

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this tensor. It raises if a path to it went through a freed graph."""
        gradient = _core.grad(self)
        if gradient is None:
            return None
        known = self._known_grad and self._known_grad()  # so that `t.grad is t.grad`
        if known is not None and _core.handle_id(known) == _core.handle_id(gradient):
            return known
        self._known_grad = weakref.ref(gradient)
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _core.set_grad(self, gradient)
        self._known_grad = None if gradient is None else weakref.ref(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _usable_grad(self) -> Tensor | None:
        """`grad` for a copy of this tensor, which goes without one that is incomplete or discarded."""
        return self.grad if _core.has_grad(self) else None

    def backward(
        self, gradient: Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> Tensor:
        """Adds to `grad` of every float tensor that this depends on. Without `gradient`, this must be a scalar.

        It always does what PyTorch's `retain_graph` and `create_graph` ask for.
        """
        _core.backward(self, gradient)
        return self

    def gradient(self, *targets: Tensor, gradient: Tensor | None = None) -> list[Tensor]:
        """The gradient of this tensor with respect to each target. It sets no `grad`."""
        return _core.gradient(self, gradient, targets)

    def is_param_(self, is_param: bool = True) -> Tensor:
        """Says whether optimizers train this tensor."""
        self.is_param = is_param
        return self

    # The graph.

    @property
    def uop(self) -> UOp:
        """The node for what this tensor holds now."""
        return as_node(_core.node_of(self))

    lazydata = uop

    def call(self, *lst: Tensor, fxn: Tensor | UOp, grad_fxn: Callable[..., Any] | None = None) -> Tensor:
        """The body `fxn` with these tensors for its parameters. `grad_fxn(grad, call)` gives a node for each."""
        return _core.call_graph([fxn], [self, *lst], None, None, False, False, node_rule(grad_fxn, 1))[0]

    def custom_kernel(
        self, *lst: Tensor, fxn: Callable[..., Any], grad_fxn: Callable[..., Any] | None = None
    ) -> list[Tensor]:
        """Runs the loops that `fxn` builds from a placeholder for each tensor, in place, and returns the tensors."""
        from .custom import run_loops  # which needs this module

        return run_loops([self, *lst], fxn, grad_fxn)

    # Reductions that PyTorch's programs unpack.

    def max(self, *args: Any, **options: Any) -> Tensor:
        """The greatest element along `axis`, or of all. With `dim=`, it unpacks as PyTorch's (values, indices)."""
        values = super().max(*args, **options)
        return Picked.of(values, self.argmax, options) if "dim" in options else values

    def min(self, *args: Any, **options: Any) -> Tensor:
        """The least element along `axis`, or of all. With `dim=`, it unpacks as PyTorch's (values, indices)."""
        values = super().min(*args, **options)
        return Picked.of(values, self.argmin, options) if "dim" in options else values

    def median(self, *args: Any, **options: Any) -> Tensor:
        """The lower middle element along `axis`, or of all. With `dim=`, it unpacks as PyTorch's (values, indices)."""
        values = super().median(*args, **options)
        return Picked.of(values, self.argmedian, options) if "dim" in options else values

    # tinygrad's spelling of 2024-25.

    @property
    def requires_grad(self) -> bool | None:
        """None until set. False keeps the tensor from gradients and from optimizers."""
        setting = _core.requires_grad(self)
        return None if setting < 0 else bool(setting)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool | None) -> None:
        if requires_grad is not None:
            _core.set_requires_grad(self, requires_grad)
            self.is_param = bool(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @staticmethod
    def train(mode: bool = True) -> Context:
        """`Context(TRAINING=mode)`."""
        return Context(TRAINING=mode)

    test = inference_mode = staticmethod(no_grad)

    def idiv(self, x: Any, reverse: bool = False) -> Tensor:
        return self.div(x, reverse, rounding_mode="trunc")

    def pad2d(self, padding: Sequence[int], value: Any = 0.0) -> Tensor:
        return self.pad(padding, value=value)

    def kernelize(self, *lst: Tensor) -> Tensor:
        return self

    def fuse(self) -> Tensor:
        return self

    leakyrelu = _core.Handle.leaky_relu
    xor = _core.Handle.bitwise_xor


class Picked(Tensor):
    """The result of `x.max(dim=1)`. In ops it is the values; unpacked or indexed by 0 or 1, it is PyTorch's pair."""

    _pair: tuple[Tensor, Tensor]

    @staticmethod
    def of(values: Tensor, find: Callable[..., Tensor], options: dict[str, Any]) -> Tensor:
        if not isinstance(options["dim"], int):
            return values
        picked = _core.adopt(Picked.__new__(Picked), values)
        picked._pair = values, find(**options)
        return picked

    values = property(lambda self: self._pair[0])
    indices = property(lambda self: self._pair[1])

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._pair)

    def __getitem__(self, key: Any) -> Any:
        return self._pair[key] if isinstance(key, int) else super().__getitem__(key)


def _from_node(node: UOp, dtype: DType | None, device: DeviceLike) -> Tensor:
    tensor = _core.adopt(Tensor.__new__(Tensor), _core.from_node(node)).cast(dtype)
    return tensor if device is None else tensor.to(device)


def __getattr__(name: str) -> Any:
    if name != "Function":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .function import Function  # which itself needs Tensor

    return Function


def _printing() -> Any:
    from . import printing

    return printing


def _disk() -> Any:
    from . import disk

    return disk


def _unpickle(
    values: Any, shape: Any, dtype: DType, device: Any, axis: int, grad: Tensor | None, requires_grad: bool | None
) -> Tensor:
    tensor = Tensor(
        values, device if axis < 0 else "CPU", dtype if isinstance(values, int | float) else strong_dtype(dtype)
    )
    tensor = tensor.reshape(tuple(map(_core.dim_hi, shape))).shrink_to(shape)
    if axis >= 0:
        tensor = tensor.shard(device, axis)
    tensor.grad, tensor.requires_grad = grad, requires_grad
    return tensor


habits.advise(Tensor, habits.TENSOR_REMEDIES)
_core.configure(Tensor, UOp, BY_CODE, CODES, to_dtype, conversion.to_operand, library_name)
