"""Local copies of remote objects that cannot be read in parts."""

from __future__ import annotations

import mmap
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import IO

from propagate.errors import PropagateError

_MOST_COPIES, _MOST_BYTES = 64, 2**32

_copies: OrderedDict[Hashable, mmap.mmap] = OrderedDict()
_lock = threading.RLock()


def local_copy(key: Hashable, fill: Callable[[IO[bytes]], None]) -> mmap.mmap:
    """The copy for a key. The first time, `fill` writes it to a nameless temporary file."""
    with _lock:
        if key not in _copies:
            with tempfile.TemporaryFile() as file:
                fill(file)
                _copies[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _copies.move_to_end(key)
        while len(_copies) > 1 and (
            len(_copies) > _MOST_COPIES or sum(map(len, _copies.values())) > _MOST_BYTES
        ):
            _copies.popitem(last=False)
        return _copies[key]


def append_to_copy(file: IO[bytes], content: bytes) -> None:
    """Write to a copy. A failure is no `OSError`, which callers would take for the network's."""
    try:
        file.write(content)
        file.flush()
    except OSError as error:
        raise PropagateError(
            f"cannot copy a remote file to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
            "to a folder with more room."
        ) from None
