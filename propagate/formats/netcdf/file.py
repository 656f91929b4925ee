"""Open a NetCDF file: by netCDF-C, which is not thread-safe, or else by h5netcdf.

Every call into it is made under one lock: opening, closing and reading attributes as well.
"""

from __future__ import annotations

import importlib.util
import mmap
import posixpath
import sys
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from propagate.errors import optional_module
from propagate.formats.cf.group import CfVariable, Group
from propagate.formats.handles import kept_open
from propagate.numerics.arrays import Array, DType
from propagate.paths import display_name, is_address
from propagate.raster.indexing import Shape
from propagate.raster.pairing import is_in_degrees
from propagate.storage.copies import local_copy
from propagate.storage.snapshot import File, RemoteFile, RemoteObject, Snapshot

if TYPE_CHECKING:
    import netCDF4


Lock = AbstractContextManager[object]

_MOST_OPEN_FILES = 16
_MOST_REMOTE_FILES = 1000
_SMALL_FILE = 2**22
_CLASSIC = b"CDF"

_lock = threading.Lock()
_open_files: OrderedDict[str, netCDF4.Dataset] = OrderedDict()
_remote_files: dict[str, RemoteFile] = {}
"""Both are by token, and are used only under the lock."""


class XarrayLock(NamedTuple):
    """The lock under which xarray reads the user's own arrays, if it has been imported."""

    carried: Lock | None = None
    """On a worker, the lock that was pickled with this. The user's arrays bring the same one."""

    def get(self) -> Lock | None:
        module = sys.modules.get("xarray.backends.netCDF4_")
        return self.carried or getattr(module, "NETCDF4_PYTHON_LOCK", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return XarrayLock, (self.get(),)


@contextmanager
def exclusive(xarray_lock: XarrayLock = XarrayLock()) -> Iterator[None]:  # noqa: B008
    """Keep out our other threads, and xarray's."""
    with _lock, xarray_lock.get() or nullcontext():
        yield


@dataclass(frozen=True)
class NetcdfFile:
    """A file that may be read within `access`, and only there."""

    file: File
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    xarray_lock: XarrayLock = field(default=XarrayLock(), compare=False)

    @contextmanager
    def access(self) -> Iterator[None]:
        with kept_open, exclusive(self.xarray_lock):
            kept_open.close_at_end(__name__, partial(_close_all, self.xarray_lock))
            yield

    def root(self) -> netCDF4.Dataset:
        if self.token not in _open_files:
            if len(_open_files) >= _MOST_OPEN_FILES:
                _open_files.popitem(last=False)[1].close()
            _open_files[self.token] = self._open_root()
        _open_files.move_to_end(self.token)
        return _open_files[self.token]

    def _open_root(self) -> netCDF4.Dataset:
        import netCDF4

        return netCDF4.Dataset(str(self.file))

    def groups(self) -> list[str]:
        return [path for path, _ in _groups_in(self.root())]

    def member(self, path: str) -> Any:
        """A group or a variable, as the library has it."""
        return self.root()[path] if path else self.root()

    def open_group(self, path: str) -> Group:
        """A group's attributes and variables, except for ragged ones, which are no rasters."""
        if isinstance(self.file, str):
            with open(self.file, "rb") as file:
                _require_whole(file)
        group, variables = self.member(path), {}
        for name, variable in group.variables.items():
            dtype: Any = np.dtype(object if variable.dtype is str else variable.dtype)
            if (dtype.metadata or {}).get("vlen", str) in (str, bytes):
                data = _StoredArray(self, posixpath.join(path, name), variable.shape, dtype)
                tile = variable.chunking() if hasattr(variable, "chunking") else variable.chunks
                tile = tuple(tile) if isinstance(tile, list | tuple) else ()
                variables[name] = CfVariable(variable.dimensions, data, _attrs(variable), tile)
        return Group(variables, _attrs(group))


@dataclass(frozen=True)
class _StoredArray:
    file: NetcdfFile
    path: str
    shape: Shape
    dtype: DType

    def __getitem__(self, index: Any) -> Array:
        variable = self.file.member(self.path)
        if hasattr(variable, "ncattrs"):
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
        return np.asarray(variable[index])


def _attrs(member: Any) -> dict[str, Any]:
    if hasattr(member, "ncattrs"):
        return {name: member.getncattr(name) for name in member.ncattrs()}
    return {  # h5netcdf's
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in member.attrs.items()
    }


def _groups_in(root: netCDF4.Dataset, path: str = "") -> Iterator[tuple[str, netCDF4.Dataset]]:
    yield path, root
    for name, group in root.groups.items():
        yield from _groups_in(group, posixpath.join(path, name))


def _close_all(xarray_lock: XarrayLock) -> None:
    with exclusive(xarray_lock):
        while _open_files:
            _open_files.popitem()[1].close()


def _require_whole(file: IO[bytes]) -> None:
    """Raise `OSError` for a classic file that is cut short.

    netCDF reads the missing end as zeros, unless the file is opened from memory.
    """
    file.seek(0)
    if file.read(3) != _CLASSIC:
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
        variables = [variable for variable in dataset.variables.values() if variable.size]
        return [
            np.asarray(variable[(-1,) * variable.ndim or ...]).tobytes() for variable in variables
        ]


def netcdf_at(path: str) -> NetcdfFile:
    if is_address(path):
        file = Snapshot().require(path)
        return _RemoteClassic(file) if file.read((0, 3)) == _CLASSIC else _RemoteHdf5(file)
    return _ThroughH5netcdf(path) if _has_texts(path) else NetcdfFile(path)


def _has_texts(path: str) -> bool:
    """Whether a file has a variable of texts or ragged rows, and h5py can decompress all of it.

    Two of netCDF-C's openings of such a file share a pointer, which dangles once one is closed. So
    ours would crash the process if the user's xarray had the file open too.
    """
    with open(path, "rb") as file:
        if file.read(3) == _CLASSIC:
            return False
    h5py = optional_module("h5py", "netcdf", f"reading {display_name(path)}")
    variables: list[Any] = []

    def note(name: bytes, info: Any) -> None:
        if info.type == h5py.h5o.TYPE_DATASET:
            variables.append(h5py.h5d.open(root.id, name))

    try:
        with exclusive(), h5py.File(path, "r", driver="stdio", locking=False) as root:
            h5py.h5o.visit(root.id, note, info=True)
            return any(variable.dtype.hasobject for variable in variables) and all(
                h5py.h5z.filter_avail(filters.get_filter(k)[0])
                for filters in (variable.get_create_plist() for variable in variables)
                for k in range(filters.get_nfilters())
            )
    except (OSError, RuntimeError, TypeError):  # netCDF-C will say what is wrong with it
        return False


@dataclass(frozen=True)
class _ThroughH5netcdf(NetcdfFile):
    def _open_root(self) -> Any:
        # HDF5 shares nothing between openings whose drivers differ.
        return self._open(self.file, driver="stdio")

    def _open(self, file: object, **options: str) -> Any:
        h5netcdf = optional_module("h5netcdf", "netcdf", "reading NetCDF-4")
        return h5netcdf.File(file, "r", phony_dims="sort", decode_vlen_strings=True, **options)


@dataclass(frozen=True)
class _RemoteHdf5(_ThroughH5netcdf):
    """NetCDF-4, which is read in parts."""

    file: RemoteObject = field(repr=False)

    @contextmanager
    def access(self) -> Iterator[None]:
        with super().access():
            try:
                yield
            finally:
                # HDF5 may take a failed read for an attribute that is not there.
                if self.token in _remote_files and (failure := _remote_files[self.token].failure):
                    with suppress(Exception):  # it is opened anew when it is next read
                        _open_files.pop(self.token).close()
                    del _remote_files[self.token]
                    raise failure from None

    def _open_root(self) -> Any:
        if len(_remote_files) > _MOST_REMOTE_FILES:
            del _remote_files[next(iter(_remote_files))]
        _remote_files[self.token] = RemoteFile(self.file)
        return self._open(_remote_files[self.token])


@dataclass(frozen=True)
class _RemoteClassic(NetcdfFile):
    """A classic file, which is copied whole to a temporary one."""

    file: RemoteObject = field(repr=False)

    def _open_root(self) -> Any:
        import netCDF4

        def fill(copy: IO[bytes]) -> None:
            self.file.copy_to(copy)
            _require_whole(copy)
            copy.truncate(2 * self.file.state.size + 2**16)  # netCDF reads a header in large blocks

        content = local_copy((self.file, "padded"), fill)
        return netCDF4.Dataset("in memory", memory=memoryview(content))


def has_cf_positions(path: str) -> bool:
    """Whether an HDF5 file places its variables as CF does. False without the netCDF library."""
    if importlib.util.find_spec("netCDF4") is None:
        return False
    try:
        file = netcdf_at(path)
        with file.access():
            return any(
                "grid_mapping" in _attrs(variable)
                or (variable.dimensions == (name,) and is_in_degrees(_attrs(variable), "x"))
                for _, group in _groups_in(file.root())
                for name, variable in group.variables.items()
            )
    except (OSError, RuntimeError, AttributeError, ValueError):
        return False
