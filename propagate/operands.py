"""Operands as users write them: `0.3 dB/m`, `[1, 2] km`, `height.tif,band=2,units=m`."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from propagate.errors import PropagateError, redact, unknown

Range = tuple[float, float]
"""Inclusive, with ±inf for an open end. Whole numbers stay ints: a float cannot hold 2⁶³ - 1."""

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_NOT_LOCAL = re.compile(r"/vsi\w+[/?]|[a-zA-Z][a-zA-Z0-9+]+://|[A-Z][A-Z0-9_]+:")
_DECIMAL_COMMA = "{!r} seems to have a decimal comma. Write numbers with a point, as in 0.05."


@dataclass(frozen=True)
class Constant:
    """One number, or one per band."""

    value: float | tuple[float, ...]
    units: str | None = None

    def __str__(self) -> str:
        number = list(self.value) if isinstance(self.value, tuple) else self.value
        return f"{number} {self.units or ''}".strip()


@dataclass(frozen=True)
class FileSpec:
    """A file, and what the user says about how to read it."""

    path: str = field(repr=False)
    band: tuple[int, int] | None = None
    var: str | None = None
    scale: float | None = None
    offset: float | None = None
    nodata: tuple[Range | None, ...] = ()
    """None among these drops the file's own."""
    valid: Range | None = None
    recode: tuple[tuple[float, float], ...] = ()
    clip: Range | None = None
    units: str | None = None

    @property
    def name(self) -> str:
        """For messages."""
        if not is_local(self.path):
            return redact(self.path)
        return self.path.removeprefix(os.path.join(os.getcwd(), ""))

    def keys(self) -> list[str]:
        """The `key=value` items that `file_spec` reads back."""
        items = [(key, getattr(self, key)) for key in _KEYS]
        return [
            f"{key}={_written(value, key)}"
            for key, given in items
            if given is not None
            for value in (given if key in _REPEATABLE else [given])
        ]


def is_local(path: str) -> bool:
    """Whether this is a path of the file system, and not a URL or one of GDAL's own names."""
    return not _NOT_LOCAL.match(path) or os.path.exists(path)


def locate(path: str, base: str = "") -> str:
    """A path that means the same in any working directory, and so on any worker."""
    if "\0" in path or not path:
        raise PropagateError(f"{path!r} is not a file name.")
    if not is_local(path):
        return path
    joined = os.path.join(os.getcwd(), base, os.path.expanduser(path))
    # `link/..` is not the folder that holds the link.
    return os.path.realpath(joined) if ".." in joined.split(os.sep) else os.path.abspath(joined)


def parse_operand(text: str, base: str = "") -> Constant | FileSpec:
    """Read an operand. A relative path starts at `base`."""
    if not text.strip():
        raise PropagateError("an operand is empty. Give a number or a file.")
    path, items = split_keys(text, base)
    if re.fullmatch(_NUMBER, text.strip()) or not os.path.exists(locate(path, base)):
        constant = parse_constant(text)
        if constant is not None:
            return constant
    return file_spec(locate(path, base), items)


def parse_constant(text: str) -> Constant | None:
    """The number or list in the text; None if it looks like a file."""
    text = text.strip()
    if re.search(r"\.[a-zA-Z][a-zA-Z0-9]+(,|/?$)|=", re.sub(r"(?<=\.)[eE][0-9]+", "0", text)):
        return None
    if re.match(r"[+-]?[0-9]*,[0-9]", text):
        raise PropagateError(_DECIMAL_COMMA.format(text))
    if text.startswith("["):
        items, closed, units = text[1:].partition("]")
        if not closed:
            raise PropagateError(f"{text!r} has no closing ]. Quote it: '[0.05, 0.08] 1/m'.")
        if re.search(r",0[0-9]", items) or (
            re.search(r"\d,\d", items) and re.search("[ ;]", items)
        ):
            raise PropagateError(_DECIMAL_COMMA.format(text))
        return Constant(
            tuple(float(_finite(item)) for item in items.split(",")), units.strip() or None
        )
    if re.fullmatch(r"[+-]?(nan|inf|infinity)", text, re.IGNORECASE):
        return Constant(float(text))
    if not (found := re.fullmatch(f"({_NUMBER})(.*)", text, re.DOTALL)):
        return None
    number, units = found.groups()
    if units.startswith("/") and re.search(r"[0-9.]1$", number):
        raise PropagateError(
            f"{text!r} is ambiguous. Write '{number[:-1]} 1{units}' or '{number} 1{units}'."
        )
    if re.match(r"\s*[-+._,0-9]", units) and not re.match(r"\s+1\s*(/|$)", units):
        return None
    return Constant(float(number), units.strip() or None)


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
        if path and os.path.exists(locate(path, base)) and not re.fullmatch(_NUMBER, path):
            return path, parts[cut:]
    cut = next((k for k, part in enumerate(parts) if k and "=" in part), len(parts))
    return ",".join(parts[:cut]), parts[cut:]


