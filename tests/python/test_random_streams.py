"""Forked children, and the examples of a vmap, draw numbers of their own."""

import multiprocessing

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit, function, grad, vmap

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def draw():
    return Tensor.rand(1, device="CPU").item()


def in_child(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


@pytest.mark.parametrize("draws_first", [0, 1])
def test_a_family_draws_different_numbers_and_a_seed_repeats_them(draws_first):
    def family(seed):
        Tensor.manual_seed(seed)
        first = [draw() for _ in range(draws_first)]
        return [*first, in_child(draw), in_child(draw), *in_child(lambda: [in_child(draw), draw()]), draw()]

    numbers = family(3)
    assert family(3) == numbers and len({*numbers, *family(4)}) == 2 * len(numbers)
    Tensor.manual_seed(3)
    assert [draw() for _ in range(draws_first + 1)][-1] == numbers[-1]  # forking takes none of the parent's


def test_a_replay_in_a_child_draws_the_childs_numbers():
    noise = TinyJit(lambda x: x + x.rand_like())

    def replay():
        return noise(Tensor([0.0], device="CPU")).item()

    assert len({replay(), replay(), replay(), in_child(replay), in_child(replay), replay()}) == 6


def test_a_child_can_seed_itself():
    Tensor.manual_seed(9)
    assert in_child(lambda: Tensor.manual_seed(9) or draw()) == draw()


def test_data_loader_workers_differ_in_every_epoch():
    from torch.utils.data import DataLoader

    def epochs():
        Tensor.manual_seed(0)
        loader = DataLoader(range(4), num_workers=2, collate_fn=lambda _: draw(), multiprocessing_context="fork")
        return [number for _ in range(3) for number in loader]

    numbers = epochs()
    assert len(set(numbers)) == 12 and epochs() == numbers


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    "example",
    [
        lambda x: x.dropout(0.5),
        lambda x: Tensor.randn(16),
        lambda x: Tensor.randperm(16),
        lambda x: x.multinomial(9, replacement=True),
        grad(lambda x: x.dropout(0.5).sum()),
        function(lambda x: x + x.rand_like()),
    ],
)
def test_vmap_draws_what_a_loop_would(example, depth):
    x = Tensor.ones(*[3] * depth, 16)
    with Context(TRAINING=1):
        Tensor.manual_seed(1)
        looped = [example(row).numpy() for row in x.reshape(-1, 16)]
        after_loop = draw()
        Tensor.manual_seed(1)
        mapped = (vmap(example) if depth == 1 else vmap(vmap(example)))(x).numpy()
    np.testing.assert_allclose(mapped.reshape(len(looped), -1), looped, atol=1e-6)
    assert draw() == after_loop and len(np.unique(looped, axis=0)) == len(looped)


def test_vmap_draws_anew_in_each_replay():
    noise = TinyJit(vmap(lambda x: x + Tensor.rand(4)))
    assert len(np.unique([noise(Tensor.zeros(3, 4)).numpy() for _ in range(4)])) == 48
