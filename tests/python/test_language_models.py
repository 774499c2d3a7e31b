"""tinsmith.llm and the GPT-2 example against `transformers`, on small random models and, online, published ones."""

import json
import runpy
import struct
import subprocess
import sys
from itertools import islice
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose

from tinsmith import Tensor
from tinsmith.llm import generation, text
from tinsmith.llm.loading import config_from_json, from_gguf, load_model, locate
from tinsmith.nn.state import load_archive

ROOT = Path(__file__).parents[2]
write_gguf = runpy.run_path(str(ROOT / "tools/write_gguf.py"))["write_gguf"]

TEXT = "Hello, wörld! It's 2026: 日本語 and  two spaces.\n"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant:"
SIZES = {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 64}
LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
STRETCHED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
SETTINGS = {
    "gpt2": {"num_attention_heads": 1},
    "llama": LLAMA | {"rope_parameters": STRETCHED | {"original_max_position_embeddings": 32}},
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 8},
}


def small_model(kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def small_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 3, SIZES["vocab_size"], show_progress=False, special_tokens=["<s>"])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<s>", chat_template=TEMPLATE)


def their_tokens(model, prompt, count):
    model.generation_config = transformers.GenerationConfig()  # greedy, with no token that ends the answer
    return model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


def our_tokens(path, prompt, count):
    model = load_model(path)[0]
    generator = generation.Generator(model, generation.capacity_for(model, len(prompt) + count))
    return list(islice(generator(prompt), count))


@pytest.mark.parametrize("kind", SETTINGS)
def test_greedy_tokens_from_a_sharded_folder(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "CHUNK", 4)
    model, prompt = small_model(kind, SETTINGS[kind]), list(range(5, 19))
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert our_tokens(tmp_path, prompt, 12) == their_tokens(model, prompt, 12)


def test_all_of_a_context_that_is_not_whole_chunks_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "CHUNK", 24)
    model, prompt = small_model("llama", LLAMA), list(range(5, 60))
    model.save_pretrained(tmp_path)
    assert our_tokens(tmp_path, prompt, 99) == their_tokens(model, prompt, 9)


def test_folders_that_would_give_nonsense_are_refused(tmp_path):
    model = small_model("llama", LLAMA)
    model.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no lm_head"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="name the folder"):
        load_model(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": {"fmt": "e4m3"}}))
    with pytest.raises(ValueError, match="quantization_config"):
        load_model(tmp_path)


def test_a_saved_tokenizer_neither_cuts_nor_pads_the_prompt(tmp_path):
    tokenizer = small_tokenizer().backend_tokenizer
    whole = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=99)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert text.from_folder(tmp_path).encode(TEXT) == whole
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="tokenizer.json"):
        text.from_folder(tmp_path)


@pytest.mark.parametrize("key", ["llama.rope.scaling.factor", "llama.rope.scale_linear"])
def test_a_gguf_rotary_factor_with_no_type_is_linear(key, tmp_path):
    write_gguf(tmp_path / "model.gguf", small_model("llama", LLAMA), "F32", small_tokenizer(), "gpt-2")
    plain, metadata = load_model(tmp_path / "model.gguf")
    scaled = from_gguf(load_archive(tmp_path / "model.gguf"), metadata | {key: 4.0})
    assert_allclose(scaled.config.frequencies, np.array(plain.config.frequencies) / 4)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_scores_and_vocabulary_from_gguf(kind, tmp_path):
    theirs, tokenizer = small_model("llama", LLAMA), small_tokenizer()
    write_gguf(tmp_path / "model.gguf", theirs, kind, tokenizer, "gpt-2")
    stored = gguf.GGMLQuantizationType[kind]
    for matrix in (parameter for parameter in theirs.parameters() if parameter.ndim == 2):
        matrix.data = torch.tensor(gguf.dequantize(gguf.quantize(matrix.data.numpy(), stored), stored))
    ours, metadata = load_model(tmp_path / "model.gguf")
    prompt = text.from_gguf(metadata).encode("<s>" + TEXT)
    assert prompt == tokenizer.encode("<s>" + TEXT)
    ours.reserve(64)
    assert_allclose(ours(Tensor(prompt), 0).numpy(), theirs(torch.tensor([prompt])).logits[0, -1].detach(), atol=1e-4)


