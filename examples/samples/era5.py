"""Write made-up inputs for the ERA5 tutorial into the current folder.

A year of hourly air temperature, a file for each month, with the names and coordinates that the
Climate Data Store gives. Days and seasons swing further in the east.
"""

import numpy as np
import pandas as pd
import xarray as xr

LATITUDES, LONGITUDES = np.arange(62, 37.9, -1.0), np.arange(0, 30.1, 1.0)


def temperature(hours):
    """In K, along time, latitude and longitude."""
    day = hours.day_of_year.to_numpy()[:, None, None]
    local_hour = hours.hour.to_numpy()[:, None, None] + LONGITUDES / 15
    inland = LONGITUDES / 30
    mean = 289 - 0.55 * (LATITUDES[:, None] - 40)
    season = (6 + 7 * inland) * np.cos(2 * np.pi * (day - 200) / 366)
    daily = (2 + 6 * inland) * np.cos(2 * np.pi * (local_hour - 15) / 24)
    return mean + season + daily


def main():
    for month in pd.period_range("2020-01", "2020-12", freq="M"):
        hours = pd.date_range(month.start_time, month.end_time, freq="h")
        coords = {
            "valid_time": ("valid_time", hours, {"standard_name": "time"}),
            "latitude": ("latitude", LATITUDES, {"units": "degrees_north"}),
            "longitude": ("longitude", LONGITUDES, {"units": "degrees_east"}),
        }
        attrs = {"units": "K", "long_name": "2 metre temperature"}
        attrs["GRIB_missingValue"] = float(np.finfo("f4").max)
        t2m = xr.DataArray(temperature(hours).astype("f4"), coords, tuple(coords), "t2m", attrs)
        t2m = t2m.assign_coords(number=0, expver=("valid_time", ["0001"] * len(hours)))
        encoding = {"t2m": {"zlib": True, "complevel": 1}}
        t2m.to_netcdf(f"t2m_{month.strftime('%Y_%m')}.nc", encoding=encoding)


if __name__ == "__main__":
    main()
