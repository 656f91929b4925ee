"""Derivatives of a chain, and the first-order uncertainty that follows from them.

The slope of a stage is a stage too: the same formula, on dual numbers, of the operands and their
slopes. So it is fused, verified and recorded like any other.
"""

from __future__ import annotations

import itertools
import math
import operator
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from propagate import units
from propagate.conventions.spec import Constant
from propagate.engine.selection import Selection
from propagate.engine.stage import Input, Stage, stages_of, walk
from propagate.errors import PropagateError
from propagate.numerics.dual import Dual, derivative_of, value_of
from propagate.numerics.functions import Value, isnan, maximum, sqrt, square, where
from propagate.numerics.layers import Layers
from propagate.ops.declaration import Formula, Options, Outcome, Product, Setup, Values
from propagate.ops.formula.apply import formula_stage
from propagate.ops.formula.dimensions import lay_out
from propagate.ops.formula.stage import FormulaStage, ModelCall
from propagate.ops.mask import Masked
from propagate.ops.opening import Resampled
from propagate.ops.operands import stated
from propagate.ops.reduce.stage import Reduced
from propagate.ops.sensitivity.varied import (
    VariedOperand,
    find_varied,
    is_resampled_step,
    operands_in,
    out_of_reach,
    share_a_file,
)
from propagate.units import Stated

# The formulas of a derivative and of a standard deviation, on dual numbers.
# A slope here is a derivative, and not that of the ground.


def sigma_name(operand: str) -> str:
    """The name under which an operand's sigma is an operand too. Its space keeps it unique."""
    return f"sigma {operand}"


def _slope_name(operand: str) -> str:
    return f"slope of {operand}"


def unchanged(values: Values, layers: object) -> Outcome:
    """The formula of a stage that only gives its one operand a new label."""
    return Outcome(values[""])


def _derivative(
    formula: Formula, values: Values, slopes: Mapping[str, Value], layers: Layers
) -> Value:
    duals = {name: Dual(values[name], slope) for name, slope in slopes.items()}
    result = formula({**values, **duals}, layers).value
    return where(isnan(value_of(result)), math.nan, derivative_of(result))


def _slope_formula(
    formula: Formula,
    moved: tuple[str, ...],
    dependent: tuple[str, ...],
    sigma: tuple[str, float] | None,
    reduces: bool,
    values: Values,
    layers: Layers,
) -> Outcome:
    """How far a formula's result moves as one quantity does.

    The `moved` operands are that quantity, and move by 1 or by its sigma. The `dependent` ones were
    computed from it, and move by their slopes. `sigma` is the user's name for the quantity, and the
    factor that converts the sigma to its unit. `reduces` is true if the result has no layers.
    """
    step: Value = np.float64(1)
    cases = {}
    if sigma is not None:
        of, factor = sigma
        step = values[sigma_name(of)] * factor
        cases[f"negative_sigma_{of}"] = layers.maximum(-step) > 0 if reduces else step < 0
    slopes = dict.fromkeys(moved, step) | {name: values[_slope_name(name)] for name in dependent}
    return Outcome(_derivative(formula, values, slopes, layers), cases)


def _pointwise_sigma(
    formula: Formula, sigmas: Mapping[str, tuple[str, float]], values: Values, layers: Layers
) -> Outcome:
    """The standard deviation of one formula. `sigmas` has a name and a factor for each operand."""
    terms, cases = {}, {}
    for name, (of, factor) in sigmas.items():
        slope = _derivative(formula, values, {name: np.float64(1)}, layers)
        terms[name] = slope * (values[sigma_name(of)] * factor)
        cases[f"negative_sigma_{of}"] = values[sigma_name(of)] < 0
    return Outcome(_in_quadrature(terms, layers).value, cases)


def _in_quadrature(terms: Values, layers: object) -> Outcome:
    """sqrt(Σ term²)."""
    sizes = [abs(term) for term in terms.values()]
    if len(sizes) == 1:
        return Outcome(sizes[0])
    # Squares of the terms themselves would underflow from 1e-19 on.
    largest = reduce(lambda a, b: maximum(a, b), sizes)
    total = largest * sqrt(reduce(operator.add, [square(size / largest) for size in sizes]))
    return Outcome(where((largest == 0) | (largest == math.inf), largest, total))


def _correlated(factor: Sequence[Sequence[float]], terms: Values, layers: object) -> Outcome:
    """The terms are mixed into independent ones, by the factor of their correlations."""
    mixed = {
        name: reduce(
            operator.add, [x * share for x, share in zip(terms.values(), row, strict=True) if share]
        )
        for name, row in zip(terms, factor, strict=True)
    }
    return _in_quadrature(mixed, layers)


