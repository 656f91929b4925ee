"""float64 in, float64 out: which results have it, and that they are verified at that precision."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import curve_fit

import propagate
from propagate import PropagateError, VerificationError, boltzmann, calc, transmittance, verify
from tests.engine.test_planted_faults import plant_in_result
from tests.ops.seasons import at, days
from tests.support import SCENE, assert_close, assert_same_bits, command, packed_scene, read, write

RANDOM = np.random.default_rng(0)
HEIGHT = xr.DataArray(RANDOM.uniform(1, 30, (6, 20, 30)), dims=("time", "y", "x"))
HEIGHT = HEIGHT.assign_coords(time=np.arange("2020-01", "2020-07", dtype="M8[M]").astype("M8[ns]"))
TIGHT = 1e-14


def arrhenius(kelvins, prefactor, energy):
    return boltzmann(
        (energy, "eV"),
        temperature=(kelvins, "K"),
        reference_temperature="15 degC",
        prefactor=prefactor,
    )


KELVINS = np.linspace(272, 290, 60)
RATES = 2 * np.exp(-0.8 / 8.617333262145179e-5 * (1 / KELVINS - 1 / 288.15))


def test_scipy_finds_an_activation_energy_with_no_option():
    assert_close(curve_fit(arrhenius, KELVINS, RATES, p0=[1, 0.65])[0], [2, 0.8], 1e-8)


def test_xarray_finds_it_at_every_pixel():
    rates = xr.DataArray(np.outer([1, 3], RATES), {"kelvins": KELVINS}, ("x", "kelvins"))
    fit = rates.curvefit("kelvins", arrhenius, p0={"prefactor": 1, "energy": 0.65})
    assert_close(fit.curvefit_coefficients.values, [[2, 0.8], [6, 0.8]], 1e-8)


@pytest.mark.parametrize("kind", [np.asarray, lambda x: x, lambda x: x.chunk(time=2)])
def test_a_float64_array_gives_float64_unless_that_is_declined(kind):
    for _ in range(3):  # later calls reuse the work of the first
        wide, narrow = (transmittance(0.1, kind(HEIGHT), dtype=x) for x in (None, "float32"))
        assert (wide.dtype, narrow.dtype) == ("f8", "f4")
        assert_close(np.asarray(wide), np.exp(-0.2 * HEIGHT.values), TIGHT)
        assert_same_bits(narrow, transmittance(0.1, HEIGHT.values.astype("f4")))


def test_files_lists_numbers_and_narrow_arrays_give_float32_unless_more_is_asked():
    exact = packed_scene()
    write("wide.tif", np.ones((70, 90)))
    for operands in (
        ("kappa.tif", "path.tif"),
        (propagate.open("kappa.tif"), propagate.open("wide.tif")[0:70]),
        ([0.1, 0.2], np.ones(2, "f4")),
        (np.float64(0.1), np.arange(3)),
    ):
        assert transmittance(*operands).dtype == "f4"
        assert transmittance(*operands, dtype=np.float64).dtype == "f8"
    assert_close(transmittance("kappa.tif", "path.tif", dtype="float64").values, exact, TIGHT)
    assert propagate.scaled_prod_exp(HEIGHT, HEIGHT, -0.01).dtype == "f4"
    with pytest.raises(PropagateError, match="float32 or float64, not 'int16'"):
        transmittance(0.1, HEIGHT, dtype="int16")


def test_a_lazy_chain_under_a_float64_result_is_float64_and_is_never_narrowed():
    exact = packed_scene()
    t = transmittance("kappa.tif", "path.tif")
    assert_close(calc("t * w", t=t, w=np.ones((70, 90))).values, exact, TIGHT)
    difference = calc("(h + 1e9) - 1e9", h=HEIGHT.chunk())
    narrow = calc("d * 1", d=difference, dtype="float32")
    assert_same_bits(narrow.values, difference.values.astype("f4"))
    assert verify(narrow).passed
    assert verify(calc("a - b", a=t, b=calc("t*1", t=t, dtype="float64") * 0.5)).passed


def test_save_rounds_a_float64_result_to_float32_unless_it_is_asked_not_to():
    result = calc("(h + 1e9) - 1e9", h=HEIGHT[0])
    assert propagate.save(result, "a.nc").passed
    assert_same_bits(xr.load_dataarray("a.nc").values, result.values.astype("f4"))
    assert propagate.save(result, "b.nc", dtype="float64").passed
    assert_same_bits(xr.load_dataarray("b.nc").values, result.values)
    assert verify("a.nc").passed
    assert verify("b.nc").passed


FORMULAS = [
    "exp(-h) + expm1(h / 1e9) * log(h) / log10(h + 1)",
    "sin(h * 1e8) * cos(h) - tan(h)",
    "arcsin(h / 30) + arccos(h / 31) * arctan(h) - arctan2(h, 2 - h)",
    "h ** 1.1 - h * h ** 0.1 + h % 0.1 + h // 0.1",
    "where(h > 10, 0.1, 0.2) * 1e300",
    "(q >> 1 & 16777217) * 0.1 + h",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_every_function_passes_and_has_numpys_digits(formula):
    flags = RANDOM.integers(0, 2**31, HEIGHT.shape)
    operands = {"h": HEIGHT.chunk()} | ({"q": HEIGHT.copy(data=flags)} if "q >" in formula else {})
    result, exact = (calc(formula, backend=x, **operands) for x in ("cpu", "reference"))
    assert verify(result).passed
    np.testing.assert_allclose(result, exact, rtol=1e-13, atol=1e-14)


def test_derivatives_and_layers_are_float64():
    t = transmittance(0.1, HEIGHT.chunk())
    assert_close(propagate.gradient(t, "path").values, -0.2 * t.values, TIGHT)
    assert_close(propagate.uncertainty(t, {"path": 2}).values, 0.4 * t.values, TIGHT)
    layers = xr.DataArray(RANDOM.uniform(0, 0.1, (50, 300)), dims=("x", "z")).chunk()
    column = propagate.column(layers, 1, dim="z")
    assert_close(column.values, np.exp(-2 * layers.values.sum(1)), 1e-13)
    assert verify(calc("c - 1e-13", c=column)).passed


@pytest.mark.parametrize("statistic", ["mean", "sum", "min", "std", "median"])
def test_a_reduction_is_float64(statistic):
    t = transmittance(0.01, HEIGHT.chunk())
    reduced = propagate.reduce(t, statistic)
    assert_close(reduced.values, getattr(np, statistic)(t.values, 0), 1e-13)
    assert verify(reduced).passed
    assert propagate.reduce(HEIGHT, statistic).dtype == "f8"
    narrow = propagate.reduce(t, statistic, dtype="float32")
    assert_same_bits(narrow.values, reduced.values.astype("f4"))
    assert verify(narrow).passed


JOBS = {
    "plain": "",
    "in dB": "--quantity loss-db",
    "sigma": "--sigma path=1 --sigma-output s.tif",
    "nearest": "--like fine.tif",
    "bilinear": "--like fine.tif --resampling bilinear",
    "reprojected": "--crs EPSG:4326 --resampling bilinear",
    "average": "--res 30 --resampling average",
    "by GDAL": "--like fine.tif --resampling cubic",
    "masked": "--mask '=path > 10'",
    "terrain": "--dem dem.tif --angle 30deg --azimuth 100deg",
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_in_float64_runs_the_kernel_and_is_verified(job):
    packed_scene()
    write("fine.tif", np.zeros((60, 70), "u1"), transform=at(0.3, 0.2))
    write("dem.tif", RANDOM.uniform(0, 3, (70, 90)), edit={"units": ["m"]})
    line = f"{SCENE} {JOBS[job]} -t float64 --verify full --overwrite"
    command(f"{line} --backend reference -o exact.tif")
    assert "passed" in command(f"{line} -o t.tif")
    assert verify("t.tif").passed
    rtol = {"reprojected": 1e-4, "terrain": 1e-6}.get(job, 1e-12)  # the geometry has fewer digits
    assert_close(read("t.tif"), read("exact.tif"), rtol)


@pytest.mark.parametrize("keys", ["match=linear", "match=linear,skip=nodata,max_gap=30d"])
def test_steps_matched_dates_and_a_signal_resampled_as_power(keys):
    for folder, dates in (
        ("s", days("2021-04-03", "2021-04-08")),
        ("l", days("2021-04-01", "2021-04-12")),
    ):
        Path(folder).mkdir()
        for date in dates:
            write(f"{folder}/{str(date)[:10]}.tif", RANDOM.uniform(1, 2, (20, 30)))
    write("fine.tif", np.zeros((15, 20), "u1"), transform=at(0.3, 0.2))
    Path("job.toml").write_text(f"""
