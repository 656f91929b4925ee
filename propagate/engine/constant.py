"""An operand that is one number, or one per band: `0.3 dB/m`, `[1, 2] km`."""

from __future__ import annotations

import re
import uuid
from dataclasses import dataclass, field

from propagate.conventions.spec import DECIMAL_COMMA, NUMBER, parse_finite
from propagate.errors import PropagateError
from propagate.units import require_no_arithmetic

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
        raise PropagateError(DECIMAL_COMMA.format(text))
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
        raise PropagateError(DECIMAL_COMMA.format(text))
    numbers = tuple(float(parse_finite(item)) for item in items.split(","))
    return Constant(numbers, units.strip() or None)


def _parse_quantity(text: str) -> Constant | None:
    """A number, and then any unit: `0.3 dB/m`. None for a name such as `2024-05_scene`."""
    if not (found := re.fullmatch(f"({NUMBER})(.*)", text, re.DOTALL)):
        return None
    number, units = found.groups()
    if units.startswith("/") and re.search(r"[0-9.]1$", number):
        raise PropagateError(
            f"{text!r} is ambiguous. Write '{number[:-1]} 1{units}' or '{number} 1{units}'."
        )
    is_unit_with_a_one = re.match(r"\s+1\s*(/|$)", units)  # 1/m, or 1 alone
    if re.match(r"\s*[-+._,0-9]", units) and not is_unit_with_a_one:
        return None
    require_no_arithmetic(units.strip(), text)
    return Constant(float(number), units.strip() or None)
