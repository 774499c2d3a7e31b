"""Times a published ONNX model on one library, from NumPy to NumPy. run.py starts it, as it does worker.py.

The library "fetch" only downloads the model.
"""

import importlib
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from onnx_files import TIMED, Feeds
from worker import median_seconds, sample

Model = Callable[[Feeds], list[np.ndarray]]
WARM_UP_SIZES, UNSEEN_SIZES = range(1, 4), range(4, 9)

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO would report to its makers


def on_tinsmith(path: str) -> Model:
    from tinsmith.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    return lambda feeds: [output.numpy() for output in runner(feeds).values()]


def on_onnx_runtime(path: str) -> Model:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def on_openvino(path: str) -> Model:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32"}  # by default it rounds to bfloat16 where the processor has that
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds).values())


LIBRARIES = {
    "tinsmith": ("tinsmith.nn.onnx", on_tinsmith),
    "ONNX Runtime": ("onnxruntime", on_onnx_runtime),
    "OpenVINO": ("openvino", on_openvino),
}


def resident_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


def time_once(model: Model, feeds: Feeds) -> float:
    start = perf_counter()
    model(feeds)
    return perf_counter() - start


def measure(request: dict[str, Any]) -> dict[str, Any]:
    module, load = LIBRARIES[request["library"]]
    importlib.import_module(module)
    before, feeds_of = resident_bytes("VmRSS"), TIMED[request["model"]].feeds
    model, feeds = load(request["path"]), feeds_of(0)
    answers = [model(feeds)[0] for _ in range(4)]
    seconds = median_seconds(lambda: model(feeds), lambda result: None, request["seconds"])
    for n in WARM_UP_SIZES:
        model(feeds_of(n))
    unseen = statistics.median(time_once(model, feeds_of(n)) for n in UNSEEN_SIZES)
    return {
        "seconds": seconds,
        "unseen": unseen,
        "peak": resident_bytes("VmHWM") - before,
        "answer": sample(answers[-1]),
    }


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    fetches = request["library"] == "fetch"
    result = {"path": str(TIMED[request["model"]].fetch(Path(request["path"])))} if fetches else measure(request)
    Path(sys.argv[2]).write_text(json.dumps(result))
