"""A COG's overviews, as GDAL defines them: each has half the sides of the last, rounded down.

A pixel is the mean of those under it in the last one, by area and without nodata. Where a side is
odd, pixel j of M spans 2 + 1/M of those: from j/M into pixel 2j, to (j + 1)/M into pixel 2j + 2.
"""

from __future__ import annotations

import itertools
import uuid
from dataclasses import dataclass, replace

import numpy as np
import rasterio
from numpy.lib.stride_tricks import sliding_window_view
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.formats.gdal.errors import reading
from propagate.formats.gdal.remote import Visit
from propagate.formats.geotiff import checks as tiff_checks
from propagate.formats.geotiff.writer import TileEncoder, Tiles
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Window, round_up, windows
from propagate.storage.snapshot import Snapshot
from propagate_kernels.cpu.weighted import mean_of

_LONGEST_SIDE_OF_THE_LAST = 512
_CHECKED_SIDE = 512
_ROUNDING = 1e-5
"""How far a mean may lie beyond the values that it was made from, relative to their size."""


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
        payloads = [self.levels[0](array, window)]
        for finer, level in itertools.pairwise(self.levels):
            rows, columns = (
                _whole_tiles_within(window[axis], finer.shape[axis], level.side)
                for axis in (-2, -1)
            )
            if rows.start >= rows.stop or columns.start >= columns.stop:
                break
            wanted = (*window[:-2], rows, columns)
            array, window = halved(array, window, finer, wanted), wanted
            payloads.append(level(array, window))
        return payloads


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


def require_whole_overviews(path: str, name: str, are_means: bool) -> None:
    """Raise unless each overview can be read, and if they `are_means`, fits the level under it."""
    visit, token = Visit(Snapshot()), uuid.uuid4().hex
    with reading(path, name), visit.watched(), visit.open(path) as full:
        finer = full
        for number in range(len(full.overviews(1))):
            level = rasterio.open(full.name, overview_level=number, sharing=False)
            factor = full.width / level.width
            for part in windows((level.count, *level.shape), (1, _CHECKED_SIDE, _CHECKED_SIDE)):
                rows, columns = (
                    slice(int(span.start * factor), int(span.stop * factor)) for span in part[1:]
                )
                tiff_checks.require_intact(
                    full.files[0], token, [part[0].stop], (rows, columns), shrunk_by=factor
                )
                values = _read(level, part)
                if are_means and not _could_be_means(values, part, level, finer):
                    raise PropagateError(
                        f"overview {number + 1} of {name} does not show its pixels. Make the "
                        "output again."
                    )
            finer = level


def _could_be_means(
    values: Array, part: Window, level: DatasetReader, finer: DatasetReader
) -> bool:
    """Whether each value lies between the least and the greatest of those under and around it."""
    starts, under, padding = [], [], []
    for along, size, fine_size in zip(part[1:], level.shape, finer.shape, strict=True):
        first, last = max(0, along.start - 1), min(size, along.stop + 1)
        edges = np.arange(first, last + 1) * fine_size // size
        starts.append(edges[:-1] - edges[0])
        under.append(slice(edges[0], edges[-1]))
        padding.append((first - along.start + 1, along.stop + 1 - last))
    pixels = _read(finer, (part[0], *under))

    def around(pick: np.ufunc) -> Array:
        blocks = pick.reduceat(pick.reduceat(pixels, starts[0], 0), starts[1], 1)
        extremes: Array = np.pad(blocks, padding, "edge")
        for axis in (0, 1):
            extremes = pick.reduce(np.moveaxis(sliding_window_view(extremes, 3, axis), -1, 0))
        return extremes

    low, high = around(np.fmin), around(np.fmax)
    with np.errstate(invalid="ignore", over="ignore"):
        slack = _ROUNDING * np.maximum(abs(low), abs(high))
        is_between = (low - slack <= values) & (values <= high + slack)
        may_be_nodata = ~np.isfinite(around(np.maximum) - around(np.minimum))
    return bool(np.where(np.isnan(values), may_be_nodata, is_between | np.isinf(slack)).all())


def _read(dataset: DatasetReader, part: Window) -> Array:
    area = tuple((int(along.start), int(along.stop)) for along in part[1:])
    values = dataset.read(part[0].stop, window=area, masked=True)
    return np.asarray(values.astype(float).filled(np.nan))