def _cholesky(matrix: Sequence[Sequence[float]]) -> list[list[float]]:
    """R with RᵀR = matrix, in plain Python so that it has the same bits on any machine."""
    rows: list[list[float]] = []
    for j, entries in enumerate(matrix):
        rest = [x - sum(row[j] * row[k] for row in rows) for k, x in enumerate(entries)]
        if rest[j] < -1e-9:
            raise PropagateError("the covariance of the coefficients is none that a fit can give.")
        root = math.sqrt(max(rest[j], 1e-16))
        rows.append([0.0] * j + [root] + [x / root for x in rest[j + 1 :]])
    return rows


_DERIVED_MODELS = ("gradient", "uncertainty")


class _Sigma(NamedTuple):
    of: str
    """The name that the user gave the operand."""
    operand: Input
    factor: float
    """Converts the sigma to the units of its operand."""


def gradient_of(result: Stage, by: str) -> Stage:
    """The derivative of a result by the operand that is named `by`."""
    varied, label = find_varied(result, by), result.label
    unit, per = label.units, stated(by, varied.operand)
    if unit and not per.is_plain:
        unit = f"{unit}/({per.text})"
    name = f"d_{label.name}_d_{by.replace('.', '_')}"
    product = Product(unchanged, ("",), name, f"derivative of {label.long_name} by {by}", unit)
    call = _call(product, result, "gradient", {"by": by}, {})
    slope = _Slopes(varied, None).of_result(result)
    return _with_warnings_of([varied], formula_stage(product, {"": slope}, call, Setup((product,))))


def uncertainty_of(
    result: Stage, deviations: Mapping[str, Input], correlations: Sequence[Sequence[float]] = ()
) -> Stage:
    """A result's standard deviation, sqrt(Σ (∂f/∂xᵢ · σᵢ)²), given each σᵢ by its operand's name.

    The errors of different operands are independent, unless there is a matrix of `correlations`.
    One operand's is shared by its layers, and by all that is reduced.
    """
    if not deviations:
        raise PropagateError("give the standard deviation of at least one operand.")
    varied = {name: find_varied(result, name) for name in deviations}
    for (first, a), (second, b) in itertools.combinations(varied.items(), 2):
        if a.is_used_as(b.user, b.short_name, b.operand):
            raise PropagateError(f"{first} and {second} are one quantity. Give it one sigma.")
    sigmas = [
        _Sigma(name, sigma, _sigma_factor(stated(name, varied[name].operand), stated(name, sigma)))
        for name, sigma in deviations.items()
    ]
    for sigma in sigmas:
        if isinstance(sigma.operand, Constant) and np.isnan(sigma.operand.value).all():
            raise PropagateError(f"{sigma_name(sigma.of)} is NaN, so every pixel would be nodata.")
    label, operands = result.label, {sigma_name(name): sigma for name, sigma in deviations.items()}
    long_name = f"standard deviation of {label.long_name}"
    if any(isinstance(stage, Reduced) for _, stage in stages_of([result])):
        long_name += (
            ", with each operand's error shared by all the steps and cells that are reduced"
        )
    unit = units.of_a_difference(label.units)
    product = Product(unchanged, (), f"{label.name}_sigma", long_name, unit)
    options = {"of": list(deviations), **({"correlations": correlations} if correlations else {})}
    call = _call(product, result, "uncertainty", options, operands)

    if (
        isinstance(result, FormulaStage)
        and not correlations
        and _is_one_pointwise_step(result, varied)
    ):
        # Each sigma is applied last, in the formula's own precision, and may add dimensions.
        factors = {varied[sigma.of].short_name: (sigma.of, sigma.factor) for sigma in sigmas}
        product = product._replace(
            formula=partial(_pointwise_sigma, result.product.formula, factors),
            warnings=_negative_sigma_warnings(deviations),
            integer_operands=result.product.integer_operands,
            masks_nodata=result.product.masks_nodata,
        )
        setup = Setup((product,), None, result.computes_in_float64, result.folds_numbers)
        stage = formula_stage(product, {**result.arguments, **operands}, call, setup)
        return _with_warnings_of(varied.values(), stage)
    terms = {
        f"by {sigma.of}": _Slopes(varied[sigma.of], sigma).of_result(result) for sigma in sigmas
    }
    formula = partial(_correlated, _cholesky(correlations)) if correlations else _in_quadrature
    product = product._replace(formula=formula)
    return _with_warnings_of(
        varied.values(), formula_stage(product, terms, call, Setup((product,)))
    )


