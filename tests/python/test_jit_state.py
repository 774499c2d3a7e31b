"""A JIT and the Python state that its function reaches. Each program must give what it gives with no JIT."""

import collections
import contextvars
import dataclasses
import functools
import io
import itertools
import multiprocessing
import os
import queue
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit, Variable, function, nn
from tinsmith.engine import reach
from tinsmith.export import export
from tinsmith.transforms import grad

CALLS = 10
PROGRAMS = {}
SCALE = 1.0


def program(replays):
    """Registers `make(jit)`, which returns a step for each `i`. At least `replays` of the calls must be replays."""

    def register(make):
        PROGRAMS[make.__name__] = make, replays
        return make

    return register


def number(value):
    return Tensor([float(value)])


class Scale:
    def __init__(self, factor=1.0):
        self.weight, self.factor = number(2), factor

    def __call__(self, x):
        return x * self.weight * self.factor


# What the caller changes.


@program(replays=6)
def a_global_number(jit):
    f = jit(lambda x: scaled(x))

    def step(i):
        globals()["SCALE"] = 1.0 + i // 5
        return f(number(i))

    return step


def scaled(x):
    return x * SCALE


@program(replays=8)
def a_tensor_in_a_cell(jit):
    shift = None
    f = jit(lambda x: x + shift)

    def step(i):
        nonlocal shift
        shift = number(i * 10)
        return f(number(1))

    return step


@program(replays=5)
def nested_fields(jit):
    model = types.SimpleNamespace(blocks=[{"layer": Scale()}, {"layer": Scale()}])
    f = jit(lambda x: x.sequential([block["layer"] for block in model.blocks]))

    def step(i):
        if i == 3:
            model.blocks[1]["layer"].factor = 3.0
        if i == 5:
            model.blocks[0]["layer"].weight = number(7)
        if i == 7:
            model.blocks.append({"layer": Scale()})
        return f(number(i))

    return step


@program(replays=4)
def flags_properties_and_base_classes(jit):
    class Base:
        __slots__ = ("shift",)
        negates = False

        def __call__(self, x):
            return (-x if self.negates else x) + self.shift

    class Model(Base):
        @property
        def gain(self):
            return self.config["gain"]

        def __call__(self, x):
            return super().__call__(x) * self.gain

    model = Model()
    model.shift, model.config = 1, {"gain": 1}
    f = jit(model)
    changes = {
        3: lambda: setattr(Base, "negates", True),
        4: lambda: setattr(model, "shift", 5),
        6: lambda: model.config.update(gain=2),
        8: lambda: setattr(model, "negates", False),
    }
    return lambda i: (changes.get(i, int)(), f(number(i)))[1]


@program(replays=6)
def a_flag_that_alternates(jit):
    layer = Scale()
    f = jit(layer)

    def step(i):
        layer.factor = 3.0 if i % 2 else 5.0
        return f(number(i))

    return step


@program(replays=5)
def attributes_by_name_and_a_patched_method(jit):
    model = Scale()
    model.layer0, model.layer1 = Scale(), Scale()
    f = jit(lambda x: x.sequential([getattr(model, f"layer{i}") for i in range(2)]))

    def step(i):
        if i == 3:
            model.layer1.factor = 3.0
        if i == 6:
            model.layer0 = Tensor.neg
        return f(number(i))

    return step


@program(replays=5)
def through_decorators_and_partials(jit):
    layer = Scale()
    inner = jit(functools.partial(Context(NOOPT=0)(lambda by, x: by(x)), layer))
    f = jit(lambda x: grad(lambda y: inner(y).sum())(x) + function(lambda y: layer(y), allow_implicit=True)(x))

    def step(i):
        layer.factor = 1.0 + i // 5
        return f(number(i))

    return step


@program(replays=6)
def an_array(jit):
    table = np.zeros(3, "f")
    f = jit(lambda x: (x + Tensor(table)).sum())

    def step(i):
        table[1] = i // 5
        return f(number(i))

    return step


