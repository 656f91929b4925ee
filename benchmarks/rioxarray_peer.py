"""The job with rioxarray and Dask: KAPPA HEIGHT OUTPUT DRIVER [NAME=VALUE ...]"""

import sys
import threading

import numpy as np
import rioxarray
from rasterio.enums import Resampling

if __name__ == "__main__":
    *inputs, output, driver = sys.argv[1:5]
    options = dict(option.lower().split("=") for option in sys.argv[5:])
    chunks = {"band": 1, "y": 2048, "x": 2048}
    kappa, height = (
        rioxarray.open_rasterio(path, chunks=chunks, mask_and_scale=True, lock=False)
        for path in inputs
    )
    if height.rio.crs != kappa.rio.crs:
        threads = int(options["num_threads"])
        height = height.rio.reproject_match(
            kappa, resampling=Resampling.bilinear, num_threads=threads
        ).chunk(chunks)
    result = (
        np.exp(-2 * kappa * height.squeeze("band", drop=True))
        .drop_attrs(deep=False)
        .rio.write_nodata(np.nan)
    )
    result.rio.to_raster(
        output, driver=driver, lock=threading.Lock() if driver == "GTiff" else None, **options
    )
