import numpy as np
import pytest

import propagate
from propagate import (
    PropagateError,
    attenuate,
    boltzmann,
    correct,
    gradient,
    transmittance,
    uncertainty,
)
from tests.support import assert_close, command, packed_scene, read, write

RANDOM = np.random.default_rng(0)


def between(low, high):
    return RANDOM.uniform(low, high, 200).astype("f4").astype(float)


@propagate.fuse
def medley(x, y):
    smooth = x**y + np.log(x) * np.sqrt(y) + np.log10(x * y) + np.tan(x / 4) + np.expm1(x + y)
    return (
        smooth + np.sin(x) * np.cos(y) + np.where(x > y, abs(-x), np.clip(y, 1, 1.5)) + np.square(y)
    )


SLANT = {
    "kappa": (between(50, 200), "dB/km"),
    "path": (between(5, 20), "m"),
    "angle": (between(1, 60), "deg"),
}
SIGNAL = {"signal": (between(-12, -5), "dB"), "background": (between(-30, -25), "dB")}
CALLS = [
    (transmittance, SLANT | {"return_angle": (between(0.2, 1), "rad")}),
    (attenuate, SLANT | SIGNAL),
    (correct, SLANT | SIGNAL),
    (
        boltzmann,
        {
            "energy": (between(40, 90), "kJ/mol"),
            "temperature": (between(0, 15), "degC"),
            "reference_temperature": (between(20, 25), "degC"),
            "prefactor": (between(1, 2), "1"),
        },
    ),
    (medley, {"x": (between(0.5, 2), "1"), "y": (between(0.5, 2), "1")}),
]


@pytest.mark.parametrize(
    ("model", "operands", "by"), [(m, o, name) for m, o in CALLS for name in o]
)
def test_gradients_match_float64_differences_per_unit_as_given(model, operands, by):
    values, unit = operands[by]
    step = 1e-5 * np.maximum(abs(values), 1)
    above, below = (
        model(**operands | {by: (values + h, unit)}, backend="reference") for h in (step, -step)
    )
    assert_close(gradient(model, by, **operands), (above - below) / (2 * step), 2e-5)


def test_the_slope_by_the_angle_vanishes_at_the_vertical_and_nodata_stays():
    result = gradient(
        transmittance, "angle", optical_depth=0.5, angle=([0, 1e-3, 95, np.nan], "deg")
    )
    assert_close(result, [0, -np.exp(-1) * np.radians(1e-3) * np.pi / 180, np.nan, np.nan])


def test_the_gradient_of_a_band_slice_covers_those_bands():
    write("a.tif", np.arange(1, 5, dtype="u1")[:, None, None] * np.ones((4, 2, 2), "u1"))
    result = gradient(transmittance, "path", kappa="0.1 1/m", path="a.tif,band=2:3,units=m")
    assert (result.band.values.tolist(), result.units) == ([2, 3], "1/(m)")
    assert_close(result.values[:, 0, 0], -0.2 * np.exp([-0.4, -0.6]))
    assert propagate.save(result, "g.tif").passed
    assert propagate.verify("g.tif").passed


def test_uncertainty_matches_a_monte_carlo_run():
    path = np.array([5.0, 20.0])
    noise = RANDOM.normal(size=(3, 400_000, 1))
    runs = transmittance(
        (0.3 + 0.003 * noise[0], "dB/m"),
        (path + 0.1 * noise[1], "m"),
        angle=(40 + 0.5 * noise[2], "deg"),
    )
    sigmas = {"kappa": "3 dB/km", "path": "10 cm", "angle": 0.5}
    result = uncertainty(transmittance, sigmas, kappa="0.3 dB/m", path=(path, "m"), angle="40 deg")
    assert_close(result, runs.std(0, dtype=float), 0.01)


def test_a_sigma_in_celsius_takes_no_offset():
    arguments = {"energy": "0.65 eV", "temperature": "290 K"}
    results = [
        uncertainty(boltzmann, {"temperature": sigma}, **arguments)
        for sigma in ("2 degC", "2 K", 2)
    ]
    assert results == [2 * gradient(boltzmann, "temperature", **arguments)] * 3


def test_tiny_terms_do_not_underflow_when_they_are_squared():
    result = uncertainty(
        transmittance, {"kappa": 0.03, "path": 0.04}, kappa=np.array([5.0]), path=5
    )
    assert_close(result, [10 * 0.05 * np.exp(-50)], 1e-5)


def test_the_command_writes_the_result_and_its_sigma_and_both_verify():
    expected = packed_scene()
    line = "transmittance --kappa kappa.tif --path path.tif,units=m -o t.tif --sigma path=200cm"
    assert "--sigma-output" in command(line, 1)
    assert "two outputs" in command(f"{line} --sigma-output t.tif", 1)
    command(f"{line} --sigma-output s.tif")
    assert_close(read("t.tif"), expected)
    assert_close(read("s.tif"), 2 * read("kappa.tif") * expected * 2)
    command("verify t.tif")
    command("verify s.tif")


@pytest.mark.parametrize(
    ("model", "sigmas", "arguments", "words"),
    [
        (transmittance, {"angle": 1}, {"optical_depth": 1}, "unknown operand"),
        (transmittance, {"path": "2 K"}, {"kappa": 1, "path": "3 m"}, "does not convert"),
        (transmittance, {"path": "2 m"}, {"kappa": 1, "path": 3}, "does not convert"),
        (transmittance, {}, {"optical_depth": 1}, "at least one"),
        (propagate.column, {"kappa": 1}, {"kappa": "[1, 2]", "thickness": 1}, "not for column"),
        (np.exp, {"x": 1}, {"x": 1}, "expected a model"),
    ],
)
def test_what_has_no_uncertainty_is_refused(model, sigmas, arguments, words):
    with pytest.raises(PropagateError, match=words):
        uncertainty(model, sigmas, **arguments)
