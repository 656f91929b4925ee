"""Positions in the source as polynomials of the target's row and column, patch by patch.

PROJ takes a hundred times as long for a pixel as the kernel does. So it gives a few positions in a
patch, through which a polynomial is laid. A patch where that misses other positions is split, and a
small one that still does is left to PROJ. The patches are fixed to the target, so chunks change no
bit. One patch usually serves a whole scene.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from propagate.numerics.arrays import Array, polynomial
from propagate.ops.regrid.geometry import Geometry
from propagate.ops.regrid.positions import Box, in_source, margin, near, picks_in
from propagate.raster.indexing import as_outer_index
from propagate_kernels.calls import Graph, KernelInput
from propagate_kernels.cpu.launch import compute_into
from propagate_kernels.graph import Expr

_LARGEST_SIDE, _SMALLEST_SIDE = 2**14, 2**6
_SURVEYED_SIDE = 2**8
"""A patch up to this size is nowhere on the Earth if its outline and its samples are not."""
_DEGREE = 5
_NODES = -np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)
"""Where a polynomial is laid through PROJ's positions: Chebyshev's points, from -1 to 1."""
_TO_COEFFICIENTS = np.linalg.inv(np.vander(_NODES, increasing=True))
_CHECKS = np.linspace(-1, 1, 25)
"""Where it is then compared with PROJ."""


class Curve(NamedTuple):
    """Positions along one axis of the source, as a kernel works them out. All arrays broadcast."""

    coefficients: tuple[KernelInput, ...]
    """A polynomial's, from the constant term up. If there is only one, it lists the positions."""
    variable: KernelInput | None = None
    turn: KernelInput | None = None
    """The columns to take off, for whole turns of the globe."""

    def traced(self) -> Expr:
        position: Expr = polynomial(self.coefficients, self.variable)
        return position if self.turn is None else position - self.turn


class Patch(NamedTuple):
    """A rectangle of the target, and how to find its pixels in the source."""

    rows: range
    columns: range
    coefficients: Array | None = None
    """For the source's row and its column, by the powers of the target's. None: ask PROJ."""
    is_outside: bool = False

    def curves(self, rows: Array, columns: Array) -> list[Curve]:
        """The source's row and column at these pixels, whose arrays have the same axes."""
        by_column = _along_the_rows(self.coefficients, _scaled(self.rows, rows))
        across = _scaled(self.columns, columns)
        return [Curve(tuple(by_column[:, axis]), across) for axis in range(2)]

    def box(self, rows: Array, columns: Array) -> Box:
        """A box around the source's positions of the rectangle that these pixels span."""
        down, across = (
            _scaled(span, pixels.min() + np.ptp(pixels) * (_CHECKS + 1) / 2)
            for span, pixels in ((self.rows, rows), (self.columns, columns))
        )
        row, column = _at(self.coefficients, down[:, None], across[None, :])
        box = Box(row.min(), row.max(), column.min(), column.max())
        return box.grown(margin(row, None), margin(column, None))


