"""Write made-up inputs for the ERA5 tutorial into the current folder.

A year of hourly air temperature, a file for each month, with the names and coordinates that the
Climate Data Store gives. Days and seasons swing further in the east. With it come three regions,
and a noisy map of respiration for every third noon.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

LATITUDES, LONGITUDES = np.arange(62, 37.9, -1.0), np.arange(0, 30.1, 1.0)
REGIONS = {"North": (5, 55, 25, 61), "Centre": (3, 46, 20, 53), "South": (8, 39, 28, 45)}
K_EV = 8.617333262145179e-5
MAP = {
    "latitude": ("latitude", LATITUDES, {"units": "degrees_north"}),
    "longitude": ("longitude", LONGITUDES, {"units": "degrees_east"}),
}


def activation_energy():
    """In eV. Cold soils answer more strongly."""
    return 0.55 + 0.01 * (LATITUDES[:, None] - 38) + 0.04 * np.sin(LONGITUDES / 5)


def write_respiration():
    noons = pd.date_range("2020-01-02T12", "2020-12-31", freq="3D")
    flux = 3 * np.exp(-activation_energy() / K_EV * (1 / temperature(noons) - 1 / 288.15))
    flux += np.random.default_rng(0).normal(0, 0.2, flux.shape)
    coords, attrs = {"time": noons, **MAP}, {"units": "umol m-2 s-1"}
    xr.DataArray(flux.astype("f4"), coords, tuple(coords), "flux", attrs).to_netcdf("flux.nc")


def write_regions():
    features = []
    for name, (west, south, east, north) in REGIONS.items():
        ring = [(west, south), (east, south), (east, north), (west, north), (west, south)]
        outline = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "properties": {"name": name}, "geometry": outline})
    collection = {"type": "FeatureCollection", "features": features}
    Path("regions.geojson").write_text(json.dumps(collection))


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
    write_regions()
    write_respiration()
    for month in pd.period_range("2020-01", "2020-12", freq="M"):
        hours = pd.date_range(month.start_time, month.end_time, freq="h")
        coords = {"valid_time": ("valid_time", hours, {"standard_name": "time"}), **MAP}
        attrs = {"units": "K", "long_name": "2 metre temperature"}
        attrs["GRIB_missingValue"] = float(np.finfo("f4").max)
        t2m = xr.DataArray(temperature(hours).astype("f4"), coords, tuple(coords), "t2m", attrs)
        t2m = t2m.assign_coords(number=0, expver=("valid_time", ["0001"] * len(hours)))
        encoding = {"t2m": {"zlib": True, "complevel": 1}}
        t2m.to_netcdf(f"t2m_{month.strftime('%Y_%m')}.nc", encoding=encoding)


if __name__ == "__main__":
    main()
