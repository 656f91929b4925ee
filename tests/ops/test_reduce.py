"""Statistics along a dimension."""

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError, PropagateWarning, calc, reduce
from propagate.formats.cf.reader import StoreSource
from tests.ops.seasons import SHAPE, checked, write_store
from tests.support import assert_close, assert_same_bits, command, read, write

DATES = np.datetime64("2019-12-20", "ns") + np.arange(0, 60 * 24, 31).astype("m8[h]")

pytestmark = pytest.mark.filterwarnings("ignore:the data fill only part")


def rate_of(t):
    return np.exp(-0.65 / 8.617333262e-5 * (1 / t - 1 / 288.15))


def rates():
    return propagate.boltzmann("0.65 eV", temperature="t.nc", reference_temperature="15 degC")


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:every valid pixel")
@pytest.mark.parametrize("by", [None, "year", "month", "day"])
@pytest.mark.parametrize("statistic", ["mean", "sum", "min", "max", "std", "count", "median"])
def test_each_statistic_is_xarray_s(statistic, by):
    values = rate_of(write_store("t.nc", DATES, chunks=(7, 3, 5)))
    groups = values.resample(time={"year": "YS", "month": "MS", "day": "D"}[by]) if by else values
    expected = getattr(groups, statistic)("time").where(groups.count("time") > 0)
    result = reduce(rates(), statistic, by=by)
    expected = expected.sel(time=result.time) if by else expected
    np.testing.assert_allclose(
        checked(result), expected.values, rtol=3e-6, atol=1e-6 * (statistic == "std")
    )


def test_chunks_threads_blocks_and_a_cluster_change_no_bit(limit):
    write_store("t.nc", DATES, shape=(9, 40), chunks=(7, 4, 16))
    line = "boltzmann --energy 1eV --temperature t.nc --reduce std --by month --overwrite -o o.nc"

    def values(options):
        command(f"{line} {options}")
        return propagate.open("o.nc").values

    expected = values("-j 1")
    limit(reduced_block=100)
    for options in ("-j 2", "--chunks 7", "--workers 1"):
        assert_same_bits(values(options), expected)


@pytest.mark.parametrize("options", ["", "--verify full", "-t float64"])
def test_each_block_is_read_once_and_only_a_few_at_a_time(monkeypatch, limit, options):
    write_store("t.nc", DATES, shape=(9, 40))
    steps, real = [], StoreSource.read
    limit(reduced_block=9 * 40 * 4)
    monkeypatch.setattr(
        StoreSource, "read", lambda self, w: steps.append(range(99)[w[0]]) or real(self, w)
    )
    command(f"calc t/300 t=t.nc --reduce mean --by month -o o.nc {options}")
    assert sorted(step for run in steps for step in run) == list(range(len(DATES)))
    assert max(map(len, steps)) == 4


def test_sums_are_kept_in_float64():
    values = np.r_[1e8, np.ones(999), -1e8].astype("f4")
    assert reduce(values, "sum", over=0) == 999
    assert reduce(np.array([1e7 + 1, 1e7 + 3]), "std", over=0) == 1


def test_too_few_values_give_nodata():
    values = np.array([[[1, np.nan, np.nan]], [[3, 5, np.nan]]])
    write("a.tif", values)
    for options, expected in {
        "mean": [2, 5, np.nan],
        "mean --min-count 2": [2, np.nan, np.nan],
        "count --min-count 0": [2, 1, 0],
        "max --min-count 0": [3, 5, np.nan],
    }.items():
        assert "passed" in command(f"calc a a=a.tif --reduce {options} -o o.tif --overwrite")
        assert_close(read("o.tif"), [expected])


