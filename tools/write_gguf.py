"""Writes a language model of `transformers` as a GGUF file, so that tests and benchmarks need no second download."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
WHOLE_TOKEN = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, pre_tokenizer: str) -> None:
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    whole = {token["id"]: WHOLE_TOKEN[token["special"]] for token in description["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([whole.get(number, gguf.TokenType.NORMAL) for number in range(len(tokenizer))])
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def add_rotary_settings(writer: gguf.GGUFWriter, model: Any, width: int) -> None:
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, base = rope["rope_type"], rope["rope_theta"]
    writer.add_rope_freq_base(base)
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "beta_fast" in rope:
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in "long", "short":
            writer.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))
    if kind == "llama3":
        plain = base ** -(np.arange(0, width, 2, dtype=np.float32) / width)
        writer.add_tensor("rope_freqs.weight", plain / model.model.rotary_emb.inv_freq.numpy())


def add_settings(writer: gguf.GGUFWriter, model: Any, width: int) -> None:
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    add_rotary_settings(writer, model, width)
    optional = {
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    }
    if config.model_type in ("mixtral", "qwen3_moe"):
        optional |= {"num_local_experts": writer.add_expert_count, "num_experts_per_tok": writer.add_expert_used_count}
    for name, add in optional.items():
        if getattr(config, name, None):
            add(getattr(config, name))


def tensors_of(model: Any, architecture: str, width: int) -> Iterator[tuple[str, np.ndarray]]:
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if architecture == "llama" and re.search(r"\.[qk]_proj\.", name):  # a rotation's two features go side by side
            values = values.reshape(len(values) // width, 2, width // 2, -1).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gpt2" and ".c_" in name:
            values = values.T
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        if found := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj", name):
            parts = found[2].split("_")
            for part, own in zip(parts, np.split(values, len(parts), axis=1)):
                yield f"blk.{found[1]}.ffn_{part}_exps.weight", own
        else:
            yield names.get_name(name, (".weight", ".bias")), values


def write_gguf(
    path: Path,
    model: Any,
    kind: str,
    tokenizer: Any = None,
    pre_tokenizer: str = "gpt-2",
    settings: dict[str, Any] | None = None,
    split_max_tensors: int = 0,
) -> None:
    """Stores the matrices as `kind`, such as "Q8_0". `pre_tokenizer` is llama.cpp's name for how text is split."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors)
    add_settings(writer, model, width)
    for key, value in (settings or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if tokenizer:
        add_vocabulary(writer, tokenizer, pre_tokenizer)
    for name, values in tensors_of(model, architecture, width):
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
