"""Each rule's interval holds what the kernel gives, and little more.

One that is too narrow raises false alarms. One that is too wide passes errors.
"""

import itertools

import numpy as np
import pytest

import propagate
from propagate.numerics.functions import FUNCTIONS
from propagate.numerics.interval import Interval
from propagate.numerics.layers import Layers
from propagate.numerics.tape import Recorder

COUNT = 4000
SPECIAL = np.array([0, 1e-44, 1e-30, 0.5, 1, np.pi / 2, 2, 3, np.pi, 88.7, 104, 2e6, 3e38, np.inf])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL, [np.nan]]).astype("f4")

# How far an interval may reach past the exact range, in units of 2**-23 of its ends: the function's
# own bound, and one more for rounding outwards. Written out, and not taken from the verifier.
REACH = {"exp": 2, "expm1": 3, "log": 2, "log10": 2, "power": 3, "sin": 3, "cos": 3, "tan": 5}
REACH |= dict.fromkeys(("arcsin", "arccos", "arctan", "arctan2"), 2)
REACH |= {"floor": 0, "floor_divide": 1, "remainder": 1}
REACH |= {"radians": 2, "degrees": 2}  # their constants are rounded too
REACH |= dict.fromkeys(("add", "subtract", "multiply", "divide", "square", "sqrt"), 1)
REACH |= dict.fromkeys(("positive", "negative", "absolute", "minimum", "maximum", "clip"), 0)
CONDITIONS = [name for name, row in FUNCTIONS.items() if row.gives_condition]


def formula_of(name):
    function, arity = getattr(np, name), FUNCTIONS[name].arity
    as_number = (lambda x: np.where(x, 1.0, 0.0)) if name in CONDITIONS else (lambda x: x)
    if name == "isnan":  # of an operand itself, it would be warned of
        return lambda x: as_number(function(-x))
    return {
        1: lambda x: as_number(function(x)),
        2: lambda x, y: as_number(function(x, y)),
        3: lambda x, y, z: as_number(function(x, y, z)),
    }[arity]


def played(name, operands):
    (tape,) = Recorder().record(formula_of(name), operands)
    return tape.play(operands)


def interval_of(name, spans):
    names = "xyz"[: len(spans)]
    operands = [Interval(low.astype(float), high.astype(float)) for low, high in spans]
    with np.errstate(all="ignore"):
        return played(name, dict(zip(names, operands, strict=True)))


def any_spans(random):
    """Points, spans of a few floats and wide ones, over all of float32, with its edge cases."""
    low = random.choice([-1, 1], COUNT) * np.exp2(random.normal(0, 1, COUNT) ** 3 * 3).clip(0, 1e38)
    low = np.where(random.random(COUNT) < 0.3, random.choice(SPECIAL, COUNT), low).astype("f4")
    with np.errstate(all="ignore"):
        high = (low + abs(low) * random.choice([0, 0, 3e-7, 1e-3, 1, 3], COUNT)).astype("f4")
    high = np.where(random.random(COUNT) < 0.1, np.fmax(low, random.choice(SPECIAL, COUNT)), high)
    return low, np.where(np.isnan(high) | np.isnan(low), low, high)


def points_within(span, random):
    """Both ends, and an arbitrary or a special value between them."""
    low, high = span
    with np.errstate(all="ignore"):
        between = (low + (high.astype(float) - low) * random.random(COUNT)).astype("f4")
    between = np.where(random.random(COUNT) < 0.4, random.choice(SPECIAL, COUNT), between)
    return [low, high, np.clip(np.where(np.isnan(between), low, between), low, high)]


