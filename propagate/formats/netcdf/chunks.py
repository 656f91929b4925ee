"""Inflate a NetCDF-4 variable's chunks with ISA-L. HDF5 would do that on one thread at a time."""

from __future__ import annotations

import functools
import math
import posixpath
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import igzip_lib

from propagate.errors import optional_module
from propagate.formats.cf.chunks import LARGEST_CHUNK
from propagate.formats.netcdf.file import NetcdfFile, exclusive
from propagate.numerics.arrays import Array, DType
from propagate.raster.indexing import Shape, ceil_div
from propagate.storage.snapshot import File, open_binary
from propagate_kernels.cpu.predictors import unshuffled

_DEFLATE, _SHUFFLE = 1, 2
_MOST_CHUNKS = 2**21
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class _Layout:
    path: File
    shape: Shape
    chunk: Shape
    dtype: DType
    is_shuffled: bool
    spans: Array
    """For each chunk, its offset and length in the file. Both are 0 if HDF5 must read it."""

    def decompressed(self, index: Shape) -> bytes | memoryview | None:
        offset, length = self.spans[index].tolist()
        size = math.prod(self.chunk) * self.dtype.itemsize
        with open_binary(self.path) as file:
            file.seek(offset)
            stored = file.read(min(length, 2 * LARGEST_CHUNK))
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        try:
            inflated = inflater.decompress(stored, size + 1)
        except igzip_lib.IsalError:  # type: ignore[misc]
            return None
        if not inflater.eof or len(inflated) != size:
            return None
        if not self.is_shuffled:
            return inflated
        return unshuffled(np.frombuffer(inflated, "u1").reshape(self.dtype.itemsize, -1)).data


@dataclass(frozen=True)
class Hdf5Variable:
    file: NetcdfFile
    name: str
    """Its path within the file."""

    def layout(self) -> _Layout | None:
        return _layout(self)


@functools.lru_cache(maxsize=64)
def _layout(variable: Hdf5Variable) -> _Layout | None:
    """Where a variable's chunks lie in its file. None if they must be left to netCDF."""
    path, (group, name) = variable.file.file, posixpath.split(variable.name)
    # As a Python file, it takes no lock that could clash with netCDF's own on the same path.
    with open_binary(path) as file:
        # After a user block, HDF5's versions differ in where they count offsets from.
        if file.read(8) != _HDF5_SIGNATURE or sys.byteorder != "little":
            return None
        h5py = optional_module("h5py", "netcdf", "reading NetCDF-4")
        try:
            with exclusive(variable.file.xarray_lock), h5py.File(file, "r") as root:
                # netCDF renames a variable that has a dimension's name and is not its axis.
                renamed = posixpath.join(group, f"_nc4_non_coord_{name}")
                dataset = root[renamed if renamed in root else variable.name]
                return _layout_of(dataset, path) if dataset.file == root else None
        except Exception:  # whatever h5py makes of an odd file, netCDF has the last word on it
            return None


def _layout_of(dataset: Any, path: File) -> _Layout | None:
    properties, dtype, chunk = dataset.id.get_create_plist(), dataset.dtype, dataset.chunks
    filters = [properties.get_filter(k)[0] for k in range(properties.get_nfilters())]
    if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or dtype.kind not in "iuf":
        return None
    counts = tuple(map(ceil_div, dataset.shape, chunk))
    if math.prod(counts) > _MOST_CHUNKS or math.prod(chunk) * dtype.itemsize > LARGEST_CHUNK:
        return None
    if dataset.id.get_type() != sys.modules["h5py"].h5t.py_create(dtype):  # such as 12 bits of 16
        return None
    if dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None:
        return None  # HDF5's index then has that axis first, and `chunk_iter` does not undo it
    spans = np.zeros((*counts, 2), np.int64)

    def note(stored: Any) -> None:
        if not stored.filter_mask:  # else a filter was skipped for this one
            index = tuple(at // step for at, step in zip(stored.chunk_offset, chunk, strict=True))
            spans[index] = stored.byte_offset, stored.size

    dataset.id.chunk_iter(note)
    return _Layout(path, dataset.shape, chunk, dtype, _SHUFFLE in filters, spans)
