"""Pin a release: python -m tests.release.record tests/release/VERSION

Run this with the release itself installed. Its files are never edited or recorded again. List the
keys that its job files take in `job_keys.txt` beside them.
"""

import os
import sys
from pathlib import Path

import numpy as np
import xarray as xr
from affine import Affine

import propagate
from propagate_pipelines import run_batch
from tests.release.interface import public_interface
from tests.support import command, write

SHAPE = (12, 16)
SCENE = "transmittance --kappa in/kappa.tif --path in/height.tif --angle 35deg"
COMMANDS = [
    f"{SCENE} -o out/plain.tif --report reports/plain.json",
    f"{SCENE} -o out/cog.tif -f COG",
    f"{SCENE} -o out/lzw.tif --co COMPRESS=LZW",
    f"{SCENE} -o out/erdas.img -f HFA",
    f"{SCENE} -o out/plain.nc",
    f"{SCENE} -o out/plain.zarr",
    f"{SCENE} -o out/uint8.tif -t uint8 --quantity absorptance",
    f"{SCENE} -o out/uint16.nc -t uint16 --quantity total-optical-depth --output-range 0:9",
    f"{SCENE} -o out/int16.zarr -t int16 --quantity loss-db --output-range 0:40",
    f"{SCENE} -o out/float64.tif -t float64",
    f"{SCENE} -o out/bistatic.tif --return-angle 0.3rad --verify off",
    f"{SCENE} -o out/with_sigma.tif --sigma path=2m --sigma kappa=0.01 "
    "--sigma-output out/sigma.tif --report reports/with_sigma.json",
    *(
        f"transmittance --kappa in/kappa.tif --path in/coarse.tif,units=m --like in/kappa.tif "
        f"--resampling {method} -o out/{method}.tif"
        for method in ("nearest", "bilinear", "cubic")
    ),
    "calc h h=in/height.tif --like in/coarse.tif --resampling average -o out/average.tif",
    "calc h h=in/degrees.tif --like in/kappa.tif --resampling bilinear -o out/reprojected.tif",
    "attenuate --signal in/vv.tif --background=-20dB --kappa 0.15 --path in/lai.tif "
    "--angle in/angle.tif -o out/attenuated.tif",
    "correct --signal in/vv.tif --background=-20dB --kappa 0.15 --path in/lai.tif "
    "--angle in/angle.tif -o out/corrected.tif",
    "correct --signal 0.05 --optical-depth in/lai.tif --passes 1 -o out/corrected_linear.tif",
    "boltzmann --energy 0.65eV --temperature in/t2m.nc --reference-temperature 15degC "
    "-o out/rate.nc",
    "boltzmann --energy 40kJ/mol --temperature in/t2m.zarr,band=2 --prefactor 1e7 -o out/rate.tif",
    "boltzmann --energy in/layers.tif --beta 3 --normalize band -o out/populations.tif",
    "column --kappa in/layers.tif,units=1/km --thickness [100,200,400]m -o out/column.tif",
    "column --kappa in/layers.tif,band=2:3 --thickness 2 --cumulative --at middle --reverse "
    "--angle 0.8cos -o out/profile.tif",
    "calc where(h>9,sqrt(h),log10(h+1))*sin(radians(a))**b a=in/angle.tif,units=1 b=1.5 "
    "h=in/height.tif,nodata=7,valid=1:200,recode=255:0,clip=0:30,offset=0.5 -o out/formula.tif",
    "calc 2*h h=in/outer.vrt -o out/nested_vrt.tif",
    "calc 2*h h=in/sidecars.tif -o out/sidecars.tif",
]
JOBS = {
    "canopy.toml": """\
model = "transmittance"
output = "batch/{scene}_t.tif"
sigma_output = "batch/{scene}_sigma.tif"

[inputs]
kappa = "0.3 dB/m"
path = "in/scenes/{scene}.tif,units=m"

[sigma]
path = "2 m"

[options]
passes = 1
backend = "cpu"
verify = "full"
format = "COG"
co = { compress = "ZSTD" }
dtype = "uint16"
output_range = [0, 1]
like = "in/coarse.tif"
resampling = "average"
chunks = 512
quicklook = "batch/{scene}.png"
""",
    "formula.toml": """\
model = "calc"
output = "batch/{scene}.nc"
scenes = "scenes.csv"
formula = "exp(-b*h)"

[inputs]
b = "{b}"
h = "in/scenes/{scene}.tif"
""",
    "keys_among_options.toml": """\
model = "calc"
output = "batch/options.zarr"

[inputs]
h = "in/height.tif"
b = [1, 2]

[options]
formula = "b*h"
sigma = { h = 1 }
sigma_output = "batch/options_sigma.zarr"
dtype = "int16"
output_range = "0:100"
""",
}


