"""The ground at each cell's centre: a plane through the centroids of the ground returns around it.

The square of cells that it draws on doubles until six centroids cover all four quadrants, or until
it is the widest. Weights are 1/(d² + 0.25)², with d in cells. The result is held to the range of
those centroids' heights, or a plane from a lake's shore would run far above or below the water.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from propagate_kernels.cpu.loops import Buffer, Code, Number, Operand, compiled_loops
from propagate_kernels.graph import Array


def fitted(sums: Array, side: float, reaches: Sequence[int], fewest: int, ridge: float) -> Array:
    """The ground's height in each cell but for a margin of the widest reach. NaN with no centroid.

    `sums` is what `add_to_cells` gives for cells of this `side`, and is overwritten. `reaches` are
    the half-widths of the squares to try, in cells, until one has `fewest` centroids. `ridge` is
    added to the variances of x and y, which keeps the plane level across a line of centroids.
    """
    margin, counts = reaches[-1], sums[..., 0]
    occupied = np.zeros((sums.shape[0] + 1, sums.shape[1] + 1), np.int32)
    (counts > 0).cumsum(0, np.int32).cumsum(1, out=occupied[1:, 1:])
    sums[..., 1:] /= np.maximum(counts, 1)[..., None]
    sums[..., 1:3] /= side
    ground = np.full((sums.shape[0] - 2 * margin, sums.shape[1] - 2 * margin), math.nan)
    _fit(sums, occupied, ground, reaches=tuple(reaches), fewest=fewest, ridge=ridge)
    return ground


@compiled_loops
def _fit(
    code: Code,
    centroids: Buffer,
    occupied: Buffer,
    ground: Buffer,
    *,
    reaches: tuple[int, ...],
    fewest: int,
    ridge: float,
) -> None:
    """`occupied` counts the centroids south-west of each corner."""

    def count(south: Number, north: Number, west: Number, east: Number) -> Number:
        """In these rows and columns, inclusive."""
        to_east = occupied[north + 1, east + 1] - occupied[south, east + 1]
        return to_east - (occupied[north + 1, west] - occupied[south, west])

    def count_around(row: Number, column: Number, reach: Number | int) -> Number:
        return count(row - reach, row + reach, column - reach, column + reach)

    def is_enough(row: Number, column: Number, reach: int) -> Number:
        return (
            (count_around(row, column, reach) >= fewest)
            & (count(row, row + reach, column + 1, column + reach) > 0)
            & (count(row + 1, row + reach, column - reach, column) > 0)
            & (count(row - reach, row, column - reach, column - 1) > 0)
            & (count(row - reach, row - 1, column, column + reach) > 0)
        )

    margin = reaches[-1]
    for row in code.range(margin, ground.shape[0] + margin):
        for column in code.range(margin, ground.shape[1] + margin):
            reach = code.variable(margin)
            for narrower in reaches[:-1]:
                with code.when(reach.value.equals(margin)):
                    reach.value = code.where(is_enough(row, column, narrower), narrower, margin)
            with code.when(count_around(row, column, reach.value) > 0):
                height = _plane(code, centroids, row, column, reach.value, ridge)
                ground[row - margin, column - margin] = height


def _plane(
    code: Code, centroids: Buffer, row: Number, column: Number, reach: Number, ridge: float
) -> Number:
    """The height at a cell's centre of the weighted least-squares plane through those in reach.

    x and y count cells from that centre, and z counts from the first centroid's height.
    """
    sums = [code.variable(0.0) for _ in range(9)]
    lowest, highest, base = (code.variable(start) for start in (math.inf, -math.inf, math.nan))
    for other_row in code.range(row - reach, row + reach + 1):
        for other_column in code.range(column - reach, column + reach + 1):
            with code.when(centroids[other_row, other_column, 0] > 0):
                x, y, z = (centroids[other_row, other_column, k] for k in (1, 2, 3))
                lowest.value, highest.value = code.min(z, lowest.value), code.max(z, highest.value)
                base.value = code.where(base.value.equals(base.value), base.value, z)
                x = x + (other_column - column) - 0.5
                y = y + (other_row - row) - 0.5
                z = z - base.value
                spread = x * x + y * y + 0.25
                terms: list[Operand] = [1.0, x, y, z, x * x, x * y, y * y, x * z, y * z]
                weight = code.number(1.0) / (spread * spread)
                for total, term in zip(sums, terms, strict=True):
                    total.value += weight * term
    # The weighted means; from them the covariances; and from those the slopes, by Cramer's rule.
    x, y, z, xx, xy, yy, xz, yz = (total.value / sums[0].value for total in sums[1:])
    xx, xy, yy, xz, yz = xx - x * x + ridge, xy - x * y, yy - y * y + ridge, xz - x * z, yz - y * z
    rise_to_their_mean = ((xz * yy - yz * xy) * x + (yz * xx - xz * xy) * y) / (xx * yy - xy * xy)
    return code.min(code.max(base.value + (z - rise_to_their_mean), lowest.value), highest.value)
