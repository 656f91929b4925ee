"""A progress bar that is safe to pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WIDTH = 30
_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(total: int, what: str, show: bool | None) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. `show=None` draws on a terminal and in a notebook."""
    is_in_notebook = "ipykernel" in type(sys.stderr).__module__
    if show is None:
        show = sys.stderr.isatty() or is_in_notebook
    stream = sys.stdout if is_in_notebook else sys.stderr
    done, drawn = 0, 0.0

    def draw() -> None:
        nonlocal drawn
        if show and (done == total or time.monotonic() - drawn > _REDRAW_SECONDS):
            bar = "#" * (_WIDTH * done // max(total, 1))
            print(
                f"\r[{bar:<{_WIDTH}}] {done:,} of {total:,} {what}", end="", file=stream, flush=True
            )
            drawn = time.monotonic()

    def advance() -> None:
        nonlocal done
        done += 1
        draw()

    draw()
    try:
        yield advance
    finally:
        if show:
            print(file=stream)
