"""Make several renames as nearly one step as the system allows."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FROM_THE_WORKING_FOLDER, _EXCHANGE = -100, 2


def exchanged(first: str, second: str) -> bool:
    """Swap two names in one step. False where that cannot be done, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    base = _FROM_THE_WORKING_FOLDER
    return bool(rename(base, os.fsencode(first), base, os.fsencode(second), _EXCHANGE) == 0)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect afterwards. Only the main thread is interrupted by them."""
    numbers = [one for one in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(one) is not None]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    received: list[int] = []
    handlers = {
        one: signal.signal(one, lambda number, _: received.append(number)) for one in numbers
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
