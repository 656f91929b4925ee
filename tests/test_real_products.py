"""Extra tests on real rasters, which are not part of the project.

They run if PROPAGATE_TEST_DATA names a folder with `expected.tsv` (commands, with the count,
minimum, mean and maximum that they give) and `format/` (awkward GeoTIFFs).
"""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr

import propagate
from propagate_cli.main import cli
from tests.formats.cf_files import centres_by_gdal, centres_of
from tests.support import ROOT, assert_close, command, listing, read

DATA = Path(os.environ.get("PROPAGATE_TEST_DATA", ROOT.parent / "shared" / "data"))
if not (DATA / "expected.tsv").exists():
    pytest.skip("no real rasters; see PROPAGATE_TEST_DATA", allow_module_level=True)


def rows_of(name):
    lines = (DATA / name).read_text().splitlines() if (DATA / name).exists() else []
    return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


ROWS = rows_of("expected.tsv") + [
    row for row in rows_of("jobs.tsv") if row["command"].split()[1] in cli.list_commands(None)
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["command"][10:90])
def test_expected_results(row, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    line = f"{row['command'].removeprefix('propagate ')} -o {tmp_path}/t.tif"
    if row["valid"].startswith("refused: "):
        assert row["valid"].removeprefix("refused: ") in command(line, 1)
        assert listing(tmp_path) == []
        return
    assert "passed" in command(line)
    values = read(tmp_path / "t.tif")
    values = values[~np.isnan(values)]
    assert values.size == int(row["valid"])
    assert_close(
        [values.min(), values.mean(), values.max()],
        [float(row[k]) for k in ("min", "mean", "max")],
        2e-5,
    )


@pytest.mark.parametrize("path", sorted(DATA.glob("format/*.tif")), ids=lambda path: path.name)
def test_awkward_files_give_what_rasterio_and_numpy_do(path):
    if "complex" in path.name:
        assert "complex" in command(f"calc x x={path} -o t.tif", 1)
        return
    command(f"calc x x={path} -o t.tif")
    with rasterio.open(path) as source, rasterio.open("t.tif") as result:
        bands = [k for k, role in enumerate(source.colorinterp, 1) if role.name != "alpha"]
        assert (result.count, result.crs, result.transform) == (
            len(bands),
            source.crs,
            source.transform,
        )
        for number, band in enumerate(bands, 1):
            codes = source.read(band, masked=True)
            codes = np.ma.masked_equal(codes, -9999) if "undeclared" in path.name else codes
            expected = codes.astype(float) * source.scales[band - 1] + source.offsets[band - 1]
            np.testing.assert_array_equal(result.read(number), expected.filled(np.nan).astype("f4"))


VARIABLES = {"oisst_celsius.nc": "sst", "trmm_classic.nc": "precipitation"}
OFF_THE_GRID = [
    "radar_stageiv.nc",
    "tos_cesm2.nc",
    "tas_canesm2.nc",
    "gaussian.grib",
    "reduced_gaussian.grib",
]
ON_A_MAP_GRID = [
    path
    for path in sorted(DATA.glob("science/**/*.*"))
    if path.suffix in (".tif", ".nc", ".grib") and path.name not in OFF_THE_GRID
]


def corners(centres):
    """As points on the unit sphere, in an order that does not depend on the raster's own."""
    lon, lat = np.radians(centres[:, [0, 0, -1, -1], [0, -1, 0, -1]])
    points = np.c_[np.cos(lon) * np.cos(lat), np.sin(lon) * np.cos(lat), np.sin(lat)]
    return np.sort(points, axis=0)


def centres_of_input(path):
    if path.suffix != ".nc" or path.name == "daymet_km.nc":
        return centres_by_gdal(path)
    with xr.open_dataset(path, decode_times=False) as store:
        axes = {one.attrs.get("units"): one.values for one in store.coords.values()}
    return np.array(np.meshgrid(axes["degrees_east"], axes["degrees_north"]), float)


@pytest.mark.parametrize("path", ON_A_MAP_GRID, ids=lambda path: path.name[-40:])
def test_outputs_lie_where_an_independent_reading_puts_the_input(path):
    keys = ",scale=1" + (f",var={VARIABLES[path.name]}" if path.name in VARIABLES else "")
    expected = corners(centres_of_input(path))
    for output in ("o.tif", "o.nc", "o.zarr"):
        command(f"calc a a={path}{keys} -o {output}")
        assert np.abs(corners(centres_of(output)) - expected).max() * 6.4e6 < 2  # metres


@pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed")
def test_global_means():
    air, sea = DATA / "science/tas_canesm2.nc", DATA / "science/tos_cesm2.nc"
    assert_close(propagate.reduce(air, "mean", over="space").values[[0, 6]], [286.50945, 289.90376])
    assert_close(propagate.reduce(air, "mean", over="time,space").values, 288.13990)
    assert propagate.reduce(sea, "mean", over="space").values == pytest.approx(19.045, abs=5e-4)


def test_means_in_real_parcels():
    parcels = f"{DATA}/fields/MNI_2017.shp,id=NUMMER"
    found = propagate.reduce(DATA / "fields/reference.tif", "mean,count", zones=parcels)
    assert found.zone.values.tolist() == [515, 542, 508]
    assert_close(found["mean"].values, [210.72537, 209.32022, 210.97594])
    assert_close(found["count"].values, [3180.4037, 1030.1225, 1288.8240])
