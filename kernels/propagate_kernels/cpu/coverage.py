"""The share of each pixel that a polygon covers, and sums of values by those shares.

Positions count pixels from the raster's corner. An edge is a row of x and y at both its ends. All
outlines run one way round, and all holes the other.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.cpu.loops import Buffer, Code, Number, compiled_loops
from propagate_kernels.graph import Array

_NEARLY_ALL = 1 - 1e-9
"""A share that differs from 1 only by rounding."""


class Runs(NamedTuple):
    """Pixels in a row that have one share. Within the loops, the fields are stand-ins."""

    places: Any
    """For each run, its row, its first column, and the column after its last."""
    shares: Any
    ends: Any
    """The runs of piece k are those from ends[k] to ends[k + 1]."""

    def pixels(self) -> tuple[Array, Array, Array]:
        """Each pixel's row and column, and the `ends` of each piece's pixels."""
        rows, starts, stops = self.places.T
        ends = np.r_[0, np.cumsum(stops - starts)]
        columns = np.arange(ends[-1]) + np.repeat(starts - ends[:-1], stops - starts)
        return np.repeat(rows, stops - starts), columns, ends[self.ends]


def covered(edges: Array, spans: Array, boxes: Array, least: Array) -> Runs:
    """The runs of pixels that some pieces of polygons cover.

    For each piece, `spans` has its polygon's range of edges, `boxes` its top, left, bottom and
    right in pixels, and `least` the least share that counts.
    """
    heights, widths = (boxes[:, 2:] - boxes[:, :2]).T
    changes = np.zeros((heights.max(initial=1), widths.max(initial=1) + 1))
    room = 6 * int(heights.sum()) + 1
    while True:
        runs = Runs(np.empty((room, 3), np.int32), np.empty(room), np.zeros(len(boxes) + 1, int))
        _scan(edges, spans, boxes, least, changes, runs)
        if runs.ends[-1] < room:
            return Runs(runs.places[: runs.ends[-1]], runs.shares[: runs.ends[-1]], runs.ends)
        room = int(runs.ends[-1]) + 1


@compiled_loops
def _scan(
    code: Code,
    edges: Buffer,
    spans: Buffer,
    boxes: Buffer,
    least: Buffer,
    changes: Buffer,
    runs: Runs,
) -> None:
    """Each edge leaves in `changes` what it adds to the share from one pixel to the next.

    Runs for which there is no room are only counted.
    """
    count = code.variable(0)
    for piece in code.range(0, boxes.shape[0]):
        top, left, bottom, right = (boxes[piece, k] for k in range(4))
        for edge in code.range(spans[piece, 0], spans[piece, 1]):
            ends = (edges[edge, k] - (top if k % 2 else left) for k in range(4))
            _add_edge(code, changes, bottom - top, right - left, *ends)
        for row in code.range(0, bottom - top):
            total, last = code.variable(0.0), code.variable(0.0)
            for column in code.range(0, right - left):
                total.value += changes[row, column]
                changes[row, column] = 0.0
                share = code.max(total.value, total.value * -1.0)
                share = code.where(share > _NEARLY_ALL, 1.0, share)
                share = code.where(share < least[piece], 0.0, share)
                with code.when(share > 0.0):
                    is_new = (share < last.value) | (share > last.value)
                    count.value += code.where(is_new, 1, 0)
                    run = code.min(count.value, runs.shares.shape[0]) - 1
                    with code.when(is_new):
                        runs.places[run, 0], runs.places[run, 1] = top + row, left + column
                        runs.shares[run] = share
                    runs.places[run, 2] = left + column + 1
                last.value = share
            changes[row, right - left] = 0.0
        runs.ends[piece + 1] = count.value


def _add_edge(code: Code, changes: Buffer, height: Number, width: Number, *ends: Number) -> None:
    x0, y0, x1, y1 = ends
    low, high = code.max(code.min(y0, y1), 0.0), code.min(code.max(y0, y1), height)
    with code.when(low < high):
        slope, sign = (x1 - x0) / (y1 - y0), code.where(y1 > y0, 1.0, -1.0)
        for row in code.range(low.floor().index(), high.ceil().index()):
            upper, lower = code.max(low, row), code.min(high, row + 1)
            first, second = (x0 + (y - y0) * slope for y in (upper, lower))
            west, east = code.min(first, second), code.max(first, second)
            start = _clamped(code, west.floor(), width).index()
            stop = _clamped(code, east.floor() + 1.0, width).index()
            rise, before = (lower - upper) * sign, code.variable(0.0)
            for column in code.range(start, stop):
                share = _mean_clamped(code, column + 1 - east, column + 1 - west)
                changes[row, column] += rise * (share - before.value)
                before.value = share
            changes[row, stop] += rise - rise * before.value


def _clamped(code: Code, number: Number, most: Number | float) -> Number:
    return code.min(code.max(number, 0.0), most)


def _mean_clamped(code: Code, least: Number, most: Number) -> Number:
    """The mean of a width that grows evenly, and is held between 0 and 1."""
    first, last = _clamped(code, least, 1.0), _clamped(code, most, 1.0)
    beyond = code.max(most, 1.0) - code.max(least, 1.0)
    mean = ((last - first) * (last + first) * 0.5 + beyond) / (most - least)
    return code.where(most > least, mean, first)


class Weights(NamedTuple):
    """Factors of a pixel's weight, besides its share. Each may be None."""

    of_layers: Any = None
    of_pixels: Any = None
    of_values: Any = None


