"""The commands that answer prompts, and the GPT-2 example, against `transformers` on small random models."""

import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from small_language_models import SIZES, edit_json, save_chat_model, small_model, their_tokens, write_gguf
from small_tokenizers import small_tokenizer

from tinsmith import _core, llm


class Chat:
    """A small chat model, in a folder and as `transformers` runs it."""

    def __init__(self, folder):
        self.folder, self.model = folder, save_chat_model(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def continuation(self, prompt, count):
        tokens = their_tokens(self.model, prompt, count)
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def answer(self, *turns, system=None, count=8):
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return self.continuation(self.tokenizer.apply_chat_template(messages, return_dict=False), count)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(tmp_path_factory.mktemp("chat"))


def run(*command, text=""):
    done = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


@pytest.fixture(params=["C", "Python"])
def generate(request, built):
    command = [built("tinsmith"), "generate"] if request.param == "C" else [sys.executable, "-m", "tinsmith.llm"]
    return lambda *arguments, **options: run(*command, *arguments, **options)


def test_an_answer_and_a_continuation(chat, generate):
    done = generate(chat.folder, "--max-tokens", 8, "{{ hi }}", "--system", "tin")
    assert done.stdout == chat.answer("{{ hi }}", system="tin") + "\n"
    assert "tokens/s" in done.stderr
    piped = generate(chat.folder, "-", "--raw", "--max-tokens", 8, text="\ufeffcafé\ncups\r\n")
    assert piped.stdout == chat.continuation(chat.tokenizer.encode("café\ncups"), 8) + "\n"


def test_an_answer_ends_before_a_stop_string(chat, generate):
    whole = chat.answer("hi", count=20)
    stop = next(
        whole[i : i + 2] for i in range(5, 99) if whole[i : i + 2].isprintable() and "\ufffd" not in whole[i : i + 2]
    )
    done = generate(chat.folder, "hi", "--max-tokens", 20, "--stop", "never said", f"--stop={stop}")
    assert done.stdout == whole[: whole.index(stop)] + "\n"


def test_an_answer_ends_at_any_token_that_ends_a_turn(generate, tmp_path):
    chat = Chat(tmp_path)
    tokens = their_tokens(chat.model, chat.tokenizer.encode("tin"), 6)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=None, added_tokens_decoder={})
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, tokens[5]])
    wanted = chat.tokenizer.decode(tokens[: tokens.index(tokens[5])])
    assert generate(tmp_path, "tin", "--raw").stdout == wanted + "\n"


def test_sampling_is_the_same_from_c_and_python(chat, built):
    def sampled(*options, command=None):
        command = command or [built("tinsmith"), "generate"]
        return run(*command, chat.folder, "hi", "--max-tokens", 8, "--temperature", 2, *options).stdout

    options = ["--top-k", 50, "--top-p", 0.9, "--min-p", 0.01, "--repetition-penalty", 1.3, "--seed"]
    assert (
        sampled(*options, 1, command=[sys.executable, "-m", "tinsmith.llm"])
        == sampled(*options, 1)
        != sampled(*options, 2)
    )
    assert sampled("--top-k", 1) == sampled("--top-p", 1e-6) == sampled("--min-p", 1) == chat.answer("hi") + "\n"


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        (["x y " * 64, "--context", 64], 1, "must have 1 to 63"),
        (["hi", "--top-p", 2], 2, "top_p"),
        (["hi", "--max-tokens", 0], 2, "--max-tokens"),
        (["hi", "--colour"], 2, "--colour"),
        (["hi", "--raw", "--system", "tin"], 1, "--system needs a chat template"),
    ],
)
def test_mistakes_are_named(chat, generate, arguments, status, message):
    done = generate(chat.folder, *arguments)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_a_missing_model_is_named(generate, tmp_path):
    done = generate(tmp_path / "absent.gguf", "hi")
    assert done.returncode == 1 and "absent.gguf" in done.stderr


def test_a_prompt_from_a_file_for_a_gguf_model(chat, built, tmp_path):
    write_gguf(tmp_path / "model.gguf", chat.model, "F32", chat.tokenizer, "gpt-2")
    (tmp_path / "prompt").write_text("tin cups\n")
    command = [built("tinsmith"), "generate", tmp_path / "model.gguf", "--max-tokens", 8, "--file"]
    assert run(*command, tmp_path / "prompt", "Read:").stdout == chat.answer("Read:\n\ntin cups") + "\n"
    assert "No such file" in run(*command, tmp_path / "absent").stderr


def test_a_chat_of_several_turns(chat, built):
    first = chat.answer("hi", system="tin")
    second = chat.answer("hi", first, "two\nlines", system="tin")
    done = run(built("tinsmith"), "chat", chat.folder, "--max-tokens", 8, "--system", "tin", text="hi\n\ntwo\\\nlines")
    assert (done.returncode, done.stdout) == (0, f"{first}\n{second}\n")


def test_a_chat_forgets_its_oldest_turns_when_the_context_is_full(chat, built):
    done = run(built("tinsmith"), "chat", chat.folder, "--max-tokens", 8, "--context", 48, text="hi\ntin cups\n")
    assert done.stdout == f"{chat.answer('hi')}\n{chat.answer('tin cups')}\n" and "forgotten" in done.stderr


def test_the_tokenizing_example(tmp_path):
    theirs, text = small_tokenizer(), "a naïve café\nsells tin cups\n"
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(text, "utf-8")
    example = Path(__file__).parents[2] / "examples/tokenize_text.py"
    run(sys.executable, example, tmp_path / "tokenizer.json", tmp_path / "text", tmp_path / "tokens")
    assert np.fromfile(tmp_path / "tokens", ">i4", offset=8).tolist() == theirs.encode(text).ids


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


def test_a_build_without_the_models_library_says_so(monkeypatch, tmp_path):
    monkeypatch.delattr(_core, "llm_load")
    for start in llm.load, llm.load_tokenizer, lambda _: llm.Sampler(), lambda _: llm.Model.from_tensors({}, {}):
        with pytest.raises(ImportError, match="no models library"):
            start(tmp_path)