@program(replays=8)
def a_variable_in_a_closure(jit):
    data, now = Tensor.arange(12).float().contiguous().realize(), {}
    f = jit(lambda x: x[: now["n"]].sum())

    def step(i):
        now["n"] = Variable("n", 1, 12).bind(i + 1)
        return f(data)

    return step


@program(replays=6)
def a_variable_that_once_equals_the_argument(jit):
    data, position = Tensor.arange(12).clone(), Variable("position", 0, 11)
    own = position.bind(1)
    f = jit(lambda given: data[given : given + 1] * 10 + data[own : own + 1])
    return lambda i: f(position.bind(i))


@program(replays=8)
def state_that_the_function_does_not_read(jit):
    class Trainer:
        def __init__(self):
            self.layer, self.factor, self.state = Scale(), 0, {"shift": 1, "step": 0}

        @jit
        def run(self, x):
            return self.layer(x) + self.state["shift"] + self.state.get("other", 0)

    trainer = Trainer()

    def step(i):
        trainer.factor = trainer.state["step"] = i
        return trainer.run(number(i))

    return step


@program(replays=5)
def values_inside_the_standard_library(jit):
    config, variable, event = {"a": 1, "b": 1}, contextvars.ContextVar("shift", default=0), threading.Event()
    view, get = types.MappingProxyType({"inner": config}), {"inner": config}.get
    f = jit(lambda x: x * view["inner"]["a"] + variable.get() + event.is_set())
    g = jit(lambda x: x * get("inner")["b"])
    changes = {3: lambda: config.update(a=2, b=3), 5: lambda: variable.set(10), 7: event.set}
    return lambda i: (changes.get(i, int)(), f(number(i)) + g(number(100)))[1]


# Arguments.


@program(replays=5)
def attributes_of_a_tensor(jit):
    f = jit(lambda x: x * x.factor + x.mask)

    def step(i):
        x = number(i)
        x.factor, x.mask, x.index = i // 5, number(i * 100), i
        return f(x)

    return step


@dataclasses.dataclass
class Batch:
    x: Tensor
    index: int = 0


@program(replays=8)
def a_field_of_an_argument(jit):
    batch, f = Batch(None), jit(lambda batch: batch.x * 2)

    def step(i):
        batch.x = number(i)
        return f(batch)

    return step


@program(replays=7)
def new_batches(jit):
    def loss(batch):
        return batch.x * 2

    f = jit(lambda batch: loss(batch))
    return lambda i: f(Batch(number(i), index=i))


@program(replays=3)
def objects_that_are_told_apart_by_identity(jit):
    layers = [Scale(), Scale(), Scale()]
    special = {layers[2]: 100}
    f = jit(lambda layer, x: layer(x) + special.get(layer, 0))
    return lambda i: f(layers[i % 3], number(i))


@program(replays=5)
def new_functions(jit):
    f = jit(lambda x, op: op(x))

    def step(i):
        shift = number(i)
        return f(number(1), (lambda x: x + shift) if i < 7 else (lambda x: x - shift))

    return step


@program(replays=7)
def a_dict_that_the_function_changes(jit):
    state = {"total": number(0), "log": []}

    @jit
    def f(state, x):
        state["total"] = state["total"] + x
        state["log"].append(1)

    return lambda i: (f(state, number(i)), state["total"])[1]


# What the function changes.


@program(replays=8)
def a_rebound_tensor(jit):
    class Counter:
        state = number(0)

        @jit
        def __call__(self, x):
            self.state = self.state + x
            return self.state

    counter = Counter()
    return lambda i: counter(number(1)) + counter.state


@program(replays=4)
def recurrent_state_that_is_reset(jit):
    class Cell:
        state = None

        def __call__(self, x):
            h, c = self.state or (x, x)
            self.state = (c + x, h * 2)
            return h + c

    cell = Cell()
    f = jit(lambda x: cell(x))

    def step(i):
        if i == 6:
            cell.state = None
        return f(number(i))

    return step


@program(replays=6)
def swapped_cells_and_a_new_object(jit):
    a, b, last = number(1), number(2), Batch(number(0))

    @jit
    def f(x):
        nonlocal a, b, last
        a, b, last = b, a + x, Batch(last.x + a)
        return last.x

    return lambda i: f(number(i)) + a * 100 + last.x


