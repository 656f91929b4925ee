"""Operands at the points of a table."""

import json
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateError, calc
from propagate.formats.gdal.reader import GdalSource
from propagate.ops.sampling import sampling
from tests.ops.seasons import at, checked, days, write_days, write_months, write_store
from tests.support import UTM, assert_close, command, read, write

pytestmark = pytest.mark.filterwarnings("ignore:.*WGS 84 is assumed")

DATES = days("2021-04-01", "2021-04-11", "2021-04-21", "2021-05-01")
PATTERN = "{date:%Y%m%d}.tif"
TO_DEGREES = pyproj.Transformer.from_crs(UTM["crs"], 4326, always_xy=True)


def points_at(rows, columns, path="p.csv", **more):
    """At these positions of the usual grid, in degrees."""
    lon, lat = TO_DEGREES.transform(500_000 + 10 * np.array(columns), 5e6 - 10 * np.array(rows))
    points = pd.DataFrame(
        {"id": [f"{k:03}" for k in range(len(lon))], "lon": lon, "lat": lat, **more}
    )
    points.to_csv(path, index=False)
    return points


def results(line, name="result"):
    assert "passed" in command(f"{line} --at p.csv --verify full --overwrite -o t.csv")
    assert propagate.verify("t.csv").passed
    return pd.read_csv("t.csv")[name].values


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_points_give_what_a_grid_through_them_does(method):
    codes = np.random.default_rng(0).integers(0, 9, (2, 600, 700), "u1")
    write("a.tif", codes, nodata=0, tiled=True, blockxsize=256, blockysize=256)
    rows, columns = np.random.default_rng(1).integers(0, (599, 699), (500, 2)).T
    rows[:20], columns[20:40], rows[40:60] = 0, 0, 255  # at the edge, and between two tiles
    write("fine.tif", np.zeros((600, 700), "u1"), transform=at(0.3, 0.2))
    grid = propagate.open("a.tif", like="fine.tif", resampling=method).values
    points_at(rows + 0.8, columns + 0.7)
    found = results(f"calc a+1 a=a.tif --resampling {method}").reshape(-1, 2).T
    assert_close(found, grid[:, rows, columns] + 1)


def test_each_operand_is_sampled_on_its_own_grid_and_a_point_outside_keeps_its_row():
    write("a.tif", np.arange(12.0).reshape(3, 4))
    write("b.tif", np.arange(360.0)[None], crs=4326, transform=Affine(1, 0, 0.5, 0, -180, 90))
    points_at([0.5, 2.5, 99, np.nan], [1.5, 3.5, 0, 0], depth=[1, 2, 3, 4])
    line = "calc a+100*b+1000*depth a=a.tif b=b.tif --report r.json"
    assert_close(results(line), [2401, 3411, np.nan, np.nan])
    report = json.loads(Path("r.json").read_text())
    assert (report["counts"]["a.outside"], report["counts"]["b.outside"]) == (2, 1)
    assert Path("t.csv").read_text().startswith("id,lon,lat,depth,result\n000,")


