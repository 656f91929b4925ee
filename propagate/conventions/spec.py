"""Operands as users write them: `0.3 dB/m`, `[1, 2] km`, `height.tif,band=2,units=m`."""

from __future__ import annotations

import math
import numbers
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from propagate.errors import PropagateError, unknown
from propagate.numerics.encoding import Range
from propagate.paths import display_name, is_local, locate
from propagate.patterns import is_pattern
from propagate.raster.dates import Period, parse_duration, show_duration
from propagate.units import require_no_arithmetic

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

_DECIMAL_COMMA = "{!r} seems to have a decimal comma. Write numbers with a point, as in 0.05."


def _parse_number(value: object) -> float:
    """A number or its text. A whole one stays an int, so that a 64-bit code keeps its digits."""
    if isinstance(value, numbers.Integral) or re.fullmatch(r"\s*[+-]?[0-9]{1,20}\s*", str(value)):
        whole = int(value) if isinstance(value, numbers.Integral) else int(str(value))
        if abs(whole) < 2**65:
            return whole
        return math.inf if whole > 0 else -math.inf
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str) and re.fullmatch(f"{NUMBER}|[+-]?inf|nan", value.strip().lower()):
        return float(value)
    raise PropagateError(f"{value!r} is not a number.")


def parse_finite(value: object) -> float:
    if not math.isfinite(number := _parse_number(value)):
        raise PropagateError(f"{value!r} is not a finite number.")
    return number


def parse_range(value: object) -> Range:
    """A range from `lo:hi` or a pair, either of whose ends may be left open."""
    first, last = _parse_pair(value, "a range such as 0:100 or 0:")
    low = -math.inf if first in ("", None) else _parse_number(first)
    high = math.inf if last in ("", None) else _parse_number(last)
    if not low <= high:
        raise PropagateError(f"the range {value!r} is empty; put the lower end first.")
    return low, high


def _parse_pair(value: object, expected: str) -> tuple[object, object]:
    ends = [end.strip() for end in value.split(":")] if isinstance(value, str) else value
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise PropagateError(f"expected {expected}, not {value!r}.")
    return ends[0], ends[1]


def show_range(span: Range) -> str:
    """A range as `lo:hi`, or as one number if its ends are the same."""
    ends = [str(end) if isinstance(end, int) else f"{end:.9g}" for end in span]
    return ends[0] if ends[0] == ends[1] else ":".join(ends)


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, str) and ":" in value)


_MATCHES = ("nearest", "previous", "linear")


@dataclass(frozen=True)
class FileSpec:
    """A file, and what the user says about how to read it."""

    path: str = field(repr=False)
    band: tuple[int, int] | str | None = None
    """The numbers of the first and the last band, or one band's description."""
    var: str | None = None
    scale: float | None = None
    offset: float | None = None
    nodata: tuple[Range | None, ...] = ()
    """More codes to mask. A None among them, from `nodata=none`, drops the file's own."""
    valid: Range | None = None
    recode: tuple[tuple[float, float], ...] = ()
    clip: Range | None = None
    units: str | None = None
    bits: tuple[int, int] | None = None
    keep: tuple[Range, ...] = ()
    time: Period | None = None
    resampling: str | None = None
    match: str | None = None
    max_gap: float | None = None
    """How far apart matched dates may be, in seconds."""
    skip: str | None = None
    fill: float | None = None
    other_paths: tuple[str, ...] = field(default=(), repr=False)
    """Of a list of files, those after the first."""

    def __post_init__(self) -> None:
        if self.max_gap is not None and self.match is None:
            raise PropagateError(f"{self.name}: max_gap= needs match=.")
        if self.skip and self.max_gap is None:
            raise PropagateError(
                f"{self.name}: skip= needs match= and max_gap=, to say how far a pixel may look."
            )
        if self.bits and (self.scale, self.offset) != (None, None):
            raise PropagateError(
                f"{self.name}: bits= takes the stored integers, with no scale= or offset=."
            )

    @property
    def is_many(self) -> bool:
        """Whether it is a pattern or a list."""
        return bool(self.other_paths) or is_pattern(self.path)

    @property
    def for_reading(self) -> FileSpec:
        """A copy without the keys that stages apply afterwards."""
        return replace(
            self, time=None, resampling=None, match=None, max_gap=None, skip=None, fill=None
        )

    @property
    def name(self) -> str:
        more = f" and {len(self.other_paths):,} more" if self.other_paths else ""
        return display_name(self.path) + more

    @property
    def changes_values(self) -> bool:
        """Whether any key changes or masks the numbers, and does not only select or label them."""
        rest = replace(self.for_reading, band=None, var=None, units=None, other_paths=())
        return rest != FileSpec(self.path)

    @property
    def changes_meaning(self) -> bool:
        """Whether the user says that the values are something else than their maker did."""
        return (self.scale, self.offset, self.units) != (None, None, None)

    @property
    def settles_scaling(self) -> bool:
        """Whether the user gives both scale and offset, or asks for the codes with `scale=1`."""
        return self.scale == 1 or None not in (self.scale, self.offset)

    def band_range(self, descriptions: Sequence[str]) -> tuple[int, int]:
        """The first and last number that `band` stands for, given each band's description."""
        assert self.band is not None
        if not isinstance(self.band, str):
            return self.band
        names = [(text, *text.split(", ")) for text in descriptions]  # ours may end in a date
        numbers = [number for number, name in enumerate(names, 1) if self.band in name]
        if len(numbers) == 1:
            return numbers[0], numbers[0]
        if numbers:
            cause = f"the bands {', '.join(map(str, numbers))} are all called {self.band}."
        elif any(descriptions):
            cause = str(unknown("band", self.band, filter(None, descriptions)))
        else:
            cause = f"no band is called {self.band!r}, since none has a description."
        raise PropagateError(f"{self.name}: {cause} Bands are also counted from 1, as in band=2.")

    def keys(self) -> list[str]:
        """The `key=value` items that `file_spec` reads back."""
        return [
            f"{key}={_as_text(value, key)}"
            for key in _KEYS
            if (setting := getattr(self, key)) is not None
            for value in (setting if key in _REPEATABLE else [setting])
        ]


