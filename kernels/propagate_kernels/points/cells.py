"""Sort points into cells as wide as the radius, so that a query looks only at those around it.

Only cells that hold points cost anything. A cell's key is its batch, a hash of its row, and its
column, so that three cells side by side are one run of the sorted points. Cells that share a key
only add candidates, which the distance test then drops.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from propagate_kernels.graph import Array

_SAMPLE = 1024
_FARTHEST = 2**30
"""In cells from the middle. Beyond this, rounding could move a point noticeably."""
_ROWS_PER_PLANE = 46_337
"""In three dimensions, the hash of a row of cells is y + z times this."""


class Sorted(NamedTuple):
    """The points that have finite coordinates, in the order of their cells."""

    keys: Array
    positions: Array
    """In float64."""
    rows: Array
    """Where each came from, with all batches counted as one."""


@dataclass(frozen=True)
class Cells:
    middle: Array
    side: float
    bits: int
    """How many bits a key has for its row, and again for its column."""

    @classmethod
    def around(cls, points: Array, radius: float) -> Cells:
        """Cells for these points, placed by medians so that a stray one far away does no harm."""
        flat = points.reshape(-1, points.shape[-1])
        sample = flat[:: max(1, len(flat) // _SAMPLE)].astype(float)
        sample = sample[np.isfinite(sample).all(axis=1)]
        if not len(sample):
            sample = np.zeros((1, flat.shape[1]))
        low, middle, high = np.sort(sample, axis=0)[np.array([1, 2, 3]) * len(sample) // 4]
        bits = (62 - len(points).bit_length()) // 2
        finest = float((high / 2 - low / 2).max()) * 2.0 ** (8 - bits)
        side = max(radius * (1 + 2**-20), finest, 1e-150)  # squares underflow below the last
        return cls(middle, side if side < 1e150 else math.inf, bits)

    def sorted(self, points: Array) -> Sorted:
        """Sort an array of batches, points and coordinates by cell."""
        batches, count, ndim = points.shape
        flat = points.reshape(-1, ndim)
        row_hashes = sum(self._along(flat, k) * _ROWS_PER_PLANE ** (k - 1) for k in range(1, ndim))
        columns = (self._along(flat, 0) + 2 ** (self.bits - 1)).clip(1, 2**self.bits - 2)
        keys = self._with_row(np.repeat(np.arange(batches), count), row_hashes) + columns
        rows = np.argsort(keys)
        if not np.isfinite(flat).all():
            rows = rows[np.isfinite(flat[rows]).all(axis=1)]
        return Sorted(keys[rows], flat.take(rows, axis=0).astype(float, copy=False), rows)

    def runs(self, points: Sorted, keys: Array) -> Array:
        """For each key, where the points of each row of cells around it start and stop."""
        batches, rows, columns = keys >> 2 * self.bits, keys >> self.bits, keys % 2**self.bits
        around = list(itertools.product((-1, 0, 1), repeat=len(self.middle) - 1))
        runs = np.empty((len(keys), len(around), 2), np.int64)
        for number, steps in enumerate(around):
            moved = rows + sum(step * _ROWS_PER_PLANE**k for k, step in enumerate(steps))
            middles = self._with_row(batches, moved) + columns
            runs[:, number, 0] = np.searchsorted(points.keys, middles - 1)
            runs[:, number, 1] = np.searchsorted(points.keys, middles + 1, "right")
        return runs

    def _with_row(self, batches: Array, rows: Array | int) -> Array:
        """The key of the first column, in these batches and rows."""
        return np.asarray(((batches << self.bits) + (rows & (2**self.bits - 1))) << self.bits)

    def _along(self, points: Array, axis: int) -> Array:
        """The number of each point's cell along one axis, counted from the middle."""
        if self.side == math.inf:
            return np.zeros(len(points), np.int64)
        with np.errstate(all="ignore"):  # points that are not finite get any cell
            cells = np.subtract(points[:, axis], self.middle[axis], dtype=float)
            cells /= self.side
            return np.asarray(np.floor(cells.clip(-_FARTHEST, _FARTHEST, out=cells)), np.int64)
