"""Find an array's grid by its labels, in the conventions of CF, rioxarray and odc-geo."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions.band_metadata import tag_numbers
from propagate.formats.cf.grid_mapping import GridMapping, grid_mapping_of, is_grid_mapping
from propagate.numerics.arrays import Array
from propagate.raster.crs import assumed_lonlat, crs_name
from propagate.raster.frame import (
    BAND_NUMBER,
    DESCRIPTION,
    GRID_MAPPING,
    PIXEL_UNITS,
    Coordinate,
    Frame,
)
from propagate.raster.grid import TOLERANCE, Grid, Transform, compose
from propagate.raster.longitudes import unwrapped
from propagate.raster.pairing import (
    CENTRE_OFFSET,
    factor_to_crs,
    horizontal_kind,
    is_in_degrees,
    metres_per_unit,
)
from propagate.units import kinds_of

_COARSEST = 0.1
"""In pixels. Labels that are less precise than this make no grid."""


class _Spacing(NamedTuple):
    step: float
    edge: float
    """Where the first pixel begins."""
    precision: float
    """In pixels."""


def _spacing_of(
    labels: Array, attrs: Mapping[str, Any], usual_step: float | None, is_longitude: bool
) -> _Spacing | None:
    """The spacing of an axis, or None if it is uneven. An axis of one entry gets `usual_step`."""
    if labels.dtype.kind not in "iuf" or not np.isfinite(labels).all():
        return None
    exact = labels.astype(float)
    candidates = [exact]
    if is_longitude and (abs(np.diff(exact)) > 180).any():
        onward = unwrapped(exact)
        is_two_far_apart = len(exact) == 2 and abs(onward[1] - onward[0]) > 10
        candidates = [exact, onward] if is_two_far_apart else [onward, exact]
    for centres in candidates:
        step = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else usual_step
        if not step or not math.isfinite(step):
            continue
        error = abs(centres - (centres[0] + step * np.arange(len(centres)))).max()
        for rounding in _roundings(labels):
            precision = max(TOLERANCE, min(rounding / abs(step), _COARSEST))
            if error <= precision * abs(step):
                first = centres[0] + float(attrs.get(CENTRE_OFFSET, 0))
                return _Spacing(float(step), float(first - step / 2), precision)
    return None


def _roundings(labels: Array) -> list[float]:
    """How far the labels may be from an even spacing, for each way in which they may be rounded."""
    if labels.dtype.kind != "f":
        return [0.0]
    largest = abs(labels).max()
    rounding = 2 * float(np.spacing(largest))
    roundings = [rounding]
    with np.errstate(over="ignore"):
        if (labels.astype(np.float32) == labels).all():  # they were float32 once
            rounding = 2 * float(np.spacing(np.float32(largest)))
            roundings.append(rounding)
    for decimals in range(1, 8):
        if (abs(np.round(labels.astype(float), decimals) - labels) <= rounding).all():
            is_whole = (labels % 1 == 0).all()  # such as a list of rows, which nothing has rounded
            return roundings if is_whole else [*roundings, 10.0**-decimals + rounding]
    return roundings


_BEYOND_ANY_MAP = 1e8
"""In the units of a CRS."""
_PLACEMENT = ("GeoTransform", "gcps", "rpcs")


class Located(NamedTuple):
    frame: Frame
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Each is to follow the name of the array or file."""


def locate_grid(labelled: Frame, array_attrs: Mapping[str, Any], named: Sequence[str]) -> Located:
    """The frame with its grid, and notes and warnings on how that was found.

    `array_attrs` are the array's attributes, and `named` the grid mappings that it names.
    """
    sizes = labelled.sizes
    coords = {
        name: coord
        for name, coord in labelled.coords.items()
        if not is_grid_mapping(name, coord, named)
    }
    spatial = _spatial_dims(Frame(sizes, coords))
    axes = [coords[dim] for dim in spatial if dim in coords]
    x_unit = (metres_per_unit(axes[-1].attrs) if axes else None) or 1
    mapping = _checked_against(axes, grid_mapping_of(labelled.coords, array_attrs, named, x_unit))
    grid, warnings = None, mapping.warnings
    if len(spatial) == 2 and 0 not in labelled.shape:
        if len(axes) == 2:
            axes, more_warnings = _with_likely_units(axes, mapping)
            warnings += more_warnings
            edge_labels, more_warnings = _marked_if_on_edges(axes, array_attrs)
            coords |= dict(zip(spatial, edge_labels, strict=True))
            warnings += more_warnings
        grid = _grid(Frame(sizes, coords), spatial, mapping)
    if grid is None:
        if mapping.crs:
            attrs = {key: value for key, value in mapping.attrs.items() if key not in _PLACEMENT}
            attrs["crs_wkt"] = mapping.crs
            coords[GRID_MAPPING] = Coordinate((), np.array(0), attrs, False)
        return Located(Frame(sizes, coords), (), warnings)
    if not grid.is_rectilinear:
        coords = {name: c for name, c in coords.items() if name not in (*spatial, "xc", "yc")}
    is_on_edges = any(CENTRE_OFFSET in coords[dim].attrs for dim in spatial if dim in coords)
    notes: tuple[str, ...] = ("coordinates at the pixels' edges",) if is_on_edges else ()
    if not grid.crs and spatial[1] in coords and is_in_degrees(coords[spatial[1]].attrs, "x"):
        grid = replace(grid, crs=assumed_lonlat())  # CF lets them go without a datum
        notes += ("no datum, so WGS 84 is assumed",)
    return Located(Frame(sizes, coords, grid, spatial), notes, warnings)


