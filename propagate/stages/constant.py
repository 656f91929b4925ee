"""An operand that is one number, or one per band: `0.3 dB/m`, `[1, 2] km`."""

from __future__ import annotations

import re
import uuid
from dataclasses import dataclass, field

from propagate.errors import PropagateError
from propagate.sources.number_text import DECIMAL_COMMA, NUMBER, parse_finite
from propagate.units import require_no_arithmetic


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
        """Of a scalar."""
        if isinstance(self.value, tuple):
            raise TypeError(f"{self} has one number per band")
        return self.value

    def __str__(self) -> str:
        number = list(self.value) if isinstance(self.value, tuple) else self.value
        return f"{number} {self.units or ''}".strip()


def parse_constant(text: str) -> Constant | None:
    """The number or list in the text; None if it looks like a file."""
    text = text.strip()
    if re.search(r"\.[a-zA-Z][a-zA-Z0-9]+(,|/?$)|=", re.sub(r"(?<=\.)[eE][0-9]+", "0", text)):
        return None
    if re.match(r"[+-]?[0-9]*,[0-9]", text):
        raise PropagateError(DECIMAL_COMMA.format(text))
    if text.startswith("["):
        items, closed, units = text[1:].partition("]")
        if not closed:
            raise PropagateError(f"{text!r} has no closing ]. Quote it: '[0.05, 0.08] 1/m'.")
        require_no_arithmetic(units.strip(), text)
        if re.search(r",0[0-9]", items) or (
            re.search(r"\d,\d", items) and re.search("[ ;]", items)
        ):
            raise PropagateError(DECIMAL_COMMA.format(text))
        return Constant(
            tuple(float(parse_finite(item)) for item in items.split(",")), units.strip() or None
        )
    if re.fullmatch(r"[+-]?(nan|inf|infinity)", text, re.IGNORECASE):
        return Constant(float(text))
    if not (found := re.fullmatch(f"({NUMBER})(.*)", text, re.DOTALL)):
        return None
    number, units = found.groups()
    if units.startswith("/") and re.search(r"[0-9.]1$", number):
        raise PropagateError(
            f"{text!r} is ambiguous. Write '{number[:-1]} 1{units}' or '{number} 1{units}'."
        )
    if re.match(r"\s*[-+._,0-9]", units) and not re.match(r"\s+1\s*(/|$)", units):
        return None
    require_no_arithmetic(units.strip(), text)
    return Constant(float(number), units.strip() or None)
