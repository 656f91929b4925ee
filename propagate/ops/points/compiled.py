"""The kernel's side: stream a cloud's blocks past the pixels of a window.

Memory holds the pixels, one block, and one patch of ground, whatever the number of points.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from propagate.formats.clouds.cloud import NOISE, TICKS, PointBlock, ticks_of
from propagate.formats.clouds.las import Records, scan_angles
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.ops.points import gridding
from propagate.ops.points.gridding import NO_GROUND, NOTHING_BELOW, REACHES, Gridding
from propagate_kernels.points import scatter
from propagate_kernels.points.ground import fitted
from propagate_kernels.points.scatter import Axis, Extent, Lattice, StoredAxis, StoredPoints

_WHOLE_PULSE = 360_360
"""A weight that any number of returns divides."""
_WHOLE_COSINE = 2**30
"""Cosines are summed as whole multiples of its inverse, so that their order does not matter."""


def values_at(asked: Gridding, layers: Array, rows: Array, columns: Array) -> Array:
    """The quantity for every combination of these layers, rows and columns. None may be empty."""
    spanned = (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
    if spanned > max(LIMITS.get().cloud_span // len(layers), 2 * len(rows) * len(columns)):
        return _in_halves(asked, layers, rows, columns)
    up, down_at = _axis(*asked.grid.spacing(0), rows)
    across, across_at = _axis(*asked.grid.spacing(1), columns)
    if asked.quantity == "ground":
        values = _ground_at(asked, up.centres, across.centres)[None] / TICKS
    elif asked.quantity in gridding.BY_RADIUS:
        values = _highest(asked, up, across)[None]
    else:
        values = _from_counts(asked, layers, up, across)
    return values[:, down_at][:, :, across_at]


def _in_halves(asked: Gridding, layers: Array, rows: Array, columns: Array) -> Array:
    """As `values_at`, for a selection that skips most of what it spans."""
    values = np.empty((len(layers), len(rows), len(columns)))
    by_rows = np.ptp(rows) > np.ptp(columns)
    split = rows if by_rows else columns
    is_first = split <= (split.min() + split.max()) // 2
    for half in (is_first, ~is_first):
        if by_rows:
            values[:, half] = values_at(asked, layers, rows[half], columns)
        else:
            values[:, :, half] = values_at(asked, layers, rows, columns[half])
    return values


def _axis(origin: float, step: float, pixels: Array) -> tuple[Axis, Array]:
    """All that these pixels span, and where each lies in that."""
    numbers = np.arange(pixels.min(), pixels.max() + 2)
    centres, edges = (np.rint((origin + k * step) * TICKS) for k in (numbers[:-1] + 0.5, numbers))
    places = pixels - pixels.min() if step > 0 else pixels.max() - pixels
    return Axis(np.sort(centres), np.sort(edges), abs(step) * TICKS), places


def _highest(asked: Gridding, rows: Axis, columns: Axis) -> Array:
    """The highest return within the radius of each pixel's centre, in metres."""
    highest, reach = np.full((len(rows.centres), len(columns.centres)), -math.inf), asked.radius
    (west, east), (south, north) = columns.centres[[0, -1]], rows.centres[[0, -1]]
    box = Extent(west - reach, south - reach, east + reach + 1, north + reach + 1)
    for _, points, patch, ground in _over_the_ground(asked, box):
        scatter.keep_highest(points, patch, ground, rows, columns, asked.radius, NO_GROUND, highest)
    return np.where(highest == -math.inf, np.nan, highest / TICKS)


def _counts(asked: Gridding, rows: Axis, columns: Axis, bottom: float, bins: int) -> Array:
    """Each pixel's weighted returns by bin of height, and then its totals, along the first axis."""
    counts = np.zeros((len(rows.centres), len(columns.centres), bins + scatter.TOTALS), np.int64)
    box = Extent(columns.edges[0], rows.edges[0], columns.edges[-1], rows.edges[-1])
    for records, points, patch, ground in _over_the_ground(asked, box):
        cosines = np.cos(np.radians(scan_angles(records))) * _WHOLE_COSINE
        whole = np.rint(cosines, out=cosines).astype(np.int32)
        scatter.add_counts(points, patch, ground, rows, columns, bottom, asked.layer, whole, counts)
    return np.moveaxis(counts, -1, 0)


def _from_counts(asked: Gridding, layers: Array, rows: Axis, columns: Axis) -> Array:
    """The gap fraction, or the extinction ln(1 + within / below) · cos θ / thickness.

    `within` and `below` count the returns in a layer and under it. cos θ is the pixel's mean.
    """
    bottom, bins = asked.min_height + layers.min() * asked.layer, int(np.ptp(layers)) + 3
    counts = _counts(asked, rows, columns, bottom, bins)
    up_to, (without_ground, returns, cosines) = counts[:bins].cumsum(axis=0), counts[bins:]
    with np.errstate(all="ignore"):
        if asked.quantity == "gap-fraction":
            values = up_to[:1] / up_to[-1]
        else:
            below, within = up_to[layers - layers.min()], counts[layers - layers.min() + 1]
            cosine = cosines / returns / _WHOLE_COSINE
            values = np.log1p(within / below) * (cosine * (TICKS / asked.layer))
            values[(below == 0) & (returns > 0)] = NOTHING_BELOW
    values[:, without_ground > 0] = NO_GROUND
    return np.asarray(values)