def _with_warnings_of(varied: Iterable[VariedOperand], stage: Stage) -> Stage:
    warnings = [text for operand in varied for text in operand.warnings]
    return replace(stage, warnings=(*stage.warnings, *warnings))


def _call(
    product: Product, result: Stage, model: str, options: Options, sigmas: Mapping[str, Input]
) -> ModelCall:
    record = {"model": model, "revision": 1, "options": options}
    return ModelCall(product.long_name, record, {"": result, **sigmas}, result.backend or "auto")


def _is_one_pointwise_step(result: FormulaStage, varied: Mapping[str, VariedOperand]) -> bool:
    """Whether the varied operands reach the result only through its last formula, once each."""
    is_plain = result.layering is None and result.natural_frame is None and not is_derived(result)
    return is_plain and all(_is_used_only_here(result, operand) for operand in varied.values())


def _is_used_only_here(result: FormulaStage, varied: VariedOperand) -> bool:
    arguments = result.arguments
    names = [
        name for name, argument in arguments.items() if varied.is_used_as(result, name, argument)
    ]
    stages = [argument for argument in arguments.values() if isinstance(argument, Stage)]
    return names == [varied.short_name] and not any(depends_on(stage, varied) for stage in stages)


def is_derived(stage: Stage) -> bool:
    return isinstance(stage, FormulaStage) and stage.call.record.get("model") in _DERIVED_MODELS


def depends_on(stage: Stage, varied: VariedOperand) -> bool:
    """Whether a stage uses the operand, or reads its file in a step that is then resampled."""
    if any(varied.is_used_as(use.user, use.short_name, use.operand) for use in operands_in(stage)):
        return True
    steps = (part for _, part in walk([stage]) if is_resampled_step(part))
    return any(share_a_file(part, varied.operand) for part in steps)


def _sigma_factor(operand: Stated, sigma: Stated) -> float:
    """What converts a sigma to its operand's unit, which it is in already if it states none.

    A sigma is a difference, so it takes no offset.
    """
    if sigma.text is None or (sigma.is_plain and operand.is_plain):
        return 1.0
    factor = units.ratio(sigma.text, operand.text) if operand.text else None
    if factor is None:
        raise PropagateError(
            f"the sigma of {operand.name} is in {sigma.text}, which does not convert to the units "
            f"of {operand.name} ({operand.text or 'none'}). Give both in the same kind of unit."
        )
    return factor


def _negative_sigma_warnings(names: Iterable[str]) -> dict[str, str]:
    text = "the sigma of {} is negative at {{}} pixels."
    return {f"negative_sigma_{name}": text.format(name) for name in names}


