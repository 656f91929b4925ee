import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError, PropagateWarning
from tests.formats.test_formats import DAYS, store
from tests.support import (
    SCENE,
    UTM,
    assert_close,
    assert_same_bits,
    command,
    listing,
    packed_scene,
    read,
    write,
)


def test_the_default_geotiff_inherits_the_grid_and_nothing_else():
    tags = {
        "units": "m",
        "valid_range": "0, 9",
        "STATISTICS_MAXIMUM": "9",
        "note": "about the input",
    }
    write("a.tif", np.full((3, 4), 5, "u1"), nodata=0, tags=tags, edit={"scales": [0.1]})
    command("transmittance --kappa 1 --path a.tif -o t.tif")
    with rasterio.open("t.tif") as file:
        assert (file.crs, file.transform) == (UTM["crs"], UTM["transform"])
        assert (file.dtypes, file.block_shapes, file.scales, file.units) == (
            ("float32",),
            [(512, 512)],
            (1,),
            ("1",),
        )
        assert np.isnan(file.nodata)
        assert {"COMPRESSION": "DEFLATE", "PREDICTOR": "3"}.items() <= file.tags(
            ns="IMAGE_STRUCTURE"
        ).items()
        assert set(file.tags()) == {
            "AREA_OR_POINT",
            "long_name",
            "propagate_recipe",
            "propagate_verification",
        }
        assert json.loads(file.tags()["propagate_verification"])["status"] == "passed"
    assert listing() == ["a.tif", "t.tif"]


SIDES = st.sampled_from([1, 15, 17, 511, 512, 513, 700])


@settings(max_examples=40)
@given(st.integers(1, 3), SIDES, SIDES, st.sampled_from(["float32", "float64"]), st.booleans())
def test_our_tiles_read_back_through_gdal_and_tifffile(bands, height, width, dtype, big):
    data = np.random.default_rng(0).normal(size=(bands, height, width)).astype(dtype)
    data[:, 1::7, ::5] = np.nan
    propagate.save(
        data[..., ::-1],
        "t.tif",
        dtype=dtype,
        co={"BIGTIFF": "YES"} if big else None,
        overwrite=True,
        chunks=512,
    )
    with rasterio.open("t.tif") as file:
        assert_same_bits(file.read(), data[..., ::-1])
    with tifffile.TiffFile("t.tif") as file:
        assert file.is_bigtiff == big
        assert_same_bits(file.pages[0].asarray().reshape(data.shape), data[..., ::-1])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "steps"), [("uint8", 254), ("uint16", 65534), ("int16", 65534)])
def test_packed_outputs_are_within_half_a_code(dtype, steps, backend):
    expected = packed_scene((70, 600))
    command(f"{SCENE} -t {dtype} --backend {backend} -o t.tif")
    np.testing.assert_allclose(read("t.tif"), expected, rtol=0, atol=0.51 / steps)
    np.testing.assert_allclose(propagate.open("t.tif"), expected, rtol=0, atol=0.51 / steps)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.filterwarnings("ignore:.*values read are (infinite|stored as 1.*e.30)")
def test_packing_saturates_and_counts_and_never_wraps(backend):
    result = propagate.calc(
        "x",
        x=write("a.tif", np.array([[-np.inf, -5, 0, 10, 11, 1e30, np.nan]], "f4")),
        backend=backend,
    )
    with pytest.raises(PropagateError, match="`output_range`"):
        propagate.save(result, "t.tif", dtype="uint8")
    with pytest.warns(PropagateWarning, match="3 pixels lie outside 0:10|1 pixels are infinite"):
        report = propagate.save(result, "t.tif", dtype=np.uint8, output_range=(0, 10))
    assert (report.counts["saturated"], report.counts["infinite"]) == (3, 1)
    assert (report.valid, report.max) == (5, 10)
    assert_close(read("t.tif"), [[0, 0, 0, 10, 10, 10, np.nan]])


def test_float64_keeps_its_digits_in_a_geotiff():
    expected = packed_scene()
    assert "passed" in command(f"{SCENE} -t float64 -o t.tif")
    assert_close(read("t.tif"), expected, 1e-14)


def test_a_cog_has_the_cloud_layout_and_averaged_overviews():
    expected = packed_scene((1024, 1100))
    command(f"{SCENE} -f COG -o t.tif")
    with rasterio.open("t.tif") as file:
        assert (file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], file.overviews(1)) == ("COG", [2, 4])
    with tifffile.TiffFile("t.tif") as file:
        starts = [offset for page in reversed(file.pages) for offset in page.dataoffsets]
        assert starts == sorted(starts)
        assert max(page.offset for page in file.pages) < starts[0]
    with rasterio.open("t.tif", overview_level=0) as file:
        blocks = np.ma.masked_invalid(expected).reshape(512, 2, 550, 2)
        assert_close(file.read(1), blocks.mean((1, 3)).filled(np.nan))
    assert_close(read("t.tif"), expected)
    assert listing() == ["kappa.tif", "path.tif", "t.tif"]


