"""A COG's overviews, as GDAL defines them: each has half the sides of the last, rounded down.

A pixel is the mean of those under it in the last one, by area and without nodata. Where a side is
odd, pixel j of M spans 2 + 1/M of those: from j/M into pixel 2j, to (j + 1)/M into pixel 2j + 2.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from propagate.formats.geotiff.tile_encoder import TileEncoder, Tiles
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Window, round_up
from propagate_kernels.cpu.means import mean_of

_LONGEST_SIDE_OF_THE_LAST = 512


@dataclass(frozen=True)
class PyramidEncoder:
    """Gives a part's own tiles, and those of the overviews that need no pixel of another part."""

    levels: tuple[TileEncoder, ...]
    """The full resolution is first."""

    @classmethod
    def of(cls, full: TileEncoder) -> PyramidEncoder:
        levels = [full]
        while max((shape := levels[-1].shape)[-2:]) > _LONGEST_SIDE_OF_THE_LAST:
            sides = (max(1, side // 2) for side in shape[-2:])
            levels.append(replace(full, shape=(*shape[:-2], *sides)))
        return cls(tuple(levels))

    def __call__(self, array: Array, window: Window) -> list[Tiles]:
        found = [self.levels[0](array, window)]
        for finer, level in itertools.pairwise(self.levels):
            rows, columns = (
                _whole_tiles_within(window[axis], finer.shape[axis], level.side)
                for axis in (-2, -1)
            )
            if rows.start >= rows.stop or columns.start >= columns.stop:
                break
            wanted = (*window[:-2], rows, columns)
            array, window = halved(array, window, finer, wanted), wanted
            found.append(level(array, window))
        return found


def _whole_tiles_within(part: slice, size: int, side: int) -> slice:
    """The range of the next overview whose tiles draw on `part` alone, on an axis of this size."""
    start = round_up(part.start, 2 * side) // 2
    if part.stop == size:
        return slice(start, max(1, size // 2))
    return slice(start, (part.stop - size % 2) // 2 // side * side)


def pixels_under(part: slice, size: int) -> slice:
    """The pixels that a range of the next overview draws on, along an axis of this size."""
    return slice(2 * part.start, min(size, 2 * part.stop + size % 2))


def halved(array: Array, window: Window, finer: TileEncoder, wanted: Window) -> Array:
    """A window of the next overview, from a window that holds all the pixels under it."""
    down, across = (_taps(wanted[k], window[k].start, finer.shape[k]) for k in (-2, -1))
    terms = [
        (array[..., rows, columns], row_weights[:, None], column_weights)
        for (rows, row_weights), (columns, column_weights) in itertools.product(down, across)
    ]
    return mean_of(terms, finer.nodata)


def _taps(wanted: slice, first_held: int, size: int) -> list[tuple[slice, Array]]:
    """The terms of the mean along one axis: up to three slices of every other pixel, weighted.

    The slices index an array that begins at pixel `first_held` of an axis of this size.
    """
    pixels, whole = np.arange(wanted.start, wanted.stop), np.ones(1)
    if size == 1:
        weights = [whole]
    elif size % 2 == 0:
        weights = [whole, whole]
    else:
        weights = [1 - pixels / (size // 2), whole, (pixels + 1) / (size // 2)]
    start = 2 * wanted.start - first_held
    return [
        (slice(start + tap, start + tap + 2 * len(pixels) - 1, 2), weight)
        for tap, weight in enumerate(weights)
    ]
