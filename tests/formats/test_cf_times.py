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


@pytest.mark.parametrize("step", ["1 D", "1 h", "1 s", "1 ns"])
def test_dates_may_span_more_than_a_difference_in_nanoseconds_can(step):
    dates = np.array(["1700-01-01", "2200-01-01"], "M8[ns]")
    dates[1] += np.timedelta64(1, step.split()[1])
    (numbers,), attrs = as_numbers(dates)
    assert np.array_equal(xarrays(numbers, **attrs), dates)
    assert np.array_equal(ours(numbers, **attrs), dates)


def write_steps(name, days, calendar="standard", bounds_attrs=None):
    counting = {"units": "days since 2262-01-01", "calendar": calendar}
    attrs = counting if bounds_attrs else {**counting, "bounds": "time_bnds"}
    variables = {
        "a": (("time", "y", "x"), np.ones((len(days), 2, 2), "f4")),
        "time_bnds": (("time", "nv"), np.add.outer(days, [-15, 15]), bounds_attrs),
    }
    coords = {"time": ("time", days, attrs), "y": [0.0, 1], "x": [0.0, 1]}
    xr.Dataset(variables, coords).to_netcdf(name)


def days_in(name):
    with xr.open_dataset(name, decode_times=xr.coders.CFDatetimeCoder(use_cftime=True)) as saved:
        ends = saved[saved.time.attrs["bounds"]].values
        return cftime.date2num(np.c_[saved.time.values, ends], "days since 2262-01-01").tolist()


def test_dates_and_bounds_on_both_sides_of_the_last_that_nanoseconds_hold():
    for name, days in (("a1.nc", [-300]), ("a2.nc", [60, 95]), ("a3.nc", [400])):
        write_steps(name, days)
    command("calc a a=a2.nc -o edge.nc")
    assert days_in("edge.nc") == [[60, 45, 75], [95, 80, 110]]
    command("calc a a=a?.nc -o all.nc")
    assert days_in("all.nc") == [[day, day - 15, day + 15] for day in (-300, 60, 95, 400)]


def test_bounds_that_are_not_named_have_their_axis_calendar():
    write_steps("a.nc", [-900, -870], "noleap", {"units": "days since 2262-01-01"})
    command("calc a a=a.nc,var=a -o o.nc")
    assert days_in("o.nc") == [[-900, -915, -885], [-870, -885, -855]]


def test_a_single_date_with_bounds_stays_beside_a_time_axis():
    counting = {"units": "days since 2000-01-01"}
    variables = {"a": (("time", "y", "x"), np.ones((2, 2, 2), "f4")), "ends": ("nv", [0, 2])}
    coords = {"time": ("time", [1, 2], counting), "start": ((), 1, {**counting, "bounds": "ends"})}
    xr.Dataset(variables, coords).to_netcdf("a.nc")
    assert "start" in propagate.calc("2 * a", a="a.nc,var=a").coords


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
