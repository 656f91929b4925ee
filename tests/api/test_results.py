"""Whatever is made of a model's result rests on checked values, or says that it does not."""

import pickle

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from affine import Affine

import propagate
from propagate import PropagateError, PropagateWarning, VerificationError, calc, transmittance
from propagate.job.tags import read_recipe
from tests.engine.test_planted_faults import plant_in_result
from tests.formats.test_identity import many_zarr_chunks
from tests.support import assert_close, assert_same_bits, command, packed_scene, read, write


@pytest.fixture
def expected():
    return packed_scene()


def lazy():
    return transmittance(propagate.open("kappa.tif", chunks=40), "path.tif")


def in_memory():
    return transmittance(*(propagate.open(name).compute() for name in ("kappa.tif", "path.tif")))


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.values,
        lambda t: t.to_zarr("t.zarr", zarr_format=2),
        lambda t: (t + 1).mean().compute(),
        lambda t: propagate.save(calc("u", u=t * 2), "o.tif"),
        lambda t: propagate.open(t, like=write("g.tif", np.ones((70, 80), "u1"))).values,
    ],
)
def test_one_wrong_chunk_of_a_lazy_result_raises_however_it_is_used(expected, monkeypatch, use):
    wrong = [(30, 10), (70, 80)]
    plant_in_result(monkeypatch, lambda array: array.shape in wrong and array.__imul__(1.001))
    with pytest.raises(VerificationError, match="not handed out") as caught:
        use(lazy())
    assert pickle.loads(pickle.dumps(caught.value)).report.verification.failed


def test_a_lazy_result_on_the_gpu_is_checked_and_stays_there(cupy, monkeypatch):
    depth = np.random.default_rng(0).random((200, 30), "f4")
    on_gpu = da.from_array(cupy.asarray(depth), 100, asarray=False, name=False)
    result = transmittance(optical_depth=on_gpu).blocks[0].compute()
    assert isinstance(result, cupy.ndarray)
    assert_close(result.get(), np.exp(-2.0 * depth[:100]))
    plant_in_result(monkeypatch, lambda array: array.fill(0))
    with pytest.raises(VerificationError):
        transmittance(optical_depth=on_gpu).compute()


def test_a_lazy_chunk_that_cannot_be_vouched_for_warns(expected):
    with pytest.warns(PropagateWarning, match="a chunk is unverified"):
        calc("(a + 1e8) - 1e8", a="kappa.tif").compute()


def test_what_xarray_made_of_results_is_unverified_says_so_and_keeps_their_recipes(expected):
    mean = (lazy() + calc("2*h", h="path.tif")) / 2
    with pytest.warns(PropagateWarning, match="cannot be verified"):
        report = propagate.save(mean, "o.tif", verify="full")
    assert report.verification.status == "unverified"
    assert {node.get("model") for node in read_recipe("o.tif")["nodes"]} == {
        "calc",
        "transmittance",
        None,
    }
    propagate.save(mean, "quiet.tif", verify="off")


@pytest.mark.parametrize(
    "outside",
    [
        lambda t: t * 1,
        lambda t: t.compute(),
        lambda t: t.persist(),
        lambda t: t.persist() + 0,
        lambda t: t.data * 1,
    ],
)
def test_an_operand_that_was_computed_from_a_model_is_named_as_not_covered(expected, outside):
    report = propagate.save(calc("mine + h", mine=outside(lazy()), h="path.tif"), "o.tif")
    assert report.passed
    assert "not covered: mine (computed from a model's result" in repr(report)


def test_an_operand_that_no_model_made_is_covered(expected):
    assert propagate.verify(calc("h", h=propagate.open("path.tif") * 2)).verification.detail == ""


def test_the_files_behind_an_edited_array_are_still_watched_and_protected():
    store, _ = many_zarr_chunks(1)
    result = calc("a", a=propagate.open(store) * 2)
    with pytest.raises(PropagateError, match="also an input"):
        propagate.save(result, store, overwrite=True)
    zarr.open_array(f"{store}/v", mode="r+")[-2:] = 7
    with pytest.raises(PropagateError, match="has changed since it was opened"):
        propagate.save(result, "o.tif")


