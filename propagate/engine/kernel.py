"""Decode, compute and pack a part of a result in one kernel, whatever the length of its chain."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from propagate.engine import tuned
from propagate.engine.plan import Computed, Plan, Tallies
from propagate.engine.positions import Placement
from propagate.engine.reading import Held, block_at_picks, read_part
from propagate.engine.reference import Reference
from propagate.engine.stage import CaseKey, Evaluated, Form, Part, Placed
from propagate.errors import PropagateError
from propagate.executors.threads import in_order
from propagate.numerics import functions
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import INFINITE, SATURATED, Block, Encoding, Packing
from propagate.numerics.functions import Value
from propagate.raster.indexing import Picks, Window, as_picks, extent
from propagate_kernels import layers as kernel_layers
from propagate_kernels.device import is_on_gpu
from propagate_kernels.errors import KernelError, UnsupportedError
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import F32, F64, Node, argument
from propagate_kernels.integers import TracedInteger
from propagate_kernels.quantization import Quantization, dequantize, quantize
from propagate_kernels.tracing import Traced, as_condition, as_number

T = TypeVar("T")
Item = TypeVar("Item")


@contextmanager
def kernel_errors() -> Iterator[None]:
    """Raise the kernels' errors as `PropagateError`, and silence NumPy's warnings meanwhile."""
    try:
        with np.errstate(all="ignore"):
            yield
    except UnsupportedError as error:
        raise PropagateError(f"{error} Formulas may use {functions.summary()}.") from error
    except KernelError as error:
        raise PropagateError(str(error)) from error


class Launch(NamedTuple):
    """A kernel with its operands, and all that the reference needs to check it."""

    plan: Plan
    window: Window
    outputs: Sequence[Node]
    counters: Sequence[Node]
    packings: Sequence[Packing | None]
    held: Sequence[Held]


class Surroundings(NamedTuple):
    """What the stages that are not fused can draw on, and what they leave."""

    held: list[Held]
    tallies: Tallies
    threads: int = 1
    checked: Sequence[Array] | None = None
    """Along each of the result's axes, the positions that the reference will be asked for."""
    on_launch: Callable[[Launch], None] | None = None
    """Called with each kernel that gives a stage's values, before it runs. Tuning uses it."""


def compute(
    plan: Plan,
    blocks: Mapping[str, Block],
    window: Window,
    packings: Sequence[Packing | None],
    surroundings: Surroundings,
) -> Computed:
    """Trace and launch the kernel for a window. `blocks` has the codes of each of the reads."""
    with kernel_errors():
        outputs, cases = _trace(_Tracer(plan, blocks, window, surroundings), plan, packings)
        resident = any(is_on_gpu(block.codes) for block in blocks.values())
        counters = [node for nodes in cases for node in nodes.values()]
        if surroundings.on_launch is not None:
            surroundings.on_launch(
                Launch(plan, window, outputs, counters, packings, surroundings.held)
            )
        arrays, found, backend = evaluate(
            outputs,
            extent(window),
            plan.backend,
            counters=counters,
            resident=resident,
            chooser=tuned.chooser(),
        )
    totals = iter(found)
    return Computed(arrays, [{name: next(totals) for name in nodes} for nodes in cases], backend)


def anticipate(plan: Plan, window: Window, surroundings: Surroundings) -> None:
    """Let the unfused stages prepare for the reference, in a window where no kernel runs."""
    tracer = _Tracer(plan, {}, window, surroundings)
    for leaf in plan.unfused:
        leaf.stage.anticipate(tracer, leaf)


def require_traceable(plan: Plan) -> None:
    """Find what a formula cannot do now, and not when a lazy result is first computed."""
    blocks = {
        read.name: Block(
            np.zeros((1,) * read.placement.ndim, read.field.dtype), None, read.field.encodings[0]
        )
        for read in plan.reads
    }
    with kernel_errors():
        _trace(_Tracer(plan, blocks, plan.whole, None), plan, [None for _ in plan.results])


def _trace(
    tracer: _Tracer, plan: Plan, packings: Sequence[Packing | None]
) -> tuple[list[Node], list[dict[str, Node]]]:
    """Each result's node, and the conditions that it counts."""
    outputs, all_counted = [], []
    for placed, cases, packing in zip(plan.placed, plan.cases, packings, strict=True):
        result = tracer.evaluate(placed, plan.form)
        value = as_number(result.value, _dtype_of(plan.form))
        value = value.replace(value.isnan(), math.nan)  # one NaN on every back end
        counted: dict[str, Node] = {}
        for key, case in result.cases.items():
            name, node = cases[key].name, as_condition(case)
            counted[name] = counted[name] | node if name in counted else node
        if packing is not None:
            dtype = np.dtype(packing.dtype).str[1:]
            counted[INFINITE] = abs(value) >= math.inf
            value, is_outside = quantize(
                value, dtype, packing.scale, packing.offset, packing.codes, packing.nodata
            )
            counted[SATURATED] = is_outside & ~counted[INFINITE]
        outputs.append(value)
        all_counted.append(counted)
    return outputs, all_counted


def _dtype_of(form: Form) -> str:
    return F64 if form == "float64" else F32


