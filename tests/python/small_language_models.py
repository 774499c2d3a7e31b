"""Small random models of `transformers`, and their scores."""

import json
import runpy
from pathlib import Path

import torch
import transformers
from numpy.testing import assert_allclose
from small_tokenizers import CHATML, SPECIAL, save_folder, small_tokenizer

write_gguf = runpy.run_path(str(Path(__file__).parents[2] / "tools/write_gguf.py"))["write_gguf"]

SIZES = {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}


def small_model(kind="llama", settings=LLAMA):
    torch.manual_seed(0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(tokens | SIZES | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_chat_model(folder, context=512):
    """Its answers never end by themselves: a special token scores 0, far below the best of the others."""
    tokenizer = small_tokenizer()
    model = small_model("llama", LLAMA | {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": context})
    model.lm_head.weight.data[: len(SPECIAL)] = 0
    model.lm_head.weight.data[tokenizer.token_to_id("Ā")] = 0  # a zero byte, which C's messages cannot hold
    model.save_pretrained(folder)
    save_folder(folder, tokenizer, chat_template=CHATML)
    return model


def some_tokens(count, seed=0):
    return torch.randint(1, SIZES["vocab_size"], (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def their_scores(model, tokens):
    return model(torch.tensor([tokens])).logits[0, -1].float().numpy()


def their_tokens(model, prompt, count):
    model.generation_config = transformers.GenerationConfig()  # greedy, with no token that ends the answer
    return model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()


def check_scores(ours, theirs, lengths=(20, 1), atol=1e-3):
    """Feeds one session pieces of these lengths."""
    session, tokens = ours.session(), some_tokens(sum(lengths))
    for length in lengths:
        scores = session.feed(tokens[len(session) : len(session) + length])
        assert_allclose(scores.numpy(), their_scores(theirs, tokens[: len(session)]), atol=atol)


def edit_json(path, **changes):
    """None removes a key."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in settings.items() if x is not None or key not in changes}))
