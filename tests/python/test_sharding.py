"""Tensors on several devices give what one device gives, and each device holds only its part."""

import re

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit, Variable, function, nn
from tinsmith.uop.ops import KernelInfo, UOp

TWO = ("CPU", "CPU:1")
THREE = ("CPU", "CPU:1", "CPU:2")


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def test_a_tensor_knows_its_devices_and_axis():
    x = Tensor(values(4, 6)).shard(("cpu:0", "CPU:1"), axis=-1)
    assert (x.device, x.uop.axis, x.T.uop.axis, x.sum(0).uop.axis, x.sum(1).uop.axis) == (TWO, 1, 0, 0, None)
    assert x.zeros_like().uop.axis == 1
    assert Tensor([1, 2], device=TWO).device == TWO
    assert x.to("CPU:1").device == "CPU:1"


@pytest.mark.parametrize(
    ("devices", "axis", "message"),
    [(THREE, 0, "does not split evenly"), (TWO, 2, "out of range"), (("CPU", "CPU:0"), 0, "twice")],
)
def test_bad_splits_are_refused(devices, axis, message):
    with pytest.raises(RuntimeError, match=message):
        Tensor(values(4, 6)).shard(devices, axis)


def test_operands_must_share_their_devices():
    with pytest.raises(ValueError, match="CPU,CPU:1 and CPU"):
        Tensor(values(4)).shard(TWO, 0) + Tensor(values(4), device="CPU")


FORMULAS = {
    "elementwise": lambda a, b: (a * b + 1).tanh(),
    "matmul": lambda a, b: a @ b.T,
    "sum": lambda a, b: a.sum() + b.sum(0),
    "max": lambda a, b: a.max(0, keepdim=True) * b.min(1, keepdim=True),
    "softmax": lambda a, b: a.softmax(0) * b.softmax(1),
    "reshape": lambda a, b: a.reshape(6, 3, 4).reshape(4, 18) + b.reshape(4, 18),
    "slices": lambda a, b: a[1:5, ::-1] + b[2:, :],
    "pad": lambda a, b: a.pad(((1, 0), (0, 0))).sum() + b.pad(((0, 0), (2, 3))),
    "cat": lambda a, b: a.cat(b, dim=0),
    "cumsum": lambda a, b: a.cumsum(0) + b.cumsum(1),
    "sort": lambda a, b: a.sort(0)[0] + b.sort(1)[0],
    "gather": lambda a, b: a.gather(1, b.argsort(1)),
    "pool": lambda a, b: (a * b).reshape(1, 6, 12).avg_pool2d((2, 3), stride=1),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("devices", "axes"), [(TWO, (0, 0)), (TWO, (0, 1)), (TWO, (1, None)), (THREE, (1, 1)), (THREE, (None, 0))]
)
def test_values_and_gradients_match_one_device(name, devices, axes):
    def run(place):
        a, b = (place(Tensor(values(6, 12, seed=i), device="CPU"), axes[i]).realize() for i in range(2))
        result = FORMULAS[name](a, b)
        return [t.numpy() for t in (result, *result.square().sum().gradient(a, b))]

    for actual, expected in zip(run(lambda x, axis: x.shard(devices, axis)), run(lambda x, axis: x)):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("axis", "key_heads", "fused"), [(0, 4, True), (1, 2, True), (1, 1, True), (2, 4, False)])
def test_attention_stays_fused_where_it_is_split_by_batch_or_heads(axis, key_heads, fused, capfd):
    def run(place):
        q = place(Tensor(values(2, 4, 16, 8), device="CPU"), axis).realize()
        k, v = (place(Tensor(values(2, key_heads, 16, 8, seed=i), device="CPU"), None).realize() for i in (1, 2))
        out = q.scaled_dot_product_attention(k, v, Tensor.arange(16) % 3 != 1, enable_gqa=True)
        return [t.numpy() for t in (out, *out.square().sum().gradient(q, k, v))]

    expected = run(lambda x, axis: x)
    with Context(DEBUG=2):
        actual = run(lambda x, axis: x.shard(TWO, axis))
    assert bool(re.search(r"^CPU:1 .* scored_attention\b", capfd.readouterr().err, re.MULTILINE)) == fused
    for got, wanted in zip(actual, expected):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_precompiled_function_stays_one_unit_for_all_devices(capfd):
    def run(place, depth):
        total = place(Tensor.zeros(6, device="CPU"), 0).realize()

        @function(precompile=True, allow_implicit=True)
        def block(x, weight):
            total.assign(total + x.detach().sum(0))
            return (x @ weight).tanh() + x

        x = first = place(Tensor(values(4, 6), device="CPU"), 0).realize()
        weights = [place(Tensor(values(6, 6, seed=i) / 3, device="CPU"), 1).realize() for i in range(depth)]
        for weight in weights:
            x = block(x, weight)
        results = [x, total, *x.square().sum().gradient(first, *weights)]
        with Context(DEBUG=1):
            Tensor.realize(*results)
        return [t.numpy() for t in results]

    expected = run(lambda x, axis: x, 5)
    capfd.readouterr()
    for actual, wanted in zip(run(lambda x, axis: x.shard(TWO, axis), 5), expected):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
    assert capfd.readouterr().err.count("schedule") == 2  # the whole, and the body once


