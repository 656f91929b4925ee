"""The edges of zones in a raster's columns and rows. Both sides find their coverage from these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from propagate.formats.polygons import Polygon, Polygons
from propagate.formats.zones import Zones, listed
from propagate.numerics.arrays import Array
from propagate.ops.area.inside import LonLatTables, points_within
from propagate.ops.area.outline import clip_boxes, geometry_for, in_pixels, placed_georeference
from propagate.ops.regrid.geometry import SLIVER, Geometry
from propagate.ops.regrid.positions import in_source, turns_between
from propagate.ops.regrid.survey import warnings_about_datums
from propagate.raster.crs import full_turn
from propagate.raster.frame import Frame

_STRAIGHT = 2000
"""In metres. An edge this long bends by about a decimetre in another CRS."""
_PIECES = 64
"""A large polygon's edges are cut into pieces of this share of its size instead."""


@dataclass(frozen=True, eq=False)
class Outlines:
    dims: tuple[str, ...]
    """The raster's rows and columns."""
    edges: Array
    """A row for each edge, with x and y at both its ends. Holes run the other way round."""
    spans: Array
    """For each zone, its first edge and the one after its last."""
    boxes: Array
    """The pixels that each zone may cover, as their top, left, bottom and right."""
    areas: Array
    """Each zone's area in pixels, including any part outside the raster."""
    warnings: tuple[str, ...]

    @property
    def least_shares(self) -> Array:
        """The least share of a pixel that counts, for each zone. Any less comes from rounding."""
        return np.asarray(SLIVER * np.minimum(self.areas, 1))


class _Rings(NamedTuple):
    """Closed rings, one after the other."""

    corners: Array
    ring_of: Array
    """The ring of each corner, in rising order."""
    zone_of: Array
    """The zone of each ring."""
    is_hole: Array

    @classmethod
    def of(cls, polygons: Array, zone_of: Array) -> _Rings:
        rings, polygon_of = shapely.get_rings(polygons, return_index=True)
        corners, ring_of = shapely.get_coordinates(rings, return_index=True)
        return cls(corners, ring_of, zone_of[polygon_of], np.diff(polygon_of, prepend=-1) == 0)

    def edges(self) -> tuple[Array, Array]:
        """The rings' edges, with holes running against outer rings, and the zone of each edge."""
        is_edge = self.ring_of[1:] == self.ring_of[:-1]
        edges = np.c_[self.corners[:-1], self.corners[1:]][is_edge]
        ring_of = self.ring_of[1:][is_edge]
        is_reversed = (_areas(edges, ring_of, len(self.zone_of)) < 0) != self.is_hole
        edges[is_reversed[ring_of]] = edges[is_reversed[ring_of]][:, [2, 3, 0, 1]]
        return edges, self.zone_of[ring_of]


def _areas(edges: Array, owner: Array, count: int) -> Array:
    """The signed area within each owner's edges. `owner` must be in rising order."""
    x0, y0, x1, y1 = edges.T
    origin = x0[np.searchsorted(owner, owner)]
    return np.bincount(owner, (x0 - origin + (x1 - origin)) * (y1 - y0) / 2, count)


