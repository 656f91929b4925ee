"""A recipe holds all of a chain, and a damaged one is called that."""

import json
import shutil
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr

import propagate
from propagate import PropagateError, PropagateWarning, calc, transmittance
from propagate.api.call import stage_of
from propagate.models import catalog
from propagate.provenance.format1 import operands_in_doubt
from propagate.provenance.tags import read_recipe
from propagate.sources.identity import digest
from propagate_pipelines import run_batch
from tests.sources.test_conventions import grib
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
    for table in (catalog.MODELS, catalog.COMMANDS):
        monkeypatch.setitem(table, "transmittance", table["transmittance"]._replace(revision=2))
    assert "made with revision 1 of transmittance" in command("verify o.tif")
    assert [run_batch("job.toml").scenes[0].status for _ in range(2)] == ["done", "skipped"]


def without_each_key(value):
    """Copies of some JSON, each of which lacks one key at some depth."""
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
    cases = list(without_each_key(read_recipe("o.tif")))
    assert len(cases) > 70
    for _, recipe in cases:
        with pytest.raises(PropagateError, match=r"recipe of o.tif is damaged"):
            verify_with(recipe, "o.tif")


def test_a_recipe_of_format_1_that_lacks_a_key_is_called_damaged():
    shutil.copytree(ROOT / "tests/release/0.1.0", ".", dirs_exist_ok=True)
    for _, recipe in list(without_each_key(read_recipe("out/nearest.tif"))):
        with pytest.raises(PropagateError, match="is damaged"):
            verify_with(recipe, "out/nearest.tif")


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


@pytest.mark.parametrize(
    ("reading", "is_kept"), [("<Scale>0.1</Scale>", True), ("<NoDataValue>99</NoDataValue>", False)]
)
def test_a_job_keeps_an_output_of_format_1_whose_input_now_gives_other_values(reading, is_kept):
    shutil.copytree(ROOT / "tests/release/0.1.0", ".", dirs_exist_ok=True)
    sidecar = f'<PAMDataset><PAMRasterBand band="1">{reading}</PAMRasterBand></PAMDataset>'
    Path("in/scenes/north.tif.aux.xml").write_text(sidecar)
    before = Path("batch/north.nc").read_bytes()
    said = command("batch formula.toml", 1 if is_kept else 0)
    assert ("take that step out" in said) == is_kept
    assert (Path("batch/north.nc").read_bytes() == before) == is_kept
    assert read_recipe("batch/south.nc")["format"] == 2
    command("batch formula.toml --overwrite")
    assert read_recipe("batch/north.nc")["format"] == 2


@pytest.mark.parametrize("job", ["formula.toml", "canopy.toml"])
@pytest.mark.parametrize("scale", [1, 0.1])
def test_a_replaced_input_keeps_an_output_of_format_1_only_if_it_is_scaled_anew(job, scale):
    shutil.copytree(ROOT / "tests/release/0.1.0", ".", dirs_exist_ok=True)
    with rasterio.open("in/scenes/north.tif", "r+") as file:
        file.write(np.ones((1, *file.shape), "u1"))
        file.scales = [scale]
    said = command(f"batch {job}", 0 if scale == 1 else 1)
    assert ("take that step out" in said) == (scale != 1)


def test_an_input_that_has_moved_keeps_an_output_of_format_1_only_if_it_is_scaled_anew():
    shutil.copytree(ROOT / "tests/release/0.1.0", ".", dirs_exist_ok=True)
    Path("in").rename("data")
    Path("formula.toml").write_text(Path("formula.toml").read_text().replace("in/", "data/"))
    with rasterio.open("data/scenes/north.tif", "r+") as file:
        file.scales = [0.1]
    assert "take that step out" in command("batch formula.toml", 1)
    assert [read_recipe(f"batch/{name}.nc")["format"] for name in ("north", "south")] == [1, 2]


