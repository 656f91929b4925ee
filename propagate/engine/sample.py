"""Choose the rows of a chunk that a sampled verification compares."""

from __future__ import annotations

import numpy as np

from propagate.raster.array import Array, on_host
from propagate.raster.packing import Packing
from propagate.raster.window import Window, ceil_div

_SAMPLE_EVERY = 64
_FEWEST_ROWS = 4


def row_axis(ndim: int) -> int:
    return max(ndim - 2, 0)


def positions_to_check(window: Window, sampled: bool) -> list[Array]:
    """The positions to compare along each axis, as far as they are known before the result is."""
    positions = [np.arange(part.start, part.stop) for part in window]
    if sampled and window and all(one.size for one in positions):
        axis = row_axis(len(window))
        positions[axis] = positions[axis][_spread_rows(window, axis)]
    return positions


def _spread_rows(window: Window, axis: int) -> Array:
    length = window[axis].stop - window[axis].start
    # The phase differs from chunk to chunk, so that no fixed set of rows is always left out.
    chunk_number = sum(part.start // max(1, part.stop - part.start) for part in window)
    step = min(_SAMPLE_EVERY, ceil_div(length, _FEWEST_ROWS))
    # It moves within a chunk too, or a fault in every other row could lie between the samples.
    spread = [
        start + (chunk_number * 23 + number) % step
        for number, start in enumerate(range(0, length, step))
    ]
    return np.array(sorted({0, length - 1, *(row for row in spread if row < length)}))


def has_value(array: Array, packing: Packing | None) -> Array:
    """Where a result is finite or, if it is packed, has another code than that of nodata."""
    return np.isfinite(array) if packing is None else array != packing.nodata


def sample_rows(
    actual: Array, axis: int, packing: Packing | None, window: Window
) -> tuple[Array, Array]:
    """Evenly spread rows with the first and the last, and one with a value if they have none.

    Gives their numbers, and their pixels on the host. The rest stays where it is, if it can.
    """
    rows = _spread_rows(window, axis)
    sample = on_host(actual.take(rows, axis))
    if has_value(sample, packing).any():
        return rows, sample
    actual = on_host(actual)
    others = tuple(k for k in range(actual.ndim) if k != axis)
    fullest = int(has_value(actual, packing).sum(others).argmax())
    rows = np.array(sorted({*rows.tolist(), fullest}))
    return rows, actual.take(rows, axis)