@pytest.mark.parametrize(
    "keys",
    [
        "match=nearest",
        "match=previous,max_gap=5d",
        "match=linear",
        "match=linear,max_gap=25d,skip=nodata",
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no match")
def test_a_row_takes_what_match_gives_for_its_time(keys):
    write_days("{:%Y%m%d}.tif", DATES)
    random = np.random.default_rng(0)
    times = np.datetime64("2021-03-29", "ns") + random.integers(0, 900, 60).astype("m8[h]")
    rows, columns = random.integers(0, 12, (2, 60))
    points_at(rows + 0.5, columns + 0.5, time=np.where(rows == 3, np.datetime64("NaT"), times))
    distinct, steps = np.unique(times, return_inverse=True)
    maps = propagate.open(f"{PATTERN},{keys}", times=distinct).values
    expected = np.where(rows == 3, np.nan, maps[steps, rows, columns])
    assert_close(results(f"calc a a={PATTERN},{keys}"), expected)


def test_a_row_takes_the_scene_of_its_day_and_only_those_are_read(monkeypatch):
    scenes = write_days("{:%Y%m%dT%H}.tif", DATES + np.timedelta64(17, "h")).fillna(-1)
    write("h.tif", np.ones((12, 14)))
    times = ["2021-04-11", "2021-04-11 23:59", "2021-04-12", "2021-05-01 03:00", ""]
    points_at([1.5] * 5, [2.5] * 5, date=times)
    read_files, real = set(), GdalSource.read
    monkeypatch.setattr(GdalSource, "read", lambda x, at: read_files.add(id(x)) or real(x, at))
    line = "calc a*h a={date:%Y%m%dT%H}.tif h=h.tif --at p.csv -o t.csv --report r.json"
    assert "no date for 2 of the 5 rows" in command(line)
    first, last = scenes.values[[1, 3], 1, 2]
    assert_close(pd.read_csv("t.csv").result, [first, first, np.nan, last, np.nan])
    assert json.loads(Path("r.json").read_text())["counts"]["a.no_date"] == 2
    assert len(read_files) == 3


def test_a_row_takes_the_step_that_holds_it():
    t = write_months().fillna(0)
    times = ["2000-01-01", "2000-07-31 23:00", "2000-08-01", "2002-01-01"]
    pd.DataFrame({"lat": 0, "lon": -20, "time": times}).to_csv("p.csv")
    assert_close(results("calc t t=t.nc,fill=0"), [*t.values[[0, 6, 7], 4, 11], 0])


def test_hours_need_times_of_day():
    t = write_store("t.nc", np.datetime64("2020-01-01", "ns") + np.arange(48).astype("m8[h]"))
    points = pd.DataFrame({"lat": 55, "lon": 10, "time": ["2020-01-01 10:20", "2020-01-02 00:40"]})
    assert_close(checked(propagate.open("t.nc", at=points)), t.values[[10, 25], 1, 2])
    with pytest.raises(PropagateError, match="several steps on 2020-01-02"):
        propagate.open("t.nc", at=points.assign(time="2020-01-02"))


@pytest.mark.parametrize("has_times", [False, True])
def test_files_on_several_lattices(has_times):
    for number, date in enumerate(["20210401", "20210411"]):
        write(f"{date}_a.tif", np.full((4, 4), 1.0 + number), transform=at(0.3 * number))
    write("20210411_b.tif", np.full((4, 4), 7.0), transform=at(0.1, 3.2))
    times = {"date": ["2021-04-01", "2021-04-11", "2021-04-01", "2021-04-11"]} if has_times else {}
    points_at([2] * 4, [1, 3.5, 6, 6], **times)
    expected = [1, 2, np.nan, 7] if has_times else [1, 2, 1, 2, np.nan, 7, np.nan, 7]
    assert_close(results("calc a a={date:%Y%m%d}_?.tif"), expected)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_a_curvilinear_grid(method):
    rows, columns = np.mgrid[:30, :40]
    coords = {"lat": (("j", "i"), 40 + rows / 30 + columns / 90), "lon": (("j", "i"), columns / 20)}
    xr.DataArray(100.0 * rows + columns, coords, ("j", "i"), "v").to_netcdf("a.nc")
    row, column = np.array([[3.2, 20, 40], [7.9, 30.3, 5]])
    pd.DataFrame({"lat": 40 + row / 30 + column / 90, "lon": column / 20}).to_csv("p.csv")
    expected = [308, 2030, np.nan] if method == "nearest" else [327.9, 2030.3, np.nan]
    assert_close(results(f"calc v v=a.nc,resampling={method}"), expected, 1e-4)


def test_slopes_masks_flags_and_powers_are_as_on_a_grid():
    random = np.random.default_rng(0)
    write("dem.tif", random.uniform(0, 4, (12, 14)), edit={"units": ["m"]})
    write("qc.tif", random.integers(0, 4, (12, 14), "u2"))
    write(
        "vv.tif", random.uniform(-20, -5, (12, 14)), transform=at(0.4, 0.3), edit={"units": ["dB"]}
    )
    rows, columns = random.integers(1, 11, (2, 30))
    points_at(rows + 0.5, columns + 0.5)
    line = (
        "attenuate --signal vv.tif,resampling=bilinear --kappa 0.01 --path 5 --angle 30deg "
        "--azimuth 100deg --dem dem.tif --let qc=qc.tif --mask =(qc&1)==0 --name result"
    )
    command(f"{line} --like dem.tif -o grid.tif")
    assert_close(results(line), read("grid.tif")[rows, columns])


def test_a_series_at_each_point_can_be_reduced_and_has_a_sigma():
    stack = write_days("{:%Y%m%d}.tif", DATES)
    points_at([1.5, 7.5], [2.5, 3.5], k=[2, 3])
    series = stack.values[:, [1, 7], [2, 3]]
    line = f"calc k*a a={PATTERN} --reduce mean --sigma k=0.1"
    assert_close(results(line), np.nanmean(series, 0) * (2, 3))
    assert_close(pd.read_csv("t.csv").result_sigma, np.nanmean(series, 0) * 0.1)


def test_in_python_a_dataframe_or_a_geodataframe_gives_the_points():
    stack = write_days("{:%Y%m%d}.tif", DATES)
    points = points_at([1.5, 7.5], [2.5, 3.5]).set_index("id")
    shapes = gpd.GeoSeries.from_xy(points.lon, points.lat, crs=4326).to_crs(3035)
    shapes.to_file("p.gpkg")
    for given in (points, shapes, "p.csv", "p.gpkg"):
        a = propagate.open(PATTERN, at=given)
        assert (a.dims, a.point.values.tolist()) == (("time", "point"), ["000", "001"])
        assert_close(checked(calc("2 * a", a=a)), 2 * stack.values[:, [1, 7], [2, 3]])


def test_column_takes_both_kinds_of_at():
    write("k.tif", np.ones((2, 3, 4))), points_at([1.5], [1.5])
    line = "column --kappa k.tif --thickness 0.5 --cumulative --at middle --name result"
    assert_close(results(line), np.exp([-0.5, -1.5]))
    Path("job.toml").write_text(
        'model = "column"\noutput = "job.csv"\n[inputs]\nkappa = "k.tif"\nthickness = 0.5\n'
        '[options]\nat = "p.csv"'
    )
    command("batch job.toml")
    assert_close(pd.read_csv("job.csv").transmittance, [np.exp(-2)])


def test_a_wrong_position_fails_verification(monkeypatch):
    write("a.tif", np.arange(12.0).reshape(3, 4)), points_at([0.7, 1.5], [1.5, 2.5])
    real = sampling.places_of
    monkeypatch.setattr(
        sampling, "places_of", lambda *args: real(*args)._replace(rows=real(*args).rows + 0.5)
    )
    assert "verification failed" in command("calc a a=a.tif --at p.csv -o t.csv", 3)


def test_chunks_a_cluster_and_a_gpu_change_no_bit(cupy):
    write_days("{:%Y%m%d}.tif", DATES)
    points_at(*np.random.default_rng(0).uniform(0, 12, (2, 50)))
    texts = set()
    for options in ("", "--chunks 3", "--workers 1", "--backend cuda"):
        command(
            f"calc a/7 a={PATTERN},resampling=bilinear --at p.csv --overwrite -o t.csv {options}"
        )
        texts.add(Path("t.csv").read_text())
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        ("lat,lon\n15.0001,45.1534", "", "seem swapped"),
        ("lat,lon\n115,45", "", "seem swapped"),
        ("x,y\n500010,4999990", "", "Add crs="),
        ("a,b\n1,2", "", "needs the columns lon and lat"),
        ("lon,lat\n15,north", "", "line 2: lat is north"),
        ("lon,lat,date\n15,45,03/04/2021", "", "either order"),
        ("lon,lat,date\n15,45,44300", "", "no date"),
        ("lon,lat\n15,45", ",id=name", "unknown column 'name'"),
        ("lon,lat\n15,45", " --resampling average", "nearest or bilinear"),
        ("lon,lat\n15,45", " --like a.tif", "takes no --like"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(text, keys, words):
    write("a.tif", np.ones((12, 14)))
    Path("p.csv").write_text(text)
    assert words in command(f"calc a a=a.tif -o t.csv --at p.csv{keys}", 1)


@pytest.mark.parametrize("operand", ["one.nc", f"{PATTERN},time=2021-04-01", "{date:%Y%m}01.tif"])
def test_a_single_date_goes_only_with_its_own_rows_unless_it_is_matched(operand):
    write("20210401.tif", np.ones((3, 4)))
    propagate.save(propagate.open(PATTERN).isel(time=0), "one.nc")
    points_at([0.5] * 2, [0.5] * 2, time=["2021-04-01", "2021-07-01"])
    assert_close(results(f"calc a+1 a={operand}"), [2, np.nan])
    assert_close(results(f"calc a+1 a={operand},match=nearest"), [2, 2])
    assert_close(results(f"calc a+1 a={operand},match=nearest,max_gap=1d"), [2, np.nan])


def test_each_scene_of_a_dated_job_is_compared_with_the_rows_of_its_day():
    for day in ("01", "11"):
        write(f"202104{day}.tif", np.full((3, 4), int(day)))
    points_at([0.5] * 2, [0.5] * 2, time=["2021-04-01", "2021-04-11"])
    Path("job.toml").write_text(
        'model="calc"\nformula="a+1"\noutput="out/{date:%Y%m%d}.csv"\n'
        f'inputs.a="{PATTERN}"\noptions.at="p.csv"'
    )
    command("batch job.toml")
    assert_close(pd.read_csv("out/20210411.csv").result, [np.nan, 12])


def test_a_date_takes_the_rain_day_that_begins_on_it():
    starts = pd.date_range("2020-01-01T06:00", periods=4).values
    rain = xr.Dataset(
        {"rain": (("time", "lat", "lon"), np.arange(3.0).repeat(4).reshape(3, 2, 2))},
        {"time": starts[1:], "lat": [1.0, 0], "lon": [0.0, 1]},
    ).assign(bounds=(("time", "ends"), np.c_[starts[:-1], starts[1:]]))
    rain.time.attrs["bounds"] = "bounds"
    rain.to_netcdf("rain.nc", encoding={"time": {"units": "hours since 2020-01-01"}})
    Path("p.csv").write_text("lon,lat,date\n0,0,2020-01-02\n")
    assert results("calc r+0 r=rain.nc") == [1]


def test_columns_that_differ_in_their_brackets_stay_apart_and_a_bad_cell_is_named():
    write("a.tif", np.ones((3, 4)))
    points_at([0.5], [0.5], **{"SM (5 cm)": [0.25], "SM (20 cm)": [0.5], "obs": ["<LOD"]})
    assert results("calc 'a + SM_5_cm - 2*sm_20_cm' a=a.tif") == [0.25]
    assert "unknown name 'SM'" in command("calc a+SM a=a.tif --at p.csv -o u.csv", 1)
    assert "line 2: obs is <LOD" in command("calc a+obs a=a.tif --at p.csv -o u.csv", 1)


def test_a_tables_own_columns_survive_dimensions_of_their_names():
    for month in ("04", "05"):
        write(f"2021{month}01.tif", np.ones((3, 4)))
    points_at([0.5], [0.5], time=["early"], month=["x"])
    line = f"calc a+1 a={PATTERN} --at p.csv,time=none"
    for name, more in (("t.csv", ""), ("u.csv", "--reduce mean --by time.month")):
        command(f"{line} {more} -o {name}")
        table = pd.read_csv(name)
        assert (list(table.time), list(table.month)) == (["early"] * 2, ["x"] * 2)
        assert "passed" in command(f"info {name}")


def test_a_row_with_no_time_of_day_keeps_its_date():
    write("a.tif", np.ones((3, 4)))
    points_at([0.5] * 2, [0.5] * 2, date=["2020-01-02"] * 2, time=["10:30", ""])
    assert list(results("calc a+1 a=a.tif", "date")) == [
        "2020-01-02T10:30:00",
        "2020-01-02T00:00:00",
    ]


def test_placemarks_need_no_timestamp():
    write("a.tif", np.ones((3, 4)))
    points = points_at([0.5], [0.5])
    gpd.GeoSeries.from_xy(points.lon, points.lat, crs=4326).to_file("p.kml")
    assert propagate.open("a.tif", at="p.kml").values == [1]


def test_a_step_runs_at_the_points_on_any_grids_and_columns():
    write("a.tif", np.full((3, 4), 2))
    write("b.tif", np.full((3, 4), 3), transform=at(0.3, 0.2))
    points_at([1.5], [1.5], depth=[5])
    Path("job.toml").write_text(
        'model="calc"\nformula="step+1"\noutput="t.csv"\noptions.at="p.csv"\n'
        '[steps.step]\nmodel="calc"\nformula="a*b*c"\n'
        'inputs={a="a.tif", b="b.tif,resampling=bilinear", c="=depth"}'
    )
    command("batch job.toml")
    assert pd.read_csv("t.csv").result[0] == 31
    assert propagate.verify("t.csv").passed


def test_an_index_gives_the_ids_or_the_times():
    write("20210401.tif", np.ones((3, 4)))
    points = points_at([0.5] * 3, [0.5] * 3).drop(columns="id")
    assert list(propagate.open(PATTERN, at=points.iloc[[2, 0]]).point) == [2, 0]
    dated = points.set_axis(pd.date_range("2021-03-31", periods=3))
    with pytest.warns(propagate.PropagateWarning, match="no date for 2"):
        assert_close(propagate.open(PATTERN, at=dated).values, [np.nan, 1, np.nan])
    shapes = gpd.GeoSeries.from_xy(points.lon, points.lat, crs=4326).to_crs(UTM["crs"]).buffer(3)
    fields = gpd.GeoDataFrame({"id": list("abc")}, geometry=shapes)
    assert list(propagate.reduce(PATTERN, "mean", zones=fields.iloc[[2, 0]]).zone) == [2, 0]
    nested = fields.set_index([["x", "x", "y"], "id"])
    assert list(propagate.reduce(PATTERN, "mean", zones=nested).zone) == ["x a", "x b", "y c"]


@pytest.mark.parametrize(
    "time", ["2020-01-02 12:00 UTC+2", "2020-01-02 12:00 GMT+0200", "202001021000"]
)
def test_zones_of_time_count_eastwards(time):
    write("a.tif", np.ones((3, 4)))
    points_at([0.5], [0.5], time=[time])
    assert results("calc a+1 a=a.tif", "time") == ["2020-01-02T10:00:00"]


@pytest.mark.parametrize("time", ["2020-12-31 24:00", "2020-12-31T24:00:00", "31.12.2020 24:00"])
def test_the_hour_24_is_the_end_of_its_day(time):
    write("a.tif", np.ones((3, 4)))
    points_at([0.5], [0.5], time=[time])
    assert results("calc a+1 a=a.tif", "time") == ["2021-01-01"]


def test_a_point_beside_decimal_commas_is_refused_if_it_may_mark_thousands():
    write("a.tif", np.ones((3, 4)))
    Path("p.csv").write_text("lon;lat;elev\n15,0;45,1;1.250\n15,0;45,1;980\n")
    assert "line 2: elev is 1.250" in command("calc a+elev a=a.tif --at p.csv -o t.csv", 1)
