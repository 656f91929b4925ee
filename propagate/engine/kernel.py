"""Decode, compute and pack a part of a result in one kernel, whatever the length of its chain."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from propagate.engine.plan import Computed, Plan
from propagate.errors import PropagateError
from propagate.numerics import functions
from propagate.numerics.values import Value
from propagate.raster.block import Block
from propagate.raster.packing import SATURATED, Packing
from propagate.raster.picks import Picks
from propagate.raster.window import Window, extent
from propagate.stages.stage import Evaluated, Form, Placed
from propagate_kernels import layers as kernel_layers
from propagate_kernels.device import is_on_gpu
from propagate_kernels.errors import KernelError, UnsupportedError
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import F32, F64, Node
from propagate_kernels.integers import TracedInteger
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
    plan: Plan, blocks: Mapping[str, Block], window: Window, packings: Sequence[Packing | None]
) -> Computed:
    """`blocks` has an entry for each of the plan's reads, for this window of the result."""
    with _kernel_errors():
        outputs, cases = _trace(plan, blocks, window, packings)
        resident = any(is_on_gpu(block.codes) for block in blocks.values())
        counters = [node for nodes in cases for node in nodes.values()]
        arrays, found, backend = evaluate(
            outputs, extent(window), plan.backend, counters=counters, resident=resident
        )
    totals = iter(found)
    return Computed(arrays, [{name: next(totals) for name in nodes} for nodes in cases], backend)


def require_traceable(plan: Plan) -> None:
    """Find what a formula cannot do now, and not when a lazy result is first computed."""
    blocks = {
        read.name: Block(
            np.zeros((1,) * read.placement.ndim, read.field.dtype), None, read.field.encodings[0]
        )
        for read in plan.reads
    }
    window = tuple(slice(0, size) for size in plan.frame.shape)
    with _kernel_errors():
        _trace(plan, blocks, window, [None for _ in plan.results])


def _trace(
    plan: Plan, blocks: Mapping[str, Block], window: Window, packings: Sequence[Packing | None]
) -> tuple[list[Node], list[dict[str, Node]]]:
    """Each result's node, and the conditions that it counts."""
    tracer, outputs, all_counted = _Tracer(blocks, window), [], []
    for placed, cases, packing in zip(plan.placed, plan.cases, packings, strict=True):
        result = tracer.evaluate(placed, "float32")
        value = as_number(result.value, F32)
        value = value.replace(value.isnan(), math.nan)  # one NaN on every back end
        counted = {cases[key].name: as_condition(case) for key, case in result.cases.items()}
        if packing is not None:
            dtype = np.dtype(packing.dtype).str[1:]
            value, counted[SATURATED] = quantize(
                value, dtype, packing.scale, packing.offset, packing.codes, packing.nodata
            )
        outputs.append(value)
        all_counted.append(counted)
    return outputs, all_counted


class _Tracer:
    """What stages ask of the kernel; see `KernelSide`."""

    def __init__(self, blocks: Mapping[str, Block], window: Window) -> None:
        self._blocks, self.window = blocks, window
        self._traced: dict[tuple[str, Form], Evaluated] = {}

    def evaluate(self, placed: Placed, form: Form) -> Evaluated:
        if (placed.name, form) not in self._traced:
            result = placed.stage.for_kernel(self, placed, form)
            if form == "float64":
                result = result._replace(value=Traced(as_number(result.value, F64)))
            self._traced[placed.name, form] = result
        return self._traced[placed.name, form]

    def decode(self, placed: Placed, form: Form) -> Any:
        block = self._blocks[placed.name]
        if form == "integer":
            return TracedInteger.of(block.codes)
        quantization = Quantization(**vars(block.encoding))
        value, _ = dequantize(
            block.codes, block.mask, quantization, F64 if form == "float64" else F32
        )
        return Traced(value)

    def round_result(self, value: Value) -> Value:
        return Traced(as_number(value, F32))

    def take(self, values: Sequence[Any], axis: int, layers: int | Picks) -> list[Any]:
        traced = [value.node for value in values if isinstance(value, Traced)]
        taken = iter(kernel_layers.take(traced, axis, layers))
        return [Traced(next(taken)) if isinstance(value, Traced) else value for value in values]
