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
    numbers: list[int]
    """Their positions in the file's table of tiles."""
    data: list[bytes]
    checksum: int
    """Of the first tile's pixels, to be found again through GDAL."""


@dataclass(frozen=True)
class TileEncoder:
    shape: Shape
    side: int
    nodata: float
    compressed: bool

    @property
    def grid(self) -> Shape:
        """Tiles along each dimension."""
        return (*self.shape[:-2], *(ceil_div(length, self.side) for length in self.shape[-2:]))

    def __call__(self, array: Array, window: Window) -> Tiles:
        side, one_band = self.side, (0,) * (array.ndim - 2)
        predicted = np.empty(side * side * array.itemsize, "u1")
        numbers, data = [], []
        for index, tile in tiles_in(
            array, window, (*(1 for _ in one_band), side, side), self.nodata
        ):
            numbers.append(int(np.ravel_multi_index(index, self.grid)))
            if self.compressed:
                predictors.apply(tile[one_band], predicted)
            data.append(deflated(predicted) if self.compressed else tile.tobytes())
        return Tiles(numbers, data, pixel_checksum(array[one_band][:side, :side]))


def tiles_in(
    array: Array, window: Window, shape: Shape, nodata: float
) -> Iterator[tuple[Shape, Array]]:
    """Each with its index. The window begins on a tile; one at its end is filled with nodata."""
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
