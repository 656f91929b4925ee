"""Choose the rows of a chunk that a sampled verification compares."""

from __future__ import annotations

import numpy as np

from propagate.raster.array import Array, on_host
from propagate.raster.packing import Packing
from propagate.raster.window import Window

_SAMPLE_EVERY = 64


def sample_rows(
    actual: Array, axis: int, packing: Packing | None, window: Window
) -> tuple[Array, Array]:
    """Evenly spread rows with the first and the last, and one with a value if they have none.

    Gives their numbers, and their pixels on the host. The rest stays where it is, if it can.
    """
    length = actual.shape[axis]
    # The phase differs from chunk to chunk, so that no fixed set of rows is always left out.
    chunk_number = sum(part.start // max(1, part.stop - part.start) for part in window)
    phase = chunk_number * 23 % _SAMPLE_EVERY
    rows = np.array(sorted({0, length - 1, *range(phase, length, _SAMPLE_EVERY)}))

    def has_value(array: Array) -> Array:
        return np.isfinite(array) if packing is None else array != packing.nodata

    sample = on_host(actual.take(rows, axis))
    if has_value(sample).any():
        return rows, sample
    actual = on_host(actual)
    others = tuple(k for k in range(actual.ndim) if k != axis)
    rows = np.array(sorted({*rows.tolist(), int(has_value(actual).sum(others).argmax())}))
    return rows, actual.take(rows, axis)
