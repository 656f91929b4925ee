"""An area on a curvilinear grid or a swath, which has a latitude and longitude for each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.formats.polygons import Polygon, Polygons
from propagate.numerics.arrays import Array
from propagate.ops.area.outline import eastwards
from propagate.raster.crs import full_turn, parse_crs, transformer
from propagate.raster.frame import Frame
from propagate.raster.pairing import first_map, positions_of


class Positions(NamedTuple):
    dims: tuple[str, ...]
    longitudes: Array
    latitudes: Array

    @classmethod
    def of(cls, frame: Frame) -> Positions | None:
        """None for a frame that has no such tables, or that has a map grid too."""
        tables = {kind: first_map(one) for kind, one in positions_of(frame).items()}
        if len(tables) < 2 or (frame.grid and frame.grid.crs and frame.grid.transform):
            return None
        x, y = (np.asarray(tables[kind].values, float) for kind in "xy")
        if np.nanmax(abs(y), initial=0) > 90 and np.nanmin(abs(y)) > 90:
            return None  # they are a map's coordinates
        y = y if tables["y"].dims == tables["x"].dims else y.T
        return cls(tables["x"].dims, x, np.where(abs(y) <= 90, y, np.nan))

    def within(self, polygons: Polygons) -> Array:
        """Whether each pixel's position lies within the polygons, of which one must."""
        x, y = self.longitudes.ravel(), self.latitudes.ravel()
        if (turn := full_turn(polygons.crs)) != 360:
            x, y = transformer(parse_crs("OGC:CRS84"), polygons.crs).transform(x, y)
        is_inside = points_within(x, y, polygons.shapes, turn)
        if not is_inside.any():
            raise PropagateError(f"no pixel's latitude and longitude lie within {polygons.name}.")
        return is_inside.reshape(self.longitudes.shape)


def as_plain_polygons(polygons: Polygons) -> Polygons:
    """Bounds as any other polygon. With no CRS of their own, they are in degrees."""
    if not polygons.is_box:
        return polygons
    crs = polygons.crs or parse_crs("OGC:CRS84")
    return replace(
        polygons, shapes=((eastwards(polygons.shapes[0][0], crs),),), crs=crs, is_box=False
    )


def points_within(x: Array, y: Array, shapes: Sequence[Polygon], turn: float | None) -> Array:
    """A point is inside a polygon if an odd number of its edges pass east of it."""
    order = np.argsort(y)
    x, y, is_inside = x[order], y[order], np.zeros(len(y), bool)
    for rings in shapes:
        corners = np.concatenate(rings)
        (west, south), north = corners.min(axis=0), corners[:, 1].max()
        first, last = np.searchsorted(y, south), np.searchsorted(y, north)
        own_x, own_y = x[first:last], y[first:last]
        own_x = (own_x - west) % turn + west if turn else own_x
        is_odd = np.zeros(last - first, bool)
        for ring in rings:
            ends = np.searchsorted(own_y, ring[:, 1])
            for k in np.flatnonzero(np.diff(ends)):
                (x0, y0), (x1, y1), span = ring[k], ring[k + 1], slice(*sorted(ends[k : k + 2]))
                is_odd[span] ^= own_x[span] < x0 + (own_y[span] - y0) * (x1 - x0) / (y1 - y0)
        is_inside[order[first:last]] |= is_odd
    return is_inside
