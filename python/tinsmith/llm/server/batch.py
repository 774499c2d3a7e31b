"""Continuous batching: one thread feeds all running answers together, and they join and leave between its steps."""

import logging
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ... import Tensor
from ..model import Model, Sampler, Session
from ..text import TextStream

CHUNK = 256  # the most tokens of one prompt in a step, so that a long one does not stall the answers beside it


class Piece(NamedTuple):
    """Some text of an answer. The last piece has a reason: "stop", "length", or "error" with a message for its text."""

    text: str
    reason: str | None = None


@dataclass
class Penalties:
    """What OpenAI adds to the scores: a bias for some tokens, less a penalty for each that the answer has had."""

    bias: dict[int, float]
    presence: float
    frequency: float


@dataclass(eq=False)
class Answer:
    """One answer to one prompt. Only `is_cancelled` may be set from outside once it has been submitted."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    penalties: Penalties
    stream: TextStream
    send: Callable[[Piece], None]  # is called on the batch's thread
    is_cancelled: bool = False
    tokens: list[int] = field(default_factory=list)


class Running:
    """An answer that has a session."""

    def __init__(self, answer: Answer, session: Session) -> None:
        self.answer, self.session, self.is_done = answer, session, False
        penalties, self.offsets = answer.penalties, array("f")
        if penalties.bias or penalties.presence or penalties.frequency:
            self.offsets = array("f", [0]) * session.model.vocabulary_size
        for token, bias in penalties.bias.items():
            self.offsets[token] = bias

    def is_reading(self) -> bool:
        return len(self.session) < len(self.answer.prompt)

    def next_tokens(self) -> list[int]:
        start = len(self.session)
        return self.answer.prompt[start : start + CHUNK] or self.answer.tokens[-1:]

    def draw(self, scores: Tensor) -> int:
        answer = self.answer
        if not self.offsets:
            return answer.sampler(scores, self.session)
        offsets = Tensor(self.offsets.tobytes(), device=scores.device).bitcast("float32")
        token = answer.sampler(scores + offsets, self.session)
        self.offsets[token] -= answer.penalties.frequency + answer.penalties.presence * (token not in answer.tokens)
        return token

    def advance(self, scores: Tensor) -> None:
        answer, token = self.answer, self.draw(scores)
        answer.tokens.append(token)
        has_ended = self.session.model.ends_turn(token)
        text = "" if has_ended else answer.stream.add(token)
        is_full = len(answer.tokens) == answer.max_tokens or len(self.session) + 1 == self.session.context
        if has_ended or is_full or answer.stream.stopped:
            text += answer.stream.flush()
            self.finish(Piece(text, "stop" if has_ended or answer.stream.stopped else "length"))
        elif text:
            answer.send(Piece(text))

    def finish(self, piece: Piece) -> None:
        self.is_done = True
        self.answer.send(piece)


def failure(error: Exception) -> Piece:
    logging.getLogger(__package__).error("an answer failed", exc_info=error)
    return Piece(str(error), "error")


class Batch:
    """Runs up to `parallel` answers at once, while up to `queue` more wait, first come first served."""

    def __init__(self, model: Model, context: int, parallel: int, queue: int) -> None:
        self.model, self.context, self.parallel, self.queue = model, context, parallel, queue
        self._changed = threading.Condition()  # guards the next three; only the thread changes `_running`
        self._waiting: deque[Answer] = deque()
        self._running: list[Running] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="tinsmith-batch", daemon=True)

    def __enter__(self) -> "Batch":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def counts(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self._running), "waiting": len(self._waiting)}

    def submit(self, answers: Sequence[Answer]) -> bool:
        """Takes all of them, or if there is no room none."""
        with self._changed:
            self._waiting = deque(answer for answer in self._waiting if not answer.is_cancelled)
            running = sum(not (each.is_done or each.answer.is_cancelled) for each in self._running)
            if running + len(self._waiting) + len(answers) > self.parallel + self.queue:
                return False
            self._waiting.extend(answers)
            self._changed.notify()
            return True

    def _work(self) -> None:
        while self._regroup():
            reading = [each for each in self._running if each.is_reading()]
            # One prompt at a time: the first is answered sooner, and the next shares what they have in common.
            self._step([each for each in self._running if each not in reading[1:]])

    def _regroup(self) -> bool:
        """Lets answers leave and join, and waits for work. False once the batch is closed."""
        with self._changed:
            for leaving in [each for each in self._running if each.is_done or each.answer.is_cancelled]:
                leaving.session.close()
                self._running.remove(leaving)
            self._changed.wait_for(lambda: self._running or self._waiting or self._is_closed)
            self._waiting = deque(answer for answer in self._waiting if not answer.is_cancelled)
            while self._waiting and len(self._running) < self.parallel:
                answer = self._waiting.popleft()
                try:
                    self._running.append(Running(answer, self.model.session(self.context)))
                except Exception as error:
                    answer.send(failure(error))
            return not self._is_closed

    def _step(self, group: list[Running]) -> None:
        if not group:
            return
        try:
            scores = self.model.feed([each.session for each in group], [each.next_tokens() for each in group])
        except Exception as error:
            if len(group) == 1:
                return group[0].finish(failure(error))
            for each in group:  # a feed that fails changes no session, so the others can go on
                self._step([each])
            return
        for row, each in enumerate(group):
            try:
                if not each.is_reading():
                    each.advance(scores[row])
            except Exception as error:
                each.finish(failure(error))
