"""The ways to make a Tensor that take Python's own objects: paths, addresses, and shapes in several spellings."""

from __future__ import annotations

from . import _core, conversion, habits, tensor
from .device import disk_path
from .download import fetch
from .dtype import dtypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self

    from .argument_forms import Sizes
    from .dtype import DTypeLike
    from .tensor import DeviceLike, Tensor


class Creation(_core.Handle):
    """A base of Tensor."""

    __slots__ = ()

    @staticmethod
    def const(b: Any, dtype: DTypeLike | None = None) -> Tensor:
        """A number with no device."""
        return tensor.Tensor(b, dtype=dtype)

    @staticmethod
    def empty(*shape: Any, device: DeviceLike = None, dtype: DTypeLike | None = None, **older: Any) -> Tensor:
        """Storage whose values are not set. On the device "DISK:path", the start of that file."""
        if dtype in dtypes.weaks:
            raise _core.BadTypeError(f"empty: cannot create storage for the weak type {dtype}")
        if path := disk_path(device):
            return tensor._disk().empty(
                path, tensor.Tensor(0).expand(*shape or [()]).shape, dtype or dtypes.default_float
            )
        return _core.Handle.empty(*shape, device=device, dtype=dtype, **older)

    @staticmethod
    def full(
        shape: Any,
        fill_value: Any,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        buffer: bool = True,
        **older: Any,
    ) -> Tensor:
        """Storage filled with `fill_value`. Without a `buffer` it is a constant, which has no device."""
        if not buffer:
            value = tensor.Tensor(fill_value, dtype=dtype)
            return value.expand(shape).const_like(value)
        if disk_path(device):
            return _core.Handle.full(shape, fill_value, dtype, "CPU", **older).to(device)
        return _core.Handle.full(shape, fill_value, dtype, device, **older)

    @staticmethod
    def zeros(*shape: Any, **options: Any) -> Tensor:
        """Storage filled with 0. It takes the options of `full`."""
        return Creation.full(fill_value=0.0, **_with_shape(shape, options))

    @staticmethod
    def ones(*shape: Any, **options: Any) -> Tensor:
        """Storage filled with 1. It takes the options of `full`."""
        return Creation.full(fill_value=1.0, **_with_shape(shape, options))

    def full_like(
        self,
        fill_value: Any,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        buffer: bool = True,
        **older: Any,
    ) -> Self:
        """`full` with the shape of this tensor, and by default its dtype and device."""
        return super().full_like(fill_value, dtype, device, **older) if buffer else self.const_like(fill_value, dtype)

    def zeros_like(self, *args: Any, **options: Any) -> Self:
        """`full_like` with 0."""
        return self.full_like(0, *args, **options)

    def ones_like(self, *args: Any, **options: Any) -> Self:
        """`full_like` with 1."""
        return self.full_like(1, *args, **options)

    @staticmethod
    def normal(*shape: Any, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> Tensor:
        """Normal random numbers. `mean` may be a tensor."""
        habits.check_sizes("normal", shape, "mean=0, std=1")
        if isinstance(mean, tensor.Tensor):
            return _core.Handle.normal(*shape, std=std, **options) + mean
        return _core.Handle.normal(*shape, mean=mean, std=std, **options)

    @staticmethod
    def randint(*shape: Any, **options: Any) -> Tensor:
        """Random integers from `low` to `high` - 1, by default from 0 to 9."""
        habits.check_sizes("randint", shape, "low=0, high=10")
        return _core.Handle.randint(*shape, **options)

    @staticmethod
    def arange(
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        *,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """start, start + step, ... up to but without `stop`, or from 0 up to `start`. It has no device unless given."""
        try:
            values = _core.adopt(tensor.Tensor.__new__(tensor.Tensor), _core.arange(start, stop, step, dtype))
        except IndexError as error:
            raise OverflowError(*error.args) from None
        if device is not None or requires_grad:
            values = values.clone(device)
        values.requires_grad = requires_grad
        return values

    @staticmethod
    def invalids(*shape: Any, device: DeviceLike = None, dtype: DTypeLike | None = None) -> Tensor:
        """Storage whose values are not set."""
        return Creation.empty(*shape, device=device, dtype=dtype)

    @staticmethod
    def from_blob(ptr: int, shape: Sizes, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
        """A tensor over the memory at the address `ptr`, which the caller keeps alive."""
        return _core.from_memory(ptr, shape, dtype or dtypes.default_float, device, True, None)

    @staticmethod
    def from_url(url: str, gunzip: bool = False, **kwargs: Any) -> Tensor:
        """The bytes of a download, which is cached on disk."""
        return tensor.Tensor(fetch(url, gunzip=gunzip), **kwargs)

    @staticmethod
    def from_dlpack(source: Any) -> Tensor:
        """A tensor that shares the memory of another library's array."""
        return conversion.from_dlpack(source)


def _with_shape(sizes: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Makes f(2, 3), f((2, 3)) and f(shape=(2, 3)) the same."""
    sizes = sizes or (options.pop("size", ()),)
    return {"shape": sizes[0] if len(sizes) == 1 else sizes, **options}
