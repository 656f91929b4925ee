"""Find a pixel's place in another raster, and interpolate there.

A position counts pixels from that raster's corner, so its first pixel's centre is at 0.5.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from propagate_kernels.elementary import ROUNDER_64
from propagate_kernels.graph import F32, I32, I64, U32, Expr, constant


class Cell(NamedTuple):
    """Along one axis of a window: the pixel that holds a position."""

    pixel: Expr
    offset: Expr
    """From that pixel's centre, between -0.5 and 0.5, in float64."""
    last: Expr
    """The window's last pixel."""

    @classmethod
    def at(cls, position: Expr, nudge: float, first: Expr, last: Expr, cycle: Expr | None) -> Cell:
        """The cell of a position, in a window from pixel `first` to `last` pixels after it.

        With a `cycle`, the axis wraps around after that many pixels, and the window's first entry
        is only a neighbour.
        """
        rounded = (position + (nudge - 0.5)) + ROUNDER_64
        pixel = rounded.view(I64).to(I32) - first
        if cycle is not None:
            pixel = pixel.replace(pixel < 1, pixel + cycle)
        return cls(pixel, (position - 0.5) - (rounded - ROUNDER_64), last)

    @property
    def is_inside(self) -> Expr:
        return self.pixel.to(U32) <= self.last.to(U32)

    def between(self, dtype: str) -> tuple[Expr, Expr]:
        """The first of the two pixels to interpolate between, and the offset, or NaN outside.

        The offset has its sign set if it is from the second. In the window's outer half pixels it
        is 0, which weighs as leaving out the missing neighbour would.
        """
        wanted = self.pixel + _sign_of(self.offset)
        first = wanted.replace(wanted > self.last - 1, self.last - 1)
        first = first.replace(first < 0, 0)
        at_edge = constant(0.0, dtype).replace(self.pixel > first, -0.0)
        at_edge = at_edge.replace(~self.is_inside, math.nan)
        is_between = wanted.to(U32) < self.last.to(U32)
        return first, self.offset.to(dtype).detour(~is_between, at_edge).staged()


def _sign_of(offset: Expr) -> Expr:
    """-1 or 0. It is an integer, since a comparison in float64 is slow to apply to 32-bit lanes."""
    return offset.to(F32).view(I32) >> 31


def _nearer_first(pair: Sequence[Expr], offset: Expr) -> tuple[Expr, Expr]:
    """Of two values along an axis, that from which the offset is taken, and then the other."""
    is_second = _sign_of(offset) < 0
    return pair[0].replace(is_second, pair[1]), pair[1].replace(is_second, pair[0])


def _linear(pair: Sequence[Expr], offset: Expr) -> Expr:
    """A step from the nearer value, so that an even field stays exactly even."""
    return _nearer_first(pair, offset)[0] + (pair[1] - pair[0]) * offset


def bilinear(corners: Sequence[Expr], down: Expr, across: Expr) -> Expr:
    """Interpolate among two rows of two pixels, at offsets as `Cell.between` gives them.

    It is NaN where the nearest is. Others that are NaN are left out.
    """
    rows = corners[:2], corners[2:]
    value = _linear([_linear(row, across) for row in rows], down)
    columns = zip(*(_nearer_first(row, across) for row in rows), strict=True)
    nearest, *neighbours = (pixel for column in columns for pixel in _nearer_first(column, down))
    with_gaps = _with_gaps(nearest, neighbours, abs(down), abs(across))
    return value.detour(~(abs(value) < math.inf), with_gaps).staged()


def _with_gaps(nearest: Expr, neighbours: Sequence[Expr], down: Expr, across: Expr) -> Expr:
    """Interpolate, skipping NaN. The neighbours lie above or below, beside, and diagonally."""
    near_row, near_column = -down + 1.0, -across + 1.0
    weights = down * near_column, near_row * across, down * across
    change, total = constant(0, nearest.dtype), near_row * near_column
    for value, weight in zip(neighbours, weights, strict=True):
        is_counted = value.equals(value) & (weight > 0.0)
        change = change + constant(0, nearest.dtype).replace(is_counted, (value - nearest) * weight)
        total = total + constant(0, nearest.dtype).replace(is_counted, weight)
    return nearest + change.replace(abs(nearest).equals(math.inf), 0.0) / total
