"""What people who come from PyTorch reach for: short spellings of our ops, and errors that say what to write."""

from __future__ import annotations

import collections
import functools

from . import _core, conversion
from .dtype import DType, dtypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .tensor import Tensor


class Advice:
    """Stands for an attribute that a class lacks. Unlike `__getattr__`, it does not slow the others down."""

    def __init__(self, name: str, remedy: str) -> None:
        self.name, self.remedy = name, remedy

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no attribute {self.name!r}; {self.remedy}")


def advise(kind: type, remedies: dict[str, str]) -> None:
    """Each key of `remedies` lists some names."""
    for names, remedy in remedies.items():
        for name in names.split():
            if not hasattr(kind, name):
                setattr(kind, name, Advice(name, remedy))


def without_advice(kind: type, names: Any) -> list[str]:
    """`names` for `dir`."""
    return [name for name in names if not isinstance(_static(kind, name), Advice)]


def _static(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _in_place(name: str) -> Callable[..., Tensor]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.assign(getattr(self, name)(*args, **kwargs))

    method.__doc__ = f"`{name}`, in place."
    return method


class TorchSpelling:
    """PyTorch's names for what a Tensor does under another."""

    __slots__ = ()

    def dim(self: Any) -> int:
        """`ndim`."""
        return self.ndim

    def cpu(self: Any) -> Tensor:
        """`to("CPU")`."""
        return self.to("CPU")

    def cuda(self: Any) -> Tensor:
        """`to("CUDA")`."""
        return self.to("CUDA")

    def type_as(self: Any, other: Tensor) -> Tensor:
        """`cast` to the dtype of `other`."""
        return self.cast(other.dtype)

    def view_as(self: Any, other: Tensor) -> Tensor:
        """`reshape` to the shape of `other`."""
        return self.reshape(other.shape)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        """`expand` to the shape of `other`."""
        return self.expand(other.shape)

    def narrow(self: Any, dim: int, start: int, length: int) -> Tensor:
        """A view of `length` positions along an axis."""
        return _core.narrow(self, dim, start + self.shape[dim] if start < 0 else start, length)

    def unbind(self: Any, dim: int = 0) -> tuple[Tensor, ...]:
        """A view for each position along an axis, without that axis."""
        return tuple(self.narrow(dim, i, 1).squeeze(dim) for i in range(self.shape[dim]))

    def copy_(self: Any, source: Tensor) -> Tensor:
        """`assign`, from any dtype and device."""
        return self.assign(source.to(self.device, self.dtype))

    def fill_(self: Any, value: Any) -> Tensor:
        """`assign` of one number."""
        return self.assign(self.const_like(value))

    def zero_(self: Any) -> Tensor:
        """`assign` of 0."""
        return self.fill_(0)

    add_, sub_, mul_, div_, clamp_, masked_fill_ = map(_in_place, "add sub mul div clamp masked_fill".split())


class Data(functools.partial):
    """`tensor.data`, which is a method here, and a detached tensor in PyTorch."""

    REMEDY = "Tensor.data is a method that gives bytes; for PyTorch's, read t.detach() and write t.assign(value)"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self.REMEDY)

    def refuse(self, *_: Any) -> NoReturn:
        raise _core.BadTypeError(Data.REMEDY)

    __add__ = __sub__ = __mul__ = __truediv__ = __getitem__ = __setitem__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = refuse


class DataMethod:
    """`data()` computes this tensor and returns a read-only view of a copy of its values."""

    def __get__(self, x: Tensor | None, owner: type) -> Callable[..., memoryview]:
        return conversion.to_memoryview if x is None else Data(conversion.to_memoryview, x)

    def __set__(self, x: Tensor, value: Any) -> None:
        raise _core.BadTypeError(Data.REMEDY)


Ranked = collections.namedtuple("Ranked", "values indices")


def destination(device: Any, dtype: Any) -> tuple[Any, Any]:
    """The device, or ... for none, and the dtype that the arguments of `to` stand for."""
    if isinstance(device, _core.Handle):
        return device.device or ..., device.dtype
    named = getattr(dtypes, device, None) if isinstance(device, str) else device
    return (..., device) if isinstance(named, DType | type) else (device, dtype)


def check_sizes(op: str, sizes: tuple[Any, ...], example: str) -> None:
    """PyTorch's `randint` and `normal` take their parameters first, and then a tuple of sizes."""
    if len(sizes) > 1 and isinstance(sizes[-1], tuple | list):
        raise _core.BadValueError(f"{op}: give the sizes first and the rest by name, as in {op}(2, 3, {example})")


