"""The units of the operands, in their ordinary spellings."""

import math
import re
import unicodedata
from typing import Literal, NamedTuple

from propagate.errors import PropagateError, unknown
from propagate.meaning import Meaning

Kind = Literal["length", "extinction", "angle", "temperature", "energy", "dimensionless"]

# Exact, by the definition of the SI.
BOLTZMANN = 1.380649e-23  # J/K
AVOGADRO = 6.02214076e23  # 1/mol
ELEMENTARY_CHARGE = 1.602176634e-19  # C
PLANCK = 6.62607015e-34  # J s
LIGHT_SPEED = 299_792_458.0  # m/s

US_SURVEY_FOOT = 1200 / 3937  # m

DB_PER_NEPER = 10 / math.log(10)
"""Decibels of power per unit of optical depth."""


class Unit(NamedTuple):
    """value·factor + offset is in m, 1/m, rad or K. Energies are E/k, in K."""

    symbol: str
    factor: float = 1.0
    offset: float = 0.0


def _spelt(*entries: tuple[Unit, str]) -> dict[str, Unit]:
    """Each unit under its symbol in lower case, and under its other spellings."""
    return {name: unit for unit, names in entries for name in (unit.symbol.lower(), *names.split())}


_PER_MOLE = 1 / (AVOGADRO * BOLTZMANN)
_LENGTHS = _spelt(
    (Unit("m"), "meter"),
    (Unit("km", 1e3), "kilometer"),
    (Unit("dm", 0.1), "decimeter"),
    (Unit("cm", 0.01), "centimeter"),
    (Unit("mm", 1e-3), "millimeter"),
    (Unit("um", 1e-6), "μm micrometer micron"),
    (Unit("Mm", 1e6), "megameter"),
    (Unit("ft", 0.3048), "foot feet"),
    (Unit("US_survey_foot", US_SURVEY_FOOT), "ussurveyfoot ussurveyfeet us-ft usft ftus footus"),
) | {"mm": Unit("mm", 1e-3)}  # in lower case, Mm has taken its place
_BEARINGS = " ".join(
    degree + towards
    for degree in ("deg", "degree", "degrees")
    for towards in ("true", "north", "east", "n", "e")
)
_LOSSES = {"1": 1.0, "Np": 1.0, "dB": 1 / DB_PER_NEPER, "dB20": 0.5 / DB_PER_NEPER}
_UNITS: dict[Kind, dict[str, Unit]] = {
    "length": _LENGTHS,
    "extinction": {
        f"{loss.lower()}/{name}": Unit(f"{loss}/{length.symbol}", factor / length.factor)
        for loss, factor in _LOSSES.items()
        for name, length in _LENGTHS.items()
    },
    "angle": _spelt(
        (Unit("deg", math.pi / 180), f"degree ° arcdegree angulardegree decimaldegree {_BEARINGS}"),
        (Unit("rad"), "radian"),
        (Unit("cos", math.nan), "cosine"),
    ),
    "temperature": _spelt(
        (Unit("K"), "kelvin degk degreek degreesk °k degreekelvin degreeskelvin"),
        (
            Unit("degC", offset=273.15),
            "°c c celsius degreec degreesc degreecelsius degreescelsius degcelsius",
        ),
    ),
    "energy": _spelt(
        (Unit("eV", ELEMENTARY_CHARGE / BOLTZMANN), "electronvolt"),
        (Unit("meV", 1e-3 * ELEMENTARY_CHARGE / BOLTZMANN), ""),
        (Unit("J", 1 / BOLTZMANN), "joule"),
        (Unit("J/mol", _PER_MOLE), "j/mole"),
        (Unit("kJ/mol", 1e3 * _PER_MOLE), "kj/mole"),
        (Unit("kcal/mol", 4184 * _PER_MOLE), "kcal/mole"),
        (Unit("1/cm", 100 * PLANCK * LIGHT_SPEED / BOLTZMANN), ""),
        (Unit("K"), "kelvin"),
    ),
    "dimensionless": _spelt(
        (Unit("1"), "- ~ dimensionless unitless none n/a linear fraction m2/m2 m2m-2 m/m"),
    ),
}
_ARITHMETIC = re.compile(
    r"""
    ^[*^+×÷·:(!−⁄∕⋅∗⁻⁺⁰¹²³⁴-⁹¼-¾⅐-⅞]                        # 0.1*lai, 10**2, 10^-3
    | ^[x/]\s*[-+(.0-9] | ^-            # 2x3, 1/20, 1 - t
    | (?<!\*)[*/+×÷]\s*[.0-9]+(?![.0-9]|\s*/|[a-z])   # 40deg/2
    | \s-\s | ^/?\s*(pi|π|e)\b(?!-) | ^dB-[0-9.]+$ | \b(sqrt|exp|log|log10|sin|cos|tan)\s*\([-.0-9]
    """,
    re.VERBOSE,
)
_MULTIPLIERS = (*"kMGBunpµμeEx×", "mn", "bn", "thousand", "million", "billion")
_SUGGESTED: dict[Kind, tuple[str, ...]] = {
    "length": ("m", "km", "cm", "mm", "ft", "metre", "kilometre"),
    "extinction": ("1/m", "1/km", "m-1", "Np/m", "dB/m", "dB/km", "dB20/m"),
    "angle": ("deg", "rad", "cos", "degrees", "radians"),
    "temperature": ("K", "degC", "kelvin", "celsius"),
    "energy": ("eV", "J", "J/mol", "kJ/mol", "kcal/mol", "1/cm", "K"),
    "dimensionless": ("1",),
}


