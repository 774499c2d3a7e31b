"""The examples that no other test runs."""

import gzip
import runpy
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from PIL import Image
from torch.nn import functional

from tinsmith import nn
from tinsmith.export import export

EXAMPLES = Path(__file__).parents[2] / "examples"


def resnet18_in_pytorch(weights, x):
    def layer(x, conv, norm, stride):
        x = functional.conv2d(x, weights[f"{conv}.weight"], None, stride, weights[f"{conv}.weight"].shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1).relu()
        skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = (layer(y, f"{block}.conv2", f"{block}.bn2", 1) + skip).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


CLASSIFY = """
#include <stdio.h>
#include "model.h"

static _Alignas(64) char weights[model_weights_bytes], workspace[model_workspace_bytes];
static float image[3 * 224 * 224], scores[1000];

int main(void) {
  size_t bytes = fread(weights, 1, sizeof weights, fopen("model.weights", "rb"));
  if (!fread(image, sizeof image, 1, stdin) || model_run(weights, bytes, workspace, image, scores)) return 1;
  return !fwrite(scores, sizeof scores, 1, stdout);
}
"""


def scores_when_exported(model, image, folder):
    """From a program that `cc` builds in a folder of its own, and that runs with no environment."""
    export(model, image, folder=folder)
    (folder / "main.c").write_text(CLASSIFY)
    subprocess.run(["cc", "-O2", "-march=native", "main.c", "model.c", "-lm"], cwd=folder, check=True)
    scores = subprocess.check_output(["./a.out"], cwd=folder, env={}, input=image.numpy().tobytes())
    return np.frombuffer(scores, np.float32).reshape(1, 1000)


@pytest.mark.parametrize("published", [False, True])
def test_the_classifier_matches_pytorch(published, tmp_path):
    example = runpy.run_path(str(EXAMPLES / "classify_image.py"))
    model, path = example["ResNet18"](), tmp_path / "model.safetensors"
    if published:
        try:
            path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        except OSError as error:
            pytest.skip(f"cannot download the weights: {error}")
    else:
        nn.state.safe_save(nn.state.get_state_dict(model), path)
    nn.state.load_state_dict(model, nn.state.safe_load(path))

    Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).convert("LA").save(tmp_path / "image.png")
    image = example["read_image"](tmp_path / "image.png")
    expected = resnet18_in_pytorch(safetensors.torch.load_file(path), torch.tensor(image.numpy()))
    assert_allclose(model(image).numpy(), expected, atol=1e-4)
    if published:
        assert_allclose(scores_when_exported(model, image, tmp_path / "alone"), expected, atol=1e-4)


def test_the_demo_names_a_bad_data_file(built, tmp_path):
    def complaint():
        done = subprocess.run([built("train_fashion"), tmp_path], capture_output=True, text=True)
        assert done.returncode == 1
        return done.stderr

    assert "No such file" in complaint()
    for part in "train", "t10k":
        images = b"\0\0\x08\x03" + struct.pack(">3I", 2, 28, 28) + np.random.default_rng(0).bytes(2 * 28 * 28)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(images)[: -99 if part == "train" else None]
        )
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\2\1\2")
    assert "train-images-idx3-ubyte.gz: the file is cut off" in complaint()
