"""A NetCDF file on a server or in a bucket. netCDF-C can read neither through Python."""

from __future__ import annotations

import mmap
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from propagate.errors import PropagateError, optional_module
from propagate.paths import display_name
from propagate.sources.netcdf import NetcdfFile, forget, groups_in, require_whole
from propagate.sources.undecoded import open_undecoded
from propagate.storage.snapshot import RemoteFile, RemoteObject, open_binary

_CLASSIC = b"CDF"
_MOST_COPIES, _MOST_COPIED_BYTES = 64, 2**31
_MOST_BEING_READ = 1000

_copies: OrderedDict[RemoteObject, mmap.mmap] = OrderedDict()
_being_read: dict[str, RemoteFile] = {}
"""By token. Like the copies, these are used only under netCDF's lock."""


@dataclass(frozen=True)
class RemoteNetcdf(NetcdfFile):
    """NetCDF-4 is read in parts, by h5netcdf. A classic file is copied whole to a temporary one."""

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

    @property
    def _is_classic(self) -> bool:
        with open_binary(self.file) as file:
            return file.read(len(_CLASSIC)) == _CLASSIC

    def opened(self) -> Any:
        name = display_name(self.file.address)
        if self._is_classic:
            import netCDF4

            return netCDF4.Dataset("in memory", memory=memoryview(_copy_of(self.file)))
        h5netcdf = optional_module("h5netcdf", "netcdf", f"reading {name}")
        if len(_being_read) > _MOST_BEING_READ:
            del _being_read[next(iter(_being_read))]
        file = _being_read[self.token] = RemoteFile(self.file)
        return h5netcdf.File(file, "r", phony_dims="sort", decode_vlen_strings=True)

    def groups(self) -> list[str]:
        if self._is_classic:
            return [""]
        return [group.name.strip("/") for group in groups_in(self.acquire())]

    def open_raw(self, group: str) -> xr.Dataset:
        kind: Any = xr.backends.NetCDF4DataStore if self._is_classic else _Hdf5Store
        store = kind(self, group or None, mode="r", lock=False)
        return open_undecoded(store, xr.backends.StoreBackendEntrypoint)


class _Hdf5Store(xr.backends.H5NetCDFStore):
    def get_variables(self) -> dict[str, xr.Variable]:
        """Leave out ragged variables, which xarray fails to decode, and which are no rasters."""
        import h5py

        return {
            name: self.open_store_variable(name, one)  # type: ignore[no-untyped-call]
            for name, one in self.ds.variables.items()
            if h5py.check_vlen_dtype(np.dtype(one.dtype)) in (None, str, bytes)
        }


def _copy_of(source: RemoteObject) -> mmap.mmap:
    """A local copy of an object, in a file with no name so that nothing is left behind."""
    if source not in _copies:
        with tempfile.TemporaryFile() as copy, open_binary(source) as file:
            try:
                shutil.copyfileobj(file, copy, 2**23)
                copy.flush()
            except OSError as error:
                raise PropagateError(
                    f"cannot copy {display_name(source.address)} to {tempfile.gettempdir()}: "
                    f"{error.strerror}. Set TMPDIR to a folder with more room."
                ) from None
            require_whole(copy)
            copy.truncate(2 * source.state.size + 2**16)  # netCDF reads a header in large blocks
            _copies[source] = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    _copies.move_to_end(source)
    while len(_copies) > 1 and (
        len(_copies) > _MOST_COPIES or sum(one.state.size for one in _copies) > _MOST_COPIED_BYTES
    ):
        _copies.popitem(last=False)
    return _copies[source]
