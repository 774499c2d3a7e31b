"""Language models, from a Hugging Face name, a folder or a GGUF file. docs/language-models.md is the manual."""

from .locating import locate
from .model import Model, Sampler, Session, load
from .text import TextStream, Tokenizer, load_tokenizer

__all__ = ["Model", "Sampler", "Session", "TextStream", "Tokenizer", "load", "load_tokenizer", "locate"]
