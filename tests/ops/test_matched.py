"""`time`, `match` and `max_gap`."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import PropagateError, PropagateWarning, calc
from propagate.raster.dates import Period
from propagate_pipelines import run_batch
from tests.ops.seasons import SHAPE, checked, days, write_days, write_store
from tests.support import assert_close, command, read, write

LAI = days("2021-04-01", "2021-04-09", "2021-04-17", "2021-05-27")
PATTERN = "lai/{date:%Y%j}.tif"


@pytest.mark.parametrize(
    ("period", "kept"),
    [
        ("2021-04", 3),
        ("2021-04-09/2021-04-17", 2),
        ("2021-04-10/", 2),
        ("/2021-04-09", 2),
        ("2021", 4),
        (("2021-04-09T00:00:01", None), 2),
        ((np.datetime64("2021-04-02"), np.datetime64("2021-05")), 3),
    ],
)
def test_both_ends_of_a_period_are_included_whole(period, kept):
    write_days("lai/{:%Y%j}.tif", LAI), write_store("t.nc", LAI)
    for name in (PATTERN, "t.nc", propagate.open("t.nc")):
        assert propagate.open(name, time=period).sizes["time"] == kept
    assert Period.parse(str(Period.parse(period))) == Period.parse(period)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("time=2022", "no date within time=2022/2022. Its dates are"),
        ("time=04/2021", "is no date"),
        ("time=2021-13", "is no date"),
        ("time=2021-05/2021-04", "earlier date first"),
        ("match=closest", "way to match"),
        ("match=nearest,max_gap=16", "with a unit"),
        ("max_gap=16d", "needs match="),
        ("match=nearest", "needs dates to match"),
    ],
)
def test_bad_dates_are_refused(keys, words):
    write_days("lai/{:%Y%j}.tif", LAI)
    assert words in command(f"calc a a={PATTERN},{keys} -o o.tif", 1)


@pytest.mark.filterwarnings("ignore:.*has no match")
@settings(max_examples=25)
@given(
    st.lists(st.integers(-5, 65), min_size=1, max_size=5, unique=True),
    st.sampled_from(["nearest", "previous", "linear"]),
    st.sampled_from([None, 4, 8]),
)
def test_each_way_to_match_gives_what_xarray_does(offsets, method, gap):
    lai = write_days("lai/{:%Y%j}.tif", LAI)
    wanted = LAI[0] + np.array([8, *(one for one in offsets if one != 8)], "m8[D]")
    tolerance = gap and np.timedelta64(gap, "D")
    before, after = (
        lai.reindex(time=wanted, method=one, tolerance=tolerance) for one in ("ffill", "bfill")
    )
    since, until = (
        abs(lai.time.reindex(time=wanted, method=one).copy(deep=True).values - wanted)
        for one in ("ffill", "bfill")
    )
    since, until = (
        np.nan_to_num(one / np.timedelta64(1, "D"), nan=999)[:, None, None]
        for one in (since, until)
    )
    share = since / np.maximum(since + until, 1)
    expected = {
        "previous": before.values,
        "nearest": np.where(since <= until, before, after),
        "linear": before.values + share * (after.values - before.values),
    }[method]
    found = propagate.open(PATTERN, match=method, max_gap=gap and f"{gap}d", times=wanted)
    assert (found.time.values == wanted).all()
    assert_close(checked(calc("a", a=found)), expected)


def test_the_report_names_the_dates_that_found_no_match():
    write_days("lai/{:%Y%j}.tif", LAI)
    write_days("s1/{:%Y%m%d}.tif", days("2021-03-30", "2021-04-05", "2021-05-01", "2021-06-01"))
    line = f"calc a*s a={PATTERN},match=linear,max_gap=16d s=s1/{{date:%Y%m%d}}.tif -o o.tif"
    shown = command(line)
    assert "no match (linear) for 2021-03-30, 2021-05-01, 2021-06-01" in shown
    assert "to 1 of 4 dates" in shown
    assert np.isfinite(read("o.tif")).any(axis=(1, 2)).tolist() == [False, True, False, False]
    assert "for any of the dates" in command(line.replace("16d", "1h") + " --overwrite", 1)


@pytest.mark.parametrize("calendar", ["360_day", "noleap"])
def test_other_calendars_are_selected_matched_and_grouped(calendar):
    def dates(start, periods, step):
        return xr.date_range(start, periods=periods, freq=step, calendar=calendar, use_cftime=True)

    coarse = write_store("coarse.nc", dates("2000-02-20", 4, "10D"))
    daily = write_store("daily.nc", dates("2000-02-21", 25, "D"), seed=1)
    command(
        "calc a+0*b a=coarse.nc,match=linear b=daily.nc,time=2000-02/2000-03-05 "
        "--reduce max --by month -o o.nc"
    )
    wanted = daily.sel(time=slice("2000-02", "2000-03-05"))
    share = np.arange(1, len(wanted) + 1)[:, None, None] / 10
    first = share.astype(int).ravel()
    line = coarse.values[first] + np.where(
        share % 1, (share % 1) * (coarse.values[first + 1] - coarse.values[first]), 0
    )
    expected = (wanted * 0 + line).resample(time="MS").max()
    saved = xr.load_dataset("o.nc")
    assert_close(saved.result.values, expected.values)
    assert saved.time_bounds.values[0].tolist() == [wanted.time.item(0), *dates("2000-03", 1, "MS")]
    assert "passed" in command("verify o.nc")
    with pytest.warns(PropagateWarning, match="by their year, month and day"):
        found = propagate.open("daily.nc", match="nearest", times=["2000-02-23", "2000-03-02"])
    assert_close(checked(calc("a", a=found))[0], daily.sel(time="2000-02-23").values[0])


def test_a_single_date_gives_a_single_map():
    lai = write_days("lai/{:%Y%j}.tif", LAI)
    found = propagate.open(PATTERN, match="previous", times="2021-04-12")
    assert_close(checked(calc("a", a=found), "o.tif"), lai.values[1])


def test_flags_are_not_matched_by_a_line():
    write_days("lai/{:%Y%j}.tif", LAI)
    with pytest.raises(PropagateError, match="classes or flags"):
        propagate.open(PATTERN, bits=0, match="linear", times=LAI)


def test_the_dates_of_a_geotiff_output_are_its_dates():
    lai = write_days("lai/{:%Y%j}.tif", LAI)
    command(f"calc a a={PATTERN} -o stack.tif")
    command("calc a a=stack.tif,time=2021-04-09/ --reduce sum --by month -o o.nc")
    assert_close(propagate.open("o.nc").values, lai[1:].resample(time="MS").sum(min_count=1).values)


def test_each_scene_of_a_job_gets_the_lai_of_its_own_date():
    lai = write_days("lai/{:%Y%j}.tif", LAI)
    write("s1/a_20210410.tif", np.ones(SHAPE)), write("s1/b_20210520.tif", np.ones(SHAPE))
    Path("job.toml").write_text(f"""
        model = "calc"
        formula = "s*lai"
        output = "out/{{scene}}.tif"
        inputs = {{ s = "s1/{{scene}}_{{date:%Y%m%d}}.tif", lai = "{PATTERN},match=nearest" }}
    """)
    assert run_batch("job.toml").passed
    assert_close(read("out/a.tif"), lai.values[1]), assert_close(read("out/b.tif"), lai.values[3])


@pytest.mark.parametrize("cell", ["n/a", "#N/A", "NA", "", "-"])
def test_a_cell_with_no_value_is_named_as_that(cell):
    Path("scenes.csv").write_text(f"scene,day\na,{cell}\n")
    Path("job.toml").write_text(
        'model = "calc"\nformula = "a"\nscenes = "scenes.csv"\noutput = "{scene}.tif"\n'
        'inputs.a = "{day}.tif"'
    )
    assert f"day is {cell or 'empty'}" in command("batch job.toml", 1)


@pytest.mark.parametrize("times", [["2020-02-30"], days("2020-01-01", "NaT")])
def test_times_that_are_no_dates_are_refused(times):
    write_store("a.nc", days("2020-01-01", "2020-03-01"))
    with pytest.raises(propagate.PropagateError, match="no date"):
        propagate.open("a.nc", match="nearest", times=times)