def _spatial_dims(frame: Frame) -> tuple[str, ...]:
    kinds = {
        dim: horizontal_kind(dim, frame.coords[dim].attrs if dim in frame.coords else {})
        for dim in reversed(frame.dims)
    }
    first_of = {kind: dim for dim, kind in kinds.items()}
    return tuple(first_of[kind] for kind in "yx" if kind in first_of)


def _checked_against(axes: list[Coordinate], mapping: GridMapping) -> GridMapping:
    """Drop or warn of a CRS that the axes cannot be in, which would misplace the raster."""
    for axis in axes:
        units = str(axis.attrs.get("units"))
        if units != PIXEL_UNITS and factor_to_crs(axis.attrs, mapping.crs) is None:
            problem = (
                f"has its axis {axis.dims[0]} in {units!r}, which does not convert to the units of "
                f"its CRS ({crs_name(mapping.crs or '')})"
            )
            if kinds_of(units):
                return GridMapping({}, None, (f"{problem}, so that CRS is not used.",))
            return mapping._replace(warnings=(f"{problem}. It is taken to be in those.",))
    return mapping


def _with_likely_units(
    axes: list[Coordinate], mapping: GridMapping
) -> tuple[list[Coordinate], tuple[str, ...]]:
    """Correct the axes' unit where their numbers rule it out, with a warning.

    Scan angles may come with no unit, and arithmetic on an axis leaves its old one.
    """
    if not (mapping.crs and axes) or any(axis.values.dtype.kind not in "iuf" for axis in axes):
        return axes, ()
    extent = max(float(abs(axis.values).max(initial=0)) for axis in axes)
    factor = factor_to_crs(axes[-1].attrs, mapping.crs) or 1
    if extent * factor > _BEYOND_ANY_MAP and factor != 1:
        units = "1"
        warning = (
            f"has coordinates far too large for {axes[-1].attrs['units']!r}, which were taken to "
            "be in the units of its CRS."
        )
    elif (
        factor == 1
        and 0 < extent < 1
        and factor_to_crs({"units": "rad"}, mapping.crs)
        and "eostationary" in mapping.crs  # with either a G or a g
    ):
        units = "rad"
        warning = "has geostationary coordinates below 1, which were taken as radians."
    else:
        return axes, ()
    return [axis._replace(attrs={**axis.attrs, "units": units}) for axis in axes], (warning,)


def _marked_if_on_edges(
    axes: list[Coordinate], attrs: Mapping[str, Any]
) -> tuple[list[Coordinate], tuple[str, ...]]:
    """Mark axes whose labels are the pixels' corners, or warn where they may be.

    stackstac labels corners by default, and keeps the true transform in `attrs`.
    """
    stated = attrs.get("transform", attrs.get("proj:transform", ()))
    terms = [] if isinstance(stated, str) else list(np.ravel(stated)[:6])
    if len(terms) < 6 or terms[1] or terms[3] or not (terms[0] and terms[4]):
        return axes, ()
    if any(CENTRE_OFFSET in axis.attrs or axis.values.dtype.kind not in "iuf" for axis in axes):
        return axes, ()
    steps, origins = (terms[4], terms[0]), (terms[5], terms[2])
    pixels = [
        (axis.values - at) / step for axis, step, at in zip(axes, steps, origins, strict=True)
    ]
    if all(abs(along - np.rint(along)).max() < TOLERANCE for along in pixels):
        is_coarser = any(len(along) > 1 and abs(np.diff(along)).min() > 1.5 for along in pixels)
        if attrs.keys().isdisjoint(("spec", "resolution", "resolution_xy")):  # not stackstac's
            warning = (
                "has coordinates on the corners of its attrs['transform'], and they were taken as "
                "centres. If they are corners, move them by half a pixel; if not, remove that."
            )
            return axes, () if is_coarser else (warning,)
        if not is_coarser:
            marked = [
                axis._replace(attrs={**axis.attrs, CENTRE_OFFSET: float(step / 2)})
                for axis, step in zip(axes, steps, strict=True)
            ]
            return marked, ()
    elif all(len(along) < 2 or abs(abs(np.diff(along)) - 1).max() < TOLERANCE for along in pixels):
        return axes, ()
    if "spec" not in attrs:  # only stackstac sets that
        return axes, ()
    warning = (
        "may have coordinates at its pixels' corners, and they were taken as centres. Make it with "
        "xy_coords='center', and then remove attrs['spec']."
    )
    return axes, (warning,)


