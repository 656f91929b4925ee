"""Where the points of a table lie in a raster. A position counts pixels from its corner."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from propagate.formats.points import Points
from propagate.numerics.arrays import Array
from propagate.ops.area.inside import LonLatTables
from propagate.ops.area.outline import geometry_for, placed_georeference
from propagate.ops.regrid.geometry import NUDGE, Geometry
from propagate.ops.regrid.positions import in_source, turns_of
from propagate.ops.regrid.survey import warnings_about_datums
from propagate.raster.cells import Ellipsoid, half_spans
from propagate.raster.crs import full_turn, parse_crs, transformer
from propagate.raster.frame import Frame

_REACH = 0.75
"""In pixels. Where there is no map grid, a point is this near to some centre, or else outside."""


class PointPlaces(NamedTuple):
    dims: tuple[str, ...]
    """The raster's rows and columns."""
    shape: tuple[int, int]
    rows: Array
    columns: Array
    """NaN for a point that lies outside."""
    geometry: Geometry | None
    """None for a curvilinear grid or a swath."""
    x: Array
    y: Array
    """From which the reference finds its own positions."""

    @property
    def cycle(self) -> int:
        return self.geometry.cycle if self.geometry else 0

    @property
    def is_inside(self) -> Array:
        return np.asarray(np.isfinite(self.rows + self.columns))

    def warnings(self, name: str) -> list[str]:
        return warnings_about_datums(self.geometry, name) if self.geometry else []


def places_of(points: Points, frame: Frame, are_swapped: bool = False) -> PointPlaces:
    x, y = (points.y, points.x) if are_swapped else (points.x, points.y)
    geometry, positions = None, LonLatTables.of(frame)
    with np.errstate(invalid="ignore"):
        if positions is not None:
            dims, extent = positions.dims, positions.latitudes.shape
            rows, columns = _among_centres(positions, x, y, points.crs)
        else:
            source = placed_georeference(frame, points.features.name)
            geometry = geometry_for(source, points.crs, points.features.name)
            dims, extent = source.dims, geometry.extent
            rows, columns = in_source(geometry, y, x)
            columns = columns - turns_of(geometry, columns)
    height, width = extent
    is_inside = (abs(rows - height / 2) <= height / 2 + NUDGE) & (
        abs(columns - width / 2) <= width / 2 + NUDGE
    )
    rows, columns = (np.where(is_inside, along, np.nan) for along in (rows, columns))
    return PointPlaces(dims, (math.ceil(height), math.ceil(width)), rows, columns, geometry, x, y)


def _among_centres(positions: LonLatTables, x: Array, y: Array, crs: str) -> tuple[Array, Array]:
    """From the nearest centre, by the steps to that centre's neighbours."""
    if full_turn(crs) != 360:
        x, y = transformer(crs, parse_crs("OGC:CRS84")).transform(x, y)
    sphere, width = Ellipsoid(1.0), positions.latitudes.shape[1]
    centres = sphere.points(np.radians(positions.latitudes), np.radians(positions.longitudes))
    steps = np.stack([half_spans(centres, axis) for axis in (0, 1)], -1).reshape(-1, 3, 2)
    reach = np.nanmax(np.linalg.norm(steps, axis=1).sum(axis=1), initial=0)
    centres = centres.reshape(-1, 3)
    order = np.argsort(centres[:, 2])
    heights = centres[order, 2]
    distinct, place_of = np.unique(np.c_[y, x], axis=0, return_inverse=True)
    places = np.full(distinct.shape, np.nan)
    for number, point in enumerate(sphere.points(*np.radians(distinct).T)):
        near = order[slice(*np.searchsorted(heights, (point[2] - reach, point[2] + reach)))]
        nearest = near[np.argsort(-(centres[near] @ point))[:1]]
        if nearest.size and np.isfinite(steps[nearest]).all():
            away = point - centres[nearest[0]]
            offset = np.linalg.lstsq(steps[nearest[0]], away)[0]
            if abs(offset).max() <= _REACH and np.linalg.norm(away) <= reach:
                places[number] = np.add(divmod(nearest[0], width), 0.5) + offset
    rows, columns = places[place_of.ravel()].T
    return rows, columns
