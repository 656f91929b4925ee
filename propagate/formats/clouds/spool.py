"""Keep decompressed points on disk, since a run goes over them several times."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from typing import IO

Key = tuple[str, int]
"""One opening of a file, and the place of a run of points in it."""


class Spool:
    """A nameless temporary file, written round and round. What it lacks is decompressed again."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._begin()

    def _begin(self) -> None:
        self._lock = threading.RLock()  # `forget` may be called by the garbage collector
        self._file: IO[bytes] | None = None
        self._places: dict[Key, range] = {}
        self._end = 0

    def get(self, key: Key) -> bytes | None:
        with self._lock:
            if (place := self._places.get(key)) is None or self._file is None:
                return None
            self._file.seek(place.start)
            return self._file.read(len(place))

    def keep(self, key: Key, content: memoryview) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):  # a full disk only costs time
            start = self._end if self._end + len(content) <= self._most_bytes else 0
            place = range(start, start + len(content))
            for other, old in list(self._places.items()):
                if old.start < place.stop and place.start < old.stop:
                    self._places.pop(other, None)
            file = self._file or tempfile.TemporaryFile(buffering=0, prefix="propagate-")  # noqa: SIM115
            self._file = file
            file.seek(start)
            if file.write(content) == len(content) and file is self._file:
                self._places[key], self._end = place, place.stop

    def forget(self, token: str) -> None:
        with self._lock:
            for key in [key for key in list(self._places) if key[0] == token]:
                self._places.pop(key, None)
            if self._file is not None and not self._places:
                self._file.close()  # which deletes it
                self._file, self._end = None, 0


spool = Spool(2**31)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=spool._begin)
