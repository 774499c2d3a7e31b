"""Times a language model's prompt and decoding on one library. run.py starts it, as it does worker.py.

The library "convert" only downloads a model and writes it as a Q8_0 file, and "draw" writes one of random weights.
"""

import ctypes
import json
import runpy
import statistics
import sys
from collections.abc import Callable
from itertools import count
from os import sched_getaffinity
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import language_shapes
from worker import memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Request = dict[str, Any]
Step = Callable[[list[list[int]]], list[int]]  # gives each of several sequences its tokens, and picks their next ones


def convert(request: Request) -> dict[str, Any]:
    import transformers

    from tinsmith.llm import locate

    folder = locate(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    write_gguf = runpy.run_path(str(Path(__file__).parents[1] / "tools/write_gguf.py"))["write_gguf"]
    write_gguf(Path(request["path"]), model, "Q8_0", transformers.AutoTokenizer.from_pretrained(folder), "smollm")
    return {"folder": str(folder)}


def draw(request: Request) -> dict[str, Any]:
    language_shapes.write_file(request["path"], *request["shapes"])
    return {}


def time_tokens(start: Callable[[], Step], request: Request, memory_before: int) -> dict[str, Any]:
    """Seconds for the prompts and for a step of decoding. No two prompts begin alike, so that nothing is shared."""
    length, n_sessions, firsts = request["prompt"], request.get("sessions", 1), count(1000)
    prompts, tokens = [], []
    for _ in range(request.get("runs", 3) + 1):  # the first warms up
        step, began = start(), perf_counter()
        last = step([[next(firsts), *range(1001, 1000 + length)] for _ in range(n_sessions)])
        prompts.append(perf_counter() - began)
        for _ in range(request.get("answer", 32)):
            began = perf_counter()
            last = step([[token] for token in last])
            tokens.append(perf_counter() - began)
        del step
    return {
        "prompt": statistics.median(prompts[1:] or prompts),
        "token": statistics.median(tokens),
        "answer": last,
        "peak": memory("VmHWM") - memory_before,
    }


def on_tinsmith(request: Request) -> dict[str, Any]:
    from tinsmith import llm

    memory_before = memory("VmRSS")
    model = llm.load(request["path"]) if "path" in request else language_shapes.on_device(*request["shapes"])

    def start() -> Step:
        sessions, sampler = [model.session() for _ in range(request.get("sessions", 1))], llm.Sampler()
        if len(sessions) == 1:
            return lambda tokens: [sampler(sessions[0].feed(tokens[0]))]
        return lambda tokens: model.feed(sessions, tokens).argmax(1).tolist()

    return time_tokens(start, request, memory_before)


def on_transformers(request: Request) -> dict[str, Any]:
    import torch
    from transformers import DynamicCache, LlamaForCausalLM

    memory_before, device = memory("VmRSS"), "cuda" if request["device"] == "CUDA" else "cpu"
    model = LlamaForCausalLM.from_pretrained(request["path"], dtype=torch.float32).to(device)
    torch.set_grad_enabled(False)

    def start() -> Step:
        options = {"past_key_values": DynamicCache(), "logits_to_keep": 1}
        return lambda tokens: model(torch.tensor(tokens, device=device), **options).logits[:, -1].argmax(1).tolist()

    return time_tokens(start, request, memory_before)


class LlamaCpp:
    """One sequence on llama.cpp with its default settings. pip compiles llama-cpp-python for the processor."""

    def __init__(self, path: str, context: int) -> None:
        import llama_cpp

        self.api = llama_cpp
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = len(sched_getaffinity(0))
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def feed(self, tokens: list[int]) -> np.ndarray:
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if status := self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (self.vocabulary_size,))


def on_llama_cpp(request: Request) -> dict[str, Any]:
    __import__("llama_cpp")
    memory_before = memory("VmRSS")
    model = LlamaCpp(request["path"], request["prompt"] + request.get("answer", 32))

    def start() -> Step:
        model.clear()
        return lambda tokens: [int(model.feed(tokens[0]).argmax())]

    return time_tokens(start, request, memory_before)


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    runners = {"tinsmith": on_tinsmith, "transformers": on_transformers, "llama.cpp": on_llama_cpp}
    Path(sys.argv[2]).write_text(json.dumps((runners | {"convert": convert, "draw": draw})[asked["library"]](asked)))
