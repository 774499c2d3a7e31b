"""Between text and tokens. The tokenizer is C's; chat templates are rendered by Jinja, as transformers does."""

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from .. import _core
from .library import require_models_library
from .locating import locate

BARE, PLAIN, ESCAPED, SPECIAL = 1, 2, 4, 8  # tin_encode_flags


def as_tokens(tokens: Any) -> list[int]:
    return [operator.index(token) for token in (tokens.tolist() if hasattr(tokens, "tolist") else tokens)]


class TextStream:
    """The text of an answer, as its tokens come."""

    def __init__(self, handle: _core.Object) -> None:
        self._handle = handle

    def add(self, token: int) -> str:
        """The text that `token` adds. Part of a character waits until it is whole, as may a stop string's start."""
        return _core.text_stream_add(self._handle, token).decode()

    def flush(self) -> str:
        """The text that still waits, for an answer that is cut short."""
        return _core.text_stream_add(self._handle).decode()

    @property
    def stopped(self) -> bool:
        """Whether a stop string or the end of the turn has come."""
        return _core.text_stream_stopped(self._handle)


class Tokenizer:
    """A model's tokenizer and chat template. Threads may share one."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        require_models_library()
        self._handle = _core.tokenizer_load(path)
        self._source: str = _core.tokenizer_chat_template(self._handle).decode()

    def __len__(self) -> int:
        return _core.tokenizer_size(self._handle)

    @property
    def chat_template(self) -> str | None:
        return self._source or None

    def find(self, spelling: str) -> int | None:
        """The token that the vocabulary spells so, such as "<|im_end|>"."""
        token = _core.tokenizer_find(self._handle, os.fsdecode(spelling.encode()))
        return None if token < 0 else token

    def ends_turn(self, token: int) -> bool:
        return _core.tokenizer_ends_turn(self._handle, token)

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool | None = None) -> list[int]:
        """The tokens of `text`, within those that the model wants around it, such as <s> or [CLS] and [SEP].

        With `split_special_tokens`, special tokens that the text spells stay text. The default is the folder's.
        """
        flags = (0 if add_special_tokens else BARE) | (
            0 if split_special_tokens is None else PLAIN if split_special_tokens else SPECIAL
        )
        return _core.tokenizer_encode(self._handle, str.encode(text), flags)

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        return _core.tokenizer_decode(self._handle, as_tokens(tokens), skip_special_tokens).decode()

    def stream(self, prompt: Iterable[int] = (), stop: str | Iterable[str] = ()) -> TextStream:
        """A stream for the tokens that follow `prompt`. Its text ends before the first `stop` string."""
        stops = [os.fsdecode(each.encode()) for each in ([stop] if isinstance(stop, str) else stop)]
        return TextStream(_core.text_stream(self._handle, as_tokens(prompt), stops))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The tokens of a conversation, ready for the model's turn. Special tokens that it spells stay text.

        The template also sees `variables`, such as `tools` or `enable_thinking`.
        """
        if not self.chat_template:
            raise ValueError("the model has no chat template")
        if not messages:
            raise ValueError("a conversation needs a message")
        named = json.loads(os.fsencode(_core.tokenizer_named_tokens(self._handle)))
        given = self._escape({**variables, "messages": messages, "add_generation_prompt": add_generation_prompt})
        text = self._template.render({"tools": None, "documents": None, **named, **given})
        return _core.tokenizer_encode(self._handle, text.encode(errors="surrogateescape"), BARE | ESCAPED)

    @cached_property
    def _template(self) -> Any:
        from .template import ChatTemplate  # needs an optional extra

        return ChatTemplate(self._source)

    def _escape(self, value: Any, is_name: bool = False) -> Any:
        """Escapes every string in `value`. An escape is the byte 0xff, which Python holds as a lone surrogate."""
        if is_name and isinstance(value, str) and value.isascii() and value.isidentifier():
            return value  # a plain key, role or type stays as it is, for the template to compare
        if isinstance(value, str):
            return _core.tokenizer_escape(self._handle, value.encode()).decode(errors="surrogateescape")
        if isinstance(value, Mapping):
            return {self._escape(key, True): self._escape(item, key in ("role", "type")) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value


def load_tokenizer(name_or_path: "str | os.PathLike[str]") -> Tokenizer:
    """The tokenizer of a Hugging Face name, a folder, a tokenizer.json or a GGUF file. It needs no weights."""
    return Tokenizer(locate(name_or_path, weights=False))