class _Slopes:
    """Makes the stages that say how far others move as one operand moves by 1, or its sigma."""

    def __init__(self, varied: VariedOperand, sigma: _Sigma | None) -> None:
        self._varied, self._sigma = varied, sigma
        self._slopes: dict[str, Stage | None] = {}

    def of_result(self, result: Stage) -> Stage:
        slope = self._of(result)
        if slope is None:
            raise PropagateError(f"the result does not depend on {self._varied.name}.")
        return slope

    def _of(self, stage: Stage) -> Stage | None:
        """None if the stage does not depend on the operand."""
        if stage.key not in self._slopes:
            self._slopes[stage.key] = self._new_slope(stage)
        slope = self._slopes[stage.key]
        return slope and replace(slope, frame=stage.frame, is_bare=stage.is_bare)

    def _new_slope(self, stage: Stage) -> Stage | None:
        if isinstance(stage, Selection):
            slope = self._of(stage.whole)
            return slope and replace(stage, whole=slope, key=uuid.uuid4().hex)
        if isinstance(stage, Reduced):
            return self._of_reduction(stage)
        if isinstance(stage, Masked) or (isinstance(stage, Resampled) and stage.only_moves):
            slope = self._of(stage.source)
            return slope and replace(stage, source=slope, key=uuid.uuid4().hex)
        if isinstance(stage, FormulaStage) and not is_derived(stage):
            return self._of_formula(stage)
        if depends_on(stage, self._varied):
            raise out_of_reach(self._varied.name)
        return None

    def _of_reduction(self, stage: Reduced) -> Stage | None:
        """An operand moves in all its steps and cells together, so their slopes add up."""
        weights, name = stage.given_weights, self._varied.name
        if weights is not None and (
            self._varied.is_used_as(stage, "weights", weights)
            or (isinstance(weights, Stage) and depends_on(weights, self._varied))
        ):
            raise PropagateError(f"the weights depend on {name}, and have no derivative by it.")
        if (slope := self._of(stage.source)) is None:
            return None
        if not stage.terms.statistic.is_linear:
            raise PropagateError(
                f"{name} lies under a {stage.terms.statistic.word}. A derivative, and so `sigma`, "
                "goes only through a mean, a sum or an integral."
            )
        terms = _applied_to_slope(_infinite_if_unknown, slope, value=stage.source)
        return _applied_to_slope(
            _unknown_if_infinite, replace(stage, source=terms, key=uuid.uuid4().hex, warnings=())
        )

    def _of_formula(self, stage: FormulaStage) -> Stage | None:
        moved, slopes = [], {}
        for name, operand in stage.arguments.items():
            if self._varied.is_used_as(stage, name, operand):
                moved.append(name)
            elif isinstance(operand, Stage) and (slope := self._of(operand)):
                slopes[name] = slope
        if not (moved or slopes):
            return None
        sigma = self._sigma if moved else None
        if sigma is not None:
            stage = _with_sigma(stage, sigma, moved)
        step = None if sigma is None else (sigma.of, sigma.factor)
        reduces = stage.layering is not None and stage.layering.reduces
        formula = partial(
            _slope_formula, stage.product.formula, tuple(moved), tuple(slopes), step, reduces
        )
        warnings = _negative_sigma_warnings([] if sigma is None else [sigma.of])
        named = {_slope_name(name): slope for name, slope in slopes.items()}
        axes = {_slope_name(name): stage.layout.axes[name] for name in slopes}
        return replace(
            stage,
            key=uuid.uuid4().hex,
            product=stage.product._replace(formula=formula, warnings=warnings),
            arguments={**stage.arguments, **named},
            arrays={**stage.arrays, **named},
            layout=stage.layout._replace(axes={**stage.layout.axes, **axes}),
        )


def _infinite_if_unknown(values: Values, layers: object) -> Outcome:
    """A reduction would skip a slope that is nodata beside a value, and lose part of the error."""
    slope = where(isnan(values[""]), math.inf, values[""])
    return Outcome(where(isnan(values["value"]), math.nan, slope))


def _unknown_if_infinite(values: Values, layers: object) -> Outcome:
    return Outcome(where(abs(values[""]) < math.inf, values[""], math.nan))


def _applied_to_slope(formula: Formula, slope: Stage, **others: Stage) -> Stage:
    product = Product(formula, ("", *others), slope.label.name, "slope", masks_nodata=False)
    call = _call(product, slope, "gradient", {}, {})
    return formula_stage(product, {"": slope, **others}, call, Setup((product,)))


def _with_sigma(stage: FormulaStage, sigma: _Sigma, moved: list[str]) -> FormulaStage:
    """With the sigma as one more operand, which lies along the layers if its operand may."""
    name, layering = sigma_name(sigma.of), stage.layering
    if layering is not None and not set(moved).isdisjoint(layering.operands):
        layering = layering._replace(per_layer=(*layering.per_layer, name))
    arguments = {**stage.arguments, name: sigma.operand}
    stage_frame = lay_out(stage.arguments, stage.layering, stage.folds_numbers).frame
    try:
        laid_out = lay_out(arguments, layering, stage.folds_numbers)
    except PropagateError as error:
        raise PropagateError(
            f"a sigma lies where its operand does, before any selection of the result. {error}"
        ) from error
    dims, layout = laid_out.frame.dims, laid_out.layout
    if all(array.is_bare for array in stage.arrays.values()):
        stage_frame = laid_out.frame if laid_out.frame.shape == stage_frame.shape else stage_frame
    if dict(laid_out.frame.sizes) != dict(stage_frame.sizes):
        raise PropagateError(
            f"the sigma of {sigma.of} has dimensions that the step which takes {sigma.of} lacks. "
            "Within a chain or a column, a sigma lies where its operand does."
        )
    # The sigma may have set another order of the dimensions, and the stage keeps its own.
    moves: dict[int | None, int] = {dims.index(dim): k for k, dim in enumerate(stage_frame.dims)}
    axes = {key: tuple(moves.get(k, k) for k in axis) for key, axis in layout.axes.items()}
    layer_axis = moves.get(layout.layer_axis, layout.layer_axis)
    return replace(
        stage,
        arguments=arguments,
        arrays=laid_out.arrays,
        layout=layout._replace(axes=axes, layer_axis=layer_axis),
        warnings=tuple(laid_out.warnings),
    )
