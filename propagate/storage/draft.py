"""Build an output in a hidden folder beside its place, and publish it by rename.

One for a bucket is built in a temporary folder, and uploaded.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import locket

from propagate.paths import files_under, is_address, split_folder, within
from propagate.storage import lease, lookup
from propagate.storage.disk import require_writable, writing
from propagate.storage.lease import Busy, DiskFolder, Lease
from propagate.storage.service import Taken

_LOCK = "lock"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)
"""The last is Linux's own ENOTSUPP, which some file systems let out."""
_TRIES = 50


@contextlib.contextmanager
def locked(folder: str, destination: str) -> Iterator[Callable[[], None]]:
    """Lock a folder, which is made and then removed if empty. Yields a check of the lock.

    The system frees its own lock when a process dies, however it dies. Where it has none, or a
    run on another machine has found none, a lease stands in.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)
        for tries_left in reversed(range(_TRIES)):
            try:
                os.makedirs(folder, exist_ok=True)
                require_held = _acquire(stack, folder, destination)
                break
            except (FileNotFoundError, FileExistsError):  # a run has just ended, and removed it
                if not tries_left:
                    raise
        yield require_held


def _acquire(stack: contextlib.ExitStack, folder: str, destination: str) -> Callable[[], None]:
    """Take the system's lock, a lease or both until `stack` closes. Gives the check of them."""
    path = os.path.join(folder, _LOCK)
    try:
        lock = _system_lock(path)
    except locket.LockError:
        raise Busy.of(destination) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
        stack.callback(_try_to_remove, path)
    else:
        stack.callback(_release, lock, path)
        if not os.path.exists(os.path.join(folder, lease.NAME.format(0))):
            return lambda: None
    stand_in = Lease(DiskFolder(folder), destination)
    stand_in.acquire()
    stack.callback(stand_in.release)
    return stand_in.require_held


def _system_lock(path: str) -> locket._Locker:
    """Raises `FileNotFoundError` if the file that was locked is no longer the one of that name."""
    with open(path, "ab") as before:
        lock = locket.lock_file(path, timeout=0)
        lock.acquire()
        try:
            if not os.path.samestat(os.fstat(before.fileno()), os.stat(path)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        except BaseException:
            lock.release()
            raise
    return lock


def _release(lock: locket._Locker, path: str) -> None:
    """Remove the lock's file, and release the lock.

    The file goes first, since no other run's can then be removed by mistake. Windows refuses that
    order.
    """
    is_gone = _try_to_remove(path)
    lock.release()
    if not is_gone:
        _try_to_remove(path)


def _try_to_remove(path: str) -> bool:
    try:
        os.remove(path)
    except OSError:
        return False
    return True


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".ovr.aux.xml", ".msk.ovr", ".msk.aux.xml")
_NEW = "new"
"""In a draft's scratch folder: the folder that holds the output and its sidecars."""
_PREVIOUS = "previous"
"""Beside that: the output that is being replaced, which the next run would put back."""
_IN_USE = "in-use"
"""Beside that: an empty folder, which shows that no other run has cleared the draft away."""
_SYNCS_AT_ONCE = 8
_FROM_THE_WORKING_FOLDER, _EXCHANGE = -100, 2
"""Linux's AT_FDCWD and RENAME_EXCHANGE."""


