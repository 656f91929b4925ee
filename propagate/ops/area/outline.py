"""An area's polygons in a grid's columns and rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from propagate.errors import PropagateError
from propagate.formats.polygons import Polygon, Polygons
from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import Geometry
from propagate.ops.regrid.positions import in_source, near
from propagate.ops.regrid.survey import Georeference, georeference_of
from propagate.raster.crs import crs_name, full_turn, parse_crs, same_crs, transformer
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid

_PIECES = 256
"""How many pieces an edge as long as the whole area is cut into, to go into another CRS."""
_TURNS = range(-3, 4)
"""The turns of the globe over which a polygon around a pole is unrolled."""


def in_pixels(geometry: Geometry, polygons: Polygons, is_on_a_raster: bool = True) -> list[Polygon]:
    """The polygons in the columns and rows of `geometry.source`.

    `geometry` has the polygons' own coordinates as the positions of its target. Longitudes do not
    jump, within a polygon or between them. `is_on_a_raster` is false where the source only stands
    for a CRS, so that nothing is dropped for lying far from it.
    """
    shapes = list(polygons.shapes)
    if polygons.is_box:
        shapes = [(eastwards(shapes[0][0], geometry.target.crs),)]
    if is_on_a_raster and not (shapes := _near_the_raster(shapes, geometry)):
        return []
    if not geometry.is_one_system or geometry.uneven:
        longest = np.ptp(corners_of(shapes), axis=0).max() / _PIECES
        shapes = [tuple(_in_short_pieces(ring, longest) for ring in rings) for rings in shapes]
    all_rings = [ring for rings in shapes for ring in rings]
    x, y = corners_of(shapes).T
    rows, columns = in_source(geometry, y, x, of_areas=True)
    if not np.isfinite(rows + columns).all():
        raise PropagateError(
            f"{polygons.name} reaches beyond the domain of {crs_name(geometry.source.crs or '')}."
        )
    if geometry.period and not geometry.is_one_system:
        columns = np.unwrap(columns, period=geometry.period)
    placed = iter(np.split(np.c_[columns, rows], np.cumsum(list(map(len, all_rings)))[:-1]))
    in_pixel_units = [tuple(next(placed) for _ in rings) for rings in shapes]
    first = in_pixel_units[0][0][0, 0]
    return [
        _around_its_pole(rings, original, geometry)
        if _goes_round(rings[0], geometry)
        else tuple(ring + _shift_towards(rings[0], first, geometry) for ring in rings)
        for rings, original in zip(in_pixel_units, shapes, strict=True)
    ]


def corners_of(shapes: Sequence[Polygon]) -> Array:
    """The corners of all rings, since in some files a later ring lies outside the first."""
    return np.concatenate([ring for rings in shapes for ring in rings])


def _shift_towards(ring: Array, column: float, geometry: Geometry) -> Array:
    """The shift, by whole turns of the globe, that brings a ring nearest to a column."""
    return np.array([near(geometry, ring[:1, 0], column)[0] - ring[0, 0], 0])


def _goes_round(ring: Array, geometry: Geometry) -> bool:
    """Whether a ring goes round the globe, and so ends a turn away from where it began."""
    return geometry.period is not None and abs(ring[-1, 0] - ring[0, 0]) > geometry.period / 2


def _around_its_pole(rings: Polygon, original: Polygon, geometry: Geometry) -> Polygon:
    """A polygon around a pole, unrolled over several turns so that its ends lie off the raster."""
    period, full_circle = geometry.period or 0, geometry.turn or 0
    to_original = transformer(geometry.source.crs or "", geometry.target.crs or "")
    poles = np.array([to_original.transform(0, sign * full_circle / 4) for sign in (1, -1)])
    x, y = poles[np.nanargmin(np.hypot(*(poles - original[0].mean(axis=0)).T))]
    pole_row = in_source(geometry, np.array([y]), np.array([x]), of_areas=True)[0][0]
    unrolled = []
    for ring in rings:
        ring = ring + _shift_towards(ring, 0, geometry)
        if not _goes_round(ring, geometry):
            unrolled += [ring + np.array([turn * period, 0]) for turn in _TURNS]
            continue
        step = np.array([ring[-1, 0] - ring[0, 0], 0])
        line = np.concatenate([ring + turn * step for turn in _TURNS])
        beyond = pole_row + np.sign(pole_row - ring[0, 1])  # a pixel's centre may be on the pole
        unrolled.append(np.r_[line, [[line[-1, 0], beyond], [line[0, 0], beyond]], line[:1]])
    return tuple(unrolled)


def eastwards(ring: Array, crs: str | None) -> Array:
    """The ring of `bounds`. If its west lies east of its east, it crosses the antimeridian."""
    if ring[0, 0] < ring[1, 0]:
        return ring
    if (turn := full_turn(crs)) is None:
        raise PropagateError("`bounds` enclose nothing. Give them as west, south, east and north.")
    return np.asarray(ring + np.outer([0, 1, 1, 0, 0], (turn, 0)))


ClipBox = list[tuple[int, float, float]]
"""For each axis that is limited: its number, and the lowest and highest coordinate to keep."""


def _near_the_raster(shapes: list[Polygon], geometry: Geometry) -> list[Polygon]:
    if (boxes := clip_boxes(geometry)) is None:
        return shapes
    clipped = ([_clipped(ring, box) for ring in rings] for rings in shapes for box in boxes)
    return [tuple(ring for ring in rings if len(ring)) for rings in clipped if any(map(len, rings))]


def clip_boxes(geometry: Geometry) -> list[ClipBox] | None:
    """Boxes around a projected raster, in the polygons' degrees. None if they need no clipping.

    Longitudes and latitudes that are far from a projection's area could land anywhere on its map.
    """
    source, turn = geometry.source, full_turn(geometry.target.crs)
    if geometry.is_one_system or geometry.turn or geometry.uneven or turn is None:
        return None
    x, y = source.to_world(np.array([[0], [source.height]]), np.array([0, source.width]))
    to_degrees = transformer(source.crs or "", geometry.target.crs or "")
    west, south, east, north = to_degrees.transform_bounds(x.min(), y.min(), x.max(), y.max(), 99)
    if east < west:  # across the antimeridian
        east += turn
    margin = 0.1 * max(north - south, min(east - west, turn / 8))
    if not np.isfinite([west, south, east, north]).all() or north - south > turn / 4:
        return None
    limits = [(1, south - margin, north + margin)]
    if east - west >= turn / 2:
        return [limits]
    return [[*limits, (0, west - margin + k * turn, east + margin + k * turn)] for k in (-1, 0, 1)]


def _clipped(ring: Array, limits: ClipBox) -> Array:
    """The part of a ring within limits, by Sutherland and Hodgman's method. It may be empty."""
    for axis, low, high in limits:
        for limit, sign in ((low, 1), (high, -1)):
            depth = sign * (ring[:, axis] - limit)
            if (depth <= 0).all():
                return ring[:0]
            crosses = (depth[:-1] < 0) != (depth[1:] < 0)
            share = np.divide(
                depth[:-1], depth[:-1] - depth[1:], np.zeros(len(crosses)), where=crosses
            )
            crossings = ring[:-1] + share[:, None] * np.diff(ring, axis=0)
            points = np.stack([ring[:-1], crossings], axis=1)[np.c_[depth[:-1] >= 0, crosses]]
            ring = np.r_[points, points[:1]]
    return ring


