"""Cut a result to an area: to bounds, or to the pixels within polygons."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.conventions.spec import parse_finite
from propagate.engine.selection import View, select
from propagate.engine.stage import Builder, Stage
from propagate.errors import PropagateError
from propagate.formats.polygons import Polygon, Polygons, open_polygons
from propagate.meaning import Label
from propagate.node import Node
from propagate.ops.area.inside import (
    NUDGE,
    Inside,
    InsideByPositions,
    LonLatTables,
    as_plain_polygons,
    points_within,
)
from propagate.ops.area.outline import corners_of, geometry_for, in_pixels, placed_georeference
from propagate.ops.mask import masked
from propagate.ops.opening import Resampling, TargetGrid
from propagate.ops.regrid.geometry import Geometry
from propagate.ops.regrid.positions import clipped, turns_between
from propagate.ops.regrid.survey import Georeference
from propagate.raster.crs import full_turn, parse_crs
from propagate.raster.frame import Frame
from propagate.raster.grid import TOLERANCE, Grid
from propagate.raster.indexing import Picks, as_picks
from propagate.raster.longitudes import unwrapped

_MOST_CENTRES_TESTED = 100
"""A polygon with more corners, or more pixels in its box, is assumed to hold a pixel's centre."""


class Area(NamedTuple):
    """What `bounds`, `bounds_crs` and `aoi` ask for."""

    outline: Polygons
    """The result is cut to its bounding box on the grid. Its CRS is "" if it is the grid's own."""
    polygons: Polygons | None = None
    """Pixels outside these are nodata."""

    @classmethod
    def of(cls, bounds: object, bounds_crs: object, aoi: object, base: str = "") -> Area | None:
        polygons = None if aoi is None else open_polygons(aoi, base)
        if polygons is not None:
            polygons.require_one_way()
        if bounds is None:
            if bounds_crs is not None:
                raise PropagateError("`bounds_crs` needs `bounds`.")
            return None if polygons is None else cls(polygons, polygons)
        west, south, east, north = parse_bounds(bounds)
        ring = np.array([[west, south], [east, south], [east, north], [west, north], [west, south]])
        crs = "" if bounds_crs is None else parse_crs(bounds_crs)
        return cls(Polygons("`bounds`", ((ring,),), crs, is_box=True), polygons)


def parse_bounds(bounds: object) -> tuple[float, ...]:
    parts = re.split(r"[\s,]+", bounds.strip()) if isinstance(bounds, str) else bounds
    if not (isinstance(parts, list | tuple | np.ndarray) and len(parts) == 4):
        raise PropagateError(
            f"`bounds` are four numbers: west, south, east and north, not {bounds!r}."
        )
    west, south, east, north = (float(parse_finite(part)) for part in parts)
    if south >= north or west == east:
        raise PropagateError("`bounds` enclose nothing. Give them as west, south, east and north.")
    return west, south, east, north


def pixels_touched(source: Georeference, area: Area) -> tuple[range, range]:
    """The rows and columns that an area touches. On a global grid they may go past its seam."""
    geometry = _geometry(source, area.outline)
    if not (shapes := in_pixels(geometry, area.outline)):
        raise _no_shared_pixel(area.outline, source)
    points = corners_of(shapes)
    (left, top), (right, bottom) = points.min(axis=0) + TOLERANCE, points.max(axis=0) - TOLERANCE
    rows = clipped(min(top, bottom), max(top, bottom), source.grid.height)
    spans = [
        clipped(left - turn, max(left, right) - turn, source.grid.width)
        for turn in turns_between(geometry, left, max(left, right))
    ]
    if not (rows and any(spans)):
        raise _no_shared_pixel(area.outline, source)
    hull = range(min(span.start for span in spans), max(span.stop for span in spans))
    across_the_seam = range(math.floor(left), math.ceil(right))[: geometry.cycle or None]
    is_shorter = right - left < (geometry.cycle or len(hull))
    return rows, across_the_seam if len(spans) > 1 and is_shorter else hull


def _no_shared_pixel(polygons: Polygons, source: Georeference) -> PropagateError:
    hint = "" if polygons.crs else " They are in its CRS, unless you give `bounds_crs`."
    return PropagateError(f"{polygons.name} and the grid ({source.grid}) share no pixel.{hint}")


def extent_in(area: Area, crs: str | None) -> list[tuple[float, float]]:
    """An area's lowest and highest x, and then y, in a CRS."""
    in_map_units = Georeference(Grid(1, 1, (1, 0, 0, 0, 1, 0), crs), ())
    shapes = in_pixels(_geometry(in_map_units, area.outline), area.outline, is_on_a_raster=False)
    x, y = corners_of(shapes).T
    turn = full_turn(crs)
    if turn and np.ptp(x) > 3 * turn:  # around a pole
        x, y = np.array([-turn / 2, turn / 2]), y.clip(-turn / 4, turn / 4)
    return [(float(along.min()), float(along.max())) for along in (x, y)]


def cropped_target(target: TargetGrid, area: Area) -> TargetGrid:
    """The part of a target grid that an area touches."""
    spans = pixels_touched(Georeference(target.grid, target.dims), area)
    coords = {
        dim: coord._replace(values=coord.values[span.start : span.stop], bounds=None)
        for dim, span in zip(target.dims, spans, strict=True)
        if (coord := target.coords.get(dim)) and span.start >= 0 and span.stop <= len(coord.values)
    }
    return TargetGrid(target.grid.window(*spans), target.dims, coords)


