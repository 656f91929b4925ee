"""How a grid's columns and rows lie on the ellipsoid: their scale, and where north is."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.numerics.arrays import Array, polynomial
from propagate.raster.crs import crs_name, horizontal_part
from propagate.raster.grid import Grid
from propagate.raster.indexing import as_outer_index

if TYPE_CHECKING:
    import pyproj

ERROR = 4e-7
"""What interpolated factors may be off by, as a share of the largest at that pixel."""

_TILE = 512
"""The side of the squares where a grid is too wide or too near a pole for one polynomial."""
_DEGREE = 4
_LINE = 16
"""Columns between the nodes of `along_rows`. A line errs by an eighth of the second difference."""
_REACH_METRES = 100.0
"""The step of central differences: far for PROJ's rounding, and near for the Earth's curvature."""


@dataclass(frozen=True)
class Ground:
    """Gives the factors that turn a rise per column and per row into a rise per length.

    They are the columns and the rows that one unit of height spans. Their first axis is the
    direction, east or north, and their second is columns or rows.
    """

    grid: Grid
    metres_per_height: float
    tile: int
    """The side of the squares that each have a polynomial."""

    @classmethod
    def of(cls, grid: Grid, metres_per_height: float) -> Ground:
        earth = _earth_of(grid.crs or "")
        _, middle = grid.to_world(grid.height / 2, grid.width / 2)
        if earth.to_angles is None and abs(middle) * earth.radians_per_angle > math.pi / 2:
            raise PropagateError(
                f"dem lies at a latitude of {middle:g}, so it cannot be in "
                f"{crs_name(grid.crs or '')}. Correct its CRS."
            )
        whole = cls(grid, metres_per_height, max(grid.height, grid.width))
        return replace(whole, tile=_TILE) if whole._fit(0, 0) is None else whole

    @property
    def _varies_by_row_alone(self) -> bool:
        return self.grid.is_rectilinear and _earth_of(self.grid.crs or "").to_angles is None

    def exact(self, rows: Array, columns: Array) -> Array:
        """The factors at these pixels' centres, which broadcast. NaN at a pole or off the Earth."""
        earth, ((a, b), (d, e)) = _earth_of(self.grid.crs or ""), self.grid.matrix[:2, :2]
        rows, columns = rows + 0.5, (np.zeros(()) if self._varies_by_row_alone else columns) + 0.5
        x, y = self.grid.to_world(rows, columns)
        reach = _REACH_METRES / earth.metres_per_map_unit
        with np.errstate(all="ignore"):
            (ahead, behind), (above, below) = (
                [earth.in_space(x + sign * dx, y + sign * dy) for sign in (1, -1)]
                for dx, dy in ((reach, 0), (0, reach))
            )
            east, north = earth.compass_at((ahead + behind + above + below) / 4)
            per_x, per_y = (ahead - behind) / (2 * reach), (above - below) / (2 * reach)
            per_column, per_row = a * per_x + d * per_y, b * per_x + e * per_y
            (column_east, row_east), (column_north, row_north) = (
                [(step * direction).sum(axis=0) for step in (per_column, per_row)]
                for direction in (east, north)
            )
            area = column_east * row_north - row_east * column_north
            inverse = np.array([[row_north, -column_north], [-row_east, column_east]]) / area
        return np.where(np.isfinite(inverse), inverse * self.metres_per_height, np.nan)

    def along_rows(self, rows: Array, columns: Array) -> Array:
        """For the reference: as `exact`, with straight lines between columns where those hold.

        The columns lie along one axis. PROJ for each of them would take a quarter of a run.
        """
        is_a_long_run = columns.size >= 4 * _LINE and np.ptp(columns) <= 2 * columns.size
        if self._varies_by_row_alone or not is_a_long_run:
            return self.exact(rows, columns)
        shape, first = [-1 if length > 1 else 1 for length in columns.shape], columns.min()
        lines, share = np.divmod((columns - first).ravel() / _LINE, 1)
        nodes = first + _LINE * np.arange(int(lines.max()) + 3)
        known = np.moveaxis(self.exact(rows, nodes.reshape(shape)), 2 + shape.index(-1), -1)
        largest = abs(known).max(axis=(0, 1))[..., 1:-1]
        if not (abs(np.diff(known, 2)) <= ERROR / 10 * largest).all():
            return self.exact(rows, columns)
        lines = lines.astype(int)
        between: Array = known[..., lines] + np.diff(known)[..., lines] * share
        return np.moveaxis(between, -1, 2 + shape.index(-1))

    def interpolated(self, rows: Array, columns: Array) -> Curves:
        """For the kernel: the factors for each of these rows with each of the columns, in float32.

        The tiles are fixed to the grid, so no window changes a bit.
        """
        if self._varies_by_row_alone:
            return Curves.of_values(self.exact(rows[:, None], columns[:1]))
        tile_rows, tile_columns = rows // self.tile, columns // self.tile
        fits = {
            tile: self._fit(*tile)
            for tile in itertools.product(np.unique(tile_rows), np.unique(tile_columns))
        }
        row_at = self._within_tile(rows).astype("f4")[:, None]
        column_at = self._within_tile(columns)
        if np.ptp(tile_rows) == 0 and all(fit is not None for fit in fits.values()):
            coefficients = np.empty((_DEGREE + 1, 2, 2, 1, len(columns)), "f4")
            for (_, tile_column), fit in fits.items():
                across = tile_columns == tile_column
                coefficients[..., across] = _down_the_columns(fit, column_at[across])
            return Curves(coefficients, row_at)
        factors = np.empty((2, 2, len(rows), len(columns)), "f4")
        for (tile_row, tile_column), fit in fits.items():
            down = np.flatnonzero(tile_rows == tile_row)
            across = np.flatnonzero(tile_columns == tile_column)
            factors[as_outer_index(down, across)] = (
                self.exact(rows[down, None], columns[across])
                if fit is None
                else polynomial(_down_the_columns(fit, column_at[across]), row_at[down])
            )
        return Curves.of_values(factors)

    def _fit(self, tile_row: int, tile_column: int) -> Array | None:
        """A polynomial's coefficients. None if it errs halfway between its nodes, as at a pole."""
        points = np.linspace(0, self.tile - 1, 2 * _DEGREE + 1)
        known = self.exact(tile_row * self.tile + points[:, None], tile_column * self.tile + points)
        known = np.broadcast_to(known, (2, 2, len(points), len(points)))
        powers = np.vander(self._within_tile(points), _DEGREE + 1, increasing=True)
        solver = np.linalg.inv(powers[::2])
        fit: Array = solver @ known[..., ::2, ::2] @ solver.T
        error = abs(powers @ fit @ powers.T - known)
        return fit if (error <= ERROR / 4 * abs(known).max(axis=(0, 1))).all() else None

    def _within_tile(self, pixels: Array) -> Array:
        """Where pixels lie within their tile, from -1 to 1."""
        return np.asarray(pixels % self.tile / (self.tile / 2) - 1)


