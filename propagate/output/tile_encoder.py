"""Cut a part of a result into a GeoTIFF's tiles, and compress them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from isal import igzip_lib, isal_zlib

from propagate.raster.array import Array, indexed
from propagate.raster.window import Shape, Window, ceil_div, windows
from propagate_kernels.cpu import predictors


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

    @property
    def tile_counts(self) -> Shape:
        """Tiles along each dimension."""
        return (*self.shape[:-2], *(ceil_div(length, self.side) for length in self.shape[-2:]))

    def __call__(self, array: Array, window: Window) -> Tiles:
        side, band_axes = self.side, array.ndim - 2
        first_band, tile_shape = (0,) * band_axes, (1,) * band_axes + (side, side)
        predicted = np.empty(side * side * array.itemsize, "u1")
        numbers, data = [], []
        for index, tile in tiles_in(array, window, tile_shape, self.nodata):
            numbers.append(int(np.ravel_multi_index(index, self.tile_counts)))
            if self.compressed:
                predictors.apply(tile[first_band], predicted)
                data.append(deflated(predicted))
            else:
                data.append(tile.tobytes())
        return Tiles(numbers, data, pixel_checksum(array[first_band][:side, :side]))


def tiles_in(
    array: Array, window: Window, shape: Shape, nodata: float
) -> Iterator[tuple[Shape, Array]]:
    """The index and the pixels of each tile of `array`, which is this window of the whole.

    The window begins on a tile. A tile that reaches past its end is filled with nodata.
    """
    for part in windows(array.shape, shape):
        tile = indexed(array, *part)
        if tile.shape != shape:
            whole = np.full(shape, nodata, array.dtype)
            whole[tuple(map(slice, tile.shape))] = tile
            tile = whole
        starts = (own.start + outer.start for own, outer in zip(part, window, strict=True))
        yield tuple(start // step for start, step in zip(starts, shape, strict=True)), tile


def deflated(content: Array, level: int = 1) -> bytes:
    return igzip_lib.compress(content.data, level, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


def pixel_checksum(tile: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(tile).data)
