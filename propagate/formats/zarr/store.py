"""A Zarr store's groups and arrays, with what xarray does not say of them."""

from __future__ import annotations

import itertools
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import xarray as xr
from xarray.core import indexing  # as xarray's guide for back ends has it

from propagate.conventions.band_metadata import BandMetadata
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.cf.chunks import LARGEST_CHUNK, Selection, in_whole, open_undecoded
from propagate.formats.identity import Files, RemoteFiles
from propagate.formats.signatures import ZARR_MARKS, is_zarr
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, DType
from propagate.paths import is_address, is_on_the_web, split_folder, split_query, within
from propagate.raster.frame import raster_dims
from propagate.raster.indexing import Shape, Window, ceil_div
from propagate.storage import lookup
from propagate.storage.snapshot import Snapshot
from propagate.storage.waiting import concurrently

if TYPE_CHECKING:
    from propagate.formats.zarr.remote import RemoteZarr


_COMPRESSORS = ("blosc", "zstd", "zlib", "gzip", "lz4")
"""Their streams say all that is needed to decompress them."""


@dataclass(frozen=True)
class ZarrVariable:
    folder: str = field(repr=False)
    shape: Shape
    chunk: Shape
    dtype: DType
    compressor: str | None
    prefix: tuple[str, ...]
    separator: str
    """A chunk's name is the prefix and its index, joined by this."""
    snapshot: Snapshot | None = field(default=None, compare=False)
    """Of a remote store."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, array: Any, folder: str, snapshot: Snapshot | None = None) -> ZarrVariable | None:
        """From one of Zarr's arrays. None if it has filters, shards, or any order but C's."""
        metadata, dtype = array.metadata.to_dict(), np.dtype(array.dtype)
        if dtype.kind not in "iuf" or not array.ndim:
            return None
        read = _of_format_2 if metadata["zarr_format"] == 2 else _of_format_3
        if (layout := read(metadata, dtype)) is None:
            return None
        variable = cls(folder, tuple(array.shape), tuple(array.chunks), *layout, snapshot)
        is_small = math.prod(variable.chunk) * dtype.itemsize <= LARGEST_CHUNK
        return variable if is_small and variable.compressor in (None, *_COMPRESSORS) else None

    def layout(self) -> ZarrVariable:
        return self

    def decompressed(self, index: Shape) -> bytes | memoryview | None:
        import numcodecs

        name = self.separator.join((*self.prefix, *map(str, index)))
        try:
            stored = self._stored(within(self.folder, name))
            if stored is None or self.compressor is None:
                return stored
            if self.compressor == "blosc" and not _has_its_stated_length(stored):
                raise ValueError
            return memoryview(numcodecs.get_codec({"id": self.compressor}).decode(stored)).cast("B")
        except FileNotFoundError:
            return None
        except PropagateError:
            raise
        except Exception:  # each codec has errors of its own
            raise OSError(f"its chunk {name} cannot be decompressed") from None

    def _stored(self, path: str) -> bytes | None:
        if self.snapshot is not None:
            return self.snapshot.content(path)
        with open(path, "rb", buffering=0) as file:
            return file.read()


def _has_its_stated_length(blosc: bytes) -> bool:
    """Blosc trusts the length in its header, and would read past the end."""
    return int.from_bytes(blosc[12:16], "little") == len(blosc)


class _ChunkFormat(NamedTuple):
    dtype: DType
    compressor: str | None
    prefix: tuple[str, ...]
    separator: str


def _of_format_2(metadata: Mapping[str, Any], dtype: DType) -> _ChunkFormat | None:
    if metadata["filters"] or metadata["order"] != "C":
        return None
    compressor = metadata["compressor"] and metadata["compressor"]["id"]
    return _ChunkFormat(dtype, compressor, (), metadata["dimension_separator"])


def _of_format_3(metadata: Mapping[str, Any], dtype: DType) -> _ChunkFormat | None:
    (serializer, *compressors), keys = metadata["codecs"], metadata["chunk_key_encoding"]
    if serializer["name"] != "bytes" or len(compressors) > 1 or metadata["storage_transformers"]:
        return None
    if metadata["chunk_grid"]["name"] != "regular" or keys["name"] not in ("default", "v2"):
        return None
    is_big_endian = serializer.get("configuration", {}).get("endian") == "big"
    return _ChunkFormat(
        dtype.newbyteorder(">" if is_big_endian else "<"),
        compressors[0]["name"] if compressors else None,
        ("c",) if keys["name"] == "default" else (),
        keys["configuration"]["separator"],
    )


_MOST_LISTED = 50_000
"""A remote array's chunks, beyond which finding each one's version takes too long."""


class FilesByWindow(NamedTuple):
    """Gives the files that a window of a local array draws on, whether or not they exist."""

    folder: str
    metadata: Any
    chunk: Shape
    selection: Selection

    def __call__(self, window: Window) -> list[str]:
        whole = in_whole(window, self.selection, self.metadata.shape)
        spans = (
            range(part.start // step, ceil_div(part.stop, step))
            for part, step in zip(whole, self.chunk, strict=True)
        )
        chunks = map(self.metadata.encode_chunk_key, itertools.product(*spans))
        names = ("zarr.json", ".zarray", ".zattrs", *chunks)
        return [os.path.normpath(os.path.join(self.folder, name)) for name in names]


@dataclass(frozen=True)
class ZarrStore:
    path: str = field(repr=False)
    remote: RemoteZarr | None = None

    @classmethod
    def at(cls, path: str) -> ZarrStore:
        if not is_address(path):
            return cls(path)
        from propagate.formats.zarr.remote import RemoteZarr

        return cls(path, RemoteZarr(path, Snapshot()))

    def access(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _node(self, name: str = "") -> Any:
        import zarr

        if self.remote is not None:
            return zarr.open(self.remote, path=name, mode="r")
        return zarr.open(os.path.join(self.path, name), mode="r")

    def _array(self, variable: str) -> Any:
        return self._node("" if self.is_one_array else variable)

    @property
    def is_one_array(self) -> bool:
        return _is_array(self._node())

    def in_its_group(self) -> tuple[ZarrStore, str] | None:
        """If the path leads to an array in a group with its coordinates: the group and name."""
        folder, name = split_folder(self.path)
        if self.is_one_array and is_zarr(folder) and _dimension_names(self._node()):
            return ZarrStore.at(folder), unquote(name) if is_on_the_web(folder) else name
        return None

    def groups(self) -> list[str]:
        paths = [""]
        if self.is_one_array:
            return paths
        for group in paths:  # which grows meanwhile
            if self.remote is None:
                names = sorted(os.listdir(os.path.join(self.path, group)))
            else:
                names = self.remote.names_in(group)
            inner = [f"{group}/{name}".strip("/") for name in names]
            are_groups = (concurrently if self.remote else map)(self._is_group, inner)
            paths += itertools.compress(inner, are_groups)
        return paths

    def _is_group(self, name: str) -> bool:
        if self.remote is None:
            is_node = is_zarr(os.path.join(self.path, name))
        else:
            is_node = any(self.remote.metadata(f"{name}/{mark}") for mark in ZARR_MARKS)
        return is_node and not _is_array(self._node(name))

    def open_raw(self, group: str) -> xr.Dataset:
        """Open a group lazily, and with nothing decoded."""
        node = self._node(group)
        if _is_array(node):
            return xr.Dataset({"values": _as_variable(node)})
        try:
            engine = xr.backends.ZarrBackendEntrypoint
            return open_undecoded(
                self.remote or self.path, engine, group=group or None, consolidated=False
            )
        except KeyError:  # some array has no names for its dimensions
            arrays = {name: _as_variable(array) for name, array in node.arrays()}
            return xr.Dataset(_without_clashes(arrays), attrs=dict(node.attrs))

    def folder_of(self, variable: str) -> str:
        return self.path if self.is_one_array else within(self.path, variable)

    def files_of(self, variables: Sequence[str]) -> Files:
        """The files of these arrays alone, since the store's others may be huge."""
        folders = {self.folder_of(name): name for name in variables}
        if self.remote is None:
            return Files.of(folders)
        snapshot, listed, is_complete = self.remote.snapshot, [], True
        for folder, name in folders.items():
            contents = lookup.listing(folder, "", True, _MOST_LISTED, snapshot.settings)
            if contents is not None:
                self.remote.require_none_missed(contents)
                snapshot.states |= contents
                listed.append(folder)
                continue
            chunks = self._chunk_names(name)
            is_complete &= chunks is not None
            keys = ("zarr.json", ".zarray", ".zattrs", *(chunks or ()))
            snapshot.find_all(within(folder, key) for key in keys)
            refused = [key for key in chunks or () if within(folder, key) in snapshot.forbidden]
            if refused and split_query(folder)[1]:  # a signature that fits its metadata has expired
                snapshot.require(within(folder, refused[0]))
            self.remote.refused_chunks += len(refused)
        return Files.of([], is_complete, RemoteFiles.seen_in(snapshot, listed))

    @property
    def warnings(self) -> list[str]:
        """Warnings of what `files_of` has met."""
        count = 0 if self.remote is None else self.remote.refused_chunks
        text = (
            f'has {count:,} chunks that are "forbidden", as is all that its server lacks. They '
            "were taken to hold the fill value."
        )
        return [text] if count else []

    def _chunk_names(self, variable: str) -> list[str] | None:
        """The name of every chunk that an array may have. None if there are too many."""
        try:
            node = self._array(variable)
        except FileNotFoundError:  # a coordinate that xarray has made up
            return []
        counts = list(map(ceil_div, node.shape, node.shards or node.chunks))
        if math.prod(counts) > LIMITS.get().remote_chunks:
            return None
        return [node.metadata.encode_chunk_key(index) for index in np.ndindex(*counts)]

    def files_by_window(self, variable: str, selection: Selection) -> FilesByWindow | None:
        if self.remote is not None:
            return None
        node = self._array(variable)
        chunk = node.shards or node.chunks
        return FilesByWindow(self.folder_of(variable), node.metadata, chunk, selection)

    def chunks_of(self, variable: str) -> ZarrVariable | None:
        node = self._array(variable)
        snapshot = None if self.remote is None else self.remote.snapshot
        return ZarrVariable.of(node, self.folder_of(variable), snapshot)

    def with_fill_value(self, band: BandMetadata, variable: str, spec: FileSpec) -> BandMetadata:
        """Add the fill value as nodata, since chunks that were never written hold it.

        Libraries default to 0, which is data too.
        """
        node = self._array(variable)
        if node.fill_value is None or "_FillValue" in node.attrs or band.dtype.kind == "b":
            return band
        fill, is_format_2 = np.asarray(node.fill_value).item(), node.metadata.zarr_format == 2
        if fill == 0 and not is_format_2:
            return band
        if "_FillValue" not in band.tags:
            band = replace(band, more_nodata=((fill, "Zarr's fill value"),))
        if fill != 0 or spec.nodata or 0 in (band.number("nodata"), band.number("missing_value")):
            return band
        return band.with_warning(
            "has the fill value 0, which was taken as nodata, as xarray does. If its zeros are "
            "data, add nodata=none; if not, nodata=0."
        )


