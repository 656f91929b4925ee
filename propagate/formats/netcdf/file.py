"""Use netCDF-C, which is not thread-safe, from many threads.

Every call into it is made under one lock: opening, closing and reading attributes as well. xarray
locks only the reading of values, and closes files from whichever thread drops them. So its file
cache is not used, and files are closed here, under the lock.
"""

from __future__ import annotations

import mmap
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TYPE_CHECKING

import numpy as np
import xarray as xr
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from propagate.formats.cf.undecoded import open_undecoded
from propagate.formats.handles import kept_open
from propagate.storage.snapshot import File

if TYPE_CHECKING:
    import netCDF4

Lock = AbstractContextManager[object]

_MOST_OPEN_FILES = 16
_SMALL_FILE = 2**22

_lock = threading.Lock()
_open_files: OrderedDict[str, netCDF4.Dataset] = OrderedDict()


@contextmanager
def exclusive(xarray_lock: Lock = NETCDF4_PYTHON_LOCK) -> Iterator[None]:
    """Keep out our other threads, and those that read the user's own xarray arrays."""
    with _lock, xarray_lock:
        yield


@dataclass(frozen=True)
class NetcdfFile(xr.backends.FileManager):  # type: ignore[type-arg]
    """A file to read, which xarray may use within `access`, and only there."""

    file: File
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    xarray_lock: Lock = NETCDF4_PYTHON_LOCK
    """It travels to a worker as the lock of the user's arrays does, and so stays the same one."""

    @contextmanager
    def access(self) -> Iterator[None]:
        with kept_open, exclusive(self.xarray_lock):
            kept_open.close_at_end(__name__, partial(_close_all, self.xarray_lock))
            yield

    def acquire(self, needs_lock: bool = True) -> netCDF4.Dataset:
        if self.token not in _open_files:
            if len(_open_files) >= _MOST_OPEN_FILES:
                _open_files.popitem(last=False)[1].close()
            _open_files[self.token] = self.opened()
        _open_files.move_to_end(self.token)
        return _open_files[self.token]

    def opened(self) -> netCDF4.Dataset:
        import netCDF4

        return netCDF4.Dataset(str(self.file))

    def acquire_context(self, needs_lock: bool = True) -> AbstractContextManager[netCDF4.Dataset]:
        return nullcontext(self.acquire())

    def close(self, needs_lock: bool = True) -> None:
        """Do nothing: the file is closed at the end of `access`, or of the run around it."""

    def groups(self) -> list[str]:
        return [group.path.strip("/") for group in groups_in(self.acquire())]

    def open_raw(self, group: str) -> xr.Dataset:
        """Open a group lazily, and with nothing decoded."""
        store = xr.backends.NetCDF4DataStore(self, group or None, mode="r", lock=False)  # type: ignore[no-untyped-call]
        if isinstance(self.file, str):
            with open(self.file, "rb") as file:
                require_whole(file)
        return open_undecoded(store, xr.backends.StoreBackendEntrypoint)


def groups_in(root: netCDF4.Dataset) -> Iterator[netCDF4.Dataset]:
    yield root
    for group in root.groups.values():
        yield from groups_in(group)


def forget(token: str) -> None:
    """Close a file that has failed, so that it is opened anew. To be called under the lock."""
    if token in _open_files:
        with suppress(Exception):
            _open_files.pop(token).close()


def _close_all(xarray_lock: Lock) -> None:
    with exclusive(xarray_lock):
        while _open_files:
            _open_files.popitem()[1].close()


def require_whole(file: IO[bytes]) -> None:
    """Raise `OSError` for a classic file that is cut short.

    netCDF reads the missing end as zeros, unless the file is opened from memory.
    """
    file.seek(0)
    if file.read(3) != b"CDF":
        return
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        if len(content) > _SMALL_FILE:
            _last_values(memoryview(content))
            return
        # It reads a header in blocks, which may reach past the end of a small file that is whole.
        # So that is padded in two ways, and is whole if the padding makes no difference.
        padded = [content[:] + byte * (len(content) + 2**16) for byte in (b"\0", b"\xff")]
        if _last_values(memoryview(padded[0])) == _last_values(memoryview(padded[1])):
            return
    except (OSError, RuntimeError):
        pass
    raise OSError("it is shorter than its header says")


def _last_values(content: memoryview) -> list[bytes]:
    import netCDF4

    with netCDF4.Dataset("in memory", memory=content) as dataset:
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
        variables = [one for one in dataset.variables.values() if one.size]
        return [np.asarray(one[(-1,) * one.ndim or ...]).tobytes() for one in variables]
