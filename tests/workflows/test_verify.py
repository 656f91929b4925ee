import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
from affine import Affine

import propagate
from propagate.formats.geotiff import tiles as tiff_tiles
from tests.support import SCENE, command, packed_scene, write

RECIPE_1 = {
    "format": 1,
    "propagate": "0.1.0",
    "model": "transmittance",
    "options": {"passes": 1, "quantity": "transmittance"},
    "operands": {
        "kappa": {"value": "0.5 1/m"},
        "path": {
            "path": "in/path.asc",
            "keys": ["scale=0.5", "nodata=9", "units=m"],
            "decoding": "1f7ba9ee",
            "fingerprint": "57:crc32:92ebe542",
        },
    },
    "output": {"format": "GTiff", "dtype": "float32", "range": None, "co": {}},
    "backend": "cpu",
}


def stored_with_format_1(**changes):
    Path("in").mkdir()
    Path("in/path.asc").write_bytes(
        b"ncols 3\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 2\n2 4 9\n"
    )
    tags = {"propagate_recipe": json.dumps(RECIPE_1 | changes)}
    pixels = np.exp([[-0.5, -1, np.nan]]).astype("f4")
    return write(
        "t.tif", pixels, tags=tags, crs=None, transform=Affine(2, 0, 0, 0, -2, 2), nodata=np.nan
    )


def test_a_recipe_of_format_1_still_verifies():
    assert propagate.verify(stored_with_format_1()).verification.checked == 2


@pytest.mark.parametrize(
    ("changes", "words"), [({"format": 4}, "Upgrade"), ({"operands": 3}, "damaged")]
)
def test_a_recipe_that_cannot_be_read_says_why(changes, words):
    assert words in command(f"verify {stored_with_format_1(**changes)}", 1)


@pytest.mark.parametrize(
    "output", ["t.tif", "t.tif -t int16", "t.tif -f COG", "t.nc", "t.zarr -t uint8"]
)
def test_an_output_verifies_through_gdal_after_it_is_copied_with_its_inputs(output, monkeypatch):
    packed_scene((2, 40, 50), folder="here/in")
    Path("here/out").mkdir()
    command(f"transmittance --kappa here/in/kappa.tif --path here/in/path.tif -o here/out/{output}")
    shutil.copytree("here", "there", copy_function=shutil.copyfile)
    shutil.rmtree("here")
    monkeypatch.delattr(tiff_tiles, "read")
    assert "passed (full)" in command(f"verify there/out/{output.split()[0]}")


def test_several_leading_dimensions_verify_from_a_geotiffs_bands():
    xr.DataArray(
        np.arange(120.0).reshape(2, 3, 4, 5), dims=("t", "z", "y", "x"), name="v"
    ).to_netcdf("a.nc")
    command("transmittance --kappa 0.01 --path a.nc -o t.tif")
    assert propagate.verify("t.tif").verification.checked == 120


def _pixel(file):
    file.write(np.full((1, 1), 0.123, file.dtypes[0]), 1, window=((3, 4), (5, 6)))


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        (_pixel, 3, "y=3, x=5"),
        (lambda file: setattr(file, "scales", [2]), 3, "failed"),
        (lambda file: setattr(file, "transform", Affine(10, 0, 0, 0, -10, 0)), 1, "does not lie"),
    ],
)
def test_an_edited_output_is_noticed(edit, status, words):
    packed_scene()
    command(f"{SCENE} -o t.tif")
    with rasterio.open("t.tif", "r+") as file:
        edit(file)
    assert words in command("verify t.tif", status)


def test_changed_or_missing_inputs_exit_1_but_a_viewers_statistics_do_not():
    packed_scene()
    command(f"{SCENE} -o t.tif")
    with rasterio.open("path.tif") as file:
        file.stats()
    assert Path("path.tif.aux.xml").exists()
    command("verify t.tif")
    Path("path.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Scale>3</Scale></PAMRasterBand></PAMDataset>'
    )
    assert "path.tif has changed" in command("verify t.tif", 1)
    os.remove("path.tif.aux.xml")
    packed_scene(seed=1)
    assert "kappa.tif has changed" in command("verify t.tif", 1)
    os.remove("kappa.tif")
    assert "no such file" in command("verify t.tif", 1)


def test_a_recipe_with_an_array_or_a_new_grid_is_for_python_only():
    packed_scene()
    propagate.save(propagate.transmittance(0.1, propagate.open("path.tif") * 2), "a.tif")
    assert "path was an array" in command("verify a.tif", 1)
    result = propagate.transmittance(0.1, "path.tif")
    assert propagate.save(result.assign_coords(x=result.x + 70), "b.tif").passed
    with rasterio.open("b.tif") as file:
        assert file.transform.c == 500_070
    assert "changed in Python" in command("verify b.tif", 1)
