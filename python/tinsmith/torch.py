"""Importing this registers the PyTorch device "tiny", whose tensors are lazy and run on Tinsmith's default device.

Import it before any backward pass, and not in a process that also uses PyTorch's CUDA device: PyTorch allows one
accelerator.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .aten import TABLE
from .aten.autograd_thread import with_callers_settings
from .aten.composites import composites
from .aten.eager import Eager, functional_form, is_in_place, upload
from .aten.fallback import fallback_counts
from .aten.layouts import layout_order
from .aten.storage import Cell, Shape, dense_strides, pending
from .aten.table import overloads_of
from .device import Device
from .tensor import Tensor

__all__ = ["fallback_counts", "synchronize"]

aten = torch.ops.aten
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def synchronize(device: object = None) -> None:
    """Computes all pending work, and waits for it."""
    pending.flush()
    Device.default.synchronize()


class DeviceModule(types.ModuleType):
    """`torch.tiny`. Random ops draw from the CPU's generator, so there is no state of its own to seed or save."""

    synchronize = staticmethod(synchronize)
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    device = staticmethod(lambda device: contextlib.nullcontext())
    manual_seed = staticmethod(lambda seed: torch.default_generator.manual_seed(seed))
    manual_seed_all = staticmethod(lambda seed: None)
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


class DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        # PyTorch asks while a gradient hook's exception is still set, and aborts the process if that comes through.
        try:
            return torch._C._autograd.DeviceType(PRIVATE_USE)
        except BaseException:
            return PRIVATE_USE


PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1
_setup_privateuseone_for_python_backend("tiny", DeviceModule("torch.tiny"), device_guard=DeviceGuard())
TINY = torch.device("tiny", 0)

# Serializers tell storages apart by their addresses. These are never read, and no process can map them.
addresses = itertools.count(1 << 60, 1 << 40)


def storage_for(cell: Cell) -> torch.UntypedStorage:
    storage = torch._C._construct_storage_from_data_pointer(next(addresses) % (1 << 62) | 1 << 62, TINY, cell.nbytes)
    storage.cell = cell
    return storage


def bind(tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    """The CPU's kernel changes only the tensor's description."""
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, offset, shape, strides)


