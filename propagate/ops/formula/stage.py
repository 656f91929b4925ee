"""A model, `calc` or `fuse` as a stage. It is inlined into the kernel of whatever uses it.

Its result is rounded there, so a chain has the bits of its stages saved one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from propagate.conventions.spec import Constant
from propagate.engine.positions import Along, CaseKey, Indices, Placement
from propagate.engine.program import Loaded, kernel_errors, plain, rounded, to_compute_with
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import (
    Input,
    Loader,
    Operands,
    Placed,
    RecipeWriter,
    Stage,
    merged_cases,
    tile_shape_of,
)
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.numerics.bits import integer_name
from propagate.numerics.functions import (
    Condition,
    Value,
    isnan,
    logical_and,
    logical_not,
    logical_or,
    where,
)
from propagate.numerics.layers import Layers, take_layers
from propagate.ops.declaration import Layering, Product, Values
from propagate.parameters import Precision
from propagate.raster.indexing import Picks, Shape
from propagate_kernels.graph import F32, argument, flatten
from propagate_kernels.lowering import lower
from propagate_kernels.tracing import as_number, take

_WantedLayers = tuple[int, int | Picks | None]
"""The kernel's axis for the layers, and those that are wanted. A single one drops the axis."""


class ModelCall(NamedTuple):
    """What the user asked for, as a recipe and a report give it."""

    description: str
    record: Mapping[str, Any]
    """The model, its revision and its options."""
    operands: Mapping[str, Input]
    backend: str


