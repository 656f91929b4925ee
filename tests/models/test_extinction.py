import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import propagate
from propagate import PropagateError, PropagateWarning, attenuate, correct, transmittance
from tests.support import assert_close, command, read, write

RANDOM = np.random.default_rng(0)
DEPTH = RANDOM.uniform(0, 1.2, 2000).astype("f4")
ANGLE = RANDOM.uniform(0, 60, 2000).astype("f4")
TAU = 2 * DEPTH.astype(float) / np.cos(np.radians(ANGLE.astype(float)))
PATH = {"optical_depth": DEPTH, "angle": (ANGLE, "deg")}


@given(
    st.floats(0, 2),
    st.lists(st.floats(0, 20, width=32), min_size=1, max_size=50),
    st.sampled_from([1, 2]),
)
def test_transmittance_is_float64s_to_a_few_roundings_of_the_exponent(kappa, path, passes):
    tau = passes * kappa * np.array(path)
    result = transmittance(kappa, np.array(path, "f4"), passes=passes)
    assert (abs(result - np.exp(-tau)) <= (2 * tau + 2) * 2.0**-24 * np.exp(-tau)).all()


@pytest.mark.parametrize(
    ("quantity", "expected", "units"),
    [
        ("transmittance", np.exp(-TAU), "1"),
        ("absorptance", 1 - np.exp(-TAU), "1"),
        ("total-optical-depth", TAU, "1"),
        ("loss-db", -10 * np.log10(np.exp(-TAU)), "dB"),
    ],
)
def test_each_quantity_with_its_label(quantity, expected, units):
    result = transmittance(
        optical_depth=xr.DataArray(DEPTH), angle=(ANGLE, "deg"), quantity=quantity
    )
    assert_close(result.values, expected)
    assert result.attrs.keys() == {"long_name", "units"}
    assert result.units == units


def test_thin_and_thick_media_keep_their_digits():
    tau = np.array([1e-7, 1000], "f4")
    options = {"optical_depth": tau, "passes": 1}
    assert_close(
        transmittance(**options, quantity="absorptance"), -np.expm1(-tau.astype(float)), 2e-7
    )
    assert_close(
        transmittance(**options, quantity="loss-db"), 10 / np.log(10) * tau.astype(float), 2e-7
    )


@pytest.mark.parametrize("unit", ["deg", "rad", "cos"])
@pytest.mark.parametrize(("largest", "tolerance"), [(80, 1e-6), (89.9, 1e-4)])
def test_the_air_mass_holds_up_to_the_horizon(unit, largest, tolerance):
    radians = np.radians(np.linspace(-largest, largest, 200_001))
    angle = {"deg": np.degrees(radians), "rad": radians, "cos": np.cos(radians)}[unit]
    result = transmittance(
        optical_depth=1, angle=(angle, unit), passes=1, quantity="total-optical-depth"
    )
    assert_close(result, 1 / np.cos(radians), tolerance)


@pytest.mark.parametrize(
    "angle", [([90, -90, 120, 360], "deg"), ([np.pi / 2, -2, 7], "rad"), ([0, -0.5, 1.5], "cos")]
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_beam_at_or_below_the_horizon_is_nodata(angle, backend):
    assert np.isnan(transmittance(optical_depth=0.1, angle=angle, backend=backend)).all()


def test_a_return_angle_replaces_the_second_pass():
    result = transmittance(**PATH, return_angle="60 deg")
    assert_close(result, np.exp(-TAU / 2 - 2 * DEPTH))


def test_negative_values_are_computed_with_a_warning():
    with pytest.warns(PropagateWarning, match="path is negative"):
        assert_close(transmittance(0.5, np.array([-1, 1])), np.exp([1, -1]))
    write("a.tif", np.array([[-1, -2, 3, -9]], "i2"), nodata=-9)
    printed = command("transmittance --kappa 0.5 --path a.tif -o t.tif -q")
    assert "path is negative at 2 pixels" in printed
    assert "above 1" in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"kappa": 1}, "both kappa and path"),
        ({"kappa": 1, "path": 1, "optical_depth": 1}, "optical_depth alone"),
        ({"kappa": "1 dB/m", "path": np.ones(2)}, "path needs units of length"),
        ({"kappa": "1 dB/m", "path": "3 m2/m2"}, "Give kappa with no unit"),
        ({"kappa": "1 dB", "path": "3 m"}, "Did you mean 'dB/m'"),
        ({"kappa": 1, "path": "3 metr"}, "Did you mean 'metre'"),
        ({"optical_depth": "3 m"}, "plain number"),
        ({"optical_depth": 1, "angle": 30}, "angle needs units"),
        ({"optical_depth": 1, "return_angle": "3 deg"}, "needs an angle"),
        ({"optical_depth": 1, "angle": "3 deg", "return_angle": "3 deg", "passes": 1}, "passes=2"),
        ({"optical_depth": 1, "passes": 3}, "passes"),
        ({"optical_depth": 1, "quantity": "loss_db"}, "Did you mean 'loss-db'"),
        ({"optical_depth": 1, "backend": "gpu"}, "unknown backend"),
    ],
)
def test_nothing_is_guessed(arguments, words):
    with pytest.raises(PropagateError, match=words):
        transmittance(**arguments)


