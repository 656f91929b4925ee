"""Keep the parts of a stage that one chunk needs more than once.

Several statistics or derivatives have the same operands, and a date that is matched serves the
dates around it. Nothing of a stage is kept until a part of it is asked for a second time, so other
jobs take no more memory.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from propagate.limits import LIMITS

T = TypeVar("T")


class Reuse:
    """Any thread may use it. What it gives is shared, and must not be changed."""

    def __init__(self) -> None:
        self._asked: set[int] = set()
        self._repeated_stages: set[str] = set()
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, stage: str, part: Hashable, size: int, compute: Callable[[], T]) -> T:
        """A part of the stage with this key. `size` is about how many bytes it takes."""
        key = stage, part
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                kept: T = self._kept[key][0]
                return kept
            if hash(key) in self._asked:
                self._repeated_stages.add(stage)
            self._asked.add(hash(key))
        result, most = compute(), LIMITS.get().reused_bytes
        with self._lock:
            if stage in self._repeated_stages and size <= most // 4 and key not in self._kept:
                self._kept[key] = result, size
                self._bytes += size
                while self._bytes > most:
                    self._bytes -= self._kept.popitem(last=False)[1][1]
        return result
