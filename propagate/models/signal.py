"""A signal behind a medium that both weakens it and adds a return of its own.

    attenuate:  S·T + B·(1 - T)        correct:  (S - B·(1 - T)) / T

    S  the signal [any linear unit of power, dB, or amplitude]
    B  the background: what an opaque layer of the medium would return [as S]
    T  the medium's transmittance [1], as in `transmittance.py`

The two returns add as powers, and nothing bounces between the medium and what lies behind it.

Reference: with B = A·V·cos θ and κ·ℓ = b·V, this is the Water Cloud Model of Attema and Ulaby
(1978), "Vegetation modeled as a water cloud", Radio Science 13(2), 357-364.
"""

import math
from functools import partial
from typing import Annotated, NamedTuple

from propagate.errors import PropagateError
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
    terrain_operands,
)
from propagate.models.transmittance import (
    Beam,
    Kappa,
    OpticalDepth,
    Passes,
    Path,
    absorbed,
    beam_of,
    loss_db,
    transmitted,
)
from propagate.numerics.functions import Condition, Value, exp, log, log10, sqrt, where
from propagate.ops.declaration import (
    Formula,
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
from propagate.units import DB_PER_NEPER, find, is_amplitude, is_decibel, normal_form

_LOW_TRANSMITTANCE, _NEGATIVE_POWER = "below_min_transmittance", "negative_power"


class Powers(NamedTuple):
    """Which of the signal and the background are levels in dB, amplitudes or linear powers."""

    in_decibels: tuple[str, ...]
    linear: tuple[str, ...]
    amplitudes: tuple[str, ...]

    def as_linear(self, values: Values, name: str) -> Value:
        if name in self.amplitudes:
            return values[name] * values[name]
        return exp(values[name] * (1 / DB_PER_NEPER)) if name in self.in_decibels else values[name]

    def as_signal(self, power: Value) -> Value:
        """A linear power in the signal's unit. It is nodata if that unit has no such value."""
        if "signal" in self.amplitudes:
            return where(power >= 0, sqrt(power), math.nan)
        if "signal" in self.linear:
            return power
        return where(power > 0, 10 * log10(power), math.nan)

    def cases(self, values: Values) -> dict[str, Condition]:
        return {f"negative_{name}": values[name] < 0 for name in self.linear}

    def warnings(self) -> dict[str, str]:
        text = (
            "is negative at {} pixels, and was used as linear power. If it is in dB, add units=dB."
        )
        return {f"negative_{name}": f"{name} {text}" for name in self.linear}


def _attenuate(beam: Beam, powers: Powers, values: Values, layers: object) -> Outcome:
    tau = beam.optical_depth(values)
    if "background" in values:
        signal, background = (powers.as_linear(values, name) for name in ("signal", "background"))
        seen = powers.as_signal(signal * transmitted(tau) + background * absorbed(tau))
    elif "signal" in powers.in_decibels:
        seen = values["signal"] - loss_db(tau)
    elif "signal" in powers.amplitudes:
        seen = values["signal"] * transmitted(0.5 * tau)
    else:
        seen = values["signal"] * transmitted(tau)
    return Outcome(seen, beam.cases(values) | powers.cases(values))


def _correct(
    beam: Beam, powers: Powers, min_transmittance: float, values: Values, layers: object
) -> Outcome:
    tau = beam.optical_depth(values)
    too_opaque = tau > -log(min_transmittance)
    cases = beam.cases(values) | powers.cases(values) | {_LOW_TRANSMITTANCE: too_opaque}
    if "background" in values:
        signal, background = (powers.as_linear(values, name) for name in ("signal", "background"))
        power = (signal - background * absorbed(tau)) / transmitted(tau)
        corrected = powers.as_signal(power)
        if "signal" in powers.in_decibels:
            cases[_NEGATIVE_POWER] = (power <= 0) & ~too_opaque
        elif "signal" in powers.amplitudes:
            cases[_NEGATIVE_POWER] = (power < 0) & ~too_opaque
    elif "signal" in powers.in_decibels:
        corrected = values["signal"] + loss_db(tau)
    elif "signal" in powers.amplitudes:
        corrected = values["signal"] / transmitted(0.5 * tau)
    else:
        corrected = values["signal"] / transmitted(tau)
    return Outcome(where(too_opaque, math.nan, corrected), cases)


# The checks of the units


def _powers_of(units: Units) -> Powers:
    powers = [units[name] for name in ("signal", "background") if name in units]
    for power in powers:
        if (text := power.as_given()) and find(text, "extinction") and "db" in text.lower():
            raise PropagateError(
                f"{power.name} is in {power.text}, which is an extinction. Use dB."
            )
    # Plain dB and plain numbers are two forms of one ratio. Any other unit must be shared.
    amplitudes = tuple(power.name for power in powers if is_amplitude(power.text))
    if amplitudes and any(power.text is None for power in powers):
        raise PropagateError(
            f"{amplitudes[0]} is an amplitude, so give the other in amplitude, power or dB."
        )
    ratios = ("power", "intensity", "db") if amplitudes else ()
    to_share = {normal_form(power.text or "") for power in powers if not power.is_plain}
    to_share -= {*ratios, *(normal_form(units[name].text or "") for name in amplitudes)}
    if len(powers) > 1 and any(power.is_plain for power in powers) and to_share & {"%", "percent"}:
        raise PropagateError(
            "only one of signal and background is in percent. Give both in one unit."
        )
    if len(to_share) > (0 if amplitudes else 1):
        raise PropagateError(
            f"signal is in {powers[0].text} and background in {powers[1].text}. "
            "Give both in one unit."
        )
    in_decibels = tuple(power.name for power in powers if is_decibel(power.text))
    linear = tuple(power.name for power in powers if power.name not in in_decibels + amplitudes)
    return Powers(in_decibels, linear, amplitudes)


def _signal_setup(
    formula: Formula, units: Units, beam: Beam, name: str, warnings: dict[str, str]
) -> Setup:
    signal_unit = units["signal"].text
    result = Product(
        formula,
        formula_operands(units),
        name,
        long_name=name.replace("_", " "),
        units=signal_unit,
        warnings=warnings,
        error_floor=1.0 if is_decibel(signal_unit) else 0.0,
        nodata_hint=beam.geometry.nodata_hint,
    )
    return Setup((result,), derive=terrain_operands, powers=("signal", "background"))


def _set_up_attenuate(units: Units, options: Options) -> Setup:
    beam, powers = beam_of(units, options), _powers_of(units)
    warnings = beam.warnings() | powers.warnings()
    return _signal_setup(
        partial(_attenuate, beam, powers), units, beam, "attenuated_signal", warnings
    )


def _set_up_correct(units: Units, options: Options) -> Setup:
    beam, powers, least = beam_of(units, options), _powers_of(units), options["min_transmittance"]
    if not 0 <= least <= 1:
        raise PropagateError(f"min_transmittance must be between 0 and 1, not {least:g}.")
    warnings = beam.warnings() | powers.warnings()
    warnings[_LOW_TRANSMITTANCE] = (
        f"{{}} pixels are nodata because T is below min_transmittance ({least:g})."
    )
    warnings[_NEGATIVE_POWER] = (
        "{} pixels are nodata because the corrected power is not positive, as its unit needs."
    )
    formula = partial(_correct, beam, powers, least)
    return _signal_setup(formula, units, beam, "corrected_signal", warnings)


# The declarations

Signal = Annotated[
    Operand, Help("Signal S: linear power, dB or amplitude. The result is in its unit.")
]
Background = Annotated[
    Operand, Help("The medium's own return B: linear power, or dB. 0 if left out.")
]


@declares_model(
    _set_up_attenuate,
    "--signal 0.05 --background 0.25 --kappa 0.15 --path lai.tif --angle 35deg -o seen.tif",
)
def attenuate(
    signal: Signal,
    kappa: Kappa = None,
    path: Path = None,
    *,
    background: Background = None,
    optical_depth: OpticalDepth = None,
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
    """A signal as seen through a medium: S·T + B·(1 - T).

    T is that of `transmittance`. Levels in dB are combined as linear power.
    """


@declares_model(
    _set_up_correct,
    "--signal vv.tif,units=dB --kappa 0.15 --path lai.tif --angle 35deg -o soil.tif",
)
def correct(
    signal: Signal,
    kappa: Kappa = None,
    path: Path = None,
    *,
    background: Background = None,
    optical_depth: OpticalDepth = None,
    angle: Angle = None,
    return_angle: ReturnAngle = None,
    slope: Slope = None,
    aspect: Aspect = None,
    azimuth: Azimuth = None,
    dem: Dem = None,
    air_mass: AirMass = "secant",
    refractive_index: RefractiveIndex = None,
    passes: Passes = 2,
    min_transmittance: Annotated[
        float, Help("Where T is below this, the result is nodata.")
    ] = 1e-3,
    backend: Backend = "auto",
    dtype: Precision | None = None,
) -> None:
    """A signal with the medium removed: (S - B·(1 - T)) / T.

    The inverse of `attenuate`. In dB, a corrected power that is not positive is nodata.
    """
