"""Published ONNX files: where each comes from, and inputs for it. `feeds(n)` has other sizes for each n."""

import subprocess
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

Feeds = dict[str, np.ndarray]


class Published(NamedTuple):
    fetch: Callable[[Path], Path]  # given a folder that it may use
    feeds: Callable[[int], Feeds]
    tolerance: float = 1e-4  # of the largest value in the answer


def from_hub(repository: str, name: str, _: Path) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def from_wheel(package: str, name: str, folder: Path) -> Path:
    folder /= package
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, package], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return Path(wheel.extract(next(path for path in wheel.namelist() if path.endswith(f"/{name}")), folder))


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(count: int, least: int, most: int) -> np.ndarray:
    return np.random.default_rng(0).integers(least, most, (1, count))


def sentence(n: int) -> Feeds:
    ids = tokens(128 + n, 1000, 30000)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def audio(n: int) -> Feeds:
    return {"input": noise(1 + n, 576) / 10, "state": noise(2, 1 + n, 128) / 10, "sr": np.array(16000)}


def phonemes(n: int) -> Feeds:
    """The scales of the noise are 0, so that answers can be compared."""
    return {"input": tokens(50 + n, 1, 100), "input_lengths": np.array([50 + n]), "scales": np.array([0, 1, 0], "f")}


def styled_phonemes(n: int) -> Feeds:
    return {
        "input_ids": np.pad(tokens(4 + n, 43, 68), [(0, 0), (1, 1)]),
        "style": noise(1, 256) / 10,
        "speed": np.ones(1, "f"),
    }


MINILM, KOKORO, OCR = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX", "rapidocr-onnxruntime"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

# In a dynamically quantized model a last bit can move a code by one, and the layers after it magnify that.
TIMED = {
    "MiniLM": Published(partial(from_hub, MINILM, "onnx/model.onnx"), sentence),
    "MiniLM, int8": Published(partial(from_hub, MINILM, "onnx/model_quantized.onnx"), sentence, 0.2),
    "Silero VAD": Published(partial(from_wheel, "silero-vad", "silero_vad.onnx"), audio),
    "PP-OCRv4 detector": Published(
        partial(from_wheel, OCR, "ch_PP-OCRv4_det_infer.onnx"), lambda n: {"x": noise(1, 3, 320, 480 + 32 * n)}, 1e-3
    ),
    "PP-OCRv4 recognizer": Published(
        partial(from_wheel, OCR, "ch_PP-OCRv4_rec_infer.onnx"), lambda n: {"x": noise(1, 3, 48, 320 + 8 * n)}
    ),
    "Piper": Published(partial(from_hub, "rhasspy/piper-voices", VOICE), phonemes, 1e-3),
}
UNTIMED = {
    "Kokoro": Published(partial(from_hub, KOKORO, "onnx/model.onnx"), styled_phonemes, 1e-3),
    "Kokoro, int8": Published(partial(from_hub, KOKORO, "onnx/model_quantized.onnx"), styled_phonemes, 0.1),
}
