"""A frame as coordinates alone, in the conventions of CF, rioxarray and odc-geo."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyproj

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

if TYPE_CHECKING:
    import xarray as xr


def to_xarray(frame: Frame, data: Array, attrs: Mapping[str, object], name: str) -> xr.DataArray:
    import xarray as xr

    stacked = {
        key: c.attrs[INDEX_LEVELS]
        for key, c in frame.coords.items()
        if c.dims and INDEX_LEVELS in c.attrs
    }
    coords = {
        key: xr.Variable(coord.dims, coord.values, coord.attrs)
        for key, coord in with_cf_coordinates(frame).coords.items()
        if key not in stacked
    }
    if (grid := frame.grid) and grid.transform and not grid.is_rectilinear:
        for dim in frame.spatial:
            coords[dim].encoding["_transform"] = grid.transform  # where odc-geo looks
    array = xr.DataArray(data, coords, frame.dims, name, dict(attrs))
    array = array.set_index(stacked) if stacked else array
    if GRID_MAPPING in coords:
        array.encoding["grid_mapping"] = GRID_MAPPING
    return array


def with_cf_coordinates(frame: Frame) -> Frame:
    """The frame with axes and a grid mapping in place of its grid."""
    coords = {key: c._replace(attrs=_label_attrs(key, c)) for key, c in frame.coords.items()}
    if (grid := frame.grid) is not None:
        crs = pyproj.CRS(grid.crs) if grid.crs else None
        coords = _axes(grid, frame.spatial, crs) | coords
        mapping = _mapping_attrs(grid, crs)
        columns = coords[frame.spatial[1]].attrs
        factor = factor_to_crs(columns, grid.crs) if metres_per_unit(columns) else None
        for key in mapping.keys() & {"false_easting", "false_northing"}:
            mapping[key] /= factor or 1  # CF wants it in the unit of the axes
        coords[GRID_MAPPING] = Coordinate((), np.array(0), mapping)
    return Frame(frame.sizes, coords)


def _label_attrs(name: str, coord: Coordinate) -> dict[str, object]:
    numbered = name == "band" and not coord.binding
    return dict(coord.attrs) | ({"long_name": BAND_NUMBER} if numbered else {})


def _axes(grid: Grid, dims: tuple[str, ...], crs: pyproj.CRS | None) -> dict[str, Coordinate]:
    described = {axis.get("axis"): axis for axis in crs.cs_to_cf()} if crs else {}
    if crs and crs.is_geographic and (unit := crs.axis_info[0].unit_name) in ("grad", "radian"):
        described = {key: axis | {"units": unit} for key, axis in described.items()}  # not degrees
    axes = {}
    for axis, dim in enumerate(dims):
        attrs = described.get("YX"[axis], {}) if grid.is_rectilinear else {"units": PIXEL_UNITS}
        axes[dim] = Coordinate((dim,), grid.centres(axis)[0], attrs)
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
