"""tinsmith.llm and the GPT-2 example against `transformers`, on small random models and, online, published ones."""

import struct
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose
from small_language_models import LLAMA, SIZES, edit_json, small_model, their_tokens, write_gguf

from tinsmith.llm import text
from tinsmith.llm.gguf import gguf_load

TEXT = "Hello, wörld! It's 2026: 日本語 and  two spaces.\n"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant:"


def small_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 3, SIZES["vocab_size"], show_progress=False, special_tokens=["<s>"])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<s>", chat_template=TEMPLATE)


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


def test_vocabulary_from_gguf(tmp_path):
    tokenizer = small_tokenizer()
    write_gguf(tmp_path / "model.gguf", small_model(), "F32", tokenizer, "gpt-2")
    assert text.from_gguf(gguf_load(tmp_path / "model.gguf")[0]).encode("<s>" + TEXT) == tokenizer.encode("<s>" + TEXT)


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


def run_llm(*arguments):
    return subprocess.run([sys.executable, "-m", "tinsmith.llm", *map(str, arguments)], capture_output=True, text=True)


def test_the_command(tmp_path):
    model, tokenizer = small_model("llama", LLAMA | {"max_position_embeddings": 64}), small_tokenizer()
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


def test_the_fine_tuning_example_matches_pytorch_and_resumes(tmp_path, built):
    model = small_model("gpt2", {"num_attention_heads": 1, "max_position_embeddings": 64})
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
