"""A Zarr store's groups and arrays."""

from __future__ import annotations

import base64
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

from propagate.conventions.band_metadata import BandMetadata
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.cf.chunks import LARGEST_CHUNK
from propagate.formats.cf.group import CfVariable, Group
from propagate.formats.identity import Files, RemoteFiles
from propagate.formats.signatures import ZARR_MARKS, is_zarr
from propagate.limits import LIMITS
from propagate.numerics.arrays import DType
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
_ARRAY_METADATA = ("zarr.json", ".zarray", ".zattrs")


@dataclass(frozen=True)
class ZarrVariable:
    """An array whose chunks are read without Zarr: a `ChunkedVariable`, and its own layout."""

    folder: str = field(repr=False)
    shape: Shape
    chunk: Shape
    dtype: DType
    compressor: str | None
    prefix: tuple[str, ...]
    separator: str
    """A chunk's name is the prefix and its index, joined by this."""
    snapshot: Snapshot | None = field(default=None, compare=False)
    """None for a local store."""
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

    def __call__(self, window: Window) -> list[str]:
        spans = (
            range(part.start // step, ceil_div(part.stop, step))
            for part, step in zip(window, self.chunk, strict=True)
        )
        chunks = map(self.metadata.encode_chunk_key, itertools.product(*spans))
        names = (*_ARRAY_METADATA, *chunks)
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

    def open_group(self, path: str) -> Group:
        import zarr

        node = self._node(path)
        if _is_array(node):
            return Group({"values": _as_variable(node, fill_is_nodata=False)})
        store = self.remote or self.path
        node = zarr.open_group(store, path=path, mode="r", use_consolidated=False)
        arrays = dict(sorted(node.arrays()))
        # xarray names the dimensions, and in format 2 has the fill value stand for nodata.
        is_xarrays = all(_dimension_names(array) or not array.ndim for array in arrays.values())
        fill_is_nodata = is_xarrays and node.metadata.zarr_format == 2
        variables = {name: _as_variable(array, fill_is_nodata) for name, array in arrays.items()}
        return Group(variables if is_xarrays else _without_clashes(variables), _attrs(node))

    def folder_of(self, variable: str) -> str:
        return self.path if self.is_one_array else within(self.path, variable)

    def files_of(self, variables: Sequence[str]) -> tuple[Files, list[str]]:
        """The files of these arrays alone, since the others may be huge, and any warning."""
        folders = {self.folder_of(name): name for name in variables}
        if self.remote is None:
            return Files.of(folders), []
        snapshot, listed, is_complete, forbidden = self.remote.snapshot, [], True, 0
        for folder, name in folders.items():
            contents = lookup.listing(folder, "", True, _MOST_LISTED, snapshot.settings)
            if contents is not None:
                self.remote.require_none_missed(contents)
                snapshot.states |= contents
                listed.append(folder)
                continue
            chunks = self._chunk_names(name)
            is_complete &= chunks is not None
            keys = (*_ARRAY_METADATA, *(chunks or ()))
            snapshot.find_all(within(folder, key) for key in keys)
            refused = [key for key in chunks or () if within(folder, key) in snapshot.forbidden]
            if refused and split_query(folder)[1]:  # a signature that fits its metadata has expired
                snapshot.require(within(folder, refused[0]))
            forbidden += len(refused)
        warning = (
            f'has {forbidden:,} chunks that are "forbidden", as is all that its server lacks. They '
            "were taken to hold the fill value."
        )
        files = Files.of([], is_complete, RemoteFiles.seen_in(snapshot, listed))
        return files, [warning] if forbidden else []

    def _chunk_names(self, variable: str) -> list[str] | None:
        """The name of every chunk that an array may have. None if there are too many."""
        node = self._array(variable)
        counts = list(map(ceil_div, node.shape, node.shards or node.chunks))
        if math.prod(counts) > LIMITS.get().remote_chunks:
            return None
        return [node.metadata.encode_chunk_key(index) for index in np.ndindex(*counts)]

    def files_by_window(self, variable: str) -> FilesByWindow | None:
        if self.remote is not None:
            return None
        node = self._array(variable)
        chunk = node.shards or node.chunks
        return FilesByWindow(self.folder_of(variable), node.metadata, chunk)

    def chunks_of(self, variable: str) -> ZarrVariable | None:
        node = self._array(variable)
        snapshot = None if self.remote is None else self.remote.snapshot
        return ZarrVariable.of(node, self.folder_of(variable), snapshot)

    def with_fill_value(self, band: BandMetadata, variable: str, spec: FileSpec) -> BandMetadata:
        """Add the fill value as nodata, since chunks that were never written hold it.

        Libraries default to 0, which may be data. So in format 3 a 0 is not taken, and in format 2,
        where xarray takes it, there is a warning.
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


def _attrs(node: Any) -> dict[str, Any]:
    hidden = ("_array_dimensions", "_nc")
    return {key: value for key, value in node.attrs.items() if not key.lower().startswith(hidden)}


def _as_variable(array: Any, fill_is_nodata: bool) -> CfVariable:
    dims, attrs = _dimension_names(array) or raster_dims(array.ndim), _attrs(array)
    is_axis = dims == (array.basename,)
    if fill_is_nodata and array.fill_value is not None and not (is_axis and array.fill_value == 0):
        attrs["_FillValue"] = array.fill_value
    elif isinstance(fill := attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        attrs["_FillValue"] = float(np.frombuffer(base64.b64decode(fill), "<f8")[0])  # xarray's way
    return CfVariable(dims, array, attrs, tuple(array.chunks))


def _without_clashes(variables: dict[str, CfVariable]) -> dict[str, CfVariable]:
    """Arrays of other shapes get dimensions of their own. The largest keep the usual names."""
    sizes: dict[str, int] = {}
    kept = {}
    for name, variable in sorted(variables.items(), key=lambda item: -math.prod(item[1].shape)):
        if len(variable.dims) == 1 and name in sizes:
            variable = replace(variable, dims=(name,))
        elif any(sizes.get(dim, size) != size for dim, size in variable.sizes.items()):
            variable = replace(variable, dims=tuple(f"{name}_{dim}" for dim in variable.dims))
        sizes |= variable.sizes
        kept[name] = variable
    return kept
