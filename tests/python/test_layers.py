"""Each layer against PyTorch's, in value and in every gradient."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tinsmith import Context, Tensor, _core, dtypes, nn


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def share_parameters(ours, theirs):
    """Give both layers the same random parameters, and return them in pairs."""
    pairs = []
    for seed, (name, parameter) in enumerate(theirs.named_parameters()):
        values = random(*parameter.shape, seed=seed + 1)
        parameter.data = torch.tensor(values)
        pairs.append((getattr(ours, name).assign(Tensor(values)).realize(), parameter))
    return pairs


def check(got, expected, pairs):
    seed = random(*expected.shape, seed=99)
    gradients = (got * Tensor(seed)).sum().gradient(*(ours for ours, _ in pairs))
    references = torch.autograd.grad(expected, [theirs for _, theirs in pairs], torch.tensor(seed))
    for ours, theirs in zip([got, *gradients], [expected, *references]):
        assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Linear", (5, 3), {}, (2, 4, 5)),
        ("Linear", (5, 3), {"bias": False}, (5,)),
        ("Conv1d", (4, 6, 3), {"stride": 2, "groups": 2}, (2, 4, 9)),
        ("Conv2d", (3, 4, (3, 2)), {"padding": 1, "dilation": 2}, (2, 3, 7, 6)),
        ("Conv2d", (3, 4, (5, 3)), {"padding": "same", "bias": False}, (1, 3, 6, 5)),
        ("ConvTranspose1d", (4, 6, 3), {"stride": 2, "output_padding": 1}, (2, 4, 5)),
        ("ConvTranspose2d", (4, 6, 3), {"groups": 2, "padding": 1}, (2, 4, 5, 3)),
        ("BatchNorm2d", (3,), {}, (4, 3, 2, 5)),
        ("BatchNorm3d", (3,), {"affine": False, "track_running_stats": False}, (4, 3, 2, 1, 5)),
        ("GroupNorm", (2, 6), {}, (3, 6, 5)),
        ("GroupNorm", (2, 6), {"affine": False}, (3, 6)),
        ("LayerNorm", ((4, 5),), {}, (3, 4, 5)),
        ("RMSNorm", (5,), {"eps": 1e-3}, (3, 4, 5)),
    ],
)
@Context(TRAINING=1)
def test_layer(name, arguments, options, shape):
    ours, theirs = getattr(nn, name)(*arguments, **options), getattr(torch.nn, name)(*arguments, **options)
    x, reference = Tensor(random(*shape)), torch.tensor(random(*shape), requires_grad=True)
    pairs = share_parameters(ours, theirs)
    check(ours(x), theirs(reference), [(x, reference), *pairs])


def test_norms_over_channels():
    x, reference = Tensor(random(2, 3, 4, 5)), torch.tensor(random(2, 3, 4, 5), requires_grad=True)
    ours, theirs = nn.InstanceNorm(3), torch.nn.InstanceNorm2d(3, affine=True)
    pairs = share_parameters(ours, theirs)
    check(ours(x), theirs(reference), [(x, reference), *pairs])
    ours, theirs = nn.LayerNorm2d(3), torch.nn.LayerNorm(3)
    pairs = share_parameters(ours, theirs)
    check(ours(x), theirs(reference.movedim(1, -1)).movedim(-1, 1), [(x, reference), *pairs])


def test_embedding():
    ours, theirs, ids = nn.Embedding(7, 3), torch.nn.Embedding(7, 3), [[1, 6, 1], [0, 2, 1]]
    pairs = share_parameters(ours, theirs)
    check(ours(Tensor(ids)), theirs(torch.tensor(ids)), pairs)


def test_lstm_cell():
    ours, theirs, x = nn.LSTMCell(3, 4), torch.nn.LSTMCell(3, 4), random(2, 3)
    pairs = share_parameters(ours, theirs)
    got, expected = ours(Tensor(x), ours(Tensor(x))), theirs(torch.tensor(x), theirs(torch.tensor(x)))
    check(Tensor.stack(*got), torch.stack(expected), pairs)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 2}, (2, 5, 3)),
        ("GRU", {"num_layers": 2}, (5, 3)),
        ("RNN", {"bias": False, "nonlinearity": "relu"}, (3, 2, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(name, options, shape):
    ours, theirs, x = getattr(nn, name)(3, 4, **options), getattr(torch.nn, name)(3, 4, **options), random(*shape)
    pairs = share_parameters(ours, theirs)
    assert list(nn.state.get_state_dict(ours)) == list(theirs.state_dict())
    got, expected = ours(Tensor(x), ours(Tensor(x))[1]), theirs(torch.tensor(x), theirs(torch.tensor(x))[1])
    check(got[0] + got[1][-1].sum(), expected[0] + expected[1][-1].sum(), pairs)


def test_sequences_of_different_lengths():
    ours, theirs, x = nn.GRU(3, 4, bidirectional=True), torch.nn.GRU(3, 4, bidirectional=True), random(4, 3, 3)
    pairs = share_parameters(ours, theirs)
    got, last = ours(Tensor(x), lengths=Tensor([4, 2, 1]))
    packed, expected_last = theirs(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), [4, 2, 1]))
    check(got + last.sum(), torch.nn.utils.rnn.pad_packed_sequence(packed)[0] + expected_last.sum(), pairs)
    with pytest.raises(ValueError, match=r"hidden state has shape \(2, 4\), but needs \(3, 4\)"):
        ours(Tensor(x), Tensor.zeros(2, 2, 4))


def test_a_gru_that_resets_first():
    shapes = (4, 2, 3), (12, 3), (12, 4), (12,)
    x, w, r, b = (Tensor(random(*shape, seed=seed)) for seed, shape in enumerate(shapes))
    h = Tensor.zeros(2, 4)
    for row in x:
        h = (row @ w.T + b + b).gru_step(h @ r[:8].T, h, r[8:])
    assert_allclose(_core.nn_recurrent("gru-reset-first", x, w, r, b, b)[1].numpy(), h.numpy(), atol=1e-5)


def test_batch_norm_tracks_statistics_far_from_zero():
    ours, theirs = nn.BatchNorm(3, momentum=0.3), torch.nn.BatchNorm1d(3, momentum=0.3)
    with Context(TRAINING=1):
        for seed in range(3):
            x = random(5, 3, 4, seed=seed) + 1000
            assert_allclose(ours(Tensor(x)).numpy(), theirs(torch.tensor(x)).detach(), atol=1e-3)
    for name, expected in theirs.named_buffers():
        assert_allclose(getattr(ours, name).numpy(), expected, rtol=1e-4)
    assert_allclose(ours(Tensor(x)).numpy(), theirs.eval()(torch.tensor(x)).detach(), rtol=1e-4)


def test_narrow_floats_do_not_overflow_in_the_statistics():
    x = Tensor([[300.0, -400.0], [-300.0, 400.0]], dtype=dtypes.half)
    with Context(TRAINING=1):
        for layer in nn.RMSNorm(2, elementwise_affine=False), nn.BatchNorm(2, affine=False):
            assert layer(x).dtype == dtypes.half
            assert_allclose(layer(x).numpy(), layer(x.float()).numpy(), rtol=2e-3)


def test_running_statistics_count_in_the_dtype_of_the_result():
    x, layer = Tensor([[2.0**-10]], dtype=dtypes.half), nn.BatchNorm(1, eps=2.0**-26, affine=False)
    assert layer(x).dtype == dtypes.float32
    layer.running_mean = layer.running_var = Tensor.zeros(1, dtype=dtypes.half)
    assert (layer(x).dtype, layer(x).item()) == (dtypes.half, 8)  # though eps is 0 as a half


@pytest.mark.parametrize(
    ("make", "name", "bound"),
    [
        (lambda: nn.Linear(100, 50), "weight", 0.1),
        (lambda: nn.Conv2d(16, 32, 5, groups=2), "weight", 0.05),
        (lambda: nn.LSTMCell(30, 25), "weight_ih", 0.2),
    ],
)
def test_weights_start_uniform_within_their_bound(make, name, bound):
    Tensor.manual_seed(0)
    values = getattr(make(), name).numpy()
    assert_allclose([values.min(), values.max(), values.std()], [-bound, bound, bound / 3**0.5], rtol=0.03)


def test_a_seed_gives_the_transposed_convolution_that_tinygrad_draws():
    Tensor.manual_seed(0)
    nn.Linear(2, 1), nn.Conv1d(2, 2, 1, groups=2)
    layer = nn.ConvTranspose2d(1, 2, (1, 2))
    assert_allclose(layer.weight.numpy().ravel(), [-0.6608324, 0.1156521, -0.5839490, -0.1802661], atol=1e-6)
    assert_allclose(layer.bias.numpy(), [-0.3686135, 0.3691501], atol=1e-6)  # when it realizes both at once


def test_a_subclass_can_change_the_statistics():
    class Fixed(nn.BatchNorm):
        def calc_stats(self, x):
            return Tensor([1.0]), Tensor([4.0])

    class Doubling(nn.RMSNorm):
        def _norm(self, x):
            return 2 * x

    x, layer = Tensor([[3.0], [5.0]]), Fixed(1, eps=0, momentum=1)
    with Context(TRAINING=1):
        assert layer(x).tolist() == [[1], [2]] and layer.running_mean.item() == 1
    assert Doubling(1)(x).tolist() == [[6], [10]]
    assert nn.BatchNorm(1)(x.half()).dtype == dtypes.float32


@pytest.mark.parametrize("axis", [-1, (0, 2)])
def test_layer_norm_follows_its_axis_attribute(axis):
    x, layer = random(2, 3, 4), nn.LayerNorm((3, 4), eps=0)
    layer.axis, layer.weight = axis, Tensor(random(3, 4))
    expected = (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True) * random(3, 4)
    assert_allclose(layer(Tensor(x)).numpy(), expected, atol=1e-5)
