"""Jinja, set up for chat templates as transformers sets it up."""

import json
import re
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes from the model's file

ESCAPE = "\udcff"  # what Tokenizer puts into the special tokens that a message spells
FAILURES = (TemplateError, TypeError, ArithmeticError, LookupError, RecursionError)


class Generation(Extension):
    """A block that marks the model's own words for training, and prints them as they are."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(
    x: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(x, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return "".join(json.dumps(c)[1:-1] if c > "~" and c != ESCAPE else c for c in text) if ensure_ascii else text


def printed(x: Any) -> Any:
    """A list or a dict prints its strings with repr, which would spell an escape out."""
    return str(x).replace(ascii(ESCAPE)[1:-1], ESCAPE) if isinstance(x, list | dict) else x


def replace(text: Any, old: Any, new: Any, count: int | None = None) -> str:
    """A deletion inside brackets leaves an escape, or "<|im_/thinkend|>" in a message would become a special token."""
    text, old, new, count = str(text), str(old), str(new), -1 if count is None else count
    if new or not old:
        return text.replace(old, new, count)
    parts, is_open = text.split(old, count), False
    for i, part in enumerate(parts[:-1]):
        if marks := re.findall(r"[<\[\]> \n]", part):
            is_open = marks[-1] in "<["
        parts[i] += ESCAPE * is_open
    return "".join(parts)


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        is_replace = isinstance(obj, str) and attribute == "replace"
        return partial(replace, obj) if is_replace else super().getattr(obj, attribute)


class ChatTemplate:
    def __init__(self, source: str) -> None:
        extensions: list[Any] = [Generation, "jinja2.ext.loopcontrols"]
        environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=printed)
        environment.filters |= {"tojson": to_json, "replace": replace, "string": lambda x: str(printed(x))}
        environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self.template = environment.from_string(source)
        except FAILURES as error:
            raise ValueError(f"the chat template failed: {error}") from None

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self.template.render(variables)
        except FAILURES as error:
            raise ValueError(f"the chat template failed: {error}") from None
