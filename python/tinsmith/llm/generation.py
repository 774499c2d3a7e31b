"""Drawing tokens from a model. The position and the prompt's length are symbolic, so two plans serve every step."""

from collections.abc import Iterator
from typing import Any

from .. import Tensor, TinyJit, Variable
from .model import Transformer

CHUNK = 256  # the most tokens of a prompt that are read at once


def sample(scores: Tensor, temperature: float, top_p: float) -> Tensor:
    """Draw one token, from among the likeliest ones that together reach the probability `top_p`."""
    if temperature == 0:
        return scores.argmax().reshape(1)
    return (scores / temperature).softmax().sample_top_p(top_p)


class Generator:
    """Continues prompts, in sequences of up to `capacity` tokens."""

    def __init__(self, model: Transformer, capacity: int, temperature: float = 0.0, top_p: float = 1.0) -> None:
        model.reserve(capacity)
        self.capacity, self.chunk = capacity, min(CHUNK, capacity)

        def next_token(tokens: Tensor, start: Any) -> Tensor:
            return sample(model(tokens, start), temperature, top_p).contiguous()

        self.step = TinyJit(next_token)

    def read_prompt(self, prompt: list[int]) -> Tensor:
        """Fill the cache, and return the token that follows."""
        for position in range(0, len(prompt), self.chunk):
            start = min(position, self.capacity - self.chunk)  # the last chunk may read some tokens again
            part = prompt[start : start + self.chunk]
            tokens = Tensor(part + [0] * (self.chunk - len(part)), dtype="int32")
            length = Variable("length", 1, self.chunk).bind(len(part))
            token = self.step(tokens[:length], Variable("start", 0, self.capacity - self.chunk).bind(start))
        return token

    def __call__(self, prompt: list[int]) -> Iterator[int]:
        """The tokens that follow `prompt`, until the capacity is reached."""
        if not 0 < len(prompt) < self.capacity:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and must have 1 to {self.capacity - 1}")
        token = self.read_prompt(prompt)
        for position in range(len(prompt), self.capacity - 1):
            yield int(token.item())
            token = self.step(token, Variable("position", 0, self.capacity - 1).bind(position))
        yield int(token.item())


def capacity_for(model: Transformer, tokens: int) -> int:
    """Room for `tokens`, if the model allows it. Whole chunks keep the kernels the same from one prompt to the next."""
    return min(-(-tokens // CHUNK) * CHUNK, model.config.context)