def normal_form(text: str) -> str:
    """One spelling for `dB km⁻¹`, `dB per km` and `db/km`."""
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).replace("−", "-").strip()
    # Letter case matters only where M could be mega or milli.
    text = re.sub(r"\bM(?=eV\b)", "mega", re.sub(r"\bMm\b", "megameter", text))
    text = text.lower().replace("metre", "meter").replace("_", " ")
    text = re.sub(r"\^|\*\*|[(){}]", "", re.sub(r"\bper\b", "/", text))
    if inverse := re.fullmatch(r"(?:(\w+)[ .*·]+)?([^\W\d]+) ?-1", text):
        text = f"{inverse[1] or ''}/{inverse[2]}"
    text = re.sub("decibels?", "db", re.sub("nepers?", "np", "".join(text.split())))
    return "1" + text if text.startswith("/") else text


def find(text: str, kind: Kind) -> Unit | None:
    """The unit of this kind that a text spells, if any."""
    name = normal_form(text)
    plural = len(name) > 4 and name.endswith("s")  # not `ms`
    return _UNITS[kind].get(name) or (_UNITS[kind].get(name[:-1]) if plural else None)


def kinds_of(text: str) -> list[str]:
    return [kind for kind in _UNITS if find(text, kind)]


def is_decibel(text: str | None) -> bool:
    """Whether a signal is in dB, with or without a reference, as in dBm or dB re 1 µPa."""
    if text is None or find(text, "extinction"):
        return False
    name = normal_form(text)
    # As in `intensity_db` or `power (dB)`.
    ends_in_it = "/" not in name and re.search(r"(?i)[ _(\[]db[)\]]?$", text.strip())
    return bool(ends_in_it) or (name.startswith("db") and not name.startswith("dbar"))


def is_amplitude(text: str | None) -> bool:
    """Whether a signal is the square root of a power."""
    words = (text or "").lower()
    is_named = re.search("amplitude|magnitude|sqrt", words)
    is_squared = re.search("2|²|squar", words) and "sqrt" not in words
    return bool(is_named) and not is_squared and not is_decibel(text)


def is_of_classes(text: str | None) -> bool:
    """Whether a file's unit says that its numbers are names, as MODIS's `class-flag` does."""
    return (
        re.search(r"\b(flags?|class(es)?|bit.?(field|mask)|code table)\b", (text or "").lower())
        is not None
    )