@program(replays=8)
def a_tensor_that_is_only_left_behind(jit):
    seen = types.SimpleNamespace()

    @jit
    def f(x):
        seen.hidden = x * 2
        return x

    return lambda i: f(number(i)) + seen.hidden


@program(replays=6)
def weights_that_are_rebound(jit):
    weights = [Tensor([1.0], requires_grad=True)]

    @jit
    def f(x):
        (weights[0] * x).square().sum().backward()
        weights[0] = (weights[0] - 0.01 * weights[0].grad).detach().requires_grad_()

    return lambda i: (f(number(2)), weights[0])[1]


@program(replays=7)
def sliding_windows(jit):
    listed, queue = [number(0), number(0)], collections.deque([number(0), number(0)], maxlen=2)

    @jit
    def f(x):
        listed.pop(0)
        listed.append(x + 1)
        queue.append(x * 2)
        return listed[0] * 100 + queue[0]

    return lambda i: f(number(i))


@program(replays=8)
def a_cache_that_the_first_call_makes(jit):
    layer = Scale()

    @jit
    def f(x, position):
        if not hasattr(layer, "cache"):
            layer.cache = Tensor.zeros(12).contiguous().realize()
        layer.cache[position : position + 1].assign(x)
        return layer.cache[: position + 1].sum()

    return lambda i: f(number(i), Variable("position", 0, 11).bind(i))


@program(replays=8)
def counters_and_logs(jit):
    calls, log, counts, layer = 0, [], collections.Counter(a=0), Scale()
    layer.calls, layer.outputs, layer.stats = 0, [], {"calls": 0}

    def note(layer, y):
        layer.calls += 1
        layer.outputs.append(y)
        layer.outputs += [None]
        layer.stats["calls"] = layer.stats["calls"] + 1

    @jit
    def f(x):
        nonlocal calls
        calls += 1
        counts["a"] += 1
        log.append((calls, len(log)))
        note(layer, x + 1)
        return layer(x)

    return lambda i: f(number(i))


@program(replays=0)
def a_counter_that_decides(jit):
    calls = 0

    @jit
    def f(x):
        nonlocal calls
        calls += 1
        return x * 2 if calls % 4 == 0 else x + 0

    return lambda i: f(number(i))


@program(replays=0)
def counters_that_are_used_as_they_are_updated(jit):
    first, second = 0, 0

    def advance(count, flip):
        flip.append(count % 4 == 3)
        return count + 1

    @jit
    def f(x):
        nonlocal first
        first = count = first + 1
        return x * 2 if count % 4 == 0 else x + x + x

    @jit
    def g(x):
        nonlocal second
        flip = []
        second = advance(second, flip)
        return -x if flip[0] else x + x

    return lambda i: f(number(i)) + g(number(100))


@program(replays=0)
def a_cache_that_grows(jit):
    cache = [number(0)]

    @jit
    def f(x):
        cache.append(x + 1)
        return cache[-2] * 2

    return lambda i: f(number(i))


@program(replays=0)
def data_from_opaque_code(jit):
    rng, counter = np.random.default_rng(0), itertools.count()
    f, g = jit(lambda x: x + Tensor(rng.random(1, "f"))), jit(lambda x: x * (next(counter) + 0.5))
    return lambda i: f(number(i)) + g(number(i))


@program(replays=0)
def slices_and_tensors_from_iterators(jit):
    data, offsets, batches = Tensor.arange(CALLS).clone(), itertools.count(), iter([number(i) for i in range(CALLS)])
    f, g = jit(lambda x: x + data[next(offsets)]), jit(lambda x: x * next(batches))
    return lambda i: f(number(1)) + g(number(100))


@program(replays=8)
def draws_outside_the_function_or_from_a_fixed_seed(jit):
    def f(x, augments=False):
        noise = np.random.rand() + random.random() + time.time() if augments else 0
        return x + noise + np.random.default_rng(0).random() + random.Random(0).random()

    f = jit(f)
    return lambda i: (random.random(), np.random.rand(), f(number(i)))[2]


