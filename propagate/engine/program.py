"""The reads, folds and launches of a chunk, worked out once for a job.

Each chunk loads its arrays, and launches the graph that was traced for arrays of that kind. The
graph decodes, computes and packs in one kernel, whatever the length of the chain.
"""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from propagate.engine import tuned
from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.plan import Computed, Plan
from propagate.engine.positions import CaseKey, Held, Placement, Tallies, block_at_picks, part_of
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.reuse import Reuse
from propagate.engine.stage import Loader, Part, Placed
from propagate.errors import PropagateError
from propagate.executors.threads import in_order
from propagate.limits import LIMITS
from propagate.numerics import functions
from propagate.numerics.arrays import Array, ArrayChunks, Index, on_host
from propagate.numerics.encoding import INFINITE, SATURATED, Block, Encoding, Packing
from propagate.numerics.functions import Value
from propagate.parameters import Precision
from propagate.raster.indexing import Region, as_picks, as_positions
from propagate_kernels.calls import Call, Graph, call_for
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.device import Chooser, Device, KernelError, UnsupportedError, is_on_gpu
from propagate_kernels.evaluation import launch_on
from propagate_kernels.graph import F32, F64, Expr
from propagate_kernels.quantization import INTEGER, Coded, quantize
from propagate_kernels.tracing import Traced, TracedInteger, as_condition, as_number

DTYPES: Mapping[Form, str] = {"float32": F32, "float64": F64, "integer": INTEGER}
AS_STORED = Encoding()
_ReadSoFar = dict[tuple[str, Region], Held | None]
"""What has just been read, by its stage's key and its picks. None: the parts under that stage."""
_MOST_PARTS = 256
"""How many programs of its unfused inputs a program keeps. A mosaic has one for each file."""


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


def coded(block: Block, form: Form) -> Coded:
    return Coded.of(block.codes, block.mask, block.encoding, DTYPES[form])


def plain(numbers: Array, form: Form) -> Coded:
    """Numbers that need no decoding."""
    return Coded(numbers, DTYPES[form])


def rounded(value: Value, precision: Precision = "float32") -> Value:
    """A value in the graph, rounded as if it had been saved."""
    return Traced(as_number(value, DTYPES[precision]))


def to_compute_with(operand: Any, precision: Precision) -> Any:
    """The same traced operand, set to take each further step at this precision."""
    return type(operand)(operand.node, DTYPES[precision])


class Loaded(NamedTuple):
    """What a stage with no fused input loads: a value and its cases, each like a `Coded`."""

    value: Any
    cases: tuple[tuple[CaseKey, Any], ...] = ()
    """Each holds where it is above 0."""

    def evaluated(self) -> Evaluated:
        traced = self.value.traced()
        value: Any = Traced(traced) if traced.dtype in (F32, F64) else TracedInteger(traced)
        return Evaluated(value, {key: Traced(case.traced() > 0.0) for key, case in self.cases})


class Launch(NamedTuple):
    """A kernel with its operands, and all that the reference needs to check it."""

    program: Program
    region: Region
    call: Call
    held: Sequence[Held]


class Workspace(NamedTuple):
    """What all the launches for one part of a chunk draw on, and what they leave."""

    held: list[Held]
    tallies: Tallies
    device: Device = CpuDevice()
    threads: int = 1
    on_launch: Callable[[Launch], None] | None = None
    """Called with each kernel that gives a stage's values, before it runs. Tuning uses it."""
    reuse: Reuse | None = None


class _Evaluation(NamedTuple):
    placed: Placed
    form: Form
    inputs: Mapping[tuple[str, Form], int]
    """For each input in each form, the number of the earlier step that gives it."""


