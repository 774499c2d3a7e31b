"""A decoder-only transformer with a cache of keys and values. Its weights go by their GGUF names."""

import re
from dataclasses import dataclass
from typing import Any

from .. import Tensor, _core

# The layers that each family has. A model with any other is of another kind, whatever its settings say.
SHARED_LAYERS = r"token_embd|output|output_norm|blk\.\d+\.(attn_norm|attn_output|ffn_norm|ffn_up|ffn_down)"
GPT2_LAYERS = r"position_embd|blk\.\d+\.attn_qkv"
LLAMA_LAYERS = r"blk\.\d+\.(attn_[qkv]|attn_[qk]_norm|ffn_gate)"
TABLES = r"rope_freqs\.weight|.*rotary_emb\.inv_freq|.*\.attn\.(masked_)?bias"  # which the settings already cover


@dataclass
class Weight:
    """A tensor as its file stores it. Values are widened or unpacked only inside the kernels that read them."""

    stored: Tensor
    quantization: str | None = None

    def values(self, rows: Tensor | None = None) -> Tensor:
        stored = self.stored if rows is None else self.stored.embedding(rows)
        return _core.dequantize(stored, self.quantization) if self.quantization else stored.float()


@dataclass
class Config:
    """What the weights' names and shapes do not tell."""

    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    epsilon: float
    frequencies: list[float] | None = None  # of the rotary positions; None for GPT-2, which learns its positions
    adjacent_pairs: bool = False  # whether a rotation pairs feature 2i with 2i + 1, and not i with i + half


class Transformer:
    def __init__(self, config: Config, weights: dict[str, Weight]) -> None:
        self.config, self.weights = config, weights
        self.is_gpt2 = config.frequencies is None
        self.capacity = 0
        known = rf"({SHARED_LAYERS}|{GPT2_LAYERS if self.is_gpt2 else LLAMA_LAYERS})\.(weight|bias)|{TABLES}"
        if unused := [name for name in weights if not re.fullmatch(known, name)]:
            raise ValueError(f"the model has {len(unused)} tensors that its architecture lacks, such as {unused[0]}")

    def reserve(self, capacity: int) -> None:
        """Make room for a sequence of `capacity` tokens."""
        config = self.config
        shape = (config.kv_heads, capacity, config.head_width)
        self.keys, self.values = (
            [Tensor.empty(shape, dtype="float32") for _ in range(config.layers)] for _ in range(2)
        )
        self.capacity = capacity
        if config.frequencies is not None:
            angles = Tensor.arange(capacity).reshape(-1, 1, 1) * Tensor(config.frequencies, dtype="float32")
            self.cosines, self.sines = angles.cos().contiguous().realize(), angles.sin().contiguous().realize()

    def weight(self, name: str, rows: Tensor | None = None) -> Tensor:
        if name not in self.weights:
            raise ValueError(f"the model has no tensor for {name}")
        return self.weights[name].values(rows)

    def add_bias(self, x: Tensor, name: str) -> Tensor:
        return x + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else x

    def linear(self, x: Tensor, name: str) -> Tensor:
        return self.add_bias(x @ self.weight(f"{name}.weight").T, name)

    def norm(self, x: Tensor, name: str) -> Tensor:
        epsilon = self.config.epsilon
        x = x.layernorm(eps=epsilon) if self.is_gpt2 else _core.nn_rms_norm(x, None, epsilon)
        return self.add_bias(x * self.weight(f"{name}.weight"), name)

    def rotate(self, x: Tensor, start: Any) -> Tensor:
        """Turn each pair of features of x (length, heads, width) by an angle that grows with the position."""
        if self.is_gpt2:
            return x
        positions = slice(start, start + x.shape[0])
        return x.rotary(self.cosines[positions], self.sines[positions], self.config.adjacent_pairs)

    def attend(self, x: Tensor, layer: int, start: Any) -> Tensor:
        config, name, length = self.config, f"blk.{layer}.attn", x.shape[0]
        parts = (
            self.linear(x, f"{name}_qkv").chunk(3, 1)
            if self.is_gpt2
            else [self.linear(x, f"{name}_{p}") for p in "qkv"]
        )
        query, key, value = (part.unflatten(1, (-1, config.head_width)) for part in parts)
        if f"{name}_q_norm.weight" in self.weights:
            query, key = self.norm(query, f"{name}_q_norm"), self.norm(key, f"{name}_k_norm")

        end = start + length
        self.keys[layer][:, start:end].assign(self.rotate(key, start).transpose(0, 1))
        self.values[layer][:, start:end].assign(value.transpose(0, 1))
        sees = (
            None
            if isinstance(length, int) and length == 1
            else Tensor.arange(end) <= Tensor.arange(length).unsqueeze(1) + start
        )
        mixed = (
            self.rotate(query, start)
            .transpose(0, 1)
            .scaled_dot_product_attention(self.keys[layer][:, :end], self.values[layer][:, :end], sees, enable_gqa=True)
        )
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{name}_output")

    def feed_forward(self, x: Tensor, name: str) -> Tensor:
        hidden = self.linear(x, f"{name}_up")
        hidden = hidden.gelu() if self.is_gpt2 else hidden * self.linear(x, f"{name}_gate").silu()
        return self.linear(hidden, f"{name}_down")

    def __call__(self, tokens: Tensor, start: Any) -> Tensor:
        """Read `tokens`, which follow `start` earlier ones, and score the next. Both counts may be symbolic."""
        length = tokens.shape[0]
        x = self.weight("token_embd.weight", tokens)
        if self.is_gpt2:
            x = x + self.weight("position_embd.weight", Tensor.arange(length) + start)
        for layer in range(self.config.layers):
            x = x + self.attend(self.norm(x, f"blk.{layer}.attn_norm"), layer, start)
            x = x + self.feed_forward(self.norm(x, f"blk.{layer}.ffn_norm"), f"blk.{layer}.ffn")
        last = self.norm(x[length - 1 : length].reshape(-1), "output_norm")
        return self.linear(last, "output" if "output.weight" in self.weights else "token_embd")