# Optimizers.


def descent(jit, change, group=False):
    w = number(1).realize()
    optimizer = nn.optim.SGD([w], lr=0.1, momentum=0.5)
    optimizer = nn.optim.OptimizerGroup(optimizer) if group else optimizer

    @jit
    @Context(TRAINING=1)
    def f(x):
        optimizer.zero_grad()
        (w * x).sum().backward()
        optimizer.step()

    return lambda i: (change(optimizer, i), f(number(1)), w)[2]


@program(replays=8)
def a_learning_rate(jit):
    return descent(jit, lambda optimizer, i: i > 3 and setattr(optimizer, "lr", 0.1 / i))


@program(replays=8)
def the_learning_rate_of_a_group(jit):
    return descent(jit, lambda optimizer, i: i > 3 and setattr(optimizer, "lr", np.float32(0.1 / i)), group=True)


@program(replays=7)
def a_momentum(jit):
    return descent(jit, lambda optimizer, i: i == 5 and setattr(optimizer, "momentum", 0.9))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_same_with_a_jit(name):
    make, replays = PROGRAMS[name]
    jits = []

    def jit(function):
        jits.append(TinyJit(function))
        return jits[-1]

    plain = make(lambda function: function)
    expected = [plain(i).item() for i in range(CALLS)]
    jitted = make(jit)
    assert [jitted(i).item() for i in range(CALLS)] == pytest.approx(expected)
    assert jits[-1].replays >= replays


def seeded(generator):
    generator.seed(3)
    return generator


def queue_of(items):
    made = queue.Queue()
    for item in items:
        made.put(item)
    return made


FLIPS = [0, 0, 0, 1] * 5
COINS = {  # for each source, how to make it and how to toss it
    "random": (lambda: seeded(random), lambda _: random.random() < 0.5),
    "a Random": (lambda: random.Random(3), lambda source: source.choice((0, 1))),
    "numpy": (lambda: seeded(np.random), lambda _: np.random.rand() < 0.5),
    "a function of numpy's": (lambda: seeded(np.random).randint, lambda draw: draw(2)),
    "a Generator": (lambda: np.random.default_rng(3), lambda source: source.random() < 0.5),
    "an iterator": (lambda: iter(FLIPS), lambda source: next(source)),
    "a queue": (lambda: queue_of(FLIPS), lambda source: source.get()),
    "a file": (lambda: io.BytesIO(bytes(FLIPS)), lambda source: source.read(1)[0]),
}


@pytest.mark.parametrize("name", COINS)
def test_a_branch_on_a_source_is_taken_anew(name):
    make, toss = COINS[name]

    def results(jit):
        source = make()
        f = jit(lambda x: -x if toss(source) else x + x)
        return [f(number(1)).item() for _ in range(CALLS)]

    assert results(TinyJit) == results(lambda function: function)


def test_a_clock_is_read_in_every_call_and_named():
    f = TinyJit(lambda x: -x if time.monotonic() < 0 else x + x)
    with pytest.warns(RuntimeWarning, match="reads monotonic"):
        [f(number(1)) for _ in range(20)]
    assert f.replays == 0


def test_a_global_that_is_looked_up_by_name_is_seen(monkeypatch):
    f = TinyJit(lambda x: x * globals()["SCALE"])
    for factor in (2, 2, 2, 3):
        monkeypatch.setitem(globals(), "SCALE", factor)
        assert f(number(1)).item() == factor


def test_the_environment_is_seen(monkeypatch):
    f = TinyJit(lambda x: x * int(os.getenv("A_FACTOR")))
    for factor in (2, 2, 2, 3, 3):
        monkeypatch.setenv("A_FACTOR", str(factor))
        assert f(number(1)).item() == factor
    assert f.replays == 2


@Context(DEV="CPU")
def test_export_refuses_state_that_is_rebound(tmp_path):
    model = types.SimpleNamespace(total=number(0))

    def add(x):
        model.total = model.total + x
        return model.total

    with pytest.raises(RuntimeError, match=r"rebinding .*\.total"):
        export(add, number(1), folder=tmp_path)