model = "correct"
output = "t.nc"
[steps.depth]
model = "calc"
formula = "lai / 3"
inputs.lai = "l/{{date:%Y-%m-%d}}.tif"
[inputs]
signal = "s/{{date:%Y-%m-%d}}.tif,units=dB,resampling=bilinear"
kappa = 0.1
path = "=depth,{keys},resampling=cubic"
[options]
like = "fine.tif"
dtype = "float64"
verify = "full"
""")
    command("batch job.toml")
    assert verify("t.nc").verification.max_rel_error < 1e-13
    assert "1 skipped" in command("batch job.toml")


@pytest.mark.parametrize(
    "table", ["--at p.csv --resampling bilinear", "--zones z.json --reduce mean,median"]
)
def test_a_table_in_float64(table):
    write("a.tif", np.full((20, 30), 0.1))
    Path("p.csv").write_text("x,y\n500033,4999951\n")
    ring = [[500011, 4999989], [500077, 4999989], [500077, 4999933], [500011, 4999989]]
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    Path("z.json").write_text(json.dumps({"type": "Polygon", "coordinates": [ring], "crs": crs}))
    table = table.replace("p.csv", "p.csv,crs=EPSG:32633")
    assert "passed" in command(f"calc 'exp(a)' a=a.tif {table} -t float64 -o t.csv")
    assert verify("t.csv").passed
    assert_close(float(Path("t.csv").read_text().split(",")[-1]), np.exp(0.1), TIGHT)


@pytest.mark.parametrize("job", ["plain", "sigma", "nearest", "by GDAL", "masked"])
def test_a_fault_of_1e_12_fails(monkeypatch, job):
    packed_scene()
    write("fine.tif", np.zeros((60, 70), "u1"), transform=at(0.3, 0.2))
    plant_in_result(monkeypatch, lambda array: np.multiply(array, 1 + 1e-12, out=array))
    assert "The worst is at" in command(f"{SCENE} {JOBS[job]} -t float64 -o t.tif", 3)


@pytest.mark.parametrize("statistic", [None, "mean", "median"])
def test_so_does_one_in_a_lazy_array_or_a_saved_file(monkeypatch, statistic):
    result = transmittance(0.1, HEIGHT[:, :10, :10].chunk())
    result = propagate.reduce(result, statistic) if statistic else result
    plant_in_result(monkeypatch, lambda array: np.multiply(array, 1 - 1e-12, out=array))
    with pytest.raises(VerificationError):
        result.compute()


def test_verify_finds_it_in_a_finished_file(monkeypatch):
    packed_scene()
    plant_in_result(monkeypatch, lambda array: np.multiply(array, 1 + 1e-12, out=array))
    command(f"{SCENE} -t float64 --verify off -o t.tif")
    assert "The worst is at" in command("verify t.tif", 3)


def test_a_chain_gives_the_same_bits_on_a_gpu(cupy):
    packed_scene()
    write("fine.tif", np.zeros((60, 70), "u1"), transform=at(0.3, 0.2))
    for backend in ("cpu", "cuda"):
        line = f"{SCENE} {JOBS['bilinear']} --angle 35deg -t float64 --backend {backend}"
        assert "passed" in command(f"{line} -o {backend}.tif")
    assert_same_bits(read("cuda.tif"), read("cpu.tif"))
    on_gpu, on_cpu = (
        propagate.reduce(transmittance(0.1, x), "std", over=0)
        for x in (cupy.asarray(HEIGHT.values), HEIGHT.values)
    )
    assert_same_bits(on_gpu.get(), on_cpu)


def test_an_anomaly_through_zero_gives_no_warning_but_lost_digits_do():
    kelvins = xr.DataArray(RANDOM.normal(288, 0.5, (100, 100)), dims=("y", "x"))
    anomaly = verify(calc("t - 288", t=kelvins.chunk(), dtype="float32"))
    assert anomaly.verification.inconclusive > 100
    assert (anomaly.passed, anomaly.warnings) == (True, [])
    lost = verify(calc("(t + 1e6) - 1e6 - 288", t=kelvins.chunk(), dtype="float32"))
    assert any('dtype="float64"' in text for text in lost.warnings)


STEPS = {
    "arithmetic": (lambda t: t * 2, True),
    "a mean": (lambda t: t.mean("time"), True),
    "groups": (lambda t: t.groupby("time.season").mean(), False),
    "their anomaly": (lambda t: t.groupby("time.season") - t.groupby("time.season").mean(), False),
    "quarters": (lambda t: t.resample(time="QS").max(), False),
}


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_saving_what_xarray_made_warns_only_if_there_is_a_verified_way(step, is_lazy):
    change, has_way = STEPS[step]
    with xr.set_options(keep_attrs=True):
        array = change(transmittance(0.1, HEIGHT.chunk(time=2) if is_lazy else HEIGHT))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert propagate.save(array, "t.nc").verification.status == "unverified"
    assert any("calc, fuse or reduce" in str(x.message) for x in caught) == has_way


@pytest.mark.parametrize("spread", [0, 1e-4, 1])
def test_a_weighted_std_keeps_its_digits_and_is_verified(spread):
    weights = xr.DataArray([31.0, 29, 31, 30, 31, 30], dims="time")
    kelvins = 280 + HEIGHT[0].drop_vars("time") + spread * HEIGHT
    found = propagate.reduce(kelvins.chunk(), "std", weights=weights).values
    np.testing.assert_allclose(found, kelvins.weighted(weights).std("time"), 1e-8, 1e-12)


def test_a_resampled_float32_result_does_not_claim_more_digits():
    packed_scene()
    write("fine.tif", np.zeros((60, 70), "u1"), transform=at(0.3, 0.2))
    for dtype in ("float32", "float64"):
        t = transmittance("kappa.tif", "path.tif", dtype=dtype)
        assert propagate.open(t, like="fine.tif").dtype == dtype


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"nodata": -9999.9}, [0.1, np.nan, 0.7]),
        ({"keep": 0.1}, [0.1, np.nan, np.nan]),
        ({"recode": {0.1: 5}}, [5, -9999.9, 0.7]),
        ({"valid": (0.1, 0.7)}, [0.1, np.nan, 0.7]),
    ],
)
def test_keys_find_their_numbers_in_a_result_of_either_precision(dtype, keys, expected):
    x = xr.DataArray([[0.1, -9999.9, 0.7]], dims=("y", "x")).chunk()
    opened = propagate.open(calc("x * 1", x=x, dtype=dtype), **keys)
    assert_same_bits(opened.values, np.array([expected], dtype))
