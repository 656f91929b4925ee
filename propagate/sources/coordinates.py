"""Find the frame of a DataArray, in the conventions of CF, rioxarray and odc-geo."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyproj
import rasterio
import xarray as xr

from propagate.errors import PropagateError
from propagate.raster.array import Array
from propagate.raster.frame import (
    AXIS_NAMES,
    BAND_NUMBER,
    DESCRIPTION,
    GRID_MAPPING,
    INDEX_LEVELS,
    PIXEL_UNITS,
    Coordinate,
    Frame,
)
from propagate.raster.grid import TOLERANCE, Grid, Transform

_STANDARD_NAMES = (
    ("projection_y_coordinate", "latitude"),
    ("projection_x_coordinate", "longitude"),
)
_PLACEMENT = ("GeoTransform", "gcps", "rpcs")


def frame_of(array: xr.DataArray) -> Frame:
    """Coordinates that are lazy stay so."""
    mapping = _grid_mapping(array)
    coords = {
        str(name): _coordinate(coord)
        for name, coord in array.coords.items()
        if not _is_grid_mapping(coord)
    }
    frame = Frame({str(dim): size for dim, size in array.sizes.items()}, coords)
    spatial = tuple(dim for axis in (0, 1) if (dim := _spatial_dim(frame, axis)))
    grid = _grid(frame, spatial, mapping) if len(spatial) == 2 and 0 not in frame.shape else None
    if grid is None:
        if crs := _crs(mapping):
            attrs = {key: value for key, value in mapping.items() if key not in _PLACEMENT}
            coords[GRID_MAPPING] = Coordinate((), np.array(0), attrs | {"crs_wkt": crs}, False)
        return Frame(frame.sizes, coords)
    if coords.keys().isdisjoint((*spatial, "xc")):
        _require_unsliced(array, grid)
    if not grid.is_rectilinear:
        coords = {name: c for name, c in coords.items() if name not in (*spatial, "xc", "yc")}
    return Frame(frame.sizes, coords, grid, spatial)


def _coordinate(coord: xr.DataArray) -> Coordinate:
    attrs = {key: value for key, value in coord.attrs.items() if key != "bounds"}
    if coord.dims == (coord.name,) and len(levels := coord.to_index().names) > 1:
        attrs[INDEX_LEVELS] = list(levels)
    values = coord.data if coord.chunks else coord.values
    binding = attrs.get("long_name") != BAND_NUMBER and coord.name != DESCRIPTION
    return Coordinate(tuple(map(str, coord.dims)), values, attrs, binding)


def _require_unsliced(array: xr.DataArray, grid: Grid) -> None:
    """Without coordinates, a slice keeps the whole file's georeferencing."""
    source = array.encoding.get("source", "")
    if "rasterio_dtype" in array.encoding and os.path.isfile(source):
        with rasterio.open(source) as dataset:
            if dataset.shape != (grid.height, grid.width):
                raise PropagateError(
                    f"this is a slice of {source} with no coordinates to say where it lies. "
                    "Open the file with propagate.open, whose slices keep their place."
                )


def _is_grid_mapping(coord: xr.DataArray) -> bool:
    return not {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform"}.isdisjoint(
        coord.attrs
    )


def _grid_mapping(array: xr.DataArray) -> dict[str, Any]:
    named = array.encoding.get("grid_mapping") or array.attrs.get("grid_mapping")
    found = [coord for coord in array.coords.values() if _is_grid_mapping(coord)]
    found.sort(key=lambda coord: coord.name != named)
    own = {key: array.attrs[key] for key in ("crs", "AREA_OR_POINT") if key in array.attrs}
    return own | (found[0].attrs if found else {})


def _spatial_dim(frame: Frame, axis: int) -> str | None:
    for dim in frame.dims:
        attrs = frame.coords[dim].attrs if dim in frame.coords else {}
        if (
            dim.lower() in AXIS_NAMES[axis]
            or attrs.get("standard_name") in _STANDARD_NAMES[axis]
            or attrs.get("axis") == "YX"[axis]
        ):
            return dim
    return None