class Curves(NamedTuple):
    """Factors as a polynomial down each column, so that a kernel needs no array of them."""

    coefficients: Array
    """Its axes are the power, and then those of the factors. Any may have a length of 1."""
    position: Array
    """The polynomial's variable for each row."""

    @classmethod
    def of_values(cls, factors: Array) -> Curves:
        return cls(factors.astype("f4", copy=False)[None], np.zeros((1, 1), "f4"))


def _down_the_columns(fit: Any, column_at: Array) -> Array:
    """A tile's polynomial at these columns: what is left are coefficients by powers of the row."""
    by_power = polynomial(np.moveaxis(fit, (3, 2), (0, 1))[..., None, None], column_at)
    return np.asarray(by_power, "f4")


@dataclass(frozen=True)
class _Earth:
    """A coordinate system's ellipsoid, and how to get onto it from the map."""

    to_angles: pyproj.Transformer | None
    """None if the map's coordinates are longitudes and latitudes already."""
    radians_per_angle: float
    metres_per_map_unit: float
    radius: float
    polar_ratio: float
    """The square of the polar radius over the equatorial one."""

    def in_space(self, x: Array, y: Array) -> Array:
        """Geocentric metres, along a new first axis."""
        x, y = np.broadcast_arrays(x, y)
        angles = (x, y) if self.to_angles is None else self.to_angles.transform(x, y)
        longitude, latitude = (np.asarray(angle) * self.radians_per_angle for angle in angles)
        sine, cosine = np.sin(latitude), np.cos(latitude)
        normal = self.radius / np.sqrt(cosine**2 + self.polar_ratio * sine**2)
        level = cosine * np.cos(longitude), cosine * np.sin(longitude)
        return np.asarray(normal * np.array([*level, self.polar_ratio * sine]))

    def compass_at(self, point: Array) -> tuple[Array, Array]:
        """Unit vectors to the east and the north. Within a centimetre of a pole there are none."""
        x, y, z = point
        from_axis = np.hypot(x, y)
        from_axis = np.where(from_axis > 0.01, from_axis, np.nan)
        x, y, tangent = x / from_axis, y / from_axis, z / (self.polar_ratio * from_axis)
        north = np.array([-tangent * x, -tangent * y, np.ones_like(x)]) / np.hypot(1, tangent)
        return np.array([-y, x, np.zeros_like(x)]), north


@functools.lru_cache(maxsize=32)
def _earth_of(wkt: str) -> _Earth:
    import pyproj

    crs = horizontal_part(pyproj.CRS(wkt))
    is_rotated = crs.is_geographic and crs.is_derived
    angles = crs.source_crs if is_rotated else crs.geodetic_crs
    if angles is None or crs.ellipsoid is None or not angles.is_geographic:
        raise PropagateError(f"dem is in {crs_name(wkt)}, which does not say where north is.")
    is_plain = crs.is_geographic and not is_rotated
    radius, unit = crs.ellipsoid.semi_major_metre, crs.axis_info[0].unit_conversion_factor
    return _Earth(
        None if is_plain else pyproj.Transformer.from_crs(crs, angles, always_xy=True),
        angles.axis_info[0].unit_conversion_factor,
        unit * radius if crs.is_geographic else unit,
        radius,
        math.pow(crs.ellipsoid.semi_minor_metre / radius, 2),
    )
