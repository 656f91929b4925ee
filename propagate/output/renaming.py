"""Make several renames as nearly one step as the system allows."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from propagate.storage.waiting import holding_signals

_FROM_THE_WORKING_FOLDER, _EXCHANGE = -100, 2
"""Linux's AT_FDCWD and RENAME_EXCHANGE."""


def try_exchange(first: str, second: str) -> bool:
    """Swap two names in one step. False where that cannot be done, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    base = _FROM_THE_WORKING_FOLDER
    return bool(rename(base, os.fsencode(first), base, os.fsencode(second), _EXCHANGE) == 0)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Keep Ctrl-C and SIGTERM from coming between two renames. They take effect afterwards."""
    with holding_signals():
        yield
