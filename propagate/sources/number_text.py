"""Numbers and ranges as users write them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

from propagate.errors import PropagateError
from propagate.raster.codes import Range

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

DECIMAL_COMMA = "{!r} seems to have a decimal comma. Write numbers with a point, as in 0.05."


def parse_number(value: Any) -> float:
    if isinstance(value, numbers.Integral) or re.fullmatch(r"\s*[+-]?[0-9]{1,20}\s*", str(value)):
        whole = int(value)
        return whole if abs(whole) < 2**65 else math.inf if whole > 0 else -math.inf
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str) and re.fullmatch(f"{NUMBER}|[+-]?inf|nan", value.strip().lower()):
        return float(value)
    raise PropagateError(f"{value!r} is not a number.")


def parse_finite(value: Any) -> float:
    if not math.isfinite(number := parse_number(value)):
        raise PropagateError(f"{value!r} is not a finite number.")
    return number


def parse_range(value: Any) -> Range:
    """From `lo:hi` or a pair, either of whose ends may be left open."""
    low, high = parse_pair(value, "a range such as 0:100 or 0:")
    low = -math.inf if low in ("", None) else parse_number(low)
    high = math.inf if high in ("", None) else parse_number(high)
    if not low <= high:
        raise PropagateError(f"the range {value!r} is empty; put the lower end first.")
    return low, high


def parse_pair(value: Any, expected: str) -> tuple[Any, Any]:
    ends = [end.strip() for end in value.split(":")] if isinstance(value, str) else value
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise PropagateError(f"expected {expected}, not {value!r}.")
    return ends[0], ends[1]


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, str) and ":" in value)
