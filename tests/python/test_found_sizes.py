"""Sizes that depend on values, under the JIT against plain calls; and non-maximum suppression."""

import numpy as np
import pytest

from tinsmith import GlobalCounters, Tensor, TinyJit, Variable, nn, while_loop

SHIFTS = (0, 0.5, -0.3, -9, 9, 0.1, -1.5)  # from no element above 0 to all


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def listed(results):
    return results if isinstance(results, tuple | list) else [results]


def agrees(function, *arguments):
    """Gives the number of replays."""
    jitted = TinyJit(function)
    for seed, shift in enumerate(SHIFTS):
        x = draw(6, 5, seed=seed) + shift
        found, expected = (listed(f(Tensor(x), *arguments)) for f in (jitted, function))
        for a, b in zip(found, expected, strict=True):
            assert all(type(size) is int for size in a.shape) and (a.shape, a.dtype) == (b.shape, b.dtype)
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-5)
    return jitted.replays


def masked_write(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


def halvings(x, limit):
    last, seen = while_loop(lambda y: y.abs().sum() > 20, lambda y: (y / 2, y[0]), x, limit, collect=True)
    return last, seen, *(last.sum() + seen.square().sum()).gradient(x)


CASES = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "masked_select": lambda x: x.masked_select(x > 0).exp(),
    "equal masks": lambda x: (x @ x.T)[x[:, 0] > 0].sum(1) + x[x[:, 0] > 0][:, 1],
    "mask of a selection": lambda x: (y := x[x > 0])[y < 1],
    "reductions": lambda x: ((y := x[x > 0]).sum(), y.softmax(), y.cumsum(0), y.sort()[0], y.sum() / (y.shape[0] + 1)),
    "rows in a product": lambda x: (rows := x[x[:, 0] > 0]) @ rows.T,
    "joined": lambda x: x[x > 0].cat(x[x < -1]),
    "slices are cut short": lambda x: ((y := x[x > 0])[:8], y[3:], y[-4:], y[2:-20], x.flatten()[: y.shape[0] + 5]),
    "write": masked_write,
    "gradient": lambda x: x[x > 0].square().sum().gradient(x),
    "unique": lambda x: x[x > 0].round().unique_groups(),
    "bincount": lambda x: x.flatten().abs().int().bincount(),
    "while_loop": lambda x: halvings(x, 10),
    "while_loop with no limit": lambda x: halvings(x, None),
    "suppression": lambda x: x[x[:, :4].non_max_suppression(x[:, 4], 0.1, 0)[:, 0]],
}


@pytest.mark.parametrize("name", CASES)
def test_replays(name):
    assert agrees(CASES[name]) >= len(SHIFTS) - 3


READS = {
    "len": len,
    "order": lambda y: 2 if y.shape[0] > 10 else 3,
    "equality": lambda y: 2 if y.numel() == 0 else 3,
    "shape": lambda y: 2 if y.shape != (30,) else 3,
    "two sizes": lambda y: 2 if y.shape == y[y > 1].shape else 3,
    "used again": lambda y: y.reshape(n, 1).sum() if (n := y.shape[0]) != 0 and int(n) > 1 else 3,
    "key": lambda y: {0: 2, 30: 4}.get(y.shape[0], 3),
}


@pytest.mark.parametrize("name", READS)
def test_code_that_reads_a_size_runs_in_every_call(name):
    assert agrees(lambda x: x * READS[name](x[x > 0])) == 0


def test_squeeze_drops_a_size_that_turns_out_to_be_one():
    where = TinyJit(lambda x: (x > 0).nonzero().squeeze())
    for values, expected in [([1, 0, 1], [0, 2]), ([0, 1, 1], [1, 2]), ([0, 1, 0], 1), ([0, 0, 0], [])] * 2:
        assert where(Tensor(values)).tolist() == expected
    assert agrees(lambda x: (x[0] > 0).nonzero().squeeze(1)) > 0


def test_beside_a_bound_variable():
    select = TinyJit(lambda x, n: (y := x[:n])[y > 0] * n)
    for n in (4, 9, 2, 12, 7):
        x = draw(12, seed=n)
        assert select(Tensor(x), Variable("n", 1, 12).bind(n)).tolist() == (x[:n][x[:n] > 0] * np.float32(n)).tolist()
    assert select.replays == 3


def test_a_position_past_the_size_is_an_error():
    first = TinyJit(lambda x: x[x > 0][0])
    assert [first(Tensor([-1.0, value])).item() for value in (1, 2, 3)] == [1, 2, 3]
    with pytest.raises(ValueError, match="out of range"):
        first(Tensor([-1.0, -1.0]))
    assert first(Tensor([5.0, 6.0])).item() == 5


def test_training_on_a_selection():
    def train(wrap):
        Tensor.manual_seed(0)
        model = nn.Linear(5, 3)
        optimizer = nn.optim.SGD(nn.state.get_parameters(model), 0.01)

        @wrap
        @Tensor.train()
        def step(x):
            optimizer.zero_grad()
            y = model(x)
            loss = y[y > 0].square().sum().backward()
            optimizer.step()
            return loss

        return [step(Tensor(draw(6, 5, seed=seed))).item() for seed in range(6)]

    np.testing.assert_allclose(train(TinyJit), train(lambda step: step), rtol=1e-5)


def test_the_work_before_a_count_is_done_once():
    x, w = Tensor(draw(64, 64)), Tensor(draw(64, 64, seed=1))
    GlobalCounters.reset()
    y = (x @ w).relu()
    y[y[:, 0] > 0].realize()
    assert GlobalCounters.global_ops < 1.5 * 2 * 64**3


def suppressed(boxes, scores, iou_threshold):
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas, kept = (high - low).prod(1), []
    for i in np.argsort(-scores, kind="stable"):
        shared = (np.minimum(high[i], high[kept]) - np.maximum(low[i], low[kept])).clip(0).prod(1)
        if not (shared > iou_threshold * (areas[i] + areas[kept] - shared)).any():
            kept.append(int(i))
    return kept


def test_non_max_suppression():
    boxes, scores = draw(2, 1, 60, 4), draw(2, 3, 60).round(1)
    scores[0, 1], scores[1, 0, :3] = -5, -np.inf
    rows = [(i, j, suppressed(boxes[i, 0], scores[i, j], 0.2)) for i in range(2) for j in range(3)]
    assert Tensor(boxes).non_max_suppression(Tensor(scores), 0.2).tolist() == [
        [i, j, k] for i, j, kept in rows for k in kept
    ]
    best = [[i, j, k] for i, j, kept in rows for k in kept[:7] if scores[i, j, k] > 0.5]
    assert Tensor(boxes).non_max_suppression(Tensor(scores), 0.2, 0.5, 7).tolist() == best
    filled = Tensor(boxes).non_max_suppression(Tensor(scores), 0.2, 0.5, 7, size=50)
    assert filled.tolist() == best + [[-1] * 3] * (50 - len(best))
    assert Tensor.zeros(0, 4).non_max_suppression(Tensor.zeros(0), 0.5).shape == (0, 1)
    with pytest.raises(ValueError, match="four numbers for each score"):
        Tensor(boxes).non_max_suppression(Tensor(scores[..., 1:]), 0.2)
