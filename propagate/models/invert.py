"""The medium behind a measured transmittance: the Beer-Lambert law, solved for κ·ℓ.

    κ·ℓ = -ln T / (passes · m)

    T  transmittance [1]
    m  1 / cos θ, or what stands for it in `geometry.py` [1]

Given κ this gives ℓ, and given ℓ it gives κ. Where nothing came through, the medium could be of
any depth beyond some least one, so there is no answer.
"""

import math
from functools import partial
from typing import Annotated, NamedTuple

from propagate.errors import PropagateError
from propagate.meaning import Meaning
from propagate.models.geometry import (
    AirMass,
    Angle,
    Aspect,
    Azimuth,
    Dem,
    RefractiveIndex,
    ReturnAngle,
    Slope,
    formula_operands,
    geometry_of,
    terrain_operands,
)
from propagate.models.transmittance import Beam, Kappa, Passes, Path
from propagate.numerics.functions import log, where
from propagate.ops.declaration import (
    Help,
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
from propagate.units import Stated, find, is_amplitude, is_decibel

_SATURATED, _ABOVE_ONE = "saturated_transmittance", "transmittance_above_1"


def _formula(beam: Beam, values: Values, layers: object) -> Outcome:
    """-ln T / (passes · m · known), where what is known is κ, ℓ or neither."""
    transmittance, known = values["transmittance"], [values[name] for name in beam.terms]
    # Not -log(T), which would be -0.0 where T is 1.
    solved = (0 - log(transmittance)) / beam.along_beam(values, *known)
    solved = where(transmittance > 0, solved, math.nan)
    cases = beam.cases(values) | {_SATURATED: transmittance <= 0, _ABOVE_ONE: transmittance > 1}
    for name in beam.terms:
        is_zero = abs(values[name]) <= 0
        cases[f"zero_{name}"] = is_zero
        solved = where(is_zero, math.nan, solved)
    return Outcome(solved, cases)


# The checks of the units


class _Sought(NamedTuple):
    """What the result is: the path, κ, or the optical depth."""

    name: str
    long_name: str
    units: str
    unit_factor: float = 1.0
    """Converts κ·ℓ to nepers, where one is the result and the other is known."""


def _sought(units: Units) -> _Sought:
    if "kappa" in units and "path" in units:
        raise PropagateError("give kappa to find the path, or path to find kappa, but not both.")
    if "kappa" in units:
        if units["kappa"].is_plain:
            return _Sought("path", "vertical path", "1")
        kappa = units["kappa"].require("extinction")
        length = Stated("path", kappa.symbol.partition("/")[2]).require("length")
        return _Sought("path", "vertical path", length.symbol, kappa.factor * length.factor)
    if "path" not in units:
        return _Sought("optical_depth", "vertical one-way optical depth", "1")
    path = units["path"]
    if path.is_plain or not (path.by_user or find(path.text or "", "length")):
        return _Sought("kappa", "one-way extinction per unit of the path", "1")
    return _Sought("kappa", "one-way extinction", f"1/{path.require('length').symbol}")


def _require_transmittance(stated: Stated, passes: int, has_angle: bool) -> None:
    if (stated.text or "").strip().lower() in ("%", "percent"):
        raise PropagateError("transmittance is in percent. Add scale=0.01,units=1 to it.")
    if is_decibel(stated.text):
        raise PropagateError(
            "transmittance is in dB. Give it as a formula: =10**(-x/10) for a loss x, or "
            "=10**(x/10) for a level."
        )
    if is_amplitude(stated.text):
        raise PropagateError("transmittance is of power, not of amplitude. Square it: =x**2.")
    stated.require_plain()
    if (meaning := stated.meaning) is None:
        return
    overrule = "To overrule that, give it units=1."
    if meaning.quantity != "transmittance":
        raise PropagateError(f"transmittance was given a model's {meaning.quantity}. {overrule}")
    if meaning.passes != passes:
        raise PropagateError(f"transmittance was made with `passes={meaning.passes}`. {overrule}")
    if meaning.is_slant != has_angle:
        fix = "along a slant beam, so give its angle" if meaning.is_slant else "with no angle"
        raise PropagateError(f"transmittance was made {fix}. {overrule}")


def _set_up(units: Units, options: Options) -> Setup:
    sought, geometry = _sought(units), geometry_of(units, options)
    _require_transmittance(units["transmittance"], options["passes"], "angle" in units)
    known = tuple(name for name in ("kappa", "path") if name in units)
    beam = Beam(known, sought.unit_factor, options["passes"], geometry)
    warnings = beam.warnings() | {
        _SATURATED: "{} pixels are nodata because nothing came through: T is 0 or less.",
        _ABOVE_ONE: "T is above 1 at {} pixels, where the result is negative.",
    }
    warnings |= {f"zero_{name}": f"{{}} pixels are nodata because {name} is 0." for name in known}
    result = Product(
        partial(_formula, beam),
        formula_operands(units),
        sought.name,
        sought.long_name,
        sought.units,
        warnings,
        nodata_hint=geometry.nodata_hint,
        meaning=None if known else Meaning("total-optical-depth", passes=1, is_slant=False),
    )
    return Setup((result,), derive=terrain_operands)


@declares_model(
    _set_up, "--transmittance t.tif --path height.tif,units=m --angle 40deg -o kappa.tif"
)
def invert(
    transmittance: Annotated[Operand, Help("Transmittance T, from 0 to 1.")],
    *,
    kappa: Kappa = None,
    path: Path = None,
    angle: Angle = None,
    return_angle: ReturnAngle = None,
    slope: Slope = None,
    aspect: Aspect = None,
    azimuth: Azimuth = None,
    dem: Dem = None,
    air_mass: AirMass = "secant",
    refractive_index: RefractiveIndex = None,
    passes: Passes = 2,
    backend: Backend = "auto",
    dtype: Precision | None = None,
) -> None:
    """The path, κ or optical depth that gives a transmittance.

    Given κ it finds the path, and given the path it finds κ. Given neither, it finds the vertical
    one-way optical depth. T ≤ 0 gives nodata.
    """
