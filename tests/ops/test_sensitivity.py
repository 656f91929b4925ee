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
    noise = np.random.default_rng(1).normal(size=(3, 400_000, 1))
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
        (np.exp, {"x": 1}, {"x": 1}, "expected a model"),
    ],
)
def test_what_has_no_uncertainty_is_refused(model, sigmas, arguments, words):
    with pytest.raises(PropagateError, match=words):
        uncertainty(model, sigmas, **arguments)


# Through chains


def scene_chain(height, kappa=0.15, backend="auto"):
    t = transmittance(kappa, height, angle="35 deg", backend=backend)
    background = propagate.calc("0.1*lai", lai=height, backend=backend)
    return propagate.calc("10*log10(0.05*t + b*(1 - t))", t=t, b=background, backend=backend)


@pytest.fixture
def height():
    return propagate.open(write("h.tif", np.random.default_rng(1).uniform(1, 5, (6, 7))))


def test_the_gradient_of_a_result_follows_every_use_of_the_operand(height):
    above, below = (scene_chain(height + h, backend="reference").values for h in (1e-6, -1e-6))
    for name in ("path", "lai", "t.path"):
        slope = gradient(scene_chain(height), name)
        assert_close(slope.values, (above - below) / 2e-6, 1e-4)
    assert propagate.save(slope, "g.tif", verify="full").passed
    assert propagate.verify("g.tif").passed
    assert_close(gradient(scene_chain(height)[1:, ::2], "path").values, slope.values[1:, ::2])


def test_a_result_gives_what_its_model_and_operands_give(height):
    operands = {"kappa": height, "path": height}
    for derive, by in ((gradient, "path"), (uncertainty, {"kappa": 0.1, "path": 0.2})):
        usual = derive(transmittance, by, **operands).values
        assert_close(derive(transmittance(**operands), by).values, usual, 0)
    assert_close(
        gradient(transmittance(**operands), "path"), -2 * height * np.exp(-2 * height**2), 2e-5
    )


def test_a_result_on_unchunked_data_has_a_gradient_through_its_chain(height):
    expected = gradient(scene_chain(height), "path").values
    assert_close(gradient(scene_chain(height.compute()), "path").values, expected)


def test_the_sigma_of_a_chain_matches_a_monte_carlo_run():
    noise = np.random.default_rng(1).normal(size=(2, 400_000))
    runs = scene_chain(3 + 0.03 * noise[0], 0.15 + 0.002 * noise[1])
    result = scene_chain(write("h.tif", np.full((1, 1), 3.0)))
    sigma = uncertainty(result, {"path": 0.03, "kappa": 0.002})
    assert_close(sigma.values, [[runs.std(dtype=float)]], 0.01)


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("sigma", [0.002, [0.001, 0.004, 0.002]])
def test_an_operands_error_is_shared_by_all_its_layers(sigma, cumulative):
    kappa = np.array([0.1, 0.3, 0.2])
    options = {"thickness": "[1, 2, 3]", "quantity": "loss-db", "cumulative": cumulative}
    runs = propagate.column(
        kappa[:, None] + np.reshape(sigma, (-1, 1)) * np.random.default_rng(1).normal(size=200_000),
        **options,
    )
    result = propagate.column(write("k.tif", kappa.reshape(3, 1, 1)), **options)
    found = uncertainty(result, {"kappa": sigma})
    assert_close(found.values.squeeze(), runs.std(-1, dtype=float), 0.01)
    assert propagate.save(found, "s.tif", verify="full").passed
    assert propagate.verify("s.tif").passed


@pytest.mark.parametrize(
    ("model", "by", "operands"),
    [
        (
            propagate.column,
            "thickness",
            {"kappa": "[0.1, 0.2]", "thickness": 1.5, "cumulative": True},
        ),
        (propagate.column, "kappa", {"kappa": 0.2, "thickness": "[1, 2]"}),
        (boltzmann, "beta", {"energy": "[1, 2, 4]", "beta": 0.5, "normalize": "band"}),
    ],
)
def test_gradients_along_layers(model, by, operands):
    above, below = (
        model(**operands | {by: operands[by] + h}, backend="reference") for h in (1e-6, -1e-6)
    )
    assert_close(gradient(model, by, **operands), (above - below) / 2e-6, 1e-5)


def test_sigma_on_the_command_line_follows_formulas_and_takes_names(height):
    line = (
        "attenuate --signal 0.05 --kappa 0.15 --angle 35deg --let v=h.tif --let a=0.1 --path =v "
        "--background '=a*v*cos(radians(angle))' --overwrite -o o.tif --sigma-output s.tif"
    )

    def exact(v=0.0, a=0.0, angle=0.0):
        cosine, lai = np.cos(np.radians(35 + angle)), height.values + v
        t = np.exp(-0.3 * lai / cosine)
        return 0.05 * t + (0.1 + a) * lai * cosine * (1 - t)

    for name, moved in (
        ("path", "v"),
        ("v", "v"),
        ("a", "a"),
        ("background.a", "a"),
        ("angle", "angle"),
    ):
        command(f"{line} --sigma {name}=0.01")
        slope = (exact(**{moved: 1e-6}) - exact(**{moved: -1e-6})) / 2e-6
        np.testing.assert_allclose(read("s.tif"), abs(slope) * 0.01, rtol=1e-4, atol=1e-9)
        assert propagate.verify("s.tif").passed
    assert "one quantity" in command(f"{line} --sigma path=1 --sigma background.v=1", 1)


def test_a_name_that_means_two_operands_is_refused_with_the_choice(height):
    result = propagate.calc("a*b", a=transmittance(0.1, height), b=transmittance(0.2, height))
    with pytest.raises(PropagateError, match=r"Choose: a.kappa, b.kappa"):
        gradient(result, "kappa")
    assert_close(gradient(result, "b.kappa"), -2 * height * np.exp(-0.6 * height), 1e-5)
    with pytest.raises(PropagateError, match="has not been changed"):
        gradient(result * 2, "path")
    with pytest.raises(PropagateError, match="no derivative is taken"):
        gradient(gradient(result, "path"), "path")
