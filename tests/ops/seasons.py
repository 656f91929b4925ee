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


def checked(result, name="o.nc", **options):
    """Its values, once they have passed in the run and from the file alone."""
    report = propagate.save(result, name, overwrite=True, **{"verify": "full", **options})
    assert (report.verification.status, report.verification.detail) == ("passed", "")
    assert propagate.verify(name).passed
    return propagate.open(name).values.astype(float)