@pytest.mark.parametrize("name", ["o.nc", "o.zarr"])
def test_the_output_has_cell_methods_and_time_bounds(name):
    write_store("t.nc", DATES)
    propagate.save(reduce(rates(), "mean", by="month")[1:], name)
    saved = xr.load_dataset(name)
    assert saved[reduce(rates(), "max").name].cell_methods == "time: mean"
    assert saved.time.bounds == "time_bounds"
    expected = [["2020-01-01", "2020-02-01"], ["2020-02-01", "2020-02-18"]]
    assert saved.time_bounds.values.astype("M8[D]").astype(str).tolist() == expected
    propagate.save(reduce(reduce(rates(), "max", by="day"), "std"), name, overwrite=True)
    saved = xr.load_dataset(name)
    assert saved.time_bounds.values.astype("M8[D]").astype(str).tolist() == [
        "2019-12-20",
        "2020-02-18",
    ]
    assert propagate.verify(name).passed


def test_a_reduction_is_an_operand_like_any_other():
    values = write_store("t.nc", DATES)
    t = propagate.open("t.nc")
    anomaly = calc("t/m", t=t, m=reduce(t, "mean"))
    assert_close(checked(anomaly), (values / values.mean("time")).values)
    assert_close(checked(reduce(t, "max", over="longitude").T), values.max("longitude").values.T)
    coarse = propagate.open(reduce(t, "min"), like=t[0, 1:3], resampling="average")
    assert_close(checked(coarse), values.min("time").values[1:3])


@pytest.mark.parametrize("chunks", [None, 5])
def test_the_user_s_array_is_reduced_too(chunks):
    values = write_store("t.nc", DATES).drop_encoding()
    found = reduce(calc("t/9", t=values.chunk(chunks) if chunks else values), "mean", by="month")
    assert_close(found.values, (values / 9).resample(time="MS").mean().values)
    assert propagate.save(found, "o.nc").passed


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cases_are_counted_over_all_the_steps(dtype):
    heights = np.ones((3, *SHAPE), "f4")
    heights[:2, 0, 0] = -1
    write("h.tif", heights)
    shown = command(
        f"transmittance --kappa 1 --path h.tif --reduce mean --mask =path<1 -t {dtype} -o o.tif"
    )
    assert "removed 502 values" in shown
    assert "at 2 pixels" in shown


def test_decibels_get_a_warning_and_what_cannot_be_reduced_an_error():
    write("a.tif", np.ones((2, *SHAPE))), write("b.tif", np.ones(SHAPE))
    with pytest.warns(PropagateWarning, match="mean of decibels"):
        reduce("a.tif,units=dB", "mean")
    reduce("a.tif,units=dB", "max")  # a warning here would be an error
    for arguments, words in (
        ({"result": "b.tif"}, "no time and no stack"),
        ({"by": "month"}, "needs dates along 'band'"),
        ({"over": "bands"}, "Did you mean 'band'"),
        ({"statistic": "mode"}, "unknown statistic 'mode'. Valid"),
        ({"statistic": "p101"}, "a percentile such as p95"),
        ({"statistic": "max", "weights": "b.tif"}, "are for mean and std"),
        ({"per": "day"}, "is for an integral"),
        ({"statistic": "integral"}, "over time, over space or over both"),
    ):
        with pytest.raises(PropagateError, match=words):
            reduce(**{"result": "a.tif", "statistic": "mean", **arguments})
    assert "needs --reduce" in command("calc a a=a.tif --by month -o o.tif", 1)


def test_a_formula_that_leaves_decibels_as_they_are_is_warned_of_too():
    write("a.tif", np.full((3, 2, 2), -12, "f4"), edit={"units": ["dB"] * 3})
    assert "levels in dB" in command("calc x+1 x=a.tif --reduce mean -o a.nc")
    assert "levels in dB" not in command("calc 10**(x/10) x=a.tif --reduce mean -o b.nc")


def test_a_single_number_is_saved_and_verified():
    write("a.tif", np.arange(6, dtype="f4").reshape(2, 3))
    total = propagate.reduce(propagate.reduce("a.tif", "sum", over="x"), "sum", over="y")
    assert checked(total) == 15


def test_an_empty_list_of_dimensions_is_shown_as_it_was_given():
    with pytest.raises(PropagateError, match=r"nothing along \[\] to reduce"):
        reduce(np.ones((2, 3)), "mean", over=[])
