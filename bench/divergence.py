"""How far SmolLM2's quantized files stray from the float model, on Tinsmith and on llama.cpp, which writes them.

Prints the mean Kullback-Leibler divergence of the next token's distribution over a text. Needs llama-cpp-python.
"""

import ctypes
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers

from language_worker import MODEL, LlamaCpp
from tinsmith import llm

ROOT = Path(__file__).parents[1]
PROMPT, STEPS = 128, 256


def divergence(expected: torch.Tensor, feed: Callable[[list[int]], np.ndarray], tokens: list[int]) -> float:
    pieces = [tokens[:PROMPT], *([token] for token in tokens[PROMPT:])]
    found = torch.stack([torch.tensor(feed(piece)) for piece in pieces]).double().log_softmax(1)
    return float((expected.exp() * (expected - found)).sum(1).mean())


def quantize(source: str, target: str, kind: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not write {kind}")


def main(kinds: list[str]) -> None:
    folder = llm.locate(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode((ROOT / "docs/semantics.md").read_text()[:5000])[: PROMPT + STEPS]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, PROMPT - 1 :].double().log_softmax(1)
    with tempfile.TemporaryDirectory() as scratch:
        source = f"{scratch}/float.gguf"
        runpy.run_path(str(ROOT / "tools/write_gguf.py"))["write_gguf"](source, model, "F32", tokenizer, "smollm")
        for kind in kinds:
            quantize(source, path := f"{scratch}/{kind}.gguf", kind)
            session = llm.load(path).session()
            ours = divergence(expected, lambda piece, session=session: session.feed(piece).numpy(), tokens)
            theirs = divergence(expected, LlamaCpp(path, len(tokens)).feed, tokens)
            print(f"{kind:8} Tinsmith {ours:.5f}   llama.cpp {theirs:.5f}   ratio {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["Q8_0", "Q4_K_M", "IQ4_XS", "Q4_0", "Q2_K"])
