"""Planted faults fail verification, and correct results pass it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError, VerificationError, calc, transmittance, verify
from propagate.engine import reference
from propagate.engine.program import Program
from propagate.ops.formula.user import calc_model
from tests.support import SCENE, command, listing, packed_scene, write


def plant_in_inputs(monkeypatch, change):
    real = Program.compute
    monkeypatch.setattr(
        Program, "compute", lambda self, blocks, *rest: real(self, change(blocks), *rest)
    )


def plant_in_result(monkeypatch, change):
    real = Program.compute

    def faulty(*args):
        computed = real(*args)
        change(computed.arrays[-1])
        return computed

    monkeypatch.setattr(Program, "compute", faulty)


def with_encoding(block, **changes):
    return replace(block, encoding=replace(block.encoding, **changes))


INPUT_FAULTS = {
    "wrong scale": lambda b: b | {"path": with_encoding(b["path"], scale=0.2001)},
    "lost mask": lambda b: b | {"path": with_encoding(b["path"], masked=())},
    "extra mask": lambda b: b | {"path": with_encoding(b["path"], masked=((240, 255),))},
    "swapped operands": lambda b: {
        "kappa": replace(b["kappa"], codes=b["path"].codes.astype("u2")),
        "path": replace(b["path"], codes=b["kappa"].codes),
    },
}


@pytest.mark.parametrize("options", ["", "--verify full", "-t uint16"])
@pytest.mark.parametrize("fault", INPUT_FAULTS)
def test_a_fault_in_decoding_exits_3_and_publishes_nothing(monkeypatch, fault, options):
    packed_scene()
    plant_in_inputs(monkeypatch, INPUT_FAULTS[fault])
    assert "The worst is at" in command(f"{SCENE} {options} -o t.tif --report r.json", 3)
    assert listing() == ["kappa.tif", "path.tif", "r.json"]
    assert json.loads(Path("r.json").read_text())["verification"]["status"] == "failed"


@pytest.mark.parametrize("filling", [0, np.nan, 0.5])
def test_one_unwritten_chunk_fails_even_a_sample(monkeypatch, filling):
    packed_scene((600, 1100))
    plant_in_result(monkeypatch, lambda array: array.shape == (88, 76) and array.fill(filling))
    with pytest.raises(VerificationError):
        propagate.save(transmittance("kappa.tif", "path.tif"), "t.tif", chunks=512)


def one_pixel_off(array):
    array.flat[array.size // 3] *= 1 + 1e-4


@pytest.mark.parametrize("tau", [1e-3, 1, 10])
def test_one_pixel_off_by_1e_4_is_named_with_its_inputs(monkeypatch, tau):
    write("path.tif", np.full((30, 40), tau, "f4"))
    Path("t.tif").write_text("an earlier output")
    plant_in_result(monkeypatch, one_pixel_off)
    message = command(
        "transmittance --kappa 0.5 --path path.tif --verify full -o t.tif --overwrite", 3
    )
    assert "failed at 1 pixels. The worst is at y=10, x=0" in message
    assert f"kappa = 0.5; path = {np.float32(tau):.9g}" in message
    assert Path("t.tif").read_text() == "an earlier output"


RANDOM = np.random.default_rng(0)
STACK = RANDOM.uniform(0.5, 2, (3, 20, 30)).astype("f4")
PATH = {"kappa": "0.3 dB/m", "path": (STACK * 9, "m"), "angle": (STACK * 30, "deg")}
SIGNAL = {"signal": (-5 * STACK, "dB"), "background": "-25 dB"}
MODELS = {
    "absorptance": (transmittance, PATH | {"quantity": "absorptance"}),
    "loss": (transmittance, PATH | {"quantity": "loss-db", "return_angle": "1 rad"}),
    "slope": (
        transmittance,
        PATH | {"slope": (STACK * 9, "deg"), "aspect": (STACK * 3, "rad"), "azimuth": "80 deg"},
    ),
    "low sun": (
        transmittance,
        {"optical_depth": 0.1, "angle": (STACK * 44, "deg"), "air_mass": "kasten-young"},
    ),
    "water": (transmittance, PATH | {"refractive_index": STACK + 0.5}),
    "invert": (propagate.invert, {"transmittance": STACK / 3, "path": (STACK, "m")}),
    "attenuate": (propagate.attenuate, PATH | SIGNAL),
    "correct": (propagate.correct, PATH | {"signal": STACK, "background": 0.1}),
    "arrhenius": (
        propagate.boltzmann,
        {"energy": "200 kJ/mol", "temperature": (STACK * 20, "degC"), "prefactor": 1e13},
    ),
    "normalize": (propagate.boltzmann, {"energy": STACK + 1e4, "beta": 1, "normalize": "band"}),
    "column": (propagate.column, {"kappa": STACK, "thickness": "[1, 0.5, 0.2]"}),
    "profile": (propagate.column, {"kappa": STACK, "thickness": 0.3, "cumulative": True}),
    "fuse": (propagate.fuse(lambda x: np.where(x > 1, x**1.5, np.sin(x))), {"x": STACK}),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model_passes_and_then_fails_with_a_planted_1e_4(monkeypatch, name):
    model, operands = MODELS[name]
    report = verify(model, **operands)
    assert (report.passed, report.verification.checked) == (True, report.pixels)
    plant_in_result(monkeypatch, one_pixel_off)
    assert verify(model, **operands).verification.failed == 1


def test_a_fault_in_the_sigma_publishes_neither_output(monkeypatch):
    packed_scene()
    plant_in_result(monkeypatch, lambda array: array.fill(1))
    command(f"{SCENE} -o t.tif --sigma path=1 --sigma-output s.tif", 3)
    assert listing() == ["kappa.tif", "path.tif"]


def test_correct_results_pass_up_to_tau_120_and_through_overflow():
    path = np.linspace(-120, 120, 400_001)
    report = verify(
        transmittance, kappa=np.full(path.shape, 0.37), path=path / 0.74, dtype="float32"
    )
    assert (report.passed, report.verification.failed) == (True, 0)
    assert report.verification.inconclusive < 20
    assert 1e-6 < report.verification.max_rel_error < 5e-5
    assert report.counts["infinite"] == (path < -88.7229).sum()


def check(formula, **operands):
    def function(**values):
        return None

    function.model = calc_model(formula, operands)
    return verify(function, dtype="float32", **operands)


def test_cancellation_is_inconclusive_and_said_so_but_is_no_failure():
    report = check("(1 - exp(-x)) / x", x=np.geomspace(1e-6, 10, 5000))
    assert report.passed
    assert report.verification.inconclusive > 1000
    assert report.verification.checked + report.verification.inconclusive == 5000
    assert any("inconclusive" in text for text in report.warnings)


@pytest.mark.parametrize("comparison", ["<", "<=", ">", ">=", "==", "!="])
def test_a_threshold_that_equals_a_stored_value_raises_no_alarm(comparison):
    opened = propagate.open(
        write("a.tif", np.arange(255, dtype="u1")[None], edit={"scales": [0.1]})
    )
    doubts = 0
    for code in range(0, 255, 3):
        found = verify(
            calc(f"where(v {comparison} t, nan, v + 1)", v=opened, t=code / 10)
        ).verification
        assert found.failed == 0
        doubts += found.inconclusive
    assert doubts > 0 or comparison in ("<", ">=")


def test_with_more_pixels_inconclusive_than_checked_nothing_has_passed():
    x = np.array([0, 0, 0.3, 0.6, 0.9])
    assert check("(x + 1e8) - 1e8", x=x[:4]).passed
    verification = check("(x + 1e8) - 1e8", x=x).verification
    assert (verification.status, verification.checked, verification.inconclusive) == (
        "unverified",
        2,
        3,
    )


@pytest.mark.parametrize(
    "formula",
    [
        "1/x",
        "x/x",
        "2 - 3*(1/x)",
        "abs(-1/x)",
        "x**-2",
        "log(x)",
        "1//x",
        "1%x",
        "where(x<1, 1/x, 0)",
    ],
)
def test_a_number_where_exact_arithmetic_has_none_fails(monkeypatch, formula):
    x = np.array([0.0, 2, 4])
    assert check(formula, x=x).verification.failed == 0
    plant_in_result(monkeypatch, lambda array: array.put(0, 42))
    assert check(formula, x=x).verification.failed == 1


def test_the_root_of_minus_infinity_raises_no_alarm():
    assert check("x**0.5", x=np.array([4, 9, -np.inf])).passed


def test_a_wrong_branch_away_from_the_threshold_is_caught(monkeypatch):
    plant_in_result(monkeypatch, lambda array: array.put(4, 2))
    assert check("where(x > 5, 2, 1)", x=np.arange(9)).verification.failed == 1


LEAVES = st.sampled_from(["x", "y", "x", "y", "0", "0.1", "1", "2", "-3", "1e20"])
UNARY = [
    "-({})",
    "abs({})",
    "sqrt({})",
    "exp({})",
    "expm1({})",
    "log({})",
    "log10({})",
    "sin({})",
    "cos({})",
    "tan({})",
    "radians({})",
    "floor({})",
    "arcsin({})",
    "arccos({})",
    "arctan({})",
]
BINARY = [
    "({}+{})",
    "({}-{})",
    "({}*{})",
    "({}/{})",
    "({})**({})",
    "({}%{})",
    "({}//{})",
    "arctan2({},{})",
    "minimum({},{})",
    "maximum({},{})",
    "({}<{})",
    "({}=={})",
]
FORMULAS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds(str.format, st.sampled_from(UNARY), inner)
        | st.builds(str.format, st.sampled_from(BINARY), inner, inner)
        | st.builds("where({}>={},{},{})".format, inner, inner, inner, inner)
    ),
    max_leaves=6,
)
AWKWARD = np.array(
    [
        0,
        1e-44,
        1e-30,
        1e-8,
        0.1,
        0.5,
        1,
        1 + 1e-9,
        np.pi / 2,
        2,
        3,
        np.pi,
        88.7,
        104,
        2e6,
        3e38,
        1e300,
        np.inf,
    ]
)
AWKWARD = np.concatenate([AWKWARD, -AWKWARD, RANDOM.normal(0, 3, 10)])


@settings(max_examples=500)
@given(FORMULAS)
def test_no_formula_raises_a_false_alarm(formula):
    values = dict(zip("xy", np.meshgrid(AWKWARD, AWKWARD), strict=True))
    used = {
        name: array
        for name, array in values.items()
        if name in formula.replace("exp", "").replace("max", "")
    }
    try:
        report = check(formula, **used)
    except PropagateError as error:
        assert "too large for float32" in str(error)  # noqa: PT017
    else:
        assert report.verification.failed == 0, report.verification


def test_with_no_finite_pixel_the_status_is_unverified_and_said_aloud():
    write("a.tif", np.full((9, 9), np.nan, "f4"))
    printed = command("transmittance --kappa 1 --path a.tif -o t.tif -q")
    assert "unverified" in printed
    assert "every pixel of the result is nodata" in printed
    assert not verify(transmittance(1, "a.tif")).passed


def test_a_sample_finds_the_only_valid_pixel():
    data = np.full((300, 50), np.nan, "f4")
    data[123, 7] = 1
    assert propagate.save(transmittance(1, write("a.tif", data)), "t.tif").verification.checked == 1


def test_a_sample_is_cut_before_it_is_decoded(monkeypatch):
    packed_scene((1024, 200))
    sizes, real = [], reference.decode
    monkeypatch.setattr(
        reference, "decode", lambda block: sizes.append(block.codes.size) or real(block)
    )
    assert propagate.save(transmittance("kappa.tif", "path.tif"), "t.tif").passed
    assert 0 < sum(sizes) < 2 * 1024 * 200 / 50


@pytest.mark.parametrize(
    "options", ["--backend reference", "--backend reference -t float64", "--verify off"]
)
def test_the_reference_never_verifies_itself(options):
    packed_scene()
    assert "unverified" in command(f"{SCENE} {options} -o t.tif")
    assert ("unverified" in command("verify t.tif")) == (options != "--verify off")


def test_only_a_result_as_its_model_returned_it_can_be_verified():
    packed_scene()
    result = transmittance("kappa.tif", "path.tif")
    edited = result.copy()
    edited[0, 0] = 5
    for other in (
        edited,
        result * 1,
        result.roll(x=1),
        result.compute(),
        propagate.open("path.tif"),
        np.ones(3),
    ):
        with pytest.raises(PropagateError, match=r"verify.model"):
            verify(other)
    assert verify(result).passed
    with pytest.warns(propagate.PropagateWarning, match="cannot be verified"):
        assert propagate.save(edited, "t.tif").verification.status == "unverified"
    assert "the result was an array" in command("verify t.tif", 1)
    propagate.save(np.ones((2, 2)), "plain.tif")
    assert "no recipe" in command("verify plain.tif", 1)