def job_with_output_of_format_1(operand, formula, decoding):
    """The output has other pixels than the job gives, as if its input had since been renewed."""
    path, *keys = operand.split(",")
    job = f'model = "calc"\nformula = "{formula}"\noutput = "o.tif"\ninputs.a = "{operand}"'
    Path("job.toml").write_text(job)
    command("calc 0*a a=a.grib2 -o o.tif")
    offset, units = decoding
    entry = {"path": path, "keys": keys, "decoding": digest([[(1.0, offset, ())], units])}
    recipe = {"format": 1, "propagate": "0.1.0", "backend": "cpu", "job": "job.toml"}
    recipe |= {"model": "calc", "formula": formula, "options": {}}
    recipe["operands"] = {"a": entry | {"fingerprint": None}}
    recipe["output"] = {"format": "GTiff", "dtype": "float32", "range": None, "co": {}}
    with rasterio.open("o.tif", "r+") as file:
        file.update_tags(propagate_recipe=json.dumps(recipe))


@pytest.mark.parametrize(
    ("keys", "decoding", "is_kept"),
    [
        ("", (0.0, None), True),
        (",units=K", (0.0, "K"), True),
        (",units=degC", (0.0, "degC"), False),
        (",offset=273.15,units=K", (273.15, "K"), False),
        (",units=degC,recode=20:0", (0.0, "degC"), True),
    ],
)
def test_an_output_of_format_1_is_kept_if_it_took_a_grib_temperature_for_celsius(
    keys, decoding, is_kept
):
    job_with_output_of_format_1(grib([(0, 0, 85000, 0)]) + keys, "a + 273.15", decoding)
    assert ("now in K" in command("batch job.toml", int(is_kept))) == is_kept
    assert read_recipe("o.tif")["format"] == (1 if is_kept else 2)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("of_band", "of_source"),
    [
        (">", "<ScaleOffset>273.15</ScaleOffset>"),
        (' subClass="VRTDerivedRasterBand"><PixelFunctionType>real</PixelFunctionType>', ""),
    ],
)
def test_an_output_of_format_1_is_kept_if_a_vrt_computes_on_a_grib_temperature(
    of_band, of_source, is_nested
):
    with rasterio.open(grib([(0, 0, 85000, 0)])) as file:
        size = f'rasterXSize="{file.width}" rasterYSize="{file.height}"'
    Path("a.vrt").write_text(
        f"<VRTDataset {size}><SRS>EPSG:4326</SRS><GeoTransform>10, 1, 0, 50, 0, -1</GeoTransform>"
        f'<VRTRasterBand dataType="Float64"{of_band}<ComplexSource>'
        f"<SourceFilename>a.grib2</SourceFilename>{of_source}"
        "</ComplexSource></VRTRasterBand></VRTDataset>"
    )
    operand = "vrt://a.vrt" if is_nested else "a.vrt"
    with pytest.warns(PropagateWarning, match="computes on a GRIB temperature"):
        propagate.open(operand)
    job_with_output_of_format_1(operand, "2 * a", (0.0, None))
    assert "now in K" in command("batch job.toml", 1)


def test_a_unit_that_format_1_did_not_find_is_no_reason_to_keep_its_output():
    humidity = grib([(1, 1, 85000, 0)])
    job_with_output_of_format_1(humidity, "2 * a", (0.0, None))
    command("batch job.toml")
    assert read_recipe("o.tif")["format"] == 2


def test_two_units_that_format_1_did_not_find_are_in_doubt_where_a_model_converts_them():
    files = {
        name: write(f"{name}.tif", np.ones((2, 2), "u1"), edit={"units": [unit]})
        for name, unit in {"kappa": "1/km", "path": "m"}.items()
    }
    decoding = digest([[(1.0, 0.0, ())], None])
    operands = {name: {"path": path, "decoding": decoding} for name, path in files.items()}

    def in_doubt(model, result):
        return operands_in_doubt({"model": model, "operands": operands}, [stage_of(result)])

    assert in_doubt("transmittance", transmittance(**files)) == ["kappa", "path"]
    assert in_doubt("calc", calc("kappa * path", **files)) == []
