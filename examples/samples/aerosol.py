"""Write a made-up input for the aerosol tutorial into the current folder.

Aerosol optical depth at two wavelengths on a winter afternoon, packed into 16 bits with the names
of a CAMS download. A plume of smoke lies over a clean background. Five stations have measured the
direct beam.
"""

from pathlib import Path

import numpy as np
import xarray as xr

LATITUDES, LONGITUDES = np.linspace(66, 36, 76), np.linspace(-10, 30, 101)
TIME = np.datetime64("2021-01-15T14:00", "ns")
STATIONS = """station,lat,lon,measured
Madrid,40.45,-3.72,0.90
Paris,48.85,2.36,0.31
Lille,50.61,3.14,0.42
Leipzig,51.35,12.44,0.35
Helsinki,60.20,24.96,
"""


def optical_depth(wavelength_nm):
    north, east = LATITUDES[:, None] - 49, LONGITUDES - 4
    smoke = 0.45 * np.exp(-((east / 9) ** 2) - ((north - 0.3 * east) / 2.5) ** 2)
    return 0.05 * (wavelength_nm / 550) ** -0.6 + smoke * (wavelength_nm / 550) ** -1.8


def main():
    Path("stations.csv").write_text(STATIONS)
    coords = {
        "valid_time": [TIME],
        "latitude": ("latitude", LATITUDES.astype("f4"), {"units": "degrees_north"}),
        "longitude": ("longitude", LONGITUDES.astype("f4"), {"units": "degrees_east"}),
    }
    dataset = xr.Dataset(coords=coords)
    for wavelength in (550, 865):
        attrs = {"units": "~", "long_name": f"Total Aerosol Optical Depth at {wavelength}nm"}
        dataset[f"aod{wavelength}"] = tuple(coords), optical_depth(wavelength)[None], attrs
    packing = {"dtype": "i2", "scale_factor": 1e-5, "add_offset": 0.3, "_FillValue": -32767}
    dataset.to_netcdf("cams.nc", encoding=dict.fromkeys(dataset.data_vars, packing))


if __name__ == "__main__":
    main()
