"""Attention's derivatives on the device "tiny". test_pytorch.py runs this."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import tinsmith.torch  # noqa: F401
from tinsmith.aten.attention.ops import Attention, Options
from tinsmith.aten.attention.score import Score

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def test_the_op_gives_the_same_where_pytorch_runs_it():
    def attend(device):
        torch.manual_seed(0)
        (q, k, v), bias = torch.randn(3, 2, 2, 12, 8), torch.randn(1, 2, 12, 12)
        seeds = torch.randint(2**62, (2, 2, 1, 1))
        score = Score()
        score.add("add.Tensor", torch.float32, score.product(q.dtype), score.term(bias, bias.dtype))
        options = Options(str(score), 0.2, dropout=0.3, heads_inner=True)
        leaves = [x.to(device).requires_grad_() for x in (q, k, v, bias)]
        result = Attention.apply(options, *leaves, seeds.to(device))[0]
        return [x.detach().cpu() for x in (result, *torch.autograd.grad(result.sin().sum(), leaves))]

    assert_close(attend("cpu"), attend("tiny"), **CLOSE)


DERIVATIVES = {
    "second": lambda f, x, direction: torch.autograd.functional.hvp(lambda x: f(x).square().sum(), x, direction)[1],
    "forward": lambda f, x, direction: torch.func.jvp(f, (x,), (direction,))[1],
    "forward over reverse": lambda f, x, d: torch.func.jvp(torch.func.grad(lambda x: f(x).square().sum()), (x,), (d,))[
        1
    ],
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_other_derivatives_on_the_device(name):
    def attend(x):
        return attention(x, x, x, x[..., :1].transpose(2, 3))

    x, direction = torch.randn(2, 1, 2, 6, 4)
    with sdpa_kernel(SDPBackend.MATH):
        expected = DERIVATIVES[name](attend, x, direction)
    assert_close(DERIVATIVES[name](attend, x.to("tiny"), direction.to("tiny")).cpu(), expected, **CLOSE)


def test_a_gradient_that_has_a_gradient_keeps_the_mask_of_dropout():
    x = torch.randn(1, 2, 9, 4).to("tiny").requires_grad_()
    loss = attention(x, x, x, dropout_p=0.5).square().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True, create_graph=flag)[0] for flag in (False, True))
    assert_close(first.cpu(), second.detach().cpu(), **CLOSE)
