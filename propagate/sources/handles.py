"""Open files that are kept between reads."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")

_HANDLES_PER_THREAD = 8

_thread = threading.local()


def per_thread(key: Hashable, make: Callable[[], T]) -> T:
    """This thread's own object for a key. It closes when it is evicted or the thread ends."""
    cache: OrderedDict[Hashable, T] = _thread.__dict__.setdefault("handles", OrderedDict())
    if key not in cache:
        cache[key] = make()
        if len(cache) > _HANDLES_PER_THREAD:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]
