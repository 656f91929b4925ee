"""How a grid's columns and rows lie on the ellipsoid: their scale, and where north is."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from propagate.errors import PropagateError
from propagate.raster.array import Array
from propagate.raster.crs import crs_name, horizontal_part
from propagate.raster.grid import Grid
from propagate.raster.picks import as_outer_index

if TYPE_CHECKING:
    import pyproj

ERROR = 4e-7
"""What interpolated factors may be off by, as a share of the largest at that pixel."""

_TILE = 512
_MESH_STEPS = 256, 64, 16, 4
_REACH_METRES = 100.0
"""Of the central differences: far for PROJ's rounding, and near for the Earth's curvature."""


@dataclass(frozen=True)
class Ground:
    """Its factors are the columns and the rows that one unit of height spans, east and north.

    So they turn a rise per column and per row into a rise per length. Their first axis is the
    direction, east or north, and their second is columns or rows.
    """

    grid: Grid
    metres_per_height: float

    @classmethod
    def of(cls, grid: Grid, metres_per_height: float) -> Ground:
        earth, (_, _, _, d, e, f) = _earth_of(grid.crs or ""), tuple(grid.affine)[:6]
        middle = (d * grid.width + e * grid.height) / 2 + f
        if earth.to_angles is None and abs(middle) * earth.radians_per_angle > math.pi / 2:
            raise PropagateError(
                f"dem lies at a latitude of {middle:g}, so it cannot be in "
                f"{crs_name(grid.crs or '')}. Correct its CRS."
            )
        return cls(grid, metres_per_height)

    @property
    def _varies_by_row_alone(self) -> bool:
        return self.grid.is_rectilinear and _earth_of(self.grid.crs or "").to_angles is None

    def exact(self, rows: Array, columns: Array) -> Array:
        """At the centres of these pixels, which broadcast. NaN on a pole and off the Earth."""
        earth, (a, b, c, d, e, f) = _earth_of(self.grid.crs or ""), tuple(self.grid.affine)[:6]
        rows, columns = rows + 0.5, (np.zeros(()) if self._varies_by_row_alone else columns) + 0.5
        x, y = a * columns + b * rows + c, d * columns + e * rows + f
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

    def interpolated(self, rows: Array, columns: Array) -> Array:
        """For every one of these rows with every one of these columns, in float32.

        The meshes are fixed to the grid, so no window changes a bit.
        """
        if self._varies_by_row_alone:
            return self.exact(rows[:, None], columns[:1]).astype("f4")
        factors = np.empty((2, 2, len(rows), len(columns)), "f4")
        tiles = [np.unique(one // _TILE) for one in (rows, columns)]
        for tile_row, tile_column in itertools.product(*tiles):
            down = np.flatnonzero(rows // _TILE == tile_row)
            across = np.flatnonzero(columns // _TILE == tile_column)
            corner = tile_row * _TILE, tile_column * _TILE
            factors[as_outer_index(down, across)] = self._in_tile(
                corner, rows[down], columns[across]
            )
        return factors

    def _in_tile(self, corner: tuple[int, int], rows: Array, columns: Array) -> Array:
        """From the coarsest mesh that is right halfway between its nodes, or else from none."""
        top, left = corner
        for step in _MESH_STEPS:
            halves = np.arange(0, _TILE + 1, step // 2)
            known = self.exact(top + halves[:, None], left + halves)
            nodes = known[..., ::2, ::2]
            error = abs(_between(nodes, halves / step, halves / step) - known)
            if (error <= ERROR / 4 * abs(known).max(axis=(0, 1))).all():
                return _between(nodes, (rows - top) / step, (columns - left) / step, "f4")
        return self.exact(rows[:, None], columns)


def _between(nodes: Array, rows: Array, columns: Array, dtype: str = "f8") -> Array:
    """Bilinear, at positions that count nodes."""
    above, before = (np.minimum(one.astype(int), nodes.shape[-1] - 2) for one in (rows, columns))
    lines = nodes[..., before] + np.diff(nodes)[..., before] * (columns - before)
    steps, lines = np.diff(lines, axis=-2).astype(dtype), lines.astype(dtype)
    values: Array = steps[..., above, :]
    values *= (rows - above).astype(dtype)[:, None]
    values += lines[..., above, :]
    return values


@dataclass(frozen=True)
class _Earth:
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
        longitude, latitude = (np.asarray(one) * self.radians_per_angle for one in angles)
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