def within_area(stage: Stage, area: Area, is_cut_already: bool) -> Stage:
    """The stage cut to the bounding box of an area, with nodata outside its polygons."""
    if is_cut_already:
        return within_polygons(stage, area.polygons)
    if (positions := LonLatTables.of(stage.frame)) is None:
        return within_polygons(_cropped(stage, area), area.polygons)
    outline = as_plain_polygons(area.outline)
    spans = [range(along.min(), along.max() + 1) for along in np.nonzero(positions.within(outline))]
    stage = _selected(stage, dict(zip(positions.dims, spans, strict=True)))
    stage = within_polygons(stage, outline, "bounds") if area.outline.is_box else stage
    return within_polygons(stage, area.polygons)


def _cropped(stage: Stage, area: Area) -> Stage:
    """The stage cut to an area's bounding box, which may cross the seam of a global grid."""
    source = placed_georeference(stage.frame, area.outline.name)
    rows, columns = pixels_touched(source, area)
    if columns.start >= 0 and columns.stop <= source.grid.width:
        return _selected(stage, dict(zip(source.dims, (rows, columns), strict=True)))
    if stage.frame.grid is not None and stage.frame.grid.crs:
        from propagate.ops.regrid.regridding import regridded  # it would slow every other start

        target = TargetGrid(source.grid.window(rows, columns), source.dims)
        return regridded(stage, Resampling(target), "auto")
    period = round(_geometry(source, area.outline).period or 1)
    picks = rows, as_picks([k % period for k in columns if k % period < source.grid.width])
    cut = _selected(stage, dict(zip(source.dims, picks, strict=True)))
    labels = cut.frame.coords[source.dims[1]]
    longitudes = unwrapped(labels.values)
    coords = {**cut.frame.coords, source.dims[1]: labels._replace(values=longitudes, bounds=None)}
    return replace(cut, frame=replace(cut.frame, coords=coords), natural_frame=cut.frame)


def _selected(stage: Stage, picks: Mapping[str, Picks]) -> Stage:
    index = [picks.get(dim, range(size)) for dim, size in stage.frame.sizes.items()]
    return select(stage, View.whole(stage.frame.shape).indexed(index))


def within_polygons(stage: Stage, polygons: Polygons | None, name: str = "aoi") -> Stage:
    if polygons is None:
        return stage
    return masked(stage, inside(stage.frame, polygons), name, is_condition=True)


def inside(frame: Frame, polygons: Polygons) -> Stage:
    """A stage that says whether each pixel's centre lies within the polygons."""
    label, key = Label("aoi"), uuid.uuid4().hex
    if (positions := LonLatTables.of(frame)) is not None:
        plane = Frame({dim: frame.sizes[dim] for dim in positions.dims})
        flags = positions.within(polygons)
        return InsideByPositions(frame=plane, label=label, key=key, area=polygons, flags=flags)
    source = placed_georeference(frame, polygons.name)
    geometry, shapes = _geometry(source, polygons), []
    for rings in in_pixels(geometry, polygons):
        columns = np.concatenate(rings)[:, 0]
        left, right = columns.min(), columns.max()
        is_unrolled = geometry.period and right - left > 3 * geometry.period
        for turn in [0.0] if is_unrolled else turns_between(geometry, left, right):
            shapes.append(tuple(ring - (turn, 0) + NUDGE for ring in rings))
    if not shapes:
        raise _no_shared_pixel(polygons, source)
    coords = {
        key: coord
        for key, coord in frame.coords.items()
        if coord.dims and set(coord.dims) <= set(source.dims)
    }
    plane = Frame({dim: frame.sizes[dim] for dim in source.dims}, coords, frame.grid, frame.spatial)
    warnings = _warnings_about_sizes(shapes, polygons)
    return Inside(
        frame=plane, label=label, key=key, warnings=warnings, polygons=tuple(shapes), area=polygons
    )


def _warnings_about_sizes(shapes: Sequence[Polygon], polygons: Polygons) -> tuple[str, ...]:
    """Warn of polygons that hold no pixel's centre, unless they are only the islets of a shape."""
    empty = sum(map(_holds_no_centre, shapes))
    if not empty or (polygons.has_parts and empty < len(shapes)):
        return ()
    return (
        f"in {polygons.name}, {empty:,} of {len(shapes):,} polygons are smaller than a pixel or "
        "hold no pixel's centre, and so give no value. Put the job on a finer grid with `res`.",
    )


def _holds_no_centre(rings: Polygon) -> bool:
    corners = np.concatenate(rings) - 0.5
    (left, top), (right, bottom) = np.ceil(corners.min(axis=0)), corners.max(axis=0)
    if (right - left) * (bottom - top) > _MOST_CENTRES_TESTED or len(
        corners
    ) > _MOST_CENTRES_TESTED:
        return False
    x, y = np.meshgrid(np.arange(left, right) + 0.5, np.arange(top, bottom) + 0.5)
    return not points_within(x.ravel(), y.ravel(), [rings], None).any()


def _geometry(source: Georeference, polygons: Polygons) -> Geometry:
    return geometry_for(source, polygons.crs, polygons.name)


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    polygons = builder.build(node.inputs["mask"], name)
    return within_polygons(builder.values(node, name), polygons, node.settings["mask_name"])
