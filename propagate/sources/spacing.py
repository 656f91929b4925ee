"""Find the even spacing of an axis, in labels that were rounded or that wrap around."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from propagate.raster.array import Array
from propagate.raster.axes import CENTRE_OFFSET
from propagate.raster.grid import TOLERANCE

_COARSEST = 0.1
"""In pixels. Labels that are less precise than this make no grid."""


class Spacing(NamedTuple):
    step: float
    edge: float
    """Where the first pixel begins."""
    precision: float
    """In pixels."""


def spacing_of(
    labels: Array, attrs: Mapping[str, Any], usual_step: float | None, is_longitude: bool
) -> Spacing | None:
    """The spacing of an axis, or None if it is uneven. `usual_step` is for one of one entry."""
    if labels.dtype.kind not in "iuf" or not np.isfinite(labels).all():
        return None
    exact = labels.astype(float)
    candidates = [exact]
    if is_longitude and (abs(np.diff(exact)) > 180).any():
        unwrapped = np.unwrap(exact, period=360)
        is_two_far_apart = len(exact) == 2 and abs(unwrapped[1] - unwrapped[0]) > 10
        if unwrapped.max() > 360:
            unwrapped = unwrapped - 360
        candidates = [exact, unwrapped] if is_two_far_apart else [unwrapped, exact]
    for centres in candidates:
        step = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else usual_step
        if not step or not math.isfinite(step):
            continue
        error = abs(centres - (centres[0] + step * np.arange(len(centres)))).max()
        for rounding in _roundings(labels):
            precision = max(TOLERANCE, min(rounding / abs(step), _COARSEST))
            if error <= precision * abs(step):
                first = centres[0] + float(attrs.get(CENTRE_OFFSET, 0))
                return Spacing(float(step), float(first - step / 2), precision)
    return None


def _roundings(labels: Array) -> list[float]:
    """How far the labels may be from an even spacing, for each way in which they may be rounded."""
    if labels.dtype.kind != "f":
        return [0.0]
    largest = abs(labels).max()
    own = 2 * float(np.spacing(largest))
    found = [own]
    with np.errstate(over="ignore"):
        if (labels.astype(np.float32) == labels).all():  # they were float32 once
            own = 2 * float(np.spacing(np.float32(largest)))
            found.append(own)
    for decimals in range(1, 8):
        if (abs(np.round(labels.astype(float), decimals) - labels) <= own).all():
            is_whole = (labels % 1 == 0).all()  # such as a list of rows, which nothing has rounded
            return found if is_whole else [*found, 10.0**-decimals + own]
    return found
