"""From each built-in model's units and options to its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np

from propagate import units
from propagate.engine.plan import Outcome, Product
from propagate.errors import PropagateError
from propagate.numerics.layers import Layers
from propagate.physics import extinction, thermal
from propagate.units import Stated, Unit

Given = Mapping[str, Stated]
Values = Mapping[str, Any]

_QUANTITIES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "transmittance": (extinction.transmittance, "1"),
    "absorptance": (extinction.absorptance, "1"),
    "total-optical-depth": (np.positive, "1"),
    "loss-db": (extinction.loss_db, "dB"),
}
_LOW_TRANSMITTANCE, _NEGATIVE_POWER = "below_min_transmittance", "negative_power"


@dataclass(frozen=True)
class Setup:
    products: tuple[Product, ...]
    wide: bool = False
    axis: str | int | None = None
    reduces: bool = False
    layered: tuple[str, ...] = ()
    """The operands that may lie along the axis. The first is the one that usually does."""
    folds_numbers: bool = True
    """Whether plain numbers are combined in float64 before they meet a raster."""


def _product(*factors: Any) -> Any:
    """The plain numbers are multiplied first, so that they cost one rounding in all."""
    plain = [isinstance(x, int | float | np.ndarray) and not np.ndim(x) for x in factors]
    numbers = [x for x, is_plain in zip(factors, plain, strict=True) if is_plain]
    rasters = [x for x, is_plain in zip(factors, plain, strict=True) if not is_plain]
    coefficient = reduce(mul, numbers, np.float64(1))
    return reduce(mul, rasters if coefficient == 1 and rasters else [coefficient, *rasters])


def _length_factor(kappa: Stated, length: Stated) -> float:
    """What makes an optical depth of κ·ℓ."""
    if not kappa.is_plain:
        factor = kappa.require("extinction").factor
        if length.text is not None and length.is_plain:
            raise PropagateError(
                f"{kappa.name} is in {kappa.text}, but {length.name} has the dimensionless units "
                f"{length.text}. Give {kappa.name} with no unit, per unit of the {length.name}."
            )
        return factor * length.require("length", f", since {kappa.name} is in {kappa.text}").factor
    if length.by_user and not length.is_plain:
        length.require("length")
    return 1.0


@dataclass(frozen=True)
class _Path:
    """The optical depth along the beam."""

    terms: tuple[str, ...]
    factor: float
    passes: int
    angles: Mapping[str, str]
    """Their units, by operand."""

    @classmethod
    def of(cls, given: Given, options: Values, terms: tuple[str, ...] = ()) -> _Path:
        terms = terms or tuple(name for name in ("kappa", "path", "optical_depth") if name in given)
        if terms == ("optical_depth",):
            given["optical_depth"].require_plain()
        elif len(terms) != 2 or "optical_depth" in terms:
            raise PropagateError("give both kappa and path, or optical_depth alone.")
        if "return_angle" in given and ("angle" not in given or options["passes"] != 2):
            raise PropagateError("return_angle needs an angle for the way there, and passes=2.")
        factor = _length_factor(*(given[name] for name in terms)) if len(terms) == 2 else 1.0
        angles = {
            n: given[n].require("angle").symbol for n in ("angle", "return_angle") if n in given
        }
        return cls(terms, factor, options["passes"], angles)

    def slant(self, values: Values, *vertical: Any) -> Any:
        legs = [extinction.air_mass(values[name], unit) for name, unit in self.angles.items()]
        slant = [legs[0] + legs[1]] if len(legs) == 2 else [self.passes, *legs]
        return _product(self.factor, *vertical, *slant)

    def depth(self, values: Values) -> Any:
        return self.slant(values, *(values[name] for name in self.terms))

    def cases(self, values: Values) -> dict[str, Any]:
        return {f"negative_{name}": values[name] < 0 for name in self.terms}

    def warnings(self) -> dict[str, str]:
        text = "is negative at {} pixels, and was used as given. To make them 0, add clip=0: to it."
        return {f"negative_{name}": f"{name} {text}" for name in self.terms}


def _quantity(formula: Any, given: Given, path: _Path, quantity: str) -> tuple[Product]:
    ways = ("one-way", "two-way")[path.passes - 1]
    long_name = {"total-optical-depth": "optical depth", "loss-db": "loss"}.get(quantity, quantity)
    product = Product(
        formula,
        tuple(given),
        quantity.replace("-", "_"),
        f"{ways} {long_name}",
        _QUANTITIES[quantity][1],
        path.warnings(),
        is_fraction=quantity.endswith("tance"),
    )
    return (product,)


def transmittance(given: Given, options: Values) -> Setup:
    path, quantity = _Path.of(given, options), options["quantity"]
    return Setup(_quantity(partial(_transmittance, path, quantity), given, path, quantity))


def _transmittance(path: _Path, quantity: str, values: Values, layers: Layers) -> Outcome:
    return Outcome(_QUANTITIES[quantity][0](path.depth(values)), path.cases(values))


def column(given: Given, options: Values) -> Setup:
    path = _Path.of(given, options, ("kappa", "thickness"))
    if options["at"] != "bottom" and not options["cumulative"]:
        raise PropagateError(f"at={options['at']} applies to each layer, so it needs cumulative.")
    products = _quantity(partial(_column, path, dict(options)), given, path, options["quantity"])
    return Setup(
        products, axis=options["dim"], reduces=not options["cumulative"], layered=path.terms
    )


def _column(path: _Path, options: Values, values: Values, layers: Layers) -> Outcome:
    depth = values["kappa"] * values["thickness"]
    if options["cumulative"]:
        vertical = extinction.depth_so_far(depth, layers, options["at"], options["reverse"])
        cases = path.cases(values)
    else:
        vertical = layers.total(depth)
        cases = {f"negative_{name}": layers.maximum(-values[name]) > 0 for name in path.terms}
    return Outcome(_QUANTITIES[options["quantity"]][0](path.slant(values, vertical)), cases)


@dataclass(frozen=True)
class _Powers:
    """The signal and the background."""

    in_decibels: frozenset[str]
    linear: tuple[str, ...]

    @classmethod
    def of(cls, given: Given) -> _Powers:
        present = [given[name] for name in ("signal", "background") if name in given]
        levels = frozenset(one.name for one in present if units.is_decibel(one.text))
        for one in present:
            if one.text and units.find(one.text, "extinction") and "db" in one.text.lower():
                raise PropagateError(
                    f"{one.name} is in {one.text}, which is an extinction. Use dB."
                )
        # Plain dB and plain numbers are two forms of one ratio. Any other unit must be shared.
        named = {units.normal_form(one.text or "") for one in present if not one.is_plain}
        if len(named) > 1:
            raise PropagateError(
                f"signal is in {present[0].text} and background in {present[1].text}. "
                "Give both in one unit."
            )
        return cls(levels, tuple(one.name for one in present if one.name not in levels))

    def read(self, values: Values, name: str) -> Any:
        return extinction.from_decibels(values[name]) if name in self.in_decibels else values[name]

    def cases(self, values: Values) -> dict[str, Any]:
        return {f"negative_{name}": values[name] < 0 for name in self.linear}

    def warnings(self) -> dict[str, str]:
        text = (
            "is negative at {} pixels, and was used as linear power. If it is in dB, add units=dB."
        )
        return {f"negative_{name}": f"{name} {text}" for name in self.linear}


def _signal_product(formula: Any, given: Given, name: str, warnings: dict[str, str]) -> Setup:
    signal = given["signal"].text
    floor = 1.0 if units.is_decibel(signal) else 0.0
    long_name = name.replace("_", " ")
    return Setup((Product(formula, tuple(given), name, long_name, signal, warnings, False, floor),))


def attenuate(given: Given, options: Values) -> Setup:
    path, powers = _Path.of(given, options), _Powers.of(given)
    warnings = path.warnings() | powers.warnings()
    return _signal_product(partial(_attenuate, path, powers), given, "attenuated_signal", warnings)


def _attenuate(path: _Path, powers: _Powers, values: Values, layers: Layers) -> Outcome:
    tau, cases = path.depth(values), path.cases(values) | powers.cases(values)
    in_decibels = "signal" in powers.in_decibels
    if "background" not in values:
        loss = extinction.loss_db(tau) if in_decibels else extinction.transmittance(tau)
        return Outcome(values["signal"] - loss if in_decibels else values["signal"] * loss, cases)
    seen = extinction.attenuate(
        powers.read(values, "signal"), powers.read(values, "background"), tau
    )
    return Outcome(extinction.to_decibels(seen) if in_decibels else seen, cases)


def correct(given: Given, options: Values) -> Setup:
    path, powers, least = _Path.of(given, options), _Powers.of(given), options["min_transmittance"]
    if not 0 <= least <= 1:
        raise PropagateError(f"min_transmittance must be between 0 and 1, not {least:g}.")
    warnings = path.warnings() | powers.warnings()
    warnings[_LOW_TRANSMITTANCE] = (
        f"{{}} pixels are nodata because T is below min_transmittance ({least:g})."
    )
    warnings[_NEGATIVE_POWER] = (
        "{} pixels are nodata because the corrected power is not positive, and so has no dB."
    )
    return _signal_product(
        partial(_correct, path, powers, least), given, "corrected_signal", warnings
    )


def _correct(path: _Path, powers: _Powers, least: float, values: Values, layers: Layers) -> Outcome:
    tau, cases = path.depth(values), path.cases(values) | powers.cases(values)
    in_decibels = "signal" in powers.in_decibels
    cases[_LOW_TRANSMITTANCE] = opaque = tau > -np.log(least)
    if "background" in values:
        result = extinction.correct(
            powers.read(values, "signal"), powers.read(values, "background"), tau
        )
        if in_decibels:
            cases[_NEGATIVE_POWER] = (result <= 0) & ~opaque
            result = extinction.to_decibels(result)
    elif in_decibels:
        result = values["signal"] + extinction.loss_db(tau)
    else:
        result = values["signal"] / extinction.transmittance(tau)
    return Outcome(np.where(opaque, np.nan, result), cases)


def boltzmann(given: Given, options: Values) -> Setup:
    if ("beta" in given) == ("temperature" in given):
        raise PropagateError("give either beta or temperature.")
    if "reference_temperature" in given and "beta" in given:
        raise PropagateError("reference_temperature needs temperature, not beta.")
    for name in given.keys() & {"beta", "factor"}:
        if (
            name == "beta" or given[name].by_user
        ):  # β may be per unit of a raster that is the factor
            given[name].require_plain()
    temperatures = [name for name in ("temperature", "reference_temperature") if name in given]
    scales = {name: given[name].require("temperature") for name in temperatures}
    energy = (
        given["energy"].require("energy", ", to go with a temperature").factor if scales else 1.0
    )
    if not scales and given["energy"].by_user and not given["energy"].is_plain:
        given["energy"].require("energy")

    axis = options["normalize"]
    prefactor = given["prefactor"].text if "prefactor" in given else "1"
    long_name = "Arrhenius factor" if len(scales) == 2 else "Boltzmann weight"
    product = Product(
        partial(_boltzmann, energy, scales, axis is not None),
        tuple(given),
        "weight",
        long_name if axis is None else f"normalised {long_name}",
        (prefactor or "1") if axis is None else "1",
        is_fraction=axis is not None,
    )
    wide = bool(scales) or axis is not None
    return Setup(
        (product,), wide, axis, layered=("energy", "prefactor", "factor", "beta", "temperature")
    )


def _boltzmann(
    energy: float, scales: Mapping[str, Unit], normalised: bool, values: Values, layers: Layers
) -> Outcome:
    kelvins = [values[name] + unit.offset for name, unit in scales.items()]
    beta = thermal.coldness(*kelvins) if kelvins else values["beta"]
    exponent = _product(-energy, beta, values["energy"], values.get("factor", 1))
    if normalised:
        return Outcome(thermal.population(exponent, values.get("prefactor"), layers))
    return Outcome(thermal.weight(exponent, values.get("prefactor")))


def scaled_prod_exp(given: Given, options: Values) -> Setup:
    for one in given.values():
        if one.form == "number":
            one.require_plain()
    product = Product(_scaled_prod_exp, tuple(given), "scaled_prod_exp", "exp((c·x)·y)", "1")
    return Setup((product,), folds_numbers=False)


def _scaled_prod_exp(values: Values, layers: Layers) -> Outcome:
    return Outcome(np.exp((values["c"] * values["x"]) * values["y"]))
