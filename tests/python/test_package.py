"""The package as a whole: imports, tinygrad's names in both spellings, settings, threads and Ctrl-C."""

import functools
import gzip
import hashlib
import http.server
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

from tinsmith import Context, Device, GlobalCounters, Tensor, TinyJit, fetch, helpers, nn


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, env={**os.environ, **environment}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def run(code, **environment):
    return python("-c", textwrap.dedent(code), **environment)


def test_importing_is_light_and_numpy_is_optional():
    code = """
        import sys
        sys.modules["numpy"] = None
        before = set(sys.modules)
        from tinsmith import Tensor, nn
        heavy = {"json", "typing", "re", "pathlib", "tinygrad"}
        print((Tensor([1, 2]) * 2).tolist(), heavy & set(sys.modules) - before)
    """
    assert run(code) == "[2, 4] set()"


def test_compat_serves_the_same_modules():
    code = """
        import tinsmith.compat, tinsmith.helpers
        import tinygrad.nn.state, tinygrad.helpers
        from tinygrad.engine.jit import TinyJit
        from tinygrad.tensor import Tensor, _to_np_dtype
        from tinygrad.helpers import BEAM, WINO
        from tinygrad.ops import UOp
        assert (Tensor, TinyJit, UOp) == (tinsmith.Tensor, tinsmith.TinyJit, tinsmith.UOp)
        assert tinygrad.helpers is tinsmith.helpers and tinygrad.helpers.__name__ == "tinsmith.helpers"
        try:
            import tinygrad.runtime.ops_amd
        except ModuleNotFoundError as error:
            print(error.name)
    """
    assert run(code) == "tinygrad.runtime"


def test_a_script_runs_unchanged(tmp_path):
    (tmp_path / "sibling.py").write_text("from tinygrad import Tensor")
    script = tmp_path / "script.py"
    script.write_text("import sys, sibling\nprint(__name__, sys.argv[1:], sibling.Tensor.__module__)")
    assert python("-m", "tinsmith", script, "-x") == "__main__ ['-x'] tinsmith.tensor"


def test_compat_is_a_pytest_plugin(tmp_path):
    test = tmp_path / "test_it.py"
    test.write_text("import tinygrad\ndef test(): assert tinygrad.__name__ == 'tinsmith'")
    assert "1 passed" in python("-m", "pytest", "-p", "tinsmith.compat", "-p", "no:cacheprovider", test)


@pytest.mark.parametrize(
    ("environment", "device"),
    [({"DEV": "", "PYTHON": "1"}, "INTERP"), ({"DEV": "CPU:LLVM"}, "CPU"), ({"DEV": "cpu:1", "INTERP": "1"}, "CPU:1")],
)
def test_the_environment_picks_the_device(environment, device):
    assert run("from tinsmith import Tensor; print(Tensor([1]).device)", **environment) == device


def test_the_older_spelling_trains():
    weight, frozen = Tensor.ones(2, requires_grad=True), Tensor([1.0, 2.0], requires_grad=False)
    optimizer = nn.optim.SGD([weight, frozen], lr=0.5)
    with Tensor.train():
        assert Tensor.training
        (weight * frozen).sum(acc_dtype="float32").backward()
        optimizer.step()
    assert not Tensor.training and frozen.grad is None
    assert (weight.tolist(), frozen.tolist()) == ([0.5, 0], [1, 2])
    assert Tensor.arange(3, device="CPU:1").device == "CPU:1"


def test_context_restores_after_recursion_and_errors():
    @Context(TRAINING=1, DEV="CPU:1")
    def descend(depth):
        assert helpers.TRAINING and Device.DEFAULT == "CPU:1"
        return descend(depth - 1) if depth else 1 / 0

    before = Device.DEFAULT
    with pytest.raises(ZeroDivisionError):
        descend(2)
    with pytest.raises(RuntimeError), Context(TRAINING=1, DEV="NOWHERE"):
        pass
    with pytest.raises(KeyError), Context(TRAINING=1, UNKNOWN=1):
        pass
    assert not helpers.TRAINING and before == Device.DEFAULT


def test_counters():
    x = Tensor([1.0, 2.0])
    GlobalCounters.reset()
    (x * 2 + 1).relu().realize()
    assert GlobalCounters.kernel_count == 1
    GlobalCounters.kernel_count = 0
    (x * 3).realize()
    assert GlobalCounters.kernel_count == 1


def test_threads_share_the_library():
    def work(seed, results):
        step = TinyJit(lambda x: x @ x)
        for _ in range(30):
            borrowed = Tensor.from_dlpack(np.full((64, 64), seed, np.float32))
            results.append(step(borrowed).max().item() == 64 * seed**2)

    results = []
    threads = [threading.Thread(target=work, args=(seed, results)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 120


def test_another_thread_runs_during_a_kernel_and_ctrl_c_ends_it():
    # With so long a switch interval, the second thread runs only if realize lets go of the GIL.
    code = """
        import os, signal, sys, threading
        from tinsmith import Tensor
        sys.setswitchinterval(1000)
        x, go = Tensor.ones(256, 256).realize(), threading.Event()
        threading.Thread(target=lambda: (go.wait(), os.kill(os.getpid(), signal.SIGINT))).start()
        try:
            go.set()
            while True:
                (x @ x).realize()
        except KeyboardInterrupt:
            print((x @ x).max().item())
    """
    assert run(code) == "256.0"


def test_ctrl_c_stops_one_long_computation_and_loses_nothing():
    code = """
        import signal
        from tinsmith import Tensor, _core
        x = y = Tensor.full((256, 256), 1 / 256).realize()
        for _ in range(1000):
            y = y @ x
        def stop(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGVTALRM, stop)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            y.realize()
        except KeyboardInterrupt:
            print(_core.is_realized(y), y[0, 0].item() * 256)
    """
    assert run(code) == "False 1.0"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of `tmp_path`, on a server of the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_fetch_unpacks_checks_and_caches(tmp_path, served):
    (tmp_path / "data.gz").write_bytes(gzip.compress(b"abc"))
    with pytest.raises(RuntimeError, match="SHA-256"):
        fetch(served + "data.gz", gunzip=True, sha256="0")
    assert not list((tmp_path / "cache/tinsmith/downloads").iterdir())
    fetch(served + "data.gz", gunzip=True, sha256=hashlib.sha256(b"abc").hexdigest())
    (tmp_path / "data.gz").unlink()
    assert Tensor.from_url(served + "data.gz", gunzip=True).tolist() == [97, 98, 99]


def test_progress_bar(capsys):
    assert list(helpers.trange(3, desc="steps")) == [0, 1, 2]
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("steps: 100%|█") and "3/3" in last


def test_state_dict_names_and_cycles():
    model = nn.Linear(1, 1)
    model.parts = [{"scale": Tensor([1.0])}, model]
    assert list(nn.state.get_state_dict(model)) == ["weight", "bias", "parts.0.scale"]


def test_a_failed_load_changes_nothing():
    model = {"a": Tensor([1.0]), "b": Tensor([1.0, 2.0])}
    with pytest.raises(ValueError, match="`b`"):
        nn.state.load_state_dict(model, {"a": Tensor([5.0]), "b": Tensor.ones(3)})
    assert model["a"].tolist() == [1]
