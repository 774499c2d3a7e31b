"""Language models need the models library, which a build may lack. `gguf_load` works without it."""

from .. import _core


def require_models_library() -> None:
    if not hasattr(_core, "llm_load"):
        raise ImportError(
            "this build of Tinsmith has no models library, which language models and tokenizers need: "
            "see docs/building.md"
        )
