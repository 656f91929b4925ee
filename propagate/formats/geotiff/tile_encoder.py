"""Compress a result's tiles, and keep track of where each was written."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import igzip_lib, isal_zlib
from rasterio.io import DatasetReader

from propagate.numerics.arrays import Array, indexed
from propagate.raster.indexing import Shape, Window, ceil_div, windows
from propagate_kernels.cpu import predictors

_TOGETHER = 2
"""Tiles that are predicted in one call."""


class Tiles(NamedTuple):
    """The payload of a TIFF's writer: the tiles of one part of one image."""

    numbers: list[int]
    """Their positions in the file's table of tiles."""
    data: list[bytes]
    checksum: int
    """Of the first tile's pixels, to be found again through GDAL."""


@dataclass(frozen=True)
class TileEncoder:
    """The encoder for an image of this `shape`, whose square tiles each hold one band."""

    shape: Shape
    side: int
    nodata: float
    compressed: bool

    @cached_property
    def tile_counts(self) -> Shape:
        """Tiles along each dimension."""
        return (*self.shape[:-2], *(ceil_div(length, self.side) for length in self.shape[-2:]))

    def __call__(self, array: Array, window: Window) -> Tiles:
        side, band_axes = self.side, array.ndim - 2
        first_band, tile_shape = (0,) * band_axes, (1,) * band_axes + (side, side)
        indices, tiles = zip(*tiles_in(array, window, tile_shape, self.nodata), strict=True)
        data: list[bytes] = []
        if not self.compressed:
            data += [tile.tobytes() for tile in tiles]
        else:
            predict = predictors.applying(array.dtype, side)
            predicted = np.empty((min(_TOGETHER, len(tiles)), side, side), array.dtype)
            for start in range(0, len(tiles), _TOGETHER):
                some = [tile[first_band] for tile in tiles[start : start + _TOGETHER]]
                predict(some, list(predicted[: len(some)]))
                data += map(deflated, predicted[: len(some)])
        numbers = np.ravel_multi_index(tuple(np.array(indices).T), self.tile_counts).tolist()
        return Tiles(numbers, data, pixel_checksum(array[first_band][:side, :side]))


def tiles_in(
    array: Array, window: Window, shape: Shape, nodata: float
) -> Iterator[tuple[Shape, Array]]:
    """The index and the pixels of each tile of `array`, which is this window of the whole.

    The window begins on a tile. A tile that reaches past its end is filled with nodata.
    """
    indices = itertools.product(
        *[range(at.start // n, -(-at.stop // n)) for at, n in zip(window, shape, strict=True)]
    )
    for index, part in zip(indices, windows(array.shape, shape), strict=True):
        tile = indexed(array, *part)
        if tile.shape != shape:
            whole = np.full(shape, nodata, array.dtype)
            whole[tuple(map(slice, tile.shape))] = tile
            tile = whole
        yield index, tile


def deflated(content: Array, level: int = 1) -> bytes:
    return igzip_lib.compress(content.data, level, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


def pixel_checksum(tile: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(tile).data)


class TileLog:
    """The offsets and lengths of one image's tiles. Each overview of a COG is an image too."""

    def __init__(self, encoder: TileEncoder) -> None:
        self.encoder, count = encoder, math.prod(encoder.tile_counts)
        self.offsets, self.lengths = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._checksums: dict[int, int] = {}

    def append(self, file: BinaryIO, tiles: Tiles) -> int:
        """Write the tiles at the end of the file, and give the number of bytes written."""
        start, lengths = file.tell(), np.array([len(data) for data in tiles.data])
        file.writelines(tiles.data)
        self.offsets[tiles.numbers] = start + lengths.cumsum() - lengths
        self.lengths[tiles.numbers] = lengths
        self._checksums[tiles.numbers[0]] = tiles.checksum
        return int(lengths.sum())

    def require_all(self) -> None:
        if missing := int(np.count_nonzero(self.lengths == 0)):
            raise OSError(f"{missing} of its {self.lengths.size} tiles never arrived")

    def read_back(self, dataset: DatasetReader) -> None:
        """Check the first, middle and last payload through GDAL, which wrote none of them."""
        known, side = sorted(self._checksums), self.encoder.side
        for number in {known[0], known[len(known) // 2], known[-1]}:
            index = np.unravel_index(number, (dataset.count, *self.encoder.tile_counts[-2:]))
            band, row, column = map(int, index)
            rows = row * side, min((row + 1) * side, dataset.height)
            columns = column * side, min((column + 1) * side, dataset.width)
            pixels = dataset.read(band + 1, window=(rows, columns))
            if pixel_checksum(pixels) != self._checksums[number]:
                raise OSError(f"tile {number} does not read back as it was written")
