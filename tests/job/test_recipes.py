"""A recipe holds all of a chain, and a damaged one is called that."""

import json
import shutil
import sys
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr

import propagate
from propagate import PropagateError, calc, node, transmittance
from propagate.job.tags import read_recipe, read_tags
from propagate_pipelines import run_batch
from tests.support import ROOT, command, packed_scene, write

WAVELENGTHS = np.array([443, 490, 560, 665, 705, 842])


@pytest.mark.parametrize(
    "kappa",
    [
        xr.DataArray(1 / WAVELENGTHS, {"wavelength": WAVELENGTHS}, attrs={"units": "1/m"}),
        xr.DataArray(
            np.array([3, 255], "u1"),
            {"pol": ["VV", "VH"]},
            attrs={"_FillValue": 255, "scale_factor": 0.01},
        ),
        [0.01, 0.02, np.inf],
        np.ma.masked_greater(np.linspace(0, 0.1, 90), 0.09),
        np.float32([[[0.1]], [[0.2]]]),
    ],
)
@pytest.mark.parametrize("output", ["o.tif", "o.nc"])
def test_a_small_array_is_kept_in_the_recipe(kappa, output):
    packed_scene()
    propagate.save(calc("1 - t", t=transmittance(kappa, "path.tif,units=m")), output)
    assert "passed (full)" in command(f"verify {output}")


def test_a_stage_that_is_used_many_times_is_written_once():
    packed_scene()
    result = propagate.open("kappa.tif")
    for _ in range(12):
        result = calc("(a + b)/2", a=result, b=result)
    propagate.save(result, "o.tif")
    assert json.dumps(read_recipe("o.tif")).count('"formula"') == 12
    assert propagate.verify("o.tif").passed


def test_a_mended_model_makes_a_rerun_redo_its_outputs(monkeypatch):
    packed_scene()
    Path("job.toml").write_text(
        'model = "calc"\nformula = "2*t"\noutput = "o.tif"\ninputs = {}\n'
        '[steps.t]\nmodel = "transmittance"\ninputs = { optical_depth = "kappa.tif" }'
    )
    run_batch("job.toml")
    declared = sys.modules["propagate.models.transmittance"].transmittance
    monkeypatch.setattr(declared, "model", declared.model._replace(revision=2))
    assert "revision 1 of transmittance" in propagate.verify("o.tif").verification.detail
    assert [run_batch("job.toml").scenes[0].status for _ in range(2)] == ["done", "skipped"]


def without_each_key(value):
    """Copies of some JSON, each of which lacks one key at some depth."""
    for place, item in enumerate(value) if isinstance(value, list) else ():
        for lost, smaller in without_each_key(item):
            yield lost, [*value[:place], smaller, *value[place + 1 :]]
    for key in value if isinstance(value, dict) else ():
        yield key, {name: item for name, item in value.items() if name != key}
        for lost, smaller in without_each_key(value[key]):
            yield lost, value | {key: smaller}


def verify_with(recipe, path):
    with rasterio.open(path, "r+") as file:
        file.update_tags(propagate_recipe=json.dumps(recipe))
    propagate.verify(path)


def test_whichever_key_is_missing_the_recipe_is_called_damaged():
    packed_scene()
    opened = propagate.open("path.tif", like=propagate.open("kappa.tif")[1:])[2:]
    result = calc("w*t", w=[1, 2], t=transmittance(0.1, opened, angle="9 deg"))
    propagate.save(propagate.uncertainty(result, {"path": 1}), "o.tif")
    cases = list(without_each_key(stored_recipe("o.tif")))
    assert len(cases) > 70
    for _, recipe in cases:
        with pytest.raises(PropagateError, match=r"recipe of o.tif is damaged"):
            verify_with(recipe, "o.tif")


def test_a_recipe_of_format_1_that_lacks_a_key_is_called_damaged():
    shutil.copytree(ROOT / "tests/release/0.1.0", ".", dirs_exist_ok=True)
    for lost, recipe in list(without_each_key(stored_recipe("out/plain.tif"))):
        if lost in ("kappa", "path", "angle") and lost not in recipe.get("operands", [lost]):
            continue  # without an operand it may be the recipe of another result
        with pytest.raises(PropagateError, match="is damaged"):
            verify_with(recipe, "out/plain.tif")


@pytest.mark.parametrize("value", [None, 3, "text", [], {}])
@pytest.mark.parametrize("key", ["model", "options", "operands", "output"])
def test_a_recipe_with_a_value_of_the_wrong_kind_is_called_damaged(key, value):
    packed_scene()
    command("transmittance --kappa 1 --path kappa.tif -o o.tif")
    with pytest.raises(PropagateError, match="is damaged"):
        verify_with(read_recipe("o.tif") | {key: value}, "o.tif")


@pytest.fixture
def dated():
    coords = {"time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"), "y": [0, 1, 3], "x": [0, 1]}
    xr.DataArray(np.ones((2, 3, 2)), coords, name="v").to_netcdf("uneven.nc")
    xr.load_dataarray("uneven.nc")[:, :2].assign_coords(y=[9, 8]).to_netcdf("a.nc")