def tallest(asked: Gridding) -> float:
    """The greatest height of a return over the grid, in ticks."""
    (top, down), (left, across) = asked.grid.spacing(0), asked.grid.spacing(1)
    # The whole grid is taken as one pixel.
    rows, _ = _axis(top, down * asked.grid.height, np.array([0]))
    columns, _ = _axis(left, across * asked.grid.width, np.array([0]))
    box = Extent(columns.edges[0], rows.edges[0], columns.edges[-1] + 1, rows.edges[-1] + 1)
    highest, everywhere = np.full((1, 1), -math.inf), rows.step + columns.step
    for _, points, patch, ground in _over_the_ground(asked, box):
        scatter.keep_highest(points, patch, ground, rows, columns, everywhere, -math.inf, highest)
    return float(highest[0, 0])


# The points, and the ground under them


def _points(block: PointBlock, records: Records, weights: Array) -> StoredPoints:
    file = block.file
    x, y, z = (
        StoredAxis(records[name], file.scales[k], file.offsets[k], ticks_of(file, k))
        for k, name in enumerate("XYZ")
    )
    return StoredPoints(x, y, z, weights)


def _is_among(records: Records, classes: Array) -> Array:
    """Whether each point is in a class that `classes` flags, and is not withheld."""
    is_held_back = np.asarray(records["withheld"]) > 0
    return np.asarray(classes.take(np.asarray(records["classification"])) & ~is_held_back)


def _weights(asked: Gridding, block: PointBlock, records: Records) -> Array:
    """How much each return counts. One that is left out has 0."""
    weights = np.ones(len(records), bool)
    if block.has_dropped:
        weights = _is_among(records, ~np.isin(np.arange(256), NOISE))
    if asked.returns == "first":
        return weights & (np.asarray(records["return_number"]) <= 1)
    if asked.returns == "weighted":
        returns = np.asarray(records["number_of_returns"], np.int32)
        return np.asarray(weights * (_WHOLE_PULSE // np.maximum(returns, 1)))
    return weights


def _over_the_ground(
    asked: Gridding, box: Extent
) -> Iterator[tuple[Records, StoredPoints, Extent, Lattice | None]]:
    """Each block, with a part of the box in which to take its points, and the ground there."""
    for patch in _patches(asked, box) if asked.ground_classes else [box]:
        blocks, ground = asked.cloud.blocks_in(*patch), None
        if blocks and asked.ground_classes:
            ground = _ground(asked, patch)
        for block in blocks:
            records = block.read()
            yield records, _points(block, records, _weights(asked, block, records)), patch, ground


def _patches(asked: Gridding, box: Extent) -> Iterator[Extent]:
    """Cut a box into patches, as far as the cloud's ground can reach."""
    cuts, margin = [], asked.ground_reach
    for axis, (low, high) in enumerate(((box.west, box.east), (box.south, box.north))):
        first, last = asked.cloud.ends(axis)
        low, high = max(low, first - margin), min(high, last + margin)
        count = max(0, math.ceil((high - low) / asked.cell / LIMITS.get().ground_patch))
        cuts.append(itertools.pairwise(np.rint(np.linspace(low, high, count + 1)).tolist()))
    for (west, east), (south, north) in itertools.product(*cuts):
        yield Extent(west, south, east, north)


def _ground(asked: Gridding, patch: Extent) -> Lattice:
    """The ground's height on the cells that a patch touches, and on one more all round."""
    side, margin = asked.cell, REACHES[-1]
    west, south = (int(edge // side) - 1 - margin for edge in patch[:2])
    east, north = (int(edge // side) + 2 + margin for edge in patch[2:])
    around = Extent(west * side, south * side, east * side, north * side)
    sums = Lattice(np.zeros((north - south, east - west, 4)), side, south, west)
    is_ground = np.isin(np.arange(256), asked.ground_classes)
    for block in asked.cloud.blocks_in(*around):
        records = block.read()
        scatter.add_to_cells(_points(block, records, _is_among(records, is_ground)), around, sums)
    heights = fitted(sums.values, side, REACHES, gridding.FEWEST_CENTROIDS, gridding.RIDGE)
    return Lattice(heights, side, south + margin, west + margin)


def _ground_at(asked: Gridding, y: Array, x: Array) -> Array:
    heights = np.full((len(y), len(x)), np.nan)
    for patch in _patches(asked, Extent(x[0], y[0], x[-1] + 1, y[-1] + 1)):
        rows = slice(*np.searchsorted(y, (patch.south, patch.north)))
        columns = slice(*np.searchsorted(x, (patch.west, patch.east)))
        if heights[rows, columns].size and asked.cloud.blocks_in(*patch, margin=asked.ground_reach):
            scatter.ground_at(_ground(asked, patch), y[rows], x[columns], heights[rows, columns])
    return heights
