"""Add a block of a cloud's stored points to the pixels or cells that they fall on.

Positions and heights are whole numbers of ticks, held in float64. So distances and sums are exact,
and neither the order of the points nor the window changes a bit.

The named tuples here hold arrays and numbers for the caller, and their stand-ins within the loops.
That is why their fields have no narrower type than `Any`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops

TOTALS = 3
"""After a pixel's bins come its returns with no ground, all its returns, and their cosines."""


class StoredAxis(NamedTuple):
    """One coordinate of each point. In ticks, it is (codes·scale + offset)·ticks, rounded."""

    codes: Any
    scale: Any
    offset: Any
    ticks: Any


class StoredPoints(NamedTuple):
    x: StoredAxis
    y: StoredAxis
    z: StoredAxis
    weights: Any
    """Integers. A point with 0 is left out."""


class Extent(NamedTuple):
    """Points on its west and south sides are inside."""

    west: Any
    south: Any
    east: Any
    north: Any


class Lattice(NamedTuple):
    """Values on square cells, by row from the south and by column from the west."""

    values: Any
    side: Any
    first_row: Any
    first_column: Any
    """These count cells from the origin of the map."""


class Axis(NamedTuple):
    """Pixels along x or y, with rising coordinates."""

    centres: Any
    edges: Any
    step: Any


def _within(
    code: Code, points: StoredPoints, box: Extent
) -> Iterator[tuple[Number, Number, Number, Number]]:
    """A loop over the number, x, y and z of each point that counts."""
    for number in code.range(0, points.weights.shape[0]):
        x, y, z = (
            ((axis.codes[number] * axis.scale + axis.offset) * axis.ticks).rint()
            for axis in points[:3]
        )
        is_inside = (x >= box.west) & (x < box.east) & (y >= box.south) & (y < box.north)
        with code.when(is_inside & (points.weights[number] > 0)):
            yield number, x, y, z


def _divided(position: Number, side: Number) -> tuple[Number, Number]:
    """The cell that holds a position, and the distance from that cell's lower edge."""
    whole = (position / side).floor()
    return whole.index(), position - whole * side


def _under(ground: Lattice, x: Number, y: Number) -> Number:
    """The ground's height at a point, bilinear between the centres of the cells."""
    (row, up), (column, across) = (
        _divided(coordinate - ground.side * 0.5, ground.side) for coordinate in (y, x)
    )
    row, column = row - ground.first_row, column - ground.first_column

    def between(first: Number, second: Number, distance: Number) -> Number:
        share: Number = distance / ground.side
        return first + (second - first) * share

    south, north = (
        between(ground.values[at_row, column], ground.values[at_row, column + 1], across)
        for at_row in (row, row + 1)
    )
    return between(south, north, up)


def _height(ground: Lattice | None, x: Number, y: Number, z: Number) -> Number:
    """A point's height above the ground, or NaN where that is not known. With no ground, z."""
    if ground is None:
        return z
    above: Number = z - _under(ground, x, y)
    return above.rint()


@compiled_loops
def add_to_cells(code: Code, points: StoredPoints, box: Extent, sums: Lattice) -> None:
    """Add each point to its cell's count, and to its sums of x and y from its corner and of z."""
    for _, x, y, z in _within(code, points, box):
        (row, up), (column, across) = _divided(y, sums.side), _divided(x, sums.side)
        for k, term in enumerate((1.0, across, up, z)):
            sums.values[row - sums.first_row, column - sums.first_column, k] += term


@compiled_loops
def keep_highest(
    code: Code,
    points: StoredPoints,
    box: Extent,
    ground: Lattice | None,
    rows: Axis,
    columns: Axis,
    radius: Number,
    without_ground: Number,
    highest: Buffer,
) -> None:
    """Raise each pixel of `highest` to the highest point within the radius of its centre.

    A point with no ground under it has the height `without_ground`.
    """

    def near(axis: Axis, position: Number) -> Iterator[Number]:
        offset, reach = position - axis.centres[0], radius + 2.0  # centres were rounded
        first = code.max(((offset - reach) / axis.step).ceil().index(), 0)
        stop = code.min(((offset + reach) / axis.step).floor().index() + 1, axis.centres.shape[0])
        return code.range(first, stop)

    for _, x, y, z in _within(code, points, box):
        height = _height(ground, x, y, z)
        height = code.where(height.equals(height), height, without_ground)
        for row in near(rows, y):
            for column in near(columns, x):
                across, up = x - columns.centres[column], y - rows.centres[row]
                is_near = across * across + up * up <= radius * radius
                candidate = code.where(is_near, height, -math.inf)
                highest[row, column] = code.max(highest[row, column], candidate)


@compiled_loops
def add_counts(
    code: Code,
    points: StoredPoints,
    box: Extent,
    ground: Lattice | None,
    rows: Axis,
    columns: Axis,
    bottom: Number,
    thickness: Number,
    cosines: Buffer,
    counts: Buffer,
) -> None:
    """Add each point's weight to the bin of its pixel and height, and to that pixel's totals.

    Bin 0 has the heights up to `bottom`, each next one layer more, and the last all the rest. The
    box must lie within the pixels.
    """
    bins = counts.shape[2] - TOTALS

    def holding(axis: Axis, position: Number) -> Number:
        guess = ((position - axis.edges[0]) / axis.step).floor().index()
        guess = code.min(guess, axis.centres.shape[0] - 1)
        guess = code.where(position < axis.edges[guess], guess - 1, guess)  # edges were rounded
        return code.where(position >= axis.edges[guess + 1], guess + 1, guess)

    for number, x, y, z in _within(code, points, box):
        row, column, height = holding(rows, y), holding(columns, x), _height(ground, x, y, z)
        layer = code.min(code.max(((height - bottom) / thickness).ceil(), 0.0), bins - 1).index()
        layer_or_no_ground = code.where(height.equals(height), layer, bins)
        counts[row, column, layer_or_no_ground] += points.weights[number]
        counts[row, column, bins + 1] += 1
        counts[row, column, bins + 2] += cosines[number]


@compiled_loops
def ground_at(code: Code, ground: Lattice, y: Buffer, x: Buffer, heights: Buffer) -> None:
    for row in code.range(0, y.shape[0]):
        for column in code.range(0, x.shape[0]):
            heights[row, column] = _under(ground, x[column], y[row]).rint()