class Program:
    gives_values = True
    """False for a program that gives only a case or stored integers. Those are not tuned."""

    def __init__(self, plan: Plan, packings: Sequence[Packing | None]) -> None:
        self.plan, self.packings = plan, packings
        self._key: Hashable = uuid.uuid4().hex
        """Finds its graphs again, in any process that it is sent to."""
        self._parts: dict[Hashable, _PartProgram] = {}
        self._steps: list[_Evaluation] = []
        numbers: dict[tuple[str, Form], int] = {}
        self._results = [self._add_step(placed, plan.form, numbers) for placed in plan.placed]
        self.folds = [(leaf, leaf.stage) for leaf in plan.leaves if isinstance(leaf.stage, Folded)]

    def _add_step(self, placed: Placed, form: Form, numbers: dict[tuple[str, Form], int]) -> int:
        if (placed.name, form) not in numbers:
            inputs = {
                (name, input_form): self._add_step(source, input_form, numbers)
                for name, source in placed.inputs.items()
                for input_form in placed.stage.forms_of_input(name, form)
            }
            numbers[placed.name, form] = len(self._steps)
            self._steps.append(_Evaluation(placed, form, inputs))
        return numbers[placed.name, form]

    def read(
        self, region: Region, arrays: ArrayChunks, known: _ReadSoFar | None = None
    ) -> list[Held]:
        """The codes for each of the plan's reads, and then what its unfused stages will ask for."""
        held, known = [], {} if known is None else known
        for name, key, field, placement in self.plan.reads:
            picks = placement.within(region)
            if name in arrays or (codes := known.get((key, picks))) is None:
                block = field.block_at(picks, arrays.get(name))
                codes = known[key, picks] = Held(key, picks, block)
            held.append(codes)
        return held + self.read_ahead(region, known)

    def read_ahead(self, region: Region, known: _ReadSoFar | None = None) -> list[Held]:
        held, known = [], {} if known is None else known
        for leaf in self.plan.unfused if all(region) else ():
            if (leaf.stage.key, picks := leaf.placement.within(region)) not in known:
                known[leaf.stage.key, picks] = None
                held += self.read_parts(leaf.stage.likely_needs(picks), known)
        return held

    def read_parts(self, parts: Sequence[Part], known: _ReadSoFar | None = None) -> list[Held]:
        known = {} if known is None else known
        return [held for part in parts for held in self.of_part(part).read(part.picks, {}, known)]

    def of_part(self, part: Part, form: Form = "float32", case: CaseKey | None = None) -> Program:
        key = part.stage, part.dims, form, case
        if (program := self._parts.get(key)) is None:
            if len(self._parts) >= _MOST_PARTS:
                self._parts.clear()
            program = _PartProgram(Plan.of_part(part, self.plan.backend, form), case)
            program._key = self._key, part.stage.key, *key[1:]
            self._parts[key] = program
        return program

    def fold(
        self, region: Region, work: Workspace, checked: Sequence[Array] | None, has_kernel: bool
    ) -> dict[str, Block]:
        """Run the folded stages, and give the kernel's values of each if it `has_kernel`.

        The reference's, for the `checked` places along the region's axes, go to `work.held`.
        """
        blocks = {}
        for foldings in self._foldings_by_reading(region, work.device, checked):
            numbers = range(len(foldings[0].portions))
            folded = _BothSides(self, foldings, work, has_kernel).run(numbers, work, work.threads)
            for folding, (values, exact) in zip(foldings, folded, strict=True):
                sharing, stage, picks, places, _ = folding
                for placed in sharing if values is not None else ():
                    whole = Held(stage.key, picks, Block(values, None, AS_STORED))
                    blocks[placed.name] = part_of(whole, placed.placement.within(region))
                if places is not None and exact is not None:
                    entries = (as_positions(x)[at] for x, at in zip(picks, places, strict=True))
                    positions = tuple(as_picks(entry.tolist()) for entry in entries)
                    work.held.append(Held(stage.key, positions, Block(exact, None, AS_STORED)))
        return blocks

    def _foldings_by_reading(
        self, region: Region, device: Device, checked: Sequence[Array] | None
    ) -> Iterable[list[_Folding]]:
        """The folded stages' work for a region, in groups that read the same portions."""
        limits = LIMITS.get()
        most_values = limits.reduced_block_on_gpu if device.name == "cuda" else limits.reduced_block
        groups: dict[Hashable, list[_Folding]] = defaultdict(list)
        sharers: dict[tuple[str, Region], list[Placed]] = {}
        for placed, stage in self.folds if all(region) else ():
            needed = placed.placement.within(region)
            picks = stage.widened(needed)
            if picks != needed and (stage.key, picks) in sharers:
                sharers[stage.key, picks].append(placed)
                continue
            sharing = sharers[stage.key, picks] = [placed]
            places = None if checked is None else _places(placed.placement, needed, picks, checked)
            portions = stage.portions(picks, most_values)
            reads = (portion.parts[0].picks for portion in portions if portion.parts)
            groups[stage.reading, *reads].append(_Folding(sharing, stage, picks, places, portions))
        return groups.values()

    def compute(
        self,
        blocks: Mapping[str, Block],
        region: Region,
        work: Workspace,
        into: Sequence[Array] = (),
    ) -> Computed:
        """Launch the kernel for a region. `blocks` has what was read and folded for it."""
        shape = tuple(map(len, region))
        if 0 in shape:
            dtypes = [
                packing.dtype if packing else DTYPES[self.plan.form] for packing in self.packings
            ]
            empty = [np.empty(shape, dtype) for dtype in dtypes]
            return Computed(empty, [{} for _ in empty], "cpu")
        call, device = self.call_for(blocks, region, work), work.device
        if device.name == "cpu" and len(rasters := [x for x in call.arrays if x.ndim]) == 1:
            from propagate_kernels.cpu.lookup import tabulated

            call = tabulated(call, rasters[0])
        if work.on_launch is not None and self.gives_values:
            work.on_launch(Launch(self, region, call, work.held))
        arrays, numbers = launch_on(device, call, shape, self.chooser, into)
        counts: list[dict[Any, int]] = [{} for _ in arrays]
        if call.labels:
            device.then(partial(_fill_in, counts, call.labels, numbers))
        return Computed(list(arrays), counts, device.name)

    def call_for(self, blocks: Mapping[str, Block], region: Region, work: Workspace) -> Call:
        loader = _Loader(self, blocks, region, work)
        loaded = tuple([placed.stage.load(loader, placed, form) for placed, form, _ in self._steps])
        return call_for(self._trace, loaded, self._key)

    @cached_property
    def chooser(self) -> Chooser | None:
        return tuned.chooser(math.prod(self.plan.frame.shape))

    def _trace(self, *loaded: Any) -> Graph:
        traced: list[Evaluated] = []
        for (placed, form, inputs), arrays in zip(self._steps, loaded, strict=True):
            operands = {key: traced[number] for key, number in inputs.items()}
            value, cases = placed.stage.trace(arrays, operands, form)
            is_wide = placed.stage.precision == "float64" and isinstance(value, Traced)
            if form == "float64" or (form == "float32" and is_wide):
                value = rounded(value, form)
            traced.append(Evaluated(value, cases))
        outputs, counters = [], dict[Hashable, Expr]()
        for number, step in enumerate(self._results):
            output, counted = self._output(number, traced[step])
            outputs.append(output)
            counters |= {(number, label): condition for label, condition in counted.items()}
        return Graph(outputs, counters)

    def _output(self, number: int, result: Evaluated) -> tuple[Expr, Mapping[Any, Expr]]:
        """A result as it is stored, and the conditions that it counts, by their names."""
        value = as_number(result.value, DTYPES[self.plan.form])
        value = value.replace(value.isnan(), math.nan)  # one NaN on every back end
        counted: dict[str, Expr] = {}
        for key, case in result.cases.items():
            name, holds = self.plan.cases[number][key].name, as_condition(case)
            counted[name] = counted[name] | holds if name in counted else holds
        if (packing := self.packings[number]) is not None:
            dtype = np.dtype(packing.dtype).str[1:]
            counted[INFINITE] = abs(value) >= math.inf
            value, is_outside = quantize(
                value, dtype, packing.scale, packing.offset, packing.codes, packing.nodata
            )
            counted[SATURATED] = is_outside & ~counted[INFINITE]
        return value, counted


