"""The answers to one request, as OpenAI's objects or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from ..model import Sampler
from ..text import Tokenizer
from .batch import Answer, Piece
from .requests import Order, RequestError


class Reply:
    def __init__(self, order: Order, tokenizer: Tokenizer, model_name: str, is_chat: bool) -> None:
        self.order, self.is_chat = order, is_chat
        identifier = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.head = {"id": identifier, "created": int(time.time()), "model": model_name}
        self.pieces: asyncio.Queue[tuple[int, Piece] | None] = asyncio.Queue()
        # The answers must not refer back to this object, or only the cycle collector would free them.
        loop, put = asyncio.get_running_loop(), self.pieces.put_nowait

        def send(index: int, piece: Piece) -> None:
            loop.call_soon_threadsafe(put, (index, piece))

        def answer(index: int) -> Answer:
            prompt, seed = order.prompts[index // order.n], order.sampling.get("seed")
            reseeded: dict[str, Any] = {} if seed is None else {"seed": (seed + index % order.n) % 2**63}
            sampler = Sampler(**order.sampling | reseeded)
            stream = tokenizer.stream(prompt, order.stops)
            return Answer(prompt, order.max_tokens, sampler, order.penalties, stream, partial(send, index))

        try:
            self.answers = [answer(index) for index in range(len(order.prompts) * order.n)]
        except ValueError as error:
            raise RequestError(str(error)) from None

    def fail(self, message: str) -> None:
        self.pieces.put_nowait((0, Piece(message, "error")))

    def cancel(self) -> None:
        for answer in self.answers:
            answer.is_cancelled = True
        self.pieces.put_nowait(None)

    async def each_piece(self) -> AsyncIterator[tuple[int, Piece]]:
        unfinished = len(self.answers)
        while unfinished and (item := await self.pieces.get()):
            if item[1].reason == "error":
                raise RequestError(item[1].text, status=500)
            unfinished -= item[1].reason is not None
            yield item

    def usage(self) -> dict[str, int]:
        read, written = sum(map(len, self.order.prompts)), sum(len(answer.tokens) for answer in self.answers)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def choice(self, index: int, reason: str | None, text: str, key: str, **message: str) -> dict[str, Any]:
        content = {key: message} if self.is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    async def whole(self) -> dict[str, Any]:
        texts: list[list[str]] = [[] for _ in self.answers]
        reasons: dict[int, str | None] = {}
        async for index, piece in self.each_piece():
            texts[index].append(piece.text)
            reasons[index] = piece.reason
        choices = [
            self.choice(index, reasons.get(index), text, "message", role="assistant", content=text)
            for index, text in enumerate(map("".join, texts))
        ]
        kind = "chat.completion" if self.is_chat else "text_completion"
        return self.head | {"object": kind, "choices": choices, "usage": self.usage()}

    def chunk(self, *choices: dict[str, Any], **rest: Any) -> str:
        kind = "chat.completion.chunk" if self.is_chat else "text_completion"
        return f"data: {json.dumps(self.head | {'object': kind, 'choices': choices} | rest)}\n\n"

    async def events(self) -> AsyncIterator[str]:
        for index in range(len(self.answers) if self.is_chat else 0):
            yield self.chunk(self.choice(index, None, "", "delta", role="assistant", content=""))
        try:
            async for index, (text, reason) in self.each_piece():
                if text:
                    yield self.chunk(self.choice(index, None, text, "delta", content=text))
                if reason:
                    yield self.chunk(self.choice(index, reason, "", "delta"))
                await asyncio.sleep(0)  # with pieces waiting, the loop would not see that the client has gone
        except RequestError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
            return
        if self.order.streams_usage:
            yield self.chunk(usage=self.usage())
        yield "data: [DONE]\n\n"
