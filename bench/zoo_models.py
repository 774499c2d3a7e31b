"""Some of transformers' own models, with random weights and inputs."""

from typing import Any

TEXT, PAIR, PIXELS, SEGMENTS, SPEECH, WAVE = "text", "pair", "pixels", "segments", "speech", "wave"
SMALL_LLAMA = dict(
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=6,
    num_attention_heads=8,
    num_key_value_heads=2,
    vocab_size=16000,
)
# The class, what differs from its default configuration, and the kind of input.
MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "bert": ("BertForMaskedLM", dict(num_hidden_layers=6), TEXT),
    "gpt2": ("GPT2LMHeadModel", dict(n_layer=6), TEXT),
    "llama": ("LlamaForCausalLM", SMALL_LLAMA, TEXT),
    "t5": ("T5ForConditionalGeneration", dict(decoder_start_token_id=0), PAIR),
    "vit": ("ViTForImageClassification", dict(num_hidden_layers=6), PIXELS),
    "resnet50": ("ResNetForImageClassification", {}, PIXELS),
    "convnext": ("ConvNextForImageClassification", {}, PIXELS),
    "mobilenet2": ("MobileNetV2ForImageClassification", {}, PIXELS),
    "swin": ("SwinForImageClassification", {}, PIXELS),
    "whisper": ("WhisperForConditionalGeneration", {}, SPEECH),
}
SHALLOW = dict(depths=[1, 1, 1, 1])
TWO_LAYERS = dict(hidden_size=768, num_attention_heads=12, intermediate_size=3072, num_hidden_layers=2)
DEBERTA = dict(relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"], vocab_size=16000)
LONGFORMER = dict(attention_window=128, max_position_embeddings=1026, vocab_size=16000)
REGNET = dict(groups_width=8, hidden_sizes=[64, 128, 320, 768])
EFFICIENTNET = dict(width_coefficient=1.0, depth_coefficient=0.5, hidden_dim=1280, image_size=224)
# Shallow models with kinds of layer that the ten lack. They run only when they are named.
FURTHER_MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "regnet": ("RegNetForImageClassification", REGNET | SHALLOW, PIXELS),  # narrow groups
    "efficientnet": ("EfficientNetForImageClassification", EFFICIENTNET, PIXELS),  # an oversized pool
    "bit": ("BitForImageClassification", SHALLOW, PIXELS),  # group norm
    "focalnet": ("FocalNetForImageClassification", SHALLOW, PIXELS),  # channels that are not aligned
    "segformer": ("SegformerForSemanticSegmentation", dict(num_labels=19) | SHALLOW, SEGMENTS),  # resizes
    "deberta": ("DebertaV2ForMaskedLM", DEBERTA | TWO_LAYERS, TEXT),  # gathered scores
    "longformer": ("LongformerForMaskedLM", LONGFORMER | TWO_LAYERS, TEXT),  # overlapping strided views
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", dict(mask_time_prob=0.0) | TWO_LAYERS, WAVE),  # weight norm
}


def make_inputs(kind: str, on_gpu: bool, trains: bool) -> dict[str, Any]:
    import torch

    batch, length = (16 if trains else 8, 512) if on_gpu else (4 if trains else 1, 128)
    if kind == PIXELS:
        batch *= 1 + on_gpu
        inputs = dict(pixel_values=torch.randn(batch, 3, 224, 224), labels=torch.randint(2, (batch,)))
    elif kind == SEGMENTS:
        batch = max(1, batch // 2)
        inputs = dict(pixel_values=torch.randn(batch, 3, 512, 512), labels=torch.randint(19, (batch, 512, 512)))
    elif kind == WAVE:
        inputs = dict(input_values=torch.randn(batch, 32000), labels=torch.randint(2, (batch,)))
    elif kind == SPEECH:
        batch = max(1, batch // 4)
        inputs = dict(input_features=torch.randn(batch, 80, 3000), labels=torch.randint(5, 1000, (batch, 48)))
    else:
        inputs = {name: torch.randint(5, 1000, (batch, length)) for name in ("input_ids", "labels")}
    if not trains:
        labels = inputs.pop("labels")
        if kind in (PAIR, SPEECH):
            inputs["decoder_input_ids"] = labels
    return inputs


def make(name: str, device: str, trains: bool) -> tuple[Any, dict[str, Any]]:
    """The model and its inputs. Dropout is off, so that answers can be compared."""
    import torch
    import transformers

    class_name, fields, kind = (MODELS | FURTHER_MODELS)[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**fields)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.use_cache = False
    torch.manual_seed(0)
    model = model_class(config).train(trains).to(device)
    inputs = {key: value.to(device) for key, value in make_inputs(kind, device == "cuda", trains).items()}

    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for layer in norms:  # a positive shift keeps a deep random network from amplifying rounding errors
        torch.nn.init.constant_(layer.weight, 0.5)
        torch.nn.init.constant_(layer.bias, 1)
    if norms and not trains:  # real statistics, or the values shrink to subnormals
        for layer in norms:
            layer.momentum = 1
        with torch.no_grad():
            model.train()(**inputs)
        model.eval()
    return model, inputs
