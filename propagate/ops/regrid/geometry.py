"""Where a source's pixels and a target's lie: the facts from which each side works out its own.

A position counts a raster's pixels from its corner, so its first pixel's centre is at 0.5.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from rasterio.crs import CRS

from propagate.numerics.arrays import Array
from propagate.raster.cells import ellipsoid_of
from propagate.raster.crs import horizontal_part, transformer
from propagate.raster.grid import Grid, cycle_of

if TYPE_CHECKING:
    import pyproj

NUDGE = 1e-6
"""In pixels. A position on the edge between two pixels is in the second, despite any rounding."""
SLIVER = 1e-6
"""A share of a pixel. An overlap that is smaller comes from rounding, and counts for nothing."""
MOST_BEND = 0.25
"""A cell is torn if its centre is further than this share of its size from its corners' mean."""
INSET = 1e-5
"""In target pixels. A corner on the cut of the source's map is taken this far inside its cell."""

_METRES_PER_RADIAN = 6.4e6


@dataclass(frozen=True, eq=False)
class UnevenAxis:
    """Rows or columns that are not evenly spaced. Coordinates are times `sign`, so they rise."""

    centres: Array
    edges: Array
    sign: float

    def knots(self, turn: float | None, of_areas: bool) -> tuple[Array, Array]:
        """Coordinates and their positions, between which both are linear.

        Areas are shared out evenly within a pixel, and points between one centre and the next.
        """
        count, (first, last) = len(self.centres), self.edges[[0, -1]]
        coordinates, positions = self.edges, np.arange(count + 1.0)
        if not of_areas:
            coordinates = np.array([first, *self.centres, last])
            positions = np.array([0, *(np.arange(count) + 0.5), count])
        if turn is None:
            reach = 1e3 * (last - first)
            coordinates = np.array([first - reach, *coordinates, last + reach])
            return coordinates, np.array([-1e3 * count, *positions, 1001.0 * count])
        if math.isclose(last - first, turn):
            return coordinates, positions
        period = count * turn / (last - first)
        return np.append(coordinates, first + turn), np.append(positions, period)