def outlines_of(zones: Zones, frame: Frame) -> Outlines:
    name, warnings = zones.features.name, list(zones.warnings)
    if (positions := LonLatTables.of(frame)) is not None:
        dims, extent, is_cut = positions.dims, positions.latitudes.shape, np.zeros(len(zones), bool)
        parts = _around_centres(zones, positions)
    else:
        source = placed_georeference(frame, name)
        geometry = geometry_for(source, zones.features.crs, name)
        dims, extent = source.dims, geometry.extent
        parts, is_cut = _on_the_grid(zones, geometry)
        warnings += warnings_about_datums(geometry, "the result")
    edges = np.concatenate([np.empty((0, 4)), *(edges for edges, _ in parts)])
    zone_of = np.concatenate([np.empty(0, int), *(zone_of for _, zone_of in parts)])
    order = np.argsort(zone_of, kind="stable")
    edges, zone_of = edges[order], zone_of[order]
    ends = np.searchsorted(zone_of, np.arange(len(zones) + 1))
    boxes, has_edges = np.zeros((len(zones), 4), int), np.diff(ends) > 0
    for half, extreme, to_whole in ((0, np.minimum, np.floor), (2, np.maximum, np.ceil)):
        corners = extreme(edges[:, 1::-1], edges[:, :1:-1])
        sides = to_whole(extreme.reduceat(corners, ends[:-1][has_edges]))
        boxes[has_edges, half : half + 2] = sides.clip(0, np.ceil(extent))
    is_outside = (boxes[:, 2:] <= boxes[:, :2]).any(axis=1)
    boxes[is_outside] = 0
    for is_affected, words in (
        (is_outside, "no pixel, and so no value"),
        (is_cut & ~is_outside, "a part beyond the raster, which is left out"),
    ):
        if is_affected.any():
            warnings.append(
                f"{is_affected.sum():,} of the {len(zones):,} zones of {name} have {words}: "
                f"{listed(zones.ids.values[is_affected])}."
            )
    areas = _areas(edges, zone_of, len(zones))
    return Outlines(dims, edges, np.c_[ends[:-1], ends[1:]], boxes, areas, tuple(warnings))


def _on_the_grid(zones: Zones, geometry: Geometry) -> tuple[list[tuple[Array, Array]], Array]:
    """Edges with their zones, and whether each zone reaches beyond the raster."""
    is_within, is_near = _within_clip_boxes(zones.polygons, geometry)
    plain, is_torn = _placed_unclipped(zones, is_within, geometry)
    all_rings, is_cut = [plain], np.zeros(len(zones), bool)
    is_cut[zones.zone_of[~is_within]] = True
    for number in np.flatnonzero((is_near & ~is_within) | is_torn):
        shapes = (_rings(zones.polygons[number]),)
        polygon = Polygons(zones.features.name, shapes, geometry.target.crs or "")
        for rings in in_pixels(geometry, polygon):
            numbers, zone = np.arange(len(rings)), zones.zone_of[number]
            ring_of = np.repeat(numbers, list(map(len, rings)))
            zone_of = np.full(len(rings), zone)
            all_rings.append(_Rings(np.concatenate(rings), ring_of, zone_of, numbers > 0))
    parts, (height, width) = [], geometry.extent
    for rings in (rings for rings in all_rings if len(rings.corners)):
        columns, rows = rings.corners.T
        is_beyond = abs(rows - height / 2) > height / 2 + 0.01
        if not geometry.cycle:
            turned = (columns + 0.01) % geometry.period - 0.01 if geometry.period else columns
            is_beyond |= abs(turned - width / 2) > width / 2 + 0.01
        if geometry.has_latitudes:  # a row that is centred on a pole lies wholly on this side of it
            is_at_a_pole = abs(geometry.latitudes(rows)) > np.pi / 2 - 1e-9
            is_beyond &= ~is_at_a_pole
            rows[is_at_a_pole] += np.sign(rows[is_at_a_pole] - height / 2) / 2
        is_cut[rings.zone_of[rings.ring_of[is_beyond]]] = True
        parts += _in_each_turn(rings, geometry)
    return parts, is_cut


def _within_clip_boxes(polygons: Array, geometry: Geometry) -> tuple[Array, Array]:
    """Whether each polygon lies wholly within the boxes around the raster, and whether in part."""
    bounds, boxes = shapely.bounds(polygons), clip_boxes(geometry)
    is_within, is_near = np.full((2, len(polygons)), boxes is None)
    for limits in boxes or ():
        is_within |= np.all(
            [(bounds[:, k] >= a) & (bounds[:, k + 2] <= b) for k, a, b in limits], 0
        )
        is_near |= np.all([(bounds[:, k + 2] >= a) & (bounds[:, k] <= b) for k, a, b in limits], 0)
    return is_within, is_near


