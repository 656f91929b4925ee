"""Dates are read and written without xarray, and mean what they do to it."""

import cftime
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import propagate
from propagate.formats.cf.times import as_dates, as_numbers
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")


def ours(numbers, units, calendar="standard"):
    return as_dates(np.array(numbers), np.zeros(len(numbers), bool), units, calendar)


def xarrays(numbers, units, calendar="standard"):
    stored = xr.Dataset({"t": ("n", numbers, {"units": units, "calendar": calendar})})
    return xr.decode_cf(stored).t.values


@pytest.mark.parametrize(
    ("numbers", "units", "calendar"),
    [
        ([0, 1051896], "hours since 1900-01-01 00:00:00.0", "gregorian"),
        ([0.5, 365.25], "days since 2001-1-1", "standard"),
        ([1_600_000_000], "seconds since 1970-01-01T00:00:00Z", "proleptic_gregorian"),
        ([17_600_000.0], "hours since 1-1-1 00:00:0.0", "standard"),
        ([3, 4], "nanoseconds since 2020-01-01 00:00:00.000000123", "standard"),
        ([90], "minutes since 2020-01-01 06:00:00 -06:00", "standard"),
        ([0, 59, 360], "days since 1850-01-01", "360_day"),
        ([59.5], "days since 2000-01-01", "noleap"),
        ([0, 200_000], "days since 2000-01-01", "standard"),
    ],
)
def test_numbers_give_the_dates_that_xarray_gives(numbers, units, calendar):
    assert ours(numbers, units, calendar).tolist() == xarrays(numbers, units, calendar).tolist()


def test_a_time_zone_with_no_sign_lies_east():
    assert ours([0], "hours since 2020-01-01 06:00:00 2:00") == np.datetime64("2020-01-01T04")


def test_months_are_no_dates_in_our_calendar():
    assert ours([1.5], "months since 2020-01-01") is None


@given(
    st.lists(st.integers(-(10**6), 10**6), min_size=1, max_size=5),
    st.sampled_from(["h", "s", "ms", "ns"]),
)
def test_dates_that_are_written_are_read_back(counts, unit):
    dates = np.datetime64("2020-02-03", "ns") + np.array(counts, f"m8[{unit}]")
    (numbers,), attrs = as_numbers(dates)
    for read in (ours, xarrays):
        assert np.array_equal(read(numbers, **attrs), dates)


def test_another_calendar_is_written_as_it_is():
    dates = np.array([cftime.Datetime360Day(2000, 2, 30, hour) for hour in (6, 18)])
    (numbers,), attrs = as_numbers(dates)
    assert xarrays(numbers, **attrs).tolist() == dates.tolist()


def test_a_zarr_axis_keeps_a_label_that_equals_its_arrays_fill_value():
    zarr = pytest.importorskip("zarr")
    group = zarr.open_group("a.zarr", mode="w", zarr_format=2)
    arrays = {"y": np.arange(3.0), "x": np.arange(4.0), "a": np.ones((3, 4), "f4")}
    for name, values in arrays.items():
        array = group.create_array(name, data=values, fill_value=0)
        array.attrs["_ARRAY_DIMENSIONS"] = ["y", "x"] if name == "a" else [name]
    command("calc 2*a --let a=a.zarr -o o.nc")
    assert propagate.open("o.nc").x.values.tolist() == [0, 1, 2, 3]
