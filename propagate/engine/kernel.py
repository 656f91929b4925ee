"""Decode, compute and pack a block in one kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_

import numpy as np

from propagate.engine.plan import Computed, Plan
from propagate.errors import PropagateError
from propagate.numerics import functions
from propagate.numerics.values import Value
from propagate.raster.block import Block
from propagate.raster.packing import SATURATED, Packing
from propagate_kernels.device import is_on_gpu
from propagate_kernels.errors import KernelError, UnsupportedError
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import BOOL, F32, F64, Node, constant
from propagate_kernels.quantization import Quantization, dequantize, quantize
from propagate_kernels.tracing import Traced, as_condition, as_number


@contextmanager
def _kernel_errors() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except UnsupportedError as error:
        raise PropagateError(f"{error} Formulas may use {functions.summary()}.") from error
    except KernelError as error:
        raise PropagateError(str(error)) from error


def compute(
    plan: Plan,
    blocks: Mapping[str, Block],
    shape: tuple[int, ...],
    packings: Sequence[Packing | None],
) -> Computed:
    """`shape` is that of the results."""
    with _kernel_errors():
        outputs, cases = trace(plan, blocks, packings)
        resident = any(is_on_gpu(block.codes) for block in blocks.values())
        counters = [node for nodes in cases for node in nodes.values()]
        arrays, found, backend = evaluate(
            outputs, shape, plan.backend, counters=counters, resident=resident
        )
    totals = iter(found)
    return Computed(arrays, [{name: next(totals) for name in nodes} for nodes in cases], backend)


def require_traceable(plan: Plan) -> None:
    """Find what a formula cannot do now, and not when a lazy result is first computed."""
    one_pixel = (1,) * len(plan.frame.dims)
    blocks = {
        name: Block(np.zeros(one_pixel, field.dtype), None, field.encodings[0])
        for name, field in plan.fields.items()
    }
    with _kernel_errors():
        trace(plan, blocks, [None] * len(plan.products))


def trace(
    plan: Plan, blocks: Mapping[str, Block], packings: Sequence[Packing | None]
) -> tuple[list[Node], list[dict[str, Node]]]:
    """Each product's node, and the conditions that it counts."""
    values: dict[str, Value] = dict(plan.scalars)
    missing = {}
    for name, block in blocks.items():
        if not (plan.fields[name].frame.dims or plan.axis):
            # A GPU takes a scalar as a parameter, and an array only through its slower kernel.
            block = block.map(lambda array: array.reshape(()))
        quantization = Quantization(**vars(block.encoding))
        value, missing[name] = dequantize(
            block.codes, block.mask, quantization, F64 if plan.in_float64 else F32
        )
        values[name] = Traced(value)

    outputs, cases = [], []
    for product, packing in zip(plan.products, packings, strict=True):
        outcome = product.formula(values, plan.layers)
        value = as_number(outcome.value, F32)
        # Along an axis, NaN alone says which layers a missing one reaches.
        masks = [] if plan.axis else [missing[n] for n in product.operands if n in missing]
        nodata = reduce(or_, masks) if masks else constant(False, BOOL)
        value = value.replace(nodata | value.isnan(), math.nan)  # one NaN on every back end
        counted = {
            name: as_condition(condition) & ~nodata
            for name, condition in outcome.cases.items()
            if isinstance(condition, Traced) or condition
        }
        if packing is not None:
            dtype = np.dtype(packing.dtype).str[1:]
            value, counted[SATURATED] = quantize(
                value, dtype, packing.scale, packing.offset, packing.codes, packing.nodata
            )
        outputs.append(value)
        cases.append(counted)
    return outputs, cases
