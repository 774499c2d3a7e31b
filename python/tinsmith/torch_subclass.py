"""Importing this makes the CPU tensors that this thread creates from now on lazy, and runs them on Tinsmith.

They are instances of TinyTensor, a dispatch subclass. Unlike `tinsmith.torch`, this registers no device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .aten import TABLE
from .aten.eager import Eager, Kernel, download, layout_order, upload
from .aten.fallback import fallback_counts
from .aten.storage import Cell, Shape, pending
from .aten.table import FROM_TORCH, has_kernel
from .tensor import Tensor

__all__ = ["TinyTensor", "fallback_counts", "mode"]

aten = torch.ops.aten


class TinyTensor(torch.Tensor):
    """A CPU tensor with no memory of PyTorch's. Its values are in the Cell of its storage."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return eager.run(op, args, kwargs or {})

    def plain(self) -> torch.Tensor:
        """Computes this tensor and returns its values as an ordinary one."""
        return download(eager.read(self))

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the values: unlike that of an ordinary tensor, it shares no memory."""
        with torch._C._DisableTorchDispatch():
            return self.plain().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.plain().tolist()

    def __repr__(self, **options: Any) -> str:
        with torch.utils._python_dispatch._disable_current_modes():
            return repr(self.plain().requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch.utils._python_dispatch._disable_current_modes():
            return self.plain().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


class TinySubclass(Eager):
    def owns(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, TinyTensor)

    def tensor_over(self, cell: Cell, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.Tensor._make_wrapper_subclass(TinyTensor, shape, strides, dtype=dtype, device="cpu")
        tensor.untyped_storage().cell = cell
        return tensor

    def foreign(self, tensor: torch.Tensor) -> Tensor:
        return upload(tensor)

    def view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch's own kernel works out the strides. It reads no values, and its result shares the storage."""
        with torch._C._DisableTorchDispatch():
            results = op(*args, **kwargs)
            return tree_map_only(torch.Tensor, lambda x: x if self.owns(x) else x.as_subclass(TinyTensor), results)

    def resize(self, tensor: torch.Tensor, shape: Any, memory_format: Any = None) -> torch.Tensor:
        grown = self.empty(shape, tensor.dtype, memory_format)
        cell = tensor.untyped_storage().cell
        if tensor.shape == grown.shape and memory_format is None:
            return tensor
        nbytes = tensor.storage_offset() * tensor.itemsize + grown.nbytes
        storage = tensor.untyped_storage()
        if nbytes > storage.nbytes():
            cell.grow(max(nbytes, cell.nbytes))
            storage = self.tensor_over(cell, (cell.nbytes,), (1,), torch.uint8).untyped_storage()
        with torch._C._DisableTorchDispatch():
            return tensor.set_(storage, tensor.storage_offset(), shape, grown.stride())

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in OWN_KERNELS:
            return OWN_KERNELS[op](*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default:
            return self.view(op, args, kwargs)
        if op in TABLE:
            return self.kernel(op)(*args, **kwargs)
        with mode:  # a composite kernel or a decomposition may call factories
            if has_kernel(op, "CompositeImplicitAutograd"):
                return op.decompose(*args, **kwargs)
            if op.__name__.startswith("_foreach_"):
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
            return self.kernel(op)(*args, **kwargs)

    def last_resort(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if has_kernel(op, "CompositeExplicitAutograd") and not has_kernel(op, "CPU"):
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return super().last_resort(op, args, kwargs)


eager = TinySubclass()


def to_copy(tensor: torch.Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **rest: Any) -> Any:
    if (device is not None and device.type != "cpu") or (dtype or tensor.dtype) not in FROM_TORCH:
        with torch._C._DisableTorchDispatch():
            return tensor.plain().to(device, dtype)
    values = eager.read(tensor).cast(FROM_TORCH[dtype or tensor.dtype])
    return eager.new(values, layout_order(values.shape, [tensor], memory_format))


OWN_KERNELS: dict[Any, Kernel] = {
    aten.empty.memory_format: eager.empty,
    aten.empty_strided.default: eager.empty_strided,
    aten.copy_.default: eager.copy,
    aten._to_copy.default: to_copy,
    aten._local_scalar_dense.default: eager.item,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.resize_.default: eager.resize,
    aten.lift_fresh.default: lambda x: x if eager.owns(x) else eager.new(upload(x)),
}


class TinyMode(TorchDispatchMode):
    """Catches the ops that make a tensor from none, which a subclass never sees."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if TinyTensor in types or is_cpu_factory(op, args, kwargs):
            return eager.run(op, args, kwargs)
        return op(*args, **kwargs)


def is_cpu_factory(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op is aten.lift_fresh.default:
        # A storage that cannot grow is borrowed, as from NumPy, and has to stay shared.
        return args[0].is_cpu and args[0].dtype in FROM_TORCH and args[0].untyped_storage().resizable()
    if op not in TABLE or any(isinstance(each, torch.Tensor) for each in tree_leaves((args, kwargs))):
        return False
    if op is aten.empty.memory_format and 0 in args[0]:
        return False  # torch.load points such a tensor at a storage of PyTorch's
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    return (device is None or device.type == "cpu") and (dtype is None or dtype in FROM_TORCH)


mode = TinyMode()
mode.__enter__()
register_optimizer_step_post_hook(lambda optimizer, args, kwargs: pending.flush())