class InputAxes(NamedTuple):
    """Where a formula's inputs lie among its dimensions."""

    axes: Mapping[str, tuple[int | None, ...]]
    """The formula's dimension for each of each input's. None where a single entry is broadcast."""
    layer_axis: int | None = None
    """The dimension that the formula sums along: one past the last, if the result has lost it."""
    layer_count: int = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormulaStage(Stage):
    """One product of a model, applied to its operands."""

    product: Product
    arguments: Mapping[str, Input]
    """What the formula is called with."""
    arrays: Mapping[str, Stage]
    """Those of the arguments that vary by pixel or by band. A list of numbers is a stage here."""
    layout: InputAxes
    call: ModelCall
    layering: Layering | None = None
    computes_in_float64: bool = False
    folds_numbers: bool = True
    """Whether plain numbers are combined in float64 before they meet a raster."""

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return self.arrays

    @property
    def operands(self) -> Mapping[str, Input]:
        return self.call.operands

    @cached_property
    def precision(self) -> Precision:
        is_wide = any(operand.precision == "float64" for operand in self.arrays.values())
        return self.own_precision or ("float64" if is_wide else "float32")

    @property
    def _reduces(self) -> bool:
        return self.layout.layer_axis == len(self.frame.dims)

    @property
    def _operand_form(self) -> Form:
        return "float64" if self.computes_in_float64 else self.precision

    # The kernel's side

    def _with_all_layers(self, placement: Placement) -> Placement:
        """The placement with all the layers: on the result's axis for them, or a new first one."""
        layer_axis, dims = self.layout.layer_axis, list(placement.dims)
        if layer_axis is None:
            return placement
        axis = None if self._reduces else dims[layer_axis].axis
        ndim = placement.ndim
        if axis is None:
            ndim += 1
            axis = -ndim
        all_layers = Along(range(self.layout.layer_count), axis, is_whole=True)
        dims[layer_axis : layer_axis + 1] = [all_layers]  # appends, if the result has lost them
        return Placement(tuple(dims), ndim, is_summed=True)

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        whole = self._with_all_layers(placement)
        return {name: whole.of_input(axes) for name, axes in self.layout.axes.items()}

    def forms_of_input(self, name: str, form: Form) -> Sequence[Form]:
        needs_bits = name in self.product.integer_operands
        return [self._operand_form, "integer"] if needs_bits else [self._operand_form]

    def load(self, loader: Loader, placed: Placed, form: Form) -> _WantedLayers | None:
        if (layer_axis := self.layout.layer_axis) is None:
            return None
        whole, wanted = self._with_all_layers(placed.placement), None
        if not self._reduces:
            wanted = placed.placement.within(loader.region)[layer_axis]
        is_single = wanted is None or placed.placement.dims[layer_axis].axis is None
        layers = (wanted[0] if wanted else 0) if is_single else wanted
        return whole.ndim + (whole.dims[layer_axis].axis or 0), layers

    def trace(self, loaded: _WantedLayers | None, operands: Operands, form: Form) -> Evaluated:
        axis, wanted = loaded or (0, None)

        def evaluate(name: str, form: Form) -> Evaluated:
            value, cases = operands[name, form]
            return Evaluated(to_compute_with(value, self.precision), cases)

        outcome = self._apply(evaluate, Layers(axis), rounded, counts_cases=True)
        if wanted is None or wanted == range(self.layout.layer_count):
            return outcome
        return _mapped(outcome, lambda terms: take(terms, axis, wanted))

    def require_traceable(self) -> None:
        """Find what the formula cannot do now, and not when a lazy result is first computed."""
        self._traced_alone()

    def _traced_alone(self) -> Evaluated:
        operands = {}
        for name, stage in self.arrays.items():
            for form in self.forms_of_input(name, "float32"):
                codes: Any = argument(
                    np.zeros(1, stage.integer_dtype if form == "integer" else "f4")
                )
                operands[name, form] = Loaded(plain(codes, form)).evaluated()
        with kernel_errors():
            return self.trace(None, operands, "float32")

    @property
    def own_steps(self) -> float:
        """The terms of a sum along layers are kernels of their own, which are left out."""
        listing, _ = flatten([as_number(self._traced_alone().value, F32)])
        return sum(step.op != "constant" for step in lower(listing).steps)

    @property
    def input_pixels(self) -> float:
        return self.layout.layer_count if self._reduces else 1

    # The reference's side

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        positions, axes, ndim = list(indices.positions), list(indices.axes), indices.ndim
        layer_axis, layers = self.layout.layer_axis, Layers(0)
        wanted: int | Array = 0
        if layer_axis is not None:
            if self._reduces:
                positions.append(np.array([0]))
                axes.append(None)
            wanted, axis = positions[layer_axis], axes[layer_axis]
            if axis is None or axes.count(axis) > 1:  # each pixel has a layer of its own
                wanted = int(wanted[0]) if axis is None else indices.along(layer_axis)[None]
                ndim += 1
                axis = -ndim
            positions[layer_axis], axes[layer_axis] = np.arange(self.layout.layer_count), axis
            layers = Layers(ndim + axis)

        def evaluate(name: str, form: Form) -> Evaluated:
            of_input = Indices(tuple(positions), tuple(axes), ndim).of_input(self.layout.axes[name])
            value, cases = reference.evaluate(self.arrays[name], of_input, form)
            return Evaluated(reference.to_compute_with(value, self.precision), cases)

        result = self._apply(
            evaluate,
            layers,
            reference.round_result,
            reference.is_backend,
            reference.operands.append,
        )
        if layer_axis is None:
            return result
        return _mapped(result, lambda terms: [take_layers(x, layers.axis, wanted) for x in terms])

    # What both sides share: the formula, and the rule for nodata

    def _apply(
        self,
        evaluate: Callable[[str, Form], Evaluated],
        layers: Layers,
        round_result: Callable[[Value, Precision], Value],
        counts_cases: bool,
        note_operands: Callable[[Values], None] = lambda values: None,
    ) -> Evaluated:
        """Call the formula on what `evaluate` gives for each input, and mask its result."""
        inputs = {name: evaluate(name, self._operand_form) for name in self.arrays}
        values: dict[str, Any] = {}
        for name, operand in self.arguments.items():
            if name in inputs:
                values[name] = inputs[name].value
            elif isinstance(operand, Constant):  # as NumPy's, it divides by zero as an array does
                values[name] = np.float64(operand.number)
        note_operands(dict(values))
        for name in self.product.integer_operands:
            operand = self.arguments[name]
            if isinstance(operand, Constant):
                values[integer_name(name)] = int(operand.number)
            else:
                values[integer_name(name)] = evaluate(name, "integer").value
        value, formula_cases = self.product.formula(values, layers)
        value = round_result(value, self.precision)

        # Along an axis, NaN alone says which layers a missing one reaches.
        is_masked = self.product.masks_nodata and self.layout.layer_axis is None
        masks = [isnan(source.value) for source in inputs.values()] if is_masked else []
        nodata = reduce(lambda a, b: logical_or(a, b), masks) if masks else None
        if nodata is not None:
            value = where(nodata, math.nan, value)
        if not counts_cases:
            return Evaluated(value)

        cases = merged_cases(
            *(self._at_result_pixels(source.cases, layers) for source in inputs.values())
        )
        for name, case in formula_cases.items():
            if case is not np.False_:  # as that of a plain number mostly is
                present = case if nodata is None else logical_and(case, logical_not(nodata))
                cases[self.key, name] = present
        return Evaluated(value, cases)

    def _at_result_pixels(
        self, cases: Mapping[CaseKey, Condition], layers: Layers
    ) -> Mapping[CaseKey, Condition]:
        """An input's cases. Where the layers are lost, one holds if it does in any layer."""
        if not self._reduces:
            return cases
        return {key: layers.maximum(where(case, 1.0, 0.0)) > 0 for key, case in cases.items()}

    def node(self, recipe: RecipeWriter) -> Node:
        settings = dict(self.call.record)
        operands = {
            name or "of": recipe.node(operand) for name, operand in self.call.operands.items()
        }
        return Node("model", settings, operands, settings.pop("revision"))

    def describe(self) -> str:
        units = self.label.units
        return self.call.description + ("" if units in (None, "1") else f", in {units}")

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        def changed(operands: Mapping[str, Input]) -> dict[str, Input]:
            return {
                name: change(operand) if isinstance(operand, Stage) else operand
                for name, operand in operands.items()
            }

        return replace(
            self,
            arguments=changed(self.arguments),
            arrays={name: change(stage) for name, stage in self.arrays.items()},
            call=self.call._replace(operands=changed(self.call.operands)),
        )

    @cached_property
    def tile_shape(self) -> Shape:
        lengths = list(tile_shape_of(self.arrays, self.layout.axes, len(self.frame.dims) + 1))
        if self.layout.layer_axis is not None:
            lengths[self.layout.layer_axis] = self.layout.layer_count
        return tuple(lengths[:-1])

    @cached_property
    def values_per_pixel(self) -> int:
        return super().values_per_pixel * (self.layout.layer_count if self._reduces else 1)

    @property
    def backend(self) -> str:
        return self.call.backend

    @property
    def case_warnings(self) -> Mapping[str, str]:
        return self.product.warnings


def _mapped(evaluated: Evaluated, change: Callable[[Sequence[Any]], list[Any]]) -> Evaluated:
    """Change a value and its cases alike."""
    value, *cases = change([evaluated.value, *evaluated.cases.values()])
    return Evaluated(value, dict(zip(evaluated.cases, cases, strict=True)))
