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
from tests.ops.points.clouds import write_forest
from tests.release.interface import public_interface
from tests.support import command, write

SHAPE = (12, 16)
SCENE = "transmittance --kappa in/kappa.tif --path in/height.tif --angle 35deg"
VV, LAI = "in/vv/{date:%Y%m%d}.tif", "in/leaves/{date:%Y%m%d}.tif"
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
    "transmittance --kappa 0.15 --let lai=in/lai.tif --path =2.5*lai+lai,clip=0:6 -o out/chain.tif "
    "--sigma lai=0.1 --sigma-output out/chain_sigma.tif",
    "invert --transmittance out/plain.tif --kappa in/kappa.tif --angle 35deg -o out/inverted.tif",
    f"{SCENE} --dem in/dem.tif --azimuth 100deg -o out/terrain.tif",
    f"{SCENE} --slope 10deg --aspect 200deg --azimuth 100deg -o out/slope.tif",
    "transmittance --optical-depth in/lai.tif --angle 85deg --passes 1 --air-mass kasten-young "
    "-o out/air_mass.tif",
    f"{SCENE} --refractive-index 1.34 -o out/refracted.tif",
    "calc h h=in/height.tif,fill=1 --like in/coarse.tif --resampling sum -o out/sum.tif",
    "calc h h=in/height.tif --crs EPSG:3035 --res 15m --resampling bilinear -o out/laea.tif",
    "calc t t==exp(-0.1*h),resampling=average --let h=in/height.tif --like in/coarse.tif "
    "-o out/averaged_result.tif",
    "calc t t=in/months.nc,band=1 --res 20deg --resampling average -o out/average_in_degrees.tif",
    "calc t t=in/months.nc --reduce mean -o out/mean_with_bounds.nc",
    "calc t t=in/months.nc --reduce std --by year -o out/std_with_bounds.zarr",
    "calc t t=in/months.nc --reduce mean --over lat -o out/mean_along_latitude.nc",
    "calc t t=in/months.nc,time=2001-02/2001-03 -o out/period.nc",
    "calc h h=in/tiles/*.tif -o out/mosaic.tif",
    f"calc vv vv={VV} --reduce max --by month --min-count 2 -o out/monthly.tif",
    f"calc vv*lai vv={VV} lai={LAI},match=nearest --like in/kappa.tif -o out/nearest_date.tif",
    f"correct --signal {VV} --kappa 0.15 --path {LAI},match=linear,max_gap=30d,resampling=bilinear "
    "--mask path=in/qc/{date:%Y%m%d}.tif,bits=5:7,keep=0:1 --background =0.1*path "
    "--like in/kappa.tif --aoi in/field.geojson --reduce mean --by month -o out/season.nc "
    "--name soil --attr title=Soil --output-chunks time=1 --report reports/season.json",
    f"{SCENE} --mask in/scenes/north.tif,keep=0:20 --mask =path>3 -o out/masked.tif",
    f"{SCENE} --bounds 500020 4999900 500100 4999980 -o out/bounds.tif",
    "grid in/forest.las --res 2m -o out/canopy.tif",
    "grid in/forest.las --quantity extinction --res 10m --layer 4m -o out/extinction.tif",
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
    "dated.toml": f"""\
model = "calc"
formula = "lai * vv / canopy"
output = "batch/{{date:%Y%m%d}}.tif"

[inputs]
vv = "{VV},time=2021-05"
lai = "{LAI},match=linear,resampling=bilinear"

[steps.canopy]
model = "transmittance"
inputs = {{ kappa = 0.15, path = "in/coarse.tif" }}

[options]
like = "in/kappa.tif"
aoi = "in/field.geojson"
""",
    "reduced.toml": f"""\
model = "calc"
formula = "{{b}} * vv"
output = "batch/{{scene}}_mean.nc"
scenes = "scenes.csv"
mask = "in/scenes/{{scene}}.tif,keep=0:20"

[let]
vv = "{VV}"

[options]
reduce = "mean"
by = "month"
name = "mean"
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

    write("in/dem.tif", noise(100, 104, "f4"), edit={"units": ["m"]})
    for name, west in (("a", 500_000), ("b", 500_120)):
        place = Affine(10, 0, west, 0, -10, 5_000_000)
        write(f"in/tiles/{name}.tif", noise(0, 9, "u1"), transform=place, nodata=0)
    for day in ("0405", "0417", "0429", "0511", "0523"):
        write(f"in/vv/2021{day}.tif", noise(0.02, 0.2, "f4"))
    for day in ("0401", "0425", "0601"):
        leaves = noise(0, 30, "u1", (6, 8))
        write(f"in/leaves/2021{day}.tif", leaves, transform=coarse, edit={"scales": [0.1]})
        write(f"in/qc/2021{day}.tif", noise(0, 72, "u1", (6, 8)), transform=coarse)
    Path("in/field.geojson").write_text(_FIELD)
    write_forest("in/forest.las", width=20, depth=20, density=2)
    _months_with_bounds(noise(250, 300, "f4", (4, 8, 6))).to_netcdf("in/months.nc")


def _months_with_bounds(values):
    edges = np.arange("2001-01", "2001-06", dtype="M8[M]").astype("M8[ns]")
    coords = {
        "time": ("time", edges[:-1] + np.timedelta64(14, "D"), {"bounds": "time_bnds"}),
        "lat": ("lat", 75.0 - 10 * np.arange(8), {"units": "degrees_north"}),
        "lon": ("lon", 5.0 + 10 * np.arange(6), {"units": "degrees_east"}),
    }
    months = xr.Dataset({"t": (tuple(coords), values, {"units": "K"})}, coords)
    months["time_bnds"] = ("time", "side"), np.c_[edges[:-1], edges[1:]]
    months.time.encoding["units"] = "days since 2001-01-01"
    return months


_FIELD = """\
{"type": "Polygon", "crs": {"type": "name", "properties": {"name": "EPSG:32633"}},
 "coordinates": [[[500012, 4999990], [500150, 4999970], [500070, 4999890], [500012, 4999990]]]}
"""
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
    rate = propagate.boltzmann("0.65 eV", temperature="in/t2m.nc", reference_temperature="15 degC")
    propagate.save(rate.isel(time=[1, 0], lon=slice(1, 4)), "out/selection.nc")
    weights = xr.DataArray([0.5, 2.0], {"band": [1, 2]})
    height = propagate.open("in/height.tif")
    propagate.save(propagate.calc("w*h", w=weights, h=height), "out/small_array.tif")
    t = propagate.transmittance("0.3 dB/m", height)
    both = xr.Dataset({"t": t, "loss": propagate.calc("-10*log10(t)", t=t, units="dB")})
    propagate.save(both, "out/dataset.nc", attr={"title": "Loss"}, report="reports/dataset.json")
    propagate.save(both, "out/dataset.zarr", dtype="uint16", output_range=(0, 30))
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
