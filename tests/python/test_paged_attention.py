"""Attention over listed rows of a cache, against PyTorch's on a copy of those rows."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tinsmith import Context, Device, GlobalCounters, Tensor, Variable

DEVICES = [Device.DEFAULT, "CL"]


def draw(batch, length, heads, groups, width, value_width, keys):
    """Some rows are outside the tables, and all of the last sequence's. Those that are not listed hold NaN."""
    random = np.random.default_rng(0)
    query = random.standard_normal((batch, length, heads, width), np.float32)
    cache = random.standard_normal((400, groups, width + value_width), np.float32)
    rows = random.integers(-20, 420, (batch, keys), np.int32)
    rows[rows == 0], cache[0] = -1, np.nan
    rows[1:][-1:] = -1
    return query, cache, rows


def expected(query, cache, rows, mask=True, cap=0):
    exists, width = (rows >= 0) & (rows < len(cache)), query.shape[-1]
    taken = cache[torch.tensor(np.where(exists, rows, 1)).long()].repeat_interleave(query.shape[2] // cache.shape[1], 2)
    scores = torch.einsum("blhd,bshd->bhls", query, taken[..., :width]) / width**0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    sees = torch.tensor(exists[:, None] & mask)[:, None]
    return torch.einsum("bhls,bshe->blhe", scores.masked_fill(~sees, -1e30).softmax(-1) * sees, taken[..., width:])


def attend(query, cache, rows, out_of_range="ignore", **options):
    keys, values = cache[..., : query.shape[-1]], cache[..., query.shape[-1] :]
    return query.paged_attention(keys, values, rows, out_of_range=out_of_range, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "sizes, dtype, cap",
    [
        ((3, 1, 8, 2, 64, 64, 333), "float16", 0),
        ((1, 1, 6, 2, 128, 128, 200), "bfloat16", 2),
        ((2, 1, 5, 1, 20, 7, 40), "float32", 0),
        ((2, 1, 2, 1, 256, 256, 70), "float32", 0),
    ],
)
def test_one_query_reads_its_rows_in_one_kernel(device, sizes, dtype, cap):
    query, cache, rows = draw(*sizes)
    cache = torch.tensor(cache).to(getattr(torch, dtype)).float()
    with Context(DEV=device, INTERPRET=0):
        operands = Tensor(query), Tensor(cache.numpy()).cast(dtype).realize(), Tensor(rows)
        GlobalCounters.reset()
        found = attend(*operands, cap=cap).numpy()
        assert GlobalCounters.kernel_count <= 2
    assert_allclose(found, expected(torch.tensor(query), cache, rows, cap=cap), atol=2e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_symbolic_sizes(device):
    query, cache, rows = draw(4, 1, 4, 2, 32, 32, 300)
    with Context(DEV=device, INTERPRET=0):
        for batch, keys in (3, 257), (1, 1), (4, 300):
            b, s = Variable("b", 1, 4).bind(batch), Variable("s", 1, 300).bind(keys)
            found = attend(Tensor(query)[:b] * 1, Tensor(cache), (Tensor(rows)[:b, :s] + 0).contiguous())[
                :batch
            ].numpy()
            assert_allclose(
                found, expected(torch.tensor(query[:batch]), torch.tensor(cache), rows[:batch, :keys]), atol=2e-5
            )


@pytest.mark.parametrize("length", [1, 20])
def test_masks_and_gradients(length):
    query, cache, rows = draw(3, length, 4, 2, 16, 8, 50)
    cache[0] = 0
    options = {"cap": 3} | ({"mask": np.tri(length, 50, 30, bool)} if length > 1 else {})
    ours, theirs = [[make(x, requires_grad=True) for x in (query, cache)] for make in (Tensor, torch.tensor)]
    found, wanted = attend(*ours, Tensor(rows), **options), expected(*theirs, rows, **options)
    for result in found, wanted:
        result.square().sum().backward()
    for mine, other in zip([found, *(x.grad for x in ours)], [wanted.detach(), *(x.grad for x in theirs)]):
        assert_allclose(mine.numpy(), other, atol=1e-4)


@pytest.mark.parametrize("length", [1, 3])
def test_a_row_past_the_tables_is_a_fault_and_a_negative_one_is_hidden(length):
    query, cache, rows = draw(2, length, 4, 2, 8, 8, 50)
    rows = rows.clip(max=399)
    keys, values = Tensor(cache).chunk(2, -1)
    found = Tensor(query).paged_attention(keys, values, Tensor(rows)).numpy()
    assert_allclose(found, expected(torch.tensor(query), torch.tensor(cache), rows), atol=2e-5)
    rows[0, 7] = 400
    with pytest.raises(ValueError, match="paged_attention.*400"):
        Tensor(query).paged_attention(keys, values, Tensor(rows)).numpy()


def test_operands_that_do_not_fit_are_refused():
    query, cache, rows = map(Tensor, draw(2, 1, 4, 2, 8, 8, 5))
    with pytest.raises(ValueError, match="do not fit"):
        attend(query, cache, rows[:1])
    with pytest.raises(TypeError, match="mask of bools"):
        attend(query, cache, rows, mask=Tensor.ones(5))
