"""Times a language model's prompt and decoding on one library. run.py starts it, as it does worker.py.

The library "convert" only downloads the model, and writes it as a Q8_0 file.
"""

import json
import runpy
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from os import sched_getaffinity
from pathlib import Path
from time import perf_counter
from typing import Any

from worker import memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER, RUNS = list(range(1000, 1128)), 64, 3


def convert(path: str) -> dict[str, Any]:
    import transformers

    from tinsmith.llm.loading import locate

    folder = locate(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    write_gguf = runpy.run_path(str(Path(__file__).parents[1] / "tools/write_gguf.py"))["write_gguf"]
    write_gguf(Path(path), model, "Q8_0", transformers.AutoTokenizer.from_pretrained(folder), "smollm")
    return {"folder": str(folder)}


def time_tokens(generate: Callable[[], Iterator[int]], memory_before: int) -> dict[str, Any]:
    prompts, tokens = [], []
    for _ in range(2 + RUNS):  # two runs warm up
        start = perf_counter()
        stream = generate()
        answer = [next(stream)]
        middle = perf_counter()
        answer += islice(stream, ANSWER)
        prompts.append(middle - start)
        tokens.append((perf_counter() - middle) / ANSWER)
    peak = memory("VmHWM") - memory_before
    return {
        "prompt": statistics.median(prompts[2:]),
        "token": statistics.median(tokens[2:]),
        "peak": peak,
        "answer": answer,
    }


def on_tinsmith(path: str, device: str) -> dict[str, Any]:
    from tinsmith.llm.generation import Generator, capacity_for
    from tinsmith.llm.loading import load_model

    memory_before = memory("VmRSS")
    model = load_model(Path(path))[0]
    generator = Generator(model, capacity_for(model, len(PROMPT) + ANSWER + 1))
    return time_tokens(lambda: generator(PROMPT), memory_before)


def on_transformers(path: str, device: str) -> dict[str, Any]:
    import torch
    from transformers import LlamaForCausalLM

    memory_before = memory("VmRSS")
    model = LlamaForCausalLM.from_pretrained(path, dtype=torch.float32).to("cuda" if device == "CUDA" else "cpu")

    @torch.inference_mode()
    def generate() -> Iterator[int]:
        tokens, cache = torch.tensor([PROMPT], device=model.device), None
        while True:
            result = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits.argmax(-1), result.past_key_values
            yield tokens.item()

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
