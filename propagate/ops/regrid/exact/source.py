"""The source as the reference sees it: where a point lies in it, and its values there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from propagate.engine.positions import Spots
from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import Geometry
from propagate.raster.indexing import Shape


@dataclass(frozen=True)
class Source:
    geometry: Geometry
    evaluate: Callable[[Spots], Any]
    """Gives an array, an `Interval` or an `ExactInteger` for spots that end in rows and columns."""
    piece: Shape
    """The rows and columns to evaluate at once, where there are many."""

    def position(self, row: Array, column: Array, of_areas: bool = False) -> tuple[Array, Array]:
        """Where a point of the target lies in the source, or NaN. A longitude is as PROJ's."""
        geometry = self.geometry
        row, column = np.broadcast_arrays(row, column)
        matrix = geometry.target.matrix
        x, y = (line[0] * column + line[1] * row + line[2] for line in matrix[:2])
        if not geometry.is_one_system:
            x, y = np.array(geometry.to_source.transform(x, y))
            x, y = (np.where(np.isfinite(x + y), one, np.nan) for one in (x, y))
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
        own, turn = self.geometry.uneven[axis], self.geometry.turn if axis else None
        coordinates, positions = own.knots(turn, of_areas)
        turns = np.floor((own.sign * coordinate - coordinates[0]) / turn) if turn else 0.0
        found = np.interp(own.sign * coordinate - turns * (turn or 0), coordinates, positions)
        return np.asarray(found + turns * positions[-1])

    def at(self, spots: Spots, rows: Array, columns: Array) -> Any:
        """Its values, with these of its own rows and columns in place of the spots'.

        In a separable geometry they lie along the same axes. Else there is a pair for each spot.
        """
        if self.geometry.is_separable:
            return self.evaluate(with_plane(spots, rows.ravel(), columns.ravel()))
        shape = spots.shape
        along = (*map(spots.along, range(len(spots.axes) - 2)), rows, columns)
        flat = tuple([_spread(one, shape).ravel() for one in along])
        found = self.evaluate(Spots(flat, (-1,) * len(flat), 1))
        return mapped(found, lambda array: _spread(array, flat[0].shape).reshape(shape))


def _spread(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def with_plane(spots: Spots, rows: Array, columns: Array) -> Spots:
    return Spots((*spots.positions[:-2], rows, columns), spots.axes, spots.ndim)


def mapped(value: Any, change: Callable[[Array], Array]) -> Any:
    """The same cut or reshaping, of an array or of all the arrays in a stand-in for one."""
    return value.map(change) if hasattr(value, "map") else change(np.asarray(value))