def test_a_model_and_a_chain_on_unchunked_data_are_saved_verified(expected):
    first = in_memory()
    assert isinstance(first.data, np.ndarray)
    for result, factor in ((first, 1), (calc("2*t", t=first), 2)):
        report = propagate.save(result, "o.tif", overwrite=True)
        assert (report.passed, report.verification.detail) == (True, "")
        assert_close(read("o.tif"), factor * expected)
    assert len(pickle.dumps(first)) < 2 * first.nbytes


def test_a_fault_in_a_model_on_unchunked_data_fails_its_save(expected, monkeypatch):
    plant_in_result(monkeypatch, lambda array: array.__imul__(0.5))
    with pytest.raises(VerificationError):
        propagate.save(in_memory(), "o.tif")


@pytest.mark.parametrize("edited", ["result", "operand", "first stage"])
def test_unchunked_data_that_was_edited_is_saved_as_it_is_and_unverified(edited):
    height = xr.DataArray(np.ones((30, 40), "f4"), dims=("y", "x"))
    first = transmittance(0.1, height)
    if edited == "first stage":
        first[0, 1] = 5  # where only computing it again finds it
    result = calc("2*t", t=first)
    if edited != "first stage":
        (result if edited == "result" else height)[0, 0] = 5
    with pytest.warns(PropagateWarning, match="cannot be verified"):
        assert not propagate.save(result, "o.tif").passed
    assert_close(read("o.tif"), result.values, 0)


KEYS = [
    {"scale": 0.5, "offset": -3},
    {"nodata": [7, (100, 120)], "units": "m"},
    {"valid": (10, 200), "recode": {3: -1}},
    {"clip": (20, 50), "recode": {np.nan: 0}},
    {"band": 2},
]


@pytest.mark.parametrize("keys", KEYS, ids=str)
@pytest.mark.parametrize("kind", ["in memory", "chunked", "opened", "result"])
def test_open_decodes_and_masks_an_array_as_it_does_a_file(keys, kind):
    values = np.random.default_rng(0).integers(0, 250, (2, 20, 30)).astype("f4")
    values[:, 3] = np.nan
    array = propagate.open(write("a.tif", values))
    array = {
        "in memory": array.compute(),
        "chunked": array.compute().chunk(7),
        "opened": array,
        "result": calc("a", a=array),
    }[kind]
    mine, usual = (propagate.open(source, **keys) for source in (array, "a.tif"))
    assert mine.attrs.get("units") == usual.attrs.get("units")
    assert_same_bits(calc("v", v=mine).values, calc("v", v=usual).values)
    assert propagate.save(calc("v", v=mine), "o.tif", verify="full").passed
    if kind == "result":
        assert propagate.verify("o.tif").passed


def test_open_applies_keys_to_an_arrays_own_packing():
    attrs = {"scale_factor": 0.1, "_FillValue": 255}
    packed = xr.DataArray(np.array([[10, 255, 250]], "u1"), dims=("y", "x"), attrs=attrs)
    assert_close(propagate.open(packed, nodata=250).values, [[1, np.nan, np.nan]])
    assert_close(propagate.open(packed, scale=2).values, [[20, np.nan, 500]])


def test_open_regrids_an_array_and_a_result_after_it_is_computed(expected):
    like = write("g.tif", np.ones((35, 45), "u1"), transform=Affine(20, 0, 5e5, 0, -20, 5e6))
    propagate.save(lazy(), "t.tif")
    usual = propagate.open("t.tif", like=like, resampling="average")
    for array, dtype in ((lazy(), "f4"), (lazy().compute(), "f8")):
        regridded = propagate.open(array, like=like, resampling="average")
        xr.testing.assert_equal(regridded, usual.astype(dtype))
    result = calc("2*t", t=propagate.open(lazy(), like=like, resampling="average"))
    assert propagate.save(result, "o.tif").verification.detail == ""
    assert "passed (full)" in command("verify o.tif")
    with pytest.raises(PropagateError, match="under a resampling"):
        propagate.gradient(result, "path")
