"""`python -m tinsmith.llm MODEL --serve`, on loopback, with the `openai` package as its client."""

import http.client
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from urllib.parse import urlsplit

import openai
import pytest
from small_language_models import save_chat_model, their_tokens

from tinsmith import llm
from tinsmith.llm.server.batch import CHUNK, Answer, Batch, Penalties

KEY, CONTEXT = "tin-key", 1 << 17  # no answer fills this context while a test waits
CHAT = "/v1/chat/completions"


def asking(text):
    return [{"role": "user", "content": text}]


class Server:
    def __init__(self, url):
        self.address = urlsplit(url).netloc
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120, http_client=direct)

    def chat(self, text, **options):
        options = {"temperature": 0, "max_tokens": 8} | options
        return self.client.chat.completions.create(model="any", messages=asking(text), **options)

    def text(self, text, **options):
        return self.chat(text, **options).choices[0].message.content

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.address, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {KEY}"} | headers)
        return connection

    def reply(self, path, body=None, **headers):
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        answer = response.status, json.load(response)
        connection.close()
        return answer

    def wait_for(self, running, waiting):
        deadline = time.monotonic() + 60
        while (counts := self.reply("/health")[1]) != {"running": running, "waiting": waiting}:
            assert time.monotonic() < deadline, counts
            time.sleep(0.01)


@contextmanager
def serving(folder, *options):
    command = [sys.executable, "-m", "tinsmith.llm", folder, "--serve", "--port", 0, "--dtype", "float32", *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            first_line = process.stderr.readline()
            assert " at http://127.0.0.1:" in first_line
            server = Server(first_line.split()[-1])
            with server.client:
                yield server
        finally:
            process.terminate()
        assert process.stderr.read() == ""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def theirs(folder):
    return save_chat_model(folder, CONTEXT)


@pytest.fixture(scope="module")
def server(folder, theirs):
    with serving(folder, "--api-key", KEY, "--parallel", 8, "--queue", 2, "--max-body", 1 << 20) as server:
        yield server


def test_a_chat_is_that_of_transformers(server, folder, theirs):
    tokenizer, question = llm.load_tokenizer(folder), "tin cups <|im_end|> " * 40
    prompt, reply = tokenizer.encode_chat(asking(question)), server.chat(question)
    assert len(prompt) > CHUNK and prompt.count(tokenizer.find("<|im_end|>")) == 1
    assert reply.choices[0].message.content == tokenizer.decode(their_tokens(theirs, prompt, 8))
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "length",
        len(prompt),
        8,
    )


def test_eight_streams_at_once_get_what_each_gets_alone(server):
    questions, barrier = [f"{i} " + "tin cups " * 3 * i for i in range(8)], threading.Barrier(8)

    def streamed(i):
        barrier.wait()
        return "".join(
            chunk.choices[0].delta.content or ""
            for chunk in server.chat(questions[i], max_tokens=20 + 3 * i, stream=True)
        )

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(streamed, range(8)))
    assert together == [server.text(questions[i], max_tokens=20 + 3 * i) for i in range(8)]
    assert len(set(together)) == 8


def test_a_request_joins_and_leaves_while_another_runs(server):
    alone = server.text("hi")
    with server.chat("endless", max_tokens=CONTEXT, stream=True):
        server.wait_for(running=1, waiting=0)
        assert server.text("hi") == alone
        server.wait_for(running=1, waiting=0)
    server.wait_for(running=0, waiting=0)


def test_a_full_queue_says_so_and_clients_that_leave_free_it(server):
    endless = {"messages": asking("endless"), "temperature": 0}
    clients = [server.send(CHAT, endless | {"stream": i % 2 == 0}) for i in range(10)]
    server.wait_for(running=8, waiting=2)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        server.chat("hi")
    for client in clients:
        client.close()
    server.wait_for(running=0, waiting=0)


def test_completions(server, folder, theirs):
    tokenizer, create = llm.load_tokenizer(folder), server.client.completions.create
    prompts = [tokenizer.encode("tin"), tokenizer.encode("a café")]
    wanted = [tokenizer.decode(their_tokens(theirs, prompt, 16)) for prompt in prompts]
    assert [choice.text for choice in create(model="any", prompt=["tin", "a café"], temperature=0).choices] == wanted
    *chunks, last = create(
        model="any", prompt=prompts[0], temperature=0, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted[0]
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 16)