def test_a_plain_kappa_is_per_unit_of_the_path():
    assert (
        transmittance(0.5, "2 km") == transmittance("0.5 1/km", "2000 m") == transmittance(0.5, 2)
    )


def decibels(power):
    return 10 * np.log10(power)


@pytest.mark.parametrize("background", [None, 0.02, "-17 dB"])
@pytest.mark.parametrize("unit", ["1", "dB"])
def test_attenuate_is_its_formula_and_correct_undoes_it(unit, background):
    power = np.random.default_rng(1).uniform(0.05, 0.5, TAU.shape)
    own = {None: 0, 0.02: 0.02, "-17 dB": 10**-1.7}[background]
    as_given = decibels if unit == "dB" else np.asarray
    seen = attenuate((as_given(power), unit), background=background, **PATH)
    assert_close(seen, as_given(power * np.exp(-TAU) + own * (1 - np.exp(-TAU))))
    assert_close(correct((seen, unit), background=background, **PATH), as_given(power), 5e-5)


def test_the_report_counts_what_correct_loses():
    write("signal.tif", np.array([[-10, -30, -30, -10, np.nan]], "f4"), edit={"units": ["dB"]})
    write("depth.tif", np.array([[0.1, 0.5, 9, 9, 9]], "f4"))
    for backend in ("cpu", "reference"):
        result = correct("signal.tif", optical_depth="depth.tif", background=0.05, backend=backend)
        with pytest.warns(PropagateWarning) as caught:
            report = propagate.save(result, f"{backend}.tif")
        assert (report.counts["below_min_transmittance"], report.counts["negative_power"]) == (2, 1)
        assert (len(caught), report.valid, result.units) == (2, 1, "dB")
    command(
        "correct --signal signal.tif --optical-depth depth.tif --min-transmittance 0 -o all.tif"
    )
    assert np.isfinite(read("all.tif")).sum() == 4


def test_a_signal_and_a_background_need_one_unit():
    with pytest.raises(PropagateError, match="one unit"):
        attenuate("1 W", background="1 mW", optical_depth=1)
    with pytest.warns(PropagateWarning, match="units=dB"):
        attenuate(-12, optical_depth=1)


def test_the_water_cloud_model_by_fuse_matches_the_built_in_ones():
    @propagate.fuse
    def water_cloud(soil, lai, theta, a=0.1, b=0.15):
        cosine = np.cos(np.radians(theta))
        two_way = np.exp(-2 * b * lai / cosine)
        return a * lai * cosine * (1 - two_way) + two_way * soil

    lai = DEPTH * 5
    canopy = 0.1 * lai * np.cos(np.radians(ANGLE))
    assert_close(
        water_cloud(0.05, lai, ANGLE),
        attenuate(0.05, 0.15, lai, background=canopy, angle=(ANGLE, "deg")),
    )


def test_units_that_come_with_the_data_count_where_they_change_the_answer():
    level = xr.DataArray([20.0], attrs={"units": "dB re 1 uPa"})
    assert_close(attenuate(level, optical_depth=0.5).values, [20 - 10 / np.log(10)])
    with pytest.raises(PropagateError, match="units=1"):
        transmittance(optical_depth=level)


def test_a_mass_extinction_is_refused_with_advice_that_gives_the_right_value():
    column = np.array([20.0])
    with pytest.raises(PropagateError, match="give both with no unit, or with units=1"):
        transmittance("0.01 m2/kg", (column, "kg/m2"))
    assert_close(transmittance(0.01, (column, "1")), np.exp(-0.02 * column))


@pytest.mark.parametrize("unit", ["sqrt(m2/m2)", "Sqrt(m2/m2)"])
def test_an_amplitude_is_known_in_any_letter_case(unit):
    assert_close(attenuate((np.ones(1), unit), optical_depth=1, passes=1), [np.exp(-0.5)])