class TinyDevice(Eager):
    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.is_tiny

    def tensor_over(self, cell: Cell, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        return bind(torch._C._acc.create_empty_tensor((), dtype), storage_for(cell), 0, shape, strides)

    def foreign(self, tensor: torch.Tensor) -> Tensor:
        if tensor.ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found tiny and {tensor.device}")
        return upload(tensor)


eager = TinyDevice()


def set_storage(tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any = ()) -> torch.Tensor:
    strides = strides or dense_strides(tuple(shape))
    count = 0 if 0 in shape else offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if count * tensor.itemsize > storage.nbytes():
        # The storage cannot grow, so a larger one takes over its cell.
        storage.cell.grow(max(count * tensor.itemsize, storage.cell.nbytes))
        storage = storage_for(storage.cell)
    return bind(tensor, storage, offset, shape, strides)


def resize(tensor: torch.Tensor, shape: Any, memory_format: Any = None) -> torch.Tensor:
    if tensor.shape == tuple(shape) and memory_format is None:
        return tensor
    strides = dense_strides(tuple(shape), layout_order(tuple(shape), memory_format))
    return set_storage(tensor, tensor.untyped_storage(), tensor.storage_offset(), shape, strides)


def to_copy(tensor: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """Drops `non_blocking`, for which PyTorch would want pinned memory."""
    return torch.empty_like(tensor, **options).copy_(tensor)


def checked(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create_on_first_device(*args: Any, device: torch.device | None = None, **options: Any) -> torch.Tensor:
        if device is not None and device.index:
            raise RuntimeError(f"there is no device {device}: Tinsmith gives PyTorch one, tiny:0")
        return create(*args, **options)

    return create_on_first_device


STORAGE_KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": checked(eager.empty),
    "empty_strided": checked(eager.empty_strided),
    "_copy_from": lambda source, target, non_blocking=False: eager.copy(target, source),
    "_to_copy": to_copy,
    "_local_scalar_dense": eager.item,
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "resize_": resize,
    "set_": lambda x: set_storage(x, storage_for(Cell(0)), 0, (0,)),
    "set_.source_Storage": lambda x, storage: set_storage(x, storage, 0, (storage.nbytes() // x.itemsize,)),
    "set_.source_Storage_storage_offset": set_storage,
    "set_.source_Tensor": lambda x, y: set_storage(x, y.untyped_storage(), y.storage_offset(), y.shape, y.stride()),
}
for name in ("as_strided", "view", "view_as_real", "view_as_complex", "_reshape_alias", "unfold", "is_set_to"):
    STORAGE_KERNELS[name] = functools.partial(getattr(aten, name).default.redispatch, CPU_KEYS)

# Views are PyTorch's business, and so is whatever it does by way of the kernels above.
LEFT_TO_PYTORCH = {aten._unsafe_view, aten.empty_like, aten.empty_permuted, aten.copy, aten.copy_}


def served_directly() -> list[Any]:
    """The table's ops and their in-place forms. Others arrive by the fallback, after PyTorch has made their output."""
    ops = [op for op in TABLE if op.namespace == "aten" and not op.is_view]
    for name in {op.overloadpacket.__name__ for op in ops}:
        packet = getattr(aten, f"{name}_", None)
        in_place = [
            op for overload in (packet.overloads() if packet else ()) for op in overloads_of(f"{name}_.{overload}")
        ]
        ops += [op for op in in_place if is_in_place(op) and functional_form(op) in TABLE]
    ops += [aten.pixel_shuffle.default, aten.pixel_unshuffle.default]  # PyTorch's generic kernels lose channels_last
    taken = {op for name in STORAGE_KERNELS for op in overloads_of(name if "." in name else f"{name}.default")}
    return [op for op in dict.fromkeys(ops) if op not in taken and op.overloadpacket not in LEFT_TO_PYTORCH]


def autocast(op: Any, to_lower: bool) -> Callable[..., Any]:
    def cast_and_run(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("tiny") if to_lower else torch.float32

        def cast(x: torch.Tensor) -> torch.Tensor:
            return x.to(dtype) if x.is_floating_point() and x.dtype is not torch.float64 else x

        with torch.autocast("tiny", enabled=False):
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, cast, (args, kwargs))
            return op(*args, **kwargs)

    return cast_and_run


AUTOCAST_LOWER = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "convolution", "scaled_dot_product_attention"]
AUTOCAST_LOWER += ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"]
AUTOCAST_LOWER += ["mv", "addmv", "addbmm", "einsum", "prelu"]
AUTOCAST_FLOAT32 = ["softmax.int", "log_softmax.int", "layer_norm", "group_norm", "cross_entropy_loss", "nll_loss"]
AUTOCAST_FLOAT32 += ["mse_loss", "binary_cross_entropy_with_logits", "exp", "log", "cumsum", "logsumexp"]
AUTOCAST_FLOAT32 += ["expm1", "log1p", "log2", "log10", "reciprocal", "rsqrt", "softplus", "sinh", "cosh", "tan"]
AUTOCAST_FLOAT32 += ["pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "sum", "sum.dim_IntList", "prod"]
AUTOCAST_FLOAT32 += ["prod.dim_int", "cumprod", "linalg_vector_norm", "cosine_similarity", "cdist", "kl_div"]
AUTOCAST_FLOAT32 += ["l1_loss", "smooth_l1_loss", "huber_loss", "grid_sampler"]


def register() -> list[torch.library.Library]:
    """The registrations last as long as the libraries that this returns."""
    ops, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in STORAGE_KERNELS.items():
        ops.impl(name, with_callers_settings(kernel), "PrivateUse1")
    for op in served_directly():
        takes_device = any(argument.name == "device" for argument in op._schema.arguments)
        kernel = checked(eager.kernel(op)) if takes_device else eager.kernel(op)
        ops.impl(op, with_callers_settings(kernel), "PrivateUse1")
    any_op = with_callers_settings(lambda op, *args, **kwargs: eager.kernel(op)(*args, **kwargs))
    everything.fallback(any_op, "PrivateUse1")

    for (op, formula), key in itertools.product(composites().items(), ("PrivateUse1", "AutogradPrivateUse1")):
        ops.impl(op, formula, key)

    # Without this, Module.to("tiny") would replace Parameters, and so untie shared weights.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        ops.impl("_has_compatible_shallow_copy_type", lambda a, b: True, key)
    # The copy honours these two bits itself.
    for key in ("Conjugate", "Negative"):
        ops.impl("_copy_from", torch.library.fallthrough_kernel, key)

    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in AUTOCAST_LOWER + AUTOCAST_FLOAT32:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        ops.impl(op, autocast(op, to_lower=name in AUTOCAST_LOWER), "AutocastPrivateUse1")
    return [ops, everything]


def new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    """PyTorch has no allocator for the device, and would crash, so a storage is made by way of a tensor."""
    if kwargs.get("device") is None or torch.device(kwargs["device"]).type != "tiny":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=TINY).untyped_storage()
    return storage_for(Cell(args[0] if args else 0))


libraries = register()
torch.UntypedStorage.__new__ = staticmethod(new_storage)
# A step ends the lazy graph at the same place each time, so that every step finds the plan of the one before.
register_optimizer_step_post_hook(lambda optimizer, args, kwargs: pending.flush())
