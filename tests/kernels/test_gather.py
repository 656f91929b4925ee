"""A gather reads its table, and never anything beside it."""

import numpy as np
import pytest

from propagate_kernels.calls import Graph
from propagate_kernels.cpu.launch import update_in_order
from propagate_kernels.graph import Expr, Shift, Table, argument, gather
from propagate_kernels.interpolation import Cell
from tests.kernels.graphs import evaluated
from tests.support import assert_same_bits


def table(array):
    entries = Table.of(array)
    return Expr("table", entries.dtype.str[1:], payload=entries)


def whole_number(number):
    return argument(np.int32(number))


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u2", "f4", "i8", "f8"])
def test_any_index_gives_an_entry_of_the_table(backend, dtype):
    entries = np.arange(1, 101).astype(dtype)
    index = np.array([*range(100), -1, 100, 101, 2**31 - 1, -(2**31), 2**20, -(2**20)], "i4")
    (found,) = evaluated([gather(table(entries), argument(index))], index.shape, backend).arrays
    assert found.tolist() == [*range(1, 101), *[100] * 7]


@pytest.mark.parametrize("shift", [0, 7, 99, 100, 2**31 - 1, -1])
def test_any_index_and_shift_give_an_entry_of_the_table(backend, shift):
    memory = np.zeros(3000, "f4")
    entries = memory[1000:1100]
    entries[:] = np.arange(1, 101)
    index = np.array([*range(1100), -1, 2**31 - 1, -(2**31)], "i4")
    picked = gather(table(entries), argument(index), Shift(*[whole_number(shift)] * 2))
    (found,) = evaluated([picked], index.shape, backend).arrays
    assert np.isin(found, entries).all()
    if shift >= 0:
        assert found[: len(entries[shift:])].tolist() == entries[shift:].tolist()


@pytest.mark.parametrize("width", [1, 9, 511, 512, 1100])
def test_stages_and_detours_change_no_value(backend, width):
    values = np.random.default_rng(width).normal(2, 1, (3, width)).astype("f4")
    x = argument(values)
    first = (x * 3.0).staged()
    second = (first + x).detour(x < 0.0, (x * x).staged().detour(x < -0.5, first)).staged()
    (found,) = evaluated([second - first], values.shape, backend).arrays
    rare = np.where(values < -0.5, values * 3, values * values)
    assert np.array_equal(found, np.where(values < 0, rare, values * 3 + values) - values * 3)


@pytest.mark.parametrize("cycle", [0, 10])
def test_no_position_leads_outside_the_window(backend, cycle):
    """The window lies amid memory that would show."""
    memory = np.full(3000, -1.0, "f4")
    window = memory[1000:1120]
    window[:] = np.arange(120)
    wild = [np.nan, np.inf, -np.inf, 1e300, -1e300, 2.0**31, 2.0**32 + 3, -(2.0**31), 2.0**52]
    random = np.random.default_rng(0)
    positions = np.array([*wild, *random.uniform(-20, 30, 40), *random.normal(0, 1e10, 20)])
    row = Cell.at(argument(positions[:, None]), 1e-6, whole_number(3), whole_number(9), None)
    column = Cell.at(
        argument(positions),
        1e-6,
        whole_number(-2),
        whole_number(11),
        whole_number(cycle) if cycle else None,
    )
    first = row.between("f4")[0] * whole_number(12) + column.between("f4")[0]
    taps = [
        gather(table(window), first, Shift(whole_number(shift), whole_number(13)))
        for shift in (0, 1, 12, 13)
    ]
    taps.append(gather(table(window), row.pixel * whole_number(12) + column.pixel))
    found = np.array(evaluated(taps, (len(positions),) * 2, backend).arrays)
    assert np.isin(found, window).all()
    assert len(np.unique(found)) > 40


def test_a_table_with_no_entry_is_refused():
    with pytest.raises(ValueError, match="0 entries"):
        table(np.zeros(0))


@pytest.mark.parametrize("width", [1, 3, 8, 37])
def test_running_sums_keep_their_order_at_any_width(width):
    terms = np.random.default_rng(0).lognormal(0, 9, (2, 50, width))
    totals = np.zeros((2, width))
    update_in_order([totals], 50, lambda so_far, term: Graph([so_far[0] + term]), terms)
    assert_same_bits(totals, np.cumsum(terms, axis=1)[:, -1])