@dataclass(frozen=True)
class Draft:
    """An output that is being written."""

    destination: str
    scratch: str
    """A private folder on the destination's file system."""
    require_lock: Callable[[], None]
    """Raises `Busy` if another run has taken over the lock on the destination."""

    @property
    def path(self) -> str:
        """Where to write the output. Whatever else appears in its folder is published with it."""
        return os.path.join(self.scratch, _NEW, split_folder(self.destination)[1])

    def sync(self) -> None:
        if is_address(self.destination):
            return  # the local copy need not outlast a crash
        paths = list(files_under(os.path.dirname(self.path)))
        with ThreadPoolExecutor(min(len(paths), _SYNCS_AT_ONCE), "propagate-sync") as pool:
            list(pool.map(_sync, paths))

    def own_sidecars(self) -> dict[str, str]:
        """The files that the format has put beside the draft, and the place of each."""
        new, folder = os.path.dirname(self.path), split_folder(self.destination)[0]
        names = [name for name in os.listdir(new) if name != os.path.basename(self.path)]
        return {os.path.join(new, name): within(folder, name) for name in names}

    def _replaced(self) -> list[str]:
        """The existing files that publishing would overwrite, other than stale sidecars."""
        places = [*self.own_sidecars().values(), self.destination]
        stale = stale_sidecars(self.destination)
        return [place for place in places if os.path.lexists(place) and place not in stale]

    def require_publishable(self, overwrite: bool) -> None:
        """Raise if another run or program has taken the destination since this run began."""
        self.require_lock()
        # Where each machine has locks of its own, another run may have cleared this one away.
        if not os.path.exists(os.path.join(self.scratch, _IN_USE)):
            raise Busy.of(self.destination)
        if not (overwrite or is_address(self.destination)) and (replaced := self._replaced()):
            raise Taken.of(replaced[-1])

    @contextlib.contextmanager
    def previous_withdrawn(self, also_after_a_kill: bool = False) -> Iterator[None]:
        """Move the earlier output out of the destination. It is put back if the block fails."""
        if not os.path.lexists(self.destination):
            yield
            return
        to_discard = os.path.join(self.scratch, "withdrawn")
        aside = os.path.join(self.scratch, _PREVIOUS) if also_after_a_kill else to_discard
        os.replace(self.destination, aside)
        try:
            yield
        except BaseException:
            os.replace(aside, self.destination)
            raise
        os.replace(aside, to_discard)

    def publish(self, overwrite: bool) -> None:
        """Replace the destination, and drop the sidecars that describe an earlier file."""
        self.require_publishable(overwrite)
        old = [*stale_sidecars(self.destination), *self._replaced()]
        sidecars = [path for path in old if path != self.destination]
        moves = [(path, os.path.join(self.scratch, f"old-{k}")) for k, path in enumerate(sidecars)]
        moves += self.own_sidecars().items()
        if self.destination in old and os.path.isdir(self.path):  # no rename replaces a folder
            if not moves and _try_exchange(self.path, self.destination):
                return
            moves.append((self.destination, os.path.join(self.scratch, _PREVIOUS)))
        moves.append((self.path, self.destination))
        self._move_all_or_none(moves)

    def _move_all_or_none(self, moves: list[tuple[str, str]]) -> None:
        """Rename each source to its target. The last move is the draft's own, and is final."""
        try:
            for source, target in moves:
                os.replace(source, target)
        except BaseException:
            is_published = not os.path.lexists(self.path)
            if not is_published:
                for source, target in reversed(moves):
                    if not os.path.lexists(source):
                        os.replace(target, source)
            raise


def _try_exchange(first: str, second: str) -> bool:
    """Swap two names in one step. False where that cannot be done, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    base = _FROM_THE_WORKING_FOLDER
    return bool(rename(base, os.fsencode(first), base, os.fsencode(second), _EXCHANGE) == 0)


def _sync(path: str) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def stale_sidecars(destination: str) -> list[str]:
    """The files that GDAL would take to describe a new file of this name."""
    sidecars = [destination + suffix for suffix in _SIDECAR_SUFFIXES]
    if destination.lower().endswith((".tif", ".tiff")):
        sidecars.append(os.path.splitext(destination)[0] + ".tfw")
    existing = lookup.existing_beside(destination, [destination, *sidecars])
    stale = [path for path in sidecars if path in existing]
    if destination in existing:
        return stale
    # With no raster of this name, a world file may be that of another one.
    return [path for path in stale if not path.endswith(".tfw")]


def _hidden_folder(destination: str) -> str:
    if is_address(destination):
        return lookup.staging_folder(destination)
    folder, name = os.path.split(destination)
    return os.path.join(folder, f".{name}.partial")


@contextlib.contextmanager
def drafted(destination: str) -> Iterator[Draft]:
    """Lock the output, clear away what killed runs left, and give an empty draft of it.

    For an output in a bucket, the lock keeps out only this machine's runs.
    """
    with contextlib.ExitStack() as stack:
        with writing(destination):
            require_writable(destination)
            hidden = _hidden_folder(destination)
            require_lock = stack.enter_context(locked(hidden, destination))
            if stores := _previous_stores(destination):
                os.replace(stores[0], destination)
            for leftover in os.listdir(hidden):
                if leftover != _LOCK and not leftover.startswith(lease.NAME.format("")):
                    _discard(os.path.join(hidden, leftover))
            scratch = tempfile.mkdtemp(dir=hidden)
            stack.callback(_discard, scratch)
            for name in (_NEW, _IN_USE):
                os.mkdir(os.path.join(scratch, name))
        yield Draft(destination, scratch, require_lock)


def _discard(scratch: str) -> None:
    """Remove a scratch folder. Its mark goes first, so that no run publishes half a draft."""
    with contextlib.suppress(OSError):
        os.rmdir(os.path.join(scratch, _IN_USE))
    shutil.rmtree(scratch, ignore_errors=True)


def _previous_stores(destination: str) -> list[str]:
    """What a run had put aside when it was killed between the two renames that replace a store."""
    if is_address(destination) or os.path.lexists(destination):
        return []
    return glob.glob(os.path.join(glob.escape(_hidden_folder(destination)), "*", _PREVIOUS))


def has_store_aside(destination: str) -> bool:
    return bool(_previous_stores(destination))


def has_leftovers(destination: str) -> bool:
    """Whether a run on this disk is writing the output, or was killed while it did."""
    return os.path.isdir(_hidden_folder(destination))
