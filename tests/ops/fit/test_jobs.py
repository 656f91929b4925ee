"""Fits from files to files, and from probes to each field's soil moisture."""

import json
import re
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr

import propagate
from propagate import calc, fit, verify
from propagate.ops.fit import each
from tests.support import UTM, assert_close, assert_same_bits, command, read, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fits")

DATES = pd.date_range("2021-04-01", periods=16, freq="6D")
GAPS = (
    "fit transmittance --kappa 0.1 --path 'lai/{date:%Y%m%d}.tif' --free kappa=0: "
    "--observed 'gaps/{date:%Y%m%d}.tif'"
)


def write_series(folder, maps, dates=DATES):
    Path(folder).mkdir()
    for date, values in zip(dates, maps, strict=True):
        write(f"{folder}/{date:%Y%m%d}.tif", values.astype("f4"))


@pytest.fixture
def kappa():
    random = np.random.default_rng(0)
    lai, kappa = random.uniform(0.5, 4, (16, 20, 30)), random.uniform(0.1, 0.5, (20, 30))
    write_series("lai", lai)
    write_series("gaps", np.exp(-2 * kappa * lai) + random.normal(0, 1e-4, lai.shape))
    return kappa


@pytest.mark.parametrize("output", ["k.tif", "k.nc", "k.zarr", "k.csv"])
def test_a_map_of_coefficients_goes_to_every_format_from_one_search(kappa, monkeypatch, output):
    searches, real = [], each.fit_each
    monkeypatch.setattr(each, "fit_each", lambda *args: searches.append(args[-1]) or real(*args))
    assert "passed" in command(f"{GAPS} -o {output} --quicklook k.png")
    *of_the_check, whole = sorted(searches)  # the two sides run side by side
    assert whole == 600 > sum(of_the_check)
    assert verify(output).passed
    if output == "k.tif":
        with rasterio.open(output) as file:
            assert file.descriptions == ("kappa", "kappa_se", "rmse", "count", "status")
    readers = {"k.tif": lambda x: read(x)[0], "k.csv": lambda x: pd.read_csv(x).kappa.values}
    found = readers.get(
        output, lambda x: xr.load_dataset(x, engine="zarr" if "zarr" in x else None).kappa.values
    )(output)
    assert_close(found.reshape(20, 30), kappa, 0.01)


def test_an_edited_coefficient_fails(kappa):
    command(f"{GAPS} -o k.tif")
    with rasterio.open("k.tif", "r+") as file:
        file.write(file.read(1) * 1.001, 1)
    assert "The worst is at" in command("verify k.tif", 3)


def test_a_job_on_a_cluster_gives_the_same_bits_and_is_then_skipped(kappa):
    mask = "--mask '=observed > 0.05' --bounds 500050 4999850 500250 4999950"
    command(f"{GAPS} {mask} --chunks 16 -o k.tif")
    Path("job.toml").write_text("""
model = "transmittance"
output = "job.tif"
mask = ["=observed > 0.05"]
inputs = {kappa = 0.1, path = "lai/{date:%Y%m%d}.tif"}
options.bounds = [500050, 4999850, 500250, 4999950]
[fit]
observed = "gaps/{date:%Y%m%d}.tif"
free = {kappa = [0, inf]}
""")
    command("batch job.toml --workers 1")
    assert_same_bits(read("job.tif"), read("k.tif"))
    assert read("k.tif").shape == (5, 10, 20)
    assert "1 skipped" in command("batch job.toml")


def test_a_batch_prints_each_scenes_fit_over_all_values():
    lai = np.random.default_rng(0).uniform(0.5, 4, (20, 30)).astype("f4")
    write("lai.tif", lai)
    for scene, kappa in (("north", 0.25), ("south", 0.5)):
        write(f"{scene}_gaps.tif", np.exp(-2 * kappa * lai))
    Path("job.toml").write_text("""
model = "transmittance"
output = "{scene}.json"
inputs = {kappa = 0.1, path = "lai.tif"}
fit = {observed = "{scene}_gaps.tif", free = {kappa = [0, inf]}, over = "all"}
""")
    north, south, _ = command("batch job.toml").splitlines()
    assert "fitted kappa 0.25 ± " in north
    assert "fitted kappa 0.5 ± " in south


@pytest.mark.parametrize("output", ["k.json", "k.nc", "k.csv"])
def test_one_fit_over_a_raster_is_the_same_when_each_pass_reads_again(kappa, limit, output):
    assert "blocks of the map" in command(f"{GAPS} --over all -o {output} --quicklook k.png")
    limit(fit_values=0)
    assert verify(output).passed
    assert "is no map" in command(f"{GAPS} --over all -o k.tif", 1)
    assert "`over` all" in command(f"{GAPS} -o each.json", 1).replace("--over", "`over`")


