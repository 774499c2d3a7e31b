"""PyTorch's modules as exported C and as compiled models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_export import BAD_SIZE, OK, Built, signature

from tinsmith.export import CompiledModel, compile_model, export

torch = pytest.importorskip("torch")
Dim = torch.export.Dim


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(20, 16), torch.nn.Embedding(12, 16)
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        self.head = torch.nn.Linear(16, 20)
        self.head.weight = self.tokens.weight

    def forward(self, ids, *, padding, scale=1.0):
        x = self.layer(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])), src_key_padding_mask=padding)
        return {"logits": self.head(x) * scale, "cache": None, "pooled": x.sum(1) / ids.shape[1]}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch.export 2.11 cannot prove a guard on the length")
def test_dynamic_axes_and_names(tmp_path):
    module, axes = Encoder().eval(), {0: Dim("batch", max=4), 1: Dim("length", max=12)}
    kwargs = {"padding": torch.zeros(2, 5, dtype=torch.bool), "scale": 2.0}
    shapes = {"ids": axes, "padding": axes, "scale": None}
    export(
        module,
        torch.ones(2, 5, dtype=torch.long),
        kwargs=kwargs,
        dynamic_shapes=shapes,
        folder=tmp_path,
        cpu="portable",
    )
    assert signature(tmp_path) == ["batch", "length", "ids", "padding", "logits", "pooled"]
    assert "layer.linear1.weight: float32[24][16]" in (tmp_path / "model.h").read_text()
    built = Built(tmp_path)
    for shape in (1, 1), (3, 7), (4, 12):
        ids, padding = torch.randint(20, shape), (torch.arange(shape[1]) > 4).expand(shape).contiguous()
        wanted = module(ids, padding=padding, scale=2.0)
        logits, pooled = np.zeros((*shape, 20), np.float32), np.zeros((shape[0], 16), np.float32)
        assert built(*shape, ids.numpy(), padding.numpy(), logits, pooled) == OK
        assert_allclose(logits, wanted["logits"].detach(), atol=1e-4)
        assert_allclose(pooled, wanted["pooled"].detach(), atol=1e-5)
    assert built(1, 13, ids.numpy(), padding.numpy(), logits, pooled) == BAD_SIZE


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, 2), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(2))
        self.lstm = torch.nn.LSTM(8, 5, batch_first=True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, image):
        self.calls += 1
        return self.lstm(self.stem(image).flatten(1, 2).transpose(1, 2))[0], self.calls.clone()


def test_a_compiled_module_keeps_its_buffers_and_leaves_the_original_alone(tmp_path):
    module = Reader().eval()
    program = torch.export.export(
        module, (torch.zeros(5, 1, 9, 25),), dynamic_shapes=[{0: 2 * Dim("pairs", min=1, max=4) + 1}]
    )
    compile_model(program, path=tmp_path / "model.tin", cpu="portable")
    assert module.calls == 0
    model, image = CompiledModel(tmp_path / "model.tin"), torch.randn(3, 1, 9, 25)
    (_, before), (states, after) = (model({"image": image.numpy()}).values() for _ in range(2))
    assert_allclose(states.numpy(), module(image)[0].detach(), atol=1e-5)
    assert after.item() == before.item() + 1
    with pytest.raises(ValueError, match="not compiled for"):
        model({"image": np.zeros((4, 1, 9, 25))})


def test_an_axis_needs_a_bound(tmp_path):
    with pytest.raises(ValueError, match="batch has no upper bound"):
        export(torch.nn.Linear(2, 2), torch.zeros(3, 2), dynamic_shapes=[{0: Dim("batch")}], folder=tmp_path)


def test_a_branch_on_a_size_is_not_lost(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] != 5 else x

    with pytest.raises(ValueError, match=r"branches on the axis x\.0"):
        export(Branching(), torch.zeros(3), dynamic_shapes=[{0: Dim.DYNAMIC(max=9)}], folder=tmp_path)
