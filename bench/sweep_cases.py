"""The cases of sweep.py: single ATen ops with their arguments, from real models and from a seeded generator."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import zoo_models

LEAST_ELEMENTS = 8192  # an op on fewer times the dispatch


class Case(NamedTuple):
    label: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = "" if value.dtype is torch.float32 else ":" + str(value.dtype).removeprefix("torch.")
        strides = "" if value.is_contiguous() else "/" + ",".join(map(str, value.stride()))
        return "x".join(map(str, value.shape)) + strides + dtype or "scalar"
    if isinstance(value, list | tuple):
        parts = list(map(describe, value))
        return f"[{parts[0]}]*{len(parts)}" if len(parts) > 3 and len(set(parts)) == 1 else f"[{' '.join(parts)}]"
    return "float" if isinstance(value, float) else str(value)


def computes(op: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.__name__
    return not (op.is_view or op._schema.is_mutable or is_random or re.search("_unsafe_view|empty", op.__name__))


class Harvest(TorchDispatchMode):
    """Notes each op that reaches a kernel of PyTorch's, once for each set of shapes and strides."""

    def __init__(self) -> None:
        super().__init__()
        self.cases: dict[str, Case] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if "batch_norm" in op.__name__ and args[5] is True:  # in training it would write its running statistics
            args = (*args[:3], None, None, *args[5:])
        given, made = ([x for x in tree_leaves(each) if isinstance(x, torch.Tensor)] for each in (args, result))
        if given and made and computes(op) and max(x.numel() for x in given + made) >= LEAST_ELEMENTS:
            label = " ".join([op.overloadpacket.__name__, *map(describe, [*args, *(kwargs or {}).values()])])
            self.cases.setdefault(label, Case(label, op, args, kwargs or {}))
        return result


def harvest(run: Callable[[], Any]) -> list[Case]:
    with Harvest() as mode:
        run()
    return list(mode.cases.values())


def model_cases(name: str, device: str, autocast: bool) -> Iterator[Case]:
    for trains in False, True:
        model, inputs = zoo_models.make(name, device, trains)

        def step(model: Any = model, inputs: Any = inputs) -> None:
            with torch.set_grad_enabled(model.training), torch.autocast(device, torch.bfloat16, enabled=autocast):
                outputs = model(**inputs)
            if model.training:
                outputs.loss.backward()

        yield from harvest(step)


