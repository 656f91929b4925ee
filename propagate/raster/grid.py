"""Where a raster's pixels lie, and whether two rasters share a lattice."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from affine import Affine

from propagate.errors import PropagateError
from propagate.numerics.arrays import Array
from propagate.raster.crs import Points, crs_difference, crs_name, full_turn, same_crs

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

TOLERANCE = 1e-3
"""Grids that agree everywhere to this share of a pixel are one grid."""

MAX_SIDE, MAX_PIXELS, MAX_BANDS = 2**21, 2**40, 65_535

Transform = tuple[float, ...]
"""a, b, c, d, e, f, with x = a·column + b·row + c and y = d·column + e·row + f at pixel corners."""
_IDENTITY = 1.0, 0.0, 0.0, 0.0, 1.0, 0.0
_SEAM = 0.05
"""In pixels. A pixel size with few digits leaves a global raster this far from closing."""


class GridRecord(TypedDict):
    """A grid as JSON."""

    height: int
    width: int
    transform: list[float] | None
    crs: str | None
    gcps: list[list[float]]
    rpcs: str | None
    point: bool


@dataclass(frozen=True)
class Grid:
    height: int
    width: int
    transform: Transform | None = None
    crs: str | None = None
    """As WKT."""
    gcps: tuple[tuple[float, ...], ...] = ()
    """Row, column, x, y and z of each ground control point."""
    rpcs: str | None = None
    """Rational polynomial coefficients, as JSON."""
    point: bool = False
    """GeoTIFF's PixelIsPoint. The transform is by corners all the same."""
    precision: float = TOLERANCE
    """In pixels. Coarser only where the grid was found from rounded coordinates."""

    @classmethod
    def of(cls, dataset: DatasetReader) -> Grid:
        points, points_crs = dataset.gcps
        crs = dataset.crs or points_crs
        return cls(
            dataset.height,
            dataset.width,
            None if dataset.transform.is_identity else tuple(dataset.transform)[:6],
            crs.to_wkt() if crs else None,
            tuple((p.row, p.col, p.x, p.y, p.z or 0.0) for p in points),
            json.dumps(dataset.rpcs.to_dict()) if dataset.rpcs else None,
            dataset.tags().get("AREA_OR_POINT", "").lower() == "point",
        )

    def to_dict(self) -> GridRecord:
        return {
            "height": self.height,
            "width": self.width,
            "transform": list(self.transform) if self.transform else None,
            "crs": self.crs,
            "gcps": [list(point) for point in self.gcps],
            "rpcs": self.rpcs,
            "point": self.point,
        }

    @classmethod
    def from_dict(cls, stored: GridRecord) -> Grid:
        return cls(
            stored["height"],
            stored["width"],
            tuple(stored["transform"]) if stored["transform"] else None,
            stored["crs"],
            tuple(map(tuple, stored["gcps"])),
            stored["rpcs"],
            stored["point"],
        )

    @property
    def affine(self) -> Affine:
        return Affine(*self.transform) if self.transform else Affine.identity()

    @property
    def matrix(self) -> Array:
        """From a column, a row and 1, to x, y and 1."""
        return _matrix(self.transform or _IDENTITY)

    def to_world(self, rows: Any, columns: Any) -> tuple[Array, Array]:
        """The x and y of positions, which count pixels from the corner. Their arrays broadcast."""
        a, b, c, d, e, f = self.transform or _IDENTITY
        return a * columns + b * rows + c, d * columns + e * rows + f

    def to_pixels(self, x: Any, y: Any) -> tuple[Array, Array]:
        """The inverse of `to_world`: rows, and then columns."""
        a, b, c, d, e, f = self.transform or _IDENTITY
        x, y, determinant = x - c, y - f, a * e - b * d
        return (a * y - d * x) / determinant, (e * x - b * y) / determinant

    def spacing(self, axis: int) -> tuple[float, float]:
        """Where the rows (0) or columns (1) begin, and their step, if they follow the axes."""
        a, _, c, _, e, f = self.transform if self.transform and self.is_rectilinear else _IDENTITY
        return ((f, e), (c, a))[axis]

    @property
    def turn(self) -> float | None:
        return full_turn(self.crs)

    @property
    def period(self) -> float | None:
        """How many columns would go round the globe, if they follow meridians."""
        if self.turn is None or not self.is_rectilinear:
            return None
        columns = self.turn / abs(self.spacing(1)[1])
        closes = abs(columns - round(columns)) <= _SEAM and round(columns) <= self.width
        return float(round(columns)) if closes else columns

    @property
    def cycle(self) -> int:
        """The columns after which a global grid begins again. 0 for any other."""
        return cycle_of(self.period, self.width)

    @property
    def is_rectilinear(self) -> bool:
        return self.transform is not None and self.transform[1] == self.transform[3] == 0

    def centres(self, axis: int) -> tuple[Array, float]:
        """The coordinates of the rows (0) or columns (1), and their spacing.

        They are map coordinates if the grid follows the map's axes, and else pixel positions.
        """
        size, (start, step) = (self.height, self.width)[axis], self.spacing(axis)
        return (np.arange(size) + 0.5) * step + start, abs(step)

    def profile(self) -> dict[str, object]:
        """The arguments with which rasterio writes this grid."""
        from rasterio.control import GroundControlPoint
        from rasterio.crs import CRS
        from rasterio.rpc import RPC

        profile: dict[str, object] = {"height": self.height, "width": self.width, "crs": self.crs}
        if self.transform:
            profile["transform"] = self.affine
        elif self.gcps:
            profile["gcps"] = [GroundControlPoint(*point) for point in self.gcps]
            profile["crs"] = self.crs or CRS()
        if self.rpcs:
            profile["rpcs"] = RPC(**json.loads(self.rpcs))
        return profile

    def subset(self, pixels: Transform) -> Grid:
        """The grid of a slice, given the transform from the slice's pixels to this grid's."""
        step_x, _, left, _, step_y, top = pixels
        rpcs = self.rpcs and json.loads(self.rpcs)
        if rpcs and pixels != (1, 0, 0, 0, 1, 0):
            for axis, step, start in (("samp", step_x, left), ("line", step_y, top)):
                rpcs[f"{axis}_off"] = (rpcs[f"{axis}_off"] + 0.5 - start) / step - 0.5
                rpcs[f"{axis}_scale"] /= step
        return replace(
            self,
            transform=self.transform and compose(self.transform, pixels),
            gcps=tuple(((r - top) / step_y, (c - left) / step_x, *xyz) for r, c, *xyz in self.gcps),
            rpcs=json.dumps(rpcs) if rpcs else None,
        )

    def window(self, rows: range, columns: range) -> Grid:
        """The grid of consecutive rows and columns, which may lie beyond this grid's own."""
        moved = self.subset((1, 0, columns.start, 0, 1, rows.start))
        return replace(moved, height=len(rows), width=len(columns))

    def offset_from(self, other: Grid) -> tuple[float, float]:
        """The largest distance between matching corners, in the other's columns and rows."""
        corners = np.array([[0, self.width] * 2, [0, 0, self.height, self.height], [1] * 4])
        mine, theirs = self.matrix, other.matrix
        shifts = np.linalg.solve(theirs[:2, :2], ((mine - theirs) @ corners)[:2])
        column, row = (float(shift[abs(shift).argmax()]) for shift in shifts)
        return column, row

    def crs_difference(self, other: Grid) -> str | None:
        """How the two CRSs differ. None if both put this grid's pixels in the same places."""
        if not (self.crs and other.crs) or self.crs == other.crs:
            return None
        a, b, _, d, e, _ = self.transform or _IDENTITY
        tolerance = self.precision * min(math.hypot(a, d), math.hypot(b, e))
        return crs_difference(self.crs, other.crs, self._sample_points(), tolerance)

    def difference(self, other: Grid) -> str | None:
        """Why the two are not one grid; None if they are."""
        if problem := self.crs_difference(other):
            return problem
        if (self.transform is None) != (other.transform is None):
            return "only one of them has a map position"
        column, row = other.offset_from(self)
        apart = f"offset by {column:.4g} columns and {row:.4g} rows of pixels"
        if (self.height, self.width) != (other.height, other.width):
            return f"their sizes differ, and their corners are {apart}"
        if not max(abs(column), abs(row)) <= max(self.precision, other.precision):
            return f"they are {apart}"
        if self.transform is None and not _close(self._tie_numbers(), other._tie_numbers()):
            return "their ground control points or RPCs differ"
        return None

    def is_same(self, other: Grid) -> bool:
        """Whether the two are one grid, with one CRS by definition and not only in practice."""
        if bool(self.crs) != bool(other.crs):
            return False
        is_one_system = not (self.crs and other.crs) or same_crs(self.crs, other.crs)
        return is_one_system and self.difference(other) is None

    def _sample_points(self) -> Points:
        """The map coordinates of some points all over the raster."""
        if self.transform is None:
            return tuple(point[2] for point in self.gcps), tuple(point[3] for point in self.gcps)
        shares = np.linspace(0.01, 0.99, 5)
        x, y = self.to_world(shares[:, None] * self.height, shares * self.width)
        return tuple(x.ravel().tolist()), tuple(y.ravel().tolist())

    def _tie_numbers(self) -> list[float]:
        """Every number in the ground control points and the RPCs."""
        rpcs = json.loads(self.rpcs or "{}")
        numbers = [rpcs[key] for key in sorted(rpcs) if not key.startswith("err")]
        return [x for group in (*self.gcps, *numbers) for x in np.ravel(group)]

    def __str__(self) -> str:
        parts = [f"{self.width} × {self.height} pixels"]
        if self.transform:
            a, b, c, d, e, f = self.transform
            parts.append(f"size ({a:.10g}, {e:.10g}), origin ({c:.12g}, {f:.12g})")
            if not self.is_rectilinear:
                parts.append(f"rotation ({b:.6g}, {d:.6g})")
        if self.gcps:
            parts.append(f"{len(self.gcps)} ground control points")
        if self.rpcs:
            parts.append("RPCs")
        if self.point:
            parts.append("PixelIsPoint")
        if not (self.transform or self.gcps or self.rpcs):
            parts.append("no georeferencing")
        return ", ".join([*parts, crs_name(self.crs) if self.crs else "no CRS"])


