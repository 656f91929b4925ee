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
from propagate.paths import locate
from propagate.sources.files import open_grid
from propagate.sources.identity import Identity
from propagate.sources.spec import FileSpec, file_spec, split_keys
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
            from propagate.stages.regrid import require_method

            require_method(self.options.resampling)
        Places.of(self.options, self.base)

    def prepare(self, job: str | None = None) -> Save:
        """Open the inputs and check the call. `job` is the path of the job file that asks."""
        options = self.options
        model, arguments, names = find_call(self.model, self.formula, self.arguments, self.names)
        opening = Opening(self.base)
        also_read: list[Identity] = []
        if options.like:
            path, keys = split_keys(options.like, self.base)
            grid, also_read = open_grid(file_spec(locate(path, self.base), keys))
            opening = Opening(self.base, grid, options.resampling or "nearest")
        backend, sigmas = options.backend, options.sigma or None
        if backend == "auto" and Places.of(options, self.base).targets[0].dtype == "float64":
            backend = "reference"
        plan = make_plan(model, arguments, backend, opening, names=names, sigmas=sigmas)
        return prepare_save(plan, options, self.base, job, also_read)

    def output_paths(self) -> list[str]:
        return Places.of(self.options, self.base).paths

    def input_paths(self) -> list[str]:
        """The files that the operands name, with links resolved. None is opened."""
        paths = []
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
                    paths.append(os.path.realpath(operand.path))
        return paths