@pytest.mark.parametrize(
    ("options", "profile"),
    [
        ("--co COMPRESS=ZSTD", {"compress": "zstd", "blockxsize": 512}),
        ("--co compress=none --co TILED=NO", {"tiled": False}),
        ("--co BLOCKXSIZE=32 --co BLOCKYSIZE=32 --co ZLEVEL=9", {"blockxsize": 32}),
        ("--co COMPRESS=LERC", {"compress": "lerc"}),
        ("-f ENVI", {"driver": "ENVI"}),
    ],
)
def test_other_options_and_drivers_go_through_gdal(options, profile):
    expected = packed_scene()
    name = "t.img" if "-f" in options else "t.tif"
    command(f"{SCENE} {options} -o {name}")
    with rasterio.open(name) as file:
        assert profile.items() <= dict(file.profile).items()
    assert_close(read(name), expected)
    command(f"verify {name}")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o t.tif --co COMPRES=ZSTD", "COMPRES"),
        ("-o t.tif --co COMPRESS=ZSDT", "ZSDT"),
        ("-o t.tif --co COMPRESS", "NAME=VALUE"),
        ("-o t.tif --co COMPRESS=LERC --co MAX_Z_ERROR=0.01", "changes the verified values"),
        ("-o t.tif -f COGG", "Did you mean 'COG'"),
        ("-o t.png -f PNG", "GDAL cannot write"),
        ("-o t.xyz", "end the name in"),
        ("-o t.nc -f COG", "not a name for"),
        ("-o t.tif --output-range 0:1", "packed types"),
        ("-o t.tif -t uint8 --output-range 1:", "finite"),
        ("-o t.tif --resampling cubic", "needs --like"),
        ("-o t.tif --quicklook t.jpg", ".png"),
    ],
)
def test_options_that_would_be_ignored_or_lose_data_are_refused(options, words):
    packed_scene()
    assert words in command(f"{SCENE} {options}", 1)
    if "MAX_Z_ERROR" not in options:
        assert words in command(f"{SCENE} {options} --dry-run", 1)
    assert listing() == ["kappa.tif", "path.tif"]


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("name", ["t.nc", "t.zarr"])
def test_stores_have_cf_metadata_and_their_dates(name, dtype):
    values = store("a.nc")
    for _ in range(2):
        command(f"transmittance --kappa 0.1 --path a.nc,var=depth -t {dtype} -o {name} --overwrite")
    with xr.open_dataset(
        name, engine="zarr" if "zarr" in name else None, decode_coords="all"
    ) as dataset:
        result = dataset["transmittance"]
        np.testing.assert_allclose(result, np.exp(-0.2 * values), atol=1e-5)
        np.testing.assert_array_equal(result.time, DAYS)
        assert (result.units, result.long_name, result.encoding["dtype"]) == (
            "1",
            "two-way transmittance",
            dtype,
        )
        assert result.rio.crs.is_geographic
        assert dataset.Conventions.startswith("CF-")
    assert listing() == ["a.nc", name]


def test_gdal_finds_the_grid_in_our_netcdf():
    expected = packed_scene()
    command(f"{SCENE} -o t.nc")
    with rasterio.open("t.nc") as file:
        assert (file.crs, file.transform) == (UTM["crs"], UTM["transform"])
    assert_close(read("t.nc"), expected)


def test_band_descriptions_and_dates_survive():
    write("a.tif", np.ones((3, 2, 2), "u1"), edit={"descriptions": ["blue", "green", "red"]})
    command("transmittance --kappa 1 --path a.tif,band=2:3 -o between.nc")
    command("transmittance --kappa 1 --path between.nc -o t.tif")
    store("dated.nc")
    command("transmittance --kappa 1 --path dated.nc,var=depth,band=2:3 -o dated.tif")
    with rasterio.open("t.tif") as named, rasterio.open("dated.tif") as dated:
        assert named.descriptions == ("green", "red")
        assert dated.descriptions == ("time=2020-01-02", "time=2020-01-03")


@pytest.mark.parametrize("name", ["t.tif", "t.nc"])
def test_a_quicklook_shows_the_result(name):
    from matplotlib import colormaps, image

    write("a.tif", np.tile(np.linspace(0, 2, 1500, dtype="f4"), (1200, 1)))
    command(f"transmittance --kappa 1 --path a.tif -o {name} --quicklook t.png")
    colours = {tuple(pixel) for pixel in (image.imread("t.png")[220, :400, :3] * 255).round()}
    viridis = {tuple(colour) for colour in colormaps["viridis"](range(256), bytes=True)[:, :3]}
    assert len(colours & viridis) > 100
    assert "--overwrite" in command(
        "transmittance --kappa 1 --path a.tif -o u.tif --quicklook t.png", 1
    )


def test_the_report_as_json_text_and_html():
    expected = packed_scene()
    result = propagate.transmittance("kappa.tif", "path.tif").assign_attrs(long_name="<b>T</b>")
    report = propagate.save(result, "t.tif", report="r.json")
    stored = json.loads(Path("r.json").read_text())
    assert (stored["format"], stored["backend"], stored["warnings"]) == (1, "cpu", [])
    assert (stored["pixels"], stored["valid"]) == (expected.size, np.isfinite(expected).sum())
    assert_close([stored["min"], stored["max"]], [np.nanmin(expected), np.nanmax(expected)])
    assert {"status", "checked", "inconclusive", "max_rel_error"} <= stored["verification"].keys()
    assert "<b>T</b>" in repr(report)
    assert "&lt;b&gt;T" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_a_result_of_all_zeros_warns():
    write("a.tif", np.full((2, 2), 5000, "u2"))
    assert "every valid pixel of the result is 0" in command(
        "transmittance --kappa 1 --path a.tif -o t.tif -q"
    )
