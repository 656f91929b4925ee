"""A result knows what it is, so its way back and its slant are not counted twice."""

import shutil

import numpy as np
import pytest
import rioxarray
import xarray as xr

import propagate
from propagate import PropagateError, correct, transmittance
from tests.support import ROOT, assert_close, command, write


def saved(result, name):
    propagate.save(result, name, overwrite=True)
    return name


WAYS = {
    "lazy": lambda tau: tau,
    "selected": lambda tau: tau[:, 1:],
    "computed": lambda tau: tau.compute(),
    "GeoTIFF": lambda tau: saved(tau, "tau.tif"),
    "Zarr": lambda tau: propagate.open(saved(tau, "tau.zarr")),
    "xarray": lambda tau: next(iter(xr.load_dataset(saved(tau, "tau.nc")).data_vars.values())),
    "rioxarray": lambda tau: rioxarray.open_rasterio(saved(tau, "tau.tif")).squeeze(),
}


def depth(**options):
    height = write("h.tif", np.full((2, 3), 2, "f4"))
    return transmittance(0.5, height, **{"quantity": "total-optical-depth"} | options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("made", "used", "words"),
    [
        ({}, {}, "counted twice. Give `passes=1`"),
        ({"passes": 1, "angle": "60 deg"}, {"angle": "60 deg"}, "Leave out the angle"),
        ({"quantity": "transmittance"}, {"passes": 1}, "no optical depth"),
        ({"quantity": "absorptance"}, {"passes": 1}, "no optical depth"),
    ],
)
def test_what_would_be_counted_twice_is_refused_with_the_fix(way, made, used, words):
    tau = WAYS[way](depth(**made))
    with pytest.raises(PropagateError, match=words):
        correct(1.0, optical_depth=tau, **used)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("made", "used"),
    [
        ({"angle": "60 deg"}, {"passes": 1}),
        ({"passes": 1}, {"angle": "60 deg"}),
        ({}, {"passes": 1, "angle": "60 deg"}),
        ({"passes": 1, "angle": "60 deg"}, {}),
    ],
)
def test_what_counts_each_once_is_right(way, made, used):
    result = correct(1.0, optical_depth=WAYS[way](depth(**made)), **used)
    assert_close(result.values.ravel()[:1], [np.exp(4)])


def test_a_total_optical_depth_is_known_through_a_second_model_and_of_a_column():
    again = transmittance(optical_depth=depth(), passes=1, quantity="total-optical-depth")
    layers = propagate.column("[1, 2]", "h.tif", quantity="total-optical-depth")
    for tau in (saved(again, "again.tif"), layers):
        with pytest.raises(PropagateError, match="counted twice"):
            transmittance(optical_depth=tau)


def test_what_the_user_has_converted_is_taken_as_given():
    tau = depth()
    for halved in (tau / 2, propagate.calc("t/2", t=tau), f"{saved(tau, 'tau.tif')},scale=0.5"):
        assert_close(transmittance(optical_depth=halved).values, np.full((2, 3), np.exp(-2)))


def test_an_output_of_format_1_is_known_too():
    shutil.copy(ROOT / "tests/release/0.1.0/out/uint16.nc", "tau.nc")
    assert "Give --passes 1" in command("transmittance --optical-depth tau.nc -o o.tif", 1)
    command("transmittance --optical-depth tau.nc --passes 1 -o o.tif")


@pytest.mark.parametrize(
    "way",
    [
        lambda tau: propagate.open(saved(tau, "tau.tif")).compute(),
        lambda tau: propagate.open(saved(tau, "tau.tif")).persist(),
        lambda tau: tau.persist().isel(x=slice(1, None)),
        lambda tau: tau.compute().chunk(),
        lambda tau: propagate.open(tau, clip=(0, None)),
        lambda tau: saved(propagate.open(saved(tau, "tau.tif"))[1:], "crop.tif"),
    ],
)
def test_steps_that_change_no_value_keep_the_meaning(way):
    tau = transmittance(1, write("h.tif", np.ones((2, 3))), quantity="total-optical-depth")
    with pytest.raises(PropagateError, match="counted twice"):
        transmittance(optical_depth=way(tau))


def test_a_files_meaning_outlasts_a_formula_with_keys_and_yields_to_a_unit():
    tau = transmittance(1, write("h.tif", np.ones((2, 3))), quantity="total-optical-depth")
    line = "transmittance -o o.tif --optical-depth"
    assert "counted twice" in command(f"{line} =t,clip=0: --let t={saved(tau, 'tau.tif')}", 1)
    command(f"{line} tau.tif,units=1")


def test_a_result_in_memory_that_was_edited_is_no_longer_what_it_was():
    t = transmittance(1, xr.DataArray(np.ones((2, 3)), dims=("y", "x")))
    t.values = -np.log(t.values) / 2
    assert_close(transmittance(optical_depth=t).values, np.full((2, 3), np.exp(-2)))