def test_sentencepiece_merges_by_score_and_streams_whole_characters():
    tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    settings = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0] * 7 + [-3, -1, -2],
        "token_type": [3],
        "bos_token_id": 0,
    }
    vocabulary = text.from_gguf({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    assert [tokens[number] for number in vocabulary.encode("abc é")] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert list(vocabulary.stream([0, 4], [9] + [1, 2] * 4 + [5])) == [" a", "é", "é", "é", "é", "b"]


def test_sampling_keeps_to_the_nucleus():
    Tensor.manual_seed(0)
    scores = Tensor([0.1, 0.5, 0.05, 0.35]).log().realize()
    drawn = [generation.sample(scores, 1.0, 0.8).item() for _ in range(200)]
    assert_allclose(np.bincount(drawn, minlength=4) / 200, [0, 0.59, 0, 0.41], atol=0.1)
    assert set(drawn) == {1, 3}


def run_llm(*arguments):
    return subprocess.run([sys.executable, "-m", "tinsmith.llm", *map(str, arguments)], capture_output=True, text=True)


def test_the_command(tmp_path):
    model, tokenizer = small_model("llama", LLAMA), small_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompt = tokenizer.encode("<s>user: {{ hi }}\n<s>assistant:")
    done = run_llm(tmp_path, "{{ hi }}", "--max-tokens", 8)
    assert done.stdout == tokenizer.decode(their_tokens(model, prompt, 8)) + "\n"
    assert "tokens/s" in done.stderr

    sampled = [run_llm(tmp_path, "hi", "--temperature", 2, "--top-p", 0.9, "--seed", seed).stdout for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert "must have 1 to 63" in run_llm(tmp_path, "x y " * 64).stderr
    assert "no file or folder" in run_llm(tmp_path / "absent.gguf", "hi").stderr


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models_give_the_same_50_tokens(name):
    try:
        folder = locate(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompt = text.from_folder(folder).encode("The history of tin mining begins")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert our_tokens(folder, prompt, 50) == their_tokens(theirs, prompt, 50)


def test_the_fine_tuning_example_matches_pytorch_and_resumes(tmp_path, built):
    model = small_model("gpt2", SETTINGS["gpt2"])
    model.save_pretrained(tmp_path)

    def losses(tokens, checkpoint, steps):
        (tmp_path / "tokens").write_bytes(b"\0\0\x0c\x01" + struct.pack(f">I{len(tokens)}i", len(tokens), *tokens))
        command = [built("finetune_gpt2"), "model.safetensors", "tokens", checkpoint, str(steps)]
        lines = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        return [float(line.split()[-1]) for line in lines]

    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=500).tolist()
    assert_allclose(losses(tokens, "parts", 2) + losses(tokens, "parts", 5), losses(tokens, "whole", 5), rtol=1e-5)

    window, optimizer = torch.tensor(tokens[:65]), torch.optim.AdamW(model.parameters(), 1e-4)  # the only one to draw
    for loss in losses(tokens[:65], "window", 3):
        expected = torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0], window[1:])
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()


def edit_json(path, **changes):
    """None removes a key."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in settings.items() if x is not None or key not in changes}))


def test_rotary_scaling_added_to_a_new_style_config_counts(tmp_path):
    small_model("llama", LLAMA).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_scaling={"rope_type": "linear", "factor": 4.0})
    theirs, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), list(range(3, 23))
    assert our_tokens(tmp_path, prompt, 8) == their_tokens(theirs, prompt, 8)


def test_mistrals_window_is_that_of_transformers_unless_it_is_given():
    settings = transformers.MistralConfig().to_dict()
    window = settings.pop("sliding_window")
    assert config_from_json(settings).context == window < config_from_json(settings | {"sliding_window": None}).context


def test_a_tensor_that_the_architecture_does_not_use_is_refused(tmp_path):
    model = small_model("llama", LLAMA)
    model.model.layers[1].mlp.ffn_layernorm = torch.nn.RMSNorm(96)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="ffn_layernorm"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools is not none or documents is not none %}Hello{% endif %}{{ messages[0].content }}",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=1) }}",
        "It{% generation %}{{ messages[0].content }}{% endgeneration %}{{ pad_token }}{{ eos_token }}",
    ],
)
@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_chat_templates_see_what_transformers_gives_them(tmp_path, template, file):
    tokenizer, messages = small_tokenizer(), [{"role": "user", "content": "wörld <3 & two"}]
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text("{}")
    edit_json(tmp_path / "tokenizer_config.json", eos_token=None)
    edit_json(tmp_path / file, pad_token="<s>", eos_token="<s>")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert text.from_folder(tmp_path).encode_chat(messages) == theirs.apply_chat_template(messages, return_dict=False)


def test_a_token_that_only_the_tokenizers_settings_list_is_one_token(tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    added = {0: {"content": "<s>", "special": True}, len(tokenizer): {"content": "<|turn|>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    assert text.from_folder(tmp_path).encode("<|turn|>") == [len(tokenizer)]


def byte_level_vocabulary(kind, *extra_tokens, **settings):
    tokens = [*extra_tokens, *tokenizers.pre_tokenizers.ByteLevel.alphabet()]
    settings |= {"model": "gpt2", "pre": kind, "tokens": tokens, "merges": []}
    return text.from_gguf({f"tokenizer.ggml.{key}": value for key, value in settings.items()})


def test_a_gguf_model_stops_at_every_token_that_ends_a_turn():
    tokens = ["</s>", "<|im_start|>", "<|im_end|>", "<|done|>", "<|eot_id|>"]
    assert byte_level_vocabulary("gpt-2", *tokens, eos_token_id=0, eom_token_id=3).stop_tokens == {0, 2, 3, 4}


@pytest.mark.parametrize(
    "kind, words",
    [
        ("gpt-2", "It 's Ġ12345 Ġ(+ x )"),
        ("default", "It ' s Ġ 123 45 Ġ (+ x )"),
        ("smollm", "It 's Ġ 1 2 3 4 5 Ġ(+ x )"),
        ("deepseek-r1-qwen", "It 's Ġ 1 2 3 4 5 Ġ(+ x )"),
    ],
)
def test_each_kind_of_gguf_tokenizer_cuts_its_own_words(kind, words):
    cut = byte_level_vocabulary(kind).tokenizer.pre_tokenizer.pre_tokenize_str("It's 12345 (+x)")
    assert [word for word, _ in cut] == words.split()


def test_qwens_gguf_tokenizer_composes_accents():
    vocabulary = byte_level_vocabulary("qwen2")
    assert vocabulary.encode("cafe\u0301") == vocabulary.encode("caf\u00e9")
