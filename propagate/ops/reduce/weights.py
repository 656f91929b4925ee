"""The weights of a reduction: its cells' durations and areas, or the user's own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from propagate.engine.positions import Indices, Placement
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.selection import View, select
from propagate.engine.stage import Derived, Input, Operands, Stage, merged_cases
from propagate.errors import PropagateError
from propagate.numerics.functions import where
from propagate.ops.formula.dimensions import lay_out
from propagate.raster.cells import Listed, Sizes, areas_of
from propagate.raster.dates import TimeAxis, calendar_of
from propagate.raster.frame import Frame
from propagate.raster.pairing import map_dims
from propagate.raster.periods import lengths_of

_SECONDS = {"s": 1, "hour": 3600, "day": 86_400}
_DAYS_IN_A_YEAR = {"360_day": 360, "noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366}


class CellWeights(NamedTuple):
    factors: list[Sizes]
    """Their product is the weight. For a mean, those that are equal everywhere are left out."""
    words: str
    """How a report describes them."""
    units: str = ""


def for_a_mean(frame: Frame, over: list[str], time: TimeAxis | None) -> CellWeights:
    """The durations and areas of the reduced cells. `time` is their axis of dates, if any."""
    factors: list[Sizes] = []
    words = []
    if time is not None and time.dim and (durations := time.durations) is not None:
        factors, words = [Listed((time.dim,), durations)], ["each step's duration"]
    if set(over) - {time and time.dim}:
        areas = areas_of(frame)
        if across := [factor for factor in areas.factors if not set(factor.dims).isdisjoint(over)]:
            factors += across
            words.append(f"each cell's area{areas.remark}")
    uneven = [factor for factor in factors if not factor.is_even]
    return CellWeights(uneven, f"by {' and '.join(words)}" if words else "equally")


def for_an_integral(
    frame: Frame, over: list[str], time: TimeAxis | None, per: str, by: str | None
) -> CellWeights:
    factors: list[Sizes] = []
    words, units = [], []
    if time is not None and time.dim:
        if (seconds := lengths_of(time, by)) is None:
            raise PropagateError(
                "an integral needs to know how long each step lasts, and these dates have no "
                "bounds, and are not evenly spaced within whole periods. Put them on days first: "
                'in Python, with open(..., match="linear", times=...).'
            )
        year = 86_400 * _DAYS_IN_A_YEAR.get(calendar_of(time.dates), 365.25)
        factors.append(Listed((time.dim,), seconds / _SECONDS.get(per, year)))
        words, units = [f"each step's duration in {per}"], [per]
    if others := set(over) - {time and time.dim}:
        if others != set(map_dims(frame)):
            raise PropagateError(
                f"an integral is over time, over space or over both, and not over {others}. For "
                "another dimension, multiply by its cells' sizes, and take the sum."
            )
        areas = areas_of(frame)
        if {dim for factor in areas.factors for dim in factor.dims} != others:
            raise PropagateError(
                "an integral over space needs the cells' areas, and so a CRS, or two or more "
                "latitudes and longitudes. Give it those, or take the sum."
            )
        factors += areas.factors
        words.append(f"each cell's area in m²{areas.remark}")
        units.append("m2")
    return CellWeights(factors, f"by {' and '.join(words)}", " ".join(units))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _NotNegative(Derived):
    """Weights with nodata in place of any that is negative."""

    def place_inputs(self, placement: Placement) -> dict[str, Placement]:
        return {"": placement}

    def trace(self, loaded: None, operands: Operands, form: Form) -> Evaluated:
        return self._checked(operands["", form])

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        return self._checked(reference.evaluate(self.source, indices, form))

    def _checked(self, weights: Evaluated) -> Evaluated:
        is_negative: Any = weights.value < 0
        cases = merged_cases(weights.cases, {(self.key, "negative"): is_negative})
        return Evaluated(where(is_negative, math.nan, weights.value), cases)

    @property
    def case_warnings(self) -> dict[str, str]:
        return {"negative": "some are negative, and their values were left out."}


def laid_out_like(source: Stage, operand: Input) -> tuple[Stage, tuple[int, ...]]:
    """The user's weights as a stage, and the source's dimension for each of its dimensions."""
    laid_out = lay_out({"the values": source, "weights": operand}, None, folds_numbers=False)
    shape, wanted = laid_out.frame.shape, source.frame.shape
    if (len(shape), math.prod(shape)) != (len(wanted), math.prod(wanted)):
        raise PropagateError(
            f"the weights have dimensions that the values lack: {laid_out.frame.dims}, against "
            f"{source.frame.dims}."
        )
    stage, axes = laid_out.arrays["weights"], laid_out.layout.axes
    index = [
        0 if k is None else range(n)
        for k, n in zip(axes["weights"], stage.frame.shape, strict=True)
    ]
    stage = select(stage, View.whole(stage.frame.shape).indexed(index))
    dims = tuple(axes["the values"].index(k) for k in axes["weights"] if k is not None)
    key = f"{stage.key} as weights"
    return _NotNegative(frame=stage.frame, label=stage.label, key=key, source=stage), dims
