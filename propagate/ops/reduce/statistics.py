"""The statistics that a reduction can take. The kernels and `running.py` compute them."""

import re
from typing import Literal, NamedTuple

from propagate.errors import PropagateError


class Statistic(NamedTuple):
    word: str
    cell_method: str
    """Its name in CF's `cell_methods`."""
    running: str
    """The name of its running values in the kernels and the reference. A percentile has none."""
    weights: Literal["none", "relative", "sizes"] = "none"
    """`relative` weights may be the user's, or be left out. `sizes` are durations and areas."""
    is_linear: bool = False
    """Whether a derivative passes through it."""
    picks_a_value: bool = False
    """Whether it means as much for classes and for decibels as for amounts."""
    is_of_its_kind: bool = False
    """Whether it is the same quantity as the values, as a mean transmittance is."""
    is_a_total: bool = False
    """Whether steps that overlap in time would be counted twice."""
    percent: float = 0
    """Which percentile it is, if it has no running values."""


STATISTICS = {
    "mean": Statistic("mean", "mean", "mean", "relative", is_linear=True, is_of_its_kind=True),
    "sum": Statistic("sum", "sum", "sum", is_linear=True, is_a_total=True),
    "min": Statistic("minimum", "minimum", "min", picks_a_value=True, is_of_its_kind=True),
    "max": Statistic("maximum", "maximum", "max", picks_a_value=True, is_of_its_kind=True),
    "std": Statistic("standard deviation", "standard_deviation", "std", "relative"),
    "count": Statistic("count", "sum (comment: number of values)", "count", picks_a_value=True),
    "integral": Statistic("integral", "sum", "sum", "sizes", is_linear=True, is_a_total=True),
    "median": Statistic("median", "median", "", is_of_its_kind=True, percent=50),
}


def statistic_named(name: object) -> Statistic:
    if isinstance(name, str) and name in STATISTICS:
        return STATISTICS[name]
    if re.fullmatch(r"p(100|\d?\d(\.\d+)?)", str(name)):
        word = f"percentile {(percent := float(str(name)[1:])):g}"
        method = f"point (comment: {word})"  # CF has no name for it
        return STATISTICS["median"]._replace(word=word, cell_method=method, percent=percent)
    # No guess at what was meant, since a mean is no misspelt median.
    raise PropagateError(
        f"unknown statistic {name!r}. Valid: {', '.join(STATISTICS)}, or a percentile such as p95."
    )
