"""Stages that are ready to run, each in its place. The API, CLI and batches all make one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from propagate.engine.positions import Along, CaseKey, Indices, Placement
from propagate.engine.reference import Form
from propagate.engine.stage import (
    Effort,
    Part,
    Placed,
    Stage,
    placed_in,
    qualified,
    rewritten,
    stages_of,
)
from propagate.formats.field import Field
from propagate.formats.identity import Identity
from propagate.numerics.arrays import Array, ArrayChunks, indexed, on_its_gpu
from propagate.parameters import Precision
from propagate.raster.frame import Frame
from propagate.raster.indexing import Window, outer_index


class Read(NamedTuple):
    """A stored stage, and the entries of it that the plan needs in one place."""

    name: str
    key: str
    field: Field
    placement: Placement


class Case(NamedTuple):
    """A condition whose pixels are counted, as a report gives it."""

    name: str
    """Within a chain, with the name of the operand that counts it: "signal.negative_path"."""
    warning: str


@dataclass(frozen=True)
class Plan:
    results: tuple[Stage, ...]
    """They are computed together, in one kernel."""
    frame: Frame
    backend: str
    form: Form = "float32"
    """The type of its arrays. A formula's result has only the digits of its own precision."""

    @classmethod
    def of_part(cls, part: Part, backend: str, form: Form) -> Plan:
        """The plan of a whole stage, with the axes of this part of it."""
        of_stage = list(part.stage.frame.sizes.items())
        sizes = dict(
            (f"axis {k}", 1) if dim is None else of_stage[dim] for k, dim in enumerate(part.dims)
        )
        return cls((part.stage,), Frame(sizes), backend, form)

    @classmethod
    def of(cls, results: Sequence[Stage], backend: str | None = None) -> Plan:
        """A plan on the frame of the last result, since a sigma may have more dimensions."""
        frame, renamed = results[-1].frame, []
        for result in results:
            if not set(result.frame.dims) <= set(frame.dims):  # lat and lon, say, beside y and x
                names = dict(zip(result.frame.spatial, frame.spatial, strict=True))
                result = replace(result, frame=result.frame.renamed(names))
            renamed.append(result)
        backend = backend or results[0].backend or "auto"
        return cls(tuple(renamed), frame, backend, results[-1].precision)

    @property
    def is_of_a_model(self) -> bool:
        return self.results[0].backend is not None

    @property
    def is_computed(self) -> bool:
        """False for a plain copy of a file or an array, which has nothing to verify."""
        return self.results[0].is_computed

    def precision_of(self, result: Stage) -> Precision:
        """The digits that a result has in the plan's arrays."""
        return result.precision if self.form == "float64" else "float32"

    @property
    def whole(self) -> Window:
        return tuple(slice(0, size) for size in self.frame.shape)

    @cached_property
    def placed(self) -> tuple[Placed, ...]:
        """Each result, with its fused inputs under it, laid out along the kernel's axes."""
        placer, dims, ndim = _Placer(), self.frame.dims, len(self.frame.dims)
        roots = []
        for result in self.results:
            alongs = tuple(
                Along(range(size), dims.index(dim) - ndim)
                for dim, size in result.frame.sizes.items()
            )
            roots.append(placer.place(result, Placement(alongs, ndim), ""))
        return tuple(roots)

    @cached_property
    def leaves(self) -> tuple[Placed, ...]:
        """The stages that the kernel's pixels come from: those with no input that is fused."""
        return tuple(placed for _, placed in placed_in(self.placed) if not placed.inputs)

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(
            Read(leaf.name, leaf.stage.key, field, leaf.placement)
            for leaf in self.leaves
            if (field := leaf.stage.stored_field)
        )

    @cached_property
    def unfused(self) -> tuple[Placed, ...]:
        """The stages that ask for parts of their inputs by themselves."""
        return tuple(
            leaf for leaf in self.leaves if leaf.stage.inputs or leaf.stage.reads_by_itself
        )

    @cached_property
    def cases(self) -> tuple[dict[CaseKey, Case], ...]:
        """For each result, the cases that it and the stages under it count."""
        all_cases = []
        for result in self.results:
            cases: dict[CaseKey, Case] = {}
            for operand, stage in stages_of([result], computed_only=True):
                for name, text in stage.case_warnings.items():
                    if operand and text:
                        text = f"in {operand.replace('.values', '')}, {text}"
                    cases.setdefault((stage.case_owner, name), Case(qualified(operand, name), text))
            all_cases.append(cases)
        return tuple(all_cases)

    @property
    def is_deferred(self) -> bool:
        """Whether any operand is a file or a lazy array, as one from `open` always is."""
        return any(stage.is_deferred for _, stage in stages_of(self.results))

    @cached_property
    def arrays(self) -> list[Array]:
        """All the user's arrays. A lazy one is given as an empty array of its blocks' type."""
        arrays = (stage.array for _, stage in stages_of(self.results, computed_only=True))
        return [getattr(array, "_meta", array) for array in arrays if array is not None]

    @cached_property
    def effort(self) -> Effort:
        """The effort of all its pixels. Results share their reads, and each writes four bytes."""
        steps, size = map(max, zip(*(result.effort for result in self.results), strict=True))
        pixels = math.prod(self.frame.shape)
        return Effort(steps * pixels, (size + 4 * len(self.results)) * pixels)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        texts = (text for _, stage in stages_of(self.results) for text in stage.warnings)
        return tuple(dict.fromkeys(texts))

    def identities(self) -> list[Identity]:
        """The identity of each input, except for files that are members of a set among them."""
        stages = (stage for _, stage in stages_of(self.results))
        by_files = {id(entry.files): entry for stage in stages for entry in stage.identities()}
        members = {id(member.files) for entry in by_files.values() for member in entry.members}
        return [identity for files, identity in by_files.items() if files not in members]

    def for_tasks(self) -> Plan:
        """A light copy for tasks: no labels, and no arrays that come to them cut to a window."""
        under = [source for leaf in self.unfused for source in leaf.stage.inputs.values()]
        read_by_tasks = {stage.key for _, stage in stages_of(under)}

        def lightened(stage: Stage) -> Stage:
            return (stage if stage.key in read_by_tasks else stage.with_array(None)).for_tasks()

        results = rewritten(self.results, lightened)
        return replace(self, results=results, frame=Frame(self.frame.sizes))

    def user_arrays(self) -> dict[str, Array]:
        """The entries that the plan needs of each of the user's arrays, by the read's name."""
        arrays = {}
        for read in self.reads:
            if (array := read.field.array) is not None:
                with on_its_gpu(array):
                    picks = tuple(dim.picks for dim in read.placement.dims)
                    arrays[read.name] = outer_index(array, picks)
        return arrays

    def chunks_of(self, arrays: ArrayChunks, window: Window) -> dict[str, Array]:
        """The parts of `user_arrays` that a window of the result needs."""
        return {
            read.name: indexed(arrays[read.name], *read.placement.cut_to(window))
            for read in self.reads
            if read.name in arrays
        }

    def indices_of(self, result: Stage, positions: Sequence[Array]) -> Indices:
        """The pixels of a result that lie at these positions along the plan's axes."""
        dims = self.frame.dims
        result_axes = list(map(dims.index, result.frame.dims))
        axes = tuple([k - len(dims) for k in result_axes])
        return Indices(tuple(map(positions.__getitem__, result_axes)), axes, len(dims))

    @cached_property
    def summed_axes(self) -> set[int]:
        """The result's axes that a formula sums along. A chunk holds all of such an axis."""
        ndim = len(self.frame.dims)
        return {ndim + axis for leaf in self.leaves for axis, _ in _sums(leaf) if axis >= -ndim}

    @cached_property
    def hidden_layers(self) -> int:
        """The most layers behind any one pixel, along summed axes that the result no longer has."""
        ndim = len(self.frame.dims)
        depths = (math.prod(n for axis, n in _sums(leaf) if axis < -ndim) for leaf in self.leaves)
        return max([1, *depths])

    @cached_property
    def values_per_pixel(self) -> int:
        """The most values that any unfused stage holds for one pixel of the result."""
        return max((leaf.stage.values_per_pixel for leaf in self.unfused), default=1)

    def in_file_order(self) -> Plan:
        """The same plan, with rows and columns as its last axes."""
        return replace(self, frame=self.frame.spatial_last())


def _sums(leaf: Placed) -> list[tuple[int, int]]:
    """The axis and the length of each of its dimensions that a formula sums along."""
    return [(along.axis or 0, len(along.picks)) for along in leaf.placement.dims if along.is_whole]


class _Placer:
    """Places stages, so that one that is needed twice in the same way is read and computed once."""

    def __init__(self) -> None:
        self._placed: dict[tuple[str, Placement], Placed] = {}
        self._names: set[str] = set()

    def place(self, stage: Stage, placement: Placement, name: str) -> Placed:
        if (stage.key, placement) not in self._placed:
            inputs = {
                input_name: self.place(stage.inputs[input_name], where, qualified(name, input_name))
                for input_name, where in stage.place_inputs(placement).items()
            }
            while name in self._names:
                name += "'"
            self._names.add(name)
            self._placed[stage.key, placement] = Placed(name, stage, placement, inputs)
        return self._placed[stage.key, placement]


class Computed(NamedTuple):
    """The results of one launch, and for each the number of pixels by the name of a case.

    The arrays are on the device that made them. The counts are filled in by its next wait.
    """

    arrays: list[Array]
    counts: list[dict[Any, int]]
    backend: str