def cycle_of(period: float | None, width: int) -> int:
    """The columns that go once round the globe, if that is a whole number within `width`, or 0."""
    return int(period) if period and period.is_integer() and period <= width else 0


def compose(outer: Transform, inner: Transform) -> Transform:
    """The transform that applies `inner`, and then `outer`."""
    return tuple((_matrix(outer) @ _matrix(inner))[:2].ravel().tolist())


def _matrix(transform: Transform) -> Array:
    return np.array([*transform[:6], 0, 0, 1], float).reshape(3, 3)


def _close(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-12, atol=1e-12)


def require_supported(name: str, bands: int, grid: Grid) -> None:
    """Refuse an absurd or damaged header before anything is allocated for it."""
    sides = grid.height, grid.width
    if max(sides) > MAX_SIDE or bands > MAX_BANDS or bands * math.prod(sides) > MAX_PIXELS:
        raise PropagateError(
            f"{name} declares {bands:,} bands of {grid.width:,} × {grid.height:,} pixels. The "
            f"limits are {MAX_SIDE:,} pixels a side, {MAX_BANDS:,} bands and 2^40 pixels in all."
        )
    if grid.transform and not (np.isfinite(grid.transform).all() and grid.affine.determinant):
        raise PropagateError(f"{name} has a transform that places no pixel: {grid.transform}.")


