import numpy as np
import pytest
import xarray as xr

import propagate
from propagate import PropagateError, boltzmann
from tests.support import assert_close, command, read, write

GAS_CONSTANT = 8.31446261815324


def test_the_exponent_is_minus_beta_times_energy_times_factor():
    energy, factor = np.random.default_rng(0).uniform(-3, 3, (2, 500)).astype("f4")
    assert_close(
        boltzmann(energy, beta=0.7, factor=factor, prefactor=3),
        3 * np.exp(-0.7 * energy.astype(float) * factor),
    )


@pytest.mark.parametrize("kilojoules", [30, 100, 300])
@pytest.mark.parametrize("prefactor", [None, 1e13])
def test_arrhenius_from_a_packed_temperature(kilojoules, prefactor):
    codes = np.arange(-4000, 6000, dtype="i2")
    temperature = xr.DataArray(codes, attrs={"scale_factor": 0.01, "units": "degree_C"})
    exponent = -kilojoules * 1e3 / GAS_CONSTANT * (1 / (codes * 0.01 + 273.15) - 1 / 293.15)
    result = boltzmann(
        f"{kilojoules} kJ/mol",
        temperature=temperature,
        reference_temperature="20 °C",
        prefactor=prefactor,
    )
    assert_close(result.values, (prefactor or 1) * np.exp(exponent), 2e-5)


def test_a_large_prefactor_is_not_lost_to_an_exponential_that_underflows():
    kelvin = np.linspace(310, 400, 1000).astype("f4")
    expected = 1e13 * np.exp(-3e5 / GAS_CONSTANT / kelvin.astype(float))
    assert expected[0] / 1e13 < 1e-46
    result = boltzmann("300 kJ/mol", temperature=(kelvin, "K"), prefactor="1e13 1/s")
    assert_close(result, expected, 2e-5)


def test_energies_in_joules_do_not_vanish():
    result = boltzmann((np.array([4e-21], "f4"), "J"), temperature="300 K")
    assert_close(result, [np.exp(-4e-21 / 1.380649e-23 / 300)])


def test_absolute_zero_and_below_are_nodata():
    assert np.isnan(boltzmann("1 K", temperature=([-273.15, -300, 0], "degC"))).tolist() == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("centre", [-10_000, 0, 10_000])
def test_normalised_weights_hold_for_large_exponents(centre):
    energy = ((centre + np.random.default_rng(0).uniform(0, 20, (6, 4, 50))) / 0.37).astype("f4")
    exponent = -0.37 * energy.astype(float)
    weights = np.exp(exponent - exponent.max(0))
    states = xr.DataArray(energy, dims=("band", "y", "x")).chunk(2)
    result = boltzmann(states, beta=0.37, normalize="band")
    assert_close(result.values, weights / weights.sum(0), 1e-5)
    assert propagate.verify(result).passed


def test_levels_with_degeneracies_over_a_temperature_map():
    write("t.tif", np.array([[200, 300, np.nan]], "f4"), edit={"units": ["K"]})
    command(
        "boltzmann --energy '[0, 300] K' --prefactor '[1, 3]' --temperature t.tif "
        "--normalize band -o w.tif"
    )
    upper = 3 * np.exp([-1.5, -1, np.nan])
    assert_close(read("w.tif")[:, 0], np.array([np.ones(3), upper]) / (1 + upper))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "either beta or temperature"),
        ({"beta": 1, "temperature": "3 K"}, "either beta or temperature"),
        ({"temperature": "3 K", "energy": 2}, "energy needs units"),
        ({"temperature": 3}, "temperature needs units"),
        ({"temperature": "3 K", "reference_temperature": 20}, "reference_temperature needs units"),
        ({"beta": 1, "reference_temperature": "3 K"}, "not beta"),
        ({"beta": "1 1/eV"}, "plain number"),
        ({"beta": 1, "normalize": "band"}, "no layers"),
    ],
)
def test_nothing_is_guessed(arguments, words):
    with pytest.raises(PropagateError, match=words):
        boltzmann(**{"energy": "1 eV", **arguments})


def test_an_axis_number_follows_numpys_broadcasting():
    energy, beta = np.array([0, 1, 2.0]), np.array([[1], [2.0]])
    weights = np.exp(-beta * energy)
    assert_close(
        boltzmann(energy, beta=beta, normalize=-1), weights / weights.sum(-1, keepdims=True)
    )
