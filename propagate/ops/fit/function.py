"""A chain as a function of its free coefficients, and of the stages that do not depend on those."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions.spec import Constant
from propagate.engine.plan import Plan
from propagate.engine.selection import Selection
from propagate.engine.stage import Placed, Stage
from propagate.errors import PropagateError
from propagate.numerics.dual import Dual, derivative_of, value_of
from propagate.numerics.functions import equal, isnan, logical_or, where
from propagate.numerics.layers import Layers
from propagate.ops.declaration import Formula, Outcome, Values
from propagate.ops.formula.stage import FormulaStage
from propagate.ops.mask import Masked
from propagate.ops.sensitivity.stages import depends_on, is_derived
from propagate.ops.sensitivity.varied import VariedOperand

OBSERVED = "observed"


class _Term(NamedTuple):
    kind: str
    """data, free, step or number."""
    which: Any
    """Its place among those of its kind, or the number."""


class _Step(NamedTuple):
    formula: Formula
    operands: Mapping[str, _Term]
    masks_nodata: bool


@dataclass
class FittedFunction:
    """Each side calls it with its own kind of values."""

    free: Sequence[VariedOperand]
    data: list[Placed] = field(default_factory=list)
    """Along the axes of the model and the observations together."""
    steps: list[_Step] = field(default_factory=list)
    """The last has those two as its operands."""

    @classmethod
    def of(cls, pair: Stage, free: Sequence[VariedOperand]) -> FittedFunction:
        function = cls(free)
        function._term_of(Plan.of([pair]).placed[0], {})
        used = {term for step in function.steps for term in step.operands.values()}
        for number, varied in enumerate(free):
            if _Term("free", number) not in used:
                raise PropagateError(f"the result does not depend on {varied.name}.")
        if function.steps[-1].operands[OBSERVED].kind != "data":
            raise PropagateError("`observed` depends on a free coefficient.")
        return function

    def _term_of(self, placed: Placed, known: dict[str, _Term]) -> _Term:
        if placed.name not in known:
            stage = placed.stage
            if not (reached := [x.name for x in self.free if depends_on(stage, x)]):
                known[placed.name] = _Term("data", len(self.data))
                self.data.append(placed)
            elif isinstance(stage, Selection):
                known[placed.name] = self._term_of(placed.inputs[""], known)
            else:
                _require_pointwise(stage, reached[0])
                self.steps.append(self._step_of(placed, known))
                known[placed.name] = _Term("step", len(self.steps) - 1)
        return known[placed.name]

    def _step_of(self, placed: Placed, known: dict[str, _Term]) -> _Step:
        stage, terms = placed.stage, {}
        if isinstance(stage, Masked):
            terms = {name: self._term_of(source, known) for name, source in placed.inputs.items()}
            return _Step(partial(_masked, stage.mask_name, stage.is_condition), terms, False)
        assert isinstance(stage, FormulaStage)
        for name, operand in stage.arguments.items():
            uses = [varied.is_used_as(stage, name, operand) for varied in self.free]
            if any(uses):
                terms[name] = _Term("free", uses.index(True))
            elif isinstance(operand, Constant) and operand.is_scalar:
                terms[name] = _Term("number", operand.number)
            else:
                terms[name] = self._term_of(placed.inputs[name], known)
        return _Step(stage.product.formula, terms, stage.product.masks_nodata)

    def observed(self, data: Sequence[Any]) -> Any:
        return data[self.steps[-1].operands[OBSERVED].which]

    def modelled(self, data: Sequence[Any], coefficients: Sequence[Any]) -> Any:
        results: list[Any] = []
        by_kind = {"data": data, "free": coefficients, "step": results}
        for formula, operands, masks_nodata in self.steps:
            values: dict[str, Any] = {
                name: np.float64(which) if kind == "number" else by_kind[kind][which]
                for name, (kind, which) in operands.items()
            }
            value = formula(values, Layers(0)).value
            varying = [values[k] for k, term in operands.items() if term.kind in ("data", "step")]
            if masks_nodata and varying:
                is_nodata = reduce(lambda a, b: logical_or(a, b), (isnan(x) for x in varying))
                masked = where(is_nodata, math.nan, value_of(value))
                value = Dual(masked, value.derivative) if isinstance(value, Dual) else masked
            results.append(value)
        return results[-1]

    def __call__(self, data: Sequence[Any], coefficients: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The observed value, the modelled one, and its derivative by each coefficient."""
        duals = []
        for moved, value in enumerate(coefficients):
            seeded = list(coefficients)
            seeded[moved] = Dual(value, np.float64(1))
            duals.append(self.modelled(data, seeded))
        return self.observed(data), value_of(duals[0]), list(map(derivative_of, duals))


def _masked(name: str, is_condition: bool, values: Values, layers: object) -> Outcome:
    mask = values[name]
    removes = logical_or(isnan(mask), equal(mask, 0.0)) if is_condition else isnan(mask)
    return Outcome(where(removes, math.nan, values[""]))


def _require_pointwise(stage: Stage, name: str) -> None:
    if isinstance(stage, Masked):
        return
    if not isinstance(stage, FormulaStage) or is_derived(stage):
        raise PropagateError(
            f"{name} lies under a resampling, a match of dates, a reduction or a derivative, and a "
            "fit goes through none of those. Do that to the model's operands instead."
        )
    if stage.layering is not None:
        raise PropagateError(
            f"{name} lies under a sum along layers, which a fit does not go through. Compute the "
            "column's optical depth first, and fit a factor of that."
        )
    if stage.product.integer_operands:
        raise PropagateError(
            f"the formula with {name} also tests bits. Give that test a name or a mask of its own."
        )
