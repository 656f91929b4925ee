"""Boltzmann weights and Arrhenius rates.

    w = A · exp(-β · E · s)        β = 1/(k·T), or (1/T - 1/Tref)/k, or given

    E        energy [eV, J, J/mol, 1/cm, or K for E/k]
    T, Tref  temperature, and that at which w = A [K or °C]
    A        prefactor or degeneracy [any; w takes its unit]
    s        a plain factor [1]

The system is in thermal equilibrium, and neither A nor E depends on the temperature.

Reference: "Arrhenius equation", IUPAC Gold Book, doi:10.1351/goldbook.A00446.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

from propagate.errors import PropagateError
from propagate.numerics.functions import Condition, Value, exp, multiply_all, where
from propagate.ops.declaration import (
    Dimension,
    Help,
    Layering,
    Operand,
    Options,
    Outcome,
    Product,
    Setup,
    Units,
    Values,
    declares_model,
)
from propagate.parameters import Backend, Precision

if TYPE_CHECKING:
    from propagate.numerics.layers import Layers


_MISLABELLED = "mislabelled_temperature"
_AS_KELVINS, _AS_CELSIUS = (170, 350), (-100, 75)
"""The temperatures of the Earth's air and surface, on either scale."""


class Conversions(NamedTuple):
    """What takes the energy and the temperatures from their own units to kelvin."""

    energy_to_kelvin: float
    """The factor that makes E/k [K] of the energy; 1 if β is given."""
    offsets_to_kelvin: Mapping[str, float]
    """What to add to each temperature operand, by its name. Empty if β is given."""
    may_be_mislabelled: bool = False
    """Whether the temperature's unit came with the data, and so may be stale."""


def _exponent(conversions: Conversions, values: Values) -> Value:
    """-β·E·s [1]."""
    kelvin = {name: values[name] + offset for name, offset in conversions.offsets_to_kelvin.items()}
    beta = inverse_temperature(kelvin["temperature"]) if kelvin else values["beta"]
    if "reference_temperature" in kelvin:
        beta = beta - inverse_temperature(kelvin["reference_temperature"])
    return multiply_all(
        -conversions.energy_to_kelvin, beta, values["energy"], values.get("factor", 1.0)
    )


def inverse_temperature(kelvin: Value) -> Value:
    """1/T [1/K]. Nodata at and below absolute zero."""
    return where(kelvin > 0, 1 / kelvin, math.nan)


def _weight(exponent: Value, prefactor: Value | None) -> Value:
    """A·exp(exponent)."""
    if prefactor is None:
        return exp(exponent)
    # In halves, so that a large A is not lost to an exponential that underflows on its own.
    half = exp(0.5 * exponent)
    return prefactor * half * half


def _weights(conversions: Conversions, values: Values, states: object) -> Outcome:
    weight = _weight(_exponent(conversions, values), values.get("prefactor"))
    return Outcome(weight, _mislabelled(conversions, values))


def _populations(conversions: Conversions, values: Values, states: "Layers") -> Outcome:
    """w / Σ w, with the largest exponent taken out so that nothing overflows."""
    exponent = _exponent(conversions, values)
    weights = _weight(exponent - states.maximum(exponent), values.get("prefactor"))
    return Outcome(weights / states.total(weights), _mislabelled(conversions, values))


# The checks of the units


def _mislabelled(conversions: Conversions, values: Values) -> dict[str, Condition]:
    """Where a raster of temperatures has numbers that are usual on the other scale alone."""
    if not conversions.may_be_mislabelled:
        return {}
    low, high = _AS_KELVINS if conversions.offsets_to_kelvin["temperature"] else _AS_CELSIUS
    return {_MISLABELLED: (values["temperature"] > low) & (values["temperature"] < high)}


def _warnings_about_labels(conversions: Conversions) -> dict[str, str]:
    if not conversions.may_be_mislabelled:
        return {}
    is_celsius = conversions.offsets_to_kelvin["temperature"]
    labelled, likely, (low, high) = (
        ("degC", "K", _AS_KELVINS) if is_celsius else ("K", "degC", _AS_CELSIUS)
    )
    return {
        _MISLABELLED: f"temperature is labelled {labelled}, but {{}} pixels lie between {low} and "
        f"{high}, as is usual in {likely}. Arithmetic leaves a label as it was. Say which is "
        f"right with units={likely} or units={labelled}."
    }


def _conversions_of(units: Units) -> Conversions:
    if ("beta" in units) == ("temperature" in units):
        raise PropagateError("give either beta or temperature.")
    if "reference_temperature" in units and "beta" in units:
        raise PropagateError("reference_temperature needs temperature, not beta.")
    # A raster that is the factor may have a unit of its own, which β is then per.
    if "factor" in units and units["factor"].by_user:
        units["factor"].require_plain()
    energy = units["energy"]
    if "beta" in units:
        units["beta"].require_plain()
        if energy.as_given() and energy.by_user and not energy.is_plain:
            energy.require("energy")
        return Conversions(1.0, {})
    offsets = {
        name: units[name].require("temperature").offset
        for name in ("temperature", "reference_temperature")
        if name in units
    }
    factor = energy.require("energy", ", to go with a temperature").factor
    return Conversions(factor, offsets, may_be_mislabelled=not units["temperature"].by_user)


def _set_up(units: Units, options: Options) -> Setup:
    conversions = _conversions_of(units)
    long_name = "Arrhenius factor" if "reference_temperature" in units else "Boltzmann weight"
    unit = units["prefactor"].as_given() if "prefactor" in units else None
    warnings = _warnings_about_labels(conversions)
    if options["normalize"] is None:
        formula = partial(_weights, conversions)
        has_unit = "prefactor" in units and not units["prefactor"].is_plain
        name = "rate" if "reference_temperature" in units or has_unit else "weight"
        weight = Product(formula, tuple(units), name, long_name, unit or "1", warnings)
        return Setup((weight,), in_float64="temperature" in units)

    formula = partial(_populations, conversions)
    share = Product(
        formula, tuple(units), "weight", f"normalised {long_name}", "1", warnings, is_fraction=True
    )
    states = Layering(
        options["normalize"],
        "normalize",
        stack="energy",
        per_layer=("prefactor",),
        others=("factor", "beta", "temperature"),
    )
    return Setup((share,), states, in_float64=True)


# The declaration


@declares_model(
    _set_up,
    "--energy 0.65eV --temperature lst.tif,units=K --reference-temperature 20degC -o rate.tif",
)
def boltzmann(
    energy: Annotated[
        Operand,
        Help("Energy E. With a temperature: eV, J, J/mol, kJ/mol, 1/cm or K. With beta, any."),
    ],
    *,
    beta: Annotated[Operand, Help("β, a plain number per unit of the energy.")] = None,
    temperature: Annotated[Operand, Help("Temperature, for β = 1/kT: K or degC.")] = None,
    factor: Annotated[Operand, Help("Plain factor s in the exponent. 1 if left out.")] = None,
    prefactor: Annotated[
        Operand, Help("Prefactor A, whose unit the result takes. 1 if left out.")
    ] = None,
    reference_temperature: Annotated[
        Operand, Help("For the Arrhenius form, with 1/T - 1/Tref in place of 1/T: K or degC.")
    ] = None,
    normalize: Annotated[
        Dimension | None, Help("A dimension, such as band, over which the weights sum to 1.")
    ] = None,
    backend: Backend = "auto",
    dtype: Precision | None = None,
) -> None:
    """Boltzmann weight or Arrhenius rate A·exp(-β·E·s).

    Give either beta or a temperature. Temperatures at or below 0 K give nodata.
    """
