"""The routes, who may use them, and the socket."""

import asyncio
import hmac
import ipaddress
import json
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from .. import template  # noqa: F401  # a missing Jinja shows now, and not at the first request
from ..model import Model
from ..text import Tokenizer
from .batch import Batch
from .replies import Reply
from .requests import RequestError, read_order

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Limits:
    context: int | None = None  # of a prompt and its answer together; None is the model's own
    parallel: int = 16  # answers in the batch
    queue: int = 64  # answers that may wait for a place in it
    body_bytes: int = 4 << 20


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.detail, status=error.status_code)
    if not isinstance(error, RequestError):
        error = RequestError("the server failed; its log says why", status=500)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(error.body, error.status, headers)


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_access(request: Request, api_key: str | None, is_local: bool) -> None:
    if api_key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise RequestError("the API key is missing or wrong", code="invalid_api_key", status=401)
        return
    # With no key, any web page in the user's browser could send requests, or point its own name at loopback.
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin", "//localhost")
    if not is_loopback(origin) or (is_local and not is_loopback(f"//{host}")):
        raise RequestError(
            "to take requests for other names or from other sites, the server needs --api-key", status=403
        )


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        is_too_large = int(request.headers.get("content-length", 0)) > limit
        chunks = request.stream()
        while not is_too_large and (chunk := await anext(chunks, None)) is not None:
            body += chunk
            is_too_large = len(body) > limit
    except ClientDisconnect:
        raise RequestError("the body is cut short") from None
    if is_too_large:
        raise RequestError(f"the body is over the limit of {limit} bytes", code="request_too_large", status=413)
    return bytes(body)


class Service:
    def __init__(self, model: Model, tokenizer: Tokenizer, name: str, limits: Limits, defaults: dict[str, Any]) -> None:
        self.model, self.tokenizer, self.limits, self.defaults = model, tokenizer, limits, defaults
        self.name, self.created = name, int(time.time())
        self.batch = Batch(model, model.session(limits.context).context, limits.parallel, limits.queue)
        self.replies: dict[asyncio.Task[None], Reply] = {}  # by the task that waits for the client to go

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self.batch:
            yield

    def description(self) -> dict[str, Any]:
        details = {"created": self.created, "owned_by": "tinsmith", "max_model_len": self.batch.context}
        return {"id": self.name, "object": "model", **details}

    async def list_models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self.description()]})

    async def describe_model(self, request: Request) -> Response:
        if request.path_params["name"] != self.name:
            raise RequestError(f"the only model is {self.name}", "model", "model_not_found", 404)
        return json_response(self.description())

    async def health(self, _: Request) -> Response:
        return json_response(self.batch.counts())

    def cancel_on_disconnect(self, request: Request, reply: Reply) -> None:
        """ASGI also reports a disconnect once the response is complete, so this ends every reply."""

        async def watch() -> None:
            try:
                while (await request.receive())["type"] != "http.disconnect":
                    pass
            finally:
                reply.cancel()

        watcher = asyncio.create_task(watch())
        self.replies[watcher] = reply
        watcher.add_done_callback(self.replies.pop)

    async def complete(self, is_chat: bool, request: Request) -> Response:
        body, sizes = await read_body(request, self.limits.body_bytes), (self.model.vocabulary_size, self.batch.context)
        order = await run_in_threadpool(read_order, body, is_chat, self.tokenizer, *sizes, self.defaults)
        room = self.limits.parallel + self.limits.queue
        if len(order.prompts) * order.n > room:
            raise RequestError(f"a request may ask for up to {room} answers", "n")
        reply = Reply(order, self.tokenizer, self.name, is_chat)
        if not self.batch.submit(reply.answers):
            message = f"the queue is full: {self.limits.parallel} answers may run, and {self.limits.queue} wait"
            raise RequestError(message, code="queue_full", status=429)
        self.cancel_on_disconnect(request, reply)
        if not order.streams:
            return json_response(await reply.whole())
        return StreamingResponse(reply.events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def make_app(
    model: Model,
    tokenizer: Tokenizer,
    name: str,
    limits: Limits | None = None,
    api_key: str | None = None,
    defaults: dict[str, Any] | None = None,
    is_local: bool = True,
) -> Starlette:
    """An ASGI application. `defaults` has settings of a Sampler, and max_tokens, for requests that give none.

    While `is_local` and with no `api_key`, it answers only to loopback's names.
    """
    service = Service(model, tokenizer, name, limits or Limits(), defaults or {})

    def route(method: str, path: str, handle: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            check_access(request, api_key, is_local)
            return await handle(request)

        return Route(path, endpoint, methods=[method])

    routes = [
        route("POST", "/v1/chat/completions", partial(service.complete, True)),
        route("POST", "/v1/completions", partial(service.complete, False)),
        route("GET", "/v1/models", service.list_models),
        route("GET", "/v1/models/{name:path}", service.describe_model),
        route("GET", "/health", service.health),
    ]
    handlers: dict[Any, Any] = dict.fromkeys([RequestError, HTTPException, Exception], error_response)
    app = Starlette(routes=routes, exception_handlers=handlers, lifespan=service.lifespan)
    app.state.service = service
    return app


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """An answer can take minutes, so those under way end with an error, and are not waited for."""
        app: Any = self.config.app
        for reply in app.state.service.replies.values():
            reply.fail("the server is shutting down")
        await super().shutdown(sockets)


def serve(
    model: Model,
    tokenizer: Tokenizer,
    name: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    limits: Limits | None = None,
    api_key: str | None = None,
    defaults: dict[str, Any] | None = None,
) -> None:
    """Serves until it is interrupted. Port 0 takes any free one."""
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out at once
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        app = make_app(model, tokenizer, name, limits, api_key, defaults, is_loopback(url))
        if api_key is None and not is_loopback(url):
            print("with no --api-key, anyone who can reach this address can use the model", file=sys.stderr)
        print(f"serving {name} at {url}", file=sys.stderr, flush=True)
        Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])
