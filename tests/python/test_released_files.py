"""What release 0.1.0 stored, in tests/released, still opens. Run by that release as a script, this makes the files."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinsmith import Context, Tensor, TinyJit, nn
from tinsmith.export import export
from tinsmith.nn.state import get_parameters, get_state_dict, load_state_dict, safe_load, safe_save

FOLDER = Path(__file__).parents[1] / "released"
IMAGES = np.sin(np.arange(8 * 2 * 4 * 4, dtype=np.float32)).reshape(8, 2, 4, 4)
OPTIMIZERS = {"adam": nn.optim.Adam, "sgd": lambda parameters, lr: nn.optim.SGD(parameters, lr, momentum=0.9)}


class Network:
    def __init__(self, seed):
        Tensor.manual_seed(seed)
        self.conv, self.norm, self.head = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm(3), nn.Linear(12, 4)

    def __call__(self, x):
        return self.head(self.norm(self.conv(x)).tanh().flatten(1))


def start(optimizer, seed, rate):
    model = Network(seed)
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](get_parameters(model), lr=rate)}


def train(model, optimizer):
    """Each step's loss, and last the loss under the running statistics."""

    def loss_of(x):
        return model(x).sparse_categorical_crossentropy(Tensor([0, 1, 2, 3] * 2))

    @TinyJit
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(x).backward()
        optimizer.step()
        return loss

    with Context(TRAINING=1):
        losses = [step(Tensor(IMAGES)).item() for _ in range(4)]
    return [*losses, loss_of(Tensor(IMAGES)).item()]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_resumes_with_the_same_losses(optimizer):
    state, stored = start(optimizer, 1, 1.0), safe_load(FOLDER / f"python_{optimizer}.safetensors")
    assert get_state_dict(state).keys() == stored.keys()
    load_state_dict(state, stored)
    assert_allclose(train(**state), np.loadtxt(FOLDER / f"python_{optimizer}.losses"), rtol=1e-4)
    assert state["model"].norm.num_batches_tracked.item() == 8


def start_onnx():
    from tinsmith.nn.onnx import OnnxRunner

    model = {"net": OnnxRunner(FOLDER / "tuned.onnx"), "head": Tensor([2.0])}
    return model | {"optimizer": nn.optim.Adam(get_parameters(model), lr=0.01)}


def onnx_scores(net, head, optimizer):
    return net({"x": Tensor([[1.0, 2, 3], [0, 1, 0]])})["y"] * head


def test_a_tuned_onnx_model_resumes_though_its_optimizer_has_other_tensors():
    """That release left out a small weight, and trained a norm's running statistics."""
    state, stored = start_onnx(), safe_load(FOLDER / "tuned.safetensors")
    for _ in range(3):
        state["net"].run({"x": np.ones((2, 3), "f")})
    load_state_dict(state, stored)
    scores = np.loadtxt(FOLDER / "tuned.scores", ndmin=2)
    assert_allclose(onnx_scores(**state).numpy(), scores, rtol=1e-5)
    assert_allclose((state["net"].run({"x": [[1, 2, 3], [0, 1, 0]]})["y"] * state["head"]).numpy(), scores, rtol=1e-5)
    small, *others = state["optimizer"].v
    assert not small.numpy().any()
    for moment, position in zip(others, [0, 1, 2, 5, 6], strict=True):
        assert moment.tolist() == stored[f"optimizer.v.{position}"].tolist()


def test_a_resumed_onnx_model_is_saved_whole(tmp_path):
    """Its running statistics are no weights, but they are no longer those of its file either."""
    from tinsmith.nn.onnx import OnnxRunner

    stored, scores = safe_load(FOLDER / "tuned.safetensors"), np.loadtxt(FOLDER / "tuned.scores", ndmin=2)
    for _ in range(3):
        state = start_onnx()
        load_state_dict(state, stored)
        assert_allclose(onnx_scores(**state).numpy(), scores, rtol=1e-5)
        stored = nn.state.get_state_dict(state)
    assert len(nn.optim.Adam(get_parameters(state["net"])).params) == len(state["net"].weights)
    state["net"].save(tmp_path / "saved.onnx")
    assert_allclose(onnx_scores(**state | {"net": OnnxRunner(tmp_path / "saved.onnx")}).numpy(), scores, rtol=1e-5)
    load_state_dict(state, nn.state.get_state_dict(start_onnx()))  # which has no statistics


def export_network(seed, folder):
    with Context(DEV="CPU"):
        model = Network(seed)
        Tensor.realize(*get_parameters(model))
        export(model, Tensor(IMAGES), folder=folder, cpu="portable", threads=1)
        return model(Tensor(IMAGES)).numpy()


def test_exported_weights_keep_their_layout(tmp_path):
    from test_export import OK, Built  # which that release cannot import

    export_network(1, tmp_path)
    built, scores = Built(tmp_path), np.empty((8, 4), np.float32)
    stored, code_hash = np.fromfile(FOLDER / "model.weights", np.uint8), slice(16, 24)
    stored[code_hash] = built.weights[code_hash]  # a weights file names the code that it was exported with
    built.weights[:] = stored
    assert built(IMAGES, scores) == OK
    assert_allclose(scores, np.loadtxt(FOLDER / "model.scores"), atol=1e-5)


if __name__ == "__main__":
    for name in OPTIMIZERS:
        trainer = start(name, 0, 0.05)
        train(**trainer)
        safe_save(get_state_dict(trainer), FOLDER / f"python_{name}.safetensors")
        np.savetxt(FOLDER / f"python_{name}.losses", train(**trainer), "%.7g")
    tuner = start_onnx()
    with Context(TRAINING=1):
        for _ in range(2):
            tuner["optimizer"].zero_grad()
            onnx_scores(**tuner).square().mean().backward()
            tuner["optimizer"].step()
    safe_save(get_state_dict(tuner), FOLDER / "tuned.safetensors")
    np.savetxt(FOLDER / "tuned.scores", onnx_scores(**tuner).numpy(), "%.7g")
    with tempfile.TemporaryDirectory() as scratch:
        np.savetxt(FOLDER / "model.scores", export_network(0, scratch), "%.7g")
        shutil.copy(f"{scratch}/model.weights", FOLDER)
