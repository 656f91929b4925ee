"""Dated files, as they are delivered."""

import numpy as np
import xarray as xr
from affine import Affine

import propagate
from tests.support import read, write

SHAPE = (12, 14)


def at(row=0, column=0, step=10):
    return Affine(step, 0, 500_000 + 10 * column, 0, -step, 5_000_000 - 10 * row)


def days(*texts):
    return np.array(texts, "M8[ns]")


def write_days(template, dates, seed=0, shape=SHAPE, **options):
    """Each file has a scale and a nodata code of its own. Gives their values, along time."""
    random, maps = np.random.default_rng(seed), []
    for number, date in enumerate(dates):
        codes = random.integers(10, 100, shape, "u1")
        codes[random.random(shape) < 0.15] = 200 + number
        name = template.format(date.astype("M8[s]").item())
        write(name, codes, nodata=200 + number, edit={"scales": [0.01 * (number + 1)]}, **options)
        maps.append(read(name))
    return xr.DataArray(maps, {"time": dates}, ("time", "y", "x"))


def write_store(path, dates, seed=0, shape=(5, 8), chunks=None):
    """Packed temperatures, with a packing of its own. Gives them as xarray decodes them."""
    random = np.random.default_rng(seed)
    coords = {
        "time": dates,
        "latitude": ("latitude", 60 - 5.0 * np.arange(shape[0]), {"units": "degrees_north"}),
        "longitude": ("longitude", 5.0 * np.arange(shape[1]), {"units": "degrees_east"}),
    }
    values = random.uniform(260, 300, (len(dates), *shape))
    values[random.random(values.shape) < 0.1] = np.nan
    packing = {"dtype": "i2", "scale_factor": 0.002 + seed / 999, "add_offset": 280.0 + seed}
    packing |= {"_FillValue": -32767, "zlib": True, "chunksizes": chunks or (1, *shape)}
    array = xr.DataArray(values, coords, tuple(coords), "t2m", {"units": "K"})
    array.to_netcdf(path, encoding={"t2m": packing})
    return xr.load_dataarray(path)


def write_months(path="t.nc", count=24, stamp=1.0, latitudes=None, step=30, calendar="standard"):
    """Global monthly means from 2000 on, each stamped at this share of its month.

    Gives the values, with each one's `days` and its `area` on the sphere in m².
    """
    edges = xr.date_range("2000", periods=count + 1, freq="MS", calendar=calendar)
    days = np.array([(edge - edges[0]).days for edge in edges], float)
    rows = np.linspace(-90, 90, 10) if latitudes is None else latitudes
    latitudes, longitudes = (rows[1:] + rows[:-1]) / 2, np.arange(step / 2, 360, step)
    random = np.random.default_rng(0)
    values = (
        300 - abs(latitudes[:, None]) + random.uniform(-9, 9, (count, len(latitudes), 360 // step))
    )
    values = np.where(random.random(values.shape) < 0.1, np.nan, values).astype("f4")
    time = {"units": "days since 2000-01-01", "calendar": calendar, "bounds": "time_bnds"}
    xr.Dataset(
        {
            "t": (("time", "lat", "lon"), values, {"units": "K"}),
            "time_bnds": (("time", "nv"), np.c_[days[:-1], days[1:]]),
            "lat_bnds": (("lat", "nv"), np.c_[rows[:-1], rows[1:]]),
            "lon_bnds": (("lon", "nv"), np.c_[longitudes - step / 2, longitudes + step / 2]),
        },
        {
            "time": ("time", days[:-1] + stamp * np.diff(days), time),
            "lat": ("lat", latitudes, {"units": "degrees_north", "bounds": "lat_bnds"}),
            "lon": ("lon", longitudes, {"units": "degrees_east", "bounds": "lon_bnds"}),
        },
    ).to_netcdf(path, encoding={"t": {"chunksizes": (1, 4, 6), "_FillValue": -999.0}})
    area = 6_371_000.0**2 * np.diff(np.sin(np.radians(rows))) * np.radians(step)
    coords = {"time": edges[:-1], "days": ("time", np.diff(days)), "area": ("lat", area)}
    return xr.DataArray(values.astype(float), coords, ("time", "lat", "lon"))


def checked(result, name="o.nc", **options):
    """Its values, once they have passed in the run and from the file alone."""
    report = propagate.save(result, name, overwrite=True, **{"verify": "full", **options})
    assert (report.verification.status, report.verification.detail) == ("passed", "")
    assert propagate.verify(name).passed
    return propagate.open(name).values.astype(float)
