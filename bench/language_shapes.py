"""Models with Llama 3's shapes and random weights, as GGUF files or drawn on a device."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

COMMON = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
COMMON |= {"max_position_embeddings": 131072, "rope_theta": 500000.0, "rms_norm_eps": 1e-5}
CONFIGS: dict[str, dict[str, Any]] = {
    "1B": COMMON
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": COMMON | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
# For each type: the values and the bytes of a block, and the float16 units that give its values a deviation near 0.02.
BLOCKS = {"Q8_0": (32, 34, {0: 3e-4}), "Q4_K": (256, 144, {0: 8e-5, 2: 6e-4}), "Q6_K": (256, 210, {208: 1.5e-5})}


def tensors_of(size: str, kind: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Names, shapes and types. Q4_K_M has Q6_K for the scores, and for two matrices in half of the layers."""
    config = CONFIGS[size]
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    usual, finer = ("Q4_K", "Q6_K") if kind == "Q4_K_M" else (kind, kind)
    tied = config.get("tie_word_embeddings", False)
    yield "model.embed_tokens.weight", (vocabulary, width), finer if tied else usual
    for layer in range(config["num_hidden_layers"]):
        mixed = finer if layer % 2 else usual
        for name, shape, own in [
            ("input_layernorm", (width,), "F32"),
            ("self_attn.q_proj", (width, width), usual),
            ("self_attn.k_proj", (width // 4, width), usual),
            ("self_attn.v_proj", (width // 4, width), mixed),
            ("self_attn.o_proj", (width, width), usual),
            ("post_attention_layernorm", (width,), "F32"),
            ("mlp.gate_proj", (hidden, width), usual),
            ("mlp.up_proj", (hidden, width), usual),
            ("mlp.down_proj", (width, hidden), mixed),
        ]:
            yield f"model.layers.{layer}.{name}.weight", shape, own
    yield "model.norm.weight", (width,), "F32"
    if not tied:
        yield "lm_head.weight", (vocabulary, width), finer


def bytes_for_a_token(size: str, kind: str) -> int:
    """The weights that decoding reads: all but a table of embeddings that does not score too."""
    blocks = BLOCKS | {"F32": (1, 4, {}), "BF16": (1, 2, {})}
    read = list(tensors_of(size, kind))[0 if CONFIGS[size].get("tie_word_embeddings") else 1 :]
    return sum(math.prod(shape) // blocks[own][0] * blocks[own][1] for _, shape, own in read)


def random_blocks(count: int, kind: str, random: np.random.Generator) -> np.ndarray:
    _, size, units = BLOCKS[kind]
    blocks = np.frombuffer(bytearray(random.bytes(count * size)), np.uint8).reshape(count, size)
    for place, unit in units.items():
        blocks[:, place : place + 2] = np.array([unit], np.float16).view(np.uint8)
    return blocks


def write_file(path: str, size: str, kind: str) -> None:
    import gguf

    config, random = CONFIGS[size], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape, own in tensors_of(size, kind):
        values = (
            np.ones(shape, np.float32)
            if own == "F32"
            else random_blocks(math.prod(shape) // BLOCKS[own][0], own, random).reshape(shape[0], -1)
        )
        writer.add_tensor(str(names.get_name(name, (".weight",))), values, raw_dtype=gguf.GGMLQuantizationType[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def on_device(size: str, kind: str) -> Any:
    """A model on the default device. Its quantized rows are drawn from a few thousand."""
    from tinsmith import Tensor, llm

    def draw(shape: tuple[int, ...], own: str) -> Tensor:
        if own in ("F32", "BF16"):
            return Tensor.ones(*shape) if own == "F32" else ((Tensor.rand(*shape) - 0.5) * 0.07).cast("bfloat16")
        if own not in stocks:
            stocks[own] = Tensor(random_blocks(4096, own, np.random.default_rng(0)))
        return stocks[own].embedding(Tensor.randint(shape[0], shape[1] // BLOCKS[own][0], high=4096)).flatten(1)

    stocks: dict[str, Tensor] = {}
    tensors = {name: draw(shape, own).contiguous().realize() for name, shape, own in tensors_of(size, kind)}
    types = {name: own for name, _, own in tensors_of(size, kind) if own in BLOCKS}
    return llm.Model.from_tensors(CONFIGS[size], tensors, types)
