"""The bodies of OpenAI's requests. A parameter that would be ignored is refused by name."""

import json
from dataclasses import dataclass
from typing import Any

from ..text import Tokenizer
from .batch import Penalties

MOST_STOPS, LONGEST_STOP, MOST_ANSWERS = 16, 256, 128
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# These have no bearing on the answer. There is one model, whatever a request calls it.
HARMLESS = "model user metadata store service_tier safety_identifier prompt_cache_key parallel_tool_calls".split()
# These are taken only with a value that asks for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "functions": [[]],
    "logprobs": [False],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
# The least and the greatest value of each setting of a Sampler.
SAMPLING = {
    "temperature": (0.0, 100.0),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.01, 100.0),
    "seed": (-(2**63), 2**63 - 1),
}


class RequestError(Exception):
    """An error in the form that OpenAI's clients read."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body:
    """A JSON object whose parameters are taken out one by one. null counts as absent."""

    def __init__(self, text: bytes) -> None:
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise RequestError("the body must be a JSON object")
        self.left = {name: value for name, value in given.items() if value is not None and name not in HARMLESS}

    def take(self, name: str, kinds: tuple[type, ...], described: str, default: Any = None) -> Any:
        if name in self.left and type(self.left[name]) not in kinds:
            raise RequestError(f"{name} must be {described}", name)
        return self.left.pop(name, default)

    def number(self, name: str, least: float, most: float, default: Any = None) -> Any:
        is_whole = isinstance(least, int)
        described = f"{'an integer' if is_whole else 'a number'} from {least} to {most}"
        value = self.take(name, (int,) if is_whole else (int, float), described)
        if value is not None and not least <= value <= most:
            raise RequestError(f"{name} must be {described}", name)
        return default if value is None else value

    def refuse_the_rest(self) -> None:
        for name, value in self.left.items():
            if not any(value == neutral and type(value) is type(neutral) for neutral in NEUTRAL.get(name, [])):
                raise RequestError(f"{name} is not supported", name, "unsupported_parameter")


def text_of(content: Any) -> str:
    """A message's content is a string, or a list of parts."""
    if isinstance(content, str | None):
        return content or ""
    parts: list[Any] = content if isinstance(content, list) else [None]
    if not all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts
    ):
        raise RequestError("a message's content must be a string, or a list of parts of the type text", "messages")
    return "\n".join(part["text"] for part in parts)


def chat_prompt(body: Body, tokenizer: Tokenizer) -> list[int]:
    messages = body.take("messages", (list,), "a list")
    if not messages or not all(isinstance(each, dict) and each.get("role") in list(ROLES) for each in messages):
        raise RequestError(f"messages must list objects, each with one of the roles {', '.join(ROLES)}", "messages")
    variables = body.take("chat_template_kwargs", (dict,), "an object", {})
    if {"self", "messages"} & set(variables):
        raise RequestError("chat_template_kwargs cannot set self or messages", "chat_template_kwargs")
    plain = [each | {"role": ROLES[each["role"]], "content": text_of(each.get("content"))} for each in messages]
    plain = [{key: value for key, value in each.items() if value is not None} for each in plain]
    try:
        return tokenizer.encode_chat(plain, **variables)
    except (ValueError, RecursionError) as error:
        raise RequestError(str(error), "messages") from None


def completion_prompts(body: Body, tokenizer: Tokenizer) -> list[list[int]]:
    def is_tokens(prompt: Any) -> bool:
        return isinstance(prompt, list) and all(type(token) is int for token in prompt)

    described = "a string, a list of tokens, or a list of either"
    given = body.take("prompt", (str, list), described)
    prompts = given if isinstance(given, list) and not is_tokens(given) else [given]
    if not all(isinstance(prompt, str) or is_tokens(prompt) for prompt in prompts):
        raise RequestError(f"prompt must be {described}", "prompt")
    try:
        return [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    except ValueError as error:
        raise RequestError(str(error), "prompt") from None


def read_stops(body: Body) -> list[str]:
    described = f"a string or a list of up to {MOST_STOPS}, each of up to {LONGEST_STOP} characters"
    given = body.take("stop", (str, list), described, [])
    stops = [given] if isinstance(given, str) else given
    if len(stops) > MOST_STOPS or not all(isinstance(stop, str) and len(stop) <= LONGEST_STOP for stop in stops):
        raise RequestError(f"stop must be {described}", "stop")
    return [stop for stop in stops if stop]


def read_penalties(body: Body, vocabulary_size: int) -> Penalties:
    described = f"an object from tokens below {vocabulary_size} to numbers from -100 to 100"
    bias = body.take("logit_bias", (dict,), described, {})
    for token, value in bias.items():
        is_token = token.isdecimal() and len(token) < 10 and int(token) < vocabulary_size
        if not (is_token and type(value) in (int, float) and -100 <= value <= 100):
            raise RequestError(f"logit_bias must be {described}", "logit_bias")
    presence, frequency = (body.number(f"{kind}_penalty", -2.0, 2.0, 0.0) for kind in ("presence", "frequency"))
    return Penalties({int(token): value for token, value in bias.items()}, presence, frequency)


def read_sampling(body: Body, defaults: dict[str, Any]) -> dict[str, Any]:
    given = {name: body.number(name, *bounds, defaults.get(name)) for name, bounds in SAMPLING.items()}
    sampling = {"temperature": 1.0} | {name: value for name, value in given.items() if value is not None}
    # Clients say -1 for no top_k, and 0 for a top_p that keeps only the likeliest token.
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    return sampling | {"top_p": 1.0, "top_k": 1} if sampling.get("top_p") == 0 else sampling


@dataclass
class Order:
    """What a request asks for: `n` answers to each of the prompts."""

    prompts: list[list[int]]
    n: int
    max_tokens: int
    sampling: dict[str, Any]
    penalties: Penalties
    stops: list[str]
    streams: bool
    streams_usage: bool


def read_order(
    text: bytes, is_chat: bool, tokenizer: Tokenizer, vocabulary_size: int, context: int, defaults: dict[str, Any]
) -> Order:
    body = Body(text)
    max_tokens = body.number("max_tokens", 1, 2**31 - 1, defaults.get("max_tokens") or (context if is_chat else 16))
    order = Order(
        n=body.number("n", 1, MOST_ANSWERS, 1),
        max_tokens=body.number("max_completion_tokens", 1, 2**31 - 1, max_tokens),
        sampling=read_sampling(body, defaults),
        penalties=read_penalties(body, vocabulary_size),
        stops=read_stops(body),
        streams=body.take("stream", (bool,), "true or false", False),
        streams_usage=bool(body.take("stream_options", (dict,), "an object", {}).get("include_usage")),
        prompts=[chat_prompt(body, tokenizer)] if is_chat else completion_prompts(body, tokenizer),
    )
    body.refuse_the_rest()

    param = "messages" if is_chat else "prompt"
    for prompt in order.prompts:
        if len(prompt) >= context:
            message = f"the prompt has {len(prompt)} tokens, and the context of {context} must hold the answer too"
            raise RequestError(message, param, "context_length_exceeded")
        if not prompt or min(prompt) < 0 or max(prompt) >= vocabulary_size:
            raise RequestError(f"a prompt must have tokens, from 0 to {vocabulary_size - 1}", param)
    return order
