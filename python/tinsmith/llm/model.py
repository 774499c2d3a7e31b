"""Models, sessions and samplers: handles on those of tinsmith/models/llm.h."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from .. import Tensor, _core
from ..dtype import DType
from .library import require_models_library
from .locating import locate

Tokens = Iterable[int] | Tensor


def _as_list(tokens: Tokens) -> list[int]:
    return list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)


def load(name_or_path: str | os.PathLike[str], dtype: DType | str | None = None, device: str | None = None) -> Model:
    """The model in a GGUF file or a folder, or the one of that name on Hugging Face.

    `dtype` is that of the activations and the cache. By default it follows from the weights and the device.
    """
    require_models_library()
    return Model(_core.llm_load(locate(name_or_path), dtype, device))


class Model:
    """A transformer's weights. Any number of sessions and threads may share it."""

    def __init__(self, handle: _core.Object) -> None:
        self._handle = handle
        self.context = _core.llm_context(handle)
        self.vocabulary_size = _core.llm_vocabulary_size(handle)

    @staticmethod
    def from_tensors(
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        types: Mapping[str, str] | None = None,
        dtype: DType | str | None = None,
        device: str | None = None,
    ) -> Model:
        """From the contents of a config.json, and tensors by Hugging Face's names. `types` names any quantized ones."""
        require_models_library()
        names, kinds = list(tensors), [(types or {}).get(name, "") for name in tensors]
        return Model(
            _core.llm_from_tensors(json.dumps(dict(config)), names, list(tensors.values()), kinds, dtype, device)
        )

    def session(self, context: int | None = None) -> Session:
        """An empty sequence of up to `context` tokens. Its cache takes memory as it fills."""
        return Session(self, context)

    def feed(self, sessions: Sequence[Session], tokens: Sequence[Tokens]) -> Tensor:
        """Give each session its tokens in one batch, and return a row of scores for each."""
        if any(session.model is not self for session in sessions):
            raise ValueError("feed: a session is of another model")
        lists = list(map(_as_list, tokens))
        handles = [session._handle for session in sessions]
        return _core.llm_feed_batch(handles, [token for own in lists for token in own], list(map(len, lists)))

    def ends_turn(self, token: int) -> bool:
        return _core.llm_ends_turn(self._handle, token)


class Session:
    """One sequence of tokens, with the cache of its keys and values."""

    def __init__(self, model: Model, context: int | None = None) -> None:
        self.model = model
        self._handle = _core.llm_session_new(model._handle, context)
        self.context = _core.llm_session_context(self._handle)

    def __len__(self) -> int:
        return _core.llm_session_length(self._handle)

    def __bool__(self) -> bool:
        return True

    @property
    def tokens_read(self) -> int:
        """How many tokens the model has read for this session, which leaves out those that it shared."""
        return _core.llm_session_tokens_read(self._handle)

    def feed(self, token_ids: Tokens) -> Tensor:
        """Append tokens, and return the scores of the next one."""
        return _core.llm_feed(self._handle, _as_list(token_ids))

    def generate(self, prompt: Tokens, sampler: Sampler | None = None, max_tokens: int | None = None) -> Iterator[int]:
        """Feed `prompt`, and then each token that follows, until one would end the turn or the context is full."""
        sampler, scores = sampler or Sampler(), self.feed(prompt)
        for _ in count() if max_tokens is None else range(max_tokens):
            if len(self) == self.context or self.model.ends_turn(token := sampler(scores, self)):
                return
            scores = self.feed([token])  # first, so that the session holds all that the caller has seen
            yield token

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        _core.llm_rewind(self._handle, length)

    def close(self) -> None:
        """Give up the cache now, and not when the session is collected."""
        self.rewind(0)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sampler:
    """Chooses tokens. The settings mean what they do in transformers; by default it takes the likeliest."""

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        require_models_library()
        self._handle = _core.llm_sampler_new(temperature, top_k, top_p, min_p, repetition_penalty, seed)

    def __call__(self, scores: Tensor, session: Session | None = None) -> int:
        """A token, by a vector of scores. The repetition penalty falls on the tokens of `session`."""
        return _core.llm_sample(self._handle, scores, session._handle if session else None)
