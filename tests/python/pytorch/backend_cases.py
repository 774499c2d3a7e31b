"""What a PyTorch user expects of any compile backend. test_pytorch.py runs this; DEVICE=cuda moves it to a GPU."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tinsmith import Context, GlobalCounters
from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts

DEVICE = os.environ.get("DEVICE", "cpu")
torch.set_default_device(DEVICE)
torch.backends.cudnn.allow_tf32 = False
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs DEVICE=cuda")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    fallback_counts.clear()


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def check(function, *args):
    fast = compiled(function)
    for _ in range(3):
        ours, theirs = ([x.clone() for x in args] for _ in range(2))
        assert_close((fast(*ours), ours), (function(*theirs), theirs))


def with_gradients(function, *args):
    leaves = [x.detach().requires_grad_() for x in args]
    result = function(*leaves)
    return result, torch.autograd.grad(result.sin().sum(), leaves)


def check_gradients(function, *args):
    assert_close(with_gradients(compiled(function), *args), with_gradients(function, *args), rtol=1e-4, atol=1e-4)


def fallbacks():
    return {name.removeprefix("aten.").split(".")[0] for name in fallback_counts}


# Inputs and results.


def test_an_input_with_a_pending_negation_keeps_its_sign():
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert compiled(lambda x: x * 2)(x).tolist() == [-4, 8]


def test_values_on_the_way_have_the_strides_of_eager():
    x = torch.arange(48.0).reshape(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    check(lambda x: x.roll(1, 0).as_strided((4, 5), (3, 1), 1), x)


def test_a_result_can_be_resized():
    assert compiled(lambda x: x + 1)(torch.zeros(4)).resize_(8)[:4].tolist() == [1] * 4


def test_results_share_memory_where_eager_ones_do():
    def function(x):
        y = x * 2
        return y, y.T, y[1], x[0], y.clone()

    x = torch.ones(2, 3)
    y, transposed, row, of_input, copy = compiled(function)(x)
    y += 1
    x += 5
    assert [each.mean().item() for each in (transposed, row, of_input, copy)] == [3, 3, 6, 2]


@pytest.mark.parametrize("offset", [1, 4])
def test_tensors_at_any_address(offset):
    """As from_pretrained gives them, mapped from a file whose header has an odd length."""
    if DEVICE == "cpu":
        weight = torch.frombuffer(bytearray(4 * 96 * 96 + offset), dtype=torch.float32, offset=offset)
    else:
        weight = torch.empty(96 * 96 + 1)[1:]
    weight = weight.view(96, 96).copy_(torch.randn(96, 96))

    def function(weight, x):
        weight.mul_(0.5)
        return (x @ weight).softmax(-1) + weight.sum(0) + weight.T

    fast, x = compiled(function), torch.randn(96, 96)
    for _ in range(3):
        twin = weight.clone()
        assert_close((fast(weight, x), weight), (function(twin, x), twin), rtol=1e-4, atol=1e-4)


def test_inputs_that_swap_their_values():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    check(swap, torch.randn(3, 4), torch.randn(4, 3).T)


def test_modes_and_options_are_accepted():
    x = torch.randn(4)
    for settings in ({"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"options": {"epilogue_fusion": True}}):
        assert_close(compiled(torch.sin, **settings)(x), x.sin())
    with pytest.raises(Exception, match="fastest"):
        compiled(torch.cos, mode="fastest")(x)


def test_the_option_for_eagers_random_numbers():
    got = compiled(lambda: torch.rand(5, device=DEVICE) + 1, options={"fallback_random": True})()
    torch.manual_seed(0)
    assert_close(got, torch.rand(5) + 1)


def test_a_counter_takes_no_compile_for_each_value():
    fast, x = compiled(lambda x, n: (x[n : n + 2].exp() + n).sin()), torch.randn(30)
    with Context(INTERPRET=0):
        for n in range(2, 12):
            compiles = GlobalCounters.compile_count
            assert_close(fast(x, n), (x[n : n + 2].exp() + n).sin())
    assert GlobalCounters.compile_count == compiles


def test_bad_data_is_an_error():
    with pytest.raises(IndexError, match="4"):
        compiled(nn.Embedding(4, 2))(torch.tensor([1, 4]))
    with pytest.raises(RuntimeError):
        compiled(lambda scores: torch.multinomial(scores.softmax(0), 1))(torch.tensor([0.5, torch.nan, 2.0]))


# What the backward pass needs.


@pytest.mark.parametrize("written", ["input", "result", "weight"])
def test_a_write_between_forward_and_backward_is_an_error(written):
    weight, batch = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    result = compiled(lambda x, w: (x @ w).exp())(batch, weight)
    with torch.no_grad():
        {"input": batch, "result": result, "weight": weight}[written].mul_(100)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_write_to_what_the_backward_pass_does_not_read_is_allowed():
    weight, offset = torch.ones(2, requires_grad=True), torch.ones(2)
    result = compiled(lambda w, offset: w * 3 + offset)(weight, offset)
    offset += 1
    result.relu_().sum().backward()
    assert weight.grad.tolist() == [3, 3]


def small_network():
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.GELU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 16), nn.Dropout(0.0), nn.Tanh(), nn.Linear(16, 3))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_several_forward_passes_and_a_repeated_backward_one(memory_format, hooks):
    batches = [torch.randn(4, 8, 6, 6).to(memory_format=memory_format) for _ in range(3)]

    def train(wrap):
        torch.manual_seed(0)
        model = small_network().to(memory_format=memory_format)
        run = wrap(model)
        with hooks():
            loss = sum(run(x).square().sum() for x in batches)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss, [p.grad for p in model.parameters()], model.state_dict()

    assert_close(train(compiled), train(lambda model: model), rtol=1e-3, atol=1e-3)
    assert not fallback_counts


def test_cheap_values_are_computed_again_and_the_rest_saved_in_one_block():
    sizes, x, w = [], torch.randn(64, 32), torch.randn(32, 32, requires_grad=True)
    fast = compiled(lambda x, w: ((x @ w).sin().cos().tanh() * 2 + 1).sum())
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        fast(x, w)
    assert [size for size in sizes if size] == [x.nbytes, x.nbytes]


def test_large_activations_are_computed_again_and_results_serve_as_workspace():
    def function(x, first, second):
        return (F.gelu(x @ first) @ second).repeat(1, 8)

    sizes, args = [], (torch.randn(1024, 8), torch.randn(8, 512), torch.randn(512, 512) / 64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        got = with_gradients(compiled(function), *args)
    assert sizes[3] == 1024 * 512 * 4  # after the three inputs: the GELU's argument, and not its result
    for ours, theirs in zip(*((each[0], *each[1]) for each in (got, with_gradients(function, *args)))):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_loss_over_many_labels():
    labels = torch.randint(-1, 50, (8192,))
    check_gradients(lambda x: F.cross_entropy(x, labels, ignore_index=-1), torch.randn(8192, 50))


def test_the_old_values_of_an_input_that_the_forward_pass_writes():
    def function(w, state):
        result = (w * state.clone()).sin()
        state.add_(1)
        return result

    w, state = torch.randn(5), torch.randn(5)
    twin, fast = state.clone(), compiled(function)
    assert_close(with_gradients(lambda w: fast(w, state), w), with_gradients(lambda w: function(w, twin), w))
    assert_close(state, twin)


def test_a_backward_pass_after_many_other_sizes():
    fast, w = compiled(lambda x, w: (x @ w).tanh(), dynamic=True), torch.randn(3, 5, requires_grad=True)
    batches = [torch.randn(rows, 3) for rows in range(6, 42 if DEVICE == "cpu" else 9)]
    got, want = (sum(f(x, w).sum() for x in batches) for f in (fast, lambda x, w: (x @ w).tanh()))
    assert_close(torch.autograd.grad(got, w), torch.autograd.grad(want, w), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("inside", [True, False])
def test_random_draws_in_a_checkpoint_repeat(inside):
    def block(x):
        return F.dropout(x, 0.5) * x

    fast = compiled(block)
    run = lambda x: checkpoint(block if inside else fast, x, use_reentrant=False)
    run, seen = compiled(run) if inside else run, set()
    for _ in range(4):
        x = torch.ones(64, requires_grad=True)
        y = run(x)
        y.sum().backward()
        assert 0 < y.count_nonzero() < 64
        assert_close(x.grad, 2 * y.detach())
        seen.add(tuple(y.tolist()))
    assert len(seen) == 4 and not fallback_counts


# What runs in PyTorch.


def test_an_uncovered_op_runs_between_parts():
    check_gradients(lambda x: x.tanh().mode(0, keepdim=True).values.sin() @ x, torch.randn(3, 3))
    assert fallbacks() == {"mode"}


def test_an_op_of_the_models_own():
    @torch.library.custom_op("cases::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return (x.T * 3).contiguous().T  # with other strides than it declares

    @torch.library.custom_op("cases::add_to", mutates_args=("total",))
    def add_to(total: torch.Tensor, x: torch.Tensor) -> None:
        total += x

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda ctx, gradient: gradient * 3)
    check_gradients(lambda x: triple(x.cos()).sin() + 1, torch.randn(3, 4))
    check(lambda total, x: add_to(total, x * 2) or total + 1, torch.randn(4), torch.randn(4))
    assert set(fallback_counts) == {"cases.triple.default", "cases.add_to.default"}


def test_branches_and_loops_on_values():
    choose = compiled(lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,)))
    assert [choose(torch.tensor([value])).item() for value in (3.0, 4.0, 5.0, -3.0)] == [4, 5, 6, -6]
    double = compiled(lambda x: torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))[0])
    assert double(torch.ones(2)).tolist() == [64, 64]
    assert not fallbacks()


def test_complex_values_on_the_way():
    def rotate(pairs, angles):
        return torch.view_as_real(torch.view_as_complex(pairs * 2) * torch.polar(torch.ones_like(angles), angles)) + 1

    check(rotate, torch.randn(3, 2), torch.randn(3))
    assert not fallbacks()
    check_gradients(rotate, torch.randn(3, 2), torch.randn(3))
    check(lambda z: z * z.conj() + z.mH.sum(), torch.randn(2, 2, dtype=torch.complex64).conj())


def test_signals_and_linear_algebra():
    def spectrum(x, window):
        return torch.stft(x, 16, 4, window=window, return_complex=True).abs() ** 2

    def solved(a, b):
        return torch.linalg.solve_ex(a, b).result * a.det() + torch.linalg.cholesky_ex(a @ a.T).L @ b

    for function, shapes in ((spectrum, [(2, 40), (16,)]), (solved, [(3, 3), (3,)])):
        fallback_counts.clear()
        check(function, *map(torch.randn, shapes))
        assert not fallbacks()
        check_gradients(function, *(torch.randn(shape) / 2 for shape in shapes))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="AOTAutograd 2.11 drops the check, whatever the backend")
def test_a_singular_matrix_is_an_error():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.linalg.inv)(torch.ones(2, 2))


def test_arguments_that_the_table_refuses():
    check(lambda x: x[1:].as_strided((2, 2), (1, 1), 0).exp() + 1, torch.randn(6))
    whole, fast = torch.arange(8.0), compiled(lambda x: x.as_strided((2,), (1,), 1) * 2)
    assert [fast(whole[start : start + 4]).tolist() for start in (0, 2)] == [[2, 4]] * 2


# CUDA.


@on_gpu
def test_a_call_does_not_wait_and_keeps_to_the_current_stream():
    fast, x, side = compiled(lambda x: (x @ x).relu() + 1), torch.zeros(512, 512), torch.cuda.Stream()
    for _ in range(3):
        fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        x += 1
        result = fast(x)
        assert not side.query()
    side.synchronize()
    assert result.unique().tolist() == [513]


@on_gpu
def test_a_result_that_is_dropped_while_another_stream_reads_it():
    fast, x, side, copies = compiled(lambda x, y: x + y), torch.zeros(1 << 20), torch.cuda.Stream(), []
    for value in torch.arange(20.0):
        result = fast(x, value)
        side.wait_stream(torch.cuda.current_stream())
        result.record_stream(side)
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            copies.append(result.clone())
        del result
    torch.cuda.synchronize()
    assert [copy.unique().item() for copy in copies] == list(range(20))


@on_gpu
def test_a_training_step_in_the_users_own_graph():
    model, x, side = small_network().append(nn.Dropout(0.5)), torch.randn(4, 8, 6, 6), torch.cuda.Stream()
    fast, graph = compiled(model), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            fast(x).sum().backward()
    torch.cuda.synchronize()
    model.zero_grad()
    with torch.cuda.graph(graph):
        result = fast(x)
        result.sum().backward()
    masks = set()
    for _ in range(4):
        x.normal_()
        graph.replay()
        kept = result != 0
        want = model[:-1](x) * kept * 2
        gradient = torch.autograd.grad(want.sum(), model[0].weight)[0]
        assert_close((result, model[0].weight.grad), (want, gradient), rtol=1e-3, atol=1e-3)
        masks.add(tuple(kept.flatten().tolist()))
    assert len(masks) > 1


@on_gpu
def test_memory_comes_from_pytorch():
    fast, x = compiled(lambda x: (x @ x.T).softmax(-1) @ x), torch.randn(4096, 256)
    fast(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fast(x)
    assert torch.cuda.max_memory_allocated() - before >= x.nbytes and torch.cuda.memory_allocated() == before
    with pytest.raises(torch.OutOfMemoryError):
        compiled(lambda x: x.flatten()[:, None] * x.flatten())(x)


@on_gpu
def test_addresses_that_keep_changing():
    fast, held = compiled(lambda x, w: (x @ w).relu() @ w), []
    weights = torch.randn(3, 512, 512).unbind()
    for i in range(200):
        x, w = torch.randn(512, 512), weights[i % 3]
        held += [x] * (i < 100)
        assert_close(fast(x, w), (x @ w).relu() @ w, rtol=1e-3, atol=1e-1)


@on_gpu
def test_tensors_on_the_cpu_too():
    def function(x, scale, positions):
        return x[positions] * (scale + 1), (x.sum() * 2).cpu() + scale, torch.tensor([1.0, 2.0], device="cpu").cuda()

    check(function, torch.randn(4, 3), torch.tensor(2.0, device="cpu"), torch.tensor([2, 0], device="cpu"))


@on_gpu
def test_a_call_waits_for_its_checks_and_not_for_its_results():
    def loss(tokens, table, weight, labels):
        hidden = table[tokens]
        for _ in range(40):
            hidden = (hidden @ weight).tanh()
        return F.cross_entropy(hidden, labels)

    tokens, weight = torch.randint(4096, (8192,)), torch.randn(4096, 4096, requires_grad=True)
    fast, table = compiled(loss), torch.randn(4096, 4096)
    for _ in range(4):
        value = fast(tokens, table, weight, tokens)
        still_running = not torch.cuda.current_stream().query()
        value.backward()
    assert still_running


@on_gpu
def test_bad_data_in_a_later_call():
    table, good = compiled(nn.Embedding(4, 2)), torch.tensor([1, 2])
    want = [table(good) for _ in range(3)][-1]
    with pytest.raises(IndexError, match="7"):
        table(torch.tensor([1, 7]))
    assert_close(table(good), want)


CAPTURED_LOOKUP = """
import torch
from tinsmith.aten.compiler import backend

