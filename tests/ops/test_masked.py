"""`bits`, `keep`, `fill`, and masks."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateWarning, calc
from propagate_pipelines import run_batch
from tests.ops.regrid import rasters
from tests.ops.seasons import SHAPE, at, checked, days, write_days
from tests.support import assert_close, assert_same_bits, command, packed_scene, read, write

SCENE = "transmittance --kappa kappa.tif --path path.tif --verify full"


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_bits_are_taken_from_the_stored_integer_at_every_width(dtype):
    limits, top = np.iinfo(dtype), 8 * np.dtype(dtype).itemsize - 1
    codes = np.random.default_rng(0).integers(limits.min, limits.max, SHAPE, dtype, endpoint=True)
    codes[0, 0] = 77
    write("q.tif", codes, nodata=77, edit={"scales": [0.1]})
    bits = np.array([(int(code) >> top - 2) & 7 for code in codes.flat], float).reshape(SHAPE)
    bits[codes == 77] = np.nan
    assert_close(checked(calc("q", q=f"q.tif,bits={top - 2}:{top}")), bits)
    kept = propagate.open("q.tif", bits=(top - 2, top), keep=[(0, 1), 6])
    assert_close(checked(calc("q", q=kept)), np.where(np.isin(bits, [0, 1, 6]), bits, np.nan))


@pytest.mark.usefixtures("cupy")
def test_the_gpu_takes_the_same_bits():
    write("q.tif", np.arange(-84, 84, dtype="i2").reshape(SHAPE) * 300)
    found = [
        calc("q", q="q.tif,bits=9:15,keep=3:99", backend=one).values for one in ("cuda", "cpu")
    ]
    assert_same_bits(*found)


def test_keep_is_of_the_stored_values():
    write("a.tif", np.array([[3, 4, 5]], "u1"), edit={"scales": [10]})
    assert_close(propagate.open("a.tif", keep=[4, (5, None)]).values, [[np.nan, 40, 50]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--mask q.tif", "does not say what to keep"),
        ("--mask =2*path", "does not say what to keep"),
        ("--mask path=q.tif,bits=3", "does not say what to keep"),
        ("--mask 1", "does not say what to keep"),
        ("--mask q.tif,bits=8,keep=0", "has no bit 8"),
        ("--mask q.tif,bits=7:5,keep=0", "lowest first"),
        ("--mask q.tif,bits=5:7,keep=32", "shifted down"),
        ("--mask q.tif,keep=300", "has no code 300"),
        ("--mask f.tif,bits=1,keep=0", "no bits to take"),
        ("--mask pth=q.tif,keep=0", "Did you mean 'path'"),
        ("--mask angle=q.tif,keep=0 --angle 3deg", "a number has no pixels"),
    ],
)
def test_a_mask_that_makes_no_sense_is_refused(options, words):
    packed_scene(SHAPE), write("q.tif", np.ones(SHAPE, "u1")), write("f.tif", np.ones(SHAPE))
    assert words in command(f"{SCENE} {options} -o o.tif", 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_mask_s_removals_are_counted_and_no_other_bit_changes(dtype):
    expected = packed_scene(SHAPE)
    flags = np.random.default_rng(1).integers(0, 256, SHAPE, "u1")
    write("q.tif", flags)
    line = f"{SCENE} -t {dtype} --report r.json"
    command(f"{line} -o plain.tif")
    shown = command(
        f"{line} --mask q.tif,bits=5:7,keep=0:5 --mask =path>9 "
        "--mask kappa=q.tif,bits=0,keep=1 -o o.tif"
    )
    by_kappa = (flags & 1 == 0) & np.isfinite(read("kappa.tif"))
    first = np.isfinite(expected) & ~by_kappa & (flags >> 5 > 5)
    second = np.isfinite(expected) & ~by_kappa & ~first & (read("path.tif") <= 9)
    counts = json.loads(Path("r.json").read_text())["counts"]
    assert [counts[name] for name in ("kappa.mask", "mask", "mask2")] == [
        by_kappa.sum(),
        first.sum(),
        second.sum(),
    ]
    assert f"only 0:5 kept; removed {first.sum()} values" in shown
    assert "warning" not in shown
    assert_same_bits(read("o.tif"), np.where(by_kappa | first | second, np.nan, read("plain.tif")))
    command("verify o.tif")


def test_an_operand_s_mask_comes_before_its_resampling_and_the_result_s_is_never_interpolated():
    source, target = rasters.PAIRS["finer"]
    values = rasters.write_pair(source, target)
    flags = np.random.default_rng(1).integers(0, 3, (20, 25), "u1")
    source.moved((2, 0, 0, 0, 2, 0, 0, 0, 1), flags.shape).write("q.tif", flags)
    is_kept = np.kron(flags, np.ones((2, 2))) > 0
    line = "calc a a=a.tif --like like.tif --resampling bilinear --verify full --overwrite -o o.tif"
    for mask in ("a=q.tif,keep=1:2", "a==q>0 --let q=q.tif"):
        command(f"{line} --mask {mask}")
        assert_close(
            read("o.tif"), rasters.bilinear(np.where(is_kept, values, np.nan), source, target)
        )
        assert "passed" in command("verify o.tif")
    command(f"{line} --mask q.tif,keep=1:2")
    expected = rasters.bilinear(values, source, target)
    assert_close(
        read("o.tif"), np.where(rasters.nearest(is_kept, source, target) == 1, expected, np.nan)
    )


def test_a_condition_may_be_on_the_operand_that_it_masks():
    expected = packed_scene(SHAPE)
    command(f"{SCENE} --mask path==path<20 -o o.tif")
    assert_close(read("o.tif"), np.where(read("path.tif") < 20, expected, np.nan))


def test_each_tile_has_its_own_mask_and_the_next_makes_up_for_it():
    for name, column, value, flags in (("a", 0, 1, [0, 1, 1, 1]), ("b", 2, 2, [0, 1, 1, 0])):
        write(f"in/{name}.tif", np.full((1, 4), value, "u1"), transform=at(0, column))
        write(f"qc/{name}.tif", np.array([flags], "u1"), transform=at(0, column))
    shown = command("calc x x=in/*.tif --mask x=qc/*.tif,keep=0 -o o.tif --verify full")
    assert_close(read("o.tif"), [[1, np.nan, 2, np.nan, np.nan, 2]])
    assert "removed 3 values" in shown
    assert "passed" in command("verify o.tif")


def test_a_mask_has_the_operand_s_dates_or_says_how_to_match_them():
    dates = days("2021-04-01", "2021-04-09", "2021-04-17")
    values = write_days("a/{:%Y%j}.tif", dates)
    flags = np.array([np.full(SHAPE, k % 2, "u1") for k in range(3)])
    for date, one in zip(dates.astype("M8[D]").tolist(), flags, strict=True):
        write(f"q/{date:%Y%j}.tif", one)
    line = "calc a a=a/{date:%Y%j}.tif,time=2021-04-05/ --overwrite -o o.tif --mask"
    for name in ("", "a="):
        command(f"{line} {name}q/{{date:%Y%j}}.tif,keep=0")
        assert_close(read("o.tif"), np.where(flags == 0, values, np.nan)[1:])
        assert "passed" in command("verify o.tif")
        assert "lacks the dates 2021-04-17" in command(
            f"{line} {name}q/{{date:%Y%j}}.tif,keep=0,time=/2021-04-10", 1
        )
        command(f"{line} {name}q/{{date:%Y%j}}.tif,keep=0,time=/2021-04-02,match=previous")
        assert_close(read("o.tif"), values.values[1:])


def test_in_python_a_mask_is_a_file_a_condition_or_booleans():
    packed_scene(SHAPE)
    path = propagate.open("path.tif")
    expected = np.where(path.values > 20, read("kappa.tif"), np.nan)
    for mask in (
        "path.tif,keep=101:254",
        calc("p>20", p=path),
        (path > 20).compute(),
        [path.values > 20],
    ):
        assert_close(checked(calc("k", k=propagate.open("kappa.tif", mask=mask))), expected)
    assert propagate.verify(calc("k", k=propagate.open("kappa.tif", mask=path > 20))).passed
    assert_close(propagate.open("kappa.tif", mask=calc("p>20", p=path.compute())), expected)


def test_a_sigma_is_masked_as_its_result_is():
    packed_scene(SHAPE)
    command(f"{SCENE} --mask =path>20 --sigma path=1 --sigma-output s.tif -o o.tif")
    assert_close(read("s.tif"), read("o.tif") * 2 * read("kappa.tif"))
    write("qc.tif", (read("path.tif") > 20).astype("u1"))
    result = propagate.open(propagate.transmittance("kappa.tif", "path.tif"), mask="qc.tif,keep=1")
    assert_close(checked(propagate.uncertainty(result, {"path": 1})), read("s.tif"))


def test_a_job_file_has_a_list_or_a_table_of_masks():
    expected = packed_scene(SHAPE)
    job = 'model = "transmittance"\noutput = "o.tif"\n'
    job += 'inputs = { kappa = "kappa.tif", path = "path.tif" }\n'
    for masks in (
        'options.mask = ["=path>20"]',
        'mask = "=path>20"',
        'mask.kappa = "path.tif,keep=101:254"',
    ):
        Path("job.toml").write_text(job + masks)
        assert run_batch("job.toml").passed
        assert_close(read("o.tif"), np.where(read("path.tif") > 20, expected, np.nan))
        assert run_batch("job.toml").scenes[0].status == "skipped"


@pytest.mark.filterwarnings("ignore:.*of the target grid")
def test_fill_comes_last():
    source, target = rasters.PAIRS["finer"]
    values = rasters.write_pair(source, target)
    opened = propagate.open("a.tif", like="like.tif", resampling="bilinear", fill=0.25, units="m")
    expected = np.nan_to_num(rasters.bilinear(values, source, target), nan=0.25)
    assert_close(checked(propagate.transmittance("0.1 1/m", opened)), np.exp(-0.2 * expected))


def test_isnan_on_an_operand_points_to_fill():
    with pytest.warns(PropagateWarning, match="open x with fill="):
        propagate.fuse(lambda x: np.where(np.isnan(x), 0, x))(np.ones(3))


def overlapping_scenes():
    """The first is all cloud, and the second is clear."""
    dates = {"time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]")}
    for name, left, value, flag in (("a", 0, 999, 1), ("b", 2, 2, 0)):
        coords = dates | {"y": [1.0, 0.0], "x": left + np.arange(4.0)}
        for prefix, number in (("v", value), ("q", flag)):
            array = xr.DataArray(np.full((2, 2, 4), number, "i2"), coords, name="v")
            array.to_netcdf(f"{prefix}_{name}.nc")


@pytest.mark.parametrize("keys", ["", ",time=2020-01-02/"])
def test_each_of_two_overlapping_files_is_judged_by_its_own_flags(keys):
    overlapping_scenes()
    command(f"calc x x=v_?.nc{keys} --mask x=q_?.nc,keep=0 -o o.nc")
    assert_close(propagate.open("o.nc")[-1, 0], [np.nan, np.nan, 2, 2, 2, 2])
    assert "removed" not in command("verify o.nc")


def test_overlapping_flags_that_cannot_be_paired_are_refused_or_warned_of():
    overlapping_scenes()
    for mask in ("q_?.nc,keep=0", "x=q_?.nc,keep=0,match=nearest"):
        assert "judge another's" in command(f"calc x x=v_?.nc --mask {mask} -o o.nc", 1)
    with pytest.raises(propagate.PropagateError, match="judge another's"):
        propagate.open("v_?.nc", mask=propagate.open("q_?.nc", keep=0))
    assert "judged by another's" in command("calc x x=v_?.nc --let q=q_?.nc --mask =q<1 -o c.nc")
    assert "kept if any" in command("calc x x=v_a.nc --mask x=q_?.nc,keep=0 -o o.nc")
