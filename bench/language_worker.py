"""Times a language model's prompt and decoding on one library. run.py starts it, as it does worker.py.

The library "convert" only downloads the model, and writes it as a Q8_0 file.
"""

import json
import runpy
import statistics
import subprocess
import sys
from collections.abc import Callable
from itertools import count
from os import sched_getaffinity
from pathlib import Path
from time import perf_counter
from typing import Any

from worker import memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER, RUNS = list(range(1000, 1128)), 64, 3


def convert(path: str) -> dict[str, Any]:
    import transformers

    from tinsmith.llm import locate

    folder = locate(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    write_gguf = runpy.run_path(str(Path(__file__).parents[1] / "tools/write_gguf.py"))["write_gguf"]
    write_gguf(Path(path), model, "Q8_0", transformers.AutoTokenizer.from_pretrained(folder), "smollm")
    return {"folder": str(folder)}


def time_tokens(generate: Callable[[int], list[int]], memory_before: int) -> dict[str, Any]:
    prompts, tokens = [], []
    for _ in range(1 + RUNS):  # the first warms up
        start = perf_counter()
        generate(1)
        middle = perf_counter()
        answer = generate(1 + ANSWER)
        prompts.append(middle - start)
        tokens.append((perf_counter() - middle - prompts[-1]) / ANSWER)
    peak = memory("VmHWM") - memory_before
    return {
        "prompt": statistics.median(prompts[1:]),
        "token": statistics.median(tokens[1:]),
        "peak": peak,
        "answer": answer,
    }


def on_tinsmith(path: str, device: str) -> dict[str, Any]:
    from tinsmith import llm

    memory_before = memory("VmRSS")
    model, first_tokens = llm.load(path), count(PROMPT[0])  # no two prompts begin alike, so none is shared

    def generate(length: int) -> list[int]:
        session, sampler = model.session(), llm.Sampler()
        answer = [sampler(session.feed([next(first_tokens), *PROMPT[1:]]))]
        while len(answer) < length:
            answer.append(sampler(session.feed(answer[-1:])))
        return answer

    return time_tokens(generate, memory_before)


def on_transformers(path: str, device: str) -> dict[str, Any]:
    import torch
    from transformers import GenerationConfig, LlamaForCausalLM

    memory_before = memory("VmRSS")
    model = LlamaForCausalLM.from_pretrained(path, dtype=torch.float32).to("cuda" if device == "CUDA" else "cpu")

    model.generation_config = GenerationConfig()  # greedy, with no token that ends the answer

    def generate(count: int) -> list[int]:
        return model.generate(torch.tensor([PROMPT], device=model.device), max_new_tokens=count)[0, -count:].tolist()

    return time_tokens(generate, memory_before)


def on_llama_cpp(path: str, device: str) -> dict[str, Any]:
    def seconds(*options: object) -> float:
        command = ["llama-bench", "-m", path, "-t", len(sched_getaffinity(0)), "-r", RUNS, "-o", "json", *options]
        report = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
        return statistics.median(json.loads(report)[0]["samples_ns"]) / 1e9

    return {
        "prompt": seconds("-p", len(PROMPT), "-n", 0),
        "token": seconds("-p", 0, "-n", ANSWER, "-d", len(PROMPT)) / ANSWER,
    }


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    runners = {"tinsmith": on_tinsmith, "transformers": on_transformers, "llama.cpp": on_llama_cpp}
    library, path = request["library"], request["path"]
    result = convert(path) if library == "convert" else runners[library](path, request["device"])
    Path(sys.argv[2]).write_text(json.dumps(result))