def _fill_in(counts: list[dict[Any, int]], labels: Sequence[Any], numbers: list[int]) -> None:
    for (output, label), count in zip(labels, numbers, strict=True):
        counts[output][label] = count


class _PartProgram(Program):
    """Computes a part of an unfused input, or where one case holds. It counts cases by key."""

    def __init__(self, plan: Plan, case: CaseKey | None) -> None:
        super().__init__(plan, [None])
        self._case = case
        self.gives_values = case is None and plan.form != "integer"

    def _output(self, number: int, result: Evaluated) -> tuple[Expr, Mapping[Any, Expr]]:
        value, cases = result
        if self._case is not None:
            output = as_number(Traced(as_condition(cases.get(self._case, False))), F32)
        elif isinstance(value, TracedInteger):
            output = value.node
        else:
            output = as_number(value, DTYPES[self.plan.form])
        return output, {key: as_condition(case) for key, case in cases.items()}


class _Loader:
    """What stages ask for while they load; see `Loader`."""

    def __init__(
        self, program: Program, blocks: Mapping[str, Block], region: Region, work: Workspace
    ) -> None:
        self._program, self._blocks, self._work = program, blocks, work
        self.region, self.threads = region, work.threads

    def stored_or_folded(self, placed: Placed, form: Form) -> Loaded:
        block, placement = self._blocks[placed.name], placed.placement
        block = block if placement.is_arranged else block.map(placement.arranged)
        return Loaded(coded(block, form))

    def block_of(
        self,
        part: Part,
        form: Form,
        case: CaseKey | None = None,
        *,
        decoded: bool = False,
        on_device: bool = False,
    ) -> tuple[Block, Mapping[CaseKey, int]]:
        block, counts = self._queued(part, form, case, decoded)
        if self._program.of_part(part, form, case).plan.cases[0]:
            self._work.device.wait()
        if on_device:
            block = self._on_device(block)
        elif is_on_gpu(block.codes):
            block = block.map(on_host)
        return block, {key: n for key, n in counts.items() if n}

    def tallied_block_of(self, part: Part, form: Form) -> Block:
        block, counts = self._queued(part, form, None, False)
        self._work.device.then(partial(self._work.tallies.add, counts))
        return self._on_device(block)

    def picked(self, part: Part, form: Form, index: Index) -> tuple[Array, dict[CaseKey, Array]]:
        block, counts = self.block_of(part, form, decoded=True)
        cases = {case: self.block_of(part, "float32", case)[0].codes[index] > 0 for case in counts}
        return block.codes[index], cases

    def with_parts_read(self, parts: Sequence[Part], counts: bool = True) -> _Loader:
        tallies = self._work.tallies if counts else Tallies()
        work = self._work._replace(held=self._program.read_parts(parts), tallies=tallies)
        return _Loader(self._program, {}, (), work)

    def tally(self, counts: Mapping[CaseKey, int]) -> None:
        self._work.tallies.add(counts)

    def _queued(
        self, part: Part, form: Form, case: CaseKey | None, decoded: bool
    ) -> tuple[Block, Mapping[CaseKey, int]]:
        """A block wherever it is, and counts that the device's next wait fills in."""
        work = self._work._replace(threads=1)
        if work.reuse is None or (part.stage.is_stored and not decoded):
            return self._launched(part, form, case, decoded, work)

        def with_tallies() -> tuple[Block, Mapping[CaseKey, int], Tallies]:
            apart = work._replace(tallies=Tallies())
            return *self._launched(part, form, case, decoded, apart), apart.tallies

        size = math.prod(map(len, part.picks)) * (4 if form == "float32" else 8)
        request = part.dims, part.picks, form, case
        block, counts, tallies = work.reuse.get(part.stage.key, request, size, with_tallies)
        work.tallies.add_copy(tallies)
        return block, counts

    def _launched(
        self, part: Part, form: Form, case: CaseKey | None, decoded: bool, work: Workspace
    ) -> tuple[Block, Mapping[CaseKey, int]]:
        program, blocks = self._program.of_part(part, form, case), {}
        for name, key, field, placement in program.plan.reads:
            picks = placement.within(part.picks)
            blocks[name] = block_at_picks(work.held, key, field, picks)
            work.tallies.screen(key, field, blocks[name], picks)
            if part.stage.is_stored and not decoded:
                return blocks[name].map(placement.arranged), {}
        blocks |= program.fold(part.picks, work, None, has_kernel=True)
        (values,), (counts,), _ = program.compute(blocks, part.picks, work)
        return Block(values, None, AS_STORED), counts

    def _on_device(self, block: Block) -> Block:
        masks = [] if block.mask is None else [block.mask]
        codes, *masks = self._work.device.load_all([block.codes, *masks])
        return Block(codes, masks[0] if masks else None, block.encoding)


