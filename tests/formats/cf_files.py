"""NetCDF files, stored exactly as given, and an independent reading of where rasters lie."""

import netCDF4
import numpy as np
import pyproj
import rasterio
import xarray as xr

VALUES = np.arange(1, 13, dtype="f4").reshape(3, 4)


def write_netcdf(path, variables, format="NETCDF4", **global_attrs):
    """`variables` has (dimensions, values, attributes) by name or path."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts(global_attrs)
        for name, (dims, values, attrs) in variables.items():
            values = np.asarray(values)
            for dim, size in dict(zip(dims.split(), values.shape, strict=True)).items():
                if dim not in file.dimensions:
                    file.createDimension(dim, size)
            variable = file.createVariable(name, values.dtype, dims.split())
            variable[...] = values
            variable.setncatts(attrs)
    return path


def lonlat_axes(lon=(10.0, 11, 12, 13), lat=(52.0, 51, 50), x="lon", y="lat"):
    return {y: (y, lat, {"units": "degrees_north"}), x: (x, lon, {"units": "degrees_east"})}


def to_lonlat(crs, x, y):
    return np.array(pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(x, y))


def centres_by_gdal(path):
    """Longitudes and latitudes of every pixel."""
    with rasterio.open(path) as file:
        rows, columns = np.indices(file.shape)
        x, y = rasterio.transform.xy(file.transform, rows.ravel(), columns.ravel())
        return to_lonlat(file.crs.to_wkt(), x, y).reshape(2, *file.shape)


def centres_by_cf(path):
    """The same for an output that is a store, from its coordinates and its WKT."""
    options = {"engine": "zarr", "consolidated": False} if str(path).endswith("zarr") else {}
    with xr.open_dataset(path, **options) as store:
        rows, columns = store.result.dims[-2:]
        return to_lonlat(store.spatial_ref.crs_wkt, *np.meshgrid(store[columns], store[rows]))


def centres_of(path):
    return centres_by_gdal(path) if str(path).endswith("tif") else centres_by_cf(path)
