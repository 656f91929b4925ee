"""One run from files to a file, as a command or one scene of a batch asks for it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from propagate.errors import PropagateError
from propagate.models.area import Area, parse_bounds
from propagate.models.catalog import command_named
from propagate.models.lookup import find_call
from propagate.models.names import Names, Step, as_formula
from propagate.models.operands import Opening, parse_operand
from propagate.models.planner import Extras, make_plan
from propagate.models.reduction import Reduction
from propagate.models.target_grid import find_target, frames_in, frames_of_like
from propagate.output.attributes import asked_for
from propagate.paths import locate, real_path
from propagate.raster.frame import Frame
from propagate.sources.file_set import paths_of
from propagate.sources.identity import Identity
from propagate.sources.spec import FileSpec, split_keys
from propagate.stages.regrid.target import TargetGrid, require_method
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places
from propagate.workflows.save import Save, prepare_save

__all__ = ["Request", "Step"]


@dataclass(frozen=True, repr=False)
class Request:
    model: str
    arguments: Mapping[str, object]
    """The model's operands and options."""
    options: RunOptions
    formula: str | None = None
    """For the model `calc`."""
    base: str = ""
    """Where relative paths start."""
    steps: Mapping[str, Step] = field(default_factory=dict)

    @property
    def names(self) -> Names:
        return Names(self.options.let or {}, self.steps)

    def check(self) -> None:
        """All that can be checked without opening a file."""
        for name, step in {
            "": Step(self.model, self.arguments, self.formula),
            **self.steps,
        }.items():
            try:
                model, arguments, _ = find_call(
                    step.model,
                    step.formula,
                    step.arguments,
                    self.names,
                    () if name else self.mask_operands,
                )
                model.bind(arguments)
            except PropagateError as error:
                raise PropagateError(f"step {name}: {error}" if name else str(error)) from error
        if self.options.resampling:
            require_method(self.options.resampling)
        if self._reduction is not None:
            self._reduction.require_valid()
        if self.options.bounds is not None:
            parse_bounds(self.options.bounds)
        self._require_units_only_of_calc()
        asked_for(self.options.attributes)
        Places.of(self.options, self.base)

    def _require_units_only_of_calc(self) -> None:
        if self.options.units is not None and self.model != "calc":
            raise PropagateError(f"`units` is for calc; {self.model} knows those of its result.")

    def prepare(self, job: str | None = None) -> Save:
        """Open the inputs and check the call. `job` is the path of the job file that asks."""
        options = self.options
        model, arguments, names = find_call(
            self.model, self.formula, self.arguments, self.names, self.mask_operands, options.units
        )
        if options.crs is not None and _paths_of(Step(self.model, self.arguments)):
            raise PropagateError(
                "a cloud is gridded in its own CRS. To say what that is, use `cloud_crs`; for "
                "another, resample the result."
            )
        area = Area.of(options.bounds, options.bounds_crs, options.aoi, self.base)
        target, also_read = self._target_grid(area)
        opening = Opening(self.base, target, options.resampling or "nearest")
        backend, sigmas = options.backend, options.sigma or None
        if backend == "auto" and Places.of(options, self.base).targets[0].dtype == "float64":
            backend = "reference"
        extras = Extras(*self._masks(), area, self._reduction)
        plan = make_plan(
            model, arguments, backend, opening, names=names, sigmas=sigmas, extras=extras
        )
        return prepare_save(plan, options, self.base, job, also_read)

    def _target_grid(self, area: Area | None) -> tuple[TargetGrid | None, list[Identity]]:
        """Also what it was read from, if that is no operand."""
        options, like = self.options, None
        also_read: list[Identity] = []
        if options.like:
            like, also_read = frames_of_like(options.like, self.base)

        def operands() -> list[tuple[str, list[Frame]]]:
            return [frames_in(spec)[0] for spec in self._files(with_masks=False)]

        return find_target(like, operands, options.crs, options.res, area), also_read

    def _masks(self) -> tuple[dict[str, list[object]], list[object]]:
        """Those of operands, by name, and those of the result."""
        given = self.options.mask or ()
        if isinstance(given, Mapping):
            lists = {name: one if isinstance(one, list) else [one] for name, one in given.items()}
            given = [f"{name}={one}" for name, values in lists.items() for one in values]
        of_operands: dict[str, list[object]] = {}
        of_result: list[object] = []
        for text in [given] if isinstance(given, str) else map(str, given):
            name, _, operand = text.partition("=")
            is_a_file = operand and os.path.exists(
                locate(split_keys(text, self.base)[0], self.base)
            )
            if operand and name.strip().replace("-", "_").isidentifier() and not is_a_file:
                of_operands.setdefault(name.strip().replace("-", "_"), []).append(operand.strip())
            else:
                of_result.append(text)
        return of_operands, of_result

    @property
    def mask_operands(self) -> list[object]:
        of_operands, of_result = self._masks()
        return [*of_result, *(one for masks in of_operands.values() for one in masks)]

    @property
    def _reduction(self) -> Reduction | None:
        options = self.options
        if options.reduce is None:
            return None
        min_count = 1 if options.min_count is None else options.min_count
        return Reduction(options.reduce, options.over, options.by, min_count)

    def output_paths(self) -> list[str]:
        return Places.of(self.options, self.base).paths

    def input_paths(self) -> list[str]:
        """The files that the operands name, with links resolved. None is opened."""
        paths = [locate(self.options.aoi, self.base)] if self.options.aoi else []
        steps = Step(self.model, self.arguments), *self.steps.values()
        clouds = [FileSpec(locate(one, self.base)) for step in steps for one in _paths_of(step)]
        for spec in (*clouds, *self._files(with_masks=True)):
            with contextlib.suppress(PropagateError):  # the run itself will say so
                paths += [one.path for one in paths_of(spec)]
        return list(map(real_path, paths))

    def _files(self, with_masks: bool) -> list[FileSpec]:
        specs = []
        sigmas = self.options.sigma or {}
        for value in (
            *_operands_of(Step(self.model, self.arguments)),
            *sigmas.values(),
            *self.names.lets.values(),
            *(one for step in self.steps.values() for one in _operands_of(step)),
            *(self.mask_operands if with_masks else ()),
            self.options.like,
        ):
            if as_formula(value, self.base):
                continue
            with contextlib.suppress(PropagateError):  # the run itself will say so
                operand = parse_operand(value, self.base) if isinstance(value, str) else None
                if isinstance(operand, FileSpec):
                    specs.append(operand)
        return specs


def _arguments_of(step: Step, kind: str) -> list[Any]:
    """`calc` declares none: all of its are operands."""
    parameters = () if step.model == "calc" else command_named(step.model).parameters
    kinds = {one.name: one.kind for one in parameters}
    return [value for name, value in step.arguments.items() if kinds.get(name, "operand") == kind]


def _operands_of(step: Step) -> list[object]:
    """Without its options, whose words would be taken for the names of files."""
    return _arguments_of(step, "operand")


def _paths_of(step: Step) -> list[str]:
    """Of the files that are no rasters."""
    given = _arguments_of(step, "paths")
    return [str(path) for one in given for path in ([one] if isinstance(one, str) else one)]