def test_every_function_is_covered_here():
    assert {*REACH, *CONDITIONS, "where"} == set(FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_interval_holds_whatever_the_kernel_gives_within_the_spans(name):
    random = np.random.default_rng(0)
    spans = [any_spans(random) for _ in range(FUNCTIONS[name].arity)]
    bounds = interval_of(name, spans)
    kernel = propagate.fuse(formula_of(name))
    has_nodata = np.isnan([low for low, _ in spans]).any(0)  # which no formula gets to see
    for point in itertools.product(*(points_within(span, random) for span in spans)):
        got = kernel(*point, backend="cpu")
        within = (got >= bounds.low) & (got <= bounds.high)
        wrong = ~(np.where(np.isnan(got), bounds.maybe_nan, within) | has_nodata)
        assert not wrong.any(), ([x[wrong][0] for x in point], got[wrong][0])


def tame_spans(name, random, width):
    """Clear of poles and domain limits, where the exact range is a finite one."""
    spans = []
    for position in range(FUNCTIONS[name].arity):
        low = random.uniform(0.05, 9, COUNT)
        if name not in ("log", "log10", "sqrt") and (name, position) != ("power", 0):
            low *= random.choice([-1, 1], COUNT)
        if name in ("arcsin", "arccos"):
            low = random.uniform(-1, 0.95, COUNT)
        if name == "remainder":  # within one period
            low = random.uniform(2, 2.1, COUNT) if position else random.uniform(4.5, 5.9, COUNT)
        if name == "tan":
            low = random.uniform(-1.5, 1.4, COUNT) + np.pi * random.integers(-3, 3, COUNT)
        spans.append((low.astype("f4"), (low + width * random.random(COUNT)).astype("f4")))
    return spans


def exact_range(name, spans):
    """From the ends, and from every zero and crest between them."""
    candidates = []
    for low, high in spans:
        low, high = low.astype(float), high.astype(float)
        turn = np.ceil(low / (np.pi / 2)) * (np.pi / 2)
        candidates.append([low, high, np.clip(turn, low, high), np.clip(1.0, low, high)])
    values = [getattr(np, name)(*point) for point in itertools.product(*candidates)]
    return np.min(values, 0), np.max(values, 0)


@pytest.mark.parametrize("width", [0, 1e-5, 0.04])
@pytest.mark.parametrize("name", REACH)
def test_the_interval_reaches_no_further_than_the_functions_error(name, width):
    spans = tame_spans(name, np.random.default_rng(1), width)
    bounds = interval_of(name, spans)
    low, high = exact_range(name, spans)
    reach = REACH[name] * 2.0**-23 * (1 + 1e-6)
    assert (bounds.low >= low - reach * abs(low)).all()
    assert (bounds.high <= high + reach * abs(high)).all()
    assert not np.any(bounds.maybe_nan)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "square", "divide", "sqrt"])
def test_a_result_that_float32_holds_exactly_has_no_width(name):
    operands = [np.array([4, 16, 0.25], "f4"), np.array([2, -8, 0.5], "f4")][
        : FUNCTIONS[name].arity
    ]
    bounds = interval_of(name, [(x, x) for x in operands])
    assert bounds.low.tolist() == bounds.high.tolist() == getattr(np, name)(*operands).tolist()


@pytest.mark.parametrize("name", [*CONDITIONS, "where"])
def test_a_condition_is_in_doubt_only_where_its_spans_allow_both_answers(name):
    ends = [(low, high) for low in range(-1, 3) for high in range(low, 3)]
    cases = list(itertools.product(ends, repeat=FUNCTIONS[name].arity))
    spans = [np.array(column, "f4").T for column in zip(*cases, strict=True)]
    bounds = interval_of(name, spans)
    for k, case in enumerate(cases):
        points = itertools.product(*(np.arange(low, high + 0.25, 0.5) for low, high in case))
        answers = [float(getattr(np, name)(*point)) for point in points]
        assert (bounds.low[k], bounds.high[k]) == (min(answers), max(answers)), case
    assert not np.any(bounds.maybe_nan)


@pytest.mark.parametrize(("name", "value"), [("sqrt", -1), ("log", -1), ("log10", -1)])
def test_outside_the_domain_no_number_is_allowed(name, value):
    point = np.array([value], "f4")
    bounds = interval_of(name, [(point, point)])
    assert np.isnan([bounds.low, bounds.high]).all()


