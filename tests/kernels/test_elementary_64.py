"""The float64 functions against mpmath, and against NumPy where they are exact."""

import numpy as np
import pytest

from benchmarks.accuracy_64 import arguments, computed, worst_error
from propagate import calc
from propagate.numerics.functions import FUNCTIONS
from tests.support import assert_same_bits

# As docs/accuracy.md promises them. Written out, so that loosening the verifier's table fails here.
NAMES = "exp expm1 log log10 power sin cos arcsin arccos arctan arctan2"
ULP_BOUNDS = dict.fromkeys(NAMES.split(), 2) | {"tan": 4}
SIZES = np.array(
    [0, 5e-324, 2.0**-1022, 0.1, 0.5, 1, 2, 3, 709.9, 800, 2.0**53 + 2, 1.7e308, np.inf]
)
EDGES = np.concatenate([SIZES, -SIZES, [np.nan]])


def test_the_verifier_allows_these_bounds_and_no_more():
    assert {name: row.ulps_64 for name, row in FUNCTIONS.items() if row.ulps} == ULP_BOUNDS


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_each_function_is_within_its_bound_on_random_and_hard_arguments(name):
    assert 0.4 < worst_error(name, 1500) <= ULP_BOUNDS[name]


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_zeros_infinities_and_overflow_follow_numpy(name):
    operands = np.meshgrid(*[EDGES] * FUNCTIONS[name].arity)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*operands)
    if name in ("sin", "cos", "tan"):
        exact[abs(operands[0]) > 2**40] = np.nan
    np.testing.assert_allclose(computed(name, *operands), exact, rtol=1e-15, atol=5e-324)


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_the_gpu_gives_the_cpus_bits(cupy, name):
    edges = np.meshgrid(*[EDGES] * FUNCTIONS[name].arity)
    operands = [np.append(*pair) for pair in zip(arguments(name, 300), edges, strict=True)]
    on_gpu = computed(name, *map(cupy.asarray, operands), backend="cuda")
    assert_same_bits(on_gpu, computed(name, *operands))


def test_whole_powers_and_their_logarithms_are_exact():
    k = np.arange(23.0)
    assert_same_bits(calc("10**k", k=k), np.array([float(10**n) for n in range(23)]))
    assert_same_bits(calc("log10(10**k)", k=k), k)
    assert_same_bits(calc("k**3", k=-k), -k * k * k)


@pytest.mark.parametrize("operator", ["//", "%"])
def test_quotients_and_remainders_have_numpys_bits(operator):
    values = np.append(EDGES, [0.3, 0.7, 86_400, 1.7e9 + 0.25, -1e13, 360, 2 * np.pi])
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        exact, is_within = (x // y if operator == "//" else x % y), ~(abs(x / y) > 2**50)
    found = calc(f"x {operator} y", x=x, y=y)
    assert_same_bits(found[is_within], exact[is_within])
    assert operator == "//" or np.isnan(found[~is_within]).all()