def _crs(mapping: Mapping[str, Any]) -> str | None:
    text = mapping.get("crs_wkt") or mapping.get("spatial_ref")
    try:
        if text or "grid_mapping_name" not in mapping:
            stated = text or mapping.get("crs")
            crs = pyproj.CRS(stated) if stated else None
            return text if "[" in str(text) else crs.to_wkt() if crs else None
        return pyproj.CRS.from_cf(dict(mapping)).to_wkt()
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise PropagateError(f"the array's coordinate system cannot be read: {error}") from None


def _stored_grid(height: int, width: int, mapping: Mapping[str, Any]) -> Grid:
    """The grid as the attributes give it. They do not follow a slice; the coordinates do."""
    words = str(mapping.get("GeoTransform", "")).split()
    c, a, b, f, d, e = map(float, words) if len(words) == 6 else (0, 1, 0, 0, 0, 1)
    points = mapping.get("gcps", {"features": []})
    features = (json.loads(points) if isinstance(points, str) else points)["features"]
    rpcs = mapping.get("rpcs")
    return Grid(
        height,
        width,
        None if (a, b, c, d, e, f) == (1, 0, 0, 0, 1, 0) else (a, b, c, d, e, f),
        _crs(mapping),
        tuple(
            (p["properties"]["row"], p["properties"]["col"], *p["geometry"]["coordinates"])
            for p in features
        ),
        rpcs if isinstance(rpcs, str | None) else json.dumps(rpcs),
        str(mapping.get("AREA_OR_POINT")).lower() == "point",
    )


def _grid(frame: Frame, dims: tuple[str, ...], mapping: Mapping[str, Any]) -> Grid | None:
    """None where the pixels are not evenly spaced, or nothing says where they are."""
    stored = _stored_grid(frame.sizes[dims[0]], frame.sizes[dims[1]], mapping)
    if not all(dim in frame.coords for dim in dims):
        if "xc" in frame.coords and "yc" in frame.coords and stored.transform:
            return replace(stored, transform=_from_centres(frame, dims, stored.transform))
        return stored if stored.transform or stored.gcps or stored.rpcs else None
    y, x = (frame.coords[dim] for dim in dims)
    in_pixels = x.attrs.get("units") == PIXEL_UNITS
    hint = stored.transform if stored.is_rectilinear and not in_pixels else None
    rows = _spacing(y.values, hint[4] if hint else 1.0 if in_pixels else None)
    columns = _spacing(x.values, hint[0] if hint else 1.0 if in_pixels else None)
    if rows is None or columns is None:
        return None
    found = (columns[0], 0.0, columns[1], 0.0, rows[0], rows[1])
    # rioxarray gives a raster that has no transform the centres of its pixels, unlabelled.
    counted = all(
        step % 1 == 0 and (edge + step / 2) % 1 == 0.5 for step, edge, _ in (rows, columns)
    )
    unplaced = stored.transform is None and "GeoTransform" in mapping
    if in_pixels or (unplaced and counted) or found == (1, 0, 0, 0, 1, 0):
        return stored.subset(found)
    factor = _unit_factor(x.attrs.get("units"), stored.crs)
    found = tuple(factor * term for term in found)  # type: ignore[assignment]
    grid = replace(stored, transform=found, precision=max(rows[2], columns[2]))
    # The stored transform has all its digits, where coordinates have been through rounding.
    return stored if hint and grid.difference(stored) is None else grid


def _unit_factor(units: str | None, crs: str | None) -> float:
    """CF files often give in kilometres the coordinates of a projection that is in metres."""
    if crs and str(units).lower() in ("km", "kilometer", "kilometers", "kilometre", "kilometres"):
        return 1000 / pyproj.CRS(crs).axis_info[0].unit_conversion_factor
    return 1.0


def _spacing(centres: Array, usual_step: float | None) -> tuple[float, float, float] | None:
    """The step, the first pixel's edge, and the precision in pixels; None if uneven."""
    if centres.dtype.kind not in "iuf":
        return None
    exact = centres.astype(float)
    step = (exact[-1] - exact[0]) / (len(exact) - 1) if len(exact) > 1 else usual_step
    if not step or not math.isfinite(step):
        return None
    rounding = float(np.spacing(abs(centres).max())) if centres.dtype.kind == "f" else 0.0
    precision = max(TOLERANCE, min(2 * rounding / abs(step), 0.1))
    if not abs(exact - (exact[0] + step * np.arange(len(exact)))).max() <= precision * abs(step):
        return None
    return float(step), float(exact[0] - step / 2), precision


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
