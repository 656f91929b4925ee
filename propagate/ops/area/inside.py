"""Whether each pixel's centre lies inside any of some polygons: 1 or 0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from propagate.engine.positions import Indices
from propagate.engine.program import Loaded, plain
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Loader, Placed, RecipeWriter, Stage
from propagate.errors import PropagateError
from propagate.formats.identity import Identity
from propagate.formats.polygons import Polygon, Polygons
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.ops.area.outline import eastwards
from propagate.raster.crs import full_turn, parse_crs, transformer
from propagate.raster.frame import Frame
from propagate.raster.indexing import Picks, Shape, as_picks, outer_index
from propagate.raster.pairing import first_map, lonlat_tables_of

NUDGE = np.array([1e-6, -1.414e-6])
"""Moves the polygons, so that a centre on an edge is on one side of it, as it is for GDAL."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Inside(Stage):
    polygons: tuple[Polygon, ...] = ()
    """Their corners are positions in the raster: a column, and then a row."""
    area: Polygons | None
    """The polygons as the user gave them. None within a task."""

    def load(self, loader: Loader, placed: Placed, form: Form) -> Loaded:
        is_inside = self._rasterized(*placed.placement.within(loader.region))
        return Loaded(plain(placed.placement.arranged(is_inside), form))

    @cached_property
    def _boxes(self) -> Array:
        """For each polygon, its least column and row, and then its greatest."""
        corners = map(np.concatenate, self.polygons)
        return np.array([[*corner.min(axis=0), *corner.max(axis=0)] for corner in corners])

    def _rasterized(self, rows: Picks, columns: Picks) -> Array:
        """The kernel's side: GDAL draws the polygons over the window that these pixels span."""
        from rasterio.features import rasterize  # it is slow to import

        corner, end = np.array([min(columns), min(rows)]), np.array([max(columns), max(rows)]) + 1
        touches = ((self._boxes[:, :2] < end) & (self._boxes[:, 2:] > corner)).all(axis=1)
        shapes = [
            {"type": "Polygon", "coordinates": [(ring - corner).tolist() for ring in rings]}
            for rings in (self.polygons[k] for k in np.flatnonzero(touches))
        ]
        flags = np.zeros((end - corner)[::-1], "u1")
        if shapes:
            rasterize(shapes, out=flags)
        within = (
            as_picks([k - start for k in pick])
            for pick, start in zip((rows, columns), corner[::-1], strict=True)
        )
        return outer_index(flags, tuple(within))

    @cached_property
    def _edges(self) -> Array:
        """Five rows, with for each edge its polygon's number and the x and y of both its ends."""
        return np.concatenate(
            [
                np.c_[np.full(len(ring), number), ring, np.roll(ring, -1, axis=0)]
                for number, rings in enumerate(self.polygons)
                for ring in rings
            ]
        ).T

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        """Find where edges cross each row: they enter and leave their polygon alternately."""
        rows, columns = np.broadcast_arrays(indices.along(0), indices.along(1))
        shape, rows, columns = rows.shape, rows.ravel(), columns.ravel()
        is_inside, order = np.zeros(len(rows)), np.argsort(rows, kind="stable")
        by_row = np.split(order, np.flatnonzero(np.diff(rows[order])) + 1) if rows.size else []
        for group in by_row:
            y = rows[group[0]] + 0.5
            number, x0, y0, x1, y1 = self._edges[:, (self._edges[2] <= y) != (self._edges[4] <= y)]
            crossings = x0 + (y - y0) * (x1 - x0) / (y1 - y0)
            crossings = crossings[np.lexsort((crossings, number))]
            entered, left = (
                np.searchsorted(np.sort(crossings[k::2]), columns[group] + 0.5) for k in (0, 1)
            )
            is_inside[group] = entered > left
        return Evaluated(reference.numbers(is_inside.reshape(shape), form))

    def node(self, recipe: RecipeWriter) -> Node:
        assert self.area is not None
        return recipe.polygons(self.area)

    def describe(self) -> str:
        return str(self.area)

    def for_tasks(self) -> Self:
        return replace(super().for_tasks(), area=None)

    @property
    def tile_shape(self) -> Shape:
        return 1, 1

    def identities(self) -> list[Identity]:
        return [self.area.identity] if self.area and self.area.identity else []


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InsideByPositions(Inside):
    """For a raster with no map grid, where each pixel's own position has been looked up."""

    flags: Array

    def _rasterized(self, rows: Picks, columns: Picks) -> Array:
        return outer_index(self.flags, (rows, columns)).astype("u1")

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        flags = self.flags[indices.along(0), indices.along(1)]
        return Evaluated(reference.numbers(flags.astype(float), form))


