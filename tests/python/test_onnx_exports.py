"""What PyTorch exports, and what ONNX Runtime's optimizers and quantizers make of that, held against ONNX Runtime."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional

from tinsmith import Context
from tinsmith.nn.onnx import OnnxRunner

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
torchvision = pytest.importorskip("torchvision")
from onnxruntime import quantization  # noqa: E402


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(20, 32), nn.Linear(32, 5)
        self.lstm = nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.tags(self.lstm(self.words(ids))[0])

    def inputs(self, size):
        return {"ids": torch.randint(20, (2, size))}


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.PReLU(8), nn.Conv2d(8, 8, 1), nn.SiLU())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))

    def forward(self, image):
        x = self.stem(image)
        return self.head(functional.interpolate(torch.cat([x + self.block(x), x], 1), scale_factor=2))

    def inputs(self, size):
        return {"image": torch.randn(1, 3, 4 * size, 16)}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 5, 4, 4)

    def forward(self, image):
        features = self.features(image)
        rows = features.flatten(2)[0].T
        corners, scores = 8 * rows[:, :2].sigmoid(), rows[:, 4]
        boxes = torch.cat([corners, corners + 6 * rows[:, 2:4].sigmoid()], 1)[scores > -0.5]
        boxes = boxes[torchvision.ops.nms(boxes, scores[scores > -0.5], 0.3)]
        return torchvision.ops.roi_align(features, [boxes], 2, 0.25, 2)

    inputs = Convnet.inputs


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.mix = nn.Embedding(20, 32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.feed = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 20))

    def forward(self, ids, past):
        x = self.words(ids)
        query, key, value = self.mix(self.norm(x)).view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        present = torch.cat([past, torch.stack([key, value])], 3)
        places = torch.arange(present.shape[3])
        mixed = functional.scaled_dot_product_attention(query, *present, places <= places[past.shape[3] :, None])
        return self.feed(x + mixed.transpose(1, 2).flatten(2)), present

    def inputs(self, size):
        return {"ids": torch.randint(20, (1, size)), "past": torch.randn(2, 1, 2, size - 3, 16)}


def feeds_for(network, size):
    return {name: x.numpy() for name, x in network.inputs(size).items()}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, network):
        self.samples = (feeds_for(network, size) for size in (4, 5, 6))

    def get_next(self):
        return next(self.samples, None)


def open_session(path, level, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.intra_op_num_threads = str(saved), 1
    return onnxruntime.InferenceSession(path, options)


def write_forms(network, folder):
    """Yields the path of each form of the model."""
    plain, examples = folder / "plain.onnx", network.inputs(5)
    axes = {name: {3 if name == "past" else 1 if name == "ids" else 2: f"{name}_length"} for name in examples}
    torch.onnx.export(
        network, tuple(examples.values()), plain, input_names=list(examples), dynamic_axes=axes, dynamo=False
    )
    quantization.quantize_dynamic(plain, folder / "dynamic.onnx", weight_type=quantization.QuantType.QUInt8)
    for form in quantization.QuantFormat:
        types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static(plain, folder / f"{form.name}.onnx", Calibration(network), form, **types)
    for path in sorted(folder.iterdir()):
        open_session(path, "ORT_ENABLE_EXTENDED", optimized := folder / f"optimized-{path.name}")
        yield from (path, optimized)


@pytest.mark.parametrize("kind", [Tagger, Convnet, Detector, Decoder])
def test_every_form_agrees_with_onnx_runtime(kind, tmp_path):
    torch.manual_seed(0)
    network = kind().eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paths = list(write_forms(network, tmp_path))
    for path in paths:
        runner, session = OnnxRunner(path), open_session(path, "ORT_DISABLE_ALL")
        for feeds in (feeds_for(network, 3), feeds_for(network, 7)):
            with Context(JIT=0):  # which spares compiling each form
                outputs = runner(feeds).values()
            for found, expected in zip(outputs, session.run(None, feeds), strict=True):
                share = 1e-5 if "plain" in path.name else 2e-2  # a last bit can move a code by one
                assert_allclose(
                    found.numpy(), expected, atol=share * np.abs(expected).max(), err_msg=path.name, strict=True
                )
