"""Calls every public function through ctypes, as any other language would, with NULL for each pointer in turn."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include"
HEADERS = sorted(INCLUDE.glob("tinsmith/*.h"))
FLOAT32 = 17
# Where NULL is no error, by the function's own comment.
TAKE_NULL = {"tin_grad", "tin_reallocate", "tin_retain", "tin_scope_return"}
OPTIONAL = {
    "bias": {"tin_linear", "tin_nn_linear"},
    "candidate_weight": {"tin_gru_step"},
    "gradient": {"tin_set_grad"},
    "high": {"tin_clamp"},
    "low": {"tin_clamp"},
    "mask": {"tin_attention", "tin_paged_attention"},
    "options": {"tin_call_graph"},
    "path": {"tin_profile_save"},
    "peepholes": {"tin_lstm_step"},
    "pool": {"tin_set_thread_pool"},
    "positions": {"tin_call_graph"},
    "positive_weight": {"tin_binary_crossentropy_logits"},
    "stride": {"tin_avg_pool", "tin_max_pool", "tin_argmax_pool"},
    "weight": {"tin_nn_rms_norm"},
    "window": {"tin_stft"},
    "zero_point": {"tin_dequantize_linear"},
}


class LargeStruct(ctypes.Structure):
    _fields_ = [("room", ctypes.c_int64 * 64)]


RESULTS = {"tin_status": ctypes.c_int, "tin_affine": LargeStruct}


def declarations():
    for header in HEADERS:
        text = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
        for result, name, listed in re.findall(
            r"^TIN_API\s+([\w\s*]*?)(tin_\w+)\((.*?)\)(?: __attr.*?)?;", text, re.M | re.S
        ):
            parameters = [" ".join(part.split()) for part in re.split(r",(?![^(]*\))", listed)]
            yield name, result.strip(), [part for part in parameters if part not in ("void", "...")]


def is_pointer(parameter):
    return bool(re.search(r"[*\[]|^tin_(function|destructor|\w*_rule|\w*_callback) ", parameter))


class Caller:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)

    def call(self, name, *arguments, result=ctypes.c_void_p):
        function = getattr(self.library, name)
        function.restype = result
        return function(*arguments)

    def tensor(self):
        shape = (ctypes.c_int64 * 2)(2, 2)
        return ctypes.c_void_p(self.call("tin_ones", shape, 2, FLOAT32, b"CPU"))

    def plausible(self, parameter):
        """A value that gets past the first checks, or NULL for a kind that this test cannot make."""
        kind = re.sub(r"\w+$|const ", "", parameter).replace(" ", "")
        makers = {
            "tin_tensor*": self.tensor,
            "tin_tensor**": lambda: (ctypes.c_void_p * 8)(*(self.tensor() for _ in range(8))),
            "tin_tuple*": lambda: ctypes.c_void_p(self.call("tin_tuple_of", makers["tin_tensor**"](), 1)),
            "tin_optim*": lambda: ctypes.c_void_p(
                self.call("tin_sgd", makers["tin_tensor**"](), 1, ctypes.c_double(1))
            ),
            "char*": lambda: b"CPU",
            "char**": lambda: (ctypes.c_char_p * 8)(*[b"name"] * 8),
            "double": lambda: ctypes.c_double(0.5),
            "tin_dtype": lambda: FLOAT32,
        }
        if kind in ("int*", "int64_t*", "tin_dim*", "double*", "bool*", "tin_layout*", "tin_counters*"):
            return (ctypes.c_int64 * 64)(*[1] * 64)
        return makers[kind]() if kind in makers else None if is_pointer(parameter) else ctypes.c_int64(1)

    def try_null(self, name, result, parameters, position):
        self.call("tin_error_clear")
        scope = self.call("tin_scope_begin", result=ctypes.c_size_t)
        arguments = [None if i == position else self.plausible(each) for i, each in enumerate(parameters)]
        value = self.call(name, *arguments, result=RESULTS.get(result, ctypes.c_void_p))
        failed = value != 0 if result == "tin_status" else value is None
        explained = self.call("tin_error_message", result=ctypes.c_char_p) != b""
        self.call("tin_scope_end", ctypes.c_size_t(scope))

        can_fail = re.fullmatch(r"tin_status|tin_\w+ \*+", result) and name not in TAKE_NULL
        parameter = re.findall(r"\w+", parameters[position])[-1]
        is_optional = parameter == "device" or name in OPTIONAL.get(parameter, ())
        if can_fail and (failed != explained or not (failed or is_optional)) and name != "tin_fail":
            print(f"FAULT: {name} with {parameters[position]} NULL: failed {failed}, explained {explained}")
        if name.startswith("tin_kernel_") and not explained:
            print(f"FAULT: {name} with {parameters[position]} NULL sets no error")


def try_every_null(path):
    caller = Caller(path)
    for name, result, parameters in declarations():
        getattr(caller.library, name)  # all that is declared is exported
        for position, parameter in enumerate(parameters):
            if is_pointer(parameter):
                print(name, parameter, flush=True)
                caller.try_null(name, result, parameters, position)


def test_null_is_an_error_and_never_a_crash(built, tmp_path):
    done = subprocess.run(
        [sys.executable, __file__, built("libtinsmith.so")], capture_output=True, text=True, cwd=tmp_path
    )
    lines = done.stdout.splitlines()
    assert done.returncode == 0, f"stopped at {lines[-1:]}: {done.stderr}"
    assert [line for line in lines if line.startswith("FAULT")] == []
    assert len(lines) > 300


def test_the_main_header_brings_in_the_rest():
    included = set(re.findall(r'"tinsmith/(.*)"', (INCLUDE / "tinsmith.h").read_text()))
    assert {header.name for header in HEADERS} - included <= {"backend.h", "kernel.h"}


if __name__ == "__main__":
    try_every_null(sys.argv[1])