def test_a_new_number_among_the_arguments_needs_no_new_walk(monkeypatch):
    walks, walk = [], reach.Walk
    monkeypatch.setattr(reach, "Walk", lambda *arguments: walks.append(1) or walk(*arguments))
    first, second = Scale(), Scale(3.0)
    f = TinyJit(lambda shift, a=first, b=first: a(number(1)) - b(number(10)) + shift)
    assert [f(i, a=second).item() for i in range(5)] == [-14, -13, -12, -11, -10] and len(walks) == 1
    assert [f(0, b=second).item() for _ in range(3)] == [-58] * 3
    second.factor = 4.0
    assert f(1, b=second).item() == -77


def test_a_dropout_rate_is_seen():
    layer = types.SimpleNamespace(rate=0.5)
    f = TinyJit(lambda x: x.dropout(layer.rate))
    with Context(TRAINING=1):
        assert [f(Tensor.ones(100)).max().item() for _ in range(3)] == [2] * 3
        layer.rate = 0.0
        assert f(Tensor.ones(100)).tolist() == [1] * 100


def test_the_warning_names_what_keeps_changing():
    layer = Scale()
    f = TinyJit(lambda x: layer(x))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(20):
            layer.factor = i
            assert f(number(1)).item() == 2 * i
    assert [".factor changes" in str(each.message) for each in caught] == [True]


def serve(request, calls):
    """Counts what `request(rng)` returns or raises on eight threads."""
    outcomes, barrier = [], threading.Barrier(8)

    def run(seed):
        rng = np.random.default_rng(seed)
        barrier.wait()
        for _ in range(calls):
            try:
                outcomes.append(request(rng))
            except Exception as error:
                outcomes.append(repr(error))

    threads = [threading.Thread(target=run, args=(seed,)) for seed in range(8)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    return set(outcomes)


def test_threads_get_their_own_results_while_entries_are_replaced():
    w = Tensor(np.eye(64, dtype="f")).realize()
    stats = TinyJit(lambda x, names: {name: getattr(x @ w, name)() for name in names})

    @Context(INTERPRET=1)
    def request(rng):
        x = np.ones((int(rng.integers(1, 21)), 64), "f")
        x[0, 0] = -5
        got = stats(Tensor(x), ("min", "max") if rng.random() < 0.5 else ("max", "min"))
        return got["min"].item(), got["max"].item()

    assert serve(request, 150) == {(-5, 1)}


def test_threads_share_the_first_calls():
    w = Tensor(np.eye(256, dtype="f")).realize()
    for _ in range(20):
        f = TinyJit(lambda batch: (batch.x @ w).relu() @ w)
        assert serve(lambda rng, f=f: f(Batch(Tensor(np.ones((8, 256), "f")))).numpy().min(), 4) == {1}


@pytest.mark.parametrize("kind", ["shared number", "tensor", "scheduler"])
def test_a_value_that_another_package_gives(kind):
    torch = pytest.importorskip("torch")
    number, tensor = multiprocessing.Value("d", 2), torch.tensor([2.0])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 2.5)
    step, change = {
        "shared number": (lambda x: x * number.value, lambda: setattr(number, "value", 5)),
        "tensor": (lambda x: x * tensor.item(), lambda: tensor.data.fill_(5)),
        "scheduler": (lambda x: x * scheduler.get_last_lr()[0], lambda: (optimizer.step(), scheduler.step())),
    }[kind]
    jitted = TinyJit(step)
    assert [jitted(Tensor([1.0])).item() for _ in range(4)] == [2] * 4 and jitted.replays == 2
    change()
    assert jitted(Tensor([1.0])).item() == 5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_write_that_pytorch_does_not_count_ends_a_replay(dtype):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(50, 40, dtype=getattr(torch, dtype)).T)
    scaled, x = TinyJit(lambda x: x * weight[-1, -1].item()), Tensor([1.0]).realize()
    assert [scaled(x).item() for _ in range(4)] == [1] * 4
    weight.data[-1, -1] = 5
    assert scaled(x).item() == 5
