"""What a compiled forward pass keeps for its backward pass. DEVICE=cuda moves these cases to a GPU."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tinsmith import Context
from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts

torch.set_default_device(os.environ.get("DEVICE"))


def compiled(function):
    return torch.compile(function, backend=backend)


def check(scenario):
    """`scenario(wrap, x, w)` gives a result, and the same gradients whether or not `wrap` compiles."""
    torch.compiler.reset()
    fallback_counts.clear()
    outcomes = []
    for wrap in (compiled, lambda function: function):
        torch.manual_seed(0)
        x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
        result = scenario(wrap, x, w)
        if result.requires_grad:
            result.sin().sum().backward()
        outcomes.append((result, x.grad, w.grad))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def layers(x, w):
    return (x @ w).sin() @ w


HOOKS = {
    "dtype": (torch.Tensor.double, torch.Tensor.float),
    "strides": (lambda x: x.t().contiguous(), torch.Tensor.t),
    "address": (lambda x: (torch.cat([x.new_zeros(1), x.flatten()]), x.shape), lambda pair: pair[0][1:].view(pair[1])),
}


@pytest.mark.parametrize("changed", HOOKS)
def test_a_hook_that_gives_saved_tensors_back_in_another_form(changed):
    def scenario(wrap, x, w):
        with torch.autograd.graph.saved_tensors_hooks(*HOOKS[changed]):
            return wrap(layers)(x, w)

    check(scenario)


def test_a_weight_that_moves_between_the_passes():
    def scenario(wrap, x, w):
        result = wrap(layers)(x, w)
        w.data = w.data.T.contiguous().T
        return result

    check(scenario)


@pytest.mark.parametrize("last", [torch.sin, torch.linalg.matrix_exp])
def test_a_write_to_an_input_that_has_a_gradient(last):
    def scenario(wrap, x, w):
        hidden = x / 4
        return wrap(lambda hidden, w: last(hidden.mul_(w)))(hidden, w) + hidden

    check(scenario)


def test_compiled_autograd_around_the_backward_pass_alone():
    def scenario(wrap, x, w):
        loss = wrap(layers)(x, w).sum()
        with torch._dynamo.compiled_autograd._enable(wrap) if wrap is compiled else contextlib.nullcontext():
            loss.backward()
        return loss.detach()

    check(scenario)


def test_settings_under_which_more_is_kept():
    def scenario(wrap, x, w):
        fast = wrap(lambda x, w: (x * 2 + 1).sin() * (w + 3))
        with Context(NOOPT=1):
            first = fast(x, w)
        return first + fast(x, w)

    check(scenario)


def test_settings_for_tinsmiths_own_tensors_have_no_effect():
    def scenario(wrap, x, w):
        with Context(DEFAULT_FLOAT="bfloat16", DEFAULT_INT="int8", NO_GRAD=1):
            return wrap(lambda x, w: F.scaled_dot_product_attention(x[None], w[None], w[None])[0, :, 1:] * 0.123)(x, w)

    check(scenario)
    assert not fallback_counts


def test_an_op_that_gives_another_dtype_than_it_declares():
    @torch.library.custom_op("cases::narrow", mutates_args=())
    def narrow(x: torch.Tensor) -> torch.Tensor:
        return x.half()

    narrow.register_fake(torch.empty_like)
    check(lambda wrap, x, w: wrap(lambda x: narrow(x + 1).float() * 2)(x.detach()))


def test_a_gradient_of_zeros_that_has_no_memory():
    check(lambda wrap, x, w: wrap(layers)(x, w).sgn() + x * w)


def test_views_without_gradients_as_operands_of_attention():
    def attention(x, w):
        with torch.no_grad():
            keys, bias = x.transpose(-1, -2), w.expand(1, 4, 4)
        return (x @ keys + bias).softmax(-1) @ x + F.scaled_dot_product_attention(x, x, x, bias) + w

    check(lambda wrap, x, w: wrap(attention)(x[None], w))


def test_numbers_and_gradients_that_are_conjugated_lazily():
    def scenario(wrap, x, w):
        rotated = wrap(lambda x: torch.view_as_complex(x.view(4, 2, 2) * 2) * (1 + 2j))(x)
        return torch.view_as_real(rotated.conj() * w[0, :2] * 1j)

    check(scenario)
