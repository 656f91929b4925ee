"""The one way to save a result, for Python, a command and a batch alike."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from propagate.engine import chunks
from propagate.engine.plan import Plan
from propagate.engine.reporting import describe_operands
from propagate.engine.run import run
from propagate.engine.stage import Stage
from propagate.engine.stored import Stored
from propagate.errors import PropagateError, VerificationError
from propagate.executors.threads import Execution
from propagate.formats.identity import Identity, taking_checksums
from propagate.formats.target import Target
from propagate.formats.variable import (
    GLOBAL,
    Attributes,
    Contents,
    Variable,
    appended_history,
    as_tags,
    attrs_of_option,
    without_stale_attrs,
)
from propagate.job.recipe import Recipe, make_recipe
from propagate.job.tags import tags_for
from propagate.numerics.arrays import DType
from propagate.parameters import STORES, TABLES
from propagate.paths import is_local, split_folder
from propagate.raster.dates import time_axis
from propagate.raster.frame import Frame
from propagate.raster.indexing import Shape, window_count
from propagate.raster.pairing import is_placed, map_dims
from propagate.report import DatasetReport, Report, as_typed
from propagate.storage.disk import writing
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places, publish_together, recover, require_no_input_among
from propagate.workflows.variables import (
    for_its_files,
    require_dimensions,
    store_attrs,
    tile_for,
    variable_of,
    with_two_overviews,
)
from propagate.workflows.writers import Output, open_output, require_storable

if TYPE_CHECKING:
    from propagate.formats.cf.group import Group

_NOT_FOR_A_SIGMA = ("long_name", "standard_name")
_PAST_ITS_MODEL = (
    "this array was made from a model's result by steps that cannot be verified, so it was saved "
    "as unverified. To verify those steps too, write them with calc, fuse or reduce."
)


class NumericVariable(NamedTuple):
    """A variable of a Dataset that holds numbers."""

    stage: Stage
    attrs: Attributes
    dtype: DType
    """The type of its array."""


class OutputSlot(NamedTuple):
    """Where one result goes."""

    variable: Variable
    target: Target
    """Its file, with the type that this variable has there."""
    file: int
    position: int
    """Among that file's variables."""


class Pass(NamedTuple):
    """Results that one kernel computes, and so with one reading of their inputs."""

    plan: Plan
    slots: tuple[OutputSlot, ...]

    @property
    def tile(self) -> Shape:
        """The shape of which each task's chunk must be a multiple."""
        variable, target, _, _ = self.slots[0]
        return (
            with_two_overviews(self.plan, variable.tile)
            if target.format == "COG"
            else variable.tile
        )