def _placed_unclipped(zones: Zones, is_within: Array, geometry: Geometry) -> tuple[_Rings, Array]:
    """Put the polygons that need no clipping into pixels, all at once.

    Also gives which were left out as torn: their longitudes jump, or a corner has no position.
    """
    polygons, turn = zones.polygons[is_within], full_turn(geometry.target.crs)
    if not geometry.is_one_system or geometry.uneven:
        west, south, east, north = shapely.bounds(polygons).T
        shortest = _STRAIGHT * (turn / 4e7 if turn else 1)
        polygons = shapely.segmentize(
            polygons, np.maximum(shortest, np.maximum(east - west, north - south) / _PIECES)
        )
    rings = _Rings.of(polygons, np.flatnonzero(is_within))
    rows, columns = in_source(geometry, rings.corners[:, 1], rings.corners[:, 0], of_areas=True)
    is_torn, polygon_of = np.zeros(len(is_within), bool), rings.zone_of[rings.ring_of]
    if geometry.period and not geometry.is_one_system:
        jumps = (abs(np.diff(columns)) > geometry.period / 2) & (np.diff(polygon_of) == 0)
        is_torn[polygon_of[1:][jumps]] = True
    is_torn[polygon_of[np.isnan(rows + columns)]] = True
    is_kept = ~is_torn[polygon_of]
    corners, zone_of = np.c_[columns, rows][is_kept], zones.zone_of[rings.zone_of]
    return _Rings(corners, rings.ring_of[is_kept], zone_of, rings.is_hole), is_torn


def _in_each_turn(rings: _Rings, geometry: Geometry) -> list[tuple[Array, Array]]:
    """The rings' edges and zones, once for each turn of the globe in which they meet the raster."""
    columns, period = rings.corners[:, 0], geometry.period
    if period is None or np.ptp(columns) > 3 * period:  # or they are unrolled around a pole
        return [rings.edges()]
    starts = np.flatnonzero(np.diff(rings.ring_of, prepend=-1))
    left, right = np.minimum.reduceat(columns, starts), np.maximum.reduceat(columns, starts)
    parts = []
    for turn in turns_between(geometry, left.min(), right.max()):
        meets = (right > turn) & (left < geometry.extent[1] + turn)
        meets = np.repeat(meets, np.diff(starts, append=len(columns)))
        corners = rings.corners[meets] - (turn, 0)
        parts.append(rings._replace(corners=corners, ring_of=rings.ring_of[meets]).edges())
    return parts


def _rings(polygon: shapely.Polygon) -> Polygon:
    return tuple(map(shapely.get_coordinates, shapely.get_rings(polygon)))


def _around_centres(zones: Zones, positions: LonLatTables) -> list[tuple[Array, Array]]:
    """With no map grid, a zone is the pixels whose centres it holds. Each run of them is a box."""
    (x, y), turn = positions.in_crs(zones.features.crs or ""), full_turn(zones.features.crs)
    order, parts = np.argsort(y), []
    rising, width = y[order], positions.latitudes.shape[1]
    for polygon, zone in zip(zones.polygons, zones.zone_of, strict=True):
        near = order[slice(*np.searchsorted(rising, polygon.bounds[1::2]))]
        held = near[points_within(x[near], y[near], [_rings(polygon)], turn)]
        places = held + held // width  # as if each row had one more column
        rows, columns = np.divmod(np.setxor1d(places, places + 1).reshape(-1, 2), width + 1)
        (left, right), top = columns.T, rows[:, 0]
        corners = np.array([[left, top], [right, top], [right, top + 1], [left, top + 1]], float)
        edges = np.concatenate([corners, np.roll(corners, -1, 0)], 1).transpose(0, 2, 1)
        parts.append((edges.reshape(-1, 4), np.full(4 * len(top), zone)))
    return parts