table, positions = torch.arange(4, device="cuda"), torch.tensor([1, 2], device="cuda")
lookup, graph = torch.compile(lambda positions: table[positions], backend=backend), torch.cuda.CUDAGraph()
lookup(positions)
with torch.cuda.graph(graph):
    found = lookup(positions)
for position in (3, 7):
    positions[0] = position
    graph.replay()
    print(found.tolist(), flush=True)
"""


@on_gpu
def test_bad_data_in_a_captured_graph():
    done = subprocess.run([sys.executable, "-c", CAPTURED_LOOKUP], capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if line.startswith("[")] == ["[3, 2]"]
    assert "device-side assert" in done.stderr


@on_gpu
@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("products", [False, True])
def test_precision_settings(convolutions, products):
    def function(x, wide, narrow, matrix):
        return F.conv2d(x, wide), F.conv2d(x, narrow), matrix @ matrix

    args = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3), torch.randn(64, 64, 1, 1), torch.randn(512, 512)
    torch.backends.cudnn.allow_tf32 = convolutions
    torch.set_float32_matmul_precision("high" if products else "highest")
    try:
        results = compiled(function)(*args)
    finally:
        torch.backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
    errors = [
        ((got - want).norm() / want.norm()).item() for got, want in zip(results, function(*(x.double() for x in args)))
    ]
    assert [error > 1e-5 for error in errors] == [convolutions, convolutions, products] and max(errors) < 2e-3


def test_gradients_of_max_pools():
    def pools(x):
        results = (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), (3, 2), (1, 0), (2, 1), ceil_mode=True),
            F.max_pool3d(x.round(), 2),  # with ties, and rows that no window holds
        )
        return torch.cat([each.flatten() for each in results])

    check_gradients(pools, torch.randn(2, 3, 9, 12))


@on_gpu
def test_a_convolution_of_three_narrow_channels():
    def stem(x, weight):
        return F.conv2d(x, weight, stride=2, padding=3).float() / 16

    x, weight = torch.randn(4, 3, 38, 38).half(), torch.randn(40, 3, 7, 7).half()
    assert_close(with_gradients(compiled(stem), x, weight), with_gradients(stem, x, weight), rtol=1e-2, atol=1e-2)
