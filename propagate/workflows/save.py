"""The one way to save a result, for Python, a command and a batch alike."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from propagate.engine import chunks
from propagate.engine.choices import VerifyMode
from propagate.engine.executors import Execution
from propagate.engine.findings import describe_operands
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.errors import PropagateError, VerificationError
from propagate.output import quicklook
from propagate.output.draft import require_writable, stale_sidecars, writing
from propagate.output.side_files import (
    require_apart,
    require_side_file_replaceable,
    write_side_file,
)
from propagate.output.target import Target
from propagate.output.variable import Variable
from propagate.output.writers import open_output, require_storable
from propagate.paths import PathLike, display_name, locate
from propagate.provenance.recipe import Recipe, make_recipe
from propagate.provenance.tags import tags_for
from propagate.raster.window import window_count
from propagate.report import Report
from propagate.sources.identity import Identity
from propagate.stages.stored import Stored
from propagate.workflows.options import RunOptions

_PAST_ITS_MODEL = (
    "this array was made from a model's result by steps that cannot be verified, so it was saved "
    "as unverified. To verify those steps too, write them with calc or fuse."
)


@dataclass(frozen=True)
class Places:
    """All the files that a save writes."""

    targets: tuple[Target, ...]
    """One for each result: the result, and then any sigma."""
    report: str | None
    quicklook: str | None
    overwrite_side_files: bool

    @classmethod
    def of(cls, options: RunOptions, base: str = "") -> Places:
        """Relative paths start at `base`."""

        def target(path: PathLike, dtype: object, span: object) -> Target:
            return Target.of(path, base, options.format, dtype, span, options.co, options.overwrite)

        targets = [target(options.output, options.dtype, options.output_range)]
        if options.sigma_output:
            # The range that suits the result would not suit its error, so that is never packed.
            dtype = "float64" if targets[0].dtype == "float64" else "float32"
            targets.append(target(options.sigma_output, dtype, None))
        report = None if options.report is None else locate(os.fspath(options.report), base)
        picture = locate(os.fspath(options.quicklook), base) if options.quicklook else None
        return cls(tuple(targets), report, picture, options.overwrite)

    @property
    def side_files(self) -> list[str]:
        return [path for path in (self.report, self.quicklook) if path]

    @property
    def paths(self) -> list[str]:
        return [*(target.path for target in self.targets), *self.side_files]


@dataclass(frozen=True)
class Save:
    """A plan and where its results go. Nothing is written until it is run."""

    plan: Plan
    """In the order of the files, and with the back end that the output's type needs."""
    variables: tuple[Variable, ...]
    places: Places
    verify: VerifyMode
    inputs: tuple[Identity, ...]
    job: str | None
    """The path of the job file that asks for it. A job makes its outputs' folders."""

    def recipes(self) -> list[Recipe | None]:
        return [
            make_recipe(
                result,
                self.plan.backend,
                os.path.dirname(target.path),
                target.settings(result.label),
                self.job,
            )
            for result, target in zip(self.plan.results, self.places.targets, strict=True)
        ]

    def check(self) -> None:
        """Find all that stands in the way, without writing anything."""
        self._require_sound()
        self._require_room()

    def _require_sound(self) -> None:
        """No input is at risk, and the formats can hold the result."""
        targets = self.places.targets
        if len({os.path.realpath(target.path) for target in targets}) < len(targets):
            raise PropagateError(f"{targets[0].name} is named for two outputs.")
        for target in targets:
            self._require_no_input_among([target.path, *stale_sidecars(target.path)], target)
        taken = [path for identity in self.inputs for path in identity.paths]
        taken += [target.path for target in targets]
        for path in self.places.side_files:
            require_apart(path, taken)
            taken.append(path)
        if self.places.quicklook:
            quicklook.require_drawable(self.places.quicklook)
        for target, variable in zip(targets, self.variables, strict=True):
            require_storable(target, variable)

    def _require_no_input_among(self, paths: Iterable[str], target: Target) -> None:
        for path in paths:
            if any(identity.includes(path) for identity in self.inputs):
                if not os.path.lexists(path) and any(one.patterns for one in self.inputs):
                    raise PropagateError(
                        f"{target.name} matches the pattern of an input, and would become one. "
                        "Choose another name or folder for the output."
                    )
                raise PropagateError(
                    f"{display_name(path)} is also an input, and writing {target.name} would "
                    "destroy it. Choose another name for the output."
                )

    def _require_room(self) -> None:
        """Whatever is in each file's place may be replaced, and its folder can be written."""
        for target in self.places.targets:
            target.require_replaceable()
            if self._has_folder(target.path):
                require_writable(target.path)
        for path in filter(self._has_folder, self.places.side_files):
            require_side_file_replaceable(path, self.places.overwrite_side_files)

    def _has_folder(self, path: str) -> bool:
        """False only where a job has yet to make it."""
        return self.job is None or os.path.exists(os.path.dirname(path))

    def run(self, execution: Execution) -> Report:
        """Raises `VerificationError`, and publishes no result, if any result fails its check."""
        started = time.perf_counter()
        self.check()
        if self.job is not None:
            for path in self.places.paths:
                with writing(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            reports = self._write(execution)
        except VerificationError as error:
            self._write_report(error.report)
            raise
        seconds = time.perf_counter() - started
        result, *sigma = (
            replace(report, output=target.name, seconds=seconds)
            for report, target in zip(reports, self.places.targets, strict=True)
        )
        report = replace(result, sigma=sigma[0] if sigma else None)
        result_stage = self.plan.results[0]
        is_past_its_model = isinstance(result_stage, Stored) and result_stage.is_from_model
        if is_past_its_model and self.verify != "off":
            report = replace(report, warnings=[*report.warnings, _PAST_ITS_MODEL])
        self._write_report(report)
        if self.places.quicklook:
            write_side_file(self.places.quicklook, quicklook.draw(self.places.targets[0].path))
        return report

    def _write(self, execution: Execution) -> list[Report]:
        with ExitStack() as stack:
            outputs = [
                stack.enter_context(open_output(target, variable, execution.thread_count))
                for target, variable in zip(self.places.targets, self.variables, strict=True)
            ]
            recipes = self.recipes()
            destinations = [output.destination for output in outputs]
            reports = run(self.plan, self.verify, execution, destinations)
            for report in reports:
                if report.verification.status == "failed":
                    raise VerificationError(report)
            for output, report, recipe in zip(outputs, reports, recipes, strict=True):
                output.finish(tags_for(report, recipe))
                self._require_no_input_among(output.draft.own_sidecars().values(), output.target)
            for output in outputs:
                output.publish()
        return reports

    def _write_report(self, report: Report) -> None:
        if self.places.report:
            write_side_file(self.places.report, report.to_json().encode())

    def dry_run(self, chunk_side: int | None) -> list[tuple[str, str]]:
        """Check as `run` does, and say what it would do, as rows of a name and a text."""
        self.check()
        plan, chunk = self.plan, chunks.chunk_shape(self.plan, chunk_side)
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
                for target, one in zip(self.places.targets, self.variables, strict=True)
            ),
            *(("warning", text) for text in plan.warnings),
        ]


def prepare_save(
    plan: Plan,
    options: RunOptions,
    base: str = "",
    job: str | None = None,
    also_read: Sequence[Identity] = (),
) -> Save:
    """`also_read` are inputs that give no pixels, such as the file that gave the grid."""
    places = Places.of(options, base)
    if places.targets[0].dtype == "float64":
        if plan.backend in ("cpu", "cuda") and plan.is_of_a_model:
            raise PropagateError(
                f"float64 comes from the reference back end, not from {plan.backend}. "
                "Leave out the back end, or choose float32."
            )
        plan = replace(plan, backend="reference")
    plan = plan.in_file_order()
    if not math.prod(plan.frame.shape):
        raise PropagateError(f"the result has no pixels: its shape is {plan.frame.shape}.")
    variables = tuple(
        Variable(
            plan.frame,
            target.dtype,
            target.packing(result.label),
            chunks.tile_side(plan),
            result.label.name,
            result.label.long_name or result.label.name,
            result.label.units,
            result.label.cell_methods,
        )
        for result, target in zip(plan.results, places.targets, strict=True)
    )
    return Save(plan, variables, places, options.verify, (*plan.identities(), *also_read), job)
