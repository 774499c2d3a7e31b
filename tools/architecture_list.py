"""Architectures from transformers, timm and diffusers in small configurations, with random weights and inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Inputs = dict[str, torch.Tensor]
BATCH, LENGTH, WIDTH, VOCABULARY, SIDE = 2, 12, 32, 96, 32


class Architecture(NamedTuple):
    package: str
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[], Inputs]


ARCHITECTURES: dict[str, Architecture] = {}

# Inputs.


def tokens(length: int = LENGTH) -> torch.Tensor:
    return torch.randint(5, VOCABULARY, (BATCH, length))


def padded_text() -> Inputs:
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])
    return {"input_ids": tokens(), "attention_mask": mask.long()}


def text() -> Inputs:
    inputs = padded_text()
    return inputs | {"labels": tokens().masked_fill(inputs["attention_mask"] == 0, -100)}


def image() -> Inputs:
    return {"pixel_values": torch.randn(BATCH, 3, SIDE, SIDE)}


def labelled_image() -> Inputs:
    return image() | {"labels": torch.randint(2, (BATCH,))}


def segmented_image() -> Inputs:
    return image() | {"labels": torch.randint(2, (BATCH, SIDE, SIDE))}


def captioned_image() -> Inputs:
    return image() | padded_text()


def spectrogram() -> Inputs:
    return {"input_features": torch.randn(BATCH, 8, 2 * LENGTH), "labels": tokens(5)}


def waveform() -> Inputs:
    return {"input_values": torch.randn(BATCH, 200)}


def transcribed_waveform() -> Inputs:
    return waveform() | {"labels": tokens(4)}


def latents(**conditions: tuple[int, ...]) -> Callable[[], Inputs]:
    """A timestep, and normal noise of each given shape."""
    return lambda: (
        {"timestep": torch.randint(1000, (BATCH,))}
        | {name: torch.randn(BATCH, *shape) for name, shape in conditions.items()}
    )


# transformers. Each configuration takes those of these sizes that it has a field for.

SMALL: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "d_ff", "d_inner", "ffn_dim", "hidden_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "patch_size", "num_mel_bins"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "eos_token_id", "decoder_start_token_id"], 2),
    "vocab_size": VOCABULARY,
    "image_size": SIDE,
    "sliding_window": 6,
    "initializer_range": WIDTH**-0.5,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "use_cache": False,
}


def small_fields(config: Any) -> dict[str, Any]:
    """Also turns dropout off, since eager PyTorch would draw other numbers."""
    fields = config.to_dict()
    rates = {name: 0.0 for name, value in fields.items() if "drop" in name and isinstance(value, float)}
    parts = {name: small_fields(getattr(config, name)) for name in config.sub_configs if name in TOWERS}
    return {name: value for name, value in SMALL.items() if name in fields} | rates | parts


TOWERS = ("text_config", "vision_config")


def from_transformers(class_name: str, fields: dict[str, Any]) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**small_fields(model_class.config_class()) | fields))


def transformer(name: str, class_name: str, inputs: Callable[[], Inputs] = text, **fields: Any) -> None:
    ARCHITECTURES[name] = Architecture("transformers", functools.partial(from_transformers, class_name, fields), inputs)


transformer("bert", "BertForMaskedLM")
transformer("roberta", "RobertaForMaskedLM")
transformer("albert", "AlbertForMaskedLM")
transformer("distilbert", "DistilBertForMaskedLM")
transformer("deberta-v2", "DebertaV2ForMaskedLM", relative_attention=True, pos_att_type=["c2p", "p2c"])
transformer("modernbert", "ModernBertForMaskedLM", num_hidden_layers=2, local_attention=4)
transformer("mpnet", "MPNetForMaskedLM")
transformer("longformer", "LongformerForMaskedLM", attention_window=4)
transformer("xlnet", "XLNetLMHeadModel")
transformer("gpt2", "GPT2LMHeadModel")
transformer("gpt-neox", "GPTNeoXForCausalLM")
transformer("gptj", "GPTJForCausalLM", rotary_dim=4)
transformer("opt", "OPTForCausalLM")
transformer("bloom", "BloomForCausalLM")
transformer("falcon", "FalconForCausalLM")
transformer("llama", "LlamaForCausalLM")
transformer("mistral", "MistralForCausalLM")
transformer("qwen3", "Qwen3ForCausalLM")
transformer("gemma2", "Gemma2ForCausalLM", num_hidden_layers=2)
transformer("phi3", "Phi3ForCausalLM")
transformer("mixtral", "MixtralForCausalLM", output_router_logits=True)
transformer("gpt-oss", "GptOssForCausalLM")
transformer(
    "deepseek-v3",
    "DeepseekV3ForCausalLM",
    first_k_dense_replace=0,
    num_key_value_heads=4,
    n_group=2,
    topk_group=1,
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
)
transformer("mamba", "MambaForCausalLM", state_size=4)
transformer("mamba2", "Mamba2ForCausalLM", num_heads=8, n_groups=1, state_size=4, chunk_size=8)
transformer("t5", "T5ForConditionalGeneration", decoder_start_token_id=0)
transformer("bart", "BartForConditionalGeneration")
transformer("vit", "ViTForImageClassification", labelled_image)
transformer("dinov2", "Dinov2ForImageClassification", labelled_image, image_size=48)
transformer("beit", "BeitForImageClassification", labelled_image, use_relative_position_bias=True)
transformer(
    "swin",
    "SwinForImageClassification",
    labelled_image,
    embed_dim=16,
    depths=[2, 1],
    num_heads=[2, 4],
    patch_size=4,
    window_size=4,
)
TWO_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
transformer("resnet", "ResNetForImageClassification", labelled_image, **TWO_STAGES)
transformer("convnext-v2", "ConvNextV2ForImageClassification", labelled_image, num_stages=2, **TWO_STAGES)
transformer(
    "segformer",
    "SegformerForSemanticSegmentation",
    segmented_image,
    num_encoder_blocks=2,
    num_attention_heads=[1, 2],
    sr_ratios=[2, 1],
    decoder_hidden_size=16,
    **TWO_STAGES,
)
transformer("clip", "CLIPModel", captioned_image)
transformer("siglip", "SiglipModel", captioned_image)
transformer("whisper", "WhisperForConditionalGeneration", spectrogram, max_source_positions=LENGTH)
WAVE_ENCODER = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "mask_time_prob": 0.0}
WAVE_ENCODER |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
transformer("wav2vec2", "Wav2Vec2ForCTC", transcribed_waveform, **WAVE_ENCODER)
transformer("wavlm", "WavLMModel", waveform, **WAVE_ENCODER)

# timm.


def from_timm(model_name: str, options: dict[str, Any]) -> torch.nn.Module:
    """From the name of a class, or of a function that makes a model."""
    import timm

    make = timm.model_entrypoint(model_name) if timm.is_model(model_name) else getattr(timm.models, model_name)
    model = make(num_classes=5, **options)
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-4:  # a branch that starts at zero would hide its values and gradients
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def image_model(name: str, model_name: str, side: int = SIDE, **options: Any) -> None:
    build = functools.partial(from_timm, model_name, options)
    ARCHITECTURES[name] = Architecture("timm", build, lambda: {"x": torch.randn(2 * BATCH, 3, side, side)})


image_model("efficientnet", "test_efficientnet", 64)
image_model("efficientnet-evonorm", "test_efficientnet_evos", 64)
image_model("byobnet", "test_byobnet", 64)
image_model("nfnet", "test_nfnet", 64)
image_model("convnext", "test_convnext")
image_model("mambaout", "test_mambaout")
image_model("mlp-mixer", "MlpMixer", img_size=SIDE, patch_size=8, num_blocks=1, embed_dim=WIDTH)
image_model("eva", "eva02_tiny_patch14_224", 28, img_size=28, depth=1, embed_dim=48)
image_model("cait", "cait_xxs24_224", img_size=SIDE, depth=1, depth_token_only=1, embed_dim=WIDTH)
image_model("xcit", "xcit_nano_12_p16_224", depth=1, cls_attn_layers=1, embed_dim=WIDTH)
image_model("poolformer", "MetaFormer", depths=[1, 1], dims=[16, 32])
image_model("densenet", "densenet121", block_config=(2, 1), growth_rate=8)

# diffusers.


def from_diffusers(class_name: str, options: dict[str, Any]) -> torch.nn.Module:
    import diffusers

    return getattr(diffusers, class_name)(**options)


def diffuser(name: str, class_name: str, inputs: Callable[[], Inputs], **options: Any) -> None:
    ARCHITECTURES[name] = Architecture("diffusers", functools.partial(from_diffusers, class_name, options), inputs)


def flux_inputs() -> Inputs:
    inputs = latents(hidden_states=(16, 4), encoder_hidden_states=(5, 16), pooled_projections=(16,))()
    positions = {"img_ids": torch.randint(4, (16, 3)).float(), "txt_ids": torch.zeros(5, 3)}
    return inputs | positions | {"timestep": torch.rand(BATCH)}


TWO_LEVELS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
ONE_BLOCK = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
JOINT = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
diffuser(
    "unet",
    "UNet2DConditionModel",
    latents(sample=(4, 8, 8), encoder_hidden_states=(5, 16)),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    mid_block_type=None,
    cross_attention_dim=16,
    attention_head_dim=2,
    **TWO_LEVELS,
)
diffuser(
    "vae",
    "AutoencoderKL",
    lambda: {"sample": torch.randn(BATCH, 3, 8, 8)},
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
    **TWO_LEVELS,
)
diffuser(
    "sd3",
    "SD3Transformer2DModel",
    latents(hidden_states=(4, 8, 8), encoder_hidden_states=(5, 16), pooled_projections=(16,)),
    sample_size=8,
    caption_projection_dim=16,
    **ONE_BLOCK | JOINT | {"num_layers": 2},
)
diffuser(
    "flux", "FluxTransformer2DModel", flux_inputs, num_single_layers=1, axes_dims_rope=(2, 2, 4), **ONE_BLOCK | JOINT
)