@pytest.mark.parametrize("fold", ["total", "maximum", "before", "before in reverse"])
def test_along_an_axis_the_ends_are_folded_and_nothing_is_added(fold):
    low = np.random.default_rng(2).normal(size=(5, 3))
    doubtful = np.zeros(low.shape, bool)
    doubtful[2, 0] = True

    def folded(term):
        kind, _, reverse = fold.partition(" in ")
        return getattr(Layers(0), kind)(term, *([bool(reverse)] if kind == "before" else []))

    bounds = folded(Interval(low, low + 1e-3, doubtful))
    np.testing.assert_array_equal(bounds.low, folded(low))
    np.testing.assert_array_equal(bounds.high, folded(low + 1e-3))
    np.testing.assert_array_equal(bounds.maybe_nan, np.isnan(folded(np.where(doubtful, np.nan, 0))))


def any_points(name, random):
    """From the smallest float32 to the largest, and whole numbers, which a negative base needs."""
    points = []
    for _ in range(FUNCTIONS[name].arity):
        exponents = random.uniform(-1, 1, COUNT) * random.choice([8, 20, 127], COUNT)
        sizes = np.where(
            random.random(COUNT) < 0.2, random.integers(1, 9, COUNT), np.exp2(exponents)
        )
        points.append((sizes * random.choice([-1, 1], COUNT)).astype("f4"))
    return points


def assert_tight(bounds, exact, reach, where):
    """Also allows `reach` steps among the subnormals, and knows that float32 ends."""
    where = where & (abs(exact) < 3e38)
    slack = reach * (abs(exact) * 2.0**-23 * (1 + 1e-6) + 2.0**-149)
    assert where.sum() > COUNT / 10
    assert ((bounds.low >= exact - slack) & (bounds.high <= exact + slack))[where].all()
    assert not np.broadcast_to(bounds.maybe_nan, where.shape)[where].any()


@pytest.mark.parametrize("name", REACH)
def test_the_interval_of_a_point_is_tight_over_all_of_float32(name):
    points = any_points(name, np.random.default_rng(3))
    bounds = interval_of(name, [(x, x) for x in points])
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*(x.astype(float) for x in points))
        is_resolved = abs(points[0]) <= (2.0**20 if name in ("sin", "cos", "tan") else np.inf)
        if name == "remainder":
            is_resolved = abs(points[0] / points[1].astype(float)) < 2.0**28
        assert_tight(bounds, exact, REACH[name], is_resolved)
    assert np.isnan(bounds.low[np.isnan(exact)]).all()


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "exp", "expm1"])
def test_with_a_float64_operand_only_the_functions_round(name):
    points = np.random.default_rng(4).uniform(-80, 80, (FUNCTIONS[name].arity, COUNT))
    function = getattr(np, name)
    bounds = function(*(Interval(x, x, in_float64=True) for x in points))
    if not FUNCTIONS[name].ulps:
        assert bounds.low.tolist() == bounds.high.tolist() == function(*points).tolist()
        return
    assert_tight(bounds, function(*points), REACH[name] + 1, np.ones(COUNT, bool))
    narrow = function(Interval(points[0], points[0]))
    assert (bounds.high - bounds.low).sum() > (narrow.high - narrow.low).sum()


def test_a_plain_number_is_rounded_as_the_kernel_rounds_it():
    x = np.array([np.float32(0.1)], float)
    bounds = Interval(x, x) - 0.1
    assert bounds.low <= 0 <= bounds.high


@pytest.mark.parametrize("name", REACH)
def test_a_value_that_may_be_nan_makes_its_result_so(name):
    arity = FUNCTIONS[name].arity
    ones, doubts = np.ones(arity + 1), np.eye(arity, arity + 1, dtype=bool)
    operands = dict(zip("xyz", (Interval(ones, ones, doubt) for doubt in doubts), strict=False))
    bounds = played(name, operands)
    assert bounds.maybe_nan.tolist() == doubts.any(0).tolist()


def test_a_value_that_may_be_nan_leaves_a_comparison_open_and_only_its_own_branch_in_doubt():
    sure, unsure = (Interval(np.ones(1), np.ones(1), np.array([flag])) for flag in (False, True))
    assert ((unsure > 0).low, (unsure > 0).high) == (0, 1)
    assert not np.where(sure > 0, sure, unsure).maybe_nan
    assert not np.where(sure < 0, unsure, sure).maybe_nan
    assert np.where(sure > 0, unsure, sure).maybe_nan
    assert np.where(sure < 0, sure, unsure).maybe_nan
