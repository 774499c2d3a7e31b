"""Importing this makes the CPU tensors that this thread creates from now on lazy, and runs them on Tinsmith.

They are instances of TinyTensor, a dispatch subclass. Unlike `tinsmith.torch`, this registers no device.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .aten import TABLE
from .aten.eager import Eager, Kernel, download, upload, window_of
from .aten.fallback import fallback_counts
from .aten.layouts import layout_order, like_first
from .aten.storage import Cell, Shape, Window, pending
from .aten.table import FROM_TORCH, check, has_kernel, to_type
from .dtype import dtypes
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
        with torch._C._DisableTorchDispatch():
            return eager.lend(self).requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            return eager.lend(self).requires_grad_(self.requires_grad).__dlpack__(**options)

    # torch.tensor converts the tensors in a list by these, with dispatch turned off.
    def __float__(self) -> float:
        return float(eager.item(self))

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError("only an integer tensor of one element is an index")
        return int(eager.item(self))

    def apply_(self, function: Any) -> torch.Tensor:
        return self.copy_(self.plain().apply_(function))

    def share_memory_(self) -> torch.Tensor:
        raise NotImplementedError("a lazy tensor cannot move to shared memory; share the copy that plain() gives")

    def tolist(self) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.plain().tolist()

    def __repr__(self, **options: Any) -> str:
        with torch.utils._python_dispatch._disable_current_modes():
            return repr(self.plain().requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch.utils._python_dispatch._disable_current_modes():
            return self.plain().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


class Loan(NamedTuple):
    """A storage whose memory another library shares. While that lasts, ops read and write the memory at once."""

    memory: torch.Tensor  # an ordinary vector of all the elements
    borrowed: StorageWeakRef  # the storage over that memory which was handed out


def over(storage: torch.UntypedStorage, tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor that lies in `storage` as `tensor` does in its own."""
    with torch._C._DisableTorchDispatch():
        shape, strides, offset = window_of(tensor)
        view = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, offset, shape, strides)
        return torch._neg_view(view) if tensor.is_neg() else view


class TinySubclass(Eager):
    def __init__(self) -> None:
        super().__init__()
        self.loans: weakref.WeakKeyDictionary[Cell, Loan] = weakref.WeakKeyDictionary()

    def loan_of(self, tensor: torch.Tensor) -> Loan | None:
        """Makes the storage lazy again if its borrowers are gone."""
        if not self.loans or not self.owns(tensor):
            return None
        cell = tensor.untyped_storage().cell
        loan = self.loans.get(cell)
        if loan is None or not loan.borrowed.expired():
            return loan
        cell.hold(upload(self.loans.pop(cell).memory))
        return None

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """An ordinary tensor that shares its elements with `tensor`."""
        if tensor.numel() == 0:
            return tensor.plain()
        if not self.owns(tensor):
            return over(tensor.untyped_storage(), tensor)
        if loan := self.loan_of(tensor):
            return over(torch.UntypedStorage._new_with_weak_ptr(loan.borrowed.cdata), tensor)
        cell = tensor.untyped_storage().cell
        dtype = FROM_TORCH[tensor.dtype] if cell.nbytes % tensor.itemsize == 0 else dtypes.uint8
        memory = download(cell.read(Window((cell.nbytes // dtype.itemsize,), (1,), 0), dtype))
        storage = memory.untyped_storage()[:]  # a second storage, which keeps the first alive
        self.loans[cell], cell.elements = Loan(memory, StorageWeakRef(storage)), None
        return over(storage, tensor)

    def read(self, tensor: torch.Tensor) -> Tensor:
        loan = self.loan_of(tensor)
        return super().read(over(loan.memory.untyped_storage(), tensor) if loan else tensor)

    def write(self, tensor: torch.Tensor, values: Tensor) -> None:
        loan = self.loan_of(tensor)
        super().write(over(loan.memory.untyped_storage(), tensor) if loan else tensor, values)

    def owns(self, tensor: torch.Tensor) -> bool:
        """Assigning to `data` can give a TinyTensor an ordinary storage."""
        return isinstance(tensor, TinyTensor) and hasattr(tensor.untyped_storage(), "cell")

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
            return tree_map_only(
                torch.Tensor, lambda x: x if isinstance(x, TinyTensor) else x.as_subclass(TinyTensor), results
            )

    def resize(self, tensor: torch.Tensor, shape: Any, memory_format: Any = None) -> torch.Tensor:
        if not self.owns(tensor):
            with torch._C._DisableTorchDispatch():
                return tensor.resize_(shape, memory_format=memory_format)
        grown = self.empty(shape, tensor.dtype, memory_format)
        cell = tensor.untyped_storage().cell
        if tensor.shape == grown.shape and memory_format is None:
            return tensor
        nbytes = tensor.storage_offset() * tensor.itemsize + grown.nbytes
        storage = tensor.untyped_storage()
        if nbytes > storage.nbytes():
            check(not self.loan_of(tensor), "cannot resize a storage whose memory is shared with another library")
            cell.grow(max(nbytes, cell.nbytes))
            storage = self.tensor_over(cell, (cell.nbytes,), (1,), torch.uint8).untyped_storage()
        with torch._C._DisableTorchDispatch():
            return tensor.set_(storage, tensor.storage_offset(), shape, grown.stride())

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in OWN_KERNELS:
            return OWN_KERNELS[op](*args, **kwargs)
        is_view = op.is_view and not has_kernel(op, "CompositeImplicitAutograd")  # reshape, for one, may copy
        if is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default:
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
    values = to_type(eager.read(tensor), FROM_TORCH[dtype or tensor.dtype])
    return eager.new(values, layout_order(values.shape, memory_format, like_first, [tensor]))


def one_hot(labels: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """For a subclass, PyTorch's own formula does not check the labels."""
    if not eager.owns(labels) or labels.dtype is not torch.int64 or labels.numel() == 0:
        return aten.one_hot.default.decompose(labels, num_classes)
    values = eager.read(labels)
    return eager.new(values.one_hot(values.max().item() + 1 if num_classes == -1 else num_classes).long())


# Autograd would spell the op out before a subclass sees it.
library = torch.library.Library("aten", "IMPL")
library.impl("one_hot", one_hot, "AutogradCPU")

OWN_KERNELS: dict[Any, Kernel] = {
    aten.empty.memory_format: eager.empty,
    aten.empty_strided.default: eager.empty_strided,
    aten.copy_.default: eager.copy,
    aten._to_copy.default: to_copy,
    aten._local_scalar_dense.default: eager.item,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.one_hot.default: one_hot,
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
    return (device is None or device.type == "cpu") and (
        dtype is None or (dtype in FROM_TORCH and not dtype.is_complex)
    )


mode = TinyMode()
mode.__enter__()
register_optimizer_step_post_hook(lambda optimizer, args, kwargs: pending.flush())
