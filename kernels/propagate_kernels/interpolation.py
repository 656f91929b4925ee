"""Find a pixel's place in another raster, and interpolate there.

A position counts pixels from that raster's corner, so its first pixel's centre is at 0.5.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from propagate_kernels.elementary import ROUNDER_64
from propagate_kernels.graph import I32, I64, U32, Array, Node, argument, constant, gather, table


def polynomial(coefficients: Sequence[Array], x: Array) -> Node:
    """The polynomial in x, with coefficients from the constant term up. All arrays broadcast."""
    variable, total = argument(x), argument(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * variable + argument(coefficient)
    return total


def whole_number(number: int) -> Node:
    return argument(np.asarray(number, I32))


class Cell(NamedTuple):
    """Along one axis of a window: the pixel that holds a position, and its nearer neighbour."""

    own: Node
    neighbour: Node
    """At the window's edge it is the pixel itself, which weighs as leaving it out would."""
    share: Node
    """The neighbour's, from 0 to 0.5, in float64."""
    is_inside: Node

    @classmethod
    def at(cls, position: Node, nudge: float, first: int, length: int, cycle: int = 0) -> Cell:
        """The cell of a position, in a window of `length` pixels that begins at pixel `first`.

        With a `cycle`, the axis wraps around after that many pixels, and the window's first entry
        is only a neighbour.
        """
        rounded = (position + (nudge - 0.5)) + ROUNDER_64
        offset = (position - 0.5) - (rounded - ROUNDER_64)
        own = rounded.view(I64).to(I32) - whole_number(first)
        if cycle:
            own = own.replace(own < 1, own + whole_number(cycle))
        last = whole_number(length - 1)
        # By the sign bit, since a comparison in float64 is slow to apply to 32-bit lanes.
        step = (offset.to("f4").view(I32) >> 31) | 1
        neighbour = own + step
        neighbour = neighbour.replace(neighbour.to(U32) > last.to(U32), own)
        return cls(own, neighbour, abs(offset), own.to(U32) <= last.to(U32))


class Tables:
    """Gathers from arrays, each of which the kernel is handed once."""

    def __init__(self) -> None:
        self._tables: dict[tuple[int, str], tuple[Array, Node]] = {}

    def at(self, index: Node) -> Callable[[Array], Node]:
        def load(array: Array) -> Node:
            key = array.ctypes.data, array.dtype.str  # a view is a new object each time
            if key not in self._tables:
                self._tables[key] = array, table(array)
            return gather(self._tables[key][1], index)

        return load


def bilinear(own: Node, neighbours: Sequence[Node], down: Node, across: Node) -> Node:
    """Interpolate between a pixel and its neighbours: beside, above or below, and diagonal.

    `down` and `across` are the neighbours' shares, and those that are NaN are left out. Their
    differences are added to the pixel's own value, so an even field stays exactly even.
    """
    down, across = down.to(own.dtype), across.to(own.dtype)
    own_row, own_column = -down + 1.0, -across + 1.0
    weights = own_row * across, down * own_column, down * across
    change, total = constant(0, own.dtype), own_row * own_column
    for value, weight in zip(neighbours, weights, strict=True):
        is_counted = value.equals(value) & (weight > 0.0)
        change = change + constant(0, own.dtype).replace(is_counted, (value - own) * weight)
        total = total + constant(0, own.dtype).replace(is_counted, weight)
    return (own + change / total).replace(abs(own).equals(math.inf), own)