def test_python_saves_the_same_json(kappa):
    command(f"{GAPS} --over all -o k.json")
    gaps = propagate.transmittance(0.1, "lai/{date:%Y%m%d}.tif")
    fitted = fit(gaps, "gaps/{date:%Y%m%d}.tif", {"kappa": (0, None)}, over="all")
    assert propagate.save(fitted, "python.json").passed
    ours, theirs = (json.loads(Path(x).read_text()) for x in ("k.json", "python.json"))
    assert (ours["format"], ours["values"]) == (1, theirs["values"])
    ours["values"]["kappa"] *= 1.001
    Path("k.json").write_text(json.dumps(ours))
    command("verify k.json", 3)


def test_errors_that_probes_share_are_clustered_by_their_ids():
    write("a.tif", np.linspace(1, 2, 600).reshape(20, 30))
    ids, random = np.arange(20).repeat(15), np.random.default_rng(0)
    shapes = gpd.points_from_xy(500_005 + 10 * ids, 4_999_995 - 10 * ids, crs=UTM["crs"])

    def share_covered(columns, trials):
        x = propagate.open("a.tif", at=gpd.GeoDataFrame(columns, geometry=shapes)).compute()
        covered = 0
        for _ in range(trials):
            y = 3 * x * (1 + random.normal(0, 0.05, 20)[ids] + random.normal(0, 0.02, 300))
            fitted = fit(calc("k*x", k=1, x=x), y, "k")
            covered += bool(abs(fitted.k - 3) < 2 * fitted.k_se)
        return covered / trials

    assert 0.91 < share_covered({"id": ids}, 300) < 0.98
    assert share_covered({}, 40) < 0.6


CALIBRATION = """fit attenuate --signal '=10**((dry + wet*moisture)/10)' --let dry=-15 --let wet=20
--kappa 0.3 --path '{lai}' --background '=a*path' --let a=0.05 --angle incidence.tif,units=deg
--observed 's1/{{date:%Y%m%d}}.tif' --at probes.csv,id=probe,crs=EPSG:32633 --loss gamma
--free kappa=0: --free a=0: --free dry --free wet -o wcm.json --quicklook wcm.png"""
LAI = "lai/{date:%Y%m%d}.tif,match=linear,max_gap=20d,skip=nodata"
RETRIEVAL = f"""
model = "calc"
formula = "(10*log10(soil) - dry) / wet"
coefficients = "wcm.json"
output = "moisture.csv"
[steps.soil]
model = "correct"
inputs.signal = "s1/{{date:%Y%m%d}}.tif"
inputs.path = "{LAI}"
inputs.background = "=a*path"
inputs.angle = "incidence.tif,units=deg"
[options]
zones = "fields.gpkg,id=name"
reduce = "mean"
"""


def test_from_probes_to_each_fields_moisture_with_its_error_in_two_commands():
    random, cosine = np.random.default_rng(1), np.cos(np.radians(38))
    moisture = random.uniform(0.1, 0.4, (16, 2, 3)).repeat(10, 1).repeat(10, 2)
    lai = np.linspace(0.05, 1, 16)[:, None, None] * random.uniform(0.5, 3, (20, 30))

    def moisture_from(radar, kappa, a, dry, wet):
        t = np.exp(-2 * kappa * lai / cosine)
        return (10 * np.log10((radar - a * lai * (1 - t)) / t) - dry) / wet

    t, truth = np.exp(-0.3 * lai / cosine), {"kappa": 0.15, "a": 0.03, "dry": -16, "wet": 25}
    radar = 0.03 * lai * (1 - t) + t * 10 ** ((-16 + 25 * moisture) / 10)
    write_series("s1", radar := radar * random.gamma(2000, 1 / 2000, radar.shape))
    write_series("lai", lai[::3], DATES[::3])
    write("incidence.tif", np.full((20, 30), 38, "f4"))
    places = enumerate(random.integers(0, (20, 30), (25, 2)))
    rows = [
        (k, 500_005 + 10 * x, 4_999_995 - 10 * y, date, moisture[step, y, x])
        for k, (y, x) in places
        for step, date in enumerate(DATES)
    ]
    pd.DataFrame(rows, columns=["probe", "x", "y", "date", "moisture"]).to_csv("probes.csv")
    field = shapely.box(500_000, 4_999_900, 500_100, 5_000_000)
    gpd.GeoDataFrame({"name": ["north"]}, geometry=[field], crs=UTM["crs"]).to_file("fields.gpkg")
    Path("moisture.toml").write_text(RETRIEVAL)

    assert "clustered by id" in command(CALIBRATION.format(lai=f"{LAI},resampling=bilinear"))
    command("batch moisture.toml")

    stored, table = json.loads(Path("wcm.json").read_text()), pd.read_csv("moisture.csv")
    values, errors = stored["values"], stored["standard_errors"]
    assert all(abs(values[name] - truth[name]) < 3 * errors[name] for name in truth)
    assert abs(table["mean"] - moisture[:, 0, 0]).max() < 0.01
    slopes = [
        moisture_from(radar, **values | {name: values[name] + 1e-6})
        - moisture_from(radar, **values)
        for name in values
    ]
    slopes = np.array(slopes)[:, :, :10, :10].mean((2, 3)) / 1e-6
    exact = np.einsum("jt,jk,kt->t", slopes, pd.DataFrame(stored["covariance"]), slopes) ** 0.5
    assert_close(table.mean_sigma, exact, 1e-3)
    assert verify("wcm.json").passed
    assert verify("moisture.csv").passed
    assert "1 skipped" in command("batch moisture.toml")
    stored["values"]["wet"] += 1
    Path("wcm.json").write_text(json.dumps(stored))
    assert "1 done" in command("batch moisture.toml")


