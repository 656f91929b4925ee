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
from propagate.stages.spots import Spots
from propagate.stages.stage import Form, Stage


class Bounds(NamedTuple):
    """What a correct kernel could give, with an entry for each pixel that was asked for."""

    low: Array
    high: Array
    maybe_nan: Array
    never_finite: Array


def bounds_at(
    plan: Plan, result: Stage, held: Sequence[Held], spots: Spots, wanted: Array
) -> Bounds:
    """The bounds of a result at those of the spots where `wanted` is true."""
    # Under a sum along an axis, a pixel depends on the others, and so all are computed.
    is_pointwise = not any(leaf.placement.is_summed for leaf in plan.leaves)
    spots = spots.one_by_one(wanted) if is_pointwise else spots
    with np.errstate(all="ignore"):
        interval = as_interval(_Tolerance(held).evaluate(result, spots, "float32").value)
    ends = interval.low, interval.high, interval.maybe_nan, interval.never_finite
    if is_pointwise:
        return Bounds(*(np.broadcast_to(end, int(wanted.sum())) for end in ends))
    return Bounds(*(np.broadcast_to(end, wanted.shape)[wanted] for end in ends))


class _Tolerance(Reference):
    """The reference, on intervals."""

    gives_bounds = True

    def lift(self, exact: Array, is_open: Array, form: Form) -> Value:
        low, high = (np.where(is_open, end, exact) for end in (-np.inf, np.inf))
        interval = Interval(low, high, in_float64=True)
        return interval if form == "float64" else interval.rounded()

    def as_operand(self, value: Value, form: Form) -> Value:
        return as_interval(value).held_in_float64() if form == "float64" else value

    def round_result(self, value: Value) -> Value:
        return as_interval(value).rounded()
