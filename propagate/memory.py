"""What the scenes of one job find out once: the files of a pattern, and those files' metadata."""

from __future__ import annotations

import contextvars
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Memory:
    """The answers that were used last. It is empty when it arrives on another machine."""

    def __init__(self, size: int = 1024) -> None:
        self._size, self._lock = size, threading.Lock()
        self._answers: OrderedDict[Hashable, Any] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memory, (self._size,)

    def recall(self, key: Hashable, find: Callable[[], T], is_worth_it: Callable[[T], bool]) -> T:
        with self._lock:
            if key in self._answers:
                self._answers.move_to_end(key)
                known: T = self._answers[key]
                return known
        if is_worth_it(answer := find()):
            with self._lock:
                self._answers[key] = answer
                if len(self._answers) > self._size:
                    self._answers.popitem(last=False)
        return answer


_current: contextvars.ContextVar[Memory | None] = contextvars.ContextVar("memory", default=None)


@contextmanager
def remembering(memory: Memory) -> Iterator[None]:
    token = _current.set(memory)
    try:
        yield
    finally:
        _current.reset(token)


def remembered(
    key: Hashable, find: Callable[[], T], is_worth_it: Callable[[T], bool] = lambda _: True
) -> T:
    """What `find` gives, or within `remembering` what it gave before."""
    memory = _current.get()
    return find() if memory is None else memory.recall(key, find, is_worth_it)
