"""A rate with xarray and Dask: INPUT OUTPUT rate|mean|area|median MAPS_IN_A_CHUNK THREADS"""

import sys

import dask
import numpy as np
import xarray as xr

ENERGY_IN_KELVIN = 0.65 / 8.617333262e-5
REFERENCE = 288.15


def main(source: str, output: str, work: str, maps: str, threads: str) -> None:
    kelvin = xr.open_dataset(source, chunks={"time": int(maps)}).t2m.astype("f4")
    rate = np.exp(-ENERGY_IN_KELVIN * (1 / kelvin - 1 / REFERENCE))
    if work == "mean":
        rate = rate.mean("time")
    elif work == "area":
        rate = rate.weighted(np.cos(np.radians(rate.latitude))).mean(["latitude", "longitude"])
    elif work == "median":
        rate = rate.chunk(time=-1, latitude=91).median("time")
    chunks = (1,) * (rate.ndim - 2) + rate.shape[-2:]
    encoding = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": chunks, "dtype": "f4"}
    with dask.config.set(scheduler="threads", num_workers=int(threads)):
        rate.rename("rate").to_netcdf(output, encoding={"rate": encoding})


if __name__ == "__main__":
    main(*sys.argv[1:])