def corner_on_lattice(grid: Grid, lattice: Grid) -> tuple[int, int] | None:
    """The row and column at which a grid begins in another's pixels. None off that lattice."""
    if grid == lattice:
        return 0, 0
    if grid.transform is None or lattice.transform is None:
        return (0, 0) if grid.is_same(lattice) else None
    _, _, column, _, _, row = compose(tuple(~lattice.affine), grid.transform)
    top, left = round(row), round(column)
    part = lattice.window(range(top, top + grid.height), range(left, left + grid.width))
    is_on_it = bool(grid.crs) == bool(lattice.crs) and part.difference(grid) is None
    return (top, left) if is_on_it else None


def covers_the_same(first: Grid | None, second: Grid | None) -> bool:
    """Whether two grids have one extent, to within a pixel of the coarser one."""
    if first is None or second is None or first == second:
        return first == second
    if first.crs_difference(second) or not (first.transform and second.transform):
        return first.is_same(second)
    fine, coarse = sorted((first, second), key=lambda grid: abs(grid.affine.determinant))
    a, b, c, d, e, f = compose(tuple(~coarse.affine), tuple(fine.affine))
    far = a * fine.width + b * fine.height + c, d * fine.width + e * fine.height + f
    return bool(np.allclose([c, f, *far], [0, 0, coarse.width, coarse.height], rtol=0, atol=0.99))