def test_a_precompiled_function_takes_arguments_on_different_devices():
    subtract = function(precompile=True)(lambda a, b: (a - b.to(a.device), b * 2))
    difference, double = subtract(Tensor([5.0, 7.0], device="CPU"), Tensor([1.0, 2.0], device="CHERRY"))
    assert (difference.tolist(), double.tolist(), double.device) == ([4, 5], [2, 4], "CHERRY")


def test_a_custom_kernel_sees_whole_tensors():
    def reverse(out, x):
        i = UOp.range(4, 0)
        return out[i].store(x[3 - i].load()).end(i).sink(arg=KernelInfo(name="reverse"))

    x = Tensor([1.0, 2.0, 3.0, 4.0]).shard(TWO, 0)
    assert x.zeros_like().custom_kernel(x, fxn=reverse)[0].tolist() == [4, 3, 2, 1]


def test_a_large_sum_across_three_devices():
    data = values(3, 3 * 8192)
    np.testing.assert_allclose(Tensor(data).shard(THREE, 0).sum(0).numpy(), data.sum(0), atol=1e-5)


def test_gathering_keeps_every_bit():
    data = np.array([-0.0, np.nan, np.inf, -1.5], np.float32)
    assert Tensor(data).shard(TWO, 0).realize().numpy().tobytes() == data.tobytes()


@pytest.mark.parametrize("axis", [0, 1, None])
def test_writes_through_views(axis):
    expected = values(4, 6)
    x = Tensor(expected).shard(TWO, axis).realize()
    before = x + 0
    x[1:3].assign(Tensor(values(2, 6, seed=1)).shard(TWO, 1))
    x.T.assign(x.T * 2).realize()
    np.testing.assert_array_equal(before.numpy(), expected)
    expected[1:3] = values(2, 6, seed=1)
    np.testing.assert_array_equal(x.numpy(), expected * 2)


def test_loading_weights_keeps_their_split():
    weights = {"split": Tensor.zeros(4, 6).shard(TWO, 1), "whole": Tensor.zeros(4, 6).shard(TWO)}
    nn.state.load_state_dict(weights, {name: Tensor(values(4, 6)) for name in weights})
    assert [(t.device, t.uop.axis) for t in weights.values()] == [(TWO, 1), (TWO, None)]
    np.testing.assert_array_equal(weights["split"].numpy(), values(4, 6))


def test_a_symbolic_size_beside_the_split():
    data = values(8, 4)
    x = Tensor(data).shard(TWO, 1).realize()
    for length in (1, 5):
        np.testing.assert_allclose(x[: Variable("n", 1, 8).bind(length)].sum().item(), data[:length].sum(), atol=1e-5)


def train(place_data, place_weights):
    Tensor.manual_seed(1)
    first, second = nn.Linear(8, 12), nn.Linear(12, 4)
    place_weights(first, second)
    optimizer = nn.optim.Adam(nn.state.get_parameters([first, second]), lr=0.01)

    @TinyJit
    def step(x, labels):
        optimizer.zero_grad()
        loss = second(first(x).relu().dropout(0.2)).sparse_categorical_crossentropy(labels).backward()
        optimizer.step()
        return loss.realize()

    with Context(TRAINING=1):
        batches = ((Tensor(values(6, 8, seed=i)), Tensor([0, 1, 2, 3, i % 4, 0])) for i in range(5))
        return [step(*(place_data(t).realize() for t in batch)).item() for batch in batches]


def replicate(*layers):
    for parameter in nn.state.get_parameters(layers):
        parameter.shard_(TWO)


def split_the_hidden_layer(first, second):
    for parameter, axis in ((first.weight, 0), (first.bias, 0), (second.weight, 1), (second.bias, None)):
        parameter.shard_(TWO, axis)


@pytest.mark.parametrize(("data_axis", "place_weights"), [(0, replicate), (None, split_the_hidden_layer)])
def test_parallel_training_gives_the_losses_of_one_device(data_axis, place_weights):
    with Context(DEV=TWO[0]):  # each device has a random stream of its own
        alone = train(lambda t: t, lambda *layers: None)
        sharded = train(lambda t: t.shard(TWO, data_axis), place_weights)
    np.testing.assert_allclose(sharded, alone, rtol=1e-4)