@dataclass(frozen=True)
class Save:
    """Results and where they go. Nothing is written until it is run."""

    passes: tuple[Pass, ...]
    """Only a Dataset may need several."""
    contents: tuple[Contents, ...]
    """One for each file."""
    places: Places
    options: RunOptions
    job: str | None = None
    """The path of the job file that asks for it. A job makes its outputs' folders."""
    also_read: Sequence[Identity] = ()
    """Inputs that give no pixels, such as the file that gave the grid."""
    draw: Callable[[str, Contents], bytes] | None = None
    """Makes its quicklook from the finished draft, in place of the usual one."""
    warnings: tuple[str, ...] = ()
    """About the request, besides those of its results."""

    @cached_property
    def _sources(self) -> list[Identity]:
        return [identity for plan, _ in self.passes for identity in plan.identities()]

    @property
    def _inputs(self) -> list[Identity]:
        return [*self._sources, *self.also_read]

    @property
    def slots(self) -> list[OutputSlot]:
        return [slot for _, slots in self.passes for slot in slots]

    @property
    def _is_of_a_dataset(self) -> bool:
        return self.contents[0].companions is not None

    def recipes(self) -> list[Recipe | None]:
        """One for each result, pass after pass."""
        options = self.options
        tags = as_tags(attrs_of_option(options.attributes))
        given = {"name": options.name, "attr": tags, "chunks": options.chunk_lengths}
        recorded = {key: value for key, value in given.items() if value}
        return [
            make_recipe(
                result,
                plan.backend,
                split_folder(slot.target.path)[0],
                {**slot.target.settings(result.label), **recorded},
                self.job,
            )
            for plan, slots in self.passes
            for result, slot in zip(plan.results, slots, strict=True)
        ]

    def check(self) -> None:
        """Find all that stands in the way, without writing anything."""
        self.places.require_no_input_at_risk(self._inputs)
        for target, contents in zip(self.places.targets, self.contents, strict=True):
            require_storable(target, contents)
        self.places.require_replaceable(makes_folders=self.job is not None)

    def run(self, execution: Execution) -> Any:
        """Gives a `Report` or a `DatasetReport`. If any result fails, none is published."""
        started = time.perf_counter()
        recover([target.path for target in self.places.targets])
        self.check()
        if self.job is not None:
            for path in filter(is_local, self.places.paths):
                with writing(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
        reports: list[Report] = []
        try:
            picture = self._write(execution, reports)
        except VerificationError as error:
            self.places.write_report(
                self._as_one(reports) if self._is_of_a_dataset else error.report
            )
            raise
        seconds = time.perf_counter() - started
        report = self._as_one(
            [
                replace(report, output=slot.target.name, seconds=seconds)
                for report, slot in zip(reports, self.slots, strict=True)
            ]
        )
        self.places.write_report(report)
        self.places.write_picture(picture)
        return report

    def _write(self, execution: Execution, reports: list[Report]) -> bytes:
        """Compute, verify and publish the outputs, and add to their reports. Gives any picture."""
        targets = self.places.targets
        with ExitStack() as stack:
            outputs = [
                stack.enter_context(open_output(target, contents, execution.thread_count))
                for target, contents in zip(targets, self.contents, strict=True)
            ]
            with taking_checksums(self._sources):
                for step in self.passes:
                    reports += self._run_pass(step, outputs, execution)
                    for report in reports:
                        if report.verification.status == "failed":
                            raise VerificationError(report)
            tags = {
                (slot.file, slot.position): tags_for(report, recipe)
                for slot, report, recipe in zip(self.slots, reports, self.recipes(), strict=True)
            }
            for file, output in enumerate(outputs):
                output.finish([tags[place] for place in sorted(tags) if place[0] == file])
                sidecars = output.draft.own_sidecars().values()
                require_no_input_among(sidecars, output.target.name, self._inputs)
            picture = self.places.draw_picture(outputs[0].draft.path, self.contents[0], self.draw)
            publish_together([(output.draft, output.target) for output in outputs])
        return picture

    def _run_pass(
        self, step: Pass, outputs: Sequence[Output], execution: Execution
    ) -> list[Report]:
        destinations = [
            outputs[slot.file].destination(slot.position, step.plan.backend) for slot in step.slots
        ]
        reports = run(step.plan, self.options.verify, execution, destinations, tile=step.tile)
        for index, (result, slot) in enumerate(zip(step.plan.results, step.slots, strict=True)):
            warnings = [
                *self.warnings,
                *reports[index].warnings,
                *_without_crs(result.frame, slot.target),
            ]
            warnings += _without_bounds(result.frame, slot.target)
            has_way = isinstance(result, Stored) and result.has_verified_way
            if _is_past_its_model(result) and has_way and self.options.verify != "off":
                warnings.append(_PAST_ITS_MODEL)
            reports[index] = replace(reports[index], warnings=warnings)
        return reports

    def _as_one(self, reports: Sequence[Report]) -> Report | DatasetReport:
        if not self._is_of_a_dataset:
            return replace(reports[0], sigma=reports[1] if len(reports) > 1 else None)
        by_position = sorted(
            zip(self.slots, reports, strict=False), key=lambda pair: pair[0].position
        )
        return DatasetReport({slot.variable.name: report for slot, report in by_position})

    def dry_run(self, chunk_side: int | None) -> list[tuple[str, str]]:
        """Check as `run` does, and say what it would do, as rows of a name and a text."""
        self.check()
        plan = self.passes[0].plan
        chunk = chunks.chunk_shape(plan, chunk_side, self.passes[0].tile)
        size = " × ".join(f"{dim} {length:,}" for dim, length in plan.frame.sizes.items())
        return [
            *as_typed(describe_operands(plan.results)),
            ("result", f"{size}, {math.prod(plan.frame.shape):,} pixels"),
            ("grid", str(plan.frame.grid or "none")),
            (
                "chunks",
                f"{window_count(plan.frame.shape, chunk):,} of {' × '.join(map(str, chunk))}",
            ),
            ("back end", plan.backend),
            ("verification", self.options.verify),
            *(
                (
                    "would write",
                    f"{target.name}: {variable.long_name}, {target.format}, {target.dtype}",
                )
                for variable, target, _, _ in self.slots
            ),
            *(("warning", text) for text in plan.warnings),
        ]


def _is_past_its_model(result: Stage) -> bool:
    """Whether it is an array that has been changed since a model made it."""
    return isinstance(result, Stored) and result.is_from_model


def _without_crs(frame: Frame, target: Target) -> list[str]:
    is_a_store = target.format in (*STORES, *TABLES)
    if is_placed(frame, by_labels=is_a_store) or (is_a_store and not map_dims(frame)):
        return []
    fix = (
        "Write .nc or .zarr to keep its latitudes and longitudes."
        if is_placed(frame)
        else "Give its inputs one, as with gdal_edit -a_srs, or in Python with .rio.write_crs."
    )
    return [f"the output has no CRS. {fix}"]


def _without_bounds(frame: Frame, target: Target) -> list[str]:
    is_bounded = any(x.bounds is not None and x.dims for x in frame.coords.values())
    axis = time_axis(frame) if is_bounded and target.format not in STORES else None
    if axis is None or axis.cells is None or (axis.dates != axis.cells[:, 1]).any():
        return []
    return [
        "each step is dated by its end, and this format keeps no bounds, so July will read as "
        "1 August. Write .nc or .zarr, or use `by`, which dates a period by its start."
    ]


def prepare_save(
    plan: Plan,
    options: RunOptions,
    base: str = "",
    job: str | None = None,
    also_read: Sequence[Identity] = (),
    own_attrs: Attributes | None = None,
    sigmas: int = 0,
) -> Save:
    """Give each of a plan's results its target, tiles, name and attributes.

    Relative paths start at `base`. `own_attrs` are those of the array that is being saved. So many
    of the last results are `sigmas`, and go to the last target.
    """
    places = Places.of(options, base)
    plan = for_its_files(plan, places.targets[0].dtype)
    require_dimensions(options.chunk_lengths, [plan])
    tile = tile_for(plan, places.targets, options.chunk_lengths)
    attrs = {**(own_attrs or {}), **attrs_of_option(options.attributes)}
    global_attrs = {key: attrs.pop(key) for key in GLOBAL if key in attrs}
    count, slots = len(plan.results) - sigmas, list[OutputSlot]()
    for number, result in enumerate(plan.results):
        is_sigma, name = number >= count, result.label.name
        if options.name:
            name = f"{options.name}_{name}" if count > 1 else options.name + "_sigma" * is_sigma
        its_attrs = {
            key: x for key, x in attrs.items() if not (is_sigma and key in _NOT_FOR_A_SIGMA)
        }
        file = len(places.targets) - 1 if is_sigma else 0
        variable = variable_of(result, plan.frame, places.targets[file], tile, name, its_attrs)
        position = sum(slot.file == file for slot in slots)
        slots.append(OutputSlot(variable, places.targets[file], file, position))
    companions = None
    if count > 1:
        from propagate.formats.cf.group import Group

        companions = Group({}, {})
    contents = []
    for file, target in enumerate(places.targets):
        pairs = [
            (slot.variable, x)
            for slot, x in zip(slots, plan.results, strict=True)
            if slot.file == file
        ]
        variables, results = zip(*pairs, strict=True)
        contents.append(_contents_of(variables, global_attrs, results, target, companions))
    return Save((Pass(plan, tuple(slots)),), tuple(contents), places, options, job, also_read)


def prepare_dataset(
    members: Mapping[str, NumericVariable],
    companions: Group,
    options: RunOptions,
    base: str = "",
    job: str | None = None,
    also_read: Sequence[Identity] = (),
) -> Save:
    """Put a Dataset's `members` into one store. `companions` is the rest of it."""
    places = Places.of(options, base)
    (store,) = places.targets
    if store.format not in (*STORES, *TABLES):
        raise PropagateError(
            "a Dataset goes into a .nc or a .zarr, or a table. Or save each of its variables."
        )
    if options.name:
        raise PropagateError("`name` is for a single array. Rename the Dataset's variables.")
    targets = {name: _with_type_of(member, store) for name, member in members.items()}
    alike = defaultdict(list)
    for name, (stage, _, _) in members.items():
        dims = stage.frame.spatial_last().dims
        alike[dims, stage.backend, stage.is_computed, targets[name].dtype].append(name)
    plans = [
        for_its_files(Plan.of([members[name].stage for name in names]), dtype)
        for (*_, dtype), names in alike.items()
    ]
    require_dimensions(options.chunk_lengths, plans)
    passes, slots = [], {}
    for plan, names in zip(plans, alike.values(), strict=True):
        tile = tile_for(plan, [store], options.chunk_lengths)
        for name in names:
            stage, attrs, _ = members[name]
            variable = variable_of(
                stage, stage.frame.spatial_last(), targets[name], tile, name, attrs
            )
            slots[name] = OutputSlot(variable, targets[name], 0, list(members).index(name))
        passes.append(Pass(plan, tuple(slots[name] for name in names)))
    variables = tuple(slots[name].variable for name in members)
    attrs = without_stale_attrs(companions.attrs) | attrs_of_option(options.attributes)
    attrs = store_attrs(attrs, [member.stage for member in members.values()], variables)
    return Save(
        tuple(passes), (Contents(variables, attrs, companions),), places, options, job, also_read
    )


def _with_type_of(member: NumericVariable, target: Target) -> Target:
    """The option `dtype` is only for what models have made. Any other variable keeps its digits."""
    if member.stage.is_computed or _is_past_its_model(member.stage):
        return target
    dtype = "float32" if np.can_cast(member.dtype, np.float32) else "float64"
    return replace(target, dtype=dtype, output_range=None)


def _contents_of(
    variables: tuple[Variable, ...],
    global_attrs: Attributes,
    results: Sequence[Stage],
    target: Target,
    companions: Group | None,
) -> Contents:
    """A store or a table keeps its global attributes apart. A raster has one set of tags."""
    if target.format in (*STORES, *TABLES):
        return Contents(variables, store_attrs(global_attrs, results, variables), companions)
    first, *others = variables
    attrs = {**first.attrs, **global_attrs}
    if "history" in global_attrs:
        attrs["history"] = appended_history(global_attrs["history"], first.long_name)
    return Contents((replace(first, attrs=attrs), *others))
