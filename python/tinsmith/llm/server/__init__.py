"""A server with OpenAI's chat, completions and models endpoints. docs/server.md is the manual."""

from .app import Limits, make_app, serve

__all__ = ["Limits", "make_app", "serve"]
