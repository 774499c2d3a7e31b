"""Language models on GPUs and in 16 bits, against the CPU in float32."""

import numpy as np
import pytest
from small_language_models import LLAMA, small_model, some_tokens, write_gguf

from tinsmith import Device, llm

DEEP = LLAMA | {"num_hidden_layers": 6, "num_local_experts": 4, "head_dim": 16}
ON_CUDA = pytest.mark.skipif(Device.DEFAULT != "CUDA", reason="needs DEV=CUDA")


def all_scores(model):
    first, second = model.session(), model.session()
    rows = [first.feed(some_tokens(70)), second.feed(some_tokens(9, 1))]
    for token in range(1, 5):
        rows += [first.feed([token]), model.feed([first, second], [[token], [token]]).flatten()]
    assert llm.Sampler()(rows[0]) == rows[0].numpy().argmax()
    return np.concatenate([row.numpy() for row in rows])


@pytest.mark.parametrize(
    "device, kind, stored, dtype, error",
    [
        ("CPU", "llama", "BF16", "bfloat16", 0.05),
        pytest.param("CUDA", "gemma2", "F32", None, 1e-4, marks=ON_CUDA),
        pytest.param("CUDA", "qwen3", "F16", None, 0.01, marks=ON_CUDA),
        pytest.param("CUDA", "mixtral", "Q8_0", None, 0.05, marks=ON_CUDA),
    ],
)
def test_scores(device, kind, stored, dtype, error, tmp_path):
    theirs = small_model(kind, DEEP | ({"sliding_window": 24} if kind in ("gemma2", "mixtral") else {}))
    for name, parameter in theirs.named_parameters():  # so that rounding does not grow from layer to layer
        parameter.data *= 0.25 if "proj" in name else 1
    write_gguf(tmp_path / "model.gguf", theirs, stored)
    expected = all_scores(llm.load(tmp_path / "model.gguf", "float32", "CPU"))
    found = all_scores(llm.load(tmp_path / "model.gguf", dtype, device))
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)
