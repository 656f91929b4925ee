"""The radius max-pool on the CPU, and what it shares with CUDA's.

Features are compared by their bits, as integers. So +0 beats -0, no subnormal is flushed, and the
order of the neighbours changes nothing.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops
from propagate_kernels.graph import Array
from propagate_kernels.points.cells import Cells, Sorted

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
        keys, positions, rows = (one[part] for one in self.queries)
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


def limits_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The bits of a float's magnitude, and those of infinity."""
    return 2 ** (8 * dtype.itemsize - 1) - 1, int(bits_of(np.array(np.inf, dtype)))


def pool_on_cpu(search: Search, features: Array, count: int, empty: float, threads: int) -> Array:
    """Each feature's maximum within the radius of each of `count` queries, or else `empty`.

    `features` has a row for each point.
    """
    out = np.full((count, features.shape[1]), empty, features.dtype)
    empty_bits = int(bits_of(np.array(empty, features.dtype)))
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
