"""Answers a prompt with GPT-2 or a model of the Llama family."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from time import perf_counter

from .. import _core
from . import Sampler, load, locate


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tinsmith.llm", description=__doc__)
    parser.add_argument("model", help="a Hugging Face name, a folder or a GGUF file")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest answer (default: 256)")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, help="draw from the likeliest tokens with this much mass")
    parser.add_argument("--seed", type=int, help="for the same draws each time")
    parser.add_argument("--system", help="a system message, for a chat model")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")
    if not 0 <= options.temperature < math.inf:
        parser.error("--temperature must be 0 or more")
    if not 0 < options.top_p <= 1:
        parser.error("--top-p must be above 0 and at most 1")
    return options


def answer(options: argparse.Namespace) -> None:
    from .text import load_vocabulary  # needs an optional extra

    path = locate(options.model)
    model = load(path)
    metadata = {} if path.is_dir() else json.loads(_core.archive_metadata(_core.archive_map(path)))
    vocabulary = load_vocabulary(path, metadata)
    if vocabulary.template and not options.raw:
        system = [{"role": "system", "content": options.system}] if options.system else []
        prompt = vocabulary.encode_chat([*system, {"role": "user", "content": options.prompt}])
    elif options.system:
        raise ValueError("--system needs a chat template")
    else:
        prompt = vocabulary.encode(options.prompt)
    if not 0 < len(prompt) < model.context:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and must have 1 to {model.context - 1}")

    session, sampler = model.session(), Sampler(options.temperature, top_p=options.top_p, seed=options.seed)
    times = [perf_counter()]

    def tokens() -> Iterator[int]:
        for token in session.generate(prompt, sampler, options.max_tokens):
            times.append(perf_counter())
            if token in vocabulary.stop_tokens:
                return
            yield token

    for text in vocabulary.stream(prompt, tokens()):
        print(text, end="", flush=True)
    print(flush=True)
    report = f"prompt: {len(prompt)} tokens in {times[:2][-1] - times[0]:.2f} s; answer: {len(times) - 1} tokens"
    if len(times) > 2:
        report += f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    print(report + ("; the context is full" if len(prompt) + len(times) > model.context else ""), file=sys.stderr)


def main() -> None:
    options = parse_options()
    try:
        answer(options)
    except ModuleNotFoundError as error:
        sys.exit(f"tinsmith.llm needs the package {error.name}: pip install huggingface_hub 'tokenizers<1' jinja2")
    except (OSError, ValueError) as error:
        sys.exit(f"tinsmith.llm: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