def states_within(runs: Runs, values: Array, weights: Weights, statistic: str) -> list[Array]:
    """For each layer of `values` and each piece, the state that `statistics.merge` takes.

    A count is the weighted sum of ones.
    """
    sums = np.empty((5, len(values), len(runs.ends) - 1))
    _add_up(runs, values, weights, sums, statistic=statistic)
    count, weight, total, squares, first = sums
    if statistic == "std":
        with np.errstate(invalid="ignore"):
            moved = total / weight
            return [count, weight, first + moved, np.maximum(squares - total * moved, 0)]
    return {"mean": [count, weight, total], "count": [count, weight]}.get(statistic, [count, total])


@compiled_loops
def _add_up(
    code: Code, runs: Runs, values: Buffer, weights: Weights, sums: Buffer, statistic: str
) -> None:
    """Values are measured from the first for `std`, so that their squares do not cancel."""
    start = {"min": math.inf, "max": -math.inf}.get(statistic, 0.0)
    for layer in code.range(0, values.shape[0]):
        for piece in code.range(0, runs.ends.shape[0] - 1):
            state = [code.variable(x) for x in (0.0, 0.0, start, 0.0, 0.0)]
            count, all_weight, total, squares, first = state
            for run in code.range(runs.ends[piece], runs.ends[piece + 1]):
                row, share = runs.places[run, 0], runs.shares[run]
                if weights.of_layers is not None:
                    share *= weights.of_layers[layer]
                for column in code.range(runs.places[run, 1], runs.places[run, 2]):
                    value, weight = values[layer, row, column], share
                    if weights.of_pixels is not None:
                        weight *= weights.of_pixels[row, column]
                    if weights.of_values is not None:
                        weight *= weights.of_values[layer, row, column]
                    with code.when(value.equals(value) & (weight > 0.0)):
                        if statistic == "std":
                            first.value = code.where(count.value > 0.0, first.value, value)
                            value -= first.value
                            squares.value += value * weight * value
                        if statistic in ("min", "max"):
                            choose = code.min if statistic == "min" else code.max
                            total.value = choose(value, total.value)
                        else:
                            total.value += value * weight
                        count.value += 1.0
                        all_weight.value += weight
            for number, running in enumerate(state):
                sums[number, layer, piece] = running.value