def shift(name):
    def edit(file):
        file[name][:] = file[name][:] + 1

    return edit


@pytest.mark.parametrize(
    ("source", "edit", "words"),
    [
        ("a.nc", shift("time"), "its coordinate time"),
        (
            "a.nc",
            lambda file: file["time"].setncattr("units", "days since 1999-01-01"),
            "its coordinate time",
        ),
        ("a.nc", lambda file: file["transmittance"].setncattr("units", "dB"), "its units are dB"),
        ("a.nc", lambda file: file["transmittance"].delncattr("units"), "its units are gone"),
        ("a.nc", shift("x"), "does not lie"),
        ("uneven.nc", shift("y"), "its coordinate y"),
    ],
)
def test_verify_notices_a_netcdf_files_changed_dates_units_or_position(dated, source, edit, words):
    command(f"transmittance --optical-depth {source} -o o.nc")
    command("verify o.nc")
    with netCDF4.Dataset("o.nc", "a") as file:
        edit(file)
    assert words in command("verify o.nc", 1)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        (
            "descriptions",
            ["time=2020-01-02", "time=2020-01-01"],
            "it has the band 'time=2020-01-02'",
        ),
        ("units", ["%", "%"], "its units are %"),
        ("crs", "EPSG:32633", "it has a CRS"),
    ],
)
def test_verify_notices_a_geotiffs_changed_dates_units_or_crs(dated, name, value, words):
    command("transmittance --optical-depth a.nc -o o.tif")
    with rasterio.open("o.tif", "r+") as file:
        setattr(file, name, value)
    assert words in command("verify o.tif", 1)


def test_units_that_were_set_before_saving_are_no_change():
    propagate.save(calc("2*a", a=write("a.tif", np.ones((2, 2)))).assign_attrs(units="m"), "o.tif")
    assert propagate.verify("o.tif").passed


def test_of_format_1_changed_units_are_a_warning():
    shutil.copytree(ROOT / "tests/release/0.1.0", ".", dirs_exist_ok=True)
    with rasterio.open("out/plain.tif", "r+") as file:
        file.units = ["dB"]
    assert "its units are dB" in command("verify out/plain.tif")


def test_a_damaged_recipe_of_one_variable_is_called_damaged():
    result = calc("2*a", a=write("a.tif", np.ones((2, 2))))
    propagate.save(xr.Dataset({"t": result}), "o.nc")
    with netCDF4.Dataset("o.nc", "a") as file:
        recipe = json.loads(file["t"].propagate_recipe)
        file["t"].propagate_recipe = json.dumps(recipe | {"operands": 3})
    assert "is damaged" in command("verify o.nc", 1)


def stored_recipe(path):
    return json.loads(read_tags(path)["propagate_recipe"])


def test_an_earlier_releases_output_whose_input_is_now_read_otherwise_is_made_again():
    shutil.copytree(ROOT / "tests/release/0.2.0", ".", dirs_exist_ok=True)
    sidecar = '<PAMDataset><PAMRasterBand band="1"><Scale>0.1</Scale></PAMRasterBand></PAMDataset>'
    Path("in/scenes/north.tif.aux.xml").write_text(sidecar)
    verification = propagate.verify("batch/north.nc").verification
    assert verification.status == "unverified"
    assert "north.tif in its scale" in verification.detail
    command("batch formula.toml")
    assert [stored_recipe(f"batch/{name}.nc")["format"] for name in ("north", "south")] == [3, 2]


def test_a_mended_kind_of_node_makes_a_rerun_redo_its_outputs(monkeypatch):
    packed_scene()
    Path("job.toml").write_text(
        'model = "calc"\nformula = "k"\noutput = "o.tif"\ninputs.k = "kappa.tif"\noptions.res = 20'
    )
    run_batch("job.toml")
    monkeypatch.setitem(node.KINDS, "regrid", node.KINDS["regrid"]._replace(revision=2))
    assert "revision 1 of regrid" in propagate.verify("o.tif").verification.detail
    assert [run_batch("job.toml").scenes[0].status for _ in range(2)] == ["done", "skipped"]


def test_a_recipe_that_nests_too_deep_is_refused():
    packed_scene()
    command("calc k k=kappa.tif -o o.tif")
    recipe = stored_recipe("o.tif")
    copies = [{"kind": "copy", "revision": 1, "inputs": {"values": k + 1}} for k in range(5000)]
    recipe["nodes"] += copies
    with pytest.raises(PropagateError, match="over 200 deep"):
        verify_with(recipe | {"key_count": recipe["key_count"] + 4 * len(copies)}, "o.tif")


def test_info_shows_a_recipe_step_by_step():
    packed_scene()
    command("transmittance --kappa 0.1 --path path.tif,clip=0:9 --res 20 -o o.tif")
    lines = [
        line.split(None, 1)[1]
        for line in command("info o.tif").splitlines()
        if line.startswith("recipe")
    ]
    assert lines == [
        "kappa: 0.1",
        "path: path.tif clip=0:9",
        "path: regrid nearest",
        "the result: transmittance",
    ]