TWO_MEDIA = """
model = "calc"
formula = "canopy * air"
steps.canopy.model = "transmittance"
steps.canopy.inputs = {{kappa = {}, path = "lai/{{date:%Y%m%d}}.tif"}}
steps.air = {{model = "transmittance", inputs = {{kappa = 0.001, path = 10}}}}
"""


def run_job(text, status=0):
    Path("job.toml").write_text(text)
    return command("batch job.toml --overwrite", status)


@pytest.mark.parametrize(
    ("chain", "free"),
    [
        (TWO_MEDIA.format(0.1), "canopy.kappa"),
        (TWO_MEDIA.format('"=kappa"') + "let.kappa = 0.1\n", "kappa"),
    ],
)
def test_coefficients_go_back_where_they_were_fitted_and_nowhere_else(chain, free):
    lai = np.random.default_rng(0).uniform(0.5, 4, (16, 20, 30))
    expected = np.exp(-2 * 0.3 * lai - 0.02)
    write_series("lai", lai)
    write_series("gaps", expected + 1e-4 * np.sin(99 * lai))
    fitting = f'fit = {{observed = "gaps/{{date:%Y%m%d}}.tif", free = ["{free}"], over = "all"}}'
    run_job(f'{chain}output = "fit.json"\n{fitting}')
    applying = 'coefficients = "fit.json"\noutput = "t.nc"\nsigma_output = "s.nc"'
    run_job(chain + applying)
    assert_close(propagate.open("t.nc").values, expected, 1e-4)
    (error,) = json.loads(Path("fit.json").read_text())["standard_errors"].values()
    assert_close(propagate.open("s.nc").values, 2 * lai * expected * error, 1e-3)
    if free == "kappa":
        assert "could replace several numbers" in run_job(TWO_MEDIA.format(0.1) + applying, 1)


def test_coefficients_stand_in_for_a_required_operand():
    kelvins = np.linspace(272, 300, 600).reshape(20, 30)
    write("t.tif", kelvins, edit={"units": ["K"]})
    write("flux.tif", np.exp(-9000 * (1 / kelvins - 1 / 288.15)))
    rate = "boltzmann --temperature t.tif --reference-temperature 15degC"
    printed = command(
        f"fit {rate} --energy 7000K --observed flux.tif --free energy --over all -o e.json"
    )
    assert re.search(r"^fitted energy +9000 ± \S+ K$", printed, re.MULTILINE)
    assert printed.count("verification") == 1
    assert "warning" not in command("verify e.json")
    command(f"{rate} --coefficients e.json -o rate.tif")
    assert_close(read("rate.tif"), read("flux.tif"), 1e-5)


def test_a_band_of_coefficients_keeps_its_unit(kappa):
    in_metres = GAPS.replace("0.1", "0.4dB/m").replace(".tif' --free", ".tif,units=m' --free")
    command(f"{in_metres} -o k.tif")
    assert propagate.open("k.tif", band="kappa").units == "dB/m"
    assert "units" not in propagate.open("k.tif").attrs
    assert verify("k.tif").passed


def test_a_fit_is_not_packed(kappa):
    assert "only float32 or float64" in command(f"{GAPS} -o k.tif -t int16 --output-range 0:1", 1)


