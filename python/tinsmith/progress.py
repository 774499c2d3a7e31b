"""A small progress bar with the interface of tqdm."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:" if hours else "") + f"{minutes:02}:{seconds:02}"


def _scaled(number: float) -> str:
    prefixes = iter("kMGTPE")
    prefix = ""
    while number >= 999.5:
        number, prefix = number / 1000, next(prefixes)
    return f"{number:.{2 if number < 9.995 else 1 if number < 99.95 else 0}f}{prefix}"


class tqdm:
    """Draws progress on stderr, at most `rate` times a second. `disable=None` draws only on a terminal."""

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        desc: str = "",
        disable: bool | None = False,
        unit: str = "it",
        unit_scale: bool = False,
        total: int | None = None,
        rate: int = 100,
    ) -> None:
        self.iterable, self.unit, self.unit_scale, self.rate = iterable, unit, unit_scale, rate
        self.disable = not sys.stderr.isatty() if disable is None else disable
        self.total = len(iterable) if total is None and isinstance(iterable, Sized) else total or 0
        self.n = 0
        self._start = self._drawn = time.perf_counter()
        self._closed = False
        self.set_description(desc)
        self._draw()

    def __iter__(self) -> Iterator[Any]:
        for item in () if self.iterable is None else self.iterable:
            yield item
            self.update(1)
        self.close()

    def __enter__(self) -> tqdm:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_description(self, desc: str) -> None:
        self.desc = f"{desc}: " if desc else ""

    def update(self, n: int = 0, close: bool = False) -> None:
        self.n += n
        if close:
            self.close()
        elif time.perf_counter() - self._drawn >= 1 / self.rate:
            self._draw()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._draw(end="\n")

    @staticmethod
    def write(text: str) -> None:
        """Prints a line without garbling the bar."""
        print(f"\r\033[K{text}", file=sys.stderr, flush=True)

    def _line(self, elapsed: float) -> str:
        count = _scaled if self.unit_scale else str
        speed = self.n / elapsed if self.n and elapsed else 0
        pace = f"{(_scaled(speed) if self.unit_scale else f'{speed:5.2f}') if speed else '?'}{self.unit}/s"
        if not self.total:
            return f"{self.desc}{count(self.n)}{self.unit} [{_clock(elapsed)}, {pace}]"

        share = min(self.n / self.total, 1)
        remaining = _clock(max(self.total - self.n, 0) / speed) if speed else "?"
        head = f"{self.desc}{share:4.0%}|"
        tail = f"| {count(self.n)}/{count(self.total)} [{_clock(elapsed)}<{remaining}, {pace}]"
        width = max(shutil.get_terminal_size().columns - len(head) - len(tail), 1)
        full, eighths = divmod(int(share * width * 8), 8)
        return head + ("█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width) + tail

    def _draw(self, end: str = "") -> None:
        self._drawn = time.perf_counter()
        if not self.disable:
            print("\r" + self._line(self._drawn - self._start), end=end, file=sys.stderr, flush=True)


def trange(n: int, **kwargs: Any) -> tqdm:
    return tqdm(range(n), **kwargs)
