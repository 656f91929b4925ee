import numpy as np
import pytest

from benchmarks.accuracy import arctan2_error, power_error, ulp_error, worst_error
from propagate.numerics.functions import FUNCTIONS
from propagate_kernels.graph import F32, Expr, argument
from propagate_kernels.tracing import Traced
from tests.kernels.graphs import EDGES, exp, run
from tests.support import assert_same_bits

# As docs/accuracy.md promises them. Written out, so that loosening the verifier's table fails here.
ULP_BOUNDS = {"exp": 1, "expm1": 2, "log": 1, "log10": 1, "power": 2, "sin": 2, "cos": 2, "tan": 4}
ULP_BOUNDS |= {"arcsin": 1, "arccos": 1, "arctan": 1, "arctan2": 1}


def test_the_verifier_allows_these_bounds_and_no_more():
    assert {name: row.ulps for name, row in FUNCTIONS.items() if row.ulps} == ULP_BOUNDS


@pytest.mark.parametrize("name", [name for name in ULP_BOUNDS if FUNCTIONS[name].arity == 1])
def test_each_function_is_within_its_bound_on_a_sample_of_all_floats(name):
    # Rounding alone nears 0.5, so less than 0.4 means that nothing was measured.
    assert 0.4 < worst_error(name, stride=1021) <= ULP_BOUNDS[name]


def test_power_is_within_its_bound():
    assert 0.4 < power_error(2**20) <= ULP_BOUNDS["power"]


def test_arctan2_is_within_its_bound():
    assert 0.4 < arctan2_error(2**20) <= ULP_BOUNDS["arctan2"]


@pytest.mark.parametrize("name", ["arctan2", "floor_divide", "remainder"])
def test_zeros_signs_and_infinities_follow_numpy(name):
    values = np.concatenate([EDGES, np.array([2, -2, 3, -3, 0.5, -0.5, 360, 2**24], "f4")])
    x, y = np.meshgrid(values, values)
    got = run(getattr(np, name)(Traced(argument(x)), Traced(argument(y))).node, x.shape)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(float), y.astype(float))
        if name == "remainder":
            exact[abs(x // y.astype(float)) > 2**28] = np.nan
    assert ulp_error(got, exact).max() <= (0.51 if name == "arctan2" else 0.5)
    assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all()


def test_floor_is_exact_on_a_sample_of_all_floats():
    x = np.arange(0, 2**32, 1021, "u4").view("f4")
    with np.errstate(invalid="ignore"):
        assert_same_bits(run(np.floor(Traced(argument(x))).node, x.shape), np.floor(x))


def test_the_remainder_and_the_quotient_are_correctly_rounded():
    random = np.random.default_rng(0)
    y = np.exp2(random.uniform(-30, 30, 10**6)).astype("f4")
    near_a_step = np.rint(np.exp2(random.uniform(0, 27, y.size))) * random.choice([-1, 1], y.size)
    x = (y * (near_a_step + random.choice([0, 0.3], y.size))).astype("f4")
    for function in (np.remainder, np.floor_divide):
        got = run(function(Traced(argument(x)), Traced(argument(y))).node, x.shape)
        assert_same_bits(got, function(x.astype(float), y.astype(float)).astype("f4"))


def test_the_error_measure_sees_wrong_values():
    exact = np.array([1.0, 1e-44, np.inf, np.nan, 1.0])
    wrong = np.array([1 + 2.0**-22, 0, 3e38, 1.0, np.nan], "f4")
    assert (ulp_error(wrong, exact) >= 2).all()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log10"])
def test_edge_values_follow_ieee(name):
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(EDGES.astype(float))
    result = run(Expr(name, F32, (argument(EDGES),)), EDGES.shape)
    assert ulp_error(result, exact).max() <= ULP_BOUNDS[name]


def test_power_follows_c_for_zeros_negatives_and_infinities():
    values = np.concatenate([EDGES, np.array([2, -2, 3, -3, 0.5, -0.5], "f4")])
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        exact = x.astype(float) ** y
    assert ulp_error(run(Expr("power", F32, (argument(x), argument(y))), x.shape), exact).max() <= 2


def test_an_angle_too_large_to_resolve_is_nan():
    x = np.array([2.0**20, 2.0**20 + 1, np.inf], "f4")
    assert np.isnan(run(Expr("sin", F32, (argument(x),)), x.shape)).tolist() == [False, True, True]


def test_a_float64_exponent_loses_nothing_to_its_size():
    x = np.random.default_rng(0).uniform(-103, 88, 100_000)
    assert ulp_error(run(exp(argument(x)), x.shape), np.exp(x)).max() <= ULP_BOUNDS["exp"] + 1
