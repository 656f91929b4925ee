"""The one way to save a result, for Python, a command and a batch alike."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from propagate.engine import chunks
from propagate.engine.choices import VerifyMode
from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.reporting import describe_operands
from propagate.engine.run import run
from propagate.errors import VerificationError
from propagate.output import attributes
from propagate.output.formats import STORES
from propagate.output.publishing import publish_together, recover
from propagate.output.target import Target
from propagate.output.variable import Attributes, Contents, Variable
from propagate.output.write_errors import writing
from propagate.output.writers import open_output, require_storable
from propagate.paths import is_local, split_folder
from propagate.provenance.recipe import Recipe, make_recipe
from propagate.provenance.tags import tags_for
from propagate.raster.frame import Frame
from propagate.raster.pairing import is_placed, map_dims
from propagate.raster.window import Shape, window_count
from propagate.report import Report
from propagate.sources.identity import Identity, taking_checksums
from propagate.stages.stage import Stage
from propagate.stages.stored import Stored
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places, require_no_input_among
from propagate.workflows.variables import (
    for_its_files,
    require_dimensions,
    store_attrs,
    tile_for,
    variable_of,
    with_two_overviews,
)

_NOT_FOR_A_SIGMA = ("long_name", "standard_name")
_PAST_ITS_MODEL = (
    "this array was made from a model's result by steps that cannot be verified, so it was saved "
    "as unverified. To verify those steps too, write them with calc or fuse."
)


@dataclass(frozen=True)
class Save:
    """A plan and where its results go. Nothing is written until it is run."""

    plan: Plan
    contents: tuple[Contents, ...]
    """One for each target."""
    places: Places
    verify: VerifyMode
    inputs: tuple[Identity, ...]
    job: str | None
    """The path of the job file that asks for it. A job makes its outputs' folders."""
    recorded_options: Mapping[str, object]
    """The options that gave a name, attributes or chunks, for the recipe."""

    @property
    def _variables(self) -> list[Variable]:
        return [one.variables[0] for one in self.contents]

    @property
    def tile(self) -> Shape:
        """The shape of which each task's chunk must be a multiple."""
        tile = self._variables[0].tile
        is_cog = self.places.targets[0].format == "COG"
        return with_two_overviews(self.plan, tile) if is_cog else tile

    def recipes(self) -> list[Recipe | None]:
        return [
            make_recipe(
                result,
                self.plan.backend,
                split_folder(target.path)[0],
                {**target.settings(result.label), **self.recorded_options},
                self.job,
            )
            for result, target in zip(self.plan.results, self.places.targets, strict=True)
        ]

    def check(self) -> None:
        """Find all that stands in the way, without writing anything."""
        self.places.require_no_input_at_risk(self.inputs)
        for target, variable in zip(self.places.targets, self._variables, strict=True):
            require_storable(target, variable)
        self.places.require_replaceable(makes_folders=self.job is not None)

    def run(self, execution: Execution) -> Report:
        """Raises `VerificationError`, and publishes no result, if any result fails its check."""
        started = time.perf_counter()
        recover([target.path for target in self.places.targets])
        self.check()
        if self.job is not None:
            for path in filter(is_local, self.places.paths):
                with writing(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            reports, picture = self._write(execution)
        except VerificationError as error:
            self.places.write_report(error.report)
            raise
        seconds = time.perf_counter() - started
        result, *sigma = (
            replace(report, output=target.name, seconds=seconds)
            for report, target in zip(reports, self.places.targets, strict=True)
        )
        report = replace(result, sigma=sigma[0] if sigma else None)
        report = warned_if_past_its_model(report, self.plan.results[0], self.verify)
        report = warned_if_unplaced(report, self.plan.frame, self.places.targets[0])
        self.places.write_report(report)
        self.places.write_picture(picture)
        return report

    def _write(self, execution: Execution) -> tuple[list[Report], bytes]:
        """Compute, verify and publish the outputs. Gives their reports, and any picture."""
        with ExitStack() as stack:
            outputs = [
                stack.enter_context(open_output(target, contents, execution.thread_count))
                for target, contents in zip(self.places.targets, self.contents, strict=True)
            ]
            destinations = [output.destination(0) for output in outputs]
            with taking_checksums(self.plan.identities()):
                reports = run(self.plan, self.verify, execution, destinations, tile=self.tile)
            require_no_failure(reports)
            for output, report, recipe in zip(outputs, reports, self.recipes(), strict=True):
                output.finish([tags_for(report, recipe)])
                sidecars = output.draft.own_sidecars().values()
                require_no_input_among(sidecars, output.target.name, self.inputs)
            picture = self.places.draw_picture(outputs[0].draft.path)
            publish_together([(output.draft, output.target) for output in outputs])
        return reports, picture

    def dry_run(self, chunk_side: int | None) -> list[tuple[str, str]]:
        """Check as `run` does, and say what it would do, as rows of a name and a text."""
        self.check()
        plan = self.plan
        chunk = chunks.chunk_shape(plan, chunk_side, self.tile)
        size = " × ".join(f"{dim} {length:,}" for dim, length in plan.frame.sizes.items())
        return [
            *describe_operands(plan.results).items(),
            ("result", f"{size}, {math.prod(plan.frame.shape):,} pixels"),
            ("grid", str(plan.frame.grid or "none")),
            (
                "chunks",
                f"{window_count(plan.frame.shape, chunk):,} of {' × '.join(map(str, chunk))}",
            ),
            ("back end", plan.backend),
            ("verification", self.verify),
            *(
                ("would write", f"{target.name}: {one.long_name}, {target.format}, {target.dtype}")
                for target, one in zip(self.places.targets, self._variables, strict=True)
            ),
            *(("warning", text) for text in plan.warnings),
        ]


def require_no_failure(reports: Iterable[Report]) -> None:
    for report in reports:
        if report.verification.status == "failed":
            raise VerificationError(report)


def warned_if_past_its_model(report: Report, result: Stage, verify: VerifyMode) -> Report:
    """The report, with a warning if the array has been changed since a model made it."""
    if isinstance(result, Stored) and result.is_from_model and verify != "off":
        return replace(report, warnings=[*report.warnings, _PAST_ITS_MODEL])
    return report


def warned_if_unplaced(report: Report, frame: Frame, target: Target) -> Report:
    is_a_store = target.format in STORES
    if is_placed(frame, by_labels=is_a_store) or (is_a_store and not map_dims(frame)):
        return report
    fix = (
        "Write .nc or .zarr to keep its latitudes and longitudes."
        if is_placed(frame)
        else "Give its inputs one, as with gdal_edit -a_srs, or in Python with .rio.write_crs."
    )
    return replace(report, warnings=[*report.warnings, f"the output has no CRS. {fix}"])


def prepare_save(
    plan: Plan,
    options: RunOptions,
    base: str = "",
    job: str | None = None,
    also_read: Sequence[Identity] = (),
    own_attrs: Attributes | None = None,
) -> Save:
    """Give each of a plan's results its target, tiles, name and attributes.

    Relative paths start at `base`. `also_read` are inputs that give no pixels, such as the file
    that gave the grid. `own_attrs` are those of the array that is being saved.
    """
    places = Places.of(options, base)
    plan = for_its_files(plan, places.targets[0].dtype)
    chunk_lengths, asked_attrs = options.chunk_lengths, attributes.asked_for(options.attributes)
    require_dimensions(chunk_lengths, [plan])
    tile = tile_for(plan, places.targets, chunk_lengths)
    contents: list[Contents] = []
    for number, (result, target) in enumerate(zip(plan.results, places.targets, strict=True)):
        name, attrs = options.name or result.label.name, {**(own_attrs or {}), **asked_attrs}
        is_sigma = number > 0
        if is_sigma:
            name = f"{name}_sigma" if options.name else name
            attrs = {key: value for key, value in attrs.items() if key not in _NOT_FOR_A_SIGMA}
        global_attrs = {key: attrs.pop(key) for key in attributes.GLOBAL if key in attrs}
        variable = variable_of(result, plan.frame, target, tile, name, attrs)
        contents.append(_contents_of(variable, global_attrs, result, target))
    given = {"name": options.name, "attr": attributes.as_tags(asked_attrs), "chunks": chunk_lengths}
    recorded_options = {key: value for key, value in given.items() if value}
    inputs = (*plan.identities(), *also_read)
    return Save(plan, tuple(contents), places, options.verify, inputs, job, recorded_options)


def _contents_of(
    variable: Variable, global_attrs: Attributes, result: Stage, target: Target
) -> Contents:
    """A store keeps its global attributes apart. Any other format has one set of tags for all."""
    if target.format in STORES:
        return Contents((variable,), store_attrs(global_attrs, [result], [variable]))
    attrs = {**variable.attrs, **global_attrs}
    if "history" in global_attrs:
        attrs["history"] = attributes.appended_history(global_attrs["history"], variable.long_name)
    return Contents((replace(variable, attrs=attrs),))
