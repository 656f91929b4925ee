"""Bit operations are exact at every width."""

import numpy as np
import pytest

import propagate
from propagate import PropagateError, calc
from tests.engine.test_planted_faults import check, plant_in_result
from tests.support import assert_close, command, read, write

DTYPES = ["u1", "i1", "u2", "i2", ">u2", "u4", "i4", "u8", "i8"]
FORMULAS = [
    "q & 1",
    "(q >> 5) & 7",
    "(q >> (BITS - 2)) & 3",
    "q >> (BITS - 1)",
    "(q | 6) & 255",
    "((q & 255) << 20) >> 17",
    "(q & (2**(BITS-1) + 1)) == 2**(BITS-1) + 1",
    "(q & (1 << (BITS - 2))) > 0",
    "(q >> 1) < -1",
    "((q >> n) & 1) + 0.5*((1 << n) >> (n & 62))",
    "((q & 4) == 4) & (n > 3)",
]


def codes_of(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    codes = np.frombuffer(random.bytes(200 * np.dtype(dtype).itemsize), dtype).copy()
    codes[:3] = limits.min, limits.max, 0
    return codes, random.integers(0, 64, 200).astype("u1")


def by_python(formula, codes, distances):
    return [
        float(eval(formula, {"q": int(q), "n": int(n)}))
        for q, n in zip(codes, distances, strict=True)
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("formula", FORMULAS)
def test_each_operation_equals_pythons_on_whole_numbers(formula, dtype):
    formula = formula.replace("BITS", str(8 * np.dtype(dtype).itemsize))
    codes, distances = codes_of(dtype)
    operands = {"q": codes, "n": distances} if "n" in formula else {"q": codes}
    for backend in ("cpu", "reference"):
        found = calc(formula, backend=backend, **operands)
        assert found.tolist() == by_python(formula, codes, distances)
    assert check(formula, **operands).verification.checked == 200


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "i8"])
def test_the_gpu_gives_the_same(cupy, dtype):
    formula = "((q >> n) & 3) + ((q | 1) > 0) + (((q & 15) << n) >> 60)"
    codes, distances = codes_of(dtype)
    distances[:9] = 200
    found = [
        calc(formula, q=codes, n=distances, backend=one).tolist() for one in ("cuda", "reference")
    ]
    assert found[0] == found[1]


def test_a_distance_beyond_the_width_shifts_everything_out():
    operands = {"q": np.array([-5, 5, 5, -5], "i2"), "n": np.array([64, 100, -1, -1], "i2")}
    for backend in ("cpu", "reference"):
        assert calc("q >> n", backend=backend, **operands).tolist() == [-1, 0, 0, -1]
        assert calc("q << n", backend=backend, **operands).tolist() == [0, 0, 0, 0]


def test_flags_in_a_file_keep_their_nodata_and_verify():
    write("qa.tif", np.array([[2**31 + 33, 64, 0]], "u4"), nodata=0)
    command("calc '(qa >> first) & 3 | (qa & 1) << 4' qa=qa.tif first=5 -o o.tif")
    assert_close(read("o.tif"), [[17, 2, np.nan]])
    assert propagate.verify("o.tif").passed
    selected = propagate.fuse(lambda qa: (qa >> 31) & 1)(propagate.open("qa.tif")[:, :2])
    assert selected.values.tolist() == [[1, 0]]


def test_a_wrong_low_bit_of_a_wide_integer_fails(monkeypatch):
    plant_in_result(monkeypatch, lambda array: array.put(0, 0))
    assert check("q & 1", q=np.array([2**63 + 1], "u8")).verification.failed == 1


@pytest.mark.parametrize(
    ("formula", "operands", "words"),
    [
        ("q & 1", {"q": np.ones(2)}, "stored integers"),
        ("q & 1", {"q": "scaled.tif"}, "scale=1"),
        ("(q + 1) >> 2", {"q": "plain.tif"}, "Shift first"),
        ("(q + 1) & 2", {"q": "plain.tif"}, "on computed numbers"),
        ("q >> 1.5", {"q": "plain.tif"}, "by a whole number"),
        ("q >> n", {"q": "plain.tif", "n": 0.5}, "one whole number"),
        ("q > 0 & q < 9", {"q": "plain.tif"}, "parentheses"),
        ("(q > 0) & 1", {"q": "plain.tif"}, "parentheses"),
        ("a | b", {"a": np.ones(2, "u8"), "b": np.ones(2, "i1")}, "no integer type holds both"),
    ],
)
def test_what_has_no_exact_bits_is_refused(formula, operands, words):
    write("plain.tif", np.ones((2, 2), "u1"))
    write("scaled.tif", np.ones((2, 2), "u1"), edit={"scales": [0.1]})
    with pytest.raises(PropagateError, match=words):
        calc(formula, **operands)
