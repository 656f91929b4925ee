"""Where a point lies in the source, and its value there by `nearest` and `bilinear`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.positions import Indices
from propagate.numerics.arrays import Array
from propagate.numerics.bits import ExactInteger
from propagate.numerics.interval import Interval, as_interval
from propagate.ops.regrid.geometry import NUDGE, Geometry
from propagate.raster.indexing import Shape


@dataclass(frozen=True)
class SourcePixels:
    geometry: Geometry
    evaluate: Callable[[Indices], Any]
    """Gives an array, `Interval` or `ExactInteger` for indices that end in rows and columns."""
    piece: Shape
    """The rows and columns to evaluate at once, where there are many."""
    only_checks: bool = False
    """Whether its values are only compared. Any pixel in doubt is then asked of PROJ again."""
    reused: Callable[..., Any] = lambda arrays, size, compute: compute()
    """Keeps what is the same for all the source's maps. See `Reference.reused`."""

    def position(self, row: Array, column: Array, of_areas: bool = False) -> tuple[Array, Array]:
        """Where a point of the target lies in the source, or NaN. A longitude is as PROJ's."""
        geometry = self.geometry
        row, column = np.broadcast_arrays(row, column)
        matrix = geometry.target.matrix
        x, y = (line[0] * column + line[1] * row + line[2] for line in matrix[:2])
        if not geometry.is_one_system:
            x, y = np.array(geometry.to_source.transform(x, y))
            x, y = (np.where(np.isfinite(x + y), along, np.nan) for along in (x, y))
        if geometry.uneven:
            return self._on_uneven_axis(0, y, of_areas), self._on_uneven_axis(1, x, of_areas)
        source, turn = geometry.source, geometry.turn
        matrix = source.matrix
        if turn and not geometry.period:
            west = matrix[0] @ (source.width / 2, source.height / 2, 1) - turn / 2
            x = west + (x - west) % turn
        (a, b), (c, d) = np.linalg.inv(matrix[:2, :2])
        x, y = x - matrix[0, 2], y - matrix[1, 2]
        return c * x + d * y, a * x + b * y

    def along(self, axis: int, position: Array, of_areas: bool = False) -> Array:
        """As `position` for rows (0) or columns (1) alone, where the geometry is separable."""
        point = (position, 0 * position) if axis == 0 else (0 * position, position)
        return self.position(*point, of_areas)[axis]

    def _on_uneven_axis(self, axis: int, coordinate: Array, of_areas: bool) -> Array:
        assert self.geometry.uneven
        uneven, turn = self.geometry.uneven[axis], self.geometry.turn if axis else None
        coordinates, positions = uneven.knots(turn, of_areas)
        turns = np.floor((uneven.sign * coordinate - coordinates[0]) / turn) if turn else 0.0
        position = np.interp(uneven.sign * coordinate - turns * (turn or 0), coordinates, positions)
        return np.asarray(position + turns * positions[-1])

    def at(self, indices: Indices, rows: Array, columns: Array) -> Any:
        """The source's values at `indices`, with these rows and columns in place of theirs.

        In a separable geometry they lie along the same axes. Else there is a pair for each pixel.
        """
        if self.geometry.is_separable:
            return self.evaluate(with_plane(indices, rows.ravel(), columns.ravel()))
        shape = indices.shape
        maps = Indices(indices.positions[:-2], indices.axes[:-2], indices.ndim)
        rows, columns = np.broadcast_arrays(rows, columns)
        if {*maps.axes}.isdisjoint({*indices.axes[-2:]} - {None}) and rows.size:
            top, left = rows.min(), columns.min()
            height, width = rows.max() + 1 - top, columns.max() + 1 - left
            if height * width <= rows.size // 4:  # a finer grid has many pixels in each
                down, across = divmod(np.arange(height * width), width)
                places = (rows - top) * width + (columns - left)
                return self._in_every_map(maps, down + top, across + left, places)
            if math.prod(maps.shape) > 1:
                width = self.geometry.source.width
                pixels, places = np.unique(rows * width + columns, return_inverse=True)
                return self._in_every_map(maps, *divmod(pixels, width), places.reshape(rows.shape))
        along = (*map(indices.along, range(len(indices.axes) - 2)), rows, columns)
        flat = tuple([_spread(position, shape).ravel() for position in along])
        evaluated = self.evaluate(Indices(flat, (-1,) * len(flat), 1))
        return _mapped(evaluated, lambda array: _spread(array, flat[0].shape).reshape(shape))

    def _in_every_map(self, maps: Indices, rows: Array, columns: Array, places: Array) -> Any:
        """Ask each map for these pixels once, and give those at the `places` among them."""
        axes = (*(axis and axis - 1 for axis in maps.axes), -1, -1)
        asked = Indices((*maps.positions, rows, columns), axes, maps.ndim + 1)
        flat = np.arange(math.prod(maps.shape)).reshape(maps.shape) * len(rows) + places
        return _mapped(self.evaluate(asked), lambda array: _spread(array, asked.shape).take(flat))


