"""Batches from tensors, and small image data sets.

A data set is downloaded on first use, and gives images and labels for training, then for testing.
"""

from __future__ import annotations

import os

from .. import _core
from ..device import disk_path
from ..download import fetch
from ..tensor import Tensor
from .state import tar_extract

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FASHION_PACKAGE = "/usr/share/datasets/fashion-mnist/"  # Debian's dataset-fashion-mnist
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"


class Batches:
    """The rows of some tensors, in batches: `for x, y in Batches(images, labels, batch_size=64)`.

    Each pass is an epoch, in a new order that follows from `Tensor.manual_seed`. A JIT replays for all batches of one
    size; the last is smaller unless `drop_last` leaves it out. One tensor gives batches that are not in a tuple.
    """

    def __init__(self, *tensors: Any, batch_size: int, shuffle: bool = True, drop_last: bool = False) -> None:
        self.tensors = [x.detach() if isinstance(x, Tensor) else Tensor(x) for x in tensors]
        if len({len(x) for x in self.tensors}) != 1:
            shapes = [x.shape for x in self.tensors]
            raise _core.BadValueError(f"Batches: needs tensors with equally many rows, but got the shapes {shapes}")
        if batch_size < 1:
            raise _core.BadValueError(f"Batches: the batch size must be positive, not {batch_size}")
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last

    def __len__(self) -> int:
        whole, rest = divmod(len(self.tensors[0]), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        rows, device = len(self.tensors[0]), self.tensors[0].device
        device = device if isinstance(device, str) and not disk_path(device) else None
        order = Tensor.randperm(rows, device, "int32") if self.shuffle else _core.iota(rows, "int32").clone(device)
        order.realize(*self.tensors)
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            first = Tensor([start], device, "int32").reshape(())
            batch = _core.batch(self.tensors, order, first, min(self.batch_size, rows - start))
            _core.realize(batch)
            yield batch if len(batch) > 1 else batch[0]


def mnist(device: str | None = None, fashion: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """MNIST or Fashion-MNIST, as uint8, with images of shape (count, 1, 28, 28)."""
    source = MNIST_URL
    if fashion:
        source = FASHION_PACKAGE if os.path.isdir(FASHION_PACKAGE) else FASHION_URL

    def load(part: str) -> tuple[Tensor, Tensor]:
        images = _core.idx_load(fetch(f"{source}{part}-images-idx3-ubyte.gz"))
        labels = _core.idx_load(fetch(f"{source}{part}-labels-idx1-ubyte.gz"))
        return images.unsqueeze(1).to(device), labels.to(device)

    return *load("train"), *load("t10k")


def cifar(device: str | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """CIFAR-10, as uint8, with images of shape (count, 3, 32, 32)."""
    files = tar_extract(fetch(CIFAR_URL, gunzip=True))

    def load(*batches: str) -> tuple[Tensor, Tensor]:
        parts = [files[f"cifar-10-batches-bin/{batch}.bin"].reshape(-1, 1 + 3 * 32 * 32) for batch in batches]
        records = Tensor.cat(*parts).to(device)  # a label, then the pixels
        return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]

    return *load(*(f"data_batch_{number}" for number in range(1, 6))), *load("test_batch")