def file_spec(path: str, items: list[str]) -> FileSpec:
    """From the `key=value` items of the command line."""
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


def file_spec_from_keywords(path: str, keys: Mapping[str, Any]) -> FileSpec:
    """From Python's values, or from their text."""
    parsed: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in _KEYS:
            raise PropagateError(f"{path}: {unknown('key', key, _KEYS)}")
        try:
            if key in _REPEATABLE and value is not None:
                repeats = list(value.items()) if isinstance(value, Mapping) else value
                parsed[key] = tuple(
                    map(_KEYS[key], repeats if isinstance(repeats, list) else [value])
                )
            elif value is not None:
                parsed[key] = _KEYS[key](value)
        except PropagateError as error:
            raise PropagateError(f"{path}: {key}: {error}") from None
    return FileSpec(path, **parsed)


def parse_range(value: Any) -> Range:
    """From `lo:hi` or a pair, either of whose ends may be left open."""
    low, high = _pair(value, "a range such as 0:100 or 0:")
    low = -math.inf if low in ("", None) else _number(low)
    high = math.inf if high in ("", None) else _number(high)
    if not low <= high:
        raise PropagateError(f"the range {value!r} is empty; put the lower end first.")
    return low, high


def _pair(value: Any, expected: str) -> tuple[Any, Any]:
    ends = [end.strip() for end in value.split(":")] if isinstance(value, str) else value
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise PropagateError(f"expected {expected}, not {value!r}.")
    return ends[0], ends[1]


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, str) and ":" in value)


def _number(value: Any) -> float:
    if isinstance(value, numbers.Integral) or re.fullmatch(r"\s*[+-]?[0-9]{1,20}\s*", str(value)):
        whole = int(value)
        return whole if abs(whole) < 2**65 else math.inf if whole > 0 else -math.inf
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str) and re.fullmatch(f"{_NUMBER}|[+-]?inf|nan", value.strip().lower()):
        return float(value)
    raise PropagateError(f"{value!r} is not a number.")


def _finite(value: Any) -> float:
    if not math.isfinite(number := _number(value)):
        raise PropagateError(f"{value!r} is not a finite number.")
    return number


def _scale(value: Any) -> float:
    if (scale := _finite(value)) == 0:
        raise PropagateError("a scale of 0 would erase the data.")
    return float(scale)


def _band(value: Any) -> tuple[int, int]:
    first, last = map(_number, _pair(value, "2 or 2:4") if _is_pair(value) else (value, value))
    if not (isinstance(first, int) and isinstance(last, int) and 1 <= first <= last):
        raise PropagateError(f"bands are counted from 1, as in 2 or 2:4, not {value!r}.")
    return first, last


def _nodata(value: Any) -> Range | None:
    if isinstance(value, str) and value.lower() == "none":
        return None
    return parse_range(value) if _is_pair(value) else (_number(value), _number(value))


def _recode(value: Any) -> tuple[float, float]:
    code, replacement = _pair(value, "CODE:VALUE, such as 253:0")
    return _number(code), _finite(replacement)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise PropagateError(f"expected a name, not {value!r}.")
    return value.strip()


def _written(value: Any, key: str) -> str:
    if not isinstance(value, tuple):
        return "none" if value is None else str(value)
    single = key in ("band", "nodata") and not value[0] < value[1]
    return ":".join(map(str, value[:1] if single else value))


_KEYS: dict[str, Callable[[Any], Any]] = {
    "band": _band,
    "var": _text,
    "scale": _scale,
    "offset": lambda value: float(_finite(value)),
    "nodata": _nodata,
    "valid": parse_range,
    "recode": _recode,
    "clip": parse_range,
    "units": _text,
}
_REPEATABLE = ("nodata", "recode")
