"""Decompress a Zarr array's chunks in the task. Zarr would pass them all through one thread."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.formats.cf.chunks import LARGEST_CHUNK
from propagate.numerics.arrays import DType
from propagate.paths import within
from propagate.raster.indexing import Shape
from propagate.storage.snapshot import Snapshot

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
        if (found := read(metadata, dtype)) is None:
            return None
        variable = cls(folder, tuple(array.shape), tuple(array.chunks), *found, snapshot)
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