class Drawer:
    """Each public method runs one kind of op at random sizes. Those of a GPU are `scale` times as large."""

    def __init__(self, seed: int, device: str, dtype: torch.dtype) -> None:
        self.random, self.device, self.dtype = random.Random(seed), device, dtype
        self.scale = 16 if device == "cuda" else 1

    def size(self, low: int, high: int) -> int:
        """Even in its logarithm, and a round number half of the time."""
        size = round(low * (high / low) ** self.random.random())
        return (size + 15) // 16 * 16 if size > 16 and self.random.random() < 0.5 else size

    def floats(self, *shape: int) -> torch.Tensor:
        with _disable_current_modes():
            return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=True)

    def rows(self) -> tuple[int, int]:
        width = self.size(4, 32768)
        return max(1, self.size(200_000, 4_000_000) * self.scale // width), width

    def product(self) -> torch.Tensor:
        m, k, n = (self.size(8, 2048 * round(self.scale**0.5)) for _ in range(3))
        a = self.floats(m, k) if self.random.random() < 0.7 else self.floats(k, m).T
        return a @ (self.floats(k, n) if self.random.random() < 0.5 else self.floats(n, k).T)

    def batched_product(self) -> torch.Tensor:
        batch, m, k, n = self.size(2, 64) * self.scale, *(self.size(4, 256) for _ in range(3))
        return self.floats(batch, m, k) @ self.floats(batch, k, n)

    def convolution(self) -> torch.Tensor:
        pick = self.random.choice
        rank, kind = pick([1, 2, 2, 2, 3]), pick(["plain", "plain", "depthwise", "grouped", "transposed"])
        groups = {"depthwise": self.size(16, 512), "grouped": pick([2, 4, 8, 32])}.get(kind, 1)
        inputs, outputs = (groups * (1 if kind == "depthwise" else self.size(3, 256 // groups)) for _ in range(2))
        window = pick([[3, 5, 7, 11, 31], [1, 3, 3, 5, 7] + [13] * (kind == "depthwise"), [3]][rank - 1])
        side = max(window, self.size(*[(64, 4096), (7, 64), (6, 16)][rank - 1]))
        x = self.floats(self.size(1, 4) * self.scale, inputs, *[side] * rank)
        if kind == "transposed":
            weight = self.floats(inputs, outputs, *[min(window + 1, 16 // rank**2 + 1)] * rank)
            return getattr(F, f"conv_transpose{rank}d")(x, weight, stride=2)
        weight = self.floats(outputs, inputs // groups, *[window] * rank)
        return getattr(F, f"conv{rank}d")(x, weight, self.floats(outputs), pick([1, 1, 2]), window // 2, 1, groups)

    def channels_last_groups(self) -> torch.Tensor:
        pick = self.random.choice
        groups, width, side = pick([8, 16, 20, 32]), pick([4, 8, 16, 32]), self.size(7, 56)
        x = self.floats(2 * self.scale, side, side, groups * width).permute(0, 3, 1, 2)
        weight = self.floats(groups * width, 3, 3, width).permute(0, 3, 1, 2)
        return F.conv2d(x, weight, None, pick([1, 1, 2]), 1, 1, groups)

    def image(self) -> torch.Tensor:
        return self.floats(self.size(1, 4) * self.scale, self.size(3, 128), self.size(16, 96), self.size(16, 96))

    def pool(self) -> torch.Tensor:
        window = self.random.choice([2, 3, 5])
        pool = self.random.choice([F.max_pool2d, F.avg_pool2d])
        return pool(self.image(), window, self.random.choice([1, 2]), window // 2)

    def resize(self) -> torch.Tensor:
        mode, factor = self.random.choice(["nearest", "bilinear", "bicubic"]), self.random.choice([0.5, 1.7, 2])
        return F.interpolate(self.image(), scale_factor=factor, mode=mode)

    def norm(self) -> torch.Tensor:
        x, image = self.floats(*self.rows()), self.image()
        gain, shift = self.floats(image.shape[1]), self.floats(image.shape[1])
        return self.random.choice(
            [
                lambda: F.layer_norm(x, x.shape[1:], self.floats(x.shape[1]), self.floats(x.shape[1])),
                lambda: F.batch_norm(image, None, None, gain, shift, True),
                lambda: F.group_norm(image, 1, gain, shift),
                lambda: x.softmax(self.random.randrange(2)),
                lambda: x.log_softmax(1),
            ]
        )()

    def reduction(self) -> torch.Tensor:
        name = self.random.choice(["sum", "amax", "argmax", "var", "cumsum"])
        return getattr(self.floats(*self.rows()).detach(), name)(self.random.randrange(2))

    def sort(self) -> torch.Tensor:
        x = self.floats(*self.rows()).detach().float()
        return x.sort(stable=True)[0] if self.random.random() < 0.5 else x.topk(min(x.shape[1], self.size(1, 64)))[0]

    def map(self) -> torch.Tensor:
        dtype = self.random.choice([torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64])
        shape = self.rows()
        with _disable_current_modes():
            x, y = (torch.rand(each, device=self.device).mul(9).add(1).to(dtype) for each in (shape, shape[1:]))
        if self.random.random() < 0.2:
            return x.to(self.random.choice([torch.uint8, torch.int64, torch.bfloat16, torch.float32]))
        if dtype.is_floating_point and self.random.random() < 0.5:
            return self.random.choice([torch.exp, torch.log, torch.tanh, torch.sin, torch.erf, torch.sigmoid])(x)
        return self.random.choice([torch.add, torch.mul, torch.maximum, torch.floor_divide, torch.lt])(x, y)

    def movement(self) -> torch.Tensor:
        (rows, width), count = self.rows(), self.size(2, 64)
        parts = [self.floats(max(1, rows // count), width).detach() for _ in range(count)]
        return self.random.choice(
            [
                lambda: torch.stack(parts, self.random.randrange(3)),
                lambda: torch.cat(parts, self.random.randrange(2)),
                lambda: self.floats(rows, width).detach().T.contiguous(),
                lambda: F.pad(self.image().detach(), (1, 2, 3, 0), self.random.choice(["constant", "reflect"])),
            ]
        )()

    def lookup(self) -> torch.Tensor:
        (count, width), classes = self.rows(), self.size(2, 4096)
        return F.embedding(torch.randint(classes, (count,), device=self.device), self.floats(classes, min(width, 2048)))

    def attention(self) -> torch.Tensor:
        shape = self.size(1, 2) * self.scale, self.size(2, 12), self.size(16, 1024), self.random.choice([32, 64, 128])
        q, k, v = (self.floats(*shape) for _ in range(3))
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.random.random() < 0.5)


KINDS = ["product", "convolution"] * 3 + [
    *(
        "batched_product",
        "pool",
        "resize",
        "norm",
        "reduction",
        "sort",
        "map",
        "map",
        "movement",
        "lookup",
        "attention",
    ),
    "channels_last_groups",
]


def random_cases(seed: int, device: str, dtype: torch.dtype) -> list[Case]:
    """One op, and its gradients if it has any."""
    torch.manual_seed(seed)
    kind = KINDS[seed % len(KINDS)]

    def run() -> None:
        result = getattr(Drawer(seed, device, dtype), kind)()
        if result.requires_grad:
            result.backward(torch.randn_like(result))

    return harvest(run)