def _is_array(node: object) -> bool:
    return hasattr(node, "shape")


def _dimension_names(array: Any) -> tuple[str, ...]:
    names = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    return tuple(names) if names and all(names) else ()


def _as_variable(array: Any) -> xr.Variable:
    dims = _dimension_names(array) or raster_dims(array.ndim)
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    encoding = {"preferred_chunks": dict(zip(dims, array.chunks, strict=True))}
    return xr.Variable(dims, indexing.LazilyIndexedArray(_LazyArray(array)), attrs, encoding)


def _without_clashes(variables: dict[str, xr.Variable]) -> dict[str, xr.Variable]:
    """Arrays of other shapes get dimensions of their own. The largest keep the usual names."""
    sizes: dict[object, int] = {}
    kept = {}
    for name, variable in sorted(variables.items(), key=lambda item: -item[1].size):
        if variable.ndim == 1 and name in sizes:
            variable.dims = (name,)
        elif any(sizes.get(dim, size) != size for dim, size in variable.sizes.items()):
            variable.dims = tuple(f"{name}_{dim}" for dim in variable.dims)
        sizes |= variable.sizes
        kept[name] = variable
    return kept


class _LazyArray(xr.backends.BackendArray):
    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Array:
        support = indexing.IndexingSupport.BASIC
        values = indexing.explicit_indexing_adapter(
            key, self.shape, support, self._array.__getitem__
        )
        return np.asarray(values)
