"""Sessions of a language model, alone and in batches, and sampling."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from small_language_models import LLAMA, check_scores, small_model, some_tokens, their_scores, their_tokens

from tinsmith import Tensor, TinyJit, llm

STATUS = Path("/proc/self/status")


@pytest.fixture(scope="module")
def theirs():
    return small_model()


def convert(theirs):
    tensors = {name: Tensor(x.numpy()) for name, x in theirs.state_dict().items()}
    return llm.Model.from_tensors(theirs.config.to_dict(), tensors)


@pytest.fixture
def model(theirs):
    return convert(theirs)


def check(scores, theirs, tokens):
    assert_allclose(scores.numpy(), their_scores(theirs, tokens), atol=1e-3)


def test_a_prompt_in_pieces_of_any_length(model, theirs):
    check_scores(model, theirs, [1, 1, 300, 2, 31, 1, 7, 1, 168])


def test_two_sessions_keep_their_own_past(model, theirs):
    first, second = model.session(context=32), model.session(context=32)
    first.feed([3, 4, 5])
    second.feed([20, 21, 22, 23, 24])
    check(first.feed([6]), theirs, [3, 4, 5, 6])


@pytest.mark.parametrize(
    "kind, settings",
    [("llama", {}), ("mixtral", {"num_local_experts": 4, "sliding_window": 6})],
    ids=["dense", "mixed"],
)
def test_sessions_join_and_leave_a_batch(kind, settings):
    theirs = small_model(kind, LLAMA | settings)
    model, pasts = convert(theirs), [[] for _ in range(6)]
    sessions = [model.session() for _ in pasts]
    rounds = [{0: 30, 1: 1}, {1: 1, 0: 1}, {2: 9, 0: 1, 1: 1}, {0: 1, 2: 1, 3: 1}, {3: 1, 0: 1}]
    for seed, counts in enumerate(rounds + [dict.fromkeys(range(6), 1)]):
        new = [some_tokens(count, 10 * seed + number) for number, count in counts.items()]
        rows = model.feed([sessions[number] for number in counts], new)
        for row, number, tokens in zip(rows, counts, new, strict=True):
            pasts[number] += tokens
            check(row, theirs, pasts[number])


def test_a_shared_prefix_is_read_once(model, theirs):
    prefix = some_tokens(70)
    with model.session() as first:
        first.feed(prefix[:40])
        first.feed([*prefix[40:], 1])
    second, third, other = model.session(), model.session(), model.session()
    third.feed(prefix[:3])
    check(second.feed([*prefix, 2]), theirs, [*prefix, 2])
    check(third.feed(prefix[3:64]), theirs, prefix[:64])
    check(other.feed([9, *prefix[1:]]), theirs, [9, *prefix[1:]])
    assert [s.tokens_read for s in (first, second, third, other)] == [71, 71 - 64, 3 + 32, 70]

    third.rewind(40)  # into a page that it shares
    check(third.feed([5]), theirs, [*prefix[:40], 5])
    check(second.feed([3]), theirs, [*prefix, 2, 3])


def test_the_cache_grows_under_its_sessions_and_reuses_what_they_leave(model, theirs):
    pasts = [[number, 1] for number in range(140)]
    sessions = [model.session() for _ in pasts]
    for step in range(2):
        rows = model.feed(sessions, [past[step:][:1] for past in pasts])
    for number in 0, 70, 139:
        check(rows[number], theirs, pasts[number])
    del sessions[1:]
    for seed in range(20):
        check(model.session().feed(some_tokens(500, seed)), theirs, some_tokens(500, seed))
    check(sessions[0].feed([7]), theirs, [0, 1, 7])


@pytest.mark.skipif(not STATUS.exists(), reason="needs Linux's account of resident memory")
def test_the_cache_takes_little_more_memory_than_its_sessions_hold():
    def resident_megabytes():
        return int(re.search(r"RssAnon:\s+(\d+)", STATUS.read_text())[1]) / 1024

    wide = small_model("llama", LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 4, "head_dim": 256})
    tensors = {name: Tensor(x.numpy()) for name, x in wide.state_dict().items()}
    model = llm.Model.from_tensors(wide.config.to_dict(), tensors, device="CPU")
    model.session().feed(some_tokens(32))
    before = resident_megabytes()
    for first in 0, 130:  # sessions of one page, half a megabyte: just more than the cache starts with
        sessions = [model.session() for _ in range(130)]
        for seed, session in enumerate(sessions, first):
            session.feed(some_tokens(32, seed))
        del sessions, session
    assert resident_megabytes() - before < 1.7 * 65


def test_threads_share_a_model(model, theirs):
    prompts = [some_tokens(30, seed % 3) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: list(model.session().generate(prompt, max_tokens=5)), prompts))
    assert answers == [their_tokens(theirs, prompt, 5) for prompt in prompts]


def test_generation_fills_the_context(model, theirs):
    assert list(model.session(context=12).generate([5, 6, 7])) == their_tokens(theirs, [5, 6, 7], 9)


def test_a_feed_that_fails_changes_nothing(model, theirs):
    session, other = model.session(context=4), model.session()
    session.feed(np.array([3, 4]))
    for error, message, call in [
        (ValueError, "context of 4", lambda: session.feed([1, 2, 3])),
        (ValueError, "at least one", lambda: session.feed([])),
        (IndexError, "token 288", lambda: model.feed([session, other], [[1], [288]])),
        (IndexError, "token -1", lambda: session.feed([-1])),
        (ValueError, "twice", lambda: model.feed([session, session], [[1], [2]])),
        (ValueError, "another model", lambda: convert(theirs).feed([session], [[1]])),
        (ValueError, "rewind", lambda: session.rewind(3)),
        (ValueError, "1 to 512", lambda: model.session(context=513)),
        (RuntimeError, "inside a JIT", TinyJit(lambda: session.feed([1]))),
    ]:
        with pytest.raises(error, match=message):
            call()
    check(session.feed([5]), theirs, [3, 4, 5])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(model, settings):
    scores = 2 * torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    past = scores[0].topk(3).indices.tolist() * 2
    expected = scores
    for warp in [
        transformers.RepetitionPenaltyLogitsProcessor(float(settings.get("repetition_penalty", 1))),
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(settings.get("top_k", 40)),
        transformers.TopPLogitsWarper(settings.get("top_p", 1)),
        transformers.MinPLogitsWarper(settings.get("min_p", 0)),
    ]:
        expected = warp(torch.tensor([past]), expected)
    expected = expected[0].softmax(0).numpy()

    session, sampler, ours = model.session(), llm.Sampler(1.5, seed=0, **settings), Tensor(scores[0].numpy())
    session.feed(past)
    shares = np.bincount([sampler(ours, session) for _ in range(10000)], minlength=40) / 10000
    assert_allclose(shares, expected, atol=0.02)
    assert not shares[expected == 0].any()


def test_seeds_and_bad_settings():
    def draws(seed):
        sampler = llm.Sampler(1, seed=seed)
        return [sampler(Tensor.zeros(100)) for _ in range(20)]

    assert draws(1) == draws(1) != draws(2) and draws(None) != draws(None)
    assert llm.Sampler()(Tensor([1, -np.inf, 3, 3])) == 2
    assert llm.Sampler(1e30, top_k=1)(Tensor([1.0, 2, 4, 3])) == llm.Sampler(1e-30)(Tensor([1.0, 2, 4, 3])) == 2
    with pytest.raises(ValueError, match="NaN"):
        llm.Sampler()(Tensor([1, np.nan]))
    for name, value in {"temperature": -1, "top_k": -1, "top_p": 0, "min_p": 2, "repetition_penalty": 0}.items():
        with pytest.raises(ValueError, match=name[:5]):
            llm.Sampler(**{name: value})


def test_a_model_keeps_the_weights_that_it_was_given(theirs):
    tensors = {name: Tensor(x.numpy()) for name, x in theirs.state_dict().items()}
    model, tokens = llm.Model.from_tensors(theirs.config.to_dict(), tensors), some_tokens(70)
    model.session().feed(tokens)
    Tensor.realize(*(x.assign(x * 3) for x in tensors.values()))
    check(model.session().feed(tokens), theirs, tokens)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_draw_other_tokens_unless_there_is_a_seed():
    def draws_in_a_child(sampler):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, bytes(sampler(scores) for _ in range(8)))
            finally:
                os._exit(0)
        os.close(writer)
        os.waitpid(child, 0)
        with open(reader, "rb") as pipe:
            return pipe.read()

    scores = Tensor([0.0] * 256, device="CPU").realize()
    for seed, kinds in ((None, 2), (7, 1)):
        sampler = llm.Sampler(temperature=1, seed=seed)
        assert len({draws_in_a_child(sampler), draws_in_a_child(sampler)} - {b""}) == kinds
