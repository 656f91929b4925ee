import math

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError, column
from propagate.engine import chunks
from propagate.job.planner import make_plan
from tests.support import assert_close, command, read, write

KAPPA = np.array([0.1, 0.2, np.nan, 0.4])
THICKNESS = np.array([1.0, 2.0, 3.0, 4.0])
NAN = np.nan


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("options", "depths"),
    [
        ({}, [0.1, 0.5, NAN, NAN]),
        ({"at": "middle"}, [0.05, 0.3, NAN, NAN]),
        ({"at": "top"}, [0, 0.1, 0.5, NAN]),
        ({"reverse": True}, [NAN, NAN, NAN, 1.6]),
        ({"reverse": True, "at": "top"}, [NAN, NAN, 1.6, 0]),
    ],
)
def test_a_missing_layer_makes_nodata_of_what_lies_beyond_it(options, depths, backend):
    result = column(KAPPA, THICKNESS, cumulative=True, angle="60 deg", **options, backend=backend)
    assert_close(result, np.exp(-4 * np.array(depths)))
    assert np.isnan(column(KAPPA, THICKNESS, backend=backend))


LAYERS = {
    "random": np.random.default_rng(0).uniform(0, 0.0098, 1000),
    "equal": np.full(1000, 0.005),
    "one thick": np.array([4.9, *[1e-7] * 499, *[2e-4] * 500]),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_thousand_layers_stay_within_1e_5(kind):
    kappa = (LAYERS[kind][:, None, None] * np.linspace(0.2, 1, 12).reshape(3, 4)).astype("f4")
    expected = np.exp(-2 * np.cumsum(kappa.astype(float), 0))
    assert_close(column(kappa, 1), expected[-1], 1e-5)
    assert_close(column(kappa, 1, cumulative=True), expected, 1e-5)
    assert propagate.verify(column, kappa=kappa, thickness=1, cumulative=True).passed


def test_a_deep_stack_is_cut_into_chunks_of_bounded_size():
    stack = np.broadcast_to(np.float32(1), (1000, 5000, 5000))
    shape = chunks.chunk_shape(make_plan(column.model, {"kappa": stack, "thickness": 1}))
    assert len(shape) == 2
    assert 1000 * math.prod(shape) <= 2**24


def test_any_named_dimension_in_any_position():
    values = np.random.default_rng(0).uniform(0, 1, (3, 5, 4))
    kappa = xr.DataArray(
        values, {"z": [1, 2, 3, 4, 5]}, ("y", "z", "x"), attrs={"units": "1/km"}
    ).chunk(2)
    result = column(
        kappa, "[100, 200, 300, 400, 500] m", dim="z", passes=1, quantity="total-optical-depth"
    )
    expected = np.einsum("yzx,z->yx", values, [0.1, 0.2, 0.3, 0.4, 0.5])
    assert (result.dims, list(result.coords)) == (("y", "x"), [])
    assert_close(result.values, expected)
    assert propagate.save(result, "t.tif", chunks=2, verify="full").passed
    assert_close(read("t.tif"), expected)
    with pytest.raises(PropagateError, match="unknown dimension 'band'"):
        column(kappa, "1 m")


def test_the_command_on_a_stack():
    write(
        "k.tif",
        np.arange(1, 4, dtype="u1")[:, None, None] * np.ones((3, 20, 30), "u1"),
        edit={"scales": [0.1] * 3},
    )
    line = "column --kappa k.tif,units=1/km --thickness 500m"
    command(f"{line} -o total.tif")
    command(f"{line} --cumulative --reverse -o profile.tif")
    assert_close(read("total.tif"), np.full((20, 30), np.exp(-0.6)))
    assert_close(read("profile.tif")[:, 0, 0], np.exp([-0.6, -0.5, -0.3]))
    command("verify total.tif")
    command("verify profile.tif")
    assert "needs cumulative" in command(f"{line} --at top -o x.tif", 1)
    assert "no layers" in command("column --kappa k.tif,band=1 --thickness 1 -o x.tif", 1)
    assert "angle varies" in command(f"{line} --angle '[1, 2, 3] deg' -o x.tif", 1)
