"""Steps that are intervals, the periods that group them, and percentiles."""

from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError, PropagateWarning, reduce
from propagate.ops.reduce import ranks
from propagate_pipelines import run_batch
from tests.ops.seasons import checked, days, write_days, write_months, write_store
from tests.support import assert_close, command, listing, read

pytestmark = pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed", "ignore::RuntimeWarning")
partly_filled = pytest.mark.filterwarnings("ignore:the data fill only part")

DATES = np.datetime64("2019-11-20", "ns") + np.arange(0, 500 * 24, 53).astype("m8[h]")


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("stamp", [0, 0.5, 1])
def test_a_step_goes_by_its_middle_wherever_it_is_stamped(stamp, calendar):
    t = write_months(stamp=stamp, calendar=calendar)
    assert_close(checked(propagate.calc("t", t="t.nc,time=2001-07")).squeeze(), t.values[18])
    assert_close(propagate.open("t.nc", time="2001-07-20").values.squeeze(), t.values[18])
    assert_close(checked(reduce("t.nc", "max", by="year")), t.groupby("time.year").max().values)


def test_a_short_period_names_the_step_that_holds_it():
    t = write_months()
    for period, step in {"2000-07-01/2000-07-15": 6, "2000-07-01": 5}.items():
        assert_close(propagate.open("t.nc", time=period).values.squeeze(), t.values[step])


def write_years(stamp):
    t = write_months(stamp=stamp)
    whole = xr.load_dataset("t.nc")
    for year in (0, 1):
        whole.isel(time=slice(12 * year, 12 * year + 12)).to_netcdf(f"t_200{year}.nc")
    return t


@pytest.mark.parametrize("stamp", [0, 0.5, 1])
def test_an_array_of_many_files_has_bounds_like_the_first_one_s(stamp):
    t = write_years(stamp)
    expected = np.array([x.weighted(x.days).mean("time") for x in (t[:12], t[12:])])
    with xr.open_mfdataset("t_*.nc", data_vars="minimal") as many:
        assert_close(reduce(many.t, "mean", by="year").values, expected)
        assert_close(reduce(many.t[12:], "mean", by="year").values, expected[1:])
        if stamp == 0.5:
            assert_close(reduce(many.t.copy().drop_encoding(), "mean", by="year").values, expected)
        else:
            with pytest.warns(PropagateWarning, match="bounds, which have been lost"):
                propagate.open(many.t * 1, time="2000-07")


@partly_filled
def test_a_job_over_yearly_files_finds_their_months_and_keeps_its_period():
    t = write_years(1)
    job = (
        'model = "calc"\nformula = "t"\noutput = "{by}/{{date:{name}}}.nc"\n[inputs]\n'
        't = "t_{{date:%Y}}.nc,time=2000-11/2001-01"\n[options]\nreduce = "max"\nby = "{by}"'
    )
    for by, name in {"month": "%Y%m", "year": "%Y"}.items():
        Path("job.toml").write_text(job.format(by=by, name=name))
        assert run_batch("job.toml").passed
    assert listing("month") == ["200011.nc", "200012.nc", "200101.nc"]
    assert_close(propagate.open("month/200012.nc").values[0], t.values[11])
    assert_close(propagate.open("year/2000.nc").values[0], t[10:12].max("time").values)


@pytest.mark.parametrize("method", ["nearest", "previous"])
def test_a_date_is_matched_to_the_interval_that_holds_it(method):
    t = write_months()
    found = propagate.open("t.nc", match=method, times=["2000-03-02", "2000-03-30", "2000-04-01"])
    assert_close(checked(propagate.calc("t", t=found)), t.values[[2, 2, 3]])


def test_lines_are_drawn_between_middles():
    t = write_months()
    found = propagate.open("t.nc", match="linear", times=["2000-01-05", "2000-08-01"])
    expected = [t.values[0], t.values[6:8].mean(0)]
    assert_close(checked(propagate.calc("t", t=found)), np.array(expected))


def test_a_period_has_the_bounds_of_its_data_and_is_named_if_it_is_partly_filled():
    write_months(count=17)
    with pytest.warns(PropagateWarning, match="part of the year that begins in 2001"):
        checked(reduce("t.nc", "mean", by="year"))
    bounds = xr.load_dataset("o.nc").time_bounds.values.astype("M8[M]").astype(str)
    assert bounds.tolist() == [["2000-01", "2001-01"], ["2001-01", "2001-06"]]
    with netCDF4.Dataset("o.nc", "a") as saved:
        saved["time_bounds"][1, 1] += 1
    assert "the bounds of its coordinate time" in command("verify o.nc", 1)


