"""The same formula in float64, with NumPy's own functions. Nothing here comes from the kernels."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from propagate.engine.formula import Product
from propagate.engine.plan import Computed, Plan
from propagate.numerics.values import Condition
from propagate.raster.array import Array
from propagate.raster.block import Block
from propagate.raster.decode import decode
from propagate.raster.packing import SATURATED, Packing


def decoded_operands(plan: Plan, blocks: Mapping[str, Block]) -> dict[str, Array]:
    """The fields' values, and the plain numbers as NumPy's scalars."""
    return {**plan.scalars, **{name: decode(block) for name, block in blocks.items()}}


def nodata(plan: Plan, product: Product, values: Mapping[str, Array]) -> Array:
    """Where an input is missing. Along an axis that is left to the formula's NaN."""
    masks = [np.isnan(values[name]) for name in product.operands if name in plan.fields]
    return reduce(np.logical_or, masks) if masks and not plan.axis else np.asarray(False)


def evaluate(
    plan: Plan, product: Product, values: Mapping[str, Array], shape: tuple[int, ...]
) -> tuple[Array, Mapping[str, Condition]]:
    """The result, and the conditions that the formula counts."""
    with np.errstate(all="ignore"):
        value, cases = product.formula(values, plan.layers)
    result = np.asarray(value)
    is_an_operand = any(result is operand for operand in values.values())
    if is_an_operand or result.shape != shape or result.dtype != np.float64:
        result = np.broadcast_to(result, shape).astype(np.float64)
    np.copyto(result, np.nan, where=nodata(plan, product, values))
    return result, cases


def compute(
    plan: Plan,
    blocks: Mapping[str, Block],
    shape: tuple[int, ...],
    packings: Sequence[Packing | None],
) -> Computed:
    """The reference back end."""
    values = decoded_operands(plan, blocks)
    arrays, counts = [], []
    for product, packing in zip(plan.products, packings, strict=True):
        result, cases = evaluate(plan, product, values, shape)
        present = np.broadcast_to(~nodata(plan, product, values), shape)
        found = {
            name: int(np.count_nonzero(present & np.asarray(case))) for name, case in cases.items()
        }
        if packing is not None:
            with np.errstate(all="ignore"):
                nearest = np.rint(packing.position(result))
            limited = np.clip(nearest, *packing.codes)
            found[SATURATED] = int(np.count_nonzero((nearest > limited) | (nearest < limited)))
            result = np.where(np.isnan(result), packing.nodata, limited).astype(packing.dtype)
        arrays.append(result)
        counts.append(found)
    return Computed(arrays, counts, "reference")