def patches_under(geometry: Geometry, rows: Array, columns: Array) -> Iterator[Patch]:
    """The patches that hold any of these pixels of the target."""
    tops, lefts = (
        (np.flatnonzero(np.bincount(pixels // _LARGEST_SIDE)) * _LARGEST_SIDE).tolist()
        for pixels in (rows, columns)
    )
    waiting = [(top, left, _LARGEST_SIDE) for top in tops for left in lefts]
    while waiting:
        top, left, side = waiting.pop()
        if not (_holds(top, side, rows).any() and _holds(left, side, columns).any()):
            continue
        patch = _fitted(geometry, top, left, side)
        if patch.coefficients is not None or patch.is_outside or side == _SMALLEST_SIDE:
            yield patch
        else:
            half = side // 2
            waiting += [(top + i, left + j, half) for i in (0, half) for j in (0, half)]


def is_one_patch(geometry: Geometry) -> bool:
    return _fitted(geometry, 0, 0, _LARGEST_SIDE).coefficients is not None


def positions_at(geometry: Geometry, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The source's row and column for each of the rows with each column, in the kernel's bits."""
    positions = np.full((2, len(rows), len(columns)), np.nan)
    for patch in patches_under(geometry, rows, columns):
        if patch.is_outside:
            continue
        down = np.flatnonzero(_holds(patch.rows.start, len(patch.rows), rows))
        across = np.flatnonzero(_holds(patch.columns.start, len(patch.columns), columns))
        if patch.coefficients is None:
            values = list(in_source(geometry, rows[down, None] + 0.5, columns[across] + 0.5))
        else:
            values = list(np.empty((2, len(down), len(across))))
            compute_into(values, _positions, *patch.curves(rows[down, None], columns[None, across]))
        for whole, part in zip(positions, values, strict=True):
            whole[as_outer_index(down, across)] = part
    return positions[0], positions[1]


def _positions(*curves: Curve) -> Graph:
    return Graph([curve.traced() for curve in curves])


def _holds(start: int, length: int, pixels: Array) -> Array:
    return (pixels >= start) & (pixels < start + length)


@functools.lru_cache(maxsize=4096)
def _fitted(geometry: Geometry, top: int, left: int, side: int) -> Patch:
    """A square's patch. It has coefficients only if they are close enough to PROJ's positions."""
    rows = range(top, min(top + side, geometry.target.height))
    columns = range(left, min(left + side, geometry.target.width))

    def sampled(at: Array) -> Array:
        down, across = _unscaled(rows, at)[:, None], _unscaled(columns, at)[None, :]
        return np.array(in_source(geometry, down, across))

    nodes, checks = sampled(_NODES), sampled(_CHECKS)
    if np.isnan(checks).all() and side <= _SURVEYED_SIDE:
        return Patch(rows, columns, is_outside=_is_outline_nowhere(geometry, rows, columns))
    anchor = checks[1, len(_CHECKS) // 2, len(_CHECKS) // 2]
    nodes[1], checks[1] = near(geometry, nodes[1], anchor), near(geometry, checks[1], anchor)
    origin = nodes[:, :1, :1]
    coefficients = np.einsum("ik,nkl,jl->nij", _TO_COEFFICIENTS, nodes - origin, _TO_COEFFICIENTS)
    coefficients[:, :1, :1] += origin
    fitted = _at(coefficients, _CHECKS[:, None], _CHECKS[None, :])
    error = float(abs(fitted - checks).max())
    if np.isnan(error):
        return Patch(rows, columns)
    box = Box(checks[0].min(), checks[0].max(), checks[1].min(), checks[1].max())
    if not all(picks_in(geometry, box.grown(2 + 4 * error, 2 + 4 * error))):
        return Patch(rows, columns, is_outside=True)
    return Patch(rows, columns, coefficients if error <= geometry.position_error else None)


def _is_outline_nowhere(geometry: Geometry, rows: range, columns: range) -> bool:
    down, across = np.array(rows) + 0.5, np.array(columns) + 0.5
    sides = (down[[0, -1], None], across), (down[:, None], across[[0, -1]])
    return all(np.isnan(in_source(geometry, *side)[0]).all() for side in sides)


def _scaled(span: range, pixels: Array) -> Array:
    """From -1 at the first pixel of a patch to 1 at its last."""
    return np.asarray((2 * pixels - (span[0] + span[-1])) / max(1, len(span) - 1))


def _unscaled(span: range, scaled: Array) -> Array:
    return np.asarray((scaled * (len(span) - 1) + (span[0] + span[-1])) / 2 + 0.5)


def _along_the_rows(coefficients: Any, down: Array) -> Array:
    """Put these rows into the polynomials, which leaves a kernel few numbers along each row.

    The result's axes are the power of the column, the source's two axes, and those of `down`.
    """
    by_powers = coefficients.transpose(1, 2, 0)
    return np.asarray(polynomial(by_powers[(..., *[None] * down.ndim)], down))


def _at(coefficients: Any, down: Array, across: Array) -> Array:
    return np.asarray(polynomial(_along_the_rows(coefficients, down), across))
