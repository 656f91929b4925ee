"""A scene depends on the files that it uses, and its operands on the same file of a set."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateWarning
from propagate.conventions.spec import FileSpec
from propagate.formats import file_set
from propagate_pipelines import run_batch
from tests.support import assert_close, command, read, write

ONES = np.ones((2, 4), "f4")
DATED = "{date:%Y%m%d}"


def dated_job(lai=f"lai/{DATED}.tif,match=linear", more=""):
    for day in (1, 11, 21):
        write(f"lai/202106{day:02}.tif", ONES * day)
        write(f"qc/202106{day:02}.tif", ONES.astype("u1"))
    for day in (3, 11, 19):
        write(f"vv/202106{day:02}.tif", ONES)
    Path("job.toml").write_text(
        f'model="calc"\nformula="v*lai"\noutput="out/{DATED}.tif"\n{more}\n'
        f'inputs.v="vv/{DATED}.tif"\ninputs.lai="{lai}"'
    )


def redone():
    return [scene.scene[-2:] for scene in run_batch("job.toml").scenes if scene.status != "skipped"]


def results():
    return [read(path)[0, 0] for path in sorted(Path("out").glob("*.tif"))]


@pytest.mark.parametrize(
    ("match", "values", "after_a_new_17th"),
    [
        ("linear", [3, 11, 19], ["19"]),
        ("nearest", [1, 11, 21], ["19"]),
        ("previous", [1, 11, 11], ["19"]),
    ],
)
def test_a_new_date_redoes_only_the_scenes_that_use_it(match, values, after_a_new_17th):
    dated_job(f"lai/{DATED}.tif,match={match}", f'mask="lai=qc/{DATED}.tif,keep=1"')
    assert redone() == ["03", "11", "19"]
    assert_close(results(), values)
    for folder in ("lai", "qc"):
        write(f"{folder}/20211201.tif", ONES.astype("u1"))
    assert not redone()
    assert propagate.verify("out/20210603.tif").passed
    for folder in ("lai", "qc"):
        write(f"{folder}/20210617.tif", ONES.astype("u1"))
    assert redone() == after_a_new_17th


def test_the_results_mask_has_only_its_own_date():
    dated_job("1", f'mask="vv/{DATED}.tif,keep=1"')
    redone()
    write("vv/20210630.tif", ONES)
    assert redone() == ["30"]


def test_sigmas_observations_and_weights_have_only_the_scenes_date():
    for day in (1, 2):
        write(f"v/2021060{day}.tif", ONES)
        write(f"extra/2021060{day}.tif", ONES * day)

    def run(suffix, more):
        Path("job.toml").write_text(
            f'model="calc"\nformula="k*v"\noutput="out/{DATED}.{suffix}"\n'
            f'inputs={{k=3, v="v/{DATED}.tif"}}\n{more}'
        )
        return [scene.report for scene in run_batch("job.toml", overwrite=True).scenes]

    extra = f'"extra/{DATED}.tif"'
    reports = run("tif", f'sigma.v={extra}\nsigma_output="sigma/{DATED}.tif"')
    assert [(report.sigma.min, report.sigma.max) for report in reports] == [(3, 3), (6, 6)]
    reports = run("json", f'fit={{observed={extra}, free={{k=[0, 9]}}, over="all"}}')
    assert_close([report["k"].max for report in reports], [1, 2])
    reports = run("nc", f'options={{reduce="mean", over="space", weights={extra}}}')
    assert [report.max for report in reports] == [3, 3]


def test_files_with_their_own_time_axes_count_by_those():
    def month(number):
        days = np.array([f"2021-{number:02}-{day:02}" for day in (1, 28)], "M8[ns]")
        stack = xr.concat([propagate.open("vv/20210603.tif") * k for k in (1, 28)], "time")
        propagate.save(stack.assign_coords(time=days).rename("lai"), f"{number}.nc")

    dated_job("?.nc,match=linear")
    month(6)
    redone()
    assert_close(results(), [3, 11, 19])
    month(7)
    assert not redone()


def test_a_job_reads_each_files_metadata_once(monkeypatch):
    dated_job()
    opened, real = Counter(), file_set.open_file
    monkeypatch.setattr(
        file_set, "open_file", lambda spec, *rest: opened.update([spec.path]) or real(spec, *rest)
    )
    assert run_batch("job.toml", num_threads=1).passed
    assert sorted(opened.values()) == [1] * 6


@pytest.fixture
def two_passes():
    """The first signal has a gap where the second pass overlaps it, and its angle has none."""
    write("a.tif", [ONES * [1, 1, 1, np.nan], ONES * 10])
    write("b.tif", [ONES * 2, ONES * 20], transform=Affine(10, 0, 500_020, 0, -10, 5_000_000))


@pytest.mark.parametrize("options", ["", "--backend reference", "--crs EPSG:32633 --res 10"])
def test_bands_of_one_set_come_from_the_same_file(two_passes, options):
    command(f"calc s+i s=?.tif,band=1 i=?.tif,band=2 {options} -o out.tif")
    assert read("out.tif")[0].tolist() == [11, 11, 11, 22, 22, 22]
    assert propagate.verify("out.tif").verification.status != "failed"


def test_also_where_one_band_has_a_mask_for_each_file(two_passes):
    write("qc/a.tif", (ONES * [1, 1, 0, 1]).astype("u1"))
    write("qc/b.tif", ONES.astype("u1"), transform=Affine(10, 0, 500_020, 0, -10, 5_000_000))
    command("calc s+i s=?.tif,band=1 i=?.tif,band=2 --mask s=qc/?.tif,keep=1 -o out.tif")
    assert read("out.tif")[0].tolist() == [11, 11, 22, 22, 22, 22]
    assert propagate.verify("out.tif").passed


def test_bands_that_python_opened_apart_get_a_warning(two_passes):
    with pytest.warns(PropagateWarning, match="joined apart"):
        propagate.calc("s+i", s=propagate.open("?.tif", band=1), i=propagate.open("?.tif", band=2))
    assert propagate.calc("s+i", s="?.tif,band=1", i="?.tif,band=2").values[0, 3] == 22


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_warning_counts_only_what_the_masks_leave(backend):
    write("t.tif", ONES * [0.5, 2, 2, 2])
    write("land.tif", (ONES * [1, 1, 0, 0]).astype("u1"))
    line = "invert --transmittance t.tif --kappa 1 --mask land.tif,keep=1 -o out.tif"
    printed = command(f"{line} --backend {backend}")
    assert "2 pixels" in printed.partition("warning")[2]
    assert "removed 4 values" in printed


def test_a_summary_has_the_names_that_were_typed():
    write("n.tif", ONES)
    printed = command(
        "transmittance --kappa 1 --let n=n.tif --let savi==n/2 --path =savi*2,clip=0: "
        "--mask n.tif,keep=1 --mask '=n>0' -o out.tif"
    )
    names = [line.split("  ")[0] for line in printed.splitlines()]
    assert {"kappa", "path", "savi", "n", "mask"} <= set(names)
    assert not [name for name in names if "values" in name or name == "mask2"]


def test_a_matched_input_keeps_its_extent_on_a_date_that_lacks_a_tile():
    east = Affine(10, 0, 500_040, 0, -10, 5_000_000)
    write("vv/20210601.tif", np.ones((2, 8), "f4"))
    for name in ("w_20210601", "w_20210701"):
        write(f"lai/{name}.tif", ONES)
    write("lai/e_20210701.tif", ONES, transform=east)
    result = propagate.calc("v*lai", v=f"vv/{DATED}.tif", lai=f"lai/?_{DATED}.tif,match=nearest")
    assert_close(result.values[0, 0], [1] * 4 + [np.nan] * 4)


def test_a_matched_input_keeps_its_extent_where_the_needed_file_is_smaller():
    for name in ("vv/20210601", "lai/20210701"):
        write(f"{name}.tif", np.ones((2, 8), "f4"))
    write("lai/20210601.tif", ONES)
    for options in (f"l=lai/{DATED}.tif,match=nearest", f"l=1 --mask lai/{DATED}.tif,keep=1"):
        command(f"calc v*l v=vv/{DATED}.tif {options} -o t.tif --overwrite")
        assert_close(read("t.tif")[0], [1] * 4 + [np.nan] * 4)


def test_a_month_that_only_its_name_dates_is_matched_as_that_month():
    write("vv/20210610.tif", ONES)
    for month in (6, 7):
        field = propagate.open("vv/20210610.tif").compute() * month
        field.expand_dims(time=np.array(["1970"], "M8[ns]")).rename("v").to_netcdf(
            f"2021{month:02}.nc"
        )
    months = "{date:%Y%m}.nc,time=2021-06-05/,match=nearest"
    assert (propagate.calc("v*m", v=f"vv/{DATED}.tif", m=months) == 6).all()
    members = file_set.open_file_set(FileSpec("{date:%Y%m}.nc"))
    assert len(members.origin.identity.labels) == 4  # the files, and the dates that they were given


def test_bands_of_one_set_whose_dates_are_spelt_differently(two_passes):
    for name in "ab":
        Path(f"{name}.tif").rename(f"{name}20210603.tif")
    line = f"calc s+i s=?{DATED}.tif,band=1,time=2021-06 i=?{DATED}.tif,band=2"
    for keys in ("time=2021-06-01/2021-06-30", "match=nearest"):
        assert "warning" not in command(f"{line},{keys} -o t.tif --overwrite")
        assert read("t.tif")[0, 3] == 22
    assert "joined apart" in command(f"{line},fill=0 -o t.tif --overwrite")
