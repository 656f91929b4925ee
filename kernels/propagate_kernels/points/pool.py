"""The radius max-pool on the CPU, and what it shares with CUDA's.

Features are compared by their bits, as integers. So +0 beats -0, no subnormal is flushed, and the
order of the neighbours changes nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops
from propagate_kernels.device import to_host
from propagate_kernels.graph import Array


class Pooling(NamedTuple):
    """Each feature's maximum within the radius of each query, or else `empty`."""

    points: Array
    queries: Array
    """The axes of both are batches, points and coordinates."""
    features: Array
    """Floats, with a row for each point of each batch."""
    radius: float
    empty: float

    @property
    def shape(self) -> tuple[int, int]:
        """The result's shape: queries of all batches, and channels."""
        return math.prod(self.queries.shape[:2]), self.features.shape[1]


# Sort points into cells as wide as the radius, so that a query looks only at those around it.
# Only cells that hold points cost anything. A cell's key is its batch, a hash of its row, and its
# column, so that three cells side by side are one run of the sorted points. Cells that share a key
# only add candidates, which the distance test then drops.

_SAMPLE = 1024
FARTHEST = 2**30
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
        sample = to_host(flat[:: max(1, len(flat) // _SAMPLE)]).astype(float)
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
            return np.asarray(np.floor(cells.clip(-FARTHEST, FARTHEST, out=cells)), np.int64)


_QUERIES_AT_ONCE = 2**13


class Search(NamedTuple):
    """The points and the queries of one max-pool, sorted into cells on the host."""

    cells: Cells
    points: Sorted
    queries: Sorted
    limit: float
    """The radius, squared."""

    @classmethod
    def of(cls, points: Array, queries: Array, radius: float) -> Search:
        """Both arrays are batches, points and coordinates."""
        cells = Cells.around(points, radius)
        return cls(cells, cells.sorted(points), cells.sorted(queries), radius * radius)

    def parts(self, size: int) -> list[slice]:
        count = len(self.queries.keys) if len(self.points.keys) else 0
        return [slice(start, start + size) for start in range(0, count, size)]

    def queries_in(self, part: slice) -> Queries:
        keys, positions, rows = (array[part] for array in self.queries)
        return Queries(positions, rows, self.cells.runs(self.points, keys))


class Queries(NamedTuple):
    """Some of the sorted queries: as arrays, or within `_pool` as their stand-ins."""

    positions: Any
    rows: Any
    """The row of the result that each fills."""
    runs: Any
    """The starts and stops of the sorted points that may be near each."""


def bits_of(values: Any) -> Any:
    """A view of floats as integers."""
    return values.view(f"i{values.dtype.itemsize}")


@functools.cache
def limits_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The bits of a float's magnitude, and those of infinity."""
    return 2 ** (8 * dtype.itemsize - 1) - 1, int(bits_of(np.array(np.inf, dtype)))


def pool_on_cpu(problem: Pooling, threads: int) -> Array:
    points_at, queries_at, features = map(to_host, problem[:3])
    search = Search.of(points_at, queries_at, problem.radius)
    out = np.full(problem.shape, problem.empty, features.dtype)
    empty_bits = int(bits_of(np.array(problem.empty, features.dtype)))
    points, (magnitude, infinity) = search.points, limits_of(features.dtype)

    def pool(part: slice) -> None:
        _pool(
            points,
            bits_of(features),
            search.queries_in(part),
            search.limit,
            empty_bits,
            bits_of(out),
            ndim=points.positions.shape[1],
            magnitude=magnitude,
            infinity=infinity,
        )

    with ThreadPoolExecutor(threads, "propagate-points") as workers:
        list(workers.map(pool, search.parts(_QUERIES_AT_ONCE)))
    return out


@compiled_loops
def _pool(
    code: Code,
    points: Any,
    features: Buffer,
    queries: Queries,
    limit: Number,
    empty: Number,
    out: Buffer,
    *,
    ndim: int,
    magnitude: int,
    infinity: int,
) -> None:
    no_value, channels = -magnitude - 1, out.shape[1]

    def in_order(bits: Number) -> Number:
        """As an integer that rises with the float, and back again."""
        return code.where(bits < 0, bits ^ magnitude, bits)

    def include(row: Number, feature_row: Number) -> None:
        for channel in code.range(0, channels):
            bits = features[feature_row, channel]
            value = code.where((bits & magnitude) > infinity, no_value, in_order(bits))
            out[row, channel] = code.max(out[row, channel], value)

    for query in code.range(0, queries.rows.shape[0]):
        row, centre = queries.rows[query], [queries.positions[query, k] for k in range(ndim)]
        for channel in code.range(0, channels):
            out[row, channel] = no_value
        for run in code.range(0, queries.runs.shape[1]):
            for point in code.range(queries.runs[query, run, 0], queries.runs[query, run, 1]):
                steps = [points.positions[point, k] - centre[k] for k in range(ndim)]
                with code.when(sum(step * step for step in steps) <= limit):
                    include(row, points.rows[point])
        for channel in code.range(0, channels):
            best = out[row, channel]
            out[row, channel] = code.where(best.equals(no_value), empty, in_order(best))
