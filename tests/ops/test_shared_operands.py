"""An operand that a chain uses in several places has one error."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from affine import Affine

import propagate
from propagate import PropagateWarning, calc, gradient, transmittance, uncertainty
from tests.support import assert_close, command, read, write

HEIGHT = np.random.default_rng(0).uniform(1, 2, (6, 6)).astype("f4")
T = np.exp(-0.2 * HEIGHT.astype(float))
SLOPE = T - 0.2 * HEIGHT * T
"""Of t·h by h."""
SIGMA = "--sigma-output s.tif -o o.tif"


@pytest.fixture(autouse=True)
def height(_in_own_folder):
    return propagate.open(write("h.tif", HEIGHT))


def test_the_same_pixels_are_shared_however_they_were_selected(height):
    t = transmittance(0.1, height)
    assert_close(gradient(calc("t*h", t=t[:4], h=height[:4]), "h").values, SLOPE[:4])
    assert_close(gradient(calc("t*h", t=t[:4], h=height[:4]), "path").values, SLOPE[:4])
    assert_close(gradient(calc("t*h", t=t, h=height.T), "h").values, SLOPE)


def test_other_bands_of_a_file_are_apart():
    stack = propagate.open(write("stack.tif", [HEIGHT, HEIGHT]))
    assert_close(gradient(calc("t*h", t=transmittance(0.1, stack[0]), h=stack[1]), "h").values, T)


def test_what_may_be_shared_and_is_held_still_is_said(height):
    t = transmittance(0.1, height)
    with pytest.warns(PropagateWarning, match="t.path has some of the data of h"):
        gradient(calc("t*h", t=t, h="h.tif,clip=0:"), "h")
    with pytest.warns(PropagateWarning, match="t was computed from a model outside"):
        gradient(calc("t*h", t=t * 1, h=height), "h")


@pytest.mark.parametrize("order", [("time", "y", "x"), ("time", "x", "y"), ("x", "time", "y")])
@pytest.mark.parametrize("rows", [6, 4])
def test_a_sigma_is_aligned_by_the_names_of_its_dimensions(height, order, rows):
    height, kappa = height[:rows], xr.DataArray([0.1, 0.2, 0.3], dims="time")
    sigma = (kappa * height**2).compute().drop_attrs(deep=False).transpose(*order)
    result = uncertainty(calc("2*t", t=transmittance(kappa, height)), {"path": sigma})
    expected = 4 * kappa * np.exp(-2 * kappa * height) * sigma
    assert_close(result.values, expected.transpose(*result.dims).values)


def job_with_a_step(like, name):
    Path("job.toml").write_text(f"""
        model = "calc"
        formula = "t * h + 0*k"
        output = "o.tif"
        sigma_output = "s.tif"
        sigma = {{ {name} = 1 }}
        options = {{ like = "{like}" }}
        let = {{ h = "h.tif", k = 0.1 }}
        steps.t = {{ model = "transmittance", inputs = {{ kappa = "=k", path = "=h" }} }}
    """)
    return "batch job.toml"


@pytest.mark.parametrize(("name", "expected"), [("h", SLOPE), ("k", 2 * HEIGHT**2 * T)])
def test_a_name_is_one_quantity_in_a_step_under_like(name, expected):
    command(job_with_a_step("h.tif", name))
    assert_close(read("s.tif"), expected)
    assert propagate.verify("s.tif").passed


@pytest.mark.parametrize("name", ["h", "k"])
def test_a_names_sigma_is_refused_where_its_step_is_resampled(name):
    write("like.tif", np.ones((3, 3)), transform=Affine(20, 0, 500_000, 0, -20, 5_000_000))
    assert "lies under a resampling" in command(job_with_a_step("like.tif", name), 1)


def test_two_names_for_one_file_are_apart_within_a_call():
    command(f"calc k-2*j --let k=h.tif --let j=h.tif --sigma j=1 {SIGMA}")
    assert (read("s.tif") == 2).all()
    assert propagate.verify("s.tif").passed


def test_a_name_and_the_operand_that_it_stands_for_take_one_sigma():
    line = f"transmittance --kappa 1 --let l=h.tif --path =l --sigma l=1 --sigma path=2 {SIGMA}"
    assert "are one quantity" in command(line, 1)