def loader_on_cpu(program: Program, held: Sequence[Held]) -> Loader:
    """A loader for kernels that run outside a chunk's task. Their counts are not reported."""
    return _Loader(program, {}, (), Workspace(list(held), Tallies()))


def _places(
    placement: Placement, needed: Region, widened: Region, checked: Sequence[Array]
) -> list[Array]:
    """The places to check along each of a stage's dimensions: all, if it is uncut or widened."""
    return [
        np.arange(len(wide)) if axis is None or picks != wide else checked[axis]
        for axis, picks, wide in zip(placement.cutting_axes, needed, widened, strict=True)
    ]


class _Folding(NamedTuple):
    """One folded stage's work for a region."""

    sharing: list[Placed]
    """The uses of the stage that each take a part of its result."""
    stage: Folded
    picks: Region
    places: list[Array] | None
    """The places among the picks that the reference is to give, if it checks any."""
    portions: Sequence[Portion]


class _BothSides(Fold[int, Workspace]):
    """Reads each portion once, and adds it to the kernel's folds and to the reference's.

    Its pieces are the numbers of the portions.
    """

    def __init__(
        self, program: Program, foldings: Sequence[_Folding], work: Workspace, has_kernel: bool
    ) -> None:
        self._program, self._foldings, self._work = program, foldings, work
        self._tallies = [Tallies() for _ in foldings]
        self._folds: dict[tuple[int, bool], Fold[Portion, Any]] = {}
        """By the number of the folding, and whether it is the reference's."""
        for number, (_, stage, picks, places, _) in enumerate(foldings):
            if has_kernel:
                self._folds[number, False] = stage.start(picks, work.device)
            if places is not None:
                self._folds[number, True] = stage.start_exact(picks, places)

    def add(self, piece: int, side: Workspace) -> list[Any]:
        program, portions = self._program, [folding.portions[piece] for folding in self._foldings]
        held = program.read_parts([part for portion in portions for part in portion.parts])

        def share_of(key: tuple[int, bool]) -> Any:
            (number, is_exact), fold = key, self._folds[key]
            portion, tallies = portions[number], self._tallies[number]
            if is_exact:
                is_backend = program.plan.backend == "reference"
                reference = Reference(held, tallies if is_backend else None, side.reuse)
                return fold.add(portion, reference)
            work = side._replace(held=held, tallies=tallies)
            return fold.add(portion, _Loader(program, {}, (), work))

        is_alone = len(self._foldings[0].portions) == 1  # then the folds share the idle threads
        threads = min(side.threads, len(self._folds)) if is_alone else 1
        return list(in_order(share_of, list(self._folds), threads))

    def merge(self, piece: int, share: list[Any]) -> None:
        for ((number, _), fold), fold_share in zip(self._folds.items(), share, strict=True):
            fold.merge(self._foldings[number].portions[piece], fold_share)

    def finish(self) -> list[list[Array | None]]:
        results = {key: fold.finish() for key, fold in self._folds.items()}
        self._work.device.then(partial(self._work.tallies.add_once, self._tallies))
        return [[results.get((k, x)) for x in (False, True)] for k in range(len(self._foldings))]
