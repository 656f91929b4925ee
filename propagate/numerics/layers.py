"""Sums and maxima along an axis, for arrays and for the types that stand in for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Layers:
    """An axis. Every result keeps it, and NaN in a layer reaches all that depends on that layer."""

    axis: int

    def total(self, term: Any) -> Any:
        return fold(term, "total", self.axis, False)

    def maximum(self, term: Any) -> Any:
        return fold(term, "maximum", self.axis, False)

    def before(self, term: Any, reverse: bool) -> Any:
        """For each layer, the sum over those that precede it."""
        return fold(term, "before", self.axis, reverse)


def fold(term: Any, kind: str, axis: int, reverse: bool) -> Any:
    if hasattr(term, "fold"):
        return term.fold(kind, axis, reverse)
    if np.ndim(term) == 0 and kind == "maximum":
        return term
    if kind != "before":
        return (np.sum if kind == "total" else np.max)(term, axis, keepdims=True)
    step = -1 if reverse else 1
    ordered = np.moveaxis(term, axis, 0)[::step]
    sums = np.zeros(ordered.shape)
    np.cumsum(ordered[:-1], 0, out=sums[1:])
    return np.moveaxis(sums[::step], 0, axis)
