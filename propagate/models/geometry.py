"""How much longer a beam's way through a layer is than the layer's vertical thickness.

    level ground        m = 1 / cos θ
    sloping ground      m = cos α / cos θₗ,  cos θₗ = cos θ·cos α + sin θ·sin α·cos(φ - aspect)
    the atmosphere      m = 1 / (cos θ + 0.50572·(96.07995° - θ)^-1.6364)
    under a surface     m = 1 / cos θₜ,  sin θₜ = sin θ / n

    θ       angle from the vertical, outside the layer [deg, rad, or as its cosine]
    α       slope of the ground [the same]
    φ       azimuth from the ground towards the sensor, clockwise from north [deg or rad]
    aspect  direction downhill, clockwise from north [deg or rad]
    n       refractive index of the layer [1]

On sloping ground the layer follows the ground, which is a plane within each pixel and casts no
shadow on another. A refracting surface is level, and what it reflects is not taken off.

References: Kasten and Young (1989), "Revised optical air mass tables and approximation formula",
Applied Optics 28(22), 4735-4738. The last line is Snell's law.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from propagate.errors import PropagateError
from propagate.numerics.functions import (
    Condition,
    Value,
    arccos,
    cos,
    radians,
    sin,
    sqrt,
    where,
    with_slope,
)
from propagate.ops.declaration import Help, Operand, Options, Units, Values

if TYPE_CHECKING:
    from propagate.engine.stage import Input

Kind = Literal["level", "slope", "dem", "kasten-young", "refracting"]
"""Which line of the table above gives m. A DEM is sloping ground, with slopes from its heights."""

_EASTWARDS, _NORTHWARDS = "#rise to the east", "#rise to the north"
"""What a formula gets in place of a DEM [1]."""
_FACING_AWAY, _IMPOSSIBLE_SLOPE, _LOW_INDEX = "facing_away", "impossible_slope", "index_below_1"


class BeamGeometry(NamedTuple):
    angle_units: Mapping[str, str]
    """The unit of each angle that was given, by its name: deg, rad or cos."""
    kind: Kind = "level"

    def air_mass(self, values: Values, angle: str = "angle") -> Value:
        """m [1], along `angle` or `return_angle`."""
        if (unit := self.angle_units.get(angle)) is None:
            return 1.0
        if self.kind == "kasten-young":
            return kasten_young(values[angle], unit)
        if self.kind == "refracting":
            return refracted(values[angle], unit, values["refractive_index"])
        if self.kind == "level":
            return secant(values[angle], unit)
        steepness = self._steepness(values)
        return where(steepness > 0, 1 / steepness, math.nan)

    def _steepness(self, values: Values) -> Value:
        """cos θₗ / cos α [1] = cos θ - sin θ·(the ground's rise towards the sensor)."""
        angle, unit = values["angle"], self.angle_units["angle"]
        steepness = _cosine(angle, unit) - _sine(angle, unit) * self._rise_towards_sensor(values)
        return where(_is_above_the_horizon(angle, unit), steepness, math.nan)

    def _rise_towards_sensor(self, values: Values) -> Value:
        azimuth = _in_radians(values["azimuth"], self.angle_units["azimuth"])
        if self.kind == "dem":
            return values[_EASTWARDS] * sin(azimuth) + values[_NORTHWARDS] * cos(azimuth)
        slope, unit = values["slope"], self.angle_units["slope"]
        tangent = where(
            _is_a_slope(slope, unit), _sine(slope, unit) / _cosine(slope, unit), math.nan
        )
        return -tangent * cos(azimuth - _in_radians(values["aspect"], self.angle_units["aspect"]))

    def cases(self, values: Values) -> dict[str, Condition]:
        cases: dict[str, Condition] = {}
        if self.kind in ("slope", "dem"):
            cases[_FACING_AWAY] = self._steepness(values) <= 0
        if self.kind == "slope":
            cases[_IMPOSSIBLE_SLOPE] = ~_is_a_slope(values["slope"], self.angle_units["slope"])
        if self.kind == "refracting":
            cases[_LOW_INDEX] = values["refractive_index"] < 1
        return cases

    def warnings(self) -> dict[str, str]:
        facing_away = {_FACING_AWAY: "{} pixels face away from the sensor, and are nodata."}
        by_kind = {
            "dem": facing_away,
            "slope": facing_away
            | {_IMPOSSIBLE_SLOPE: "{} pixels are nodata because slope is not from 0 up to 90°."},
            "refracting": {_LOW_INDEX: "{} pixels are nodata because refractive_index is below 1."},
        }
        return by_kind.get(self.kind, {})

    @property
    def nodata_hint(self) -> str:
        return "Angles beyond the horizon give nodata." if self.angle_units else ""


def secant(angle: Value, unit: str) -> Value:
    """1/cos θ [1], for θ in [deg], in [rad], or as its cosine. Nodata from 90° on."""
    return where(_is_above_the_horizon(angle, unit), 1 / _cosine(angle, unit), math.nan)


def kasten_young(angle: Value, unit: str) -> Value:
    """m [1] for the whole atmosphere, from the apparent angle, up to and including 90°."""
    degrees = abs(angle if unit == "deg" else _in_radians(angle, unit) * (180 / math.pi))
    air_mass = 1 / (_cosine(angle, unit) + 0.50572 * (96.07995 - degrees) ** -1.6364)
    return where(degrees <= 90, air_mass, math.nan)


def refracted(angle: Value, unit: str, index: Value) -> Value:
    """1/cos θₜ [1] = n / sqrt(n² - sin² θ), in a form that does not cancel where n is near 1."""
    cosine = _cosine(angle, unit)
    inside = index / sqrt((index - 1) * (index + 1) + cosine * cosine)
    return where(_is_above_the_horizon(angle, unit) & (index >= 1), inside, math.nan)


def _is_above_the_horizon(angle: Value, unit: str) -> Condition:
    if unit == "cos":
        return (angle > 0) & (angle <= 1)
    return abs(angle) < (90 if unit == "deg" else math.pi / 2)


def _is_a_slope(slope: Value, unit: str) -> Condition:
    return _is_above_the_horizon(slope, unit) & (slope >= 0)


def _in_radians(angle: Value, unit: str) -> Value:
    if unit == "cos":
        return arccos(angle)
    return radians(angle) if unit == "deg" else angle


def _sine(angle: Value, unit: str) -> Value:
    return sqrt((1 - angle) * (1 + angle)) if unit == "cos" else sin(_in_radians(angle, unit))


def _cosine(angle: Value, unit: str) -> Value:
    if unit == "cos":
        return angle
    return _cos_degrees(angle) if unit == "deg" else cos(angle)


@with_slope(lambda degrees: sin(radians(degrees)) * (-math.pi / 180))
def _cos_degrees(degrees: Value) -> Value:
    # 90 - θ is exact near the horizon, where θ in radians has lost the digits that matter.
    return sin(radians(90 - abs(degrees)))


# The checks

_PURPOSES: dict[Kind, str] = {
    "slope": "slope and aspect are for a layer on sloping ground",
    "dem": "dem gives the slopes under a layer",
    "kasten-young": "kasten-young is for the whole atmosphere",
    "refracting": "refractive_index is for a layer under a level surface",
}


def geometry_of(units: Units, options: Options) -> BeamGeometry:
    if "return_angle" in units and ("angle" not in units or options["passes"] != 2):
        raise PropagateError("return_angle needs an angle for the way there, and passes=2.")
    angles = [
        name for name in ("angle", "return_angle", "slope", "aspect", "azimuth") if name in units
    ]
    angle_units = {name: units[name].require("angle").symbol for name in angles}
    asked: dict[Kind, bool] = {
        "slope": "slope" in units or "aspect" in units,
        "dem": "dem" in units,
        "kasten-young": options["air_mass"] == "kasten-young",
        "refracting": "refractive_index" in units,
    }
    kinds = [kind for kind, is_asked in asked.items() if is_asked]
    if len(kinds) > 1:
        raise PropagateError(f"{_PURPOSES[kinds[0]]}, and {_PURPOSES[kinds[1]]}. Give only one.")
    if kinds and "angle" not in units:
        raise PropagateError(
            f"{_PURPOSES[kinds[0]]}, which needs an angle. For the vertical, give 0deg."
        )
    if asked["slope"] or asked["dem"]:
        _require_terrain(units, angle_units)
    elif "azimuth" in units:
        raise PropagateError(
            "azimuth matters only on sloping ground. Add dem, or slope and aspect."
        )
    if asked["refracting"]:
        _require_index(units)
    return BeamGeometry(angle_units, kinds[0] if kinds else "level")


def _require_terrain(units: Units, angle_units: Mapping[str, str]) -> None:
    needed = ("azimuth",) if "dem" in units else ("slope", "aspect", "azimuth")
    if missing := [name for name in needed if name not in units]:
        raise PropagateError(f"sloping ground also needs {' and '.join(missing)}.")
    if "return_angle" in units:
        raise PropagateError(
            "on sloping ground, return_angle would need an azimuth of its own. Compute each way "
            "with `passes=1`, and multiply the two."
        )
    for name in ("aspect", "azimuth"):
        if angle_units.get(name) == "cos":
            raise PropagateError(
                f"a cosine does not tell east from west. Give {name} in deg or rad."
            )
    if "dem" in units:
        units["dem"].require("length")


def _require_index(units: Units) -> None:
    index = units["refractive_index"]
    index.require_plain()
    if index.number is not None and index.number < 1:
        raise PropagateError(
            f"refractive_index is the layer's against air, so at least 1, not {index.number:g}."
        )


def formula_operands(units: Units) -> tuple[str, ...]:
    """The operands that a formula gets: those given, with a DEM's two rises in place of the DEM."""
    rises = (_EASTWARDS, _NORTHWARDS) if "dem" in units else ()
    return (*(name for name in units if name != "dem"), *rises)


def terrain_operands(inputs: Mapping[str, "Input"]) -> Mapping[str, "Input"]:
    """The operands to add or replace: a DEM's rises, and any bearing that has gained a warning."""
    if "azimuth" not in inputs:
        return {}
    from propagate.ops.terrain.slopes import checked_bearings, rises  # they need NumPy

    checked = checked_bearings(inputs)
    if "dem" in inputs:
        checked[_EASTWARDS], checked[_NORTHWARDS] = rises(inputs)
    return checked


# The declarations

Angle = Annotated[
    Operand, Help("Angle θ from the vertical: deg, rad or cos. Vertical if left out.")
]
ReturnAngle = Annotated[Operand, Help("Angle of the way back, if it differs: deg, rad or cos.")]
Slope = Annotated[Operand, Help("Slope α of the ground under the layer: deg, rad or cos.")]
Aspect = Annotated[Operand, Help("Direction downhill, clockwise from north: deg or rad.")]
Azimuth = Annotated[
    Operand, Help("Direction from the ground to the sensor, clockwise from north: deg or rad.")
]
Dem = Annotated[
    Operand, Help("Heights in m or ft, in place of slope and aspect. North is then true north.")
]
AirMass = Annotated[
    Literal["secant", "kasten-young"],
    Help("1/cos θ, or the formula for the whole atmosphere, which holds down to the horizon."),
]
RefractiveIndex = Annotated[
    Operand,
    Help("Refractive index of a layer under a level surface: 1.34 for water. θ is that in air."),
]