NO_KEYS = FileSpec("")


def split_keys(text: str, base: str = "") -> tuple[str, list[str]]:
    """The path and its `key=value` items. A name that has commas wins if the file is there."""
    parts = text.split(",")
    if not is_local(text):
        cut = len(parts)
        while cut > 1 and re.match(r"\s*\w+=", parts[cut - 1]):
            cut -= 1
        return ",".join(parts[:cut]), parts[cut:]
    for cut in range(len(parts), 0, -1):
        path = ",".join(parts[:cut])
        if path and os.path.exists(locate(path, base)) and not re.fullmatch(NUMBER, path):
            return path, parts[cut:]
    cut = next((k for k, part in enumerate(parts) if k and "=" in part), len(parts))
    return ",".join(parts[:cut]), parts[cut:]


def file_spec(path: str, items: list[str]) -> FileSpec:
    """A spec from the `key=value` items of the command line."""
    keys: dict[str, Any] = {}
    for previous, item in zip(["", *items], items, strict=False):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals and re.match(r"[0-9]", key) and previous[-1:].isdigit():
            raise PropagateError(
                _DECIMAL_COMMA.format(f"{previous},{item}") + " A range is written 2:4."
            )
        if not equals:
            raise PropagateError(f"{path}: expected key=value after the comma, not {item!r}.")
        if key in _REPEATABLE:
            keys.setdefault(key, []).append(value)
        elif keys.setdefault(key, value) != value:
            raise PropagateError(f"{path}: {key}= is given twice.")
    return file_spec_from_keywords(path, keys)


def file_spec_from_keywords(path: str, keys: Mapping[str, object]) -> FileSpec:
    """A spec from Python's values, or from their text."""
    parsed: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in _KEYS:
            raise PropagateError(f"{path}: {unknown('key', key, _KEYS)}")
        if value is None:
            continue
        parse = _KEYS[key]
        try:
            parsed[key] = tuple(map(parse, _repeats(value))) if key in _REPEATABLE else parse(value)
        except PropagateError as error:
            raise PropagateError(f"{path}: {key}: {error}") from None
    return FileSpec(path, **parsed)


def _repeats(value: object) -> list[object]:
    """The values of a key that may be repeated. A tuple is one value, such as a range."""
    if isinstance(value, Mapping):
        return list(value.items())
    return value if isinstance(value, list) else [value]


def _first_and_last(value: object, example: str) -> tuple[float, float]:
    first, last = _parse_pair(value, example) if _is_pair(value) else (value, value)
    return _parse_number(first), _parse_number(last)


def _scale(value: object) -> float:
    if (scale := parse_finite(value)) == 0:
        raise PropagateError("a scale of 0 would erase the data.")
    return float(scale)


def _band(value: object) -> tuple[int, int] | str:
    if isinstance(value, str) and re.search(r"[^\W\d]", value):
        return value.strip()
    first, last = _first_and_last(value, "2 or 2:4")
    if not (isinstance(first, int) and isinstance(last, int) and 1 <= first <= last):
        raise PropagateError(f"bands are counted from 1, as in 2 or 2:4, not {value!r}.")
    return first, last


def _nodata(value: object) -> Range | None:
    return None if str(value).lower() == "none" else _number_or_range(value)


def _bits(value: object) -> tuple[int, int]:
    first, last = _first_and_last(value, "3 or 5:7")
    if not (isinstance(first, int) and isinstance(last, int) and 0 <= first <= last < 64):
        raise PropagateError(
            f"bits are counted from 0, lowest first, as in 3 or 5:7, not {value!r}."
        )
    return first, last


