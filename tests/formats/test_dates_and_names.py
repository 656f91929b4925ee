"""Dates from names and descriptions, and bands, variables and folders by their names."""

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError
from propagate.patterns import matches
from tests.support import command, read, write

STACK = "vv/{date:%Y%m%d}.tif"


@pytest.fixture
def scenes():
    for day, value in {"20210603": 1, "20210615": 4, "20210709": 8}.items():
        write(f"vv/{day}.tif", np.full((2, 3), value, "f4"))


def days_of(path):
    return [propagate.open(path, time=day).values.flat[0] for day in ("2021-06-15", "2021-07-09")]


@pytest.mark.parametrize("saved", ["dry.tif", "dry.nc"])
def test_dates_outlast_arithmetic_with_a_saved_reduction(scenes, saved):
    command(f"calc v v={STACK} --reduce min -o {saved}")
    command(f"calc v-d v={STACK} d={saved} -o change.tif")
    assert days_of("change.tif") == [3, 7]
    assert "passed" in command("verify change.tif")
    command(f"calc v v={STACK},time=2021-06-15 -o one.tif")
    command(f"calc v-d v=one.tif d={saved} -o one_change.tif")
    assert propagate.open("one_change.tif", time="2021-06-15").values.flat[0] == 3


def test_a_date_is_found_among_other_words():
    texts = [f"time=2021-06-03/2021-07-09, VV, time={day}" for day in ("2021-06-15", "2021-07-09")]
    write("a.tif", np.array([[[3]], [[7]]], "f4"), edit={"descriptions": texts})
    assert days_of("a.tif") == [3, 7]


def test_one_date_goes_with_a_stack(scenes):
    command(f"calc v/d v={STACK} d={STACK},time=2021-06-15 -o t.tif")
    assert days_of("t.tif") == [1, 2]
    assert "passed" in command("verify t.tif")
    command("calc v/d v=t.tif d=t.tif,time=2021-07-09 -o again.tif")
    assert days_of("again.tif") == [0.5, 1]
    stack = propagate.open(STACK)
    ratio = propagate.calc("v/d", v=stack, d=stack.isel(time=[1]).compute())
    assert ratio.values[:, 0, 0].tolist() == [0.25, 1, 2]


def test_a_pattern_that_found_only_one_date_does_not(scenes):
    write("angle/20210603.tif", np.ones((2, 3), "f4"))
    line = f"calc v/a v={STACK} a=angle/{{date:%Y%m%d}}.tif"
    for keys in ("", ",time=2021-06", ",time=2021-06-01/2021-08-01"):
        assert "match=" in command(f"{line}{keys} -o t.tif", 1)
    command(f"{line},match=nearest -o t.tif")
    assert days_of("t.tif") == [4, 8]


@pytest.mark.parametrize("coords", [{}, {"time": np.array(["1970-01-01"], "M8[ns]")}])
def test_a_name_dates_a_time_axis_of_one_entry(coords):
    for day, value in {"20210615": 3.0, "20210709": 7.0}.items():
        xr.DataArray(np.full((1, 2, 2), value), coords, ("time", "y", "x"), "sst").to_netcdf(
            f"{day}.nc"
        )
    assert days_of("{date:%Y%m%d}.nc") == [3, 7]
    assert propagate.open("{date:%Y%m%d}.nc").name == propagate.open("20210615.nc").name == "sst"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("s1/**/{date:%Y%m%d}.tif", 3),
        ("**/*.tif", 4),
        ("s1/**.tif", 3),
        ("s1/**/late/*.tif", 1),
        ("s1/2**/*.tif", 1),
        ("s1/*/*.tif", 1),
    ],
)
def test_a_double_star_is_any_depth_of_folders(pattern, expected):
    for name in ("s1/20210101", "s1/2021/20210102", "s1/2021/late/20210103", "s2/20210104"):
        write(f"{name}.tif", np.ones((1, 1)))
    assert len(matches(pattern)) == expected


def test_no_output_goes_below_a_double_star(scenes):
    assert "input" in command("calc a a=**/2*.tif -o vv/2.tif", 1)


def test_a_band_by_its_description():
    write("a.tif", np.arange(3.0).reshape(3, 1, 1), edit={"descriptions": ["VV", "VH", "B8A"]})
    command("calc a+b a=a.tif,band=VH b=a.tif,band=B8A -o t.tif")
    assert read("t.tif") == 3
    assert "passed" in command("verify t.tif")
    with pytest.raises(PropagateError, match="Did you mean 'VH'"):
        propagate.open("a.tif", band="vh")
    propagate.save(propagate.open("a.tif"), "a.nc")
    assert (
        propagate.open("a.nc", band="VH") == propagate.open(propagate.open("a.tif"), band="VH") == 1
    )
