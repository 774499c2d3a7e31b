"""Builds a Transformer from a Hugging Face folder or a GGUF file."""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

from .. import _core
from ..nn.state import names_in
from .model import Config, Transformer, Weight

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")

# Parts of Hugging Face's names for tensors, and what GGUF calls them.
GGUF_NAMES = {
    r"^(model|transformer)\.": "",
    r"^(layers|h)\.": "blk.",
    r"^(embed_tokens|wte)\.": "token_embd.",
    r"^wpe\.": "position_embd.",
    r"^(norm|ln_f)\.": "output_norm.",
    r"^lm_head\.": "output.",
    r"input_layernorm|ln_1": "attn_norm",
    r"post_attention_layernorm|ln_2": "ffn_norm",
    r"self_attn\.o_proj|attn\.c_proj": "attn_output",
    r"self_attn\.([qkv])(?:_proj|(_norm))": r"attn_\1\2",
    r"attn\.c_attn": "attn_qkv",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.c_fc": "ffn_up",
    r"mlp\.c_proj": "ffn_down",
}


def locate(model: str) -> Path:
    """The file or folder called `model`, or else the folder of the Hugging Face model of that name, downloaded."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if path.suffix == ".gguf" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise FileNotFoundError(f"there is no file or folder {model}")
    from huggingface_hub import snapshot_download  # an optional extra

    wanted = ["config.json", "generation_config.json", "*token*.json", "chat_template.jinja", "model*.safetensors*"]
    return Path(snapshot_download(model, allow_patterns=wanted))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_weights(archive: Any) -> dict[str, Weight]:
    weights = {}
    for name in names_in(archive):
        kind = _core.archive_type(archive, name)
        get, quantization = (_core.archive_get_stored, kind) if kind[0] == "Q" else (_core.archive_get, None)
        weights[name] = Weight(get(archive, name).to(None).realize(), quantization)
    return weights


def rotary_frequencies(width: int, base: float) -> list[float]:
    return [base ** (-i / width) for i in range(0, width, 2)]


def stretch(frequency: float, rope: dict[str, Any]) -> float:
    """Slow a rotary frequency as the model was trained to, for a longer context."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("default", "none"):
        return frequency
    if kind == "linear":
        return frequency / rope["factor"]
    if kind != "llama3":
        raise ValueError(f"rotary scaling of type {kind} is not supported")
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    kept = min(1, max(0, (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])))
    return frequency * (kept + (1 - kept) / rope["factor"])


def require(settings: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    for name, values in allowed.items():
        if settings.get(name, values[0]) not in values:
            raise ValueError(f"{name} is {settings[name]}, and only these are supported: {', '.join(map(str, values))}")


def config_from_json(settings: dict[str, Any]) -> Config:
    require(settings, model_type=("gpt2", *LLAMA_FAMILY))
    if settings.get("quantization_config"):  # its weights would load, and mean nothing without their scales
        raise ValueError("a folder with a quantization_config is not supported; use a GGUF file of the model")
    if settings["model_type"] == "gpt2":
        require(settings, activation_function=("gelu_new", "gelu_pytorch_tanh"), scale_attn_weights=(True,))
        require(settings, scale_attn_by_inverse_layer_idx=(False,))
        heads, epsilon = settings["n_head"], settings["layer_norm_epsilon"]
        return Config(settings["n_layer"], heads, heads, settings["n_embd"] // heads, settings["n_positions"], epsilon)

    require(settings, hidden_act=("silu",))
    heads = settings["num_attention_heads"]
    width = settings.get("head_dim") or settings["hidden_size"] // heads
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    base = rope.get("rope_theta", settings.get("rope_theta", 10000))
    # Within one sliding window, attention is the plain kind.
    usual_window = 4096 if settings["model_type"] == "mistral" else None
    window = settings.get("use_sliding_window", True) and settings.get("sliding_window", usual_window)
    return Config(
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_width=width,
        context=min(settings["max_position_embeddings"], window or sys.maxsize),
        epsilon=settings["rms_norm_eps"],
        frequencies=[stretch(frequency, rope) for frequency in rotary_frequencies(width, base)],
    )


def from_folder(folder: Path) -> Transformer:
    settings = read_json(folder / "config.json")
    config = config_from_json(settings)
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    weights = {}
    for name, weight in read_weights(
        _core.archive_map(index if index.exists() and not whole.exists() else whole)
    ).items():
        if re.search(r"\.c_\w+\.weight$", name):  # GPT-2 stores its matrices as (inputs, outputs)
            weight.stored = weight.stored.T
        for pattern, replacement in GGUF_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = weight
    if settings.get("tie_word_embeddings") is False and "output.weight" not in weights:
        raise ValueError(f"{folder}: the model has no lm_head, so it cannot score tokens")
    if settings.get("tie_word_embeddings") is not False and "output.weight" in weights:
        weights.setdefault("token_embd.weight", weights["output.weight"])
    return Transformer(config, weights)


def from_gguf(archive: Any, metadata: dict[str, Any]) -> Transformer:
    architecture = metadata["general.architecture"]
    require({"architecture": architecture}, architecture=("gpt2", *LLAMA_FAMILY))
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    require(settings, expert_count=(0,))
    weights = read_weights(archive)

    heads = settings["attention.head_count"]
    width = settings.get("attention.key_length", settings["embedding_length"] // heads)
    config = Config(
        layers=settings["block_count"],
        heads=heads,
        kv_heads=settings.get("attention.head_count_kv", heads),
        head_width=width,
        context=settings["context_length"],
        epsilon=settings[
            "attention.layer_norm_epsilon" if architecture == "gpt2" else "attention.layer_norm_rms_epsilon"
        ],
        adjacent_pairs=architecture == "llama",
    )
    if architecture != "gpt2":
        require(settings, **{"rope.dimension_count": (width,)})
        factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1
        rope = {"type": settings.get("rope.scaling.type", "linear"), "factor": factor}
        divisors = weights["rope_freqs.weight"].values().tolist() if "rope_freqs.weight" in weights else [1] * width
        frequencies = rotary_frequencies(width, settings.get("rope.freq_base", 10000))
        config.frequencies = [stretch(frequency, rope) / divisor for frequency, divisor in zip(frequencies, divisors)]
    return Transformer(config, weights)


def load_model(path: Path) -> tuple[Transformer, dict[str, Any]]:
    """The model in a folder or a GGUF file, and the file's metadata."""
    try:
        if path.is_dir():
            return from_folder(path), {}
        archive = _core.archive_map(path)
        metadata = json.loads(_core.archive_metadata(archive))
        if "general.architecture" not in metadata:
            raise ValueError(f"{path} is not a GGUF model; for safetensors, name the folder that has config.json")
        return from_gguf(archive, metadata), metadata
    except KeyError as error:
        raise ValueError(f"{path}: the model's settings lack {error}") from None
