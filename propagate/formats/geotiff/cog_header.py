"""The bytes of a COG that are not pixels. GDAL has made the tags, and they are only moved.

The order is that of GDAL's COG driver: a notice of the layout, each image's directory, their tables
of tiles, and then the tiles, from the smallest overview's on.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tifffile

from propagate.numerics.arrays import Array
from propagate.raster.indexing import Shape, round_up

FRAME_BYTES = 8
"""What `framed` adds to each tile."""

_LAYOUT = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
_NOTICE = b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n%s" % (len(_LAYOUT), _LAYOUT)

_SUBFILE_TYPE, _WIDTH, _HEIGHT, _TILE_OFFSETS, _TILE_LENGTHS = 254, 256, 257, 324, 325
_TABLES = _TILE_OFFSETS, _TILE_LENGTHS
_ALSO_OF_OVERVIEWS = {
    tifffile.TIFF.TAGS[name]
    for name in (
        *("BitsPerSample", "Compression", "PhotometricInterpretation", "SamplesPerPixel"),
        *("PlanarConfiguration", "Predictor", "TileWidth", "TileLength", "ExtraSamples"),
        *("SampleFormat", "GDAL_NODATA"),
    )
}
_TYPE_NUMBERS = {"<u4": 4, "<u8": 16}

Image = tuple[Shape, Array]
"""The full resolution or an overview: its rows and columns, and the bytes of each tile."""


class _Tag(NamedTuple):
    type: int
    length: int
    """In values."""
    content: bytes


def framed(tile: bytes) -> tuple[bytes, ...]:
    """A tile between its length and a repeat of its last bytes, as the notice promises."""
    return struct.pack("<I", len(tile)), tile, tile[-4:]


def header_of(empty: str, images: Sequence[Image], bigtiff: bool) -> bytes:
    """All that precedes the tiles. `empty` is the path of a GeoTIFF with the first image's tags."""
    tags = _tags_of(empty)
    size = len(_serialised(_directories(tags, images, 0, True), True))
    size += sum(int(lengths.sum()) + FRAME_BYTES * lengths.size for _, lengths in images)
    bigtiff = bigtiff or size >= 2**32
    start = len(_serialised(_directories(tags, images, 0, bigtiff), bigtiff))
    return _serialised(_directories(tags, images, start, bigtiff), bigtiff)


def _tags_of(path: str) -> dict[int, _Tag]:
    tags = {}
    with tifffile.TiffFile(path, is_shaped=False) as file:
        for tag in file.pages.first.tags:
            file.filehandle.seek(tag.valueoffset)
            tags[tag.code] = _Tag(tag.dtype, tag.count, file.filehandle.read(tag.valuebytecount))
    return tags


def _numbers(values: Array | int, dtype: str = "<u4") -> _Tag:
    array = np.asarray(values).astype(dtype)
    return _Tag(_TYPE_NUMBERS[dtype], array.size, array.tobytes())


def _directories(
    tags: Mapping[int, _Tag], images: Sequence[Image], start: int, bigtiff: bool
) -> list[dict[int, _Tag]]:
    """The tags of each image, for a header that ends at the byte `start`."""
    of_overviews = {code: tags[code] for code in tags.keys() & _ALSO_OF_OVERVIEWS}
    of_overviews[_SUBFILE_TYPE] = _numbers(1)
    directories = []
    for number, ((height, width), lengths) in reversed(list(enumerate(images))):
        ends = start + np.cumsum(lengths + FRAME_BYTES)
        start = int(ends[-1])
        own = {
            _WIDTH: _numbers(width),
            _HEIGHT: _numbers(height),
            _TILE_OFFSETS: _numbers(ends - lengths - FRAME_BYTES // 2, "<u8" if bigtiff else "<u4"),
            _TILE_LENGTHS: _numbers(lengths),
        }
        directories.append({**(of_overviews if number else tags), **own})
    return directories[::-1]


def _serialised(directories: Sequence[Mapping[int, _Tag]], bigtiff: bool) -> bytes:
    """The header's bytes: the signature, the notice, each directory, and the tables of tiles."""
    word, counter = ("<Q", "<Q") if bigtiff else ("<I", "<H")
    width = struct.calcsize(word)
    header = bytearray(b"II+\0\x08\0\0\0" if bigtiff else b"II*\0")

    def point_here(pointer: int) -> None:
        header.extend(bytes(round_up(len(header), 2) - len(header)))
        struct.pack_into(word, header, pointer, len(header))

    def append_values(waiting: Sequence[tuple[int, bytes]]) -> None:
        for pointer, content in waiting:
            point_here(pointer)
            header.extend(content)

    # What does not fit a tag's entry waits, with the place of the pointer to it.
    tables: list[tuple[int, bytes]] = []
    to_next = len(header)
    header += bytes(width) + _NOTICE
    for directory in directories:
        point_here(to_next)
        header += struct.pack(counter, len(directory))
        values: list[tuple[int, bytes]] = []
        for code, tag in sorted(directory.items()):
            header += struct.pack("<HH", code, tag.type) + struct.pack(word, tag.length)
            if len(tag.content) > width:
                (tables if code in _TABLES else values).append((len(header), tag.content))
            header += tag.content[:width].ljust(width, b"\0")
        to_next = len(header)
        header += bytes(width)
        append_values(values)
    append_values(tables)
    return bytes(header)
