"""What a chunk needs several times is computed once, and that changes no value or count."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from affine import Affine

import propagate
from propagate.engine.reuse import Reuse
from propagate.ops.regrid.stage import Regrid
from tests.support import assert_close, assert_same_bits, command, read, write

JOB = (
    "calc 'k*a*b' k=2 'a=a{date:%Y%m%d}.tif' --like a20210105.tif --overwrite --verify full "
    "'b=b{date:%Y%m%d}.tif,match=linear,max_gap=9d,skip=nodata,resampling=bilinear' "
    "--mask 'b=q{date:%Y%m%d}.tif,keep=0' --report r.json"
)


@pytest.fixture
def stacks():
    random = np.random.default_rng(0)
    fine, coarse = (
        Affine(10, 0, 500_000, 0, -10, 5_000_000),
        Affine(1e-3, 0, 14.998, 0, -1e-3, 45.155),
    )
    for day in (5, 8, 11, 14):
        write(
            f"a202101{day:02}.tif", random.random((48, 48), "f4"), transform=fine, crs="EPSG:32633"
        )
    for day in range(1, 20, 3):
        place = {"transform": coarse, "crs": "EPSG:4326"}
        write(f"b202101{day:02}.tif", random.integers(1, 60, (12, 12), "u1"), nodata=255, **place)
        write(f"q202101{day:02}.tif", (random.random((12, 12)) < 0.1).astype("u1"), **place)


def test_reuse_changes_no_value_and_no_count(stacks, limit):
    def run():
        summary = command(f"{JOB} --reduce mean --sigma k=0.1 --sigma-output s.tif -o t.tif")
        assert int(re.search(r"removed ([\d,]+)", summary)[1].replace(",", "")) > 100
        with open("r.json") as file:
            report = json.load(file)
        return read("t.tif"), read("s.tif"), report["counts"], report["sigma"]["counts"]

    limit(reduced_block=48 * 48)
    reusing = run()
    limit(reused_bytes=0)
    plain = run()
    assert_same_bits(np.array(reusing[:2]), np.array(plain[:2]))
    assert reusing[2:] == plain[2:]


def test_a_date_is_resampled_for_all_the_dates_that_it_serves(stacks, limit, monkeypatch):
    loads, load = [], Regrid.load

    def counted(self, loader, placed, form):
        loads.append(self.method)
        return load(self, loader, placed, form)

    monkeypatch.setattr(Regrid, "load", counted)
    limit(reduced_block=48 * 48)
    command(f"{JOB} --reduce mean,max -j 1 -o t.nc")
    with_reuse = loads.count("bilinear")
    loads.clear()
    limit(reused_bytes=0)
    command(f"{JOB} --reduce mean,max -j 1 -o t.nc")
    assert 0 < with_reuse < loads.count("bilinear") / 2
    assert propagate.verify("t.nc").passed


def test_nothing_is_kept_of_a_stage_until_it_is_asked_twice_and_then_only_so_much(limit):
    limit(reused_bytes=400)
    reuse, computed = Reuse(), []
    for part in "abab" + "ab" + "cdef" + "fa":
        assert reuse.get("stage", part, 100, lambda x=part: computed.append(x) or x) == part
    assert "".join(computed) == "abab" + "cdef" + "a"


@pytest.mark.parametrize("is_lazy", [True, False])
@pytest.mark.parametrize("step", ["match", "regrid", "points"])
def test_the_same_values_under_other_coordinates_are_not_taken_for_one(stacks, step, is_lazy):
    stack = propagate.open("a{date:%Y%m%d}.tif")
    stack = stack if is_lazy else stack.compute()
    moved = stack.assign_coords(x=stack.x + 20)
    if step == "match":
        moved = stack.assign_coords(time=stack.time + np.timedelta64(3, "D"))
        options = {"times": ["2021-01-11"], "match": "nearest"}
        expected = stack.values[2] - stack.values[1]
    elif step == "regrid":
        options = {"like": stack[0, :, 2:].drop_vars("time")}
        expected = stack.values[..., 2:] - stack.values[..., :-2]
    else:
        Path("p.csv").write_text("x,y\n500055,4999995\n")
        options = {"at": "p.csv,crs=EPSG:32633"}
        expected = stack.values[:, 0, 5] - stack.values[:, 0, 3]
    a, b = (propagate.open(array, **options) for array in (stack, moved))
    assert_close(propagate.calc("a - b", a=a, b=b).values.squeeze(), expected)