class _Tracer:
    """What stages ask of the kernel; see `KernelSide`."""

    def __init__(
        self,
        plan: Plan,
        blocks: Mapping[str, Block],
        window: Window,
        surroundings: Surroundings | None,
    ) -> None:
        """With no `surroundings`, the formula is only tried."""
        self._blocks, self.window = blocks, window
        self._surroundings = surroundings or Surroundings([], Tallies())
        self._plan, self.has_pixels = plan, surroundings is not None
        self._shared: dict[Hashable, Any] = {}
        self._traced: dict[tuple[str, Form], Evaluated] = {}

    def evaluate(self, placed: Placed, form: Form) -> Evaluated:
        if (placed.name, form) not in self._traced:
            result = placed.stage.for_kernel(self, placed, form)
            if form == "float64":
                result = result._replace(value=Traced(as_number(result.value, F64)))
            self._traced[placed.name, form] = result
        return self._traced[placed.name, form]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def decode(self, placed: Placed, form: Form) -> Any:
        return self.decode_block(self._blocks[placed.name], form)

    def as_value(self, numbers: Array, form: Form) -> Any:
        return self.decode_block(Block(numbers, None, Encoding()), form)

    def as_condition(self, flags: Array) -> Any:
        return Traced(~argument(flags.view("u1")).equals(0))

    def decode_block(self, block: Block, form: Form) -> Any:
        if form == "integer":
            return TracedInteger.of(block.codes)
        quantization = Quantization(**vars(block.encoding))
        value, _ = dequantize(block.codes, block.mask, quantization, _dtype_of(form))
        return Traced(value)

    def block_of(self, part: Part, form: Form, case: CaseKey | None) -> tuple[Block, set[CaseKey]]:
        tracer = self._for_part(part, form)
        if tracer._plan.is_stored:
            (block,) = tracer._blocks.values()
            return block, set()
        values, counts = tracer._computed(case)
        return Block(values, None, Encoding()), set(counts)

    def values_of(
        self, part: Part, form: Form, tallies: bool = False
    ) -> tuple[Array, set[CaseKey]]:
        values, counts = self._for_part(part, form)._computed(None)
        if tallies:
            self._surroundings.tallies.add(counts)
        return values, set(counts)

    def _for_part(self, part: Part, form: Form) -> _Tracer:
        """A tracer for a kernel that gives only this part, with the codes that it needs."""
        plan, blocks = Plan.of_part(part, self._plan.backend, form), {}
        for read in plan.reads:
            picks = read.placement.within(plan.whole)
            block = block_at_picks(self._surroundings.held, read.key, read.field, picks)
            self._surroundings.tallies.screen(read.key, read.field, block, picks)
            blocks[read.name] = block.map(read.placement.arranged)
        return _Tracer(
            plan, blocks, plan.whole, self._surroundings._replace(threads=1, checked=None)
        )

    def _computed(self, case: CaseKey | None) -> tuple[Array, dict[CaseKey, int]]:
        """Launch the plan's only result, or one of its cases. Also gives the counts above 0."""
        plan = self._plan
        with np.errstate(all="ignore"):
            value, cases = self.evaluate(plan.placed[0], plan.form)
        if case is not None:
            output = as_number(Traced(as_condition(cases.get(case, False))), F32)
        elif isinstance(value, TracedInteger):
            output = value.node
        else:
            output = as_number(value, _dtype_of(plan.form))
        counters = list(map(as_condition, cases.values()))
        around = self._surroundings
        if around.on_launch is not None and case is None and output.dtype in (F32, F64):
            around.on_launch(Launch(plan, plan.whole, [output], counters, [None], around.held))
        (values,), counts, _ = evaluate(
            [output], plan.frame.shape, plan.backend, counters=counters, chooser=tuned.chooser()
        )
        return values, {key: count for key, count in zip(cases, counts, strict=True) if count}

    def holding(self, part: Part) -> tuple[_Tracer, Reference]:
        surroundings = self._surroundings._replace(held=read_part(part))
        tallies = surroundings.tallies if self._plan.backend == "reference" else None
        reference = Reference(surroundings.held, tallies)
        return _Tracer(self._plan, {}, self.window, surroundings), reference

    def checked_places(self, placement: Placement) -> list[Array] | None:
        checked, places = self._surroundings.checked, []
        if checked is None:
            return None
        for along in placement.dims:
            if along.axis is None or along.is_whole:
                places.append(np.arange(len(along.picks)))
            else:
                own, part = checked[along.axis], self.window[along.axis]
                places.append(own[(own >= part.start) & (own < part.stop)] - part.start)
        return places

    def remember(self, key: str, positions: Sequence[Array], values: Array) -> None:
        picks = tuple(as_picks(one.tolist()) for one in positions)
        self._surroundings.held.append(Held(key, picks, Block(values, None, Encoding())))

    def in_parallel(self, function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        return in_order(function, items, self._surroundings.threads)

    def round_result(self, value: Value) -> Value:
        return Traced(as_number(value, F32))

    def take(self, values: Sequence[Any], axis: int, layers: int | Picks) -> list[Any]:
        traced = [value.node for value in values if isinstance(value, Traced)]
        taken = iter(kernel_layers.take(traced, axis, layers))
        return [Traced(next(taken)) if isinstance(value, Traced) else value for value in values]
