"""A repeated call reuses its program, and never anything that has changed."""

import gc
import weakref

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError, PropagateWarning, calc, transmittance
from propagate.api import repeats
from propagate.engine.plan import Plan
from propagate.engine.program import Program
from propagate.errors import GridError
from tests.support import assert_close, assert_same_bits, write

RANDOM = np.random.default_rng(0)


def raster(dtype="f4", west=0.0, **attrs):
    coords = {"y": np.arange(3.0), "x": west + np.arange(4.0), "level": 850}
    return xr.DataArray(
        RANDOM.uniform(1, 9, (3, 4)).astype(dtype), coords, attrs=attrs, dims=("y", "x")
    )


def warmed(call):
    for _ in range(3):
        result = call()
    return result


def test_further_calls_trace_nothing_and_give_what_the_first_would(monkeypatch):
    path, traces, real = raster(units="m", seed=1), [], Program._trace
    first = transmittance("0.1 dB/m", path)
    warmed(lambda: transmittance("0.1 dB/m", raster(units="m", seed=1)))
    monkeypatch.setattr(Program, "_trace", lambda *args: traces.append(1) or real(*args))
    again = transmittance("0.1 dB/m", path)
    assert not traces
    xr.testing.assert_identical(again, first)
    assert again.encoding.keys() == first.encoding.keys()


@pytest.mark.parametrize(
    ("attrs", "metres"),
    [
        ({"scale_factor": 0.2}, lambda codes: 0.2 * codes),
        ({"add_offset": 1.0}, lambda codes: 0.1 * codes + 1),
        ({"units": "cm"}, lambda codes: 0.001 * codes),
        ({"_FillValue": 3}, lambda codes: np.where(codes == 3, np.nan, 0.1 * codes)),
    ],
)
def test_an_attribute_that_is_changed_in_place_counts(attrs, metres):
    path = raster("u1", scale_factor=0.1, units="m")
    path[0, 0] = 3
    warmed(lambda: transmittance("0.1 1/m", path))
    path.attrs.update(attrs)
    for _ in range(3):
        assert_close(transmittance("0.1 1/m", path).values, np.exp(-0.2 * metres(path.values)))


def test_other_numbers_options_and_types_count():
    path = raster()
    for kappa in (0.1, 0.1, 0.1, 0.2, 0.1, 0.3):
        assert_close(transmittance(kappa, path).values, np.exp(-2 * kappa * path.values))
        absorbed = transmittance(kappa, path, quantity="absorptance")
        assert_close(absorbed.values, -np.expm1(-2 * kappa * path.values))
        codes = path.values.astype("u1")
        assert_close(transmittance(kappa, codes), np.exp(-2 * kappa * codes))
        assert_close(transmittance((kappa, "1/km"), (codes, "m")), np.exp(-2e-3 * kappa * codes))


def test_a_new_number_is_checked_each_time():
    path = raster()
    warmed(lambda: transmittance(0.1, path))
    with pytest.raises(PropagateError, match="NaN"):
        transmittance(np.nan, path)


def test_another_grid_is_refused_or_kept():
    kappa = raster()
    warmed(lambda: transmittance(kappa, raster()))
    for _ in range(3):
        with pytest.raises(GridError):
            transmittance(kappa, raster(west=0.5))
        assert transmittance(raster(west=7), raster(west=7)).x[0] == 7


def test_no_edit_of_an_operand_or_a_result_reaches_a_later_call():
    for _ in range(4):
        path = raster(comment="edited")
        result = transmittance(0.1, path)
        assert (result.level, result.attrs["units"], result.x.attrs) == (850, "1", {})
        path.level.values[...] = result.level.values[...] = 0
        result.attrs["units"] = result.x.attrs["units"] = "K"


def test_one_array_twice_is_not_taken_for_two():
    a, b = raster(), raster()
    assert_same_bits(warmed(lambda: calc("a - 2*b", a=a, b=a)).values, -a.values)
    assert_same_bits(warmed(lambda: calc("a - 2*b", a=a, b=b)).values, (a - 2 * b).values)


def test_each_call_warns():
    for _ in range(4):
        with pytest.warns(PropagateWarning, match="negative"):
            transmittance(0.1, -raster())


def test_a_function_may_change_between_calls():
    factors = [1.0]
    scaled = propagate.fuse(lambda x: factors[0] * x)
    warmed(lambda: scaled(np.ones(2)))
    factors[0] = 2.0
    assert scaled(np.ones(2)).tolist() == [2, 2]


def test_a_file_that_is_named_like_a_number_is_read():
    path = np.ones((3, 4))
    warmed(lambda: calc("a*b", a="2 1", b=path))
    write("2 1", np.full((3, 4), 5, "f4"))
    assert (calc("a*b", a="2 1", b=path) == 5).all()


def test_a_reused_result_has_its_own_tree():
    warmed(lambda: transmittance(0.1, raster()))
    first, second = raster(), raster()
    results = transmittance(0.1, first), transmittance(0.1, second)
    slope = propagate.gradient(calc("s - t", s=results[0], t=results[1]), "s.kappa")
    assert_close(slope.values, (-2 * first * np.exp(-0.2 * first)).values)
    assert propagate.save(results[1], "t.nc").passed
    assert_same_bits(propagate.open("t.nc").values, results[1].values)


def test_the_cache_is_bounded_and_holds_no_values():
    for west in range(2 * repeats.MOST_KEPT):
        path = raster(west=west)
        values = weakref.ref(path.data)
        warmed(lambda path=path: transmittance(0.1, path))
    del path
    gc.collect()
    assert values() is None
    assert repeats._kind_for.cache_info().currsize == repeats.MOST_KEPT
    assert repeats._ready_for.cache_info().currsize == repeats.MOST_KEPT


def unloaded(stack, k):
    return stack.isel(member=k)


def loaded_by_a_look(stack, k):
    member = stack.isel(member=k)
    assert member.values.size
    return member


def view_of_the_loaded(stack, k):
    return stack.load().isel(member=k).T


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("member_of", [unloaded, loaded_by_a_look, view_of_the_loaded])
def test_slices_of_a_file_with_the_same_labels_each_give_their_own_values(member_of, cache):
    depths = np.arange(1, 6, dtype="f4")[:, None, None] * np.ones((3, 4), "f4")
    xr.Dataset({"depth": (("member", "y", "x"), depths)}).to_netcdf("a.nc")
    with xr.open_dataset("a.nc", cache=cache) as dataset:
        results = [transmittance(optical_depth=member_of(dataset.depth, k)) for k in range(5)]
    assert_close(np.array([result[0, 0] for result in results]), np.exp(-2.0 * np.arange(1, 6)))


def test_no_program_is_kept_whose_plan_reads_a_view_of_an_operand(monkeypatch):
    whole = Plan.user_arrays
    monkeypatch.setattr(
        Plan, "user_arrays", lambda plan: {k: a[...] for k, a in whole(plan).items()}
    )
    results = [transmittance(optical_depth=np.full(7, k, "f4"))[0] for k in range(5)]
    assert_close(np.array(results), np.exp(-2.0 * np.arange(5)))


def test_a_result_keeps_its_labels_when_other_calls_have_crowded_its_kind_out():
    height = raster(units="m")
    warmed(lambda: transmittance("0.1 1/m", height))
    for length in range(repeats.MOST_KEPT + 8):
        transmittance(1, np.ones(length + 1))
    result = warmed(lambda: transmittance("0.1 1/m", height))
    height.attrs["units"] = "km"
    assert propagate.save(result, "t.nc").passed
