"""Small image data sets, downloaded on first use. Each gives images and labels for training, then for testing."""

from __future__ import annotations

import os

from .. import _core
from ..download import fetch
from ..tensor import Tensor
from .state import tar_extract

MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FASHION_PACKAGE = "/usr/share/datasets/fashion-mnist/"  # Debian's dataset-fashion-mnist
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"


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
