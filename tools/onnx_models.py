"""Runs published ONNX models, which it downloads, with tin_onnx_run and with ONNX Runtime.

MiniLM also runs in each form that ONNX Runtime's optimizers and quantizers give it. Beside each difference stands ONNX
Runtime's own, with its graph optimizations on or with the last bits of the inputs changed, which shows how much the
model magnifies rounding. The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from tinsmith.nn.onnx import OnnxRunner

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from onnx_files import TIMED, UNTIMED, Feeds, Published, sentence

LEVELS = onnxruntime.GraphOptimizationLevel


def open_session(model: Path | bytes, level: object, saved: Path | str = "") -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath, options.log_severity_level = (
        level,
        str(saved),
        3,
    )
    return onnxruntime.InferenceSession(model, options)


def optimize(source: Path, target: Path) -> None:
    open_session(source, LEVELS.ORT_ENABLE_EXTENDED, target)


def fuse(source: Path, target: Path, halves: bool = False) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(source), "bert", opt_level=0)
    if halves:
        fused.convert_float_to_float16()
    fused.save_model_to_file(str(target))


def quantize_dynamically(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(source, target, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


class Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.samples = map(sentence, range(2))

    def get_next(self) -> Feeds | None:
        return next(self.samples, None)


def quantize_statically(form: quantization.QuantFormat, source: Path, target: Path) -> None:
    quantization.quantize_static(
        source,
        target,
        Calibration(),
        form,
        op_types_to_quantize=["MatMul"],
        activation_type=quantization.QuantType.QUInt8,
    )


def quantize_to_4_bits(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.version_converter.convert_version(onnx.load(source), 21),
        block_size=32,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def minilm_after(*steps: Callable[[Path, Path], None], tolerance: float = 1e-4) -> Published:
    def make(folder: Path) -> Path:
        path, folder = TIMED["MiniLM"].fetch(folder), Path(tempfile.mkdtemp(dir=folder))
        for number, step in enumerate(steps):
            step(path, path := folder / f"{number}.onnx")
        return path

    return Published(make, sentence, tolerance)


MODELS = TIMED | UNTIMED
MODELS |= {
    "MiniLM, optimized": minilm_after(optimize),
    "MiniLM, fused": minilm_after(fuse),
    "MiniLM, fused, float16": minilm_after(partial(fuse, halves=True), tolerance=1e-2),
    "MiniLM, dynamic, optimized": minilm_after(quantize_dynamically, optimize, tolerance=0.1),
    "MiniLM, fused, dynamic": minilm_after(fuse, quantize_dynamically, tolerance=0.1),
    "MiniLM, QDQ": minilm_after(partial(quantize_statically, quantization.QuantFormat.QDQ), tolerance=0.1),
    "MiniLM, QOperator": minilm_after(partial(quantize_statically, quantization.QuantFormat.QOperator), tolerance=0.1),
    "MiniLM, 4 bits": minilm_after(quantize_to_4_bits),
}


def with_given_phases(path: Path, feeds: Feeds) -> tuple[bytes, Feeds]:
    """Kokoro takes the phases of a spectrum in which some parts are rounding noise, and a change of sign there turns a
    phase from pi to -pi. So the signal is compared, and both libraries go on from ONNX Runtime's spectrum of it."""
    model = onnx.load(path)
    (transform,) = (node for node in model.graph.node if node.op_type == "STFT")
    signal, spectrum = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in (transform.input[0], transform.output[0])
    )
    model.graph.output.append(spectrum)
    (given,) = open_session(model.SerializeToString(), LEVELS.ORT_DISABLE_ALL).run([spectrum.name], feeds)
    model.graph.output[-1].CopyFrom(signal)
    model.graph.input.append(spectrum)
    model.graph.node.remove(transform)
    return model.SerializeToString(), feeds | {spectrum.name: given}


def difference(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest, as a share of the largest value of its output."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return np.inf
    return max(np.abs(x - y).max() / np.abs(y).max() for x, y in zip(found, expected))


def check(name: str, folder: Path) -> bool:
    published = MODELS[name]
    path, feeds = published.fetch(folder), published.feeds(0)
    model, feeds = with_given_phases(path, feeds) if name.startswith("Kokoro") else (path, feeds)
    plain = open_session(model, LEVELS.ORT_DISABLE_ALL)
    expected = plain.run(None, feeds)
    ours = difference([y.numpy() for y in OnnxRunner(model).run(feeds).values()], expected)
    nudged = {key: np.nextafter(x, 2 * x) if x.dtype.kind == "f" else x for key, x in feeds.items()}
    others = [open_session(model, LEVELS.ORT_ENABLE_ALL).run(None, feeds), plain.run(None, nudged)]
    theirs = max(difference(other, expected) for other in others)
    agrees = ours <= max(published.tolerance, 2 * theirs if np.isfinite(theirs) else 0)
    print(f"{name:28} {ours:8.1e} {theirs:14.1e}  {'ok' if agrees else 'FAILED'}", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"names or patterns, from: {'; '.join(MODELS)}")
    patterns = parser.parse_args().patterns
    print(f"{'difference':28} {'Tinsmith':>8} {'ONNX Runtime':>14}")
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [check(name, Path(folder)) for name in MODELS if any(fnmatch.fnmatch(name, p) for p in patterns)]
    sys.exit(not verdicts or not all(verdicts))


if __name__ == "__main__":
    main()
