"""Build an output in a hidden folder beside its place, and publish it by rename.

One for a bucket is built in a temporary folder, and uploaded.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from propagate.errors import PropagateError
from propagate.output import bucket
from propagate.output.lease import Busy
from propagate.output.locking import is_part_of_lock, locked
from propagate.output.renaming import exchanged
from propagate.paths import is_address, split_folder, within
from propagate.sources.gdal_errors import GDAL_ERRORS, gdal_reason
from propagate.sources.identity import files_under
from propagate.sources.signatures import is_zarr
from propagate.storage import lookup
from propagate.storage.service import Taken
from propagate.storage.waiting import pause

_SIDECARS = (".aux.xml", ".ovr", ".msk", ".ovr.aux.xml", ".msk.ovr", ".msk.aux.xml")
_PREVIOUS = "previous"
_MARK = "in-use"
_SYNCS_AT_ONCE = 8
_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Draft:
    """An output that is being written."""

    destination: str
    scratch: str
    """A private folder on the destination's file system."""
    require_lock: Callable[[], None]

    @property
    def path(self) -> str:
        """Where to write the output. Whatever else appears in its folder is published with it."""
        return os.path.join(self.scratch, "new", split_folder(self.destination)[1])

    def sync(self) -> None:
        paths = list(files_under(os.path.dirname(self.path)))
        with ThreadPoolExecutor(min(len(paths), _SYNCS_AT_ONCE), "propagate-sync") as pool:
            list(pool.map(_sync, paths))

    def own_sidecars(self) -> dict[str, str]:
        """The files that the format has put beside the draft, and the place of each."""
        new, folder = os.path.dirname(self.path), split_folder(self.destination)[0]
        names = [name for name in os.listdir(new) if name != os.path.basename(self.path)]
        return {os.path.join(new, name): within(folder, name) for name in names}

    def _replaced(self) -> list[str]:
        places = [*self.own_sidecars().values(), self.destination]
        stale = stale_sidecars(self.destination)
        return [place for place in places if os.path.lexists(place) and place not in stale]

    def require_room(self, overwrite: bool) -> None:
        """Another program may have taken the name since the run began."""
        self.require_lock()
        # Where each machine has locks of its own, another run may have cleared this one away.
        if not os.path.exists(os.path.join(self.scratch, _MARK)):
            raise Busy.of(self.destination)
        if not overwrite and (replaced := self._replaced()):
            raise Taken.of(replaced[-1])

    def claimed(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other runs out while several outputs are published. Here, its lock does."""
        return contextlib.nullcontext()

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


@dataclass(frozen=True)
class BucketDraft(Draft):
    """Its scratch folder is a temporary one."""

    publisher: bucket.Publisher

    def sync(self) -> None:
        """It need not outlast a crash."""

    def _replaced(self) -> list[str]:
        if os.path.isdir(self.path):
            return [self.destination] if is_zarr(self.destination) else []
        own = [one for one in self.own_sidecars().values() if not one.endswith(_SIDECARS)]
        return lookup.present([*own, self.destination])

    def claimed(self) -> contextlib.AbstractContextManager[None]:
        return self.publisher.claimed()

    @contextlib.contextmanager
    def old_one_withdrawn(self) -> Iterator[None]:
        if self.destination in self._replaced():
            self.publisher.withdraw()
        yield

    def publish(self, overwrite: bool) -> None:
        if os.path.isdir(self.path):
            self.publisher.store(self.path, overwrite)
        else:
            stale = stale_sidecars(self.destination)
            self.publisher.file(self.path, self.own_sidecars(), stale, overwrite)


def _sync(path: str) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def stale_sidecars(destination: str) -> list[str]:
    """The files that GDAL would take to describe a new file of this name."""
    names = [destination + suffix for suffix in _SIDECARS]
    if destination.endswith((".tif", ".tiff")):
        names.append(world_file := os.path.splitext(destination)[0] + ".tfw")
    else:
        world_file = None
    there = lookup.beside(destination, [destination, *names])
    # By itself, a world file may be that of another raster.
    return [
        name for name in names if name in there and (name != world_file or destination in there)
    ]


def _hidden_folder(destination: str) -> str:
    if is_address(destination):
        return bucket.staging_folder(destination)
    folder, name = os.path.split(destination)
    return os.path.join(folder, f".{name}.partial")


@contextlib.contextmanager
def drafted(destination: str) -> Iterator[Draft]:
    """Holds a lock on the output. For one in a bucket, that keeps out this machine's runs."""
    with contextlib.ExitStack() as stack:
        with writing(destination):
            require_writable(destination)
            hidden = _hidden_folder(destination)
            require_lock = stack.enter_context(locked(hidden, destination))
            _restore_previous(destination)
            for leftover in os.listdir(hidden):
                if not is_part_of_lock(leftover):
                    _discard(os.path.join(hidden, leftover))
            scratch = tempfile.mkdtemp(dir=hidden)
            stack.callback(_discard, scratch)
            for name in ("new", _MARK):
                os.mkdir(os.path.join(scratch, name))
        if is_address(destination):
            yield BucketDraft(destination, scratch, require_lock, bucket.Publisher(destination))
        else:
            yield Draft(destination, scratch, require_lock)


def _discard(scratch: str) -> None:
    """Its mark goes first, so that no run publishes a draft that has lost some of its files."""
    with contextlib.suppress(OSError):
        os.rmdir(os.path.join(scratch, _MARK))
    shutil.rmtree(scratch, ignore_errors=True)


def _previous_stores(destination: str) -> list[str]:
    """What a run had put aside when it was killed between the two renames that replace a store."""
    if is_address(destination):
        return []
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
    is_claimed = is_address(destination) and bucket.is_claimed(destination)
    while (
        is_claimed or os.path.isdir(_hidden_folder(destination))
    ) and time.monotonic() < deadline:
        try:
            with drafted(destination) as draft:
                if is_claimed:
                    with draft.claimed():
                        pass
                return
        except Busy:
            pause(0.1)


def require_writable(path: str) -> None:
    """A bucket needs no folders."""
    if is_address(path):
        return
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
        where = ""
        if is_address(destination):
            where = f" It is built in {tempfile.gettempdir()}; TMPDIR names another folder."
        raise PropagateError(f"cannot write {destination}: {reason}.{where}") from error
