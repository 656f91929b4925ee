"""Every row of the table has a kernel, a derivative, and its place in the parser and the help.

`test_interval.py` holds each to an interval rule, and `tests/kernels/` to its bound.
"""

import re

import numpy as np
import pytest

import propagate
from propagate.numerics.functions import BY_ANY_NAME, FUNCTIONS
from propagate_kernels import elementary
from tests.numerics.test_interval import formula_of
from tests.support import ROOT, assert_close, assert_same_bits, command

RANDOM = np.random.default_rng(0)
OPERANDS = {name: RANDOM.uniform(0.2, 1.4, 500).astype("f4") for name in "xyz"}
WRITTEN = [name for name, row in FUNCTIONS.items() if row.written]


def operands_of(name):
    if name in ("arcsin", "arccos"):
        return {"x": OPERANDS["x"] - 0.5}
    return dict(list(OPERANDS.items())[: FUNCTIONS[name].arity])


def exact(name, operands):
    return formula_of(name)(*(array.astype(float) for array in operands.values()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_kernel_gives_numpys_value(name):
    operands = operands_of(name)
    assert_close(propagate.fuse(formula_of(name))(**operands), exact(name, operands), rtol=5e-7)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_derivative_by_each_operand_is_the_slope(name):
    operands = {key: array.astype(float) for key, array in operands_of(name).items()}
    for key, array in operands.items():
        above, below = (exact(name, operands | {key: array + step}) for step in (1e-7, -1e-7))
        found = propagate.gradient(propagate.fuse(formula_of(name)), key, **operands)
        np.testing.assert_allclose(found, (above - below) / 2e-7, rtol=1e-5, atol=1e-6)


def test_whatever_the_kernels_approximate_has_a_bound():
    assert {name for name, row in FUNCTIONS.items() if row.ulps} == set(elementary.FUNCTIONS)


@pytest.mark.parametrize("alias", sorted(BY_ANY_NAME.keys() - FUNCTIONS.keys()))
def test_an_alias_is_computed_differentiated_and_bounded_as_its_function(alias):
    row = BY_ANY_NAME[alias]

    def model(function):
        if row.gives_condition:
            return propagate.fuse(
                lambda x: np.where(function(*[x > 1, x < 1.2][: row.arity]), x, 0)
            )
        return propagate.fuse(lambda x: (function(x) + 1e4) - 1e4)  # needs its interval

    mine, usual, x = model(getattr(np, alias)), model(getattr(np, row.name)), OPERANDS["x"]
    assert_same_bits(mine(x), usual(x))
    assert_same_bits(propagate.gradient(mine, "x", x=x), propagate.gradient(usual, "x", x=x))
    assert propagate.verify(mine, x=x).verification == propagate.verify(usual, x=x).verification


@pytest.mark.parametrize("name", WRITTEN)
def test_a_text_formula_means_that_function(name):
    row, operands = FUNCTIONS[name], operands_of(name)
    terms, arrays = list(operands), list(operands.values())
    if name.startswith("logical"):
        terms, arrays = [f"({term} > 1)" for term in terms], [array > 1 for array in arrays]
    if row.written.isidentifier():
        text = f"{row.written}({', '.join(terms)})"
    else:
        text = row.written.join(terms) if row.arity == 2 else row.written + terms[0]
    expected = getattr(np, name)(*(array.astype(float) for array in arrays))
    assert_close(propagate.calc(text, **operands), expected.astype(float), rtol=5e-7)


def test_the_help_the_manual_and_the_error_list_every_function():
    with pytest.raises(propagate.PropagateError) as error:
        propagate.fuse(lambda x: np.cbrt(x))(OPERANDS["x"])
    manual = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for text in (command("calc --help"), propagate.calc.__doc__, str(error.value), manual):
        assert {FUNCTIONS[name].written for name in WRITTEN} <= set(re.split(r"[\s,.`]+", text))