@partly_filled
@pytest.mark.parametrize("by", ["time.month", "time.season", "time.dayofyear", "time.hour"])
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_a_climatology_is_xarray_s(statistic, by):
    expected = getattr(write_store("t.nc", DATES, chunks=(9, 5, 8)).groupby(by), statistic)()
    result = reduce("t.nc", statistic, by=by)
    xr.testing.assert_equal(result[result.dims[0]].variable, expected[by[5:]].variable)
    assert_close(checked(result), expected.values)


@partly_filled
@pytest.mark.parametrize("by", ["season", "week", "dekad"])
def test_seasons_weeks_and_dekads(by):
    t = write_store("t.nc", DATES)
    months, day = DATES.astype("M8[M]"), t.time.dt.day.values
    starts = {
        "season": months - t.time.dt.month.values % 3,
        "week": DATES.astype("M8[D]") - t.time.dt.weekday.values,
        "dekad": months.astype("M8[D]") + 10 * np.digitize(day, [11, 21]),
    }[by].astype("M8[ns]")
    expected = t.groupby(xr.DataArray(starts, dims="time", name="start")).mean()
    result = reduce("t.nc", "mean", by=by)
    assert (result.time.values == expected.start.values).all()
    assert_close(checked(result), expected.values)


@pytest.mark.parametrize("percent", [0, 2.5, 50, 95, 100])
@pytest.mark.parametrize(("over", "axes"), [("time", 0), ("space", (1, 2)), ("lon", 2)])
def test_a_percentile_is_numpy_s(limit, percent, over, axes):
    t = write_months(count=7)
    limit(reduced_block=100, series_bytes=200)
    expected = np.nanpercentile(t.values, percent, axes)
    assert_close(checked(reduce("t.nc", f"p{percent}", over=over)), expected)


def test_a_wrong_rank_fails_verification(monkeypatch):
    write_months()
    real = ranks.percentiles
    monkeypatch.setattr(ranks, "percentiles", lambda terms, rows: real(terms, rows[:, 1:]))
    assert "verification failed" in command("calc t t=t.nc --reduce median -o o.nc", 3)


@pytest.mark.parametrize("method", ["nearest", "previous", "linear"])
def test_each_pixel_can_skip_the_dates_on_which_it_has_no_value(method):
    known = np.datetime64("2021-04-01", "ns") + np.arange(0, 80, 8).astype("m8[D]")
    wanted, lai = days("2021-04-20", "2021-05-03", "2021-05-24"), write_days("{:%Y%j}.tif", known)
    options = {"match": method, "max_gap": "13d", "skip": "nodata", "times": wanted}
    found = checked(propagate.calc("a", a=propagate.open("{date:%Y%j}.tif", **options)))
    for step, row, column in np.ndindex(found.shape):
        values, offsets = (
            lai.values[:, row, column],
            (known - wanted[step]) / np.timedelta64(1, "D"),
        )
        near = (abs(offsets) <= 13) & ~np.isnan(values) & ((offsets <= 0) | (method != "previous"))
        expected = values[near][abs(offsets[near]).argmin()] if near.any() else np.nan
        if method == "linear" and near.any():
            expected = np.interp(0, offsets[near], values[near], np.nan, np.nan)
        assert_close(found[step, row, column], expected)
    with pytest.raises(PropagateError, match="needs match= and max_gap="):
        propagate.open("{date:%Y%j}.tif", **options | {"max_gap": None})


def test_a_job_writes_a_file_for_each_month():
    a = write_days("in/{:%Y%m%d}.tif", days("2021-04-03", "2021-04-20", "2021-05-09", "2021-05-30"))
    Path("job.toml").write_text(
        'model = "calc"\nformula = "a"\noutput = "out/{date:%Y%m}.tif"\n'
        '[inputs]\na = "in/{date:%Y%m%d}.tif"\n[options]\nreduce = "mean"\nby = "month"'
    )
    assert run_batch("job.toml").passed
    assert listing("out") == ["202104.tif", "202105.tif"]
    assert_close(read("out/202105.tif"), a[2:].mean("time").values)
    write_days("in/{:%Y%m%d}.tif", days("2021-05-31"))
    assert [scene.status for scene in run_batch("job.toml").scenes] == ["skipped", "done"]
