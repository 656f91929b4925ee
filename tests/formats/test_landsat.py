"""Landsat's scale and offset come from the MTL beside a band."""

import json
import os
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import propagate
from propagate_pipelines import run_batch
from tests.formats.test_fills import copied, warnings_in
from tests.support import assert_close, command, read, write

SCENE = "LC09_L2SP_190027_20220615_20220622_02_T1"
RED, CODES = f"{SCENE}_SR_B4.TIF", np.array([[0, 8700, 19_000]], "u2")
REFLECTANCE = [[np.nan, 8700 * 2.75e-5 - 0.2, 19_000 * 2.75e-5 - 0.2]]
GROUPS = {
    "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS": {
        "REFLECTANCE_MULT_BAND_4": "2.75e-05",
        "REFLECTANCE_ADD_BAND_4": "-0.2",
    },
    "LEVEL2_SURFACE_TEMPERATURE_PARAMETERS": {
        "TEMPERATURE_MULT_BAND_ST_B10": "0.00341802",
        "TEMPERATURE_ADD_BAND_ST_B10": "149.0",
    },
    "LEVEL1_RADIOMETRIC_RESCALING": {
        "REFLECTANCE_MULT_BAND_4": "2.0000E-05",
        "REFLECTANCE_ADD_BAND_4": "-0.100000",
    },
}


def write_mtl(form="txt", scene=SCENE):
    group, entry = {
        "txt": ("GROUP = {0}\r\n{1}END_GROUP = {0}\r\n", "  {0} = {1}\r\n"),
        "xml": ("<{0}>{1}</{0}>",) * 2,
        "json": ("", ""),
    }[form]
    inner = "".join(
        group.format(name, "".join(entry.format(*pair) for pair in keys.items()))
        for name, keys in GROUPS.items()
    )
    text = group.format("LANDSAT_METADATA_FILE", inner) or json.dumps(
        {"LANDSAT_METADATA_FILE": GROUPS}
    )
    Path(f"{scene}_MTL.{form}").write_text(text, newline="")


@pytest.mark.parametrize("form", ["txt", "xml", "json"])
def test_each_form_of_the_mtl(form):
    write_mtl(form)
    assert not copied(write(RED, CODES, nodata=0))
    assert_close(read("t.tif"), REFLECTANCE)
    kelvins = propagate.open(write(f"{SCENE}_ST_B10.TIF", CODES))
    assert kelvins.units == "K"
    assert_close(kelvins.values, [[np.nan, 178.736774, 213.94238]])


def test_a_band_in_the_scenes_archive():
    write_mtl()
    with tarfile.open("scene.tar", "w") as archive:
        for name in (write(RED, CODES, nodata=0), f"{SCENE}_MTL.txt"):
            archive.add(name)
            os.remove(name)
    assert_close(propagate.open(f"/vsitar/scene.tar/{RED}").values, REFLECTANCE)


def test_with_no_mtl_the_warning_has_the_keys():
    (warning,) = copied(write(RED, CODES, nodata=0))
    assert not copied(f"{RED}," + re.search(r"scale=\S+(?=;)", warning)[0])
    assert_close(read("t.tif"), REFLECTANCE)


def test_level_1_is_left_to_the_user():
    scene = SCENE.replace("L2SP", "L1TP")
    write_mtl(scene=scene)
    (warning,) = copied(band := write(f"{scene}_B4.TIF", CODES, nodata=0))
    assert not copied(f"{band}," + re.search(r"scale=\S+", warning)[0])
    assert_close(read("t.tif"), [[np.nan, 0.074, 0.28]])


@pytest.mark.parametrize("formula", ["r*2.75e-5-0.2", "r*k-0.2 k=0.0000275", "(r*0.275-2000)/1e4"])
def test_a_formula_that_scales_the_codes_itself(formula):
    write_mtl()
    write(RED, CODES, nodata=0)
    assert "scale=1,offset=0" in command(f"calc {formula} r={RED} -o twice.tif")
    assert not warnings_in(command(f"calc {formula} r={RED},scale=1,offset=0 -o t.tif"))
    assert_close(read("t.tif"), REFLECTANCE, 1e-5)


def test_a_job_makes_its_output_again_once_the_mtl_is_there():
    write(RED, CODES, nodata=0)
    Path("job.toml").write_text('model="calc"\nformula="r"\noutput="t.tif"\ninputs.r="*_B4.TIF"')
    assert run_batch("job.toml").passed
    write_mtl()
    assert run_batch("job.toml").counts["done"] == 1
    assert_close(read("t.tif"), REFLECTANCE)


def test_a_layer_whose_scale_is_in_no_file():
    (warning,) = copied(layer := write(f"{SCENE}_ST_ATRAN.TIF", np.array([[9651]], "i2")))
    assert not copied(f"{layer}," + re.search(r"scale=\S+(?=;)", warning)[0])
    assert_close(read("t.tif"), [[0.9651]])
