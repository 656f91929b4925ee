"""Keep two runs from writing one output, on any kind of disk."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

import locket

from propagate.storage import lease
from propagate.storage.lease import Busy, DiskFolder, Lease

_LOCK = "lock"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)
"""The last is Linux's own ENOTSUPP, which some file systems let out."""
_TRIES = 50


def is_part_of_lock(name: str) -> bool:
    return name == _LOCK or name.startswith(lease.NAME.format(""))


@contextlib.contextmanager
def locked(folder: str, destination: str) -> Iterator[Callable[[], None]]:
    """Makes the folder, and removes it if it ends up empty. Gives a check that the lock holds.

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
