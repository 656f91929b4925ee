"""Sync a growing file along the way, which leaves little for the last sync to wait for."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

_SYNC_BYTES = 2**24


class EarlySync:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._unsynced = descriptor, 0
        self._pool = ThreadPoolExecutor(1, "propagate-sync")
        self._syncs: list[Future[None]] = []

    def note(self, written_bytes: int) -> None:
        """Count what was written, and begin a sync if enough has gathered and none is running."""
        self._unsynced += written_bytes
        if self._unsynced > _SYNC_BYTES and (not self._syncs or self._syncs[-1].done()):
            self._unsynced = 0
            self._syncs.append(self._pool.submit(os.fsync, self._descriptor))

    def wait(self) -> None:
        """Raise any sync's error. The system reports a failed write only to the first sync."""
        for sync in self._syncs:
            sync.result()

    def close(self) -> None:
        self._pool.shutdown()
