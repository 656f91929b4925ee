"""Sums and maxima along an axis, for arrays and for the types that stand in for them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from propagate.numerics.functions import Value

FoldKind = Literal["total", "maximum", "before"]


@dataclass(frozen=True)
class Layers:
    """The axis that a formula sums along.

    Every result keeps the axis, and NaN in a layer reaches all that depends on that layer.
    """

    axis: int

    def total(self, term: Value) -> Value:
        return fold(term, "total", self.axis, reverse=False)

    def maximum(self, term: Value) -> Value:
        return fold(term, "maximum", self.axis, reverse=False)

    def before(self, term: Value, reverse: bool) -> Value:
        """For each layer, the sum over those that precede it."""
        return fold(term, "before", self.axis, reverse)


def fold(term: Value, kind: FoldKind, axis: int, reverse: bool) -> Value:
    """A sum or a maximum along an axis. A type that stands in for arrays has its own `fold`."""
    if fold_method := getattr(term, "fold", None):
        folded: Value = fold_method(kind, axis, reverse)
        return folded
    return fold_array(np.asarray(term), kind, axis, reverse)


def fold_array(
    term: npt.NDArray[np.float64], kind: FoldKind, axis: int, reverse: bool
) -> npt.NDArray[np.float64]:
    if kind == "maximum":
        return term if term.ndim == 0 else np.asarray(term.max(axis, keepdims=True))
    if kind == "total":
        return np.asarray(term.sum(axis, keepdims=True))
    step = -1 if reverse else 1
    ordered = np.moveaxis(term, axis, 0)[::step]
    sums = np.zeros(ordered.shape)
    np.cumsum(ordered[:-1], 0, out=sums[1:])
    return np.moveaxis(sums[::step], 0, axis)


def take_layers(term: Value, axis: int, layers: int | npt.NDArray[np.intp]) -> Value:
    """Some layers of an array or an interval.

    `layers` is a list of them, which keeps the axis. Or it is one number, or an array with all the
    term's axes that has a layer for each pixel; those two drop the axis.
    """
    drops_axis = np.ndim(layers) != 1

    def taken(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        if array.ndim == 0:
            return array
        if array.shape[axis] == 1:  # it holds for every layer
            return array.squeeze(axis) if drops_axis else array
        if np.ndim(layers) > 1:
            return np.take_along_axis(array, np.asarray(layers), axis).squeeze(axis)
        return np.asarray(array.take(layers, axis))

    if map_method := getattr(term, "map", None):
        mapped: Value = map_method(taken)
        return mapped
    return taken(np.asarray(term))