def _in_short_pieces(ring: Array, longest: float) -> Array:
    """A ring with points added along its edges, since a straight edge curves in another CRS."""
    counts = np.maximum(1, np.ceil(np.hypot(*np.diff(ring, axis=0).T) / longest))
    along = np.r_[0, np.cumsum(counts)]
    return np.array([np.interp(np.arange(along[-1] + 1), along, axis) for axis in ring.T]).T


def _without_map_grid(area_name: str) -> PropagateError:
    return PropagateError(
        f"{area_name} needs a result on a map grid. Warp the inputs onto one first, as gdalwarp "
        "does, or in Python select their rows and columns with isel."
    )


def placed_georeference(frame: Frame, name: str) -> Georeference:
    """A frame's georeference. With no CRS, an axis called lon is taken for longitudes."""
    try:
        georeference = georeference_of(frame, "the result")
    except PropagateError:
        raise _without_map_grid(name) from None
    dim = georeference.dims[1]
    is_lon = dim.lower() in ("lon", "longitude") and dim in frame.coords
    if georeference.grid.crs or not is_lon or abs(frame.coords[dim].values).max() > 360:
        return georeference
    if georeference.uneven is None:
        return georeference._replace(grid=replace(georeference.grid, crs=parse_crs("EPSG:4326")))
    longitudes = frame.coords[dim]._replace(attrs={"units": "degrees_east"})
    return georeference_of(replace(frame, coords={**frame.coords, dim: longitudes}), "the result")


def geometry_for(source: Georeference, crs: str | None, name: str) -> Geometry:
    """How shapes lie on a grid. The positions of its target are the shapes' coordinates."""
    grid, crs = source.grid, crs or source.grid.crs
    if grid.transform is None and source.uneven is None:
        raise _without_map_grid(name)
    if crs and not grid.crs:
        raise PropagateError(f"the result has no CRS, so {name} cannot be placed on it.")
    is_one_system = not (crs and grid.crs) or same_crs(crs, grid.crs)
    return Geometry(grid, Grid(1, 1, (1, 0, 0, 0, 1, 0), crs), is_one_system, source.uneven)
