"""Write a Cloud Optimized GeoTIFF from tiles and overviews that the tasks have compressed.

They are kept in a scratch file as they arrive. At the end, the overviews that span several tasks
are made from it, and all tiles are copied behind a header whose tags GDAL has made.

The order is that of GDAL's COG driver: a notice of the layout, each image's directory, their tables
of tiles, and then the tiles, from the smallest overview's on.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import rasterio
import tifffile
from isal import igzip_lib

from propagate.executors.threads import in_order
from propagate.formats.geotiff.overviews import PyramidEncoder, halved, pixels_under
from propagate.formats.geotiff.writer import TileEncoder, TileLog, Tiles, create_empty, require_tags
from propagate.formats.variable import Tags, Variable
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Shape, Window, ceil_div, extent, overlap, round_up, windows
from propagate.storage.disk import EarlySync
from propagate.storage.draft import Draft
from propagate_kernels.cpu import predictors

_FRAME_BYTES = 8
"""Each tile lies between its length and a repeat of its last 4 bytes, as `_NOTICE` promises."""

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


def _header(empty: str, images: Sequence[Image], bigtiff: bool) -> bytes:
    """All that precedes the tiles. `empty` is the path of a GeoTIFF with the first image's tags."""
    tags = _tags_of(empty)
    size = len(_serialised(_directories(tags, images, 0, True), True))
    size += sum(int(lengths.sum()) + _FRAME_BYTES * lengths.size for _, lengths in images)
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
        ends = start + np.cumsum(lengths + _FRAME_BYTES)
        start = int(ends[-1])
        level_tags = {
            _WIDTH: _numbers(width),
            _HEIGHT: _numbers(height),
            _TILE_OFFSETS: _numbers(
                ends - lengths - _FRAME_BYTES // 2, "<u8" if bigtiff else "<u4"
            ),
            _TILE_LENGTHS: _numbers(lengths),
        }
        directories.append({**(of_overviews if number else tags), **level_tags})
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


_BYTES_COPIED_TOGETHER = 2**24
_TILES_TOGETHER = 2
"""Overview tiles along each side of a window. An odd side needs one more row of finer tiles."""


