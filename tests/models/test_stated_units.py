"""A unit is never dropped from a number, and a label that cannot be right is named."""

import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateWarning
from tests.support import assert_close, command, read, write

LOSS = "transmittance --kappa 0.3dB/m --let cover=c.tif --quantity loss-db -o t.tif"


@pytest.mark.parametrize("path", ["=h*cover,units=m", "=h*cover,units=cm,scale=2", "=h*cover"])
def test_a_number_in_another_unit_is_refused(path):
    write("c.tif", np.full((1, 2), 0.5))
    assert "'cm'" in command(f"{LOSS} --let h=80cm --path {path}", 1)


@pytest.mark.parametrize(
    ("number", "unit"), [("0.8m", "m"), ("0.8", "m"), ("80cm", "cm,clip=0:99")]
)
def test_a_number_in_the_formulas_own_unit(number, unit):
    write("c.tif", np.full((1, 2), 0.5))
    command(f"{LOSS} --let h={number} --path =h*cover,units={unit}")
    assert_close(read("t.tif"), [[0.24, 0.24]])


def test_a_threshold_must_be_in_its_rasters_unit():
    write("h.tif", np.array([[0.5, 2]]))
    line = "calc h h=h.tif,units=m --mask '=h>low' -o t.tif --let low="
    assert "Give it in m" in command(f"{line}80cm", 1)
    command(f"{line}0.8m")
    assert_close(read("t.tif"), [[np.nan, 2]])


@pytest.mark.parametrize(
    "line",
    [
        "boltzmann --energy a.tif --beta 1 --prefactor {}",
        "boltzmann --energy {} --beta a.tif",
        "attenuate --optical-depth a.tif --signal {}",
    ],
)
def test_2k_is_not_2(line):
    write("a.tif", np.zeros((1, 1)))
    assert "2000" in command(line.format("2k") + " -o t.tif", 1)
    command(line.format("2000") + " -o t.tif")
    assert read("t.tif") in (1, 2000)


@pytest.mark.parametrize(("value", "label", "right"), [(288.15, "degC", "K"), (15, "K", "degC")])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_temperature_with_the_other_scales_label(value, label, right, is_lazy):
    def rate(temperature):
        return propagate.boltzmann(
            "0.01 eV", temperature=temperature, reference_temperature="15 degC"
        )

    stale = xr.DataArray(np.full((2, 2), value), attrs={"units": label})
    stale = stale.chunk() if is_lazy else stale
    with pytest.warns(PropagateWarning, match=f"units={right} or units={label}"):
        rate(stale).compute()
    assert_close(rate(propagate.open(stale, units=right)).values, np.ones((2, 2)))
    assert rate(propagate.open(stale, units=label)).values[0, 0] != 1
