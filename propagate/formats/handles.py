"""Each thread's open files, and GDAL's cache while they are read."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

_CACHE_BYTES = 32 * 2**20


class _SmallCache:
    """Shrinks GDAL's block cache while any run is under way, unless the user has sized it.

    Every block is read once, so the default of 5% of the machine's memory only fills up.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._previous: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1 or "rasterio" not in sys.modules or "GDAL_CACHEMAX" in os.environ:
                return
            from rasterio import env

            if not (env.hasenv() and "GDAL_CACHEMAX" in env.getenv()):
                self._previous = env.get_gdal_config("GDAL_CACHEMAX")
                env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._previous is not None:
                sys.modules["rasterio"].env.set_gdal_config("GDAL_CACHEMAX", self._previous)
                self._previous = None


small_cache = _SmallCache()


T = TypeVar("T")

_HANDLES_PER_THREAD = 8


class _Handles:
    """A thread's open objects. `drop_from_all_threads` swaps the dict, which may be in use."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[Hashable, Any] = OrderedDict()


_thread = threading.local()
_of_all_threads: weakref.WeakValueDictionary[int, _Handles] = weakref.WeakValueDictionary()


def _handles_of_thread() -> OrderedDict[Hashable, Any]:
    if not hasattr(_thread, "handles"):
        _thread.handles = _of_all_threads[threading.get_ident()] = _Handles()
    return cast(_Handles, _thread.handles).by_key


def per_thread(key: Hashable, make: Callable[[], T]) -> T:
    """This thread's own object for a key. It closes when it is evicted or the thread ends."""
    cache: OrderedDict[Hashable, T] = _handles_of_thread()
    if key not in cache:
        cache[key] = make()
        if len(cache) > _HANDLES_PER_THREAD:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


def drop_from_thread(key: Hashable) -> None:
    _handles_of_thread().pop(key, None)


def drop_from_all_threads() -> None:
    """Close every thread's files: Windows replaces none that is open, and Dask's threads last."""
    for reference in _of_all_threads.valuerefs():
        if handles := reference():
            handles.by_key = OrderedDict()


class _KeptOpen:
    """While any thread is within this, shared handles stay open. The last one out closes them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._closers: dict[str, Callable[[], None]] = {}

    @property
    def is_entered(self) -> bool:
        return self._users > 0

    def close_at_end(self, owner: str, close: Callable[[], None]) -> None:
        self._closers[owner] = close

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._users == 0 and self._closers:
                _, close = self._closers.popitem()
                close()


kept_open = _KeptOpen()


class _RecentBytes:
    """A cache for all threads, up to a total size. It holds nothing outside `kept_open`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._size = most_bytes, 0
        self._kept: OrderedDict[Hashable, bytes | memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def take_all(self, keys: Iterable[Hashable]) -> dict[Hashable, bytes | memoryview]:
        """Remove those of these entries that are there, and return them."""
        with self._lock:
            taken = {key: self._kept.pop(key) for key in keys if key in self._kept}
            self._size -= sum(map(len, taken.values()))
            return taken

    def keep(self, key: Hashable, content: bytes | memoryview, goes_first: bool = False) -> None:
        """Add an entry. With `goes_first`, it is the first to go when room is needed."""
        if not kept_open.is_entered:
            return
        kept_open.close_at_end(f"bytes {id(self)}", self._clear)
        with self._lock:
            self._size += len(content) - len(self._kept.pop(key, b""))
            self._kept[key] = content
            self._kept.move_to_end(key, last=not goes_first)
            while self._size > self._most_bytes:
                self._size -= len(self._kept.popitem(last=False)[1])

    def _clear(self) -> None:
        with self._lock:
            self._kept.clear()
            self._size = 0


partly_used = _RecentBytes(32 * 2**20)
"""Tiles that a window cut. The window beside it, or the reference, is likely to want them too."""


@contextmanager
def many_reads() -> Iterator[None]:
    """Around a run or a chunk: files stay open between reads, and GDAL's cache stays small."""
    with kept_open, small_cache:
        yield
