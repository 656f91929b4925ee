"""Patterns and lists: stacks, mosaics, and what they refuse."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateWarning, calc
from propagate.formats.gdal.reader import GdalSource
from propagate.patterns import match_of
from propagate_pipelines import run_batch
from tests.ops.regrid import rasters
from tests.ops.seasons import SHAPE, at, checked, days, write_days, write_store
from tests.support import assert_close, command, finish, read, start, write

DATES = days("2021-04-03", "2021-04-15", "2021-05-09")


@pytest.mark.parametrize(
    ("pattern", "name", "date"),
    [
        (
            "*IW?_{date:%Y%m%d}T*_VV.tif",
            "T1-IW2_20211119T0158Z_20250830T1203Z_VV.tif",
            (2021, 11, 19),
        ),
        ("*.A{date:%Y%j}.*.tif", "MCD.A2020366.h18.tif", (2020, 12, 31)),
        ("{date:%Y}/{date:%m}/a{date:%d}.tif", "2020/02/a29.tif", (2020, 2, 29)),
        ("*{date:%Y%m%d}*", "a_20211119015854.tif", (2021, 11, 19)),
        ("t_{date:%b%y}.nc", "t_JUL19.nc", (2019, 7)),
        ("{date:%Y-%m-%dT%H%M}[1].tif", "2020-01-02T0330[1].tif", (2020, 1, 2, 3, 30)),
        ("a?.tif", "a1.tif", None),
    ],
)
def test_a_name_gives_its_date(pattern, name, date):
    assert match_of(pattern, name).date == date


def test_files_stack_by_date_each_with_its_own_scale_and_nodata():
    expected = write_days("in/z{0:%j}_{0:%Y%m%d}.tif", DATES[::-1])[::-1]
    opened = propagate.open("in/*_{date:%Y%m%d}.tif")
    assert opened.dims == ("time", "y", "x")
    assert (opened.time.values == DATES).all()
    assert_close(opened.values, expected.values, rtol=1e-15)
    assert_close(checked(propagate.transmittance(0.5, opened)), np.exp(-expected.values))
    assert_close(checked(calc("a", a=opened[::-1, 3, ::2])), expected.values[::-1, 3, ::2])


def write_tiles():
    first, second = np.full((6, 8), 10, "u1"), np.full((7, 5), 3.5, "f4")
    first[4:, 6] = 255
    write("b_tile.tif", second, transform=at(3, 5))
    write("a_tile.tif", first, nodata=255, edit={"scales": [0.1]}, transform=at(1, 0))
    write("c_tile.tif", np.full((2, 2), -7, "i2"), transform=at(0, 12))
    expected = np.full((10, 14), np.nan)
    expected[3:10, 5:10], expected[:2, 12:] = 3.5, -7
    expected[1:7, :8] = np.where(first == 255, 3.5, 1.0)
    return expected


@pytest.mark.parametrize("chunks", [None, 3])
def test_the_first_valid_pixel_in_order_of_name_wins(chunks):
    expected = write_tiles()
    assert_close(checked(calc("a", a="?_tile.tif"), "o.tif", chunks=chunks), expected)
    assert rasters.Place.of("o.tif").transform == at()
    listed = propagate.open(["c_tile.tif", Path("b_tile.tif"), "a_*.tif"])
    assert_close(checked(calc("a", a=listed)), expected)
    assert_close(
        calc("a", a=["a_tile.tif", "b_tile.tif", "c_tile.tif"], backend="reference").values,
        expected,
    )


def test_the_bits_of_a_mosaic_are_those_of_the_winning_tile():
    (
        write("a.tif", np.array([[255, 6]], "u1"), nodata=255),
        write("b.tif", np.array([[-3, 1, 2]], "i2")),
    )
    assert checked(calc("(q&3)+0.1", q="?.tif"), "out.tif").ravel() == pytest.approx(
        [1.1, 2.1, 2.1]
    )


def test_a_chunk_opens_only_the_files_that_it_touches(monkeypatch):
    write_tiles()
    names, real = set(), GdalSource.read
    opened = propagate.open("?_tile.tif")
    monkeypatch.setattr(GdalSource, "read", lambda self, w: names.add(self.name) or real(self, w))
    assert checked(calc("a", a=opened[8:, 5:7]))[0, 0] == 3.5
    assert names == {"b_tile.tif"}


def test_tiles_on_different_lattices_need_a_grid_and_keep_their_order():
    for name, value, corner in (("a", 1, at(0, 0)), ("b", 2, at(0, 2.5)), ("c", 3, at(0, 5))):
        write(f"in/{name}.tif", np.full((4, 4), value, "u1"), transform=corner)
    assert "not on one lattice" in command("calc a a=in/*.tif -o o.tif", 1)
    assert "warning" not in command("calc a a=in/*.tif --res 5 -o o.tif --verify full")
    assert read("o.tif")[0].tolist() == [1] * 8 + [2] * 5 + [3] * 5
    assert "passed" in command("verify o.tif")
    assert "several lattices" in command("info in/*.tif")


def test_stores_with_time_axes_stack_in_order_of_date():
    parts = [
        write_store(name, days(*dates), seed)
        for seed, (name, dates) in enumerate(
            {"t_b.nc": ("2020-01-01", "2020-01-03"), "t_a.nc": ("2020-01-04", "2020-01-02")}.items()
        )
    ]
    expected = xr.concat(parts, "time").sortby("time")
    opened = propagate.open("t_*.nc", var="t2m")
    assert (opened.dims, opened.units) == (expected.dims, "K")
    assert_close(checked(calc("t", t=opened)), expected.values)
    some = propagate.open("t_*.nc", time=("2020-01-02", "2020-01-03"))
    assert_close(checked(calc("t", t=some)), expected.values[1:3])


def test_bands_and_tiles_go_with_dates():
    for day, tile in np.ndindex(2, 2):
        values = np.arange(3.0)[:, None, None] + np.full((2, 2), 10 * day + 100 * tile)
        write(f"in/{tile}_2020010{day + 1}.tif", values, transform=at(0, 2 * tile))
    found = checked(calc("a", a="in/?_{date:%Y%m%d}.tif"))
    assert found.shape == (2, 3, 2, 4)
    assert found[1, 2, 0].tolist() == [12, 12, 112, 112]


def test_what_does_not_belong_together_is_refused_by_name():
    def refusal(operand):
        return command(f"calc a a={operand} -o o.tif", 1)

    assert "no file matches" in refusal("*.tif")
    write("x_20200101_20200305.tif", np.ones(SHAPE))
    assert "two dates, 2020-01-01 and 2020-03-05" in refusal("*{date:%Y%m%d}*.tif")
    assert "does not fit x_2020" in refusal("x_{date:%Y}.tif")
    assert "needs a year" in refusal("x_2020{date:%m%d}*.tif")
    assert "%q is no part" in refusal("x_{date:%Y%q}*.tif")
    write("y_20200231.tif", np.ones(SHAPE))
    assert "20200231 where the pattern wants a date" in refusal("y_{date:%Y%m%d}.tif")
    write_store("twice.nc", days("2020-01-01", "2020-01-01"))
    assert "2020-01-01 more than once" in refusal("twic?.nc")
    for name, units in (("u1.tif", "m"), ("u2.tif", "km"), ("k1.tif", "K"), ("k2.tif", "degC")):
        write(name, np.ones(SHAPE), edit={"units": [units]})
    assert "u1.tif is in m and u2.tif in km" in refusal("u?.tif")
    assert "k1.tif is in K and k2.tif in degC" in refusal("k?.tif")
    write("m1.tif", np.ones((2, *SHAPE))), write("m2.tif", np.ones(SHAPE))
    assert "m1.tif has band 2, and m2.tif has one map" in refusal("m?.tif")


def test_files_that_hide_one_another_get_a_warning():
    write_days("in/{:%Y%m%d}.tif", DATES)
    with pytest.warns(PropagateWarning, match="To stack them"):
        assert propagate.open("in/*.tif").ndim == 2


@pytest.mark.skipif(os.name == "nt", reason="no file has such a name there")
def test_a_file_with_such_characters_in_its_name_is_that_file():
    write("a*.tif", np.ones(SHAPE)), write("a1.tif", np.ones((30, 30)))
    assert propagate.open("a*.tif").shape == SHAPE


def test_an_output_may_not_join_its_own_input():
    write_tiles()
    assert "would become one" in command("calc a a=*_tile.tif -o d_tile.tif", 1)


JOB = """
model = "transmittance"
output = "out/{tile}.nc"
inputs = { kappa = 0.5, path = "in/{tile}_*_{date:%Y%m%d}.tif,time=2021-04" }
"""


def test_a_new_file_that_matches_is_a_change_and_one_outside_the_period_is_none():
    expected = write_days("in/north_x_{:%Y%m%d}.tif", DATES)
    Path("job.toml").write_text(JOB)

    def status():
        (scene,) = run_batch("job.toml").scenes
        return scene.status

    assert [status(), status()] == ["done", "skipped"]
    assert_close(propagate.open("out/north.nc").values, np.exp(-expected.values[:2]))
    write("in/north_x_20210601.tif", np.ones(SHAPE))
    assert status() == "skipped"
    write("in/north_y_20210420.tif", np.ones(SHAPE))
    assert "has changed since" in command("verify out/north.nc", 1)
    assert status() == "done"
    os.rename("in/north_y_20210420.tif", "in/north_y_20210421.tif")
    assert status() == "done"


def test_info_and_a_dry_run_show_the_files():
    write_days("in/{:%Y%m%d}.tif", DATES)
    shown = command("info in/{date:%Y%m%d}.tif,time=2021-04,fill=0")
    assert all(
        part in shown for part in ("2, stored in 2 ways", "2021-04-03 to 2021-04-15", "336 of 336")
    )
    assert "3 files, 3 dates" in command("calc a a=in/{date:%Y%m%d}.tif -o o.tif --dry-run")


def test_a_date_whose_files_lie_outside_the_target_is_still_a_date():
    ones = np.ones((4, 4), "f4")
    write("a_20200101.tif", ones), write("a_20200111.tif", 3 * ones)
    write("a_20200105.tif", ones, transform=at(0, 50.5))
    keys = {"like": "a_20200101.tif", "match": "nearest", "times": ["2020-01-05", "2020-01-10"]}
    assert_close(propagate.open("a_{date:%Y%m%d}.tif", **keys)[:, 0, 0], [np.nan, 3])


def test_files_that_seem_to_hold_different_things_get_a_warning():
    for day, bands, name, level in ((1, ["VV", "VH"], "tmin", 500), (2, ["VH", "VV"], "tmax", 850)):
        write(f"b_2020010{day}.tif", np.ones((2, 2, 2), "u1"), edit={"descriptions": bands})
        array = xr.DataArray(np.ones((2, 2)), {"y": [1.0, 0], "x": [0, 1.0]})
        array.rename(name).to_netcdf(f"v_2020010{day}.nc")
        array.rename("t").assign_coords(level=level).to_netcdf(f"l_2020010{day}.nc")
    for pattern, words in (
        ("b_{}.tif,band=1", "bands VV"),
        ("v_{}.nc", "variable tmin"),
        ("l_{}.nc", "level 500"),
    ):
        with pytest.warns(propagate.PropagateWarning, match=f"{words}.*joined as one quantity"):
            propagate.open(pattern.format("{date:%Y%m%d}"))


def test_dated_bands_count_before_a_files_name_and_stack_along_time():
    for first in (1, 4):
        dates = [f"time=2020-01-0{first + k}" for k in range(3)]
        write(f"g_2020010{first}.tif", np.ones((3, 2, 2), "u1"), edit={"descriptions": dates})
    assert propagate.open("g_{date:%Y%m%d}.tif", time="2020-01-02/").sizes["time"] == 5
    assert propagate.open("g_{date:%Y%m%d}.tif", time="2020-01-05").sizes["time"] == 1


def test_a_month_in_a_name_is_within_any_period_that_it_touches():
    write_days("m_{:%Y%m}.tif", days("2020-05", "2020-06", "2020-07", "2020-08"))
    found = propagate.open("m_{date:%Y%m}.tif", time="2020-06-15/2020-07-15")
    assert found.time.dt.month.values.tolist() == [6, 7]


def test_steps_within_one_second_are_not_merged():
    write_store("s_1.nc", days("2020-01-01T00:00:00.0", "2020-01-01T00:00:00.5"))
    with pytest.raises(propagate.PropagateError, match="within one second"):
        propagate.open("s_?.nc")


def test_a_date_in_a_jobs_output_makes_a_scene_of_each():
    signal = write_days("vv_{:%Y%m%d}.tif", days("2020-01-02", "2020-01-09", "2020-02-01"))
    lai = write_days("lai_{:%Y%j}.tif", days("2020-01-01", "2020-01-11"), seed=1)
    Path("job.toml").write_text(
        'model = "calc"\nformula = "a*b"\noutput = "out/{date:%d%b}.tif"\n[inputs]\n'
        'b = "lai_{date:%Y%j}.tif,match=nearest"\na = "vv_{date:%Y%m%d}.tif,time=/2020-01"'
    )
    assert run_batch("job.toml").counts["done"] == 2
    for step, name in enumerate(("02Jan", "09Jan")):
        assert_close(read(f"out/{name}.tif"), signal.values[step] * lai.values[step])
    assert run_batch("job.toml").counts["skipped"] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="uses a resource limit")
@pytest.mark.parametrize("suffix", ["tif", "nc"])
def test_more_files_than_may_be_open(suffix):
    import resource

    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    write("one.tif", np.full((2, 2), 3, "u1"))
    command("calc a a=one.tif -o one.nc")
    for day in np.arange("2020-01-01", "2020-04-10", dtype="M8[D]"):
        shutil.copy(f"one.{suffix}", f"a_{day}.{suffix}")
    line = f"calc a a=a_{{date:%Y-%m-%d}}.{suffix} --reduce sum -o o.tif -j 2"
    assert "passed" in finish(start(line, preexec_fn=limit_open_files))
    assert (read("o.tif") == 300).all()
