"""A frame as xarray's coordinates, in the conventions of CF, rioxarray and odc-geo."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import pyproj
import xarray as xr

from propagate.numerics.arrays import Array
from propagate.raster.frame import (
    BAND_NUMBER,
    GRID_MAPPING,
    INDEX_LEVELS,
    PIXEL_UNITS,
    Coordinate,
    Frame,
)
from propagate.raster.grid import Grid
from propagate.raster.pairing import factor_to_crs, metres_per_unit


def to_xarray(frame: Frame, data: Array, attrs: Mapping[str, object], name: str) -> xr.DataArray:
    stacked = {
        key: c.attrs[INDEX_LEVELS] for key, c in frame.coords.items() if INDEX_LEVELS in c.attrs
    }
    coords = {
        key: xr.Variable(c.dims, c.values, _label_attrs(key, c))
        for key, c in frame.coords.items()
        if key not in stacked
    }
    grid = frame.grid
    if grid is not None:
        crs = pyproj.CRS(grid.crs) if grid.crs else None
        coords = _axes(grid, frame.spatial, crs) | coords
        mapping = _mapping_attrs(grid, crs)
        columns = coords[frame.spatial[1]].attrs
        factor = factor_to_crs(columns, grid.crs) if metres_per_unit(columns) else None
        for key in mapping.keys() & {"false_easting", "false_northing"}:
            mapping[key] /= factor or 1  # CF wants it in the unit of the axes
        coords[GRID_MAPPING] = xr.Variable((), 0, mapping)
    array = xr.DataArray(data, coords, frame.dims, name, dict(attrs))
    array = array.set_index(stacked) if stacked else array
    if GRID_MAPPING in coords:
        array.encoding["grid_mapping"] = GRID_MAPPING
    return array


def _label_attrs(name: str, coord: Coordinate) -> dict[str, object]:
    numbered = name == "band" and not coord.binding
    return dict(coord.attrs) | ({"long_name": BAND_NUMBER} if numbered else {})


def _axes(grid: Grid, dims: tuple[str, ...], crs: pyproj.CRS | None) -> dict[str, xr.Variable]:
    described = {axis.get("axis"): axis for axis in crs.cs_to_cf()} if crs else {}
    if crs and crs.is_geographic and (unit := crs.axis_info[0].unit_name) in ("grad", "radian"):
        described = {key: axis | {"units": unit} for key, axis in described.items()}  # not degrees
    axes = {}
    for axis, dim in enumerate(dims):
        attrs = described.get("YX"[axis], {}) if grid.is_rectilinear else {"units": PIXEL_UNITS}
        axes[dim] = xr.Variable(dim, grid.centres(axis)[0], attrs)
        if grid.transform and not grid.is_rectilinear:
            axes[dim].encoding["_transform"] = grid.transform  # where odc-geo looks
    return axes


def _mapping_attrs(grid: Grid, crs: pyproj.CRS | None) -> dict[str, Any]:
    attrs = crs.to_cf() | {"crs_wkt": grid.crs, "spatial_ref": grid.crs} if crs else {}
    attrs["GeoTransform"] = " ".join(map(str, grid.affine.to_gdal()))
    if grid.gcps:
        features = [
            {
                "type": "Feature",
                "properties": {"id": str(number), "info": "", "row": row, "col": column},
                "geometry": {"type": "Point", "coordinates": position},
            }
            for number, (row, column, *position) in enumerate(grid.gcps, 1)
        ]
        attrs["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if grid.rpcs:
        attrs["rpcs"] = grid.rpcs
    return attrs | ({"AREA_OR_POINT": "Point"} if grid.point else {})