class LonLatTables(NamedTuple):
    """The longitude and latitude of each pixel of a swath or a curvilinear grid."""

    dims: tuple[str, ...]
    longitudes: Array
    latitudes: Array

    @classmethod
    def of(cls, frame: Frame) -> LonLatTables | None:
        """None for a frame that has no such tables, or that has a map grid too."""
        tables = {kind: first_map(position) for kind, position in lonlat_tables_of(frame).items()}
        if len(tables) < 2 or (frame.grid and frame.grid.crs and frame.grid.transform):
            return None
        x, y = (np.asarray(tables[kind].values, float) for kind in "xy")
        if np.nanmax(abs(y), initial=0) > 90 and np.nanmin(abs(y)) > 90:
            return None  # they are a map's coordinates
        y = y if tables["y"].dims == tables["x"].dims else y.T
        return cls(tables["x"].dims, x, np.where(abs(y) <= 90, y, np.nan))

    def in_crs(self, crs: str) -> tuple[Array, Array]:
        """The x and y of all pixels, as flat arrays."""
        x, y = self.longitudes.ravel(), self.latitudes.ravel()
        if full_turn(crs) != 360:
            x, y = transformer(parse_crs("OGC:CRS84"), crs).transform(x, y)
        return x, y

    def within(self, polygons: Polygons) -> Array:
        """Whether each pixel lies within the polygons. Raises if none does."""
        x, y = self.in_crs(polygons.crs)
        is_inside = points_within(x, y, polygons.shapes, full_turn(polygons.crs))
        if not is_inside.any():
            raise PropagateError(f"no pixel's latitude and longitude lie within {polygons.name}.")
        return is_inside.reshape(self.longitudes.shape)


def as_plain_polygons(polygons: Polygons) -> Polygons:
    """Turn `bounds` into an ordinary polygon, which is in degrees if they have no CRS."""
    if not polygons.is_box:
        return polygons
    crs = polygons.crs or parse_crs("OGC:CRS84")
    return replace(
        polygons, shapes=((eastwards(polygons.shapes[0][0], crs),),), crs=crs, is_box=False
    )


def points_within(x: Array, y: Array, shapes: Sequence[Polygon], turn: float | None) -> Array:
    """Whether each point is in any polygon: an odd number of its edges then pass east of it."""
    order = np.argsort(y)
    x, y, is_inside = x[order], y[order], np.zeros(len(y), bool)
    for rings in shapes:
        corners = np.concatenate(rings)
        (west, south), north = corners.min(axis=0), corners[:, 1].max()
        first, last = np.searchsorted(y, south), np.searchsorted(y, north)
        near_x, near_y = x[first:last], y[first:last]
        near_x = (near_x - west) % turn + west if turn else near_x
        is_odd = np.zeros(last - first, bool)
        for ring in rings:
            ends = np.searchsorted(near_y, ring[:, 1])
            for k in np.flatnonzero(np.diff(ends)):
                (x0, y0), (x1, y1), span = ring[k], ring[k + 1], slice(*sorted(ends[k : k + 2]))
                is_odd[span] ^= near_x[span] < x0 + (near_y[span] - y0) * (x1 - x0) / (y1 - y0)
        is_inside[order[first:last]] |= is_odd
    return is_inside
