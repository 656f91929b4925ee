"""The same formula in float64, with NumPy's own functions. Nothing here comes from the kernels."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from propagate.engine.plan import Computed, Plan, Product
from propagate.raster.array import Array
from propagate.raster.block import Block
from propagate.raster.decode import decode
from propagate.raster.packing import SATURATED, Packing


def operands(plan: Plan, blocks: Mapping[str, Block]) -> dict[str, Any]:
    return plan.scalars | {name: decode(block) for name, block in blocks.items()}


def nodata(plan: Plan, product: Product, values: Mapping[str, Any]) -> Array:
    """Where an input is missing. Along an axis that is left to the formula's NaN."""
    masks = [np.isnan(values[name]) for name in product.operands if name in plan.fields]
    return reduce(np.logical_or, masks) if masks and not plan.axis else np.False_


def evaluate(
    plan: Plan, product: Product, values: Mapping[str, Any], shape: tuple[int, ...]
) -> tuple[Array, Mapping[str, Any]]:
    """The result, and the conditions that the formula counts."""
    with np.errstate(all="ignore"):
        result, cases = product.formula(values, plan.layers)
    is_new = isinstance(result, np.ndarray) and all(result is not x for x in values.values())
    if not (is_new and result.shape == shape and result.dtype == np.float64):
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
    values = operands(plan, blocks)
    arrays, counts = [], []
    for product, packing in zip(plan.products, packings, strict=True):
        result, cases = evaluate(plan, product, values, shape)
        present = np.broadcast_to(~nodata(plan, product, values), shape)
        found = {name: int(np.count_nonzero(case & present)) for name, case in cases.items()}
        if packing is not None:
            with np.errstate(all="ignore"):
                nearest = np.rint(packing.position(result))
            limited = np.clip(nearest, *packing.codes)
            found[SATURATED] = int(np.count_nonzero((nearest > limited) | (nearest < limited)))
            result = np.where(np.isnan(result), packing.nodata, limited).astype(packing.dtype)
        arrays.append(result)
        counts.append(found)
    return Computed(arrays, counts, "reference")
