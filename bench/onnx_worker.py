"""Times one run of a published ONNX model on one library. run.py starts it, as it does worker.py.

The library "convert" only downloads the models, and writes ResNet-18's weights as an ONNX file.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from worker import median_seconds, sample


def write_resnet18(path: str) -> None:
    import onnx
    from huggingface_hub import hf_hub_download
    from onnx import helper, numpy_helper
    from safetensors.numpy import load_file

    weights, nodes = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def layer(x: str, conv: str, norm: str, stride: int) -> str:
        padding = weights[f"{conv}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[padding] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", layer("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = node("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        y = layer(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = node(
            "Relu", node("Add", y, layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x)
        )
    x = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)

    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])
    scores = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 1000])
    stored = [numpy_helper.from_array(values, name) for name, values in weights.items() if values.ndim]
    graph = helper.make_graph(nodes, "resnet18", [image], [scores], stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def convert(path: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    write_resnet18(path)
    return {
        "ResNet-18, one image": path,
        "MiniLM, 128 tokens": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    }


def inputs_for(names: list[str]) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    known = {
        "image": generator.standard_normal((1, 3, 224, 224), dtype=np.float32),
        "input_ids": generator.integers(30000, size=(1, 128)),
        "attention_mask": np.ones((1, 128), np.int64),
        "token_type_ids": np.zeros((1, 128), np.int64),
    }
    return {name: known[name] for name in names}


def on_tinsmith(path: str) -> Callable[[], np.ndarray]:
    from tinsmith import Tensor, TinyJit
    from tinsmith.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    inputs = inputs_for(list(runner.graph_inputs))
    replayed = TinyJit(lambda **tensors: next(iter(runner(tensors).values())))
    return lambda: replayed(**{name: Tensor(values) for name, values in inputs.items()}).numpy()


def on_onnx_runtime(path: str) -> Callable[[], np.ndarray]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = inputs_for([each.name for each in session.get_inputs()])
    return lambda: session.run(None, inputs)[0]


def measure(request: dict[str, Any]) -> dict[str, Any]:
    step = {"tinsmith": on_tinsmith, "ONNX Runtime": on_onnx_runtime}[request["library"]](request["path"])
    answers = [step() for _ in range(3)]
    return {"seconds": median_seconds(step, lambda result: None, request["seconds"]), "answer": sample(answers[-1])}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    result = convert(request["path"]) if request["library"] == "convert" else measure(request)
    Path(sys.argv[2]).write_text(json.dumps(result))
