"""Apply a model to its operands: check their units and dimensions, and make its stages."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping

from propagate.conventions.products import landsat_scales_among
from propagate.conventions.spec import Constant
from propagate.engine.stage import Input, Stage, stages_of
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.meaning import Label
from propagate.ops.declaration import InnerCall, InnerOperand, Model, Product, Setup
from propagate.ops.formula.dimensions import LaidOut, lay_out
from propagate.ops.formula.stage import FormulaStage, ModelCall
from propagate.ops.mask import bands_joined_apart
from propagate.ops.opening import Opening, Resampled
from propagate.ops.operands import as_input, stated, with_units

AS_POWER = "resampled_as_power"
"""The recipe's key which says that an operand of the model was resampled as a power."""


def apply_model(
    model: Model, inputs: Mapping[str, Input], options: Mapping[str, object], opening: Opening
) -> tuple[Stage, ...]:
    """A stage for each result. No pixel is read."""
    setup = model.set_up({name: stated(name, source) for name, source in inputs.items()}, options)
    if setup.read is not None:
        return (setup.read(opening),)
    for name, source in inputs.items():
        is_nan = isinstance(source, Constant) and source.is_scalar and math.isnan(source.number)
        if is_nan and setup.folds_numbers:
            raise PropagateError(f"{name} is NaN, so every pixel would be nodata.")
    originals, inputs = inputs, _resampled_as_powers(inputs, setup.powers)
    known = {**inputs, **(setup.derive(inputs) if setup.derive else {})}
    for inner in setup.inner_calls:
        known[inner.name] = _inner_result(inner, known, opening)
    record = {"model": model.name, "revision": model.revision, **model.recipe, "options": options}
    if any(inputs[name] is not originals[name] for name in originals):
        record[AS_POWER] = True
    stages = []
    for product in setup.products:
        arguments = {name: known[name] for name in product.operands}
        call = ModelCall(
            product.long_name, record, inputs, _backend_for(opening.backend, arguments)
        )
        stages.append(formula_stage(product, arguments, call, setup))
    return tuple(stages)


def _resampled_as_powers(inputs: Mapping[str, Input], names: tuple[str, ...]) -> dict[str, Input]:
    changed = dict(inputs)
    for name in inputs.keys() & names:
        operand = inputs[name]
        if isinstance(operand, Stage) and any(
            isinstance(x, Resampled) for _, x in stages_of([operand])
        ):
            from propagate.ops.regrid.powers import resampled_as_power

            changed[name] = resampled_as_power(operand)
    return changed


def _backend_for(asked: str, operands: Mapping[str, Input]) -> str:
    """The back end of a chain, which is one kernel. "auto" takes what an operand was asked for."""
    if asked != "auto":
        return asked
    inner = [operand.backend for operand in operands.values() if isinstance(operand, Stage)]
    return next((backend for backend in inner if backend in ("cpu", "cuda")), "auto")


def formula_stage(
    product: Product, arguments: Mapping[str, Input], call: ModelCall, setup: Setup
) -> FormulaStage:
    _require_integers(product, arguments)
    laid_out = lay_out(arguments, setup.layering, setup.folds_numbers)
    return FormulaStage(
        frame=laid_out.frame,
        label=Label(
            product.name,
            product.long_name,
            product.units,
            meaning=product.meaning,
            is_fraction=product.is_fraction,
            error_floor=product.error_floor,
            nodata_hint=product.nodata_hint,
            angle_unit=product.angle_unit,
            holds_decibels=product.holds_decibels,
            masks_by="condition" if product.is_condition else None,
        ),
        key=uuid.uuid4().hex,
        is_bare=laid_out.is_bare,
        is_list=laid_out.is_list,
        chunks=_chunks_of(laid_out),
        warnings=(
            *laid_out.warnings,
            *_warnings_about_classes(product, arguments),
            *_warnings_about_isnan(product),
            *bands_joined_apart(arguments),
            *_warnings_about_scaling(product, arguments),
        ),
        own_precision=setup.precision,
        product=product,
        arguments=arguments,
        arrays=laid_out.arrays,
        layout=laid_out.layout,
        call=call,
        layering=setup.layering,
        computes_in_float64=setup.in_float64,
        folds_numbers=setup.folds_numbers,
    )