TENSOR_REMEDIES = {
    "values indices": "max(axis) gives values and argmax(axis) positions, and max(dim=axis) has both",
    "t": "write x.T",
    "mT": "write x.transpose(-1, -2)",
    "mm bmm mv": "write a @ b",
    "outer": "write a[:, None] * b",
    "type astype": "write x.cast(dtype)",
    "tensor as_tensor from_numpy": "write Tensor(data)",
    "new_zeros new_ones new_full new_empty new_tensor": "write Tensor.zeros(shape, dtype=x.dtype, device=x.device)",
    "norm": "write x.vector_norm(p, dim), or x.flatten().vector_norm() for all elements",
    "amax amin": "write x.max(axis) or x.min(axis)",
    "clamp_min clamp_max": "write x.clamp(min=...) or x.clamp(max=...)",
    "index_select select": "index with x[:, positions]",
    "take_along_dim": "write x.gather(dim, positions)",
    "reshape_as": "write x.reshape(other.shape)",
    "movedim moveaxis swapaxes": "write x.permute(order) or x.transpose(a, b)",
    "tile": "write x.repeat(counts)",
    "concat concatenate": "write Tensor.cat(tensors, dim)",
    "nelement": "write x.numel()",
    "equal": "write (a == b).all().item()",
    "logical_and logical_or logical_xor": "write a & b, a | b or a ^ b",
    "nan_to_num": "write x.isnan().where(0, x)",
    "is_cuda": "look at x.device",
    "is_contiguous stride": "the compiler chooses layouts, and view and reshape work on any tensor",
    "pin_memory share_memory_": "leave it out",
    "grad_fn is_leaf retain_grad": "every float tensor that you hold gets a grad; x.uop is its graph",
    "register_hook": "give a function a gradient of its own with tinsmith.Function",
    "detach_": "write x = x.detach()",
    "normal_ uniform_ bernoulli_": "write x.assign(Tensor.normal(x.shape)), or Tensor.uniform",
    "scatter_ scatter_add scatter_add_ index_add index_add_": "write x.scatter(...) or x.scatter_reduce(..., 'sum')",
    "squeeze_ unsqueeze_ transpose_": "leave out the underscore, and bind the result",
    "relu_ sigmoid_ tanh_ exp_ sqrt_ neg_ abs_ pow_ lerp_ addcmul_ addcdiv_": "write x.assign(new_value)",
    "layer_norm": "write x.layernorm(), or use nn.LayerNorm",
    "binary_cross_entropy binary_cross_entropy_with_logits": "write binary_crossentropy or binary_crossentropy_logits",
}

MODULE_REMEDIES = {
    "parameters": "write nn.state.get_parameters(model)",
    "named_parameters state_dict": "write nn.state.get_state_dict(model)",
    "load_state_dict": "write nn.state.load_state_dict(model, state)",
    "train eval": "layers train inside `with Tensor.train():`, and evaluate outside it",
    "to cuda cpu": "call to_(device) on each of nn.state.get_parameters(model)",
    "zero_grad": "call it on the optimizer",
    "forward": "call the layer itself",
}

# Names that are missing from the package, from `nn` and from `nn.optim`.
NAME_REMEDIES = {
    "Module": "a model is any class with __call__, and nn.state.get_parameters(model) finds its tensors",
    "Parameter": "any Tensor among a model's attributes is trained, unless it has is_param_(False)",
    "Sequential ModuleList ModuleDict": "keep layers in a list or a dict, and call a list with x.sequential(layers)",
    "functional F init": "these are methods of Tensor, as in x.relu(), x.cross_entropy(y) and Tensor.kaiming_uniform",
    "ReLU LeakyReLU GELU SiLU Sigmoid Tanh Softmax Dropout Flatten MaxPool2d AvgPool2d": (
        "a layer with no weights is a method of Tensor, as in x.relu(), or Tensor.relu in a list of layers"
    ),
    "CrossEntropyLoss NLLLoss MSELoss L1Loss HuberLoss SmoothL1Loss KLDivLoss CTCLoss BCELoss BCEWithLogitsLoss": (
        "a loss is a method of Tensor, as in logits.cross_entropy(labels) and x.mse_loss(target)"
    ),
    "BatchNorm1d": "nn.BatchNorm takes any number of axes",
    "Conv3d": "nn.Conv2d takes a kernel_size of three sizes",
    "MultiheadAttention": "use nn.Linear and q.scaled_dot_product_attention(k, v)",
    "DataLoader TensorDataset": "write nn.datasets.Batches(x, y, batch_size=...)",
    "from_numpy as_tensor": "write Tensor(data)",
    "save load": "write nn.state.safe_save or nn.state.safe_load; nn.state.torch_load reads PyTorch's files",
    "optim": "it is nn.optim",
    "compile": "decorate the function with TinyJit",
    "cuda": "Device.DEFAULT is the device in use, and DEV=CUDA chooses one",
}


def missing_name(module: str, name: str) -> AttributeError:
    from .tensor import Tensor

    remedy = next((remedy for names, remedy in NAME_REMEDIES.items() if name in names.split()), None)
    if isinstance(getattr(dtypes, name, None), DType):
        remedy = f"write dtypes.{name}"
    elif not remedy and not name.startswith("_") and hasattr(Tensor, name):
        remedy = f"write Tensor.{name}"
    return AttributeError(f"module {module!r} has no attribute {name!r}" + (f"; {remedy}" if remedy else ""))
