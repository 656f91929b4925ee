"""The reference's side: every point that can matter to a pixel is tried against it, in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from propagate.formats.clouds.cloud import NOISE, TICKS, PointBlock, in_ticks
from propagate.formats.clouds.las import Records, scan_angles
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.ops.points.gridding import (
    BY_RADIUS,
    FEWEST_CENTROIDS,
    NO_GROUND,
    NOTHING_BELOW,
    REACHES,
    RIDGE,
    Gridding,
)

_NEIGHBOURS_AT_ONCE = 2**16


class ExactGround:
    """The ground in a box whose ends are in ticks. Cells are fitted when they are first needed."""

    def __init__(self, asked: Gridding, low: Array, high: Array) -> None:
        self._side, margin = asked.cell, REACHES[-1] + 1
        self._corner = low // self._side - margin
        self._size = (high // self._side + margin + 1 - self._corner).astype(int)
        self._centroids = self._centroids_of(asked)
        self._fitted = np.full(self._size.prod(), np.inf)
        """Each cell's height: infinite until it is fitted, and NaN if it cannot be."""

    def _number(self, cells: Array) -> Array:
        """The flat index of cells that are given as columns and rows from the box's corner."""
        return np.asarray(cells[1] * self._size[0] + cells[0], np.intp)

    def _centroids_of(self, asked: Gridding) -> Array:
        """Each cell's mean ground return, or NaN: x and y in cells from its centre, and z."""
        sums, ends = np.zeros((4, self._size.prod())), (self._corner, self._corner + self._size)
        for block in asked.cloud.blocks_in(*np.concatenate(ends) * self._side):
            records = block.read()
            is_ground = np.isin(np.asarray(records["classification"]), asked.ground_classes)
            chosen = np.flatnonzero(is_ground & (np.asarray(records["withheld"]) == 0))
            x, y, z = (
                in_ticks(block.file, k, records[letter][chosen]) for k, letter in enumerate("XYZ")
            )
            cells = np.floor(np.array([x, y]) / self._side)
            terms = np.ones_like(z), *([x, y] - cells * self._side), z
            cells -= self._corner[:, None]
            is_inside = ((cells >= 0) & (cells < self._size[:, None])).all(axis=0)
            numbers = self._number(cells)[is_inside]
            for total, term in zip(sums, terms, strict=True):
                np.add.at(total, numbers, term[is_inside])
        with np.errstate(invalid="ignore"):
            sums[1:] /= sums[0]
        sums[1:3] /= self._side
        sums[1:3] -= 0.5
        return sums[1:]

    def at(self, x: Array, y: Array) -> Array:
        """The ground's height at these points, bilinear between the centres of the cells."""
        cells, beyond = np.divmod(np.array([x, y]) - self._side / 2, self._side)
        first, (east, north) = self._number(cells - self._corner[:, None]), beyond / self._side
        corners = first + np.array([0, 1, self._size[0], self._size[0] + 1])[:, None]
        self._fit(np.unique(corners[np.isinf(self._fitted[corners])]))
        shares = (1 - east) * (1 - north), east * (1 - north), (1 - east) * north, east * north
        return np.asarray((self._fitted[corners] * shares).sum(axis=0))

    def _fit(self, waiting: Array) -> None:
        for reach in REACHES:
            step = max(1, _NEIGHBOURS_AT_ONCE // (2 * reach + 1) ** 2)
            for start in range(0, len(waiting), step):
                self._fit_within(waiting[start : start + step], reach)
            waiting = waiting[np.isinf(self._fitted[waiting])]
        self._fitted[waiting] = np.nan

    def _fit_within(self, cells: Array, reach: int) -> None:
        """Fit those of the cells that have enough centroids within this reach, on every side."""
        east, north = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
        around = cells[:, None] + self._number(np.array([east, north]))
        is_there = ~np.isnan(self._centroids[2, around])
        is_enough = is_there.any(axis=1)
        if reach < REACHES[-1]:
            is_enough = is_there.sum(axis=1) >= FEWEST_CENTROIDS
            for ahead, left in ((east, north), (north, -east), (-east, -north), (-north, east)):
                is_enough &= is_there[:, (ahead > 0) & (left >= 0)].any(axis=1)
        if not is_enough.any():
            return
        x, y, z = self._centroids[:, around[is_enough]]
        lowest, highest = np.nanmin(z, axis=1), np.nanmax(z, axis=1)
        squared_distance = np.nan_to_num((x + east) ** 2 + (y + north) ** 2)
        weights = is_there[is_enough] / (squared_distance + 0.25) ** 2
        weights /= weights.sum(axis=1, keepdims=True)
        terms = np.nan_to_num(
            np.stack([np.ones_like(x), x + east, y + north, z - lowest[:, None]], 1)
        )
        moments = (terms[:, :3] * weights[:, None]) @ terms.swapaxes(1, 2)
        planes = np.linalg.solve(moments[..., :3] + np.diag([0, RIDGE, RIDGE]), moments[..., 3:])
        self._fitted[cells[is_enough]] = np.clip(lowest + planes[:, 0, 0], lowest, highest)


_STRIPS = 2**12
"""A block is cut into this many from south to north, to skip those that reach no wanted row."""


class _Spans(NamedTuple):
    """Along one axis, where each pixel takes its points from, ends included. They rise."""

    lows: Array
    highs: Array
    centres: Array

    def holding(self, positions: Array) -> tuple[Array, Array]:
        """For each position, the first such pixel and how many there are."""
        first = np.searchsorted(self.highs, positions)
        return first, np.searchsorted(self.lows, positions, "right") - first


class _Returns(NamedTuple):
    records: Records
    x: Array
    y: Array
    heights: Array
    """NaN where the ground is not known."""


def values_at(asked: Gridding, layers: Array, rows: Array, columns: Array) -> Array:
    """The quantity for every combination of these layers, rows and columns, which must rise."""
    (top, down), (left, right) = asked.grid.spacing(0), asked.grid.spacing(1)
    northwards, eastwards = (1 if step > 0 else -1 for step in (down, right))
    up = _spans(asked, top, down, rows[::northwards])
    across = _spans(asked, left, right, columns[::eastwards])
    if asked.quantity == "ground":
        values = _ground(asked, up, across)[None]
    elif asked.quantity in BY_RADIUS:
        values = _highest(asked, up, across)[None]
    else:
        values = _from_shares(asked, layers, up, across)
    return values[:, ::northwards, ::eastwards]


def _spans(asked: Gridding, origin: float, step: float, pixels: Array) -> _Spans:
    start, centres, end = (np.rint((origin + (pixels + k) * step) * TICKS) for k in (0, 0.5, 1))
    if asked.quantity in BY_RADIUS:
        return _Spans(centres - asked.radius, centres + asked.radius, centres)
    if asked.quantity == "ground":
        return _Spans(centres, centres, centres)
    return _Spans(np.minimum(start, end), np.maximum(start, end) - 1, centres)


def _ground(asked: Gridding, rows: _Spans, columns: _Spans) -> Array:
    heights = np.full((len(rows.centres), len(columns.centres)), np.nan)
    for low, high in _patches(asked, rows, columns):
        across, up = (
            np.flatnonzero((axis.centres >= low[k]) & (axis.centres <= high[k]))
            for k, axis in enumerate((columns, rows))
        )
        has_pixels = across.size and up.size
        if has_pixels and asked.cloud.blocks_in(*low, *high, margin=asked.ground_reach):
            ground, x = ExactGround(asked, low, high), columns.centres[across]
            for row in up:
                heights[row, across] = ground.at(x, np.full_like(x, rows.centres[row]))
    return np.asarray(np.rint(heights) / TICKS)


def _highest(asked: Gridding, rows: _Spans, columns: _Spans) -> Array:
    highest = np.full(len(rows.centres) * len(columns.centres), -np.inf)
    for _, x, y, heights in _returns(asked, rows, columns):
        (first_row, row_count), (first_column, column_count) = rows.holding(y), columns.holding(x)
        heights = np.where(np.isnan(heights), NO_GROUND, heights)
        for up, across in itertools.product(range(row_count.max()), range(column_count.max())):
            tried = np.flatnonzero((up < row_count) & (across < column_count))
            row, column = first_row[tried] + up, first_column[tried] + across
            squared = (x[tried] - columns.centres[column]) ** 2
            squared += (y[tried] - rows.centres[row]) ** 2
            is_near = squared <= asked.radius**2
            pixels = row * len(columns.centres) + column
            np.maximum.at(highest, pixels[is_near], heights[tried[is_near]])
    highest[highest == -np.inf] = np.nan
    return np.reshape(highest / TICKS, (len(rows.centres), -1))


def _from_shares(asked: Gridding, layers: Array, rows: _Spans, columns: _Spans) -> Array:
    """The gap fraction, or the extinction cos θ · ln(top / bottom) / thickness.

    `top` and `bottom` count the returns up to each end of a layer. cos θ is the pixel's mean.
    """
    levels = np.union1d(layers, layers + 1)
    tops, size = asked.min_height + levels * asked.layer, len(rows.centres) * len(columns.centres)
    between, (returns, cosines) = np.zeros((len(tops) + 1, size)), np.zeros((2, size))
    lacks_ground = np.zeros(size, bool)
    for records, x, y, heights in _returns(asked, rows, columns):
        (row, in_row), (column, in_column) = rows.holding(y), columns.holding(x)
        is_inside = (in_row > 0) & (in_column > 0)
        pixels, heights = (row * len(columns.centres) + column)[is_inside], heights[is_inside]
        of_pulse = np.maximum(np.asarray(records["number_of_returns"])[is_inside], 1)
        weights = 1 / of_pulse if asked.returns == "weighted" else np.ones(len(pixels))
        np.add.at(between.reshape(-1), np.searchsorted(tops, heights) * size + pixels, weights)
        np.add.at(returns, pixels, 1.0)
        np.add.at(cosines, pixels, np.cos(np.radians(scan_angles(records)[is_inside])))
        lacks_ground[pixels[np.isnan(heights)]] = True
    up_to = between.cumsum(axis=0)
    with np.errstate(all="ignore"):
        if asked.quantity == "gap-fraction":
            values = up_to[:1] / up_to[-1]
        else:
            bottom, top = (up_to[np.searchsorted(levels, layer)] for layer in (layers, layers + 1))
            values = cosines / returns * np.log(top / bottom) / (asked.layer / TICKS)
            values = np.where((bottom == 0) & (returns > 0), NOTHING_BELOW, values)
    return np.where(lacks_ground, NO_GROUND, values).reshape(len(layers), len(rows.centres), -1)


def _patches(asked: Gridding, rows: _Spans, columns: _Spans) -> Iterator[tuple[Array, Array]]:
    """The lowest and highest x and y of parts that are small enough to hold their ground."""
    parts, margin = [], asked.ground_reach
    for axis, spans in enumerate((columns, rows)):
        first, last = asked.cloud.ends(axis)
        low = int(max(spans.lows[0], first - margin))
        high = int(min(spans.highs[-1], last + margin))
        step = (
            int(LIMITS.get().ground_patch * asked.cell)
            if asked.ground_classes
            else max(1, high - low + 1)
        )
        parts.append([(first, min(first + step - 1, high)) for first in range(low, high + 1, step)])
    for along_x, along_y in itertools.product(*parts):
        low_ends, high_ends = np.array([along_x, along_y], float).T
        yield low_ends, high_ends


def _returns(asked: Gridding, rows: _Spans, columns: _Spans) -> Iterator[_Returns]:
    """The returns that count and may lie near one of the rows, each once. No batch is empty."""
    for low, high in _patches(asked, rows, columns):
        blocks = asked.cloud.blocks_in(*low, *high)
        ground = ExactGround(asked, low, high) if blocks and asked.ground_classes else None
        for block in blocks:
            records = _near(block, rows)
            x, y, z = (in_ticks(block.file, k, records[letter]) for k, letter in enumerate("XYZ"))
            is_counted = (x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1])
            is_counted &= ~np.isin(np.asarray(records["classification"]), NOISE)
            is_counted &= np.asarray(records["withheld"]) == 0
            if asked.returns == "first":
                is_counted &= np.asarray(records["return_number"]) <= 1
            if is_counted.any():
                x, y, z = x[is_counted], y[is_counted], z[is_counted]
                heights = z if ground is None else np.rint(z - ground.at(x, y))
                yield _Returns(_taken(records, is_counted), x, y, heights)
        del ground  # or two would be held while the next is made


def _near(block: PointBlock, rows: _Spans) -> Records:
    """A block's points, without its strips that reach none of the rows. In a sample most do not."""
    records = block.read()
    codes = records["Y"].astype(np.intp)
    lowest, highest = codes.min(), codes.max()
    shift = max(0, math.ceil(math.log2((highest - lowest + 1) / _STRIPS)))
    edges = in_ticks(block.file, 1, lowest + (np.arange(_STRIPS + 1) << shift))
    rows_begun = np.searchsorted(rows.lows, edges[1:], "right")
    rows_ended = np.searchsorted(rows.highs, edges[:-1])
    reaches = rows_begun > rows_ended
    codes -= lowest
    codes >>= shift
    return _taken(records, reaches.take(codes))


def _taken(records: Records, is_wanted: Array) -> Records:
    """The records that are wanted. Indexing them would copy field by field."""
    return type(records)(records.array.take(np.flatnonzero(is_wanted)), records.point_format)