def _chunks_of(laid_out: LaidOut) -> dict[int, tuple[int, ...]]:
    """The result's chunks: along each axis, those of the first operand that is chunked there."""
    chosen: dict[int, tuple[int, ...]] = {}
    for name, stage in laid_out.arrays.items():
        for operand_axis, axis in enumerate(laid_out.layout.axes[name]):
            if axis is not None and operand_axis in stage.chunks:
                chosen.setdefault(axis, stage.chunks[operand_axis])
    layer_axis = laid_out.layout.layer_axis
    if layer_axis is not None and len(chosen.get(layer_axis, ())) > 1:
        return {}  # merging the layers would multiply the size of the user's chunks
    return chosen


def _warnings_about_classes(product: Product, arguments: Mapping[str, Input]) -> list[str]:
    """Warn of resampled integers that are tested for equality, and so are probably classes."""
    return [
        f"the formula tests {name} for equality, but its whole numbers were resampled into "
        "fractions. If they are classes or flags, add resampling=nearest to it."
        for name in product.compared_operands
        if isinstance(operand := arguments[name], Resampled) and operand.has_lost_its_integers
    ]


def _warnings_about_isnan(product: Product) -> list[str]:
    return [
        f"isnan({name}) does nothing, since nodata in an operand is nodata in the result. To give "
        f"those pixels a value, open {name} with fill=."
        for name in product.nodata_tests
    ]


def _warnings_about_scaling(product: Product, arguments: Mapping[str, Input]) -> list[str]:
    """Warn of a user's formula that has Landsat's scale in it, over bands that are scaled."""
    named = (
        argument.number
        for argument in arguments.values()
        if isinstance(argument, Constant) and argument.is_scalar
    )
    if not (scales := landsat_scales_among([*product.numbers, *named])):
        return []
    stages = stages_of([argument for argument in arguments.values() if isinstance(argument, Stage)])
    fields = (stored.field for _, stored in stages if isinstance(stored, Stored))
    if scaled := next((field for field in fields if field.encodings[0].scale in scales), None):
        return [
            f"the formula seems to scale Landsat's codes, but {scaled.name} has its scale and "
            "offset applied already. Take that step out, or add scale=1,offset=0 to each band."
        ]
    return []


def _require_integers(product: Product, arguments: Mapping[str, Input]) -> None:
    """Operands of bit operations must be whole, and must fit one 64-bit type."""
    dtypes = []
    for name in product.integer_operands:
        operand = arguments[name]
        if isinstance(operand, Constant):
            number = operand.value
            if not (isinstance(number, float) and number.is_integer() and abs(number) < 2**53):
                raise PropagateError(
                    f"{name} is used for its bits, so it must be one whole number below 2**53, not "
                    f"{operand}. Write a larger one in the formula itself."
                )
        elif operand.integer_dtype is None:
            raise PropagateError(
                f"&, |, << and >> work on stored integers with no scale, offset, clip or recode, "
                f"and {name} is not such ({operand.describe()}). For a file's codes, open it with "
                "scale=1, and resample it with resampling=nearest. To join conditions, make each "
                "a comparison: (a > 0) & (b != 0)."
            )
        else:
            dtypes.append(operand.integer_dtype)
    has_signed = any(dtype.kind == "i" for dtype in dtypes)
    if has_signed and any(dtype.str[1:] == "u8" for dtype in dtypes):
        raise PropagateError(
            "no integer type holds both uint64 and signed values, so bit operations cannot join "
            "them. Convert one of the operands."
        )


def _inner_result(call: InnerCall, known: Mapping[str, Input], opening: Opening) -> Stage:
    """The stage of a model that a user's function has called."""
    operands, options = call.model.bind(call.arguments)
    try:
        inputs = {
            name: _inner_operand(operand, known, opening) for name, operand in operands.items()
        }
        (stage,) = apply_model(call.model, inputs, options, opening)
    except PropagateError as error:
        raise PropagateError(f"{call.model.name}, within the formula: {error}") from error
    return stage


def _inner_operand(operand: object, known: Mapping[str, Input], opening: Opening) -> Input:
    if not isinstance(operand, InnerOperand):
        return as_input(operand, opening)
    tape = operand.tape
    arguments = {name: known[name] for name in tape.operands}
    inner: Input
    if tape.steps:
        from propagate.ops.formula.user import product_of

        product = product_of(tape, tape.operands, "operand", "part of the formula", None)
        call = ModelCall(product.long_name, {}, arguments, _backend_for(opening.backend, arguments))
        inner = formula_stage(product, arguments, call, Setup((product,)))
    else:
        (inner,) = arguments.values()
    return with_units(inner, operand.units) if operand.units else inner
