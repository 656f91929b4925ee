"""Write to a disk: sync in the background, and say why a write fails."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from propagate.errors import PropagateError
from propagate.paths import is_address
from propagate.storage.libgdal import gdal_errors, gdal_reason

_SYNC_BYTES = 2**24


class EarlySync:
    """Syncs a file in the background as it is written, so that the last sync has little left."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._unsynced = descriptor, 0
        self._pool = ThreadPoolExecutor(1, "propagate-sync")
        self._syncs: list[Future[None]] = []

    def note(self, written_bytes: int) -> None:
        """Count what was written, and begin a sync if enough has gathered and none is running."""
        self._unsynced += written_bytes
        if self._unsynced > _SYNC_BYTES and (not self._syncs or self._syncs[-1].done()):
            self._unsynced = 0
            self._syncs.append(self._pool.submit(self._sync))

    def _sync(self) -> None:
        """Sync, and free the cached pages: the next writes are quicker in those than in new."""
        os.fsync(self._descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def wait(self) -> None:
        """Raise any sync's error. The system reports a failed write only to the first sync."""
        for sync in self._syncs:
            sync.result()

    def close(self) -> None:
        self._pool.shutdown()


_PROBE_BYTES = 2**22


def require_writable(path: str) -> None:
    """Raise unless the path's folder exists and may be written. A bucket needs no folders."""
    if is_address(path):
        return
    folder = os.path.dirname(os.path.abspath(path))
    if not os.path.isdir(folder):
        raise PropagateError(f"cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PropagateError(f"cannot write {path}: no permission to write in its folder.")


def raise_if_disk_is_full(path: str) -> None:
    """Append to a draft that a library has failed to write, to get the system's own error.

    GDAL and netCDF-C hide it. The draft is spoilt by this.
    """
    with open(path, "ab") as file:
        file.write(os.urandom(_PROBE_BYTES))
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing(destination: str) -> Iterator[None]:
    """Report a full disk and the like under the output's own name."""
    try:
        yield
    except gdal_errors() as error:
        reason = getattr(error, "strerror", None) or gdal_reason(error)
        if getattr(error, "errno", None) == errno.ENOSPC:
            reason = f"the disk is full ({reason})"
        where = ""
        if is_address(destination):
            where = f" It is built in {tempfile.gettempdir()}; TMPDIR names another folder."
        raise PropagateError(f"cannot write {destination}: {reason}.{where}") from error
