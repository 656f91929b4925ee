"""Open a file with the reader that suits it."""

import os
from dataclasses import replace

from propagate.errors import PropagateError
from propagate.operands import FileSpec, is_local
from propagate.rasters.field import Field
from propagate.rasters.gdal import open_gdal
from propagate.rasters.grid import Grid

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, mark)) for mark in _ZARR_MARKS)


def is_store(path: str) -> bool:
    """Whether xarray reads this, in place of GDAL."""
    return is_zarr(path) or (os.path.isfile(path) and path.lower().endswith(_NETCDF_SUFFIXES))


def open_file(
    spec: FileSpec, like: Grid | None = None, resampling: str = "nearest", direct: bool = True
) -> Field:
    if is_local(spec.path) and not os.path.exists(spec.path):
        raise PropagateError(f"{spec.name}: no such file. Check the path and the working folder.")
    if is_store(spec.path):
        from propagate.rasters.stores import open_store

        field = open_store(spec)
    else:
        field = open_gdal(spec, direct)
    if like is None:
        return field
    from propagate.rasters.warp import warp

    return warp(field, like, resampling)


def grid_of(spec: FileSpec) -> Grid:
    """A file's grid, whatever may be wrong with its values."""
    harmless = replace(spec, scale=1.0, offset=0.0, nodata=(None,), valid=(0, 1), units="1")
    grid = open_file(harmless).frame.grid
    if grid is None:
        raise PropagateError(f"{spec.name} has no regular grid to put other rasters on.")
    return grid
