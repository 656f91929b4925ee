"""Numbers and ranges as users write them."""

from __future__ import annotations

import math
import numbers
import re

from propagate.errors import PropagateError
from propagate.raster.codes import Range

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

DECIMAL_COMMA = "{!r} seems to have a decimal comma. Write numbers with a point, as in 0.05."


def parse_number(value: object) -> float:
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
    if not math.isfinite(number := parse_number(value)):
        raise PropagateError(f"{value!r} is not a finite number.")
    return number


def parse_range(value: object) -> Range:
    """A range from `lo:hi` or a pair, either of whose ends may be left open."""
    first, last = parse_pair(value, "a range such as 0:100 or 0:")
    low = -math.inf if first in ("", None) else parse_number(first)
    high = math.inf if last in ("", None) else parse_number(last)
    if not low <= high:
        raise PropagateError(f"the range {value!r} is empty; put the lower end first.")
    return low, high


def parse_pair(value: object, expected: str) -> tuple[object, object]:
    ends = [end.strip() for end in value.split(":")] if isinstance(value, str) else value
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise PropagateError(f"expected {expected}, not {value!r}.")
    return ends[0], ends[1]


def show_range(span: Range) -> str:
    """A range as `lo:hi`, or as one number if its ends are the same."""
    ends = [str(end) if isinstance(end, int) else f"{end:.9g}" for end in span]
    return ends[0] if ends[0] == ends[1] else ":".join(ends)


def is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, str) and ":" in value)