def _number_or_range(value: object) -> Range:
    return parse_range(value) if _is_pair(value) else (_parse_number(value), _parse_number(value))


def _match(value: object) -> str:
    if value not in _MATCHES:
        raise unknown("way to match dates", value, _MATCHES)
    return str(value)


def _skip(value: object) -> str:
    if value != "nodata":
        raise unknown("thing to skip", value, ["nodata"])
    return "nodata"


def _recode(value: object) -> tuple[float, float]:
    code, replacement = _parse_pair(value, "CODE:VALUE, such as 253:0")
    return _parse_number(code), parse_finite(replacement)


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise PropagateError(f"expected a name, not {value!r}.")
    return value.strip()


def _as_text(value: object, key: str) -> str:
    if key == "max_gap" and isinstance(value, float):
        return show_duration(value)
    if not isinstance(value, tuple):
        return "none" if value is None else str(value)
    single = key in ("band", "nodata", "bits", "keep") and not value[0] < value[1]
    return str(value[0]) if single else ":".join(map(str, value))


_KEYS: dict[str, Callable[[object], object]] = {
    "band": _band,
    "var": _name,
    "scale": _scale,
    "offset": lambda value: float(parse_finite(value)),
    "nodata": _nodata,
    "valid": parse_range,
    "recode": _recode,
    "clip": parse_range,
    "units": lambda value: "1" if value == 1 else _name(value),
    "bits": _bits,
    "keep": _number_or_range,
    "time": Period.parse,
    "resampling": _name,
    "match": _match,
    "max_gap": parse_duration,
    "skip": _skip,
    "fill": lambda value: float(parse_finite(value)),
}
_REPEATABLE = ("nodata", "recode", "keep")


_EXPONENT_AFTER_POINT = re.compile(r"(?<=\.)[eE][0-9]+")
"""As in `1.e5`, which would pass for a file's extension."""
_EXTENSION_OR_KEY = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]+(,|/?$)|=")
"""As in `a.tif`, `a.zarr/` or `a,scale=2`."""


@dataclass(frozen=True)
class Constant:
    """One number, or one per band."""

    value: float | tuple[float, ...]
    units: str | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False, repr=False)
    """Shared only by the uses of one name. Equal numbers need not be the same quantity."""

    @property
    def is_scalar(self) -> bool:
        return not isinstance(self.value, tuple)

    @property
    def number(self) -> float:
        """Its only number. Raises `TypeError` if it has one per band."""
        if isinstance(self.value, tuple):
            raise TypeError(f"{self} has one number per band")
        return self.value

    def __str__(self) -> str:
        number = list(self.value) if isinstance(self.value, tuple) else self.value
        return f"{number} {self.units or ''}".strip()


def parse_constant(text: str) -> Constant | None:
    """The number or list in the text; None if it looks like a file."""
    text = text.strip()
    if _EXTENSION_OR_KEY.search(_EXPONENT_AFTER_POINT.sub("0", text)):
        return None
    if re.match(r"[+-]?[0-9]*,[0-9]", text):
        raise PropagateError(_DECIMAL_COMMA.format(text))
    if text.startswith("["):
        return _parse_list(text)
    if re.fullmatch(r"[+-]?(nan|inf|infinity)", text, re.IGNORECASE):
        return Constant(float(text))
    return _parse_quantity(text)


def _parse_list(text: str) -> Constant:
    """Numbers in brackets, and then any unit: `[1, 2] km`."""
    items, closed, units = text[1:].partition("]")
    if not closed:
        raise PropagateError(f"{text!r} has no closing ]. Quote it: '[0.05, 0.08] 1/m'.")
    require_no_arithmetic(units.strip(), text)
    has_leading_zero = re.search(r",0[0-9]", items)  # [0,05]
    has_two_separators = re.search(r"\d,\d", items) and re.search("[ ;]", items)  # [0,5; 0,8]
    if has_leading_zero or has_two_separators:
        raise PropagateError(_DECIMAL_COMMA.format(text))
    numbers = tuple(float(parse_finite(item)) for item in items.split(","))
    return Constant(numbers, units.strip() or None)


def _parse_quantity(text: str) -> Constant | None:
    """A number, and then any unit: `0.3 dB/m`. None for a name such as `2024-05_scene`."""
    if not (match := re.fullmatch(f"({NUMBER})(.*)", text, re.DOTALL)):
        return None
    number, units = match.groups()
    if units.startswith("/") and re.search(r"[0-9.]1$", number):
        shorter = "" if number.endswith(".1") else f"'{number[:-1]} 1{units}' or "
        raise PropagateError(f"{text!r} is ambiguous. Write {shorter}'{number} 1{units}'.")
    is_unit_with_a_one = re.match(r"\s+1\s*(/|$)", units)  # 1/m, or 1 alone
    if re.match(r"\s*[-+._,0-9]", units) and not is_unit_with_a_one:
        return None
    require_no_arithmetic(units.strip(), text)
    return Constant(float(number), units.strip() or None)
