"""The mean of an Arrhenius rate by a plain loop of netCDF4 and NumPy: INPUT OUTPUT"""

import sys

import netCDF4
import numpy as np

ENERGY_IN_KELVIN = 0.65 / 8.617333262e-5
REFERENCE = 288.15


def main(source: str, output: str) -> None:
    with netCDF4.Dataset(source) as given, netCDF4.Dataset(output, "w") as made:
        codes = given["t2m"]
        codes.set_auto_maskandscale(False)
        scale, offset = np.float32(codes.scale_factor), np.float32(codes.add_offset)
        total = np.zeros(codes.shape[1:])
        for hour in range(len(codes)):
            total += np.exp(
                -ENERGY_IN_KELVIN * (1 / (codes[hour] * scale + offset) - 1 / REFERENCE)
            )
        for name in codes.dimensions[1:]:
            made.createDimension(name, len(given[name]))
            made.createVariable(name, "f8", name)[:] = given[name][:]
        rate = made.createVariable("rate", "f4", codes.dimensions[1:], "zlib", complevel=1)
        rate[:] = total / len(codes)


if __name__ == "__main__":
    main(*sys.argv[1:])