@dataclass(frozen=True, eq=False)
class Geometry:
    """A source's grid, and the target's that it is to be put on."""

    source: Grid
    target: Grid
    is_one_system: bool
    """Whether the same coordinates mean the same place in both."""
    uneven: tuple[UnevenAxis, UnevenAxis] | None = None
    """The source's rows and columns, in place of its transform."""

    @functools.cached_property
    def turn(self) -> float | None:
        """360 degrees in the source's unit, if it counts longitudes."""
        return self.source.turn

    @functools.cached_property
    def period(self) -> float | None:
        """How many of the source's columns would go round the globe, if they follow meridians."""
        if self.turn is None or not self.uneven:
            return self.source.period
        return float(self.uneven[1].knots(self.turn, of_areas=True)[1][-1])

    @functools.cached_property
    def cycle(self) -> int:
        """The columns after which a global source begins again. 0 for any other."""
        return cycle_of(self.period, self.source.width)

    @functools.cached_property
    def extent(self) -> tuple[float, float]:
        """The source's rows and columns, without any that go round the globe a second time."""
        return self.source.height, min(self.source.width, self.period or math.inf)

    @property
    def relative(self) -> Array:
        """The matrix from a target's column, row and 1 to the source's, within one even system."""
        return np.linalg.solve(self.source.matrix, self.target.matrix)

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether the source's row follows from the target's row alone, and so the column."""
        if not self.is_one_system or self.uneven:
            return self.is_one_system and self.target.is_rectilinear
        drift = abs(self.relative[0, 1]) * self.target.height
        return bool(max(drift, abs(self.relative[1, 0]) * self.target.width) < 1e-9)

    @functools.cached_property
    def position_error(self) -> float:
        """In source pixels, what the kernel's positions may be off by. PROJ settles to microns."""
        if self.uneven or not self.source.crs:
            return 2e-6
        unit = CRS.from_wkt(self.source.crs).units_factor[1]
        metres = math.sqrt(abs(self.source.affine.determinant)) * unit
        return max(2e-6, 2e-5 / (metres * (_METRES_PER_RADIAN if self.turn else 1)))

    @property
    def has_latitudes(self) -> bool:
        """Whether the source's rows follow parallels, and so differ in their true areas."""
        return self.turn is not None and (bool(self.uneven) or self.source.is_rectilinear)

    def latitudes(self, rows: Array) -> Array:
        """The latitudes [rad] of positions along the source's rows."""
        if self.uneven:
            edges = self.uneven[0].edges * self.uneven[0].sign
            return np.asarray(np.interp(rows, np.arange(len(edges)), edges) * self._radians)
        top, step = self.source.spacing(0)
        return np.asarray((top + step * rows) * self._radians)

    @property
    def _radians(self) -> float:
        return math.tau / (self.turn or math.tau)

    def true_size(self, axis: int, low: Array, high: Array) -> Array:
        """The true size between positions along rows (0) or columns (1), in mean pixels."""
        if axis == 0 and self.has_latitudes:
            ellipsoid = ellipsoid_of(self.source.crs)
            usual = np.ptp(self.latitudes(np.array([0, self.source.height]))) / self.source.height
            areas = ellipsoid.band_areas(self.latitudes(low), self.latitudes(high))
            return np.asarray(areas / (usual * ellipsoid.radius**2))
        if not self.uneven:
            return np.asarray(high - low)
        edges = self.uneven[axis].edges
        first, last = (np.interp(end, np.arange(len(edges)), edges) for end in (low, high))
        return np.asarray((last - first) / np.diff(edges).mean())

    def sizes_of_rows(self, rows: Array, is_sum: bool) -> tuple[Array, Array]:
        """The true size of a pixel in each row, and how that changes from its top to its bottom.

        For a sum, both are divided by that size.
        """
        upper, lower = (self.true_size(0, rows + top, rows + top + 0.5) for top in (0.0, 0.5))
        unit = upper + lower if is_sum else 1
        return (upper + lower) / unit, 4 * (lower - upper) / unit

    def with_nested_cells(self) -> Geometry:
        """If the grids nest to within their precision, the target is taken to do so exactly."""
        if not self.is_separable or self.uneven:
            return self
        relative, tolerance = self.relative, max(self.source.precision, self.target.precision)
        for axis, size in enumerate((self.target.width, self.target.height)):
            step, start = relative[axis, axis], relative[axis, 2]
            parts = max(1, round(1 / abs(step)))  # of a source pixel, that a target pixel is
            exact_step, exact_start = round(step * parts) / parts, round(start * parts) / parts
            misses = abs(start - exact_start), abs(start - exact_start + (step - exact_step) * size)
            if exact_step and max(misses) * parts <= tolerance:
                relative[axis, axis], relative[axis, 2] = exact_step, exact_start
        transform = (self.source.matrix @ relative)[:2].ravel()
        return replace(self, target=replace(self.target, transform=tuple(transform.tolist())))

    def is_on_earth(self, rows: Array, columns: Array) -> Array:
        """Whether these positions in the target are places on the Earth.

        PROJ alone does not tell: it wraps a sinusoidal map's corners, for one, back onto the globe.
        """
        if self.is_one_system or (projection := _rounded_projection(self.target.crs or "")) is None:
            return np.ones(np.broadcast_shapes(rows.shape, columns.shape), bool)
        x, y = self.target.to_world(rows, columns)
        x_again, y_again = projection.transform(*projection.transform(x, y, direction="INVERSE"))
        return np.asarray(
            np.hypot(x_again - x, y_again - y) < max(math.hypot(*self.target.matrix[:2, 0]), 1.0)
        )

    @property
    def to_source(self) -> pyproj.Transformer:
        return transformer(self.target.crs or "", self.source.crs or "")


@functools.lru_cache(maxsize=32)
def _rounded_projection(wkt: str) -> pyproj.Transformer | None:
    """The projection of a map with a rounded edge. None if it is geographic or cylindrical."""
    import pyproj

    crs = horizontal_part(pyproj.CRS(wkt))
    if not crs.is_projected:
        return None
    projection = pyproj.Transformer.from_crs(crs.geodetic_crs, crs, always_xy=True)
    xs, _ = projection.transform([77.0, 77.0, -99.0, -99.0], [0.0, 50.0, 0.0, 50.0])
    is_cylinder = np.isfinite(xs).all() and np.allclose(xs[::2], xs[1::2], rtol=1e-9)
    return None if is_cylinder else projection
