"""One run from files to a file, as a command or one scene of a batch asks for it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from propagate.errors import PropagateError
from propagate.models.lookup import find_call
from propagate.models.names import Names, Step, as_formula
from propagate.models.operands import Opening, parse_operand
from propagate.models.planner import make_plan
from propagate.models.target_grid import target_around, target_like
from propagate.paths import locate
from propagate.sources.files import open_for_grid
from propagate.sources.identity import Identity
from propagate.sources.spec import FileSpec, file_spec, split_keys
from propagate.stages.regrid.target import TargetGrid, require_method
from propagate.workflows.options import RunOptions
from propagate.workflows.save import Places, Save, prepare_save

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
                    step.model, step.formula, step.arguments, self.names
                )
                model.bind(arguments)
            except PropagateError as error:
                raise PropagateError(f"step {name}: {error}" if name else str(error)) from error
        if self.options.resampling:
            require_method(self.options.resampling)
        Places.of(self.options, self.base)

    def prepare(self, job: str | None = None) -> Save:
        """Open the inputs and check the call. `job` is the path of the job file that asks."""
        options = self.options
        model, arguments, names = find_call(self.model, self.formula, self.arguments, self.names)
        target, also_read = self._target_grid()
        opening = Opening(self.base, target, options.resampling or "nearest")
        backend, sigmas = options.backend, options.sigma or None
        if backend == "auto" and Places.of(options, self.base).targets[0].dtype == "float64":
            backend = "reference"
        plan = make_plan(model, arguments, backend, opening, names=names, sigmas=sigmas)
        return prepare_save(plan, options, self.base, job, also_read)

    def _target_grid(self) -> tuple[TargetGrid | None, list[Identity]]:
        """Also what it was read from, if that is no operand."""
        options = self.options
        if not options.has_target_grid:
            return None, []
        if options.like:
            path, keys = split_keys(options.like, self.base)
            fields = [open_for_grid(file_spec(locate(path, self.base), keys))]
        else:
            fields = list(map(open_for_grid, self._files()))
        if options.crs is None and options.res is None:
            target = target_like(fields[0].frame, fields[0].name)
        else:
            target = target_around(
                [(one.name, one.frame) for one in fields], options.crs, options.res
            )
        return target, fields[0].identities() if options.like else []

    def output_paths(self) -> list[str]:
        return Places.of(self.options, self.base).paths

    def input_paths(self) -> list[str]:
        """The files that the operands name, with links resolved. None is opened."""
        return [os.path.realpath(spec.path) for spec in self._files()]

    def _files(self) -> list[FileSpec]:
        specs = []
        sigmas = self.options.sigma or {}
        for value in (
            *self.arguments.values(),
            *sigmas.values(),
            *self.names.operands(),
            self.options.like,
        ):
            if as_formula(value, self.base):
                continue
            with contextlib.suppress(PropagateError):  # the run itself will say so
                operand = parse_operand(value, self.base) if isinstance(value, str) else None
                if isinstance(operand, FileSpec):
                    specs.append(operand)
        return specs
