"""Runs ATen ops one at a time on PyTorch tensors whose storages have a Cell, for the device and for the subclass.

An op is served by the first of these that applies: the table; the op without its in-place or out= writing; PyTorch's
decomposition; the CPU, if that is allowed.
"""

from __future__ import annotations

import abc
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .. import _core
from ..tensor import Tensor
from . import network
from .draws import DRAWING, Draws, new_key
from .fallback import CPU_FALLBACK, fallback_counts
from .layouts import layout_order, like_images, rule_for
from .storage import Cell, Shape, Window, dense_strides, pending
from .table import (
    CATEGORY,
    FROM_TORCH,
    PLACEMENT,
    TABLE,
    TO_TORCH,
    check,
    decompositions,
    from_torch_dtype,
    takes_complex,
    to_type,
    uncovered,
    written_arguments,
)

aten = torch.ops.aten
Kernel = Callable[..., Any]

# These take positions from a CPU tensor too.
TAKES_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def window_of(tensor: torch.Tensor) -> Window:
    return Window(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Each element of a broadcast view once."""
    if 0 not in tensor.stride():
        return tensor
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(shape, tensor.stride())


def with_pending_signs(values: Tensor, tensor: torch.Tensor) -> Tensor:
    """Applies the negation and conjugation that `tensor` only notes."""
    values = values.conj() if tensor.is_conj() else values
    return -values if tensor.is_neg() else values


def has_complex(args: Any, dtype: torch.dtype | None) -> bool:
    return (dtype is not None and dtype.is_complex) or any(
        isinstance(each, torch.Tensor) and each.is_complex() for each in args
    )


def upload(tensor: torch.Tensor) -> Tensor:
    """A copy of an ordinary tensor."""
    dtype = from_torch_dtype(tensor.dtype)
    with torch._C._DisableTorchDispatch():
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    pending.add_upload(dense.nbytes)
    return _core.from_data(dense.data_ptr() or b"", tuple(dense.shape), dtype)


def download(values: Tensor) -> torch.Tensor:
    pending.flush()
    with torch._C._DisableTorchDispatch():
        result = torch.empty(values.shape, dtype=TO_TORCH[values.dtype], device="cpu")
    if result.nbytes:
        _core.read_into(values, result.data_ptr(), result.nbytes)
    return result


def input_signature(op: Any) -> list[tuple[str, str]]:
    arguments = (each for each in op._schema.arguments if not each.is_out and each.name not in ("dtype", *PLACEMENT))
    return [(each.name, str(each.type)) for each in arguments]


@functools.cache
def functional_form(op: Any) -> Any:
    """The overload that returns what the in-place or out= `op` writes, or None."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None) if op.namespace == "aten" and written_arguments(op) else None
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        if input_signature(other) == input_signature(op) and not written_arguments(other):
            return other
    return None


def is_in_place(op: Any) -> bool:
    return [(each.name, str(each.type)) for each in written_arguments(op)] == [("self", "Tensor")]


class Active(threading.local):
    """The decompositions that this thread is inside. One that leads back to itself covers nothing."""

    def __init__(self) -> None:
        self.ops: set[Any] = set()


class Eager(abc.ABC):
    """What the device and the subclass share. They differ in what a tensor of theirs is."""

    def __init__(self) -> None:
        self._active = Active()
        self.kernel = functools.cache(self._kernel)

    @abc.abstractmethod
    def owns(self, tensor: torch.Tensor) -> bool: ...

    @abc.abstractmethod
    def tensor_over(self, cell: Cell, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor: ...

    @abc.abstractmethod
    def foreign(self, tensor: torch.Tensor) -> Tensor:
        """The values of an operand that is not ours."""

    # Tensors.

    def read(self, tensor: torch.Tensor) -> Tensor:
        if not self.owns(tensor):
            return self.foreign(tensor)
        values = tensor.untyped_storage().cell.read(window_of(tensor), from_torch_dtype(tensor.dtype))
        return with_pending_signs(values, tensor)

    def write(self, tensor: torch.Tensor, values: Tensor) -> None:
        """Broadcasts and converts `values`, as copy_ does."""
        window = window_of(tensor)
        values = to_type(values, from_torch_dtype(tensor.dtype))
        values = values if values.shape == window.shape else values.expand(window.shape)
        if not self.owns(tensor):
            with torch._C._DisableTorchDispatch():
                tensor.copy_(download(values))
            return
        if 0 in window.strides and any(size > 1 and not stride for size, stride in zip(window.shape, window.strides)):
            raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
        tensor.untyped_storage().cell.write(window, with_pending_signs(values, tensor))
        pending.bound()

    def new(self, values: Tensor, order: Shape | None = None) -> torch.Tensor:
        shape, dtype = values.shape, values.dtype
        cell = Cell(values.numel() * dtype.itemsize)
        cell.hold(values if order is None else values.permute(order))
        pending.bound()
        return self.tensor_over(cell, shape, dense_strides(shape, order), TO_TORCH[dtype])

    def empty_strided(self, shape: Any, strides: Any, dtype: torch.dtype | None = None, **placement: Any) -> Any:
        dtype = dtype or torch.get_default_dtype()
        if any(size < 0 for size in shape):
            raise RuntimeError(f"cannot make a tensor with a negative size: {shape}")
        count = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        return self.tensor_over(Cell(count * from_torch_dtype(dtype).itemsize), tuple(shape), tuple(strides), dtype)

    def empty(self, shape: Any, dtype: torch.dtype | None = None, memory_format: Any = None, **placement: Any) -> Any:
        shape = tuple(shape)
        return self.empty_strided(shape, dense_strides(shape, layout_order(shape, memory_format)), dtype)

    def copy(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        if target.dtype not in FROM_TORCH and not self.owns(target):
            return target.copy_(download(self.read(source)))
        self.write(target, self.read(source) if self.owns(source) else upload(source))
        return target

    def item(self, tensor: torch.Tensor) -> Any:
        pending.flush()
        return self.read(tensor).item()

    def batch_norm(self, x: torch.Tensor, weight: Any, bias: Any, *options: Any) -> tuple[torch.Tensor, ...]:
        """Changes the running statistics, although the schema of native_batch_norm does not say so."""
        *results, new_mean, new_var = network.batch_norm(*self.convert((x, weight, bias, *options)))
        running_mean, running_var, training = options[:3]
        order = like_images(x.shape, [x])
        results = [self.new(results[0], order), *map(self.new, results[1:])]
        if training and running_mean is not None:
            self.write(running_mean, new_mean)
            self.write(running_var, new_var)
        return tuple(results)

    # Kernels.

    def convert(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.read(value)
        if isinstance(value, list | tuple):
            return [self.convert(item) for item in value]
        return from_torch_dtype(value) if isinstance(value, torch.dtype) else value

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The table's function for `op`, on PyTorch's arguments."""
        function = TABLE[op]
        if op.overloadpacket in TAKES_CPU_INDICES:
            indices = [x if x is None or self.owns(x) else self.new(upload(x)) for x in args[1]]
            args = (args[0], indices, *args[2:])
        if torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket is not aten.index:
            pending.flush()
        options = {name: self.convert(value) for name, value in kwargs.items() if name not in PLACEMENT}
        if function in DRAWING:
            draws = Draws(new_key(None, options.pop("generator", None)))
            return function(draws, *map(self.convert, args), **options)
        return function(*map(self.convert, args), **options)

    def _from_table(self, op: Any) -> Kernel:
        rule, needs_reals = rule_for(op), not takes_complex(op)

        def wrap(values: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if not isinstance(values, Tensor):
                return None if values is None else type(values)(wrap(each, args, kwargs) for each in values)
            return self.new(values, layout_order(values.shape, kwargs.get("memory_format"), rule, args))

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if needs_reals and has_complex(args, kwargs.get("dtype")):
                return self.last_resort(op, args, kwargs)
            return wrap(self.compute(op, args, kwargs), args, kwargs)

        return kernel

    def _store(self, op: Any, target: torch.Tensor, values: Tensor) -> None:
        if CATEGORY[values.dtype] > CATEGORY[FROM_TORCH[target.dtype]]:
            raise RuntimeError(f"{op}: result type {values.dtype} can't be cast to the output type {target.dtype}")
        if values.shape != target.shape:
            raise RuntimeError(f"{op}: output with shape {tuple(target.shape)} doesn't match the shape {values.shape}")
        self.write(target, values)

    def _in_place(self, op: Any, functional: Any) -> Kernel:
        def kernel(target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if functional in TABLE and (takes_complex(functional) or not target.is_complex()):
                part = without_repeats(target) if op.overloadpacket in (aten.fill_, aten.zero_) else target
                self._store(op, part, self.compute(functional, (part, *args), kwargs))
            else:
                self._store(op, target, self.read(self.kernel(functional)(target, *args, **kwargs)))
            return target

        return kernel

    def _into_arguments(self, op: Any, functional: Any) -> Kernel:
        """For an op that writes to several of its arguments, or to a list. `functional` returns them in that order."""
        places = [op._schema.arguments.index(each) for each in written_arguments(op)]

        def kernel(*args: Any, **kwargs: Any) -> Any:
            targets, results = [args[place] for place in places], self.compute(functional, args, kwargs)
            for target, values in zip(tree_leaves(targets), tree_leaves(results), strict=True):
                self._store(op, target, values)
            return args[0] if op._schema.returns else None

        return kernel

    def _into_outputs(self, op: Any, functional: Any) -> Kernel:
        names = [each.name for each in written_arguments(op)]
        accepted = [{each.name for each in form._schema.arguments} for form in (op, functional)]
        takes_dtype_from_output = "dtype" in accepted[1] and not ("dtype" in accepted[0] and "self" not in accepted[0])

        def kernel(*args: Any, **kwargs: Any) -> Any:
            targets = [kwargs.pop(name) for name in names]
            if takes_dtype_from_output and kwargs.get("dtype") is None:
                kwargs["dtype"] = targets[0].dtype
            if "device" in accepted[1]:
                kwargs["device"] = targets[0].device
            results = self.kernel(functional)(*args, **kwargs)
            flat_targets = [each for target in targets for each in (target if isinstance(target, list) else [target])]
            for target, result in zip(flat_targets, [results] if isinstance(results, torch.Tensor) else results):
                self._store(
                    op, target if target.shape == result.shape else target.resize_(result.shape), self.read(result)
                )
            return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

        return kernel

    def _decomposed(self, op: Any) -> Kernel:
        formula = decompositions().get(op)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if formula is not None and op not in self._active.ops:
                self._active.ops.add(op)
                try:
                    result = formula(*args, **kwargs)
                finally:
                    self._active.ops.remove(op)
                if result is not NotImplemented:
                    return self._as_promised(op, result, args)
            return self.last_resort(op, args, kwargs)

        return kernel

    def _as_promised(self, op: Any, result: Any, args: Any) -> Any:
        """A decomposition may return a view of its input where the op promises a new tensor, or lose its layout."""
        if not isinstance(result, torch.Tensor) or op._schema.returns[0].alias_info:
            return result
        if rule_for(op) is like_images and (order := like_images(result.shape, args)):
            return self.new(self.read(result), order)
        shared = any(isinstance(each, torch.Tensor) and torch._C._is_alias_of(each, result) for each in args)
        return result.clone() if shared else result

    def last_resort(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not CPU_FALLBACK:
            raise uncovered(op)
        fallback_counts[str(op)] += 1
        copies: dict[int, torch.Tensor] = {}

        def to_cpu(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and self.owns(value):
                return copies.setdefault(id(value), download(self.read(value)))
            return torch.device("cpu") if isinstance(value, torch.device) else value

        cpu_args, cpu_kwargs = tree_map(to_cpu, (args, kwargs))
        with torch._C._DisableTorchDispatch():
            results = op(*cpu_args, **cpu_kwargs)

        given = {**dict(zip((each.name for each in op._schema.arguments), args)), **kwargs}
        originals = {}
        for target in tree_leaves([given.get(each.name) for each in written_arguments(op)]):
            if id(target) in copies:
                copy = copies[id(target)]
                originals[id(copy)] = self.copy(target.resize_(copy.shape), copy)

        def from_cpu(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return originals[id(value)] if id(value) in originals else self.new(upload(value))

        return tree_map(from_cpu, results)

    def _kernel(self, op: Any) -> Kernel:
        if op in (aten.native_batch_norm.default, aten._native_batch_norm_legit.default):
            return self.batch_norm
        if op.overloadpacket is aten._assert_async:
            return lambda condition, *message: check(self.item(condition), *message)
        functional = op if op in TABLE else functional_form(op)
        if functional is None:
            return self._decomposed(op)
        if is_in_place(op):
            return self._in_place(op, functional)
        if functional is op:
            return self._from_table(op)
        if any(each.is_out for each in op._schema.arguments):
            return self._into_outputs(op, functional)
        return self._into_arguments(op, functional) if functional in TABLE else self._decomposed(op)
