import math

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError, calc, fuse
from propagate_kernels.calls import KernelCache
from propagate_kernels.cpu import compiler
from tests.support import assert_close, command, listing, packed_scene, read

X, Y = np.random.default_rng(0).uniform(0.5, 3, (2, 300)).astype("f4")
x, y = X.astype(float), Y.astype(float)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-x + 2 * y / 3 + 9", -x + 2 * y / 3 + 9),
        ("x ** y + x ** 2 + 2 ** -y", x**y + x**2 + 2**-y),
        ("where((x > 1) & ~(y >= 2) | (x == y), x, -y)", np.where((x > 1) & ~(y >= 2), x, -y)),
        ("(1 < x <= 2) + (y != 1 and not y < 2)", ((x > 1) & (x <= 2)) * 1.0 + (y >= 2)),
        (
            "minimum(x, y) * maximum(x, 1) * clip(y, 1, 2)",
            np.minimum(x, y) * np.maximum(x, 1) * np.clip(y, 1, 2),
        ),
        (
            "sqrt(abs(-x)) * expm1(y) * log(x + 2) * log10(y + 9)",
            np.sqrt(x) * np.expm1(y) * np.log(x + 2) * np.log10(y + 9),
        ),
        (
            "sin(x) * cos(y) * tan(radians(x)) * pi",
            np.sin(x) * np.cos(y) * np.tan(np.radians(x)) * np.pi,
        ),
    ],
)
def test_calc_means_what_numpy_means(formula, expected):
    assert_close(calc(formula, x=X, y=Y), expected)


def test_nodata_in_any_input_is_nodata_also_through_where():
    gap = np.array([1, np.nan])
    for backend in ("cpu", "reference"):
        assert_close(calc("where(a > 0, 5, b)", a=np.ones(2), b=gap, backend=backend), [5, np.nan])
        assert_close(calc("b > 0", b=gap, backend=backend), [1, np.nan])


def test_a_fused_function_takes_files_calls_others_and_gives_several_results():
    @fuse
    def depth(kappa, path):
        return 2 * kappa * path

    @fuse(units="1", long_name="split")
    def split(kappa, path):
        return np.exp(-depth(kappa, path)), -np.expm1(-depth(kappa, path))

    expected = packed_scene()
    through, lost = split("kappa.tif", path=propagate.open("path.tif"))
    assert_close(through.values, expected)
    assert (lost.units, propagate.save(lost, "lost.tif").passed) == ("1", True)
    assert "only Python can rebuild" in command("verify lost.tif", 1)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.cbrt(x), "cbrt"),
        (lambda x: x ^ 2, "xor"),
        (lambda x: np.sum(x), "sum"),
        (lambda x: x.mean(), "mean"),
        (lambda x: x[0], "indexing"),
        (lambda x: None, "the value None"),
        (lambda x: (x > 1) - (x > 2), "comparisons alone"),
        (lambda x: math.exp(x), "np.exp, not math.exp"),
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: x * X, "not one of the formula's arguments"),
        (lambda x: x * 1e50, "too large for float32"),
        (lambda x: propagate.verify(propagate.transmittance, optical_depth=x), "inside a formula"),
    ],
)
def test_what_fuse_does_not_support_is_named_before_anything_is_read(function, words):
    packed_scene()
    with pytest.raises(PropagateError, match=words):
        fuse(function)("path.tif")


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("__import__('os').mkdir('made')", "not supported"),
        ("open('made', x)", "unknown function 'open'"),
        ("x.real", "not supported"),
        ("x[0]", "not supported"),
        ("np.exp(x)", "not np.exp"),
        ("x ^ 2", r"\*\*"),
        ("x if x else 0", "where"),
        ("0,5 * x", "decimal point"),
        ("x > 1 & x < 2", "parentheses"),
        ("epx(x)", "Did you mean 'exp'"),
        ("tanh(x)", "unknown function 'tanh'. There are"),
        ("exp(x, x)", "takes 1"),
        ("x + z", "z=FILE"),
        ("2", "does not use x"),
        ("x +", "cannot read"),
        ("x" + " + 1" * 600, "limit is 2,000"),
        ("-" * 101 + "x", "100 levels"),
        ("(" * 900 + "x" + ")" * 900, "cannot read"),
    ],
)
def test_calc_refuses_what_is_not_on_its_list(formula, words):
    with pytest.raises(PropagateError, match=words):
        calc(formula, x=X)
    assert listing() == []


def test_a_users_names_never_reach_generated_code(monkeypatch):
    sources, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compiled", KernelCache())
    monkeypatch.setattr(
        compiler, "_compile", lambda ir, optimised: sources.append(ir) or real(ir, optimised)
    )
    assert_close(calc("my_name * ℓ", my_name=X, **{"ℓ": Y}), x * y)
    assert len(sources) == 1
    assert "my_name" not in sources[0]


def test_a_number_with_a_unit_is_refused_since_nothing_would_convert_it():
    with pytest.raises(PropagateError, match="converts no units"):
        calc("cos(a) * x", a="35 deg", x=X)


def test_the_command_takes_a_formula_that_starts_with_a_minus():
    expected = packed_scene()
    command("calc '-exp(-2*k*h)' k=kappa.tif h=path.tif -o t.tif")
    assert_close(read("t.tif"), -expected)
    command("verify t.tif")
    assert "NAME=OPERAND" in command("calc x path.tif -o u.tif", 2)


TOKENS = [
    "x",
    "1",
    "1e999",
    "(",
    ")",
    "exp",
    "where",
    ",",
    "+",
    "-",
    "**",
    "<",
    "&",
    "~",
    " ",
    "'",
    ".",
    "True",
]


@settings(max_examples=500)
@given(st.text(max_size=20) | st.lists(st.sampled_from(TOKENS), max_size=10).map("".join))
def test_any_text_is_a_formula_or_a_propagate_error(text):
    try:
        result = calc(text, x=X, backend="reference")
    except PropagateError:
        return
    assert result.shape == X.shape


def test_a_lazy_result_keeps_the_values_that_its_function_saw():
    settings, results = {}, []
    scaled = fuse(lambda v: v * settings["factor"])
    for settings["factor"] in (1, 2):
        results.append(scaled(da.ones(3)))
    assert [float(result[0]) for result in results] == [1, 2]


def test_the_reference_back_end_takes_no_formula_that_would_depend_on_the_chunks():
    with pytest.raises(PropagateError, match="mean"):
        fuse(lambda v: v - np.mean(v))(X, backend="reference")
    with pytest.raises(PropagateError, match="missing a required argument"):
        fuse(lambda v: v)()
