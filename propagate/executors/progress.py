"""A progress bar that is safe to pipe."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from propagate.limits import LIMITS
from propagate.storage.waiting import with_value

_WIDTH = 30


class _Bar:
    def __init__(self, total: int, what: str, stream: TextIO) -> None:
        self._total, self._what, self._stream = total, what, stream
        self._done, self._share, self._drawn = 0, 0.0, 0.0
        self._begun: dict[int, float] = {}
        """By thread, the share that is done of the item that it works on."""
        self._lock = threading.Lock()

    def advance(self, items: int = 1) -> None:
        with self._lock:
            self._done += items
            self._draw()

    def advance_within(self, share: float) -> None:
        with self._lock:
            self._begun[threading.get_ident()] = share % 1
            self._draw()

    def _draw(self) -> None:
        is_due = time.monotonic() - self._drawn > LIMITS.get().redraw_seconds
        if is_due or self._done == self._total:
            share = min(1, (self._done + sum(self._begun.values())) / max(self._total, 1))
            self._share = max(self._share, share)
            bar = f"[{'#' * int(_WIDTH * self._share):<{_WIDTH}}] {int(100 * self._share):3}%"
            count = f"{self._done:,} of {self._total:,} {self._what}"
            print(f"\r{bar}, {count}", end="", file=self._stream, flush=True)
            self._drawn = time.monotonic()


_BAR: ContextVar[_Bar | None] = ContextVar("bar", default=None)


@contextmanager
def progress_bar(total: int, what: str, show: bool | None) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. `show=None` draws on a terminal and in a notebook."""
    is_in_notebook = "ipykernel" in type(sys.stderr).__module__
    if not (sys.stderr.isatty() or is_in_notebook if show is None else show):
        with with_value(_BAR, None):
            yield lambda: None
        return
    bar = _Bar(total, what, stream := sys.stdout if is_in_notebook else sys.stderr)
    bar.advance(0)
    try:
        with with_value(_BAR, bar):
            yield bar.advance
    finally:
        print(file=stream)


@contextmanager
def progress_within_an_item() -> Iterator[Callable[[float], None]]:
    """Yields a function that shows the share done of one chunk, which may be a whole run."""
    bar = _BAR.get()
    with with_value(_BAR, None):  # work nested in this must not move the bar too
        yield bar.advance_within if bar else lambda share: None