def _spread(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def with_plane(indices: Indices, rows: Array, columns: Array) -> Indices:
    return Indices((*indices.positions[:-2], rows, columns), indices.axes, indices.ndim)


def _mapped(value: Any, change: Callable[[Array], Array]) -> Any:
    """The same cut or reshaping, of an array or of all the arrays in a stand-in for one."""
    return value.map(change) if hasattr(value, "map") else change(np.asarray(value))


_ROOM = 5
"""The mesh is checked at some points only, and may err by this many times as much between them."""
_KNOT_STEP = 32
_CUBIC = np.linalg.solve(
    np.vander([-1, 0, 1, 2], 4).T, np.vander(np.arange(_KNOT_STEP) / _KNOT_STEP, 4).T
)
"""The weights of four knots, at each column between the middle two."""


def nearest(source: SourcePixels, indices: Indices) -> Any:
    return _nearest_to(source, indices, *_centres(source, indices))


def bilinear(source: SourcePixels, indices: Indices) -> Array:
    values, weights, is_nearest = _neighbours(source, indices, *_centres(source, indices))
    total = np.asarray(reduce(np.add, map(np.multiply, values, weights)))
    if (has_gaps := ~np.isfinite(total)).any():
        values, weights, is_nearest = (
            [_spread(array, total.shape)[has_gaps] for array in four]
            for four in (values, weights, is_nearest)
        )
        has_no_value = reduce(np.logical_or, map(np.logical_and, is_nearest, map(np.isnan, values)))
        total[has_gaps] = np.where(has_no_value, np.nan, _weighted_mean(values, weights))
    return total


def nearest_bounds(source: SourcePixels, indices: Indices) -> Interval | ExactInteger:
    """Within the mesh's error of the edge between two pixels, either is right."""
    candidates = [
        _nearest_to(source, indices, *point) for point in _around_centres(source, indices)
    ]
    if not isinstance(candidates[0], ExactInteger):
        return _hull(list(map(as_interval, candidates)))
    is_open = [
        (candidate.codes != candidates[0].codes) | candidate.is_open for candidate in candidates
    ]
    return replace(candidates[0], is_open=reduce(np.logical_or, is_open))


def bilinear_bounds(source: SourcePixels, indices: Indices) -> Interval:
    """Within the mesh's error of a pixel's edge or centre, the pixels on either side are right."""
    centres, error = _centres(source, indices), _ROOM * source.geometry.position_error
    bounds = _bounds_near(source, indices, *centres)
    positions = centres[0], _within_one_turn(source, centres[1])
    are_near = [abs(2 * x - np.rint(2 * x)) <= 2 * (error + NUDGE) for x in positions]
    is_near = _spread(are_near[0] | are_near[1], indices.shape)
    if not is_near.any():
        return bounds
    near = indices.one_by_one(is_near)
    around = _hull([_bounds_near(source, near, *point) for point in _around_centres(source, near)])
    ends = [_spread(x, indices.shape).copy() for x in (bounds.low, bounds.high, bounds.maybe_nan)]
    for end, wider in zip(ends, (around.low, around.high, around.maybe_nan), strict=True):
        end[is_near] = wider
    return Interval(ends[0], ends[1], ends[2])


def _bounds_near(source: SourcePixels, indices: Indices, row: Array, column: Array) -> Interval:
    """For any position within the mesh's error that has the same four neighbours."""
    # A weight moves by no more than the position, and the weights that count sum to at least 1/4.
    share_of_spread = 8 * _ROOM * source.geometry.position_error
    values, weights, _ = _neighbours(source, indices, row, column)
    taps, nearest = list(map(as_interval, values)), _nearest_to(source, indices, row, column)
    nearest, spread = as_interval(nearest), _hull(taps)
    slack = np.nan_to_num(share_of_spread * (spread.high - spread.low), nan=0.0, posinf=0.0)
    low = _weighted_mean([tap.low for tap in taps], weights) - slack
    high = _weighted_mean([tap.high for tap in taps], weights) + slack
    is_unsure = reduce(np.logical_or, [tap.maybe_nan & ~np.isnan(tap.low) for tap in taps])
    has_infinity = np.isinf(spread.low) | np.isinf(spread.high)
    is_open = is_unsure | has_infinity
    ends = np.where(is_open, spread.low, low), np.where(is_open, spread.high, high)
    low, high = (np.where(np.isnan(nearest.low), np.nan, end) for end in ends)
    return Interval(low, high, nearest.maybe_nan | has_infinity)


def _centres(source: SourcePixels, indices: Indices) -> tuple[Array, Array]:
    row, column = (indices.along(dim) + 0.5 for dim in (-2, -1))
    if source.geometry.is_separable:
        return source.along(0, row), source.along(1, column)
    is_a_row = 8 * _KNOT_STEP < column.size == column.shape[-1] and row.shape[-1:] == (1,)
    if source.only_checks and is_a_row and (np.diff(column) == 1).all():
        return _between_knots(source, row, column.ravel())
    size = 16 * np.broadcast(row, column).size
    positions: tuple[Array, Array] = source.reused(
        [row, column], size, partial(source.position, row, column)
    )
    return positions


def _between_knots(source: SourcePixels, row: Array, columns: Array) -> tuple[Array, Array]:
    """Positions in consecutive columns, by cubics through every so many, if no row jumps."""
    knots = columns[0] + _KNOT_STEP * np.arange(-1, len(columns) // _KNOT_STEP + 3)
    at_knots = np.array(source.position(row, knots))
    # A cubic errs by under a fortieth of the fourth differences.
    if not abs(np.diff(at_knots, 4)).max() <= source.geometry.position_error / 4:
        return source.position(row, columns)
    fours = np.stack([at_knots[..., k : len(knots) - 3 + k] for k in range(4)], axis=-1)
    down, across = (fours @ _CUBIC).reshape(*at_knots.shape[:-1], -1)[..., : len(columns)]
    return down, across


def _around_centres(source: SourcePixels, indices: Indices) -> list[tuple[Array, Array]]:
    """The four furthest positions that the kernel's mesh may give for each centre."""
    (row, column), error = _centres(source, indices), _ROOM * source.geometry.position_error
    return [(row + i, column + j) for i, j in itertools.product((-error, error), repeat=2)]


def _within_one_turn(source: SourcePixels, column: Array) -> Array:
    period, width = source.geometry.period, source.geometry.extent[1]
    if period is None:
        return column
    west = (width - period) / 2 - NUDGE
    return np.asarray(column - period * np.floor((column - west) / period))


def _nearest_to(source: SourcePixels, indices: Indices, row: Array, column: Array) -> Any:
    down = _entries(source, 0, np.floor(row + NUDGE))
    across = _entries(source, 1, np.floor(_within_one_turn(source, column) + NUDGE))
    return _pixels(source, indices, down, across)


def _neighbours(
    source: SourcePixels, indices: Indices, row: Array, column: Array
) -> tuple[list[Any], list[Array], list[Array]]:
    """The four pixels whose centres surround each point, their weights, and which holds it."""
    sides = []
    for axis, position in enumerate((row, _within_one_turn(source, column))):
        first = np.floor(from_centre := position - 0.5)
        share = from_centre - first
        is_in_first = share < 0.5 - NUDGE
        sides.append(
            [
                (_entries(source, axis, first), 1 - share, is_in_first),
                (_entries(source, axis, first + 1), share, ~is_in_first),
            ]
        )
    corners = list(itertools.product(*sides))
    return (
        [_pixels(source, indices, down[0], across[0]) for down, across in corners],
        [down[1] * across[1] for down, across in corners],
        [down[2] & across[2] for down, across in corners],
    )


class _Entries(NamedTuple):
    """Rows or columns. Any that the source lacks is replaced by one that is read anyway."""

    pixels: Array
    is_there: Array


def _entries(source: SourcePixels, axis: int, index: Array) -> _Entries:
    geometry = source.geometry
    if axis == 1 and geometry.cycle:
        index = index - geometry.cycle * np.floor(index / geometry.cycle)
    is_there = (index >= 0) & (index < math.ceil(geometry.extent[axis]))
    if not is_there.all():
        index = np.where(is_there, index, index[is_there][0] if is_there.any() else 0)
    return _Entries(index.astype(np.intp), is_there)


def _pixels(source: SourcePixels, indices: Indices, rows: _Entries, columns: _Entries) -> Any:
    """The source's values at these entries, with nodata for any that it does not have."""
    is_there, index = rows.is_there & columns.is_there, [rows.pixels, columns.pixels]
    if not (source.geometry.is_separable or is_there.all()):
        index = [np.where(is_there, along, along.flat[is_there.argmax()]) for along in index]
    values = source.at(indices, *index)
    if is_there.all():
        return values
    if isinstance(values, Interval):
        low, high = (np.where(is_there, end, np.nan) for end in (values.low, values.high))
        return Interval(low, high, values.maybe_nan)
    missing = 0 if isinstance(values, ExactInteger) else np.nan
    return _mapped(values, lambda array: np.where(is_there, array, array.dtype.type(missing)))


def _weighted_mean(values: list[Array], weights: list[Array]) -> Array:
    total, weight_sum = np.zeros(()), np.zeros(())
    for value, weight in zip(values, weights, strict=True):
        counted = weight * ~np.isnan(value)
        total = total + np.where(counted > 0, value * counted, 0)
        weight_sum = weight_sum + counted
    return np.asarray(total / weight_sum)


def _hull(intervals: list[Interval]) -> Interval:
    """The smallest interval that holds all of these."""
    return Interval(
        reduce(np.fmin, [interval.low for interval in intervals]),
        reduce(np.fmax, [interval.high for interval in intervals]),
        reduce(np.logical_or, [interval.maybe_nan for interval in intervals]),
    )
