"""Fits against certified values, SciPy and the truth of simulations."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import least_squares

import propagate
from propagate import PropagateError, VerificationError, boltzmann, calc, fit, verify
from propagate.numerics import dual
from propagate.ops.fit.series import FitSeries
from tests.ops.fit.nist import fit_set
from tests.support import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*fits")

NIST = sorted((Path(__file__).parents[4] / "shared/data/nist").glob("*.dat"))
K_EV = 8.617333262145179e-5
FREE = ["energy", "prefactor"]


def respiration(shape=(24, 20, 30), noise=0.05, seed=0):
    """Temperatures, fluxes, and the energies and prefactors behind them."""
    random = np.random.default_rng(seed)
    kelvins = xr.DataArray(random.uniform(270, 305, shape), dims=("time", "y", "x"))
    energy, prefactor = random.uniform(0.4, 1, shape[1:]), random.uniform(1e-8, 5e-8, shape[1:])
    flux = prefactor * np.exp(-energy / K_EV * (1 / kelvins - 1 / 288.15))
    flux = flux + noise * prefactor * random.normal(size=shape)
    return kelvins, flux, energy, prefactor


def rate(kelvins, **options):
    options = {"reference_temperature": "15 degC", "prefactor": 1, **options}
    return boltzmann("0.65 eV", temperature=(kelvins, "K"), **options)


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("path", NIST, ids=lambda path: path.stem)
def test_nists_sets(path, start):
    fitted, of_values, of_errors = fit_set(path, start)
    assert (fitted.status, of_values < 0.05, of_errors < 0.02) == (0, True, True)
    assert verify(fitted).passed


@pytest.mark.parametrize("loss", ["linear", "db", "gamma"])
def test_each_loss_agrees_with_scipy(loss):
    kelvins, flux, _, _ = respiration((30, 2, 3), 0.01)
    fitted = fit(rate(kelvins), flux, FREE, loss=loss)
    assert verify(fitted).passed
    for pixel in np.ndindex(2, 3):
        t, y = (array.values[:, *pixel] for array in (kelvins, flux))

        def residuals(at, t=t, y=y * 1e8):
            ratio = y / (f := at[1] * np.exp(-at[0] / K_EV * (1 / t - 1 / 288.15)))
            deviance = np.sign(ratio - 1) * np.sqrt(2 * (ratio - 1 - np.log(ratio)))
            return {"linear": y - f, "db": np.log(ratio), "gamma": deviance}[loss]

        best = least_squares(residuals, [0.65, 2], xtol=1e-14, ftol=1e-14, gtol=1e-14)
        errors = np.sqrt(np.diag(np.linalg.inv(best.jac.T @ best.jac)) * 2 * best.cost / 28)
        for name, value, error, unit in zip(FREE, best.x, errors, (1, 1e-8), strict=True):
            assert abs(fitted[name][pixel] / unit - value) < 0.011 * error
            assert_close(
                fitted[f"{name}_se"].values[pixel] / unit, error, 0.05 if loss == "gamma" else 1e-3
            )


def test_two_standard_errors_cover_the_truth():
    kelvins, flux, energy, prefactor = respiration((48, 60, 70))
    fitted = fit(rate(kelvins.chunk()), flux, FREE).compute()
    assert (fitted.status == 0).all()
    for name, truth in zip(FREE, (energy, prefactor), strict=True):
        assert 0.935 < (abs(fitted[name] - truth) < 2 * fitted[f"{name}_se"]).mean() < 0.965


def test_a_prefactor_of_1e13_needs_no_good_start_and_exact_data_converges():
    kelvins, *_ = respiration()
    flux = 1e13 * np.exp(-0.8 / K_EV / kelvins)
    fitted = fit(rate(kelvins, reference_temperature=None), flux, FREE)
    assert_close(fitted.prefactor, np.full((20, 30), 1e13), 1e-8)
    assert verify(fitted).passed


def test_each_status():
    x = xr.DataArray(np.tile(np.arange(1.0, 7), (5, 1)).T.copy(), dims=("time", "x"))
    y = 2 * x + 1 + 0.1 * np.sin(x)
    y[:, 1], x[:, 2], y[2:, 3], y[:, 4] = 5 - x[:, 1], 3, np.nan, np.nan
    result = calc("a*x + b", a=1, b=0, x=x.chunk())
    fitted = fit(result, y, {"a": (0, None), "b": None})
    assert list(fitted.status.values) == [0, 1, 2, 4, 4]
    assert list(fitted["count"].values) == [6, 6, 6, 2, 0]
    assert_close([fitted.a.values[1], fitted.b.values[1]], [0, 1.5], 0.01)
    assert fitted[["a", "b_se", "rmse"]].isel(x=slice(2, None)).to_array().isnull().all()
    report = propagate.save(fitted, "t.nc")
    assert report.passed
    counts = report["a"].counts
    assert [counts[x] for x in ("on_a_bound", "not_identifiable", "too_few_values")] == [1, 1, 2]


def test_a_plateau_is_no_solution():
    x = xr.DataArray(np.arange(1.0, 9))
    assert fit(calc("1 - exp(-k*x)", k=500, x=x), 1 - np.exp(-0.2 * x), "k").status == 2


def test_further_starts_find_the_better_minimum():
    x = xr.DataArray(np.linspace(0, 10, 80))
    result, y = calc("sin(k*x)", k=0.3, x=x), np.sin(2.5 * x)
    assert fit(result, y, "k=0:3").rmse > 0.5
    assert_close(fit(result, y, "k=0:3", starts=12).k, 2.5, 1e-9)


def test_the_inverse_of_a_model_within_bounds():
    depths = np.array([[0.5, 3, 9.5, 20, np.nan]])
    seen = xr.DataArray(0.01 + 0.2 * np.exp(-0.3 * depths), dims=("y", "x"))
    model = calc("0.01 + bottom * exp(-0.3*depth)", depth=1, bottom=xr.full_like(seen, 0.2))
    fitted = fit(model, seen, "depth=0:10", over="none")
    assert_close(fitted.depth, [[0.5, 3, 9.5, 10, np.nan]], 1e-9)
    assert fitted.status.values.tolist() == [[0, 0, 0, 1, 4]]
    assert verify(fitted).passed
    assert (fit(model, seen - 1, "depth", over="none").status > 1).all()


def test_a_chain_with_selections_and_masks_is_fitted_through():
    kelvins, flux, _, _ = respiration()
    keeps = xr.DataArray(np.arange(30) % 2 == 0, dims="x")
    doubled = propagate.open(calc("2*r", r=rate(kelvins.chunk())), mask=keeps)
    part = {"time": slice(None, None, -2), "y": 3}
    fitted = fit(doubled.isel(part).T, flux.isel(part), FREE, over="time").compute()
    plain = fit(rate(kelvins.isel(part)), flux.isel(part), FREE, over="time")
    assert_close(fitted.prefactor * 2, plain.prefactor.where(keeps), 1e-9)


def test_threads_chunks_and_a_gpu_change_no_bit(cupy):
    kelvins, flux, _, _ = respiration((9, 13, 40), 1)
    free = {"energy": (0.5, 0.9), "prefactor": None}
    for over in ("time", "all"):
        whole = fit(rate(kelvins), flux, free, over=over, starts=2)
        on_gpu = fit(rate(kelvins, backend="cuda"), flux, free, over=over, starts=2)
        for name in whole:
            assert_same_bits(on_gpu[name], whole[name])
    each = fit(rate(kelvins.chunk(y=4)), flux, free)
    assert_same_bits(
        each.energy[2:9:3, 5:].values, fit(rate(kelvins), flux, free).energy[2:9:3, 5:]
    )


def test_errors_of_a_map_are_clustered_by_blocks():
    covered = []
    for seed in range(60):
        random = np.random.default_rng(seed)
        x = xr.DataArray(random.uniform(1, 2, (32, 32)), dims=("y", "x"))
        y = 3 * x + random.normal(0, 0.2, (8, 8)).repeat(4, 0).repeat(4, 1)
        fitted = fit(calc("a*x", a=1, x=x), y, "a", over="all")
        covered.append(abs(fitted.a - 3) < 2 * fitted.a_se)
    assert np.mean(covered) > 0.88


def lose_a_term(monkeypatch):
    monkeypatch.setitem(dual._RULES, "add", (dual._RULES["add"][0], lambda *_: 0.0))


def change_data(monkeypatch, change):
    real = FitSeries.decoded
    monkeypatch.setattr(FitSeries, "decoded", lambda *args: change(*real(*args)))


FAULTS = {
    "a lost term of a derivative": lose_a_term,
    "shifted dates": lambda patch: change_data(patch, lambda t, y: [np.roll(t, 1, 0), y]),
    "a scale 0.1% off": lambda patch: change_data(patch, lambda t, y: [t, y * 1.001]),
    "a lost date": lambda patch: change_data(patch, lambda t, y: [t[1:], y[1:]]),
}


@pytest.mark.parametrize("over", ["time", "all"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(monkeypatch, fault, over):
    kelvins, flux, _, _ = respiration((24, 6, 7))
    result = calc("a * exp(b * t) + b * t * 1e-8", a=1e-8, b=0.05, t=(kelvins - 288).chunk())
    FAULTS[fault](monkeypatch)
    if (fault, over) == ("a lost term of a derivative", "all"):  # the search itself gives up
        assert fit(result, flux, ["a", "b"], over=over).status == 3
        return
    with pytest.raises(VerificationError):
        fit(result, flux, ["a", "b"], over=over).compute()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"free": ["temperature"]}, "give it one number"),
        ({"free": ["energy=1:2"]}, "outside its bounds"),
        ({"free": ["energy=2"]}, "two numbers"),
        ({"free": ["enrgy"]}, "energy"),
        ({"over": "none"}, "one unknown"),
        ({"loss": "huber"}, "gamma"),
        ({"observed": 3}, "is a number"),
        ({"observed": (np.ones((24, 20, 30)), "dB")}, "is in dB"),
        ({"observed": (np.ones((24, 20, 30)), "m"), "free": ["energy"]}, "is in m"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_the_cause(change, words):
    kelvins, flux, _, _ = respiration()
    with pytest.raises(PropagateError, match=words):
        fit(rate(kelvins), **{"observed": flux, "free": FREE, **change})


def test_a_free_prefactor_takes_the_observed_unit_and_a_reduction_is_refused():
    kelvins, flux, _, _ = respiration()
    fitted = fit(rate(kelvins), (flux, "kg m-2 s-1"), FREE)
    assert (fitted.prefactor.units, fitted.energy_se.units) == ("kg m-2 s-1", "eV")
    with pytest.raises(PropagateError, match="lies under"):
        fit(propagate.reduce(rate(kelvins.chunk()), "mean"), flux[0], FREE, over="all")


def test_the_covariance_goes_into_an_uncertainty():
    x = xr.DataArray(np.linspace(100, 101, 50), dims="n")
    fitted = fit(calc("a*x + b", a=1, b=0, x=x), x + np.sin(50 * x), ["a", "b"])
    line = calc("a*x + b", a=float(fitted.a), b=float(fitted.b), x=x)
    jacobian = np.c_[x, np.ones(50)]
    exact = np.sqrt(np.einsum("nj,jk,nk->n", jacobian, fitted.covariance, jacobian))
    assert_close(propagate.uncertainty(line, fitted), exact, 1e-8)


def series(values):
    return xr.DataArray(values, dims="time")


@pytest.mark.parametrize(("formula", "free"), [("a*x + b", ["a", "b"]), ("a*x + 0*b", {"a": "0:"})])
def test_zeros_are_fitted_and_pass(formula, free):
    x = np.linspace(1, 10, 30)
    fitted = fit(calc(formula, x=series(x), a=1, b=0.1), 0 * x, free)
    assert fitted.status <= 1
    assert abs(fitted.a) < 1e-20
    assert verify(fitted).passed


def test_an_inverse_finds_a_root_at_zero():
    fitted = fit(calc("a*x", a=1, x=series(np.ones(3))), np.array([0, 1e-3, 5]), "a", over="none")
    assert fitted.a.values == pytest.approx([0, 1e-3, 5], abs=1e-20, rel=1e-9)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("sqrt(a*x) * (1 + 0*b)", lambda x: np.sqrt(3 * x)),
        ("1 - exp(-(x/a)**b)", lambda x: 1 - np.exp(-((x / 3) ** 0.7))),
    ],
)
def test_a_root_of_zero_in_the_series_has_no_slope(formula, model):
    x = np.linspace(0, 9, 30)
    fitted = fit(calc(formula, x=series(x), a=2, b=0.7), model(x), "a")
    assert (float(fitted.a), fitted.status) == (pytest.approx(3), 0)
    assert verify(fitted).passed


def test_a_peak_at_a_julian_day_passes():
    random = np.random.default_rng(0)
    days = xr.DataArray(random.uniform(0, 5, (30, 200)), dims=("time", "x"))
    peak = calc("a*exp(-((x - c)/w)**2)", x=days + 2_460_000, a=0.8, c=2_460_002, w=1)
    observed = np.exp(-((days - 2.2) ** 2)) + random.normal(0, 0.05, days.shape)
    fitted = fit(peak, observed, ["a", "c", "w"], over="time")
    assert float(fitted.c.median()) == pytest.approx(2_460_002.2, abs=0.01)
    assert verify(fitted).passed


def test_observations_that_a_loss_of_powers_leaves_out_are_counted():
    x = np.linspace(1, 10, 30)
    with pytest.warns(propagate.PropagateWarning, match="observed values are 0 or less"):
        fitted = fit(calc("a*x", x=series(x), a=1), np.r_[0, -1, -1, 2 * x[3:]], "a", loss="gamma")
    assert fitted["count"] == 27


def on_a_map(values):
    return xr.DataArray(values, {"y": -np.arange(32.0), "x": np.arange(32.0)}, ("time", "y", "x"))


def test_a_coefficient_that_one_block_decides_keeps_its_usual_error():
    random = np.random.default_rng(0)
    x, is_irrigated = random.uniform(0, 5, (10, 32, 32)), np.zeros((10, 32, 32))
    is_irrigated[:, :3, :3] = 1
    model = calc("a*x + b*m", x=on_a_map(x), m=on_a_map(is_irrigated), a=1, b=1)
    observed = on_a_map(2 * x + 0.5 * is_irrigated + random.normal(size=x.shape))
    with pytest.warns(propagate.PropagateWarning, match="alone decides a coefficient"):
        fitted = fit(model, observed, ["a", "b"], over="all")
    assert float(fitted.b_se) == pytest.approx(90**-0.5, rel=0.05)


def test_too_few_clusters_with_values_are_reported():
    random = np.random.default_rng(0)
    x = random.uniform(0, 5, (10, 32, 32))
    observed = 2 * x + random.normal(size=x.shape)
    observed[:, 4:], observed[..., 8:] = np.nan, np.nan
    with pytest.warns(propagate.PropagateWarning, match="errors are taken as independent"):
        fit(calc("a*x", x=on_a_map(x), a=1), on_a_map(observed), "a", over="all")


@pytest.mark.parametrize("energy", ["0.65 eV", "77.19 kJ/mol", "0.8 kJ/mol"])
def test_a_fits_errors_go_only_with_its_own_values_and_units(energy):
    kelvins = series(np.linspace(272, 300, 40))
    flux = np.exp(-0.8 / K_EV * (1 / kelvins - 1 / 288.15)) + 0.001 * np.sin(9 * kelvins)
    fitted = fit(rate(kelvins), flux, "energy")
    options = {"temperature": (kelvins, "K"), "reference_temperature": "15 degC"}
    assert propagate.uncertainty(boltzmann("0.8 eV", **options), fitted).max() > 0
    with pytest.raises(PropagateError, match=r'again, with energy="0.(8|79).* eV"'):
        propagate.uncertainty(boltzmann(energy, **options), fitted)


def test_a_mismatch_of_grids_names_the_model():
    ones = on_a_map(np.ones((3, 32, 32)))
    with pytest.raises(PropagateError, match="the model"):
        fit(calc("a*x", x=ones, a=1), ones.assign_coords(x=ones.x + 5), "a")