def write_inputs():
    random = np.random.default_rng(0)

    def noise(low, high, dtype, shape=SHAPE):
        return random.uniform(low, high, shape).astype(dtype)

    height = noise(0, 200, "u1")
    height[3, 4:9] = 255
    write("in/kappa.tif", noise(0, 30_000, "u2"), edit={"scales": [1e-5], "units": ["dB/m"]})
    write("in/height.tif", height, nodata=255, edit={"scales": [0.2], "units": ["m"]})
    write("in/lai.tif", noise(0, 110, "u1"), tags={"scale_factor": 0.02, "valid_range": "0, 100"})
    write("in/vv.tif", noise(-22, -5, "f4"), edit={"units": ["dB"]})
    write("in/angle.tif", noise(20, 60, "f4"), edit={"units": ["deg"]})
    write("in/layers.tif", noise(0, 0.5, "f4", (3, *SHAPE)))
    coarse = Affine(20, 0, 500_000, 0, -20, 5_000_000)
    write("in/coarse.tif", noise(0, 30, "u1", (6, 8)), transform=coarse)
    degrees = {"crs": "EPSG:4326", "transform": Affine(3e-4, 0, 14.999, 0, -3e-4, 45.1545)}
    write("in/degrees.tif", noise(0, 30, "f4"), **degrees)
    for scene in ("north", "south"):
        write(f"in/scenes/{scene}.tif", noise(0, 30, "u1"))

    write("in/sidecars.tif", noise(0, 200, "u1"))
    write("in/sidecars.tif.msk", (noise(0, 9, "u1") > 0) * np.uint8(255), tags=_PER_DATASET_MASK)
    Path("in/sidecars.tif.aux.xml").write_text(_SCALE_SIDECAR)
    Path("in/inner.vrt").write_text(_VRT.format(source="scenes/north.tif"))
    Path("in/outer.vrt").write_text(_VRT.format(source="inner.vrt"))

    coords = {
        "time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"),
        "lat": ("lat", 50 - 0.25 * np.arange(4), {"units": "degrees_north"}),
        "lon": ("lon", 7 + 0.25 * np.arange(5), {"units": "degrees_east"}),
    }
    values = noise(270, 300, "f8", (2, 4, 5))
    t2m = xr.DataArray(values, coords, tuple(coords), name="t2m", attrs={"units": "K"})
    packing = {"dtype": "i2", "scale_factor": 0.002, "add_offset": 280.0, "_FillValue": -32767}
    t2m.to_netcdf("in/t2m.nc", encoding={"t2m": packing})
    t2m.to_zarr("in/t2m.zarr", encoding={"t2m": packing}, zarr_format=2)


_PER_DATASET_MASK = {"INTERNAL_MASK_FLAGS_1": 2}
_SCALE_SIDECAR = """\
<PAMDataset><PAMRasterBand band="1"><Scale>0.5</Scale></PAMRasterBand></PAMDataset>
"""
_VRT = """\
<VRTDataset rasterXSize="16" rasterYSize="12">
  <SRS>EPSG:32633</SRS>
  <GeoTransform>500000, 10, 0, 5000000, 0, -10</GeoTransform>
  <VRTRasterBand dataType="Byte" band="1">
    <SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource>
  </VRTRasterBand>
</VRTDataset>
"""


def save_from_python():
    """The outputs that no command makes. Returns a report."""
    operands = {"kappa": "in/kappa.tif", "path": "in/height.tif"}
    slope = propagate.gradient(propagate.transmittance, "path", **operands)
    propagate.save(slope, "out/gradient.tif")
    product = propagate.scaled_prod_exp("in/lai.tif", "in/layers.tif", -2)
    return propagate.save(product, "out/scaled_prod_exp.tif")


def record(folder):
    os.makedirs(folder)
    os.chdir(folder)
    write_inputs()
    for name in ("out", "reports"):
        os.mkdir(name)
    for line in COMMANDS:
        command(line)
    Path("commands.txt").write_text("\n".join(COMMANDS) + "\n")
    report = save_from_python()

    Path("scenes.csv").write_text("scene,b\nnorth,0.1\nsouth,0.2\n")
    for name, text in JOBS.items():
        Path(name).write_text(text)
        batch_report = run_batch(name, report=f"reports/{Path(name).stem}.json")
        assert batch_report.passed, batch_report
    for picture in Path("batch").glob("*.png"):  # they are large, and hold no format of ours
        picture.unlink()
    lines = public_interface(report, batch_report)
    Path("interface.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    record(sys.argv[1])
