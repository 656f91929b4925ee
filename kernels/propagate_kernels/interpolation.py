"""Find a pixel's place in another raster, and interpolate there.

A position counts pixels from that raster's corner, so its first pixel's centre is at 0.5.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from propagate_kernels.elementary import ROUNDER_64
from propagate_kernels.graph import I32, I64, U32, Expr, constant


class Cell(NamedTuple):
    """Along one axis of a window: the pixel that holds a position, and its nearer neighbour."""

    own: Expr
    neighbour: Expr
    """At the window's edge it is the pixel itself, which weighs as leaving it out would."""
    share: Expr
    """The neighbour's, from 0 to 0.5, in float64."""
    is_inside: Expr

    @classmethod
    def at(cls, position: Expr, nudge: float, first: Expr, last: Expr, cycle: Expr | None) -> Cell:
        """The cell of a position, in a window from pixel `first` to `last` pixels after it.

        With a `cycle`, the axis wraps around after that many pixels, and the window's first entry
        is only a neighbour.
        """
        rounded = (position + (nudge - 0.5)) + ROUNDER_64
        offset = (position - 0.5) - (rounded - ROUNDER_64)
        pixel = rounded.view(I64).to(I32) - first
        if cycle is not None:
            pixel = pixel.replace(pixel < 1, pixel + cycle)
        # By the sign bit, since a comparison in float64 is slow to apply to 32-bit lanes.
        step = (offset.to("f4").view(I32) >> 31) | 1
        neighbour = pixel + step
        neighbour = neighbour.replace(neighbour.to(U32) > last.to(U32), pixel)
        return cls(pixel, neighbour, abs(offset), pixel.to(U32) <= last.to(U32))


def bilinear(nearest: Expr, neighbours: Sequence[Expr], down: Expr, across: Expr) -> Expr:
    """Interpolate between a pixel and its neighbours: beside, above or below, and diagonal.

    `down` and `across` are the neighbours' shares, and those that are NaN are left out. Their
    differences are added to the pixel's own value, so an even field stays exactly even.
    """
    down, across = down.to(nearest.dtype), across.to(nearest.dtype)
    own_row, own_column = -down + 1.0, -across + 1.0
    weights = own_row * across, down * own_column, down * across
    change, total = constant(0, nearest.dtype), own_row * own_column
    for value, weight in zip(neighbours, weights, strict=True):
        is_counted = value.equals(value) & (weight > 0.0)
        change = change + constant(0, nearest.dtype).replace(is_counted, (value - nearest) * weight)
        total = total + constant(0, nearest.dtype).replace(is_counted, weight)
    return (nearest + change / total).replace(abs(nearest).equals(math.inf), nearest)
