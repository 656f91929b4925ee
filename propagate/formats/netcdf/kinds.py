"""Choose how a NetCDF file is opened. netCDF-C cannot be given a remote one, or one with texts."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import xarray as xr

from propagate.errors import optional_module
from propagate.formats.cf.undecoded import open_undecoded
from propagate.formats.netcdf.file import NetcdfFile, exclusive, forget, groups_in, require_whole
from propagate.paths import display_name, is_address
from propagate.raster.axes import is_in_degrees
from propagate.storage.copies import local_copy
from propagate.storage.snapshot import RemoteFile, RemoteObject, Snapshot

_CLASSIC = b"CDF"
_MOST_BEING_READ = 1000

_being_read: dict[str, RemoteFile] = {}
"""By token. It is used only under netCDF's lock."""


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

    def note(name: bytes, found: Any) -> None:
        if found.type == h5py.h5o.TYPE_DATASET:
            variables.append(h5py.h5d.open(root.id, name))

    try:
        with exclusive(), h5py.File(path, "r", driver="stdio", locking=False) as root:
            h5py.h5o.visit(root.id, note, info=True)
            return any(one.dtype.hasobject for one in variables) and all(
                h5py.h5z.filter_avail(filters.get_filter(k)[0])
                for filters in (one.get_create_plist() for one in variables)
                for k in range(filters.get_nfilters())
            )
    except (OSError, RuntimeError, TypeError):  # netCDF-C will say what is wrong with it
        return False


@dataclass(frozen=True)
class _ThroughH5netcdf(NetcdfFile):
    def opened(self) -> Any:
        # HDF5 shares nothing between openings whose drivers differ.
        return self._open(self.file, driver="stdio")

    def _open(self, file: object, **options: str) -> Any:
        h5netcdf = optional_module("h5netcdf", "netcdf", "reading NetCDF-4")
        return h5netcdf.File(file, "r", phony_dims="sort", decode_vlen_strings=True, **options)

    def groups(self) -> list[str]:
        return [group.name.strip("/") for group in groups_in(self.acquire())]

    def open_raw(self, group: str) -> xr.Dataset:
        kind: Any = _Hdf5Store
        store = kind(self, group or None, mode="r", lock=False)
        return open_undecoded(store, xr.backends.StoreBackendEntrypoint)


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
                if self.token in _being_read and (failure := _being_read[self.token].failure):
                    forget(self.token)
                    del _being_read[self.token]
                    raise failure from None

    def opened(self) -> Any:
        if len(_being_read) > _MOST_BEING_READ:
            del _being_read[next(iter(_being_read))]
        _being_read[self.token] = RemoteFile(self.file)
        return self._open(_being_read[self.token])


@dataclass(frozen=True)
class _RemoteClassic(NetcdfFile):
    """A classic file, which is copied whole to a temporary one."""

    file: RemoteObject = field(repr=False)

    def opened(self) -> Any:
        import netCDF4

        def fill(copy: IO[bytes]) -> None:
            self.file.copy_to(copy)
            require_whole(copy)
            copy.truncate(2 * self.file.state.size + 2**16)  # netCDF reads a header in large blocks

        content = local_copy((self.file, "padded"), fill)
        return netCDF4.Dataset("in memory", memory=memoryview(content))


class _Hdf5Store(xr.backends.H5NetCDFStore):
    def get_variables(self) -> dict[str, xr.Variable]:
        """Leave out ragged variables, which xarray fails to decode, and which are no rasters."""
        import h5py

        return {
            name: self.open_store_variable(name, one)  # type: ignore[no-untyped-call]
            for name, one in self.ds.variables.items()
            if h5py.check_vlen_dtype(np.dtype(one.dtype)) in (None, str, bytes)
        }


def has_cf_positions(path: str) -> bool:
    """Whether an HDF5 file places its variables as CF does. False without the netCDF library."""
    if importlib.util.find_spec("netCDF4") is None:
        return False
    try:
        file = netcdf_at(path)
        with file.access():
            return any(
                "grid_mapping" in _attributes_of(one)
                or (one.dimensions == (name,) and is_in_degrees(_attributes_of(one), "x"))
                for group in groups_in(file.acquire())
                for name, one in group.variables.items()
            )
    except (OSError, RuntimeError, AttributeError, ValueError):
        return False


def _attributes_of(variable: Any) -> dict[str, Any]:
    if not hasattr(variable, "ncattrs"):  # it is h5netcdf's
        return dict(variable.attrs)
    return {name: variable.getncattr(name) for name in variable.ncattrs()}
