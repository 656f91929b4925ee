"""Write NetCDF-4 whose chunks are compressed in the tasks that compute them.

netCDF-C creates the file, with its coordinates. h5py then adds each chunk as it is.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from propagate.errors import optional_module
from propagate.formats.cf.group import CfVariable
from propagate.formats.cf.writing import (
    Arrivals,
    CfLayout,
    CompressedChunks,
    encoders_for,
    storing_coordinates,
)
from propagate.formats.geotiff.deflating import deflated
from propagate.formats.netcdf.file import exclusive
from propagate.formats.variable import Contents, Tags, Variable
from propagate.numerics.arrays import Array
from propagate.storage.disk import EarlySync, raise_if_disk_is_full
from propagate_kernels.cpu.predictors import shuffled

_ISAL_LEVEL = 2
"""On shuffled bytes, this is nearly as fast as 1, and nearer to zlib's size."""


class NetcdfWriter:
    """A `Writer` of one or more variables."""

    def __init__(self, path: str, contents: Contents) -> None:
        self._netcdf4 = optional_module("netCDF4", "netcdf", "writing NetCDF")
        h5py = optional_module("h5py", "netcdf", "writing NetCDF")
        self._path, self._layout = path, CfLayout.of(contents)
        variables = self._layout.variables
        self.encoders, self._arrivals = encoders_for(variables, _compressed), Arrivals(variables)
        self._create()
        self._file = _FileThatDefersErrors(path, "r+")
        self._sync = EarlySync(self._file.fileno())
        with _calling_hdf5():
            self._hdf5 = h5py.File(self._file, "r+")
            self._arrays = [self._hdf5[variable.name] for variable in variables]

    def _create(self) -> None:
        layout = self._layout
        with self._opened("w") as dataset:
            with storing_coordinates():
                dataset.setncatts(layout.coordinates.attrs)
                for name, coord in layout.coordinates.variables.items():
                    _write_coordinate(dataset, name, coord)
            for variable in layout.variables:
                _create_variable(dataset, variable)

    @contextlib.contextmanager
    def _opened(self, mode: str) -> Iterator[Any]:
        try:
            with (
                _calling_hdf5(),
                self._netcdf4.Dataset(self._path, mode, format="NETCDF4") as dataset,
            ):
                yield dataset
        except OSError:
            raise_if_disk_is_full(self._path)
            raise

    def write(self, chunks: CompressedChunks) -> None:
        variable = self._layout.variables[chunks.variable_number]
        array = self._arrays[chunks.variable_number]
        with _calling_hdf5():
            for index, data in chunks.data.items():
                if index:
                    array.id.write_direct_chunk(tuple(np.multiply(index, variable.tile)), data)
                else:  # a single number has no chunks
                    array[()] = np.frombuffer(data, variable.dtype)[0]
        self._file.require_no_failure()
        self._sync.note(sum(map(len, chunks.data.values())))
        self._arrivals.note(chunks)

    def finish(self, tags: Sequence[Tags]) -> None:
        self._arrivals.require_all()
        self._sync.wait()
        self.close()
        self._file.require_no_failure()
        with self._opened("a") as dataset:
            for name, of_variable in self._layout.tags_by_variable(tags).items():
                (dataset[name] if name else dataset).setncatts(of_variable)
        with self._opened("r") as dataset:
            dataset.set_auto_maskandscale(False)
            for variable in self._layout.variables:
                dataset[variable.name].set_var_chunk_cache(size=1)
            self._arrivals.read_back(lambda name, window: dataset[name][window or ...])

    def close(self) -> None:
        self._sync.close()
        with exclusive(), contextlib.suppress(OSError, RuntimeError):
            self._hdf5.close()
        self._file.close()


def _add_dimensions(dataset: Any, sizes: Mapping[str, int]) -> None:
    for dim, size in sizes.items():
        if dim not in dataset.dimensions:
            dataset.createDimension(dim, size)


def _write_coordinate(dataset: Any, name: str, coord: CfVariable) -> None:
    if coord.dtype.kind == "S":  # as a row of characters
        characters = coord.values[..., None].copy().view("S1")
        coord = CfVariable((*coord.dims, f"string{coord.dtype.itemsize}"), characters, coord.attrs)
    _add_dimensions(dataset, coord.sizes)
    is_text = coord.dtype.kind == "U"
    stored = dataset.createVariable(name, str if is_text else coord.dtype, coord.dims)
    stored.set_auto_maskandscale(False)
    stored[...] = coord.values.astype(object) if is_text else coord.values
    stored.setncatts(coord.attrs)


def _create_variable(dataset: Any, variable: Variable) -> None:
    _add_dimensions(dataset, variable.frame.sizes)
    dataset.createVariable(
        variable.name,
        variable.dtype,
        variable.frame.dims,
        compression="zlib",
        complevel=1,
        shuffle=True,
        chunksizes=variable.tile or None,
        fill_value=variable.nodata,
    ).setncatts(variable.attrs)


def _compressed(chunk: Array) -> bytes:
    """A chunk as HDF5's shuffle and deflate filters store it. A single number has no filters."""
    return deflated(shuffled(chunk), _ISAL_LEVEL) if chunk.ndim else chunk.tobytes()


class _FileThatDefersErrors(io.FileIO):
    """A file that hides a failed write from HDF5, and keeps it for `require_no_failure`.

    HDF5 cannot close a file after a failed write, and may then crash.
    """

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = self._failure or error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return 0

    def require_no_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


@contextlib.contextmanager
def _calling_hdf5() -> Iterator[None]:
    """Hold the lock for a call into netCDF-C or h5py, which may share one copy of HDF5."""
    try:
        with exclusive():
            yield
    except RuntimeError as error:
        raise OSError(f"{error}; the disk may be full") from error