class CogWriter:
    """A `Writer` whose payloads hold tiles of the full image and of its first overviews."""

    def __init__(self, draft: Draft, variable: Variable, bigtiff: bool, threads: int) -> None:
        self._path, self._variable = draft.path, variable
        self._bigtiff, self._threads = bigtiff, threads
        pyramid = PyramidEncoder.of(TileEncoder.of(variable, compressed=True))
        self.encoders = [pyramid]
        self._logs = list(map(TileLog, pyramid.levels))
        create_empty(self._path, variable, compressed=True, bigtiff=False)
        self._scratch = open(os.path.join(draft.scratch, "tiles"), "wb")  # noqa: SIM115

    def write(self, levels: Sequence[Tiles]) -> None:
        for log, tiles in zip(self._logs, levels, strict=False):
            log.append(self._scratch, tiles)

    def finish(self, tags: Sequence[Tags]) -> None:
        self._logs[0].require_all()
        for finer, log in itertools.pairwise(self._logs):
            self._scratch.flush()
            make = partial(self._overview_tiles, finer, log.encoder)
            for tiles in in_order(make, _still_missing(log), self._threads):
                log.append(self._scratch, tiles)
        self._scratch.close()
        with rasterio.open(self._path, "r+", driver="GTiff") as dataset:
            dataset.update_tags(**tags[0])
        self._lay_out()
        for number, log in enumerate(self._logs):
            level = {"overview_level": number - 1} if number else {}
            with rasterio.open(self._path, driver="GTiff", **level) as dataset:
                require_tags(dataset, {} if number else tags[0])
                log.read_back(dataset)

    def _overview_tiles(self, finer: TileLog, level: TileEncoder, wanted: Window) -> Tiles:
        """Make a window of an overview, from the finer level's tiles in the scratch file."""
        shape, side = finer.encoder.shape, level.side
        window = *wanted[:-2], *map(pixels_under, wanted[-2:], shape[-2:])
        pixels = np.empty(extent(window), self._variable.dtype)
        band = [part.start for part in wanted[:-2]]
        spans = [range(part.start // side, ceil_div(part.stop, side)) for part in window[-2:]]
        for row, column in itertools.product(*spans):
            rows, tile_rows = overlap(window[-2], row * side, side)
            columns, tile_columns = overlap(window[-1], column * side, side)
            tile = self._inflated(finer, (*band, row, column))
            pixels[..., rows, columns] = tile[tile_rows, tile_columns]
        return level(halved(pixels, window, finer.encoder, wanted), wanted)

    def _inflated(self, log: TileLog, index: Shape) -> Array:
        number, side = np.ravel_multi_index(index, log.encoder.tile_counts), log.encoder.side
        with open(self._scratch.name, "rb", buffering=0) as file:
            file.seek(log.offsets[number])
            stored = file.read(log.lengths[number])
        tile = np.empty((side, side, 1), self._variable.dtype)
        inflated = igzip_lib.decompress(stored, igzip_lib.DECOMP_ZLIB, bufsize=tile.nbytes)
        predicted = np.frombuffer(inflated, tile.dtype).reshape(tile.shape)
        if self._variable.packing:
            predictors.undoing_differences(tile.itemsize, side, 1)([predicted], [tile])
        else:
            predictors.undo_byte_planes([predicted], [tile])
        return tile[..., 0]

    def _lay_out(self) -> None:
        """Write the COG in place of the empty file, whose tags it takes."""
        images = [(log.encoder.shape[-2:], log.lengths) for log in self._logs]
        header = _header(self._path, images, self._bigtiff)
        offsets = np.concatenate([log.offsets for log in reversed(self._logs)])
        lengths = np.concatenate([log.lengths for log in reversed(self._logs)])
        places = len(header) + np.cumsum(lengths + _FRAME_BYTES) - lengths - _FRAME_BYTES
        breaks = np.flatnonzero(np.diff(places // _BYTES_COPIED_TOGETHER)) + 1
        batches = np.split(np.c_[places, offsets, lengths], breaks)
        with open(self._path, "wb") as file, contextlib.closing(EarlySync(file.fileno())) as sync:
            file.write(header)
            for copied in in_order(self._copy_tiles, batches, self._threads):
                sync.note(copied)
            sync.wait()
        os.remove(self._scratch.name)

    def _copy_tiles(self, batch: Array) -> int:
        """Copy some tiles from the scratch file into the COG, and give their size in bytes.

        Each row of `batch` has a tile's place in the COG, and its offset and length in the scratch
        file.
        """
        with (
            open(self._scratch.name, "rb", buffering=0) as scratch,
            open(self._path, "r+b") as file,
        ):
            file.seek(batch[0, 0])
            for _, offset, length in batch.tolist():
                scratch.seek(offset)
                tile = scratch.read(length)
                file.writelines((struct.pack("<I", len(tile)), tile, tile[-4:]))
        return int(batch[:, 2].sum())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # flushing fails again on a disk that was full
            self._scratch.close()


def _still_missing(log: TileLog) -> Iterator[Window]:
    """Windows of a few tiles of one band, in which a tile has not been written yet."""
    level = log.encoder
    has_come = (log.lengths > 0).reshape(level.tile_counts)
    bands = [1] * (len(level.shape) - 2)
    in_tiles = windows(level.tile_counts, (*bands, _TILES_TOGETHER, _TILES_TOGETHER))
    side = _TILES_TOGETHER * level.side
    for tiles, window in zip(in_tiles, windows(level.shape, (*bands, side, side)), strict=True):
        if not has_come[tiles].all():
            yield window
