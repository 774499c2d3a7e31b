"""Runs pretrained models from Hugging Face, which it downloads, with the backend "tinsmith" and with eager PyTorch.

Three models must generate eager's tokens. GPT-2 must learn as well as in eager with LoRA, dropout and checkpointing,
in a loop and under Trainer. The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts

GPT2, T5, WHISPER = "distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny"
TEXT = "The tinsmith cut the sheet, bent it over a stake, and soldered the seam of a small lantern."
NEW_TOKENS, STEPS, RATE = 12, 8, 3e-3
LOSS_TOLERANCE = 0.2  # of the fall in eager's loss; dropout draws other numbers there

Verdict = tuple[bool, str]


def generates(model: Any, inputs: Any, device: str) -> Verdict:
    def tokens() -> list[int]:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(**inputs.to(device), do_sample=False, **lengths)[0].tolist()

    model.to(device)
    expected = tokens()
    model.forward = torch.compile(model.forward, backend=backend)
    if model.config.is_encoder_decoder:
        model.get_encoder().compile(backend=backend)  # `generate` calls it by itself
    got = tokens()
    return got == expected, f"{len(got)} tokens" if got == expected else f"tokens {got}, not {expected}"


def tokenized(name: str, text: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")


def distilgpt2(device: str) -> Verdict:
    return generates(transformers.AutoModelForCausalLM.from_pretrained(GPT2), tokenized(GPT2, TEXT), device)


def t5(device: str) -> Verdict:
    inputs = tokenized(T5, f"translate English to German: {TEXT}")
    return generates(transformers.AutoModelForSeq2SeqLM.from_pretrained(T5), inputs, device)


def whisper(device: str) -> Verdict:
    chirp = (2000 * torch.linspace(0, 2, 32000).square()).sin().numpy()
    inputs = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)(chirp, sampling_rate=16000, return_tensors="pt")
    return generates(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER), inputs, device)


def learns(train: Callable[[Any, torch.Tensor], None], device: str) -> Verdict:
    ids = tokenized(GPT2, TEXT).input_ids.to(device)

    @torch.no_grad()
    def loss(model: Any) -> float:
        return model.eval().forward(input_ids=ids, labels=ids).loss.item()  # `forward` itself is not compiled

    def losses(compiled: bool) -> tuple[float, float]:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, use_cache=False).to(device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True))
        first = loss(model)
        if compiled:
            model.compile(backend=backend)
        train(model.train(), ids)
        return first, loss(model)

    (first, expected), (_, got) = losses(compiled=False), losses(compiled=True)
    agrees = abs(got - expected) < LOSS_TOLERANCE * (first - expected)
    return agrees, f"loss {first:.2f} to {got:.2f}, in eager to {expected:.2f}"


def in_a_loop(model: Any, ids: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE)
    for _ in range(STEPS):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def under_trainer(model: Any, ids: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, learning_rate=RATE, use_cpu=ids.is_cpu, save_strategy="no", disable_tqdm=True
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": ids[0].cpu(), "labels": ids[0].cpu()}]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


CHECKS: dict[str, Callable[[str], Verdict]] = {
    "distilgpt2": distilgpt2,
    "t5-small": t5,
    "whisper-tiny": whisper,
    "lora": lambda device: learns(in_a_loop, device),
    "trainer": lambda device: learns(under_trainer, device),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(CHECKS)}; all of them if none is given")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"there is no check named {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False

    failed = False
    for name in options.names or CHECKS:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        fallback_counts.clear()
        agrees, note = CHECKS[name](options.device)
        graphs, in_pytorch = torch._dynamo.utils.counters["stats"]["unique_graphs"], ", ".join(sorted(fallback_counts))
        failed |= not (agrees and graphs)
        verdict = "agrees" if agrees else "WRONG "
        print(f"{name:13} {verdict} {note}; {graphs} graphs; in PyTorch: {in_pytorch or 'nothing'}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
