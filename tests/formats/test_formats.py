import os
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio.shutil
import xarray as xr

import propagate
from propagate import PropagateError
from tests.support import assert_close, command, listing, packed_scene, read, start, write

DAYS = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "M8[ns]")


def store(path, **options):
    """Two packed variables with a time axis, on longitude and latitude."""
    coords = {
        "time": DAYS,
        "lat": [50.0, 50.5],
        "lon": ("lon", [7.0, 7.5, 8.0], {"units": "degrees_east"}),
    }
    values = np.arange(18.0).reshape(3, 2, 3)
    values[1, 0, 0] = np.nan
    dims, attrs = ("time", "lat", "lon"), {"units": "km", "grid_mapping": "crs"}
    crs = (), 0, {"grid_mapping_name": "latitude_longitude"}
    dataset = xr.Dataset(
        {"depth": (dims, values, attrs), "other": (dims, -values), "crs": crs}, coords
    )
    encoding = {"depth": {"dtype": "i2", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -99}}
    if path.endswith(".zarr"):
        dataset.to_zarr(path, encoding=encoding, consolidated=False, **options)
    else:
        dataset.to_netcdf(path, encoding=encoding, **options)
    return values


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("a.nc", {}),
        ("a.nc", {"format": "NETCDF3_CLASSIC"}),
        ("a.zarr", {"zarr_format": 2}),
        ("a.zarr", {"zarr_format": 3}),
    ],
)
def test_stores_are_read_with_their_packing_units_and_dates(path, options):
    values = store(path, **options)
    result = propagate.transmittance("0.1 1/km", f"{path},var=depth")
    assert_close(result.values, np.exp(-0.2 * values))
    np.testing.assert_array_equal(result.time, DAYS)
    assert result.rio.crs.is_geographic
    assert_close(propagate.open(path, var="depth", band=2).values, values[1])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", "var=: depth, other"),
        (",var=dept", "Did you mean 'depth'"),
        (",var=depth,band=4", "no band 4"),
    ],
)
def test_a_variable_must_be_there_and_be_the_only_candidate(keys, words):
    store("a.nc")
    assert words in command(f"transmittance --kappa 1 --path a.nc{keys} -o t.tif", 1)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_truncated_netcdf_is_refused(format):
    xr.DataArray(np.ones((90, 90), "f4"), dims=("y", "x"), name="v").to_netcdf(
        "a.nc", format=format
    )
    os.truncate("a.nc", os.path.getsize("a.nc") - 40)
    assert "cannot read a.nc" in command("transmittance --kappa 1 --path a.nc -o t.tif", 1)


def test_longitudes_without_a_datum_are_said_to_be_wgs_84():
    lon = xr.Variable("lon", [1.0, 2.0], {"units": "degrees_east"})
    xr.DataArray(np.ones((2, 2)), {"lat": [5.0, 6.0], "lon": lon}, name="v").to_netcdf("a.nc")
    assert propagate.open("a.nc").rio.crs == "EPSG:4326"
    assert "WGS 84 is assumed" in command("calc a a=a.nc -o o.tif")


def test_a_curvilinear_grid_goes_to_netcdf_but_not_to_a_geotiff():
    lat, lon = np.random.default_rng(0).uniform(0, 9, (2, 3, 4))
    coords = {"lat": (("y", "x"), lat), "lon": (("y", "x"), lon)}
    xr.DataArray(np.ones((3, 4)), coords, ("y", "x"), "v").to_netcdf("a.nc")
    assert ".nc or .zarr" in command("transmittance --kappa 1 --path a.nc -o t.tif", 1)
    command("transmittance --kappa 1 --path a.nc -o t.nc")
    np.testing.assert_array_equal(propagate.open("t.nc").lon, lon)
    with pytest.raises(PropagateError, match="lat coordinates"):
        propagate.transmittance("a.nc", write("b.tif", np.ones((3, 4))))


def test_a_vrt_is_read_and_its_sources_count_as_inputs():
    expected = packed_scene()
    rasterio.shutil.copy("path.tif", "path.vrt", driver="VRT")
    command("transmittance --kappa kappa.tif --path path.vrt --chunks 32 -o t.tif")
    assert_close(read("t.tif"), expected)
    assert "also an input" in command(
        "transmittance --kappa 1 --path path.vrt -o path.tif --overwrite", 1
    )
    packed_scene(seed=1)
    assert "has changed" in command("verify t.tif", 1)


@pytest.fixture
def server():
    """In a process of its own, since rasterio holds the GIL over some requests."""
    process = start("", module="tests.formats.signed_server")
    yield f"http://127.0.0.1:{int(process.stdout.readline())}"
    process.kill()
    process.communicate()


def test_a_signed_url_is_read_and_its_query_goes_nowhere(server):
    expected = packed_scene()
    line = f"transmittance --kappa kappa.tif --path {server}/path.tif?sig=SECRET,units=m -v"
    printed = command(f"{line} -o t.tif --report r.json") + command(f"{line} -o u.tif --dry-run")
    printed += command(line.replace("/path", "/absent") + " -o u.tif", 1)
    assert_close(read("t.tif"), expected)
    assert f"{server}/absent.tif" in printed
    assert (
        b"SECRET" not in printed.encode() + Path("t.tif").read_bytes() + Path("r.json").read_bytes()
    )


def test_a_replaced_url_is_read_afresh(server):
    for seed in range(2):
        packed_scene(seed=seed)
        assert_close(propagate.open(f"{server}/path.tif?sig=SECRET").values, read("path.tif"))


def test_a_file_that_changes_after_it_was_opened_is_not_read():
    packed_scene()
    opened = propagate.open("path.tif")
    packed_scene((70, 91))
    with pytest.raises(PropagateError, match="changed since it was opened"):
        opened.compute()


def _vrt(width, height):
    Path("bad.tif").write_text(
        f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">'
        '<VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    )


BAD_FILES = {
    "no such file": lambda: None,
    "not recognized": lambda: Path("bad.tif").write_text("not a raster"),
    "cannot read": lambda: Path("bad.tif").write_bytes(b""),
    "complex": lambda: write("bad.tif", np.ones((2, 2), "c8")),
    "limits are 2,097,152": lambda: _vrt(2**31 - 1, 2),
    "2^40": lambda: _vrt(2**21, 2**21),
    "scale=": lambda: write("bad.tif", np.ones((2, 2), "u1"), edit={"scales": [0]}),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_gets_a_short_error_and_no_output(words):
    BAD_FILES[words]()
    message = command("transmittance --kappa 1 --path bad.tif -o t.tif", 1)
    assert words in message
    assert "bad.tif" in message
    assert len(message.splitlines()) <= 3
    assert listing() in ([], ["bad.tif"])


def test_paths_with_spaces_accents_and_commas():
    write("forêt, 2020/hauteur é,1.tif", np.ones((2, 2), "f4"))
    command(
        "transmittance --kappa 1m-1 --path 'forêt, 2020/hauteur é,1.tif,units=m' -o 'forêt, "
        "2020/t ü,2.tif'"
    )
    assert_close(read("forêt, 2020/t ü,2.tif"), np.full((2, 2), np.exp(-2)))
    command("verify 'forêt, 2020/t ü,2.tif'")


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_cells_of_a_netcdf_that_were_never_written_are_nodata(dtype):
    with netCDF4.Dataset("a.nc", "w") as dataset:
        dims = [dataset.createDimension(name, 2) for name in "yx"]
        dataset.createVariable("v", dtype, dims)[0] = 3
    assert_close(propagate.open("a.nc").values, [[3, 3], [np.nan, np.nan]])
