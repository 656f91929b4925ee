"""Cut a part of a result into a GeoTIFF's tiles, and compress them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from isal import igzip_lib, isal_zlib

from propagate.raster.array import Array
from propagate.raster.window import Window, ceil_div
from propagate_kernels.cpu import predictors


class Tiles(NamedTuple):
    numbers: list[int]
    """Their positions in the file's table of tiles."""
    data: list[bytes]
    checksum: int
    """Of the first tile's pixels, to be found again through GDAL."""


@dataclass(frozen=True)
class TileEncoder:
    shape: tuple[int, ...]
    tile: int
    nodata: float
    compressed: bool

    @property
    def grid(self) -> tuple[int, ...]:
        """Tiles along each dimension."""
        return (*self.shape[:-2], *(ceil_div(side, self.tile) for side in self.shape[-2:]))

    def __call__(self, array: Array, window: Window) -> Tiles:
        side, (*leading, rows, columns) = self.tile, window
        corner = (*(part.start for part in leading), rows.start // side, columns.start // side)
        predicted = np.empty(side * side * array.itemsize, "u1")
        numbers: list[int] = []
        data = []
        counts = (*array.shape[:-2], *(ceil_div(length, side) for length in array.shape[-2:]))
        for index in np.ndindex(counts):
            *band, row, column = index
            top, left = row * side, column * side
            tile = array[tuple(band)][top : top + side, left : left + side]
            if not numbers:
                checksum = pixel_checksum(tile)
            if tile.shape != (side, side):
                whole = np.full((side, side), self.nodata, array.dtype)
                whole[: tile.shape[0], : tile.shape[1]] = tile
                tile = whole
            numbers.append(int(np.ravel_multi_index(np.add(corner, index), self.grid)))
            data.append(_deflated(tile, predicted) if self.compressed else tile.tobytes())
        return Tiles(numbers, data, checksum)


def _deflated(tile: Array, scratch: Array) -> bytes:
    predictors.apply(tile, scratch)
    return igzip_lib.compress(scratch.data, 1, igzip_lib.COMP_ZLIB, igzip_lib.MEM_LEVEL_LARGE)


def pixel_checksum(tile: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(tile).data)