@pytest.fixture
def towers():
    """Rates of 3·exp(-9000 K · …) at 15 °C, on each date at three places, with one gap."""
    kelvins = np.random.default_rng(0).uniform(272, 300, (16, 4, 4)).astype("f4")
    write_series("t", kelvins)
    rows = [
        (
            500_005 + 10 * k,
            4_999_995,
            f"{date:%Y-%m-%d}",
            3 * np.exp(-9000 * (1 / float(t[0, k]) - 1 / 288.15)),
        )
        for k in range(3)
        for date, t in zip(DATES, kelvins, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["x", "y", "begins", "flux"])
    table.loc[5, "flux"] = -9999
    table.to_csv("towers.csv", index=False)
    rate = "boltzmann --temperature 't/{date:%Y%m%d}.tif,units=K'"
    fitting = (
        f"fit {rate} --energy 7000K --prefactor 1 --reference-temperature 15degC --free energy "
        "--free prefactor --observed =flux -o f.json --at towers.csv,crs=EPSG:32633"
    )
    return rate, fitting, kelvins


def test_a_table_without_its_dates_is_refused_and_its_gap_code_is_no_value(towers):
    _, fitting, _ = towers
    assert "name its column of dates with time=" in command(fitting, 1)
    assert "-9999 in 1 rows" in command(f"{fitting},time=begins")
    fitted = json.loads(Path("f.json").read_text())
    assert (fitted["count"], fitted["values"]["energy"]) == (47, pytest.approx(9000))


def test_a_prefactor_keeps_its_reference_temperature(towers):
    rate, fitting, kelvins = towers
    command(f"{fitting},time=begins")
    applying = f"{rate} --coefficients f.json -o r.nc --overwrite"
    for same in ("", "--reference-temperature 15degC", "--reference-temperature 288.15K"):
        command(f"{applying} {same}")
        expected = 3 * np.exp(-9000 * (1 / kelvins.astype(float) - 1 / 288.15))
        assert_close(propagate.open("r.nc").values, expected, 1e-5)
    assert "rate at 15.0 degC" in command(f"{applying} --reference-temperature 10degC", 1)


@pytest.mark.parametrize("way", ["computed", "named", "in a formula"])
def test_the_reference_temperature_is_kept_however_the_prefactor_was_fitted(towers, way):
    rate, fitting, kelvins = towers
    expected = 3 * np.exp(-9000 * (1 / kelvins.astype(float) - 1 / 288.15))
    prefactor = {"named": "--prefactor =r0", "in a formula": "--prefactor =2*r0"}.get(way, "")
    if way == "computed":
        t = propagate.open("t/{date:%Y%m%d}.tif", units="K")
        model = propagate.boltzmann(
            "7000 K", temperature=t, reference_temperature="15 degC", prefactor=1
        )
        fitted = fit(model, t.copy(data=expected), ["energy", "prefactor"], over="all").compute()
        with pytest.warns(propagate.PropagateWarning, match="unverified"):
            propagate.save(fitted, "f.json")
    else:
        fitting = fitting.replace("--prefactor 1", f"{prefactor} --let r0=1")
        command(f"{fitting.replace('--free prefactor', '--free r0')},time=begins")
    applying = f"{rate} {prefactor} --coefficients f.json -o r.nc"
    assert "rate at 15.0 degC" in command(f"{applying} --reference-temperature 25degC", 1)
    command(applying)
    assert_close(propagate.open("r.nc").values, expected, 1e-5)


def test_a_prefactor_that_was_fitted_with_no_reference_takes_none(towers):
    rate, fitting, _ = towers
    fitting = fitting.replace("--prefactor 1 --reference-temperature 15degC", "--prefactor 1e11")
    command(f"{fitting},time=begins")
    applying = f"{rate} --coefficients f.json -o r.nc"
    assert "with no reference" in command(f"{applying} --reference-temperature 15degC", 1)
    command(applying)


def test_coefficients_go_where_the_errors_say_and_unused_ones_are_named(towers):
    command(f"{towers[1]},time=begins")
    write("x.tif", np.ones((2, 2), "f4"))
    printed = command("calc 'energy * x' x=x.tif energy=1 --coefficients f.json -o a.tif")
    assert "nothing that is called prefactor" in printed
    assert_close(read("a.tif"), np.full((2, 2), 9000), 1e-5)
    temperature = "--temperature x.tif,units=K,offset=299"
    command(f"boltzmann --energy =energy {temperature} --coefficients f.json -o b.tif")
    assert_close(read("b.tif"), np.full((2, 2), 3 * np.exp(-9000 * (1 / 300 - 1 / 288.15))), 1e-4)
