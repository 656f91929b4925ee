"""One run from files to a file, as a command or one scene of a batch asks for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from propagate.engine import chunks
from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.run import VERIFY_MODES
from propagate.errors import PropagateError, unknown
from propagate.models.declaration import BACKENDS, Model
from propagate.models.operands import Opening
from propagate.models.planner import make_plan
from propagate.output.side_files import Companions
from propagate.output.target import Target, require_not_input
from propagate.provenance.replay import find_model
from propagate.raster.window import window_count
from propagate.report import Report
from propagate.sources.files import grid_of
from propagate.sources.paths import locate
from propagate.sources.spec import file_spec, split_keys
from propagate.workflows import save as saving


@dataclass(frozen=True, repr=False)
class Request:
    """The fields are the command's options and the job file's keys."""

    model: str
    arguments: Mapping[str, Any]
    output: str
    formula: str | None = None
    base: str = ""
    """Where relative paths start."""
    overwrite: bool = False
    format: str | None = None
    co: Any = None
    dtype: str | None = None
    output_range: Any = None
    like: str | None = None
    resampling: str | None = None
    backend: str = "auto"
    verify: str = "sample"
    sigma: Mapping[str, Any] = field(default_factory=dict)
    sigma_output: str | None = None
    report: str | None = None
    quicklook: str | None = None

    def check(self) -> Model:
        """All that can be checked without opening a file."""
        model = find_model(self.model, self.formula, self.arguments)
        model.bind(self.arguments)
        for name, known in (("backend", BACKENDS), ("verify", VERIFY_MODES)):
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), known)
        if bool(self.sigma) != bool(self.sigma_output):
            raise PropagateError("--sigma and --sigma-output go together; give both.")
        if self.resampling and not self.like:
            raise PropagateError("--resampling needs --like, to say which grid to resample to.")
        if self.resampling:
            from propagate.stages.regrid import require_method

            require_method(self.resampling)
        self.targets()
        return model

    def targets(self) -> list[Target]:
        path = locate(self.output, self.base)
        first = Target.of(path, self.format, self.dtype, self.output_range, self.co, self.overwrite)
        if not self.sigma_output:
            return [first]
        # The range that suits the result would not suit its error, so that is never packed.
        dtype = "float64" if first.dtype == "float64" else None
        path = locate(self.sigma_output, self.base)
        return [first, Target.of(path, self.format, dtype, None, self.co, self.overwrite)]

    def companions(self) -> Companions:
        return Companions(
            *(path and locate(path, self.base) for path in (self.report, self.quicklook))
        )

    def plan(self) -> Plan:
        model, opening = self.check(), Opening(self.base)
        if self.like:
            path, keys = split_keys(self.like, self.base)
            like = file_spec(locate(path, self.base), keys)
            opening = Opening(self.base, grid_of(like), self.resampling or "nearest")
            for target in self.targets():
                require_not_input(target.path, [like.path])
        return make_plan(model, self.arguments, self.backend, opening, sigmas=self.sigma or None)


def _checked(request: Request) -> tuple[Plan, list[Target]]:
    plan, targets = request.plan(), request.targets()
    saving.require_free(plan, targets)
    taken = [*saving.input_files(plan), *(target.path for target in targets)]
    request.companions().require_free(taken, request.overwrite)
    return plan, targets


def run_scene(request: Request, execution: Execution) -> Report:
    plan, targets = _checked(request)
    return request.companions().after(
        lambda: saving.save_plan(plan, targets, request.verify, execution), targets[0].path
    )


def describe_scene(request: Request, side: int | None) -> list[tuple[str, str]]:
    """What `run_scene` would do, as rows of a name and a text."""
    plan, targets = _checked(request)
    plan, layers = saving.prepare(plan, targets)
    chunk = chunks.chunk_shape(plan, side)
    size = " × ".join(f"{dim} {length:,}" for dim, length in plan.result.sizes.items())
    return [
        *plan.descriptions().items(),
        ("result", f"{size}, {math.prod(plan.result.shape):,} pixels"),
        ("grid", str(plan.result.grid or "none")),
        ("chunks", f"{window_count(plan.frame.shape, chunk):,} of {' × '.join(map(str, chunk))}"),
        ("back end", plan.backend),
        ("verification", request.verify),
        *(
            ("would write", f"{target.name}: {layer.long_name}, {target.format}, {target.dtype}")
            for target, layer in zip(targets, layers, strict=True)
        ),
        *(("warning", text) for text in plan.warnings),
    ]
