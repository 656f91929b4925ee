"""Build an output in a hidden folder beside its place, and publish it by rename."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import locket

from propagate.errors import PropagateError
from propagate.output.renaming import exchanged
from propagate.sources.gdal_errors import GDAL_ERRORS, gdal_reason
from propagate.sources.identity import files_under

_SIDECARS = (".aux.xml", ".ovr", ".msk", ".ovr.aux.xml", ".msk.ovr", ".msk.aux.xml")
_LOCK, _PREVIOUS = "lock", "previous"
_SYNCS_AT_ONCE = 8
_WAIT_SECONDS = 30


class _Busy(PropagateError):
    pass


@dataclass(frozen=True)
class Draft:
    """An output that is being written."""

    destination: str
    scratch: str
    """A private folder on the destination's file system."""

    @property
    def path(self) -> str:
        """Where to write the output. Whatever else appears in its folder is published with it."""
        return os.path.join(self.scratch, "new", os.path.basename(self.destination))

    def sync(self) -> None:
        paths = list(files_under(os.path.dirname(self.path)))
        with ThreadPoolExecutor(min(len(paths), _SYNCS_AT_ONCE), "propagate-sync") as pool:
            list(pool.map(_sync, paths))

    def own_sidecars(self) -> dict[str, str]:
        """The files that the format has put beside the draft, and the place of each."""
        new, folder = os.path.dirname(self.path), os.path.dirname(self.destination)
        names = [name for name in os.listdir(new) if name != os.path.basename(self.path)]
        return {os.path.join(new, name): os.path.join(folder, name) for name in names}

    def _replaced(self) -> list[str]:
        places = [*self.own_sidecars().values(), self.destination]
        stale = stale_sidecars(self.destination)
        return [place for place in places if os.path.lexists(place) and place not in stale]

    def require_room(self, overwrite: bool) -> None:
        """Another program may have taken the name since the run began."""
        if (replaced := self._replaced()) and not overwrite:
            raise PropagateError(f"{replaced[-1]} exists. Add `overwrite=True` to replace it.")

    @contextlib.contextmanager
    def old_one_withdrawn(self) -> Iterator[None]:
        """From the destination. It is put back only if there is an error."""
        if not os.path.lexists(self.destination):
            yield
            return
        aside = os.path.join(self.scratch, "withdrawn")
        os.replace(self.destination, aside)
        try:
            yield
        except BaseException:
            os.replace(aside, self.destination)
            raise

    def publish(self, overwrite: bool) -> None:
        """Replace the destination, and drop the sidecars that describe an earlier file."""
        self.require_room(overwrite)
        old = [*stale_sidecars(self.destination), *self._replaced()]
        sidecars = [path for path in old if path != self.destination]
        moves = [(path, os.path.join(self.scratch, f"old-{k}")) for k, path in enumerate(sidecars)]
        moves += self.own_sidecars().items()
        if self.destination in old and os.path.isdir(self.path):  # no rename replaces a folder
            if not moves and exchanged(self.path, self.destination):
                return
            moves.append((self.destination, os.path.join(self.scratch, _PREVIOUS)))
        moves.append((self.path, self.destination))
        try:
            for source, target in moves:
                os.replace(source, target)
        except BaseException:
            if os.path.lexists(self.path):
                for source, target in reversed(moves):
                    if not os.path.lexists(source):
                        os.replace(target, source)
            raise


def _sync(path: str) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def stale_sidecars(destination: str) -> list[str]:
    """The files that GDAL would take to describe a new file of this name."""
    names = [destination + suffix for suffix in _SIDECARS]
    if destination.endswith((".tif", ".tiff")) and os.path.exists(destination):
        names.append(os.path.splitext(destination)[0] + ".tfw")
    return [name for name in names if os.path.lexists(name)]


def _hidden_folder(destination: str) -> str:
    folder, name = os.path.split(destination)
    return os.path.join(folder, f".{name}.partial")


@contextlib.contextmanager
def drafted(destination: str) -> Iterator[Draft]:
    """Holds a lock on the output. The system frees it when a process dies, however it dies."""
    hidden = _hidden_folder(destination)
    with writing(destination):
        require_writable(destination)
        os.makedirs(hidden, exist_ok=True)
        lock = locket.lock_file(os.path.join(hidden, _LOCK), timeout=0)
        try:
            lock.acquire()
        except locket.LockError:
            raise _Busy(
                f"another run is writing {destination}. Wait for it, or choose another name."
            ) from None
    try:
        with writing(destination):
            _restore_previous(destination)
    except BaseException:
        lock.release()
        raise
    try:
        with writing(destination):
            for leftover in set(os.listdir(hidden)) - {_LOCK}:
                shutil.rmtree(os.path.join(hidden, leftover), ignore_errors=True)
            draft = Draft(destination, tempfile.mkdtemp(dir=hidden))
            os.mkdir(os.path.dirname(draft.path))
        yield draft
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
        lock.release()
        with contextlib.suppress(OSError):  # NFS keeps an open file's folder
            os.rmdir(hidden)


def _previous_stores(destination: str) -> list[str]:
    """What a run had put aside when it was killed between the two renames that replace a store."""
    pattern = os.path.join(glob.escape(_hidden_folder(destination)), "*", _PREVIOUS)
    return [] if os.path.lexists(destination) else glob.glob(pattern)


def _restore_previous(destination: str) -> None:
    for previous in _previous_stores(destination)[:1]:
        os.replace(previous, destination)


def recover(destination: str) -> None:
    """Put back a store that a killed run was about to replace."""
    if _previous_stores(destination):
        clear_leftovers(destination)


def clear_leftovers(destination: str) -> None:
    """Remove what a killed run left. A worker that outlived its client is given time to finish."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while os.path.isdir(_hidden_folder(destination)) and time.monotonic() < deadline:
        try:
            with drafted(destination):
                return
        except _Busy:
            time.sleep(0.1)


def require_writable(path: str) -> None:
    folder = os.path.dirname(os.path.abspath(path))
    if not os.path.isdir(folder):
        raise PropagateError(f"cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PropagateError(f"cannot write {path}: no permission to write in its folder.")


def require_room_after(path: str) -> None:
    """After a library has failed to write a draft: raises the system's own error, if it has one."""
    with open(path, "ab") as file:
        file.write(os.urandom(2**22))
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing(destination: str) -> Iterator[None]:
    """Report a full disk and the like under the output's own name."""
    try:
        yield
    except GDAL_ERRORS as error:
        reason = getattr(error, "strerror", None) or gdal_reason(error)
        if getattr(error, "errno", None) == errno.ENOSPC:
            reason = f"the disk is full ({reason})"
        raise PropagateError(f"cannot write {destination}: {reason}.") from error