def require_no_arithmetic(text: str, operand: str) -> None:
    """Refuse arithmetic in the text after a number, which would be taken for its unit: `1/20`."""
    if not kinds_of(text) and _ARITHMETIC.search(text):
        raise PropagateError(
            f"{operand!r} is arithmetic, and not a number with a unit. Work it out, or write it as "
            "a formula, as in '=1/20' or '=0.1*lai,units=m'."
        )


def ratio(text: str, other: str) -> float | None:
    """How many of `other` make a difference of one `text`; None if they cannot be compared."""
    if normal_form(text) == normal_form(other):
        return 1.0
    for kind in _UNITS:
        if (first := find(text, kind)) and (second := find(other, kind)):
            factor = 1.0 if first == second else first.factor / second.factor
            return None if math.isnan(factor) else factor
    return None


def of_a_difference(text: str | None) -> str | None:
    """The unit for a spread of values in this one. In °C, it would be taken for a temperature."""
    unit = text and find(text, "temperature")
    return "K" if unit and unit.offset else text


def is_same(first: str | None, second: str | None) -> bool:
    """Whether two texts spell one unit."""
    if first is None or second is None or first == second:
        return first == second
    is_a_temperature = ratio(first, "K") is not None  # whose scales differ by an offset too
    if is_a_temperature and find(first, "temperature"):
        return find(first, "temperature") == find(second, "temperature")
    return ratio(first, second) == 1


class Stated(NamedTuple):
    """What is known about an operand's unit."""

    name: str
    text: str | None = None
    form: Literal["number", "file", "array", "result"] = "number"
    by_user: bool = False
    """False for a unit that came with the data, which is read only where it matters."""
    meaning: Meaning | None = None
    angle_unit: str | None = None
    """Of a formula's result, which states no unit, if it is still an angle as its operand was."""
    number: float | None = None
    """Its value, if it is one number."""

    @property
    def is_plain(self) -> bool:
        return self.text is None or find(self.text, "dimensionless") is not None

    def as_given(self) -> str | None:
        """A unit of any kind, which the result takes. The k of `2k` is none."""
        if self.form == "number" and self.text in _MULTIPLIERS:
            raise PropagateError(
                f"{self.name} has {self.text!r} after its number, which is no unit. Write the "
                "number in full, as in 2000 or 2e3, and then any unit."
            )
        return self.text

    def require(self, kind: Kind, reason: str = "") -> Unit:
        """The unit, which must be of this kind."""
        example = _SUGGESTED[kind][0]
        fix = {
            "number": f"Write it after the number, as in 'NUMBER {example}'.",
            "file": f"Add it to the file, as in FILE,units={example}.",
            "array": f"Set attrs['units'], or pass (array, {example!r}).",
            "result": f"Add it, as in =FORMULA,units={example}, or pass (result, {example!r}).",
        }[self.form]
        if self.text is None or (self.is_plain and kind != "dimensionless"):
            choices = ", ".join(_SUGGESTED[kind][:3])
            raise PropagateError(f"{self.name} needs units of {kind} ({choices}){reason}. {fix}")
        if unit := find(self.text, kind):
            return unit
        problem = unknown(f"{kind} unit", self.text, _SUGGESTED[kind])
        raise PropagateError(f"{self.name}: {problem}" + ("" if self.by_user else f" {fix}"))

    def require_plain(self) -> None:
        """Refuse a unit on what must be a plain number.

        A unit that came with the data is let through unless it looks like a physical one.
        """
        if self.text is None or self.is_plain:
            return
        if (
            self.by_user
            or kinds_of(self.text)
            or is_decibel(self.text)
            or "/" in normal_form(self.text)
        ):
            fix = (
                "Remove it."
                if self.by_user
                else "If the values are right as they are, set units=1."
            )
            raise PropagateError(
                f"{self.name} is a plain number, but has the unit {self.text!r}. {fix}"
            )
