"""Set up the process of a command that has work to do: its signals and its allocator."""

import ctypes
import os
import platform
import signal
import time
from types import FrameType

_CLEAN_UP_SECONDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc otherwise gives each chunk's buffers back to the system, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def raise_on_signals(stopped: type[SystemExit]) -> None:
    """Ctrl-C and SIGTERM raise this. If the clean-up hangs, a later one ends the process."""

    def stop(number: int, frame: FrameType | None) -> None:
        first = time.monotonic()

        def insist(number: int, frame: FrameType | None) -> None:
            if time.monotonic() - first > _CLEAN_UP_SECONDS:
                os._exit(128 + number)

        signal.signal(signal.SIGINT, insist)
        signal.signal(signal.SIGTERM, insist)
        raise stopped(128 + number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
