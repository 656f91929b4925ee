"""Selecting keeps the tree, and editing drops it."""

import copy
import os
import pickle

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import propagate
from propagate import VerificationError, calc
from propagate.engine.selection import Selection
from propagate.formats.gdal.reader import GdalSource
from tests.support import assert_close, command, read, write

SHAPE = {"time": 5, "y": 12, "x": 14}
DATES = np.datetime64("2020-01-01", "ns") + np.arange(5) * np.timedelta64(1, "D")


@pytest.fixture(autouse=True)
def stores(_in_own_folder):
    codes = np.random.default_rng(0).integers(0, 200, tuple(SHAPE.values()), "u1")
    write("a.tif", codes, edit={"scales": [0.01, 0.02, 0.03, 0.04, 0.05]}, mask=codes[0] > 9)
    cube = propagate.open("a.tif").rename(band="time").assign_coords(time=DATES)
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1, "grid_mapping": "spatial_ref"}
    cube.rename("v").to_netcdf("a.nc", encoding={"v": packing})


def indices(size):
    ends = st.none() | st.integers(-size, size)
    spans = st.builds(slice, ends, ends, st.sampled_from([None, 1, 2, 3, -1, -2]))
    lists = st.lists(st.integers(-size, size - 1), min_size=1, max_size=6)
    return st.integers(-size, size - 1) | spans.filter(lambda s: len(range(size)[s])) | lists


def changed(data, array):
    """One random step of those that keep the tree, as a function."""
    kind = data.draw(st.sampled_from(["isel", "isel", "isel", "transpose", "chunk", "squeeze"]))
    if kind == "isel" and array.dims:
        dims = data.draw(st.lists(st.sampled_from(array.dims), min_size=1, unique=True))
        index = {dim: data.draw(indices(array.sizes[dim])) for dim in dims}
        return lambda x: x.isel(index)
    if kind == "transpose":
        order = data.draw(st.permutations(array.dims))
        return lambda x: x.transpose(*order)
    return (lambda x: x.chunk(3) if x.chunks else x) if kind == "chunk" else xr.DataArray.squeeze


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["a.nc", "a.tif", "numpy", "dask"]))
def test_random_selections_before_and_after_a_model_equal_xarrays(limit, data, source):
    limit(widest_gap=2)
    limit(longest_run=5)
    lazy = propagate.open(source if "." in source else "a.nc")
    exact = lazy.compute()
    if "." not in source:
        lazy = propagate.open(exact if source == "numpy" else exact.chunk(4))
    for position in range(4):
        if position == 2:
            lazy, exact = calc("sqrt(v) + 1", v=lazy), np.sqrt(exact) + 1
        step = changed(data, exact)
        lazy, exact = step(lazy), step(exact)
    result = calc("3*t", t=lazy)
    assert_close(result.values, 3 * exact.values)
    report = propagate.verify(result)
    assert (report.verification.failed, report.valid) == (0, int(exact.count()))
    assert "not covered" not in report.verification.detail
    if report.valid and "." in source and result.ndim >= 2:
        assert propagate.save(result, "o.nc", overwrite=True, chunks=2).passed
        assert_close(xr.load_dataset("o.nc").result.transpose(*exact.dims), 3 * exact.values)
        assert propagate.verify("o.nc").passed


@pytest.mark.parametrize(
    "keep",
    [
        lambda a: a.sel(time=slice("2020-01-02", "2020-01-04"), x=slice(500_020, 500_100)),
        lambda a: a.sortby("y"),
        lambda a: a.sortby("time", ascending=False),
        lambda a: a.isel(time=[2]).squeeze(drop=True),
        lambda a: a.isel(time=np.array([True, False, True, True, False])),
        lambda a: a.to_dataset(name="v").isel(x=slice(3, None)).chunk(5).v,
        lambda a: a.T,
        lambda a: a.assign_coords(time=DATES + np.timedelta64(12, "h")),
        lambda a: copy.deepcopy(a[1:]),
        lambda a: pickle.loads(pickle.dumps(a[1:])),
    ],
)
@pytest.mark.parametrize("output", ["o.tif", "o.zarr"])
def test_the_tree_is_kept_on_an_opened_array_and_on_a_result(keep, output):
    opened = propagate.open("a.nc")
    for result in (calc("2*v", v=keep(opened)), keep(calc("2*v", v=opened))):
        report = propagate.save(result, output, overwrite=True)
        assert report.passed
        assert "int16" in report.inputs["v"]
        assert "passed (full)" in command(f"verify {output}")
        expected = 2 * keep(opened.compute()).transpose(..., "y", "x")
        assert_close(propagate.open(output).values, expected.values)


