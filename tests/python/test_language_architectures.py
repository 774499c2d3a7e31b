"""Each architecture of tinsmith.llm against `transformers`, from folders and from GGUF, and what loading refuses."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from small_language_models import (
    LLAMA,
    SIZES,
    check_scores,
    edit_json,
    small_model,
    some_tokens,
    their_scores,
    their_tokens,
    write_gguf,
)

from tinsmith import Tensor, llm

TRAINED = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
LLAMA3 = TRAINED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = TRAINED | {"rope_type": "yarn", "factor": 32.0, "beta_fast": 2.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.5], "long_factor": [1, 2, 5, 9]}
GEMMA = LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6, "final_logit_softcapping": 3.0}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
ARCHITECTURES = {
    "gpt2": {"num_attention_heads": 2},
    "llama": LLAMA | {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": LLAMA | {"sliding_window": 6},
    "mixtral": LLAMA | EXPERTS,
    "qwen2": LLAMA | {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": LLAMA | {"head_dim": 8},
    "qwen3_moe": LLAMA | EXPERTS | {"moe_intermediate_size": 96, "norm_topk_prob": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": LLAMA | {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 20},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_scores_from_a_sharded_folder_and_from_gguf(kind, tmp_path):
    theirs = small_model(kind, ARCHITECTURES[kind])
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    check_scores(llm.load(tmp_path), theirs)
    write_gguf(tmp_path / "model.gguf", theirs, "F32")
    check_scores(llm.load(tmp_path / "model.gguf"), theirs)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("qwen2", LLAMA | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        ("qwen3_moe", ARCHITECTURES["qwen3_moe"] | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 5, "layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", LLAMA | {"rope_parameters": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    ],
)
def test_settings_that_only_folders_have(kind, settings, tmp_path):
    theirs = small_model(kind, settings)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    check_scores(llm.load(tmp_path), theirs)


def test_the_text_of_a_gemma_that_also_sees(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA | {"final_logit_softcapping": None}, vision_config=vision
    )
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    theirs.save_pretrained(tmp_path)
    check_scores(llm.load(tmp_path), theirs, [20], atol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_quantized_weights(kind, tmp_path):
    theirs = small_model(kind, LLAMA | EXPERTS)
    write_gguf(tmp_path / "model.gguf", theirs, "Q8_0")
    stored = gguf.GGMLQuantizationType.Q8_0
    for name, matrix in theirs.named_parameters():
        if matrix.ndim > 1 and not name.endswith(".gate.weight"):
            matrix.data = torch.tensor(gguf.dequantize(gguf.quantize(matrix.data.numpy(), stored), stored))
    check_scores(llm.load(tmp_path / "model.gguf", "float32"), theirs)
    rounded = llm.load(tmp_path / "model.gguf").session()  # with int8 activations
    rounded.feed(some_tokens(20)[:19])
    assert np.corrcoef(rounded.feed(some_tokens(20)[19:]).numpy(), their_scores(theirs, some_tokens(20)))[0, 1] > 0.99


def test_a_model_of_tensors():
    theirs = small_model()
    tensors = {name: Tensor(x.numpy()) for name, x in theirs.state_dict().items()}
    check_scores(llm.Model.from_tensors(theirs.config.to_dict(), tensors), theirs)


def test_a_split_gguf_model(tmp_path):
    theirs = small_model()
    write_gguf(tmp_path / "model.gguf", theirs, "F32", split_max_tensors=10)
    check_scores(llm.load(tmp_path / "model-00002-of-00003.gguf"), theirs)


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_gguf_rotary_factor_with_no_type_is_linear(key, tmp_path):
    write_gguf(tmp_path / "model.gguf", small_model(), "F32", settings={f"llama.{key}": 4.0})
    theirs = small_model("llama", LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}})
    check_scores(llm.load(tmp_path / "model.gguf"), theirs)


def test_rotary_scaling_added_to_a_new_style_config_counts(tmp_path):
    small_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_scaling={"rope_type": "linear", "factor": 4.0})
    check_scores(llm.load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_folder_with_a_stale_index_no_context_and_only_a_head(tmp_path):
    theirs = small_model("llama", LLAMA | {"tie_word_embeddings": True})
    theirs.config.save_pretrained(tmp_path)
    safetensors.torch.save_model(theirs, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "gone.safetensors"}}))
    edit_json(tmp_path / "config.json", max_position_embeddings=None)
    ours = llm.load(tmp_path)
    assert ours.context == transformers.LlamaConfig().max_position_embeddings
    check_scores(ours, theirs)


def test_every_token_that_ends_a_turn(tmp_path):
    def turn_ends(path):
        return list(filter(llm.load(path).ends_turn, range(SIZES["vocab_size"])))

    small_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[5, 7])
    assert turn_ends(tmp_path) == [0, 5, 7]
    tokens = {"tokens": ["</s>", "<|im_start|>", "<|im_end|>", "<|done|>"], "eos_token_id": 0, "eom_token_id": 3}
    write_gguf(
        tmp_path / "m.gguf", small_model(), "F32", settings={f"tokenizer.ggml.{k}": x for k, x in tokens.items()}
    )
    assert turn_ends(tmp_path / "m.gguf") == [0, 2, 3]


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "falcon"}, "falcon"),
        ({"architectures": ["BitnetForCausalLM"]}, "BitnetForCausalLM"),
        ({"quantization_config": {"fmt": "e4m3"}}, "quantization_config"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1, 1]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"num_hidden_layers": 1}, r"layers\.1\."),
        ({"num_hidden_layers": 3}, r"no tensor for blk\.2\."),
    ],
)
def test_a_folders_setting_that_would_be_ignored_is_refused(change, named, tmp_path):
    small_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ValueError, match=named):
        llm.load(tmp_path)


@pytest.mark.parametrize("key, value", [("logit_scale", 0.5), ("attention.clamp_kqv", 8.0), ("expert_count", 4)])
def test_a_gguf_setting_that_would_be_ignored_is_refused(key, value, tmp_path):
    write_gguf(tmp_path / "model.gguf", small_model(), "F32", settings={f"llama.{key}": value})
    with pytest.raises(ValueError, match=key):
        llm.load(tmp_path / "model.gguf")


def test_tensors_that_would_give_nonsense_are_refused(tmp_path):
    model = small_model()
    model.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no lm_head"):
        llm.load(tmp_path)
    with pytest.raises(ValueError, match="name the folder"):
        llm.load(tmp_path / "model.safetensors")
    model.model.layers[1].mlp.ffn_layernorm = torch.nn.RMSNorm(96)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="ffn_layernorm"):
        llm.load(tmp_path)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models_give_the_same_50_tokens(name):
    try:
        folder = llm.locate(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode("The history of tin mining begins")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert list(llm.load(folder, "float32").session().generate(prompt, max_tokens=50)) == their_tokens(
        theirs, prompt, 50
    )


@pytest.mark.parametrize(
    "kind, settings, stray",
    [
        ("mistral", {"sliding_window": 8}, {"use_sliding_window": False}),
        ("mixtral", {"num_local_experts": 4}, {"norm_topk_prob": False}),
        ("gemma2", {"head_dim": 16, "sliding_window": 8}, {"sliding_window_pattern": 1, "layer_types": None}),
        ("gemma3_text", {"head_dim": 16}, {"attn_logit_softcapping": 0.5}),
        ("llama", {}, {"n_positions": 16, "n_head": 2, "max_time": float("inf"), "model_max_length": 10**30}),
    ],
)
def test_keys_that_an_architecture_does_not_read_change_nothing(kind, settings, stray, tmp_path):
    theirs = small_model(kind, LLAMA | settings)
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **stray)
    check_scores(llm.load(tmp_path), theirs, (20,))
