"""All that a correct float32 evaluation of a tree could give, from the reference's own codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propagate.engine.plan import Plan
from propagate.engine.reading import Held
from propagate.engine.reference import Reference
from propagate.numerics.interval import Interval, as_interval
from propagate.numerics.values import Value
from propagate.raster.array import Array
from propagate.stages.stage import Form, Spots, Stage


class Bounds(NamedTuple):
    """An entry for each of the pixels that were asked for."""

    low: Array
    high: Array
    maybe_nan: Array
    never_finite: Array


def bounds_at(
    plan: Plan, result: Stage, held: Sequence[Held], spots: Spots, wanted: Array
) -> Bounds:
    """At the pixels where `wanted` is true."""
    # Under a sum along an axis, a pixel depends on the others, and so all are computed.
    is_pointwise = not any(read.placement.is_summed for read in plan.reads)
    tolerance = _Tolerance(held, wanted if is_pointwise else None)
    with np.errstate(all="ignore"):
        interval = as_interval(tolerance.evaluate(result, spots, "float32").value)
    ends = interval.low, interval.high, interval.maybe_nan, interval.never_finite
    if is_pointwise:
        return Bounds(*(np.broadcast_to(end, int(wanted.sum())) for end in ends))
    return Bounds(*(np.broadcast_to(end, wanted.shape)[wanted] for end in ends))


class _Tolerance(Reference):
    """The reference, on intervals."""

    def __init__(self, held: Sequence[Held], wanted: Array | None) -> None:
        super().__init__(held)
        self._wanted = wanted

    def wanted_pixels(self, array: Array) -> Array:
        if self._wanted is None:
            return array
        return np.asarray(np.broadcast_to(array, self._wanted.shape)[self._wanted])

    def lift(self, exact: Array, form: Form) -> Value:
        interval = Interval(exact, exact, in_float64=True)
        return interval if form == "float64" else interval.rounded()

    def as_operand(self, value: Value, form: Form) -> Value:
        if form != "float64":
            return value
        x = as_interval(value)
        return Interval(x.low, x.high, x.maybe_nan, True, x.never_finite)

    def round_result(self, value: Value) -> Value:
        return as_interval(value).rounded()