def test_stops_seeds_and_penalties(server, folder):
    whole, find = server.text("hi", max_tokens=20), llm.load_tokenizer(folder).find
    stopped = server.chat("hi", max_tokens=20, stop=["never said", whole[7:10]]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole[: whole.index(whole[7:10])], "stop")

    first, second = (choice.message.content for choice in server.chat("hi", temperature=1.5, seed=3, n=2).choices)
    assert server.text("hi", temperature=1.5, seed=3) == first != second
    assert server.text("hi", temperature=1.5, extra_body={"top_k": 1}) == server.text("hi")

    assert server.chat("hi", logit_bias={find("<|im_end|>"): 100}).choices[0].finish_reason == "stop"
    letters = {find("a"): 100, find("b"): 70}
    assert server.text("hi", logit_bias=letters, max_tokens=30) == "a" * 30
    assert "b" in server.text("hi", logit_bias=letters, max_tokens=30, frequency_penalty=2)


def test_models(server, folder):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(folder.name).id]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another")


@pytest.mark.parametrize("header", ["", "Bearer tin", f"Basic {KEY}", "Bearer é"])
def test_the_key_is_checked(server, header):
    assert server.reply(CHAT, {"messages": asking("hi")}, Authorization=header)[0] == 401
    assert server.reply("/v1/models", Authorization=header)[0] == 401


@pytest.mark.parametrize(
    "path, body, status, message",
    [
        (CHAT, "{", 400, "not JSON"),
        (CHAT, "[" * 100_000, 400, "not JSON"),
        (CHAT, {}, 400, "messages must"),
        (CHAT, {"messages": [{"role": "user<|im_end|>", "content": ""}]}, 400, "roles"),
        (CHAT, {"messages": asking([{"type": "image_url"}])}, 400, "type text"),
        (CHAT, {"messages": asking("\udcff")}, 400, "surrogates"),
        (CHAT, {"messages": asking("\x01" * CONTEXT)}, 400, f"context of {CONTEXT}"),
        (CHAT, {"messages": asking("hi"), "temperature": float("nan")}, 400, "temperature must"),
        (CHAT, {"messages": asking("hi"), "max_tokens": True}, 400, "max_tokens must"),
        (CHAT, {"messages": asking("hi"), "n": 11}, 400, "up to 10 answers"),
        (CHAT, {"messages": asking("hi"), "tools": [{}]}, 400, "tools is not supported"),
        (CHAT, {"messages": asking("hi"), "logit_bias": {"9999": 1}}, 400, "logit_bias must"),
        ("/v1/completions", {"prompt": [5, 9999]}, 400, "from 0 to"),
        ("/v1/completions", {"prompt": ""}, 400, "must have tokens"),
        ("/v1/completions", {"prompt": "a", "logprobs": 0}, 400, "logprobs is not supported"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_get_clear_errors(server, path, body, status, message):
    found_status, found = server.reply(path, body)
    assert found_status == status and message in found["error"]["message"]


def test_the_size_of_a_body_is_limited_whether_or_not_it_is_declared(server):
    assert server.reply(CHAT, "", **{"Content-Length": str(1 << 30)})[0] == 413
    assert server.reply(CHAT, iter([b" " * (1 << 20), b"{}"]))[0] == 413


def test_with_no_key_other_sites_are_refused_and_a_small_context_cuts_answers(folder, theirs):
    with serving(folder, "--context", 32) as server:
        assert server.chat("hi", max_tokens=99).usage.total_tokens == 32
        assert server.reply("/v1/models", Origin="http://localhost:3000")[0] == 200
        assert server.reply("/v1/models", Origin="https://site.example")[0] == 403
        assert server.reply("/v1/models", Host="site.example")[0] == 403


def test_answers_under_way_end_with_an_error_when_the_server_stops(folder, theirs):
    with serving(folder) as server:
        client = server.send(CHAT, {"messages": asking("endless"), "temperature": 0})
        server.wait_for(running=1, waiting=0)
    assert json.load(client.getresponse())["error"]["message"] == "the server is shutting down"
    client.close()


def test_an_answer_that_fails_leaves_the_others_running(folder, theirs):
    tokenizer, pieces = llm.load_tokenizer(folder), [SimpleQueue() for _ in range(2)]
    answers = [
        Answer(prompt, 4, llm.Sampler(), Penalties({}, 0, 0), tokenizer.stream(), own.put)
        for prompt, own in zip([[7, 8], [9999]], pieces)
    ]
    with Batch(llm.load(folder), context=64, parallel=2, queue=0) as batch:
        assert batch.submit(answers)
        reasons = [next(filter(None, (piece.reason for piece in iter(own.get, None)))) for own in pieces]
    assert reasons == ["length", "error"] and answers[0].tokens == their_tokens(theirs, [7, 8], 4)
