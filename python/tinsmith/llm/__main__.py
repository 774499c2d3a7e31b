"""Answers a prompt with a language model, or serves the model with OpenAI's API."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from . import Sampler, Tokenizer, load, load_tokenizer, locate

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tinsmith.llm", description=__doc__)
    add = parser.add_argument
    add("model", help="a Hugging Face name, a folder or a GGUF file")
    add("prompt", nargs="?", help="- reads it from standard input")
    add("--max-tokens", type=at_least(1), help="the longest answer (default: 256)")
    add("--temperature", type=float, help="0, the default, takes the likeliest token")
    add("--top-k", type=int, help="draw from this many of the likeliest tokens")
    add("--top-p", type=float, help="draw from the likeliest tokens with this much mass")
    add("--min-p", type=float, help="draw from the tokens at least this many times as likely as the first")
    add("--repetition-penalty", type=float, help="above 1, makes the tokens so far less likely")
    add("--seed", type=int, help="for the same draws each time")
    add("--context", type=at_least(2), help="the most tokens of a prompt and its answer (default: the model's limit)")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="of the activations and the cache")
    add("--stop", action="append", default=[], help="end the answer before this text; may be repeated")
    add("--system", help="a system message, for a chat model")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")

    add = parser.add_argument_group("the server").add_argument
    add("--serve", action="store_true", help="take requests, and no prompt")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=at_least(0), default=8000, help="0 takes any free one (default: 8000)")
    add("--api-key", default=os.getenv("TINSMITH_API_KEY"), help="what requests must carry (default: TINSMITH_API_KEY)")
    add("--parallel", type=at_least(1), default=16, help="the most answers in the batch (default: 16)")
    add("--queue", type=at_least(0), default=64, help="the most answers that wait for it (default: 64)")
    add("--max-body", type=at_least(1), default=4 << 20, metavar="BYTES", help="the largest request (default: 4 MiB)")
    return parser


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in SAMPLING if getattr(options, name) is not None}


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    if options.serve and (options.prompt is not None or options.system or options.stop or options.raw):
        parser.error("with --serve, each request gives its own prompt, system message and stop strings")
    if options.serve and options.api_key == "":
        parser.error("the API key is empty")
    if not options.serve and options.prompt is None:
        parser.error("give a prompt, or --serve")
    try:
        Sampler(**sampling(options))
    except (ValueError, OverflowError) as error:
        parser.error(str(error))
    except ImportError as error:
        sys.exit(f"tinsmith.llm: {error}")
    return options


def read_prompt(options: argparse.Namespace, tokenizer: Tokenizer) -> list[int]:
    text = options.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    if tokenizer.chat_template and not options.raw:
        system = [{"role": "system", "content": options.system}] if options.system else []
        return tokenizer.encode_chat([*system, {"role": "user", "content": text}])
    if options.system:
        raise ValueError("--system needs a chat template")
    return tokenizer.encode(text)


def answer(options: argparse.Namespace) -> None:
    path = locate(options.model)
    tokenizer = load_tokenizer(path)
    prompt, session = read_prompt(options, tokenizer), load(path, options.dtype).session(options.context)
    if not 0 < len(prompt) < session.context:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and must have 1 to {session.context - 1}")

    stream, times = tokenizer.stream(prompt, options.stop), [perf_counter()]
    for token in session.generate(prompt, Sampler(**sampling(options)), options.max_tokens or 256):
        times.append(perf_counter())
        print(stream.add(token), end="", flush=True)
        if stream.stopped:
            break
    print(stream.flush(), flush=True)
    first = times[1] if len(times) > 1 else perf_counter()
    report = f"prompt: {len(prompt)} tokens in {first - times[0]:.2f} s; answer: {len(times) - 1} tokens"
    if len(times) > 2:
        report += f", {(len(times) - 2) / (times[-1] - first):.1f} tokens/s"
    print(report + ("; the context is full" if len(session) == session.context else ""), file=sys.stderr)


def serve(options: argparse.Namespace) -> None:
    from . import server  # needs an optional extra

    path = locate(options.model)
    name = Path(os.path.abspath(path)).name if path == Path(options.model).expanduser() else options.model
    tokenizer, model = load_tokenizer(path), load(path, options.dtype)
    limits = server.Limits(options.context, options.parallel, options.queue, options.max_body)
    defaults = sampling(options) | {"max_tokens": options.max_tokens}
    server.serve(model, tokenizer, name, options.host, options.port, limits, options.api_key, defaults)


def main() -> None:
    options = parse_options()
    try:
        (serve if options.serve else answer)(options)
    except ModuleNotFoundError as error:
        packages = "huggingface_hub jinja2" + " starlette uvicorn" * options.serve
        sys.exit(f"tinsmith.llm needs the package {error.name}: pip install {packages}")
    except (OSError, ValueError, OverflowError, NotImplementedError) as error:
        sys.exit(f"tinsmith.llm: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
