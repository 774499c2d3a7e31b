"""The ops of a published ONNX file as cases of the sweep. ONNX Runtime's profile of one run gives their shapes."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import onnx_files
from sweep_cases import Case, harvest

BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div, "MatMul": torch.matmul}
UNARY = {"Relu": F.relu, "Sigmoid": F.sigmoid, "Tanh": F.tanh, "Erf": torch.erf, "HardSigmoid": F.hardsigmoid}


def all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def run_in_pytorch(op: str, about: dict[str, Any], xs: list[torch.Tensor], result_shape: list[int]) -> None:
    """Leaves out the ops that only move a few values, and takes padding as even."""
    rank = xs[0].ndim - 2
    stride, padding = about.get("strides", 1), about.get("pads", [0] * rank)[:rank]
    if op in BINARY:
        BINARY[op](*xs)
    elif op in UNARY:
        UNARY[op](xs[0])
    elif op in ("Conv", "ConvTranspose"):
        convolve = getattr(F, f"conv{'_transpose' * (op != 'Conv')}{rank}d")
        convolve(*xs, stride=stride, padding=padding, dilation=about.get("dilations", 1), groups=about.get("group", 1))
    elif op in ("MaxPool", "AveragePool"):
        getattr(F, f"{'max' if op == 'MaxPool' else 'avg'}_pool{rank}d")(xs[0], about["kernel_shape"], stride, padding)
    elif op == "Resize" and rank == 2:
        F.interpolate(xs[0], result_shape[2:], mode="bilinear" if about.get("mode") == b"linear" else "nearest")
    elif op == "Softmax":
        xs[0].softmax(about.get("axis", -1))
    elif op == "Concat":
        torch.cat(xs, about["axis"])
    elif op == "Transpose":
        xs[0].permute(about["perm"]).contiguous()


def file_cases(name: str, device: str, dtype: torch.dtype) -> Iterator[Case]:
    import onnx
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load(onnx_files.TIMED[name].fetch(Path(folder)))
        nodes = dict(enumerate(all_nodes(model.graph)))
        for number, node in nodes.items():
            node.name = str(number)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")  # the profile omits packed inputs
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, onnx_files.TIMED[name].feeds(0))
        events = json.loads(Path(session.end_profiling()).read_text())

    for event in events:
        number, given = event["name"].removesuffix("_kernel_time"), event["args"].get("input_type_shape")
        if not number.isdigit() or not given or "float" not in given[0]:
            continue
        node, (result_shape,) = nodes[int(number)], event["args"]["output_type_shape"][0].values()
        about = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        xs = [torch.randn(each["float"], device=device, dtype=dtype) for each in given if "float" in each]
        yield from harvest(lambda: run_in_pytorch(node.op_type, about, xs, result_shape))  # noqa: B023
