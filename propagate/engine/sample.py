"""Choose the rows of a chunk that a sampled verification compares."""

from __future__ import annotations

import numpy as np

from propagate.raster.array import Array
from propagate.raster.packing import Packing
from propagate.raster.window import Window

_SAMPLE_EVERY = 64


def sample_rows(actual: Array, axis: int, packing: Packing | None, window: Window) -> Array:
    """Evenly spread rows with the first and the last, and one with a value if they have none."""
    length = actual.shape[axis]
    # The phase differs from chunk to chunk, so that no fixed set of rows is always left out.
    chunk_number = sum(part.start // max(1, part.stop - part.start) for part in window)
    phase = chunk_number * 23 % _SAMPLE_EVERY
    rows = np.array(sorted({0, length - 1, *range(phase, length, _SAMPLE_EVERY)}))

    def has_value(array: Array) -> Array:
        return np.isfinite(array) if packing is None else array != packing.nodata

    if has_value(actual.take(rows, axis)).any():
        return rows
    others = tuple(k for k in range(actual.ndim) if k != axis)
    return np.array(sorted({*rows.tolist(), int(has_value(actual).sum(others).argmax())}))
