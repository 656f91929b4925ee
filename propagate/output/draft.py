"""Build an output in a hidden folder beside its place, and publish it by rename."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import locket

from propagate.errors import PropagateError
from propagate.sources.gdal_errors import GDAL_ERRORS, gdal_reason

_SIDECARS = (".aux.xml", ".ovr", ".msk", ".ovr.aux.xml", ".msk.ovr", ".msk.aux.xml")
_LOCK = "lock"
_WAIT_SECONDS = 30


class _Busy(PropagateError):
    pass


@dataclass(frozen=True)
class Stage:
    destination: str
    scratch: str
    """A private folder on the destination's file system."""

    @property
    def path(self) -> str:
        """Where to write the output. Whatever else appears in its folder is published with it."""
        return os.path.join(self.scratch, "new", os.path.basename(self.destination))

    def sync(self) -> None:
        for folder, _, names in os.walk(os.path.dirname(self.path)):
            for name in names:
                with open(os.path.join(folder, name), "rb+") as file:
                    os.fsync(file.fileno())

    def publish(self, overwrite: bool) -> None:
        """Replace the destination, and drop the sidecars that describe an earlier file."""
        new, folder = os.path.dirname(self.path), os.path.dirname(self.destination)
        names = sorted(os.listdir(new), key=lambda name: name == os.path.basename(self.path))
        places = [os.path.join(folder, name) for name in names]
        stale = [self.destination + suffix for suffix in _SIDECARS]
        if self.destination.endswith((".tif", ".tiff")) and os.path.exists(self.destination):
            stale.append(os.path.splitext(self.destination)[0] + ".tfw")
        if not overwrite and (
            taken := [p for p in places if p not in stale and os.path.lexists(p)]
        ):
            raise PropagateError(f"{taken[-1]} exists. Add --overwrite to replace it.")

        # A file is replaced in one step. A folder cannot be, so it goes aside like the sidecars.
        aside = [*stale, *places[:-1], *[self.destination] * os.path.isdir(self.path)]
        moves = [
            (path, os.path.join(self.scratch, f"old-{k}"))
            for k, path in enumerate(dict.fromkeys(aside))
            if os.path.lexists(path)
        ]
        moves += [
            (os.path.join(new, name), place) for name, place in zip(names, places, strict=True)
        ]
        try:
            for source, target in moves:
                os.replace(source, target)
        except BaseException:
            if os.path.lexists(self.path):
                for source, target in reversed(moves):
                    if not os.path.lexists(source):
                        os.replace(target, source)
            raise


def _hidden_folder(destination: str) -> str:
    folder, name = os.path.split(destination)
    return os.path.join(folder, f".{name}.partial")


@contextlib.contextmanager
def staged(destination: str) -> Iterator[Stage]:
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
            for leftover in set(os.listdir(hidden)) - {_LOCK}:
                shutil.rmtree(os.path.join(hidden, leftover), ignore_errors=True)
            stage = Stage(destination, tempfile.mkdtemp(dir=hidden))
            os.mkdir(os.path.dirname(stage.path))
        yield stage
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
        lock.release()
        with contextlib.suppress(OSError):  # NFS keeps an open file's folder
            os.rmdir(hidden)


def clear_leftovers(destination: str) -> None:
    """Remove what a killed run left. A worker that outlived its client is given time to finish."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while os.path.isdir(_hidden_folder(destination)) and time.monotonic() < deadline:
        try:
            with staged(destination):
                return
        except _Busy:
            time.sleep(0.1)


def require_writable(path: str) -> None:
    folder = os.path.dirname(os.path.abspath(path))
    if not os.path.isdir(folder):
        raise PropagateError(f"cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PropagateError(f"cannot write {path}: no permission to write in its folder.")


@contextlib.contextmanager
def writing(destination: str) -> Iterator[None]:
    """Report a full disk and the like under the output's own name."""
    try:
        yield
    except GDAL_ERRORS as error:
        reason = getattr(error, "strerror", None) or gdal_reason(error)
        raise PropagateError(f"cannot write {destination}: {reason}.") from error