def as_coordinate(
    name: str, dims: tuple[str, ...], values: Array, attrs: Mapping[str, Any]
) -> Coordinate:
    binding = attrs.get("long_name") != BAND_NUMBER and name != DESCRIPTION
    return Coordinate(dims, values, {k: v for k, v in attrs.items() if k != "bounds"}, binding)


def _stored_grid(height: int, width: int, mapping: Mapping[str, Any], crs: str | None) -> Grid:
    """The grid as the attributes give it. They do not follow a slice; the coordinates do."""
    terms = tag_numbers(mapping.get("GeoTransform", "")) or []
    c, a, b, f, d, e = map(float, terms) if len(terms) == 6 else (0, 1, 0, 0, 0, 1)
    points = mapping.get("gcps", {"features": []})
    features = (json.loads(points) if isinstance(points, str) else points)["features"]
    rpcs = mapping.get("rpcs")
    return Grid(
        height,
        width,
        None if (a, b, c, d, e, f) == (1, 0, 0, 0, 1, 0) else (a, b, c, d, e, f),
        crs,
        tuple(
            (p["properties"]["row"], p["properties"]["col"], *p["geometry"]["coordinates"])
            for p in features
        ),
        rpcs if isinstance(rpcs, str | None) else json.dumps(rpcs),
        str(mapping.get("AREA_OR_POINT")).lower() == "point",
    )


def _grid(frame: Frame, dims: tuple[str, ...], mapping: GridMapping) -> Grid | None:
    """A frame's grid. None if the pixels are not evenly spaced, or nothing says where they are."""
    stored = _stored_grid(frame.sizes[dims[0]], frame.sizes[dims[1]], mapping.attrs, mapping.crs)
    if not all(dim in frame.coords for dim in dims):
        if "xc" in frame.coords and "yc" in frame.coords and stored.transform:
            return replace(stored, transform=_from_centres(frame, dims, stored.transform))
        return stored if stored.transform or stored.gcps or stored.rpcs else None
    y, x = (frame.coords[dim] for dim in dims)
    in_pixels = x.attrs.get("units") == PIXEL_UNITS
    hint = stored.transform if stored.is_rectilinear and not in_pixels else None
    down, across = (factor_to_crs(axis.attrs, stored.crs) or 1.0 for axis in (y, x))
    lone_step = 1.0 if in_pixels else None
    is_longitude = is_in_degrees(x.attrs, "x") or dims[1].lower() in ("lon", "longitude")
    is_longitude |= (stored.crs or "").startswith("GEOG")
    rows = _spacing_of(y.values, y.attrs, hint[4] / down if hint else lone_step, is_longitude=False)
    columns = _spacing_of(x.values, x.attrs, hint[0] / across if hint else lone_step, is_longitude)
    if rows is None or columns is None:
        return None
    coefficients = (columns.step, 0.0, columns.edge, 0.0, rows.step, rows.edge)
    # rioxarray gives a raster that has no transform the centres of its pixels, unlabelled.
    counts_pixels = all(
        step % 1 == 0 and (edge + step / 2) % 1 == 0.5 for step, edge, _ in (rows, columns)
    )
    unplaced = stored.transform is None and "GeoTransform" in mapping.attrs
    if in_pixels or (unplaced and counts_pixels) or coefficients == (1, 0, 0, 0, 1, 0):
        return stored.subset(coefficients)
    transform = compose((across, 0, 0, 0, down, 0), coefficients)
    grid = replace(stored, transform=transform, precision=max(rows.precision, columns.precision))
    # The stored transform has all its digits, where coordinates have been through rounding.
    return stored if hint and grid.difference(stored) is None else grid


def _from_centres(frame: Frame, dims: tuple[str, ...], stored: Transform) -> Transform:
    """A rotated grid's transform, from rioxarray's two-dimensional coordinates."""
    terms: list[float] = []
    for name, (across, down) in (("xc", stored[0:2]), ("yc", stored[3:5])):
        coord = frame.coords[name]
        centres = coord.values if coord.dims == dims else coord.values.T
        rows, columns = (size - 1 for size in centres.shape)
        first, right, below = (float(centres[at]) for at in ((0, 0), (0, -1), (-1, 0)))
        across = (right - first) / columns if columns else across
        down = (below - first) / rows if rows else down
        terms += [across, down, first - (across + down) / 2]
    return tuple(map(float, terms))
