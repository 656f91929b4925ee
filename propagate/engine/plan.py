"""Stages that are ready to run, each in its place. The API, CLI and batches all make one."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from propagate.conventions import screening
from propagate.engine.positions import Along, Placement
from propagate.engine.selection import Selection
from propagate.engine.stage import CaseKey, Form, Part, Placed, Stage
from propagate.engine.stored import Stored
from propagate.engine.tree import qualified, rewritten, stages_of
from propagate.formats.field import Field
from propagate.formats.identity import Identity
from propagate.numerics.arrays import Array, is_lazy
from propagate.numerics.encoding import Block
from propagate.raster.frame import Frame
from propagate.raster.indexing import Window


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
    """In float64, decoding and resampling keep their digits. A formula's result never does."""
    placement: Placement | None = None
    """Where its only result lies, if not all of that is wanted."""

    @classmethod
    def of_part(cls, part: Part, backend: str = "cpu", form: Form = "float32") -> Plan:
        """A plan whose only result is some entries of a stage."""
        by_axis = {along.axis: len(along.picks) for along in part.placement.dims}
        sizes = {f"axis_{axis}": by_axis.get(axis, 1) for axis in range(-part.placement.ndim, 0)}
        return cls((part.stage,), Frame(sizes), backend, form, part.placement)

    @classmethod
    def of(cls, results: Sequence[Stage], backend: str | None = None) -> Plan:
        """A plan on the frame of the last result, since a sigma may have more dimensions."""
        frame, alike = results[-1].frame, []
        for result in results:
            if not set(result.frame.dims) <= set(frame.dims):  # lat and lon, say, beside y and x
                names = dict(zip(result.frame.spatial, frame.spatial, strict=True))
                result = replace(result, frame=result.frame.renamed(names))
            alike.append(result)
        return cls(tuple(alike), frame, backend or results[0].backend or "cpu")

    @property
    def is_of_a_model(self) -> bool:
        return self.results[0].backend is not None

    @property
    def is_computed(self) -> bool:
        """False for a plain copy of a file or an array, which has nothing to verify."""
        return self.results[0].is_computed

    @property
    def is_stored(self) -> bool:
        """Whether its only result is stored codes, or a selection of them."""
        stage = self.results[0]
        while isinstance(stage, Selection):
            stage = stage.whole
        return isinstance(stage, Stored)

    @property
    def whole(self) -> Window:
        return tuple(slice(0, size) for size in self.frame.shape)

    @cached_property
    def placed(self) -> tuple[Placed, ...]:
        """Each result, with its fused inputs under it, laid out along the kernel's axes."""
        placer, dims, ndim = _Placer(), self.frame.dims, len(self.frame.dims)
        if self.placement is not None:
            return (placer.place(self.results[0], self.placement, ""),)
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
        leaves: list[Placed] = []
        waiting, seen = list(self.placed), set()
        while waiting:
            placed = waiting.pop(0)
            if placed.name not in seen:
                seen.add(placed.name)
                waiting += placed.inputs.values()
                if not placed.inputs:
                    leaves.append(placed)
        return tuple(leaves)

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(
            Read(leaf.name, leaf.stage.key, leaf.stage.field, leaf.placement)
            for leaf in self.leaves
            if isinstance(leaf.stage, Stored)
        )

    @cached_property
    def unfused(self) -> tuple[Placed, ...]:
        """The stages that ask for parts of their inputs by themselves."""
        return tuple(
            leaf for leaf in self.leaves if leaf.stage.inputs or leaf.stage.reads_by_itself
        )

    @cached_property
    def cases(self) -> tuple[dict[CaseKey, Case], ...]:
        """For each result, all that it and the stages under it count."""
        all_cases = []
        for result in self.results:
            cases: dict[CaseKey, Case] = {}
            for operand, stage in stages_of([result], computed_only=True):
                for name, text in stage.case_warnings.items():
                    warning = (
                        f"in {operand.replace('.values', '')}, {text}" if operand and text else text
                    )
                    case = Case(qualified(operand, name), warning)
                    cases.setdefault((stage.case_owner, name), case)
            all_cases.append(cases)
        return tuple(all_cases)

    @property
    def is_deferred(self) -> bool:
        """Whether any operand is a file or a lazy array, as one from `open` always is."""
        stages = [stage for _, stage in stages_of(self.results)]
        leaves = [stage for stage in stages if isinstance(stage, Stored)]
        return any(stage.reads_by_itself for stage in stages) or any(
            leaf.field.source is not None or is_lazy(leaf.field.array) or leaf.is_own_copy
            for leaf in leaves
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        texts = (text for _, stage in stages_of(self.results) for text in stage.warnings)
        return tuple(dict.fromkeys(texts))

    def identities(self) -> list[Identity]:
        """The identity of each input that the plan reads, but for members of another."""
        found = [one for _, stage in stages_of(self.results) for one in stage.identities()]
        in_a_set = {id(member.files) for one in found for member in one.members}
        return list({id(one.files): one for one in found if id(one.files) not in in_a_set}.values())

    def for_tasks(self) -> Plan:
        """A light copy to send to tasks: no labels, nor arrays of which each gets its window."""
        under = [one for leaf in self.unfused for one in leaf.stage.inputs.values()]
        read_by_tasks = {stage.key for _, stage in stages_of(under)}

        def lightened(stage: Stage) -> Stage:
            if isinstance(stage, Stored) and stage.key not in read_by_tasks:
                stage = stage.without_array()
            return stage.for_tasks()

        results = rewritten(self.results, lightened)
        return replace(self, results=results, frame=Frame(self.frame.sizes))

    def in_file_order(self) -> Plan:
        """The same plan, with rows and columns as its last axes."""
        return replace(self, frame=self.frame.spatial_last())


class _Placer:
    """Places stages, so that one that is needed twice in the same way is read and computed once."""

    def __init__(self) -> None:
        self._placed: dict[tuple[str, Placement], Placed] = {}
        self._names: set[str] = set()

    def place(self, stage: Stage, placement: Placement, name: str) -> Placed:
        if (stage.key, placement) not in self._placed:
            inputs = {
                own: self.place(stage.inputs[own], where, qualified(name, own))
                for own, where in stage.place_inputs(placement).items()
            }
            while name in self._names:
                name += "'"
            self._names.add(name)
            self._placed[stage.key, placement] = Placed(name, stage, placement, inputs)
        return self._placed[stage.key, placement]


class Computed(NamedTuple):
    """The results of one launch, and for each the number of pixels by the name of a case."""

    arrays: list[Array]
    counts: list[dict[str, int]]
    backend: str


class Tallies:
    """The cases that stages count among their inputs, and what those hold, from any thread."""

    def __init__(self) -> None:
        self.findings: dict[str, screening.Findings] = {}
        self._counts: Counter[CaseKey] = Counter()
        self._lock = threading.Lock()

    def add(self, counts: Mapping[CaseKey, int]) -> None:
        with self._lock:
            self._counts.update(counts)

    def screen(self, key: str, field: Field, block: Block, part: Hashable) -> None:
        """Look through a part of a stored stage's codes."""
        if field.screen.is_needed:
            found = screening.screened(field.name, field.screen, block, hash(part))
            with self._lock:
                screening.merge(self.findings, {key: found})

    def by_name(self, cases: Mapping[CaseKey, Case]) -> Counter[str]:
        """The counts of these cases, under the names that a report gives them."""
        named: Counter[str] = Counter()
        for key in self._counts.keys() & cases.keys():
            named[cases[key].name] += self._counts[key]
        return named
