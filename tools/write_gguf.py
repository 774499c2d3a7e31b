"""Writes a Llama model of `transformers` as a GGUF file, so that tests and benchmarks need no second download."""

import json
from pathlib import Path
from typing import Any

import gguf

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


def write_gguf(path: Path, model: Any, kind: str, tokenizer: Any, pre_tokenizer: str) -> None:
    """Stores the matrices as `kind`, such as "Q8_0". `pre_tokenizer` is llama.cpp's name for how text is split."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_vocabulary(writer, tokenizer, pre_tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF puts the two features of a rotation side by side
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
