"""Attention as PyTorch programs call it runs as the fused op, and agrees with eager mode.

test_pytorch.py runs this.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tinsmith import Context
from tinsmith.aten.attention import fuse_attention
from tinsmith.aten.compiler import backend

BATCH, HEADS, QUERIES, KEYS, WIDTH = 4, 4, 20, 24, 16
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
attention = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    return request.param


def operands(device="cpu"):
    """A query, a key and a value whose heads lie side by side, a bias for each head, and a mask for each sequence."""
    heads = [torch.randn(BATCH, length, HEADS, WIDTH).transpose(1, 2) for length in (QUERIES, KEYS, KEYS)]
    visible = torch.arange(KEYS) < torch.randint(5, KEYS, (BATCH, 1, 1, 1))
    return [x.to(device) for x in (*heads, torch.randn(1, HEADS, QUERIES, KEYS), visible)]


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*leaves)
    gradients = torch.autograd.grad(result.float().sin().sum(), leaves[:4], materialize_grads=True)
    return result, gradients


def passes_of(run, capfd):
    """What `run` gives, and the passes of attention that it launched."""
    capfd.readouterr()
    with Context(DEBUG=2), torch.autograd.set_multithreading_enabled(False):  # a Context holds for one thread
        result = run()
    return result, [name or "forward" for name in re.findall(r"\bscored_attention_?(\w*)", capfd.readouterr().err)]


def repeated(x):
    return x[:, ::2, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)


def t5(q, k, v, bias, visible):
    scores = q @ k.transpose(3, 2)
    scores += bias + visible.logical_not() * torch.finfo(torch.float32).min
    weights = F.dropout(F.softmax(scores.float(), dim=-1).type_as(scores), 0.1, training=False)
    return torch.matmul(weights, v).transpose(1, 2).contiguous()


def swin(q, k, v, bias, visible):
    scores = (q @ k.transpose(-1, -2) / math.sqrt(WIDTH) + bias).view(2, 2, HEADS, QUERIES, KEYS)
    scores = scores + torch.where(visible[:2], 0.0, -100.0)
    return scores.view(-1, HEADS, QUERIES, KEYS).softmax(-1) @ v


def gemma(q, k, v, bias, visible):
    scores = torch.tanh(torch.matmul(q, repeated(k).transpose(2, 3)) * 0.25 / 3) * 3
    scores.masked_fill_(~visible, -math.inf)
    return F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ repeated(v)


def bloom(q, k, v, bias, visible):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = bias[:, :, :1].repeat(BATCH, 1, 1, 1).flatten(0, 1).baddbmm(batch1=q, batch2=k.transpose(1, 2), alpha=0.25)
    scores = torch.where(visible, scores.view(BATCH, HEADS, QUERIES, KEYS), -1e9)
    return torch.bmm(scores.softmax(3).view(-1, QUERIES, KEYS), v)


def with_einsum(q, k, v, bias, visible):
    scores = torch.einsum("b h i d, b h j d -> b h i j", q, k) * bias.mean()
    scores = scores - scores.max(dim=-1, keepdim=True).values.detach()
    return torch.einsum("b h i j, b h j d -> b h i d", scores.softmax(dim=-1), v)


def windowed(q, k, v, bias, visible):
    distance = torch.arange(QUERIES, device=q.device)[:, None] - torch.arange(KEYS, device=q.device)
    return attention(q, k, v, ((distance >= -1) & (distance < 6))[None, None].repeat(BATCH, 1, 1, 1))


LEARNED, FIXED = ["backward", "forward", "term_gradient"], ["backward", "forward"]
FUSED = {
    "causal": (
        lambda q, k, v, bias, visible: attention(q, k, v, is_causal=True).transpose(1, 2).view(BATCH, -1),
        FIXED,
    ),
    "grouped": (lambda q, k, v, bias, visible: attention(q, repeated(k), repeated(v), visible), FIXED),
    "bias under a mask": (
        lambda q, k, v, bias, visible: attention(q, k, v, bias.where(visible, -1e30).contiguous()),
        LEARNED,
    ),
    "three axes": (lambda q, k, v, bias, visible: attention(q[0], k[0], v[0], bias[0, 0], scale=0.1), LEARNED),
    "window": (windowed, FIXED),
    "t5": (t5, LEARNED),
    "swin": (swin, LEARNED),
    "gemma": (gemma, FIXED),
    "bloom": (bloom, LEARNED),
    "einsum": (with_einsum, LEARNED),
}


@pytest.mark.parametrize("name", FUSED)
def test_each_pass_runs_once(name, device, capfd):
    function, expected = FUSED[name]
    inputs = operands(device)
    result, passes = passes_of(lambda: with_gradients(torch.compile(function, backend=backend), inputs), capfd)
    assert sorted(x.removeprefix("backward_") for x in passes) == expected
    assert_close(result, with_gradients(function, inputs), **CLOSE)


@pytest.mark.parametrize("name", ["bias under a mask", "t5"])
def test_autocast(name, device, capfd):
    function, expected = FUSED[name]
    q, *rest = operands(device)
    inputs, fast = [q / 4, *rest], torch.compile(function, backend=backend)
    with torch.autocast(device, torch.bfloat16):
        result, passes = passes_of(lambda: with_gradients(fast, inputs), capfd)
        assert_close(result, with_gradients(function, inputs), rtol=5e-2, atol=0.1)
    assert sorted(passes) == expected


def test_multi_head_attention(device, capfd):
    layer = torch.nn.MultiheadAttention(2 * WIDTH, 2, batch_first=True).to(device)
    x, padding = torch.randn(BATCH, KEYS, 2 * WIDTH, device=device), ~operands(device)[4].flatten(1)

    def attend(x):
        return layer(x, x, x, padding)[0] + layer(x, x, x, need_weights=False)[0]

    result, passes = passes_of(lambda: with_gradients(torch.compile(attend, backend=backend), [x]), capfd)
    assert sorted(set(passes)) == FIXED and len(passes) == 4
    assert_close(result, with_gradients(attend, [x]), **CLOSE)


def test_masks_that_follow_from_the_sizes_become_expressions():
    def attend(q, k, v, bias, visible):
        ones = torch.ones(QUERIES, KEYS)
        changed = ones.tril().bool()
        changed[3, 1] = False
        masks = [ones.bool(), ones.triu(2) * -1e9, ones.tril(3).triu(-2).bool(), changed, ones.tril().flip(1).bool()]
        return [attention(q, k, v, mask) for mask in masks * 2], attention(q, k, v, torch.rand(QUERIES, KEYS) < 2)

    def inspecting(module, example_inputs):
        fuse_attention(module)
        terms.extend(len(x.kwargs["mask_expression"][1]) for x in module.graph.nodes if "mask_expression" in x.kwargs)
        return module

    terms, inputs = [], operands()
    assert_close(torch.compile(attend, backend=inspecting)(*inputs), attend(*inputs), **CLOSE)
    assert terms == [0, 0, 0, 1, 1] * 2 + [1]


def test_sizes_and_numbers_that_vary():
    def attend(q, k, v, bias, visible):
        return (q @ k.transpose(2, 3) * q.shape[3] ** -0.5 + bias).softmax(-1) @ attention(k, k, v, visible)

    fast = torch.compile(attend, backend=backend, dynamic=True)
    for queries in (QUERIES, 9):
        q, k, v, bias, visible = operands()
        inputs = [q[:, :, :queries].clone(), k, v, bias[:, :, :queries].clone(), visible]
        assert_close(with_gradients(fast, inputs), with_gradients(attend, inputs), **CLOSE)


def test_what_changes_or_is_wanted_on_the_way_keeps_its_ops():
    def attend(q, k, v, bias, visible):
        k, changing = k.clone(), bias.clone()
        scores = q @ k.transpose(2, 3) + changing.detach()
        changing.zero_()
        weights = (q @ k.transpose(2, 3)).softmax(-1)
        with torch.no_grad():
            fixed = bias + visible
        return scores.softmax(-1) @ v + weights @ v + weights[..., :1] + attention(q, k, v, fixed)

    inputs = operands()
    assert_close(
        with_gradients(torch.compile(attend, backend=backend), inputs), with_gradients(attend, inputs), **CLOSE
    )


@pytest.mark.parametrize("is_spelled", [False, True])
def test_dropout_under_checkpointing_has_one_mask(is_spelled, device, capfd):
    def attend(q, k, v):
        if is_spelled:
            return F.dropout((q @ k.transpose(2, 3) / 4).softmax(-1), 0.25) @ v
        return attention(q, k, v, dropout_p=0.25)

    fast = torch.compile(lambda q, k, v, *_: checkpoint(attend, q, k, v, use_reentrant=False), backend=backend)
    q, k, _, bias, _ = operands(device)
    inputs = [q, k, torch.eye(KEYS, device=device).repeat(BATCH, HEADS, 1, 1), bias]
    result, passes = passes_of(lambda: with_gradients(fast, inputs), capfd)
    kept = result[0] != 0
    assert "backward" in passes and abs(kept.float().mean() - 0.75) < 0.03
    expected = with_gradients(lambda q, k, v, _: (q @ k.transpose(2, 3) / 4).softmax(-1) * kept / 0.75 @ v, inputs)
    assert_close(result, expected, **CLOSE)
    assert not torch.equal(with_gradients(fast, inputs)[0] != 0, kept)


def test_flex_attention(device, capfd, monkeypatch):
    # PyTorch refuses gradients on the CPU, for which it has no kernel.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *args: None)
    q, k, v, *_ = operands(device)
    table, documents = torch.randn(HEADS, QUERIES + KEYS, device=device), torch.arange(KEYS, device=device) // 9
    query, key = torch.arange(QUERIES, device=device)[:, None], torch.arange(KEYS, device=device)

    def is_visible(batch, head, query, key):
        return (query >= key) & (query - key < 6) & (documents[query] == documents[key])

    def flexibly(q, k, v, table):
        def modify(score, batch, head, query, key):
            return 5 * torch.tanh(score / 5) + table[head, query - key + KEYS] - (key - query).abs() * (batch + 1) / 8

        out, logsumexp = flex_attention(q, k, v, modify, blocks, return_lse=True)
        return out + logsumexp.detach()[..., None]

    def plainly(q, k, v, table):
        slopes = torch.arange(1, BATCH + 1, device=device).view(-1, 1, 1, 1) / 8
        scores = (
            5 * torch.tanh(q @ k.transpose(2, 3) / 20) + table[:, query - key + KEYS] - (key - query).abs() * slopes
        )
        scores = scores.where(is_visible(0, 0, query, key), -math.inf)
        return scores.softmax(-1) @ v + scores.logsumexp(-1, keepdim=True).detach()

    blocks = create_block_mask(is_visible, None, None, QUERIES, KEYS, device=device)
    fast = torch.compile(flexibly, backend=backend)
    result, passes = passes_of(lambda: with_gradients(fast, [q, k, v, table]), capfd)
    assert sorted(passes) == LEARNED
    assert_close(result, with_gradients(plainly, [q, k, v, table]), **CLOSE)


def test_functional_gradient():
    slope = torch.func.grad(lambda x: (attention(x, x, x) + (x @ x.transpose(2, 3)).softmax(-1) @ x).square().sum())
    x = torch.randn(1, 2, 5, 4)
    assert_close(torch.compile(slope, backend=backend)(x), slope(x), **CLOSE)