def set_a_pixel(array):
    array = array.copy()
    array[0, 0, 0] = 5
    return array


@pytest.mark.parametrize(
    "edit",
    [
        set_a_pixel,
        lambda a: set_a_pixel(a)[:2],
        lambda a: a + 1,
        lambda a: a.where(a > 1),
        lambda a: a.roll(x=1),
        lambda a: a.mean("time"),
        lambda a: a.astype("f4"),
        lambda a: a.copy(data=a.data[::-1] * 1),
        lambda a: a.isel(y=xr.DataArray([0, 3], dims="p"), x=xr.DataArray([1, 2], dims="p")),
    ],
)
def test_any_edit_drops_the_tree(edit):
    edited = edit(propagate.open("a.nc"))
    result = calc("2*v", v=edited)
    assert "int16" not in propagate.verify(result).inputs["v"]
    assert_close(result.values, 2 * edited.values)


def test_new_coordinates_are_no_selection():
    opened = propagate.open("a.tif")
    result = calc("v", v=opened.assign_coords(x=opened.x.values[::-1]))
    assert_close(result.values, read("a.tif"))


def test_only_what_is_selected_is_read(monkeypatch):
    windows, real = [], GdalSource.read
    monkeypatch.setattr(GdalSource, "read", lambda self, w: windows.append(w) or real(self, w))
    result = calc("2*v", v="a.tif").isel(band=[4, 0, 1], y=slice(2, 5))
    assert propagate.save(result, "o.tif", verify="full").passed
    assert windows == [(band, slice(2, 5), slice(0, 14)) for band in (slice(0, 2), slice(4, 5))]


def test_what_was_persisted_is_used_and_not_read_again(monkeypatch):
    held, expected = propagate.open("a.tif")[1:].persist(), read("a.tif")[1:]
    os.remove("a.tif")
    assert propagate.save(calc("2*v", v=held), "o.tif").passed
    assert_close(read("o.tif"), 2 * expected)


@pytest.mark.parametrize("source", ["file", "array"])
@pytest.mark.parametrize("index", [{"x": slice(2, 9)}, {"time": 1}, {"y": [5, 0, 3]}])
def test_a_window_that_is_off_by_one_fails_verification(monkeypatch, source, index):
    opened = propagate.open("a.nc")
    opened = opened if source == "file" else propagate.open(opened.compute())
    real = Selection.place_inputs

    def off_by_one(self, placement):
        ((name, inner),) = real(self, placement).items()
        dims, axis = list(inner.dims), list(SHAPE).index(*index)
        dims[axis] = dims[axis]._replace(picks=tuple(k + 1 for k in dims[axis].picks))
        return {name: inner.with_dims(dims)}

    monkeypatch.setattr(Selection, "place_inputs", off_by_one)
    with pytest.raises(VerificationError):
        propagate.save(calc("2*v", v=opened.isel(index)), "o.nc")


def test_arrays_with_a_tree_mix_with_any_other_dask_array():
    mine = calc("2*v", v="a.nc")
    other = xr.ones_like(mine).copy(data=da.ones(mine.shape, chunks=3))
    both = xr.Dataset({"mine": mine, "other": other})
    assert_close(both.compute().mine, mine.values)
    assert_close(both.persist().mine, mine.values)
    for total in (
        other + mine,
        mine + other,
        xr.apply_ufunc(np.add, other, mine, dask="parallelized"),
        xr.concat([other, mine], "k").sum("k", skipna=False),
    ):
        assert_close(total.values, mine.values + 1.0)


def test_a_selection_of_nothing_is_an_empty_result():
    assert calc("2*v", v=propagate.open("a.nc").sel(time="2020-01")[:0]).values.shape == (0, 12, 14)


def test_a_selection_of_a_result_in_memory_is_used_as_it_is_and_named_as_not_covered():
    first = calc("2*v", v=propagate.open("a.nc").compute())
    assert not propagate.verify(calc("t + 1", t=first)).verification.detail
    result = calc("t + 1", t=first[::-1])
    assert "not covered: t" in propagate.verify(result).verification.detail
    assert_close(result.values, first.values[::-1] + 1.0)
