"""One run from files to a file, as a command or one scene of a batch asks for it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from propagate.conventions.spec import FileSpec, split_keys
from propagate.errors import PropagateError
from propagate.formats.file_set import paths_of
from propagate.formats.identity import Identity
from propagate.formats.variable import attrs_of_option
from propagate.job.names import Names, Step, as_formula, find_call
from propagate.job.planner import Extras, make_plan
from propagate.memory import remembered
from propagate.ops.opening import Opening, TargetGrid, require_method
from propagate.ops.operands import parse_operand
from propagate.parameters import table_format
from propagate.paths import locate, real_path
from propagate.patterns import is_pattern
from propagate.raster.frame import Frame
from propagate.workflows.declarations import argument_kinds
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places
from propagate.workflows.save import Save, prepare_save

if TYPE_CHECKING:
    from propagate.formats.points import Points
    from propagate.ops.area.cut import Area
    from propagate.ops.fit.fitting import Fit
    from propagate.ops.reduce.reduction import Reduction

__all__ = ["Request", "Step", "input_paths"]


@dataclass(frozen=True, repr=False)
class Request:
    """A model with its operands and options, before any file is opened."""

    model: str
    arguments: Mapping[str, object]
    """The model's operands and options."""
    options: RunOptions
    formula: str | None = None
    """For the model `calc`."""
    base: str = ""
    """Where relative paths start."""
    steps: Mapping[str, Step] = field(default_factory=dict)
    """A job file's further models, by the names under which formulas use them."""

    @cached_property
    def names(self) -> Names:
        lets = self.options.let or {}
        if self._points is None:
            return Names(lets, self.steps)
        from propagate.ops.sampling.sampling import columns_of

        steps = self._main_step, *self.steps.values()
        operand_names = (
            x
            for step in steps
            for x, value in step.arguments.items()
            if as_formula(value) != (x, [])
        )
        taken = {*lets, *self.steps, *operand_names}
        columns = {name: x for name, x in columns_of(self._points).items() if name not in taken}
        values = (
            self.options.observed,
            *lets.values(),
            *(value for step in steps for value in step.arguments.values()),
        )
        formulas = [written.formula for value in values if (written := as_formula(value))]
        formulas += [step.formula or "" for step in steps]
        for name in set(re.findall(r"\w++(?!\()", " ".join(map(str, formulas)))) - taken:
            self._points.require_numbers(name)
        return Names({**lets, **columns}, self.steps, frozenset(columns))

    @cached_property
    def _points(self) -> Points | None:
        if not self.options.at:
            return None
        from propagate.formats.points import Points

        given = self.options.at, self.base
        return remembered(("at", *given), lambda: Points.open(*given))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle only the fields, and not the tables that it has read."""
        return Request, tuple(getattr(self, declared.name) for declared in fields(self))

    @property
    def _main_step(self) -> Step:
        return Step(self.model, self.arguments, self.formula)

    def check(self) -> None:
        """Raise for any mistake that can be found without opening a raster."""
        if self._fit is not None:
            self._fit.require_valid()
        if not self.options.coefficients:  # they complete the calls, and may not be written yet
            self._require_valid_calls()
        if self.options.resampling:
            require_method(self.options.resampling)
        if self._reduction is not None:
            self._reduction.require_valid()
        if self.options.bounds is not None:
            from propagate.ops.area.cut import parse_bounds

            parse_bounds(self.options.bounds)
        self._require_units_only_of_calc()
        attrs_of_option(self.options.attributes)
        Places.of(self.options, self.base)

    def _require_valid_calls(self) -> None:
        for name, step in {"": self._main_step, **self.steps}.items():
            is_main = not name
            try:
                masks = self.mask_operands if is_main else ()
                model, arguments, _ = find_call(
                    step.model, step.formula, step.arguments, self.names, masks
                )
                model.bind(arguments)
            except PropagateError as error:
                raise PropagateError(str(error) if is_main else f"step {name}: {error}") from error

    def _require_units_only_of_calc(self) -> None:
        if self.options.units is not None and self.model != "calc":
            raise PropagateError(f"`units` is for calc; {self.model} knows those of its result.")

    def prepare(self, job: str | None = None, narrows_patterns: bool = True) -> Save:
        """Open the inputs and check the call. `job` is the path of the job file that asks."""
        if not (options := self.options).coefficients:
            return self._prepare(job, narrows_patterns, options.sigma or None, {})
        from propagate.formats.table.coefficients import Coefficients
        from propagate.workflows.coefficients import with_coefficients

        path = locate(options.coefficients, self.base)
        if real_path(path) in map(real_path, self.output_paths()):
            raise PropagateError(f"{options.coefficients} is an input. Choose another output.")
        fit = Coefficients.open(path)
        steps = {"": self._main_step, **self.steps}
        steps, lets, used = with_coefficients(fit, steps, options.let or {}, options.observed)
        arguments = steps.pop("").arguments
        request = replace(
            self, arguments=arguments, steps=steps, options=replace(options, let=lets)
        )
        sigmas = {**{used[name]: fit.errors[name] for name in used}, **(options.sigma or {})}
        correlations = {
            (used[a], used[b]): x for (a, b), x in fit.correlations.items() if {a, b} <= {*used}
        }
        save = request._prepare(
            job, narrows_patterns, sigmas if self._has_sigma else None, correlations
        )
        unused = ", ".join(name for name in fit.values if name not in used)
        warning = (
            f"the job has nothing that is called {unused}, so that part of the fit is not used."
        )
        return replace(save, warnings=(warning,)) if unused else save

    @property
    def _has_sigma(self) -> bool:
        """Coefficients give a table its column of errors unasked, if those can be carried to it."""
        options, reduction = self.options, self._reduction
        if options.sigma or options.sigma_output:
            return True
        is_linear = reduction is None or reduction.has_a_linear_statistic
        return bool(is_linear and table_format(os.fspath(options.output)) and not options.free)

    def _prepare(
        self,
        job: str | None,
        narrows_patterns: bool,
        sigmas: Mapping[str, object] | None,
        correlations: Mapping[tuple[str, str], float],
    ) -> Save:
        options = self.options
        model, arguments, names = find_call(
            self.model, self.formula, self.arguments, self.names, self.mask_operands, options.units
        )
        if options.crs is not None and _cloud_paths_of(self._main_step):
            raise PropagateError(
                "a cloud is gridded in its own CRS. To say what that is, use `cloud_crs`; for "
                "another, resample the result."
            )
        area = None
        if any(given is not None for given in (options.bounds, options.bounds_crs, options.aoi)):
            from propagate.ops.area.cut import Area

            area = Area.of(options.bounds, options.bounds_crs, options.aoi, self.base)
        target, also_read = self._target_grid(area)
        is_float64 = Places.of(options, self.base).targets[0].dtype == "float64"
        opening = Opening(
            self.base,
            target,
            options.resampling or "nearest",
            dtype="float64" if is_float64 else None,
            narrows_patterns=narrows_patterns,
        )
        reduction = self._reduction
        if reduction is not None and options.zones:
            from propagate.formats.zones import Zones

            given = options.zones, self.base
            reduction = reduction._replace(
                zones=remembered(("zones", *given), lambda: Zones.open(*given))
            )
        extras = Extras(*self._masks(), area, reduction, self._fit, correlations)
        plan = make_plan(
            model, arguments, options.backend, opening, names=names, sigmas=sigmas, extras=extras
        )
        if self._fit is not None:
            from propagate.workflows.fits import prepare_fit

            return prepare_fit(plan, options, self.base, job, also_read)
        count = len(reduction.statistics) if reduction else 1
        return prepare_save(
            plan, options, self.base, job, also_read, sigmas=len(plan.results) - count
        )

    def _target_grid(self, area: Area | None) -> tuple[TargetGrid | None, list[Identity]]:
        """The grid that the options ask for, if any, and the `like` files that were read for it."""
        options = self.options
        if self._points is not None:
            if _cloud_paths_of(self._main_step):
                raise PropagateError("grid the cloud first, and then use `at` on that raster.")
            identity = self._points.features.identity
            return TargetGrid.of(self._points), [identity] if identity else []
        if not options.has_target_grid:
            return None, []
        from propagate.ops.regrid.target_grid import find_target, frames_of_file, frames_of_like

        like, also_read = frames_of_like(options.like, self.base) if options.like else (None, [])

        def operands() -> list[tuple[str, list[Frame]]]:
            return [frames_of_file(spec)[0] for spec in self._file_specs(with_masks=False)]

        return find_target(like, operands, options.crs, options.res, area), also_read

    def _masks(self) -> tuple[dict[str, list[object]], list[object]]:
        """The option `mask`, parted into each operand's masks, by its name, and the result's."""
        given = self.options.mask or ()
        if isinstance(given, Mapping):
            lists = {
                name: masks if isinstance(masks, list) else [masks] for name, masks in given.items()
            }
            given = [f"{name}={mask}" for name, values in lists.items() for mask in values]
        of_operands: dict[str, list[object]] = {}
        of_result: list[object] = []
        for text in [given] if isinstance(given, str) else map(str, given):
            name, _, operand = text.partition("=")
            name = name.strip().replace("-", "_")
            if operand and not self._is_existing_file(text) and name.isidentifier():
                of_operands.setdefault(name, []).append(operand.strip())
            else:
                of_result.append(text)
        return of_operands, of_result

    def _is_existing_file(self, operand: str) -> bool:
        """A file's name may have an = in it, and so look like NAME=OPERAND."""
        path, _ = split_keys(operand, self.base)
        return os.path.exists(locate(path, self.base))

    @property
    def mask_operands(self) -> list[object]:
        """The operands that no model takes: masks, weights and observations."""
        (of_operands, of_result), reduction = self._masks(), self._reduction
        weights = [reduction.weights] if reduction and reduction.has_user_weights else []
        masks = [*of_result, *(mask for masks in of_operands.values() for mask in masks)]
        return [*masks, *weights, *filter(None, [self.options.observed])]

    @cached_property
    def _fit(self) -> Fit | None:
        if not (options := self.options).free:
            return None
        from propagate.ops.fit.fitting import Fit, parse_free

        over = options.over or ("all" if options.at else None)
        loss, starts = options.loss or "linear", options.starts or 1
        return Fit(parse_free(options.free), over, loss, starts, options.observed)

    @property
    def _reduction(self) -> Reduction | None:
        options = self.options
        if options.reduce is None:
            return None
        from propagate.ops.reduce.reduction import Reduction

        min_count = 1 if options.min_count is None else options.min_count
        names = options.reduce
        statistics = names if isinstance(names, str) else ",".join(map(str, names))
        return Reduction(
            statistics, options.over, options.by, min_count, options.weights, options.per
        )

    def output_paths(self) -> list[str]:
        return Places.of(self.options, self.base).paths

    def input_patterns(self) -> list[str]:
        paths = (path for spec in self.input_specs() for path in (spec.path, *spec.other_paths))
        return list(filter(is_pattern, paths))

    def input_specs(self) -> list[FileSpec]:
        steps = self._main_step, *self.steps.values()
        clouds = [path for step in steps for path in _cloud_paths_of(step)]
        return [
            *(FileSpec(locate(cloud, self.base)) for cloud in clouds),
            *self._file_specs(with_masks=True),
        ]

    def _file_specs(self, with_masks: bool) -> list[FileSpec]:
        """The rasters among the operands, sigmas, names, steps, masks and `like`."""
        specs = []
        sigmas = self.options.sigma or {}
        for value in (
            self.options.observed,
            *_operands_of(self._main_step),
            *sigmas.values(),
            *(self.options.let or {}).values(),
            *(operand for step in self.steps.values() for operand in _operands_of(step)),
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


def input_paths(requests: Iterable[Request]) -> list[str]:
    """The files that the operands name, with links resolved. None is opened."""
    specs: dict[tuple[str, ...], FileSpec] = {}
    paths = []
    for request in requests:
        options = request.options
        specs |= {(spec.path, *spec.other_paths): spec for spec in request.input_specs()}
        for vectors in filter(None, (options.aoi, options.zones, options.at, options.coefficients)):
            from propagate.formats.features import path_and_keys

            paths.append(path_and_keys(vectors, request.base)[0])
    for spec in specs.values():
        with contextlib.suppress(PropagateError):  # the run itself will say so
            paths += [match.path for match in paths_of(spec)]
    return list(map(real_path, dict.fromkeys(paths)))


def _arguments_of(step: Step, kind: str) -> list[Any]:
    kinds = argument_kinds(step.model, step.arguments)
    return [value for name, value in step.arguments.items() if kinds[name] == kind]


def _operands_of(step: Step) -> list[object]:
    """A step's arguments without its options, whose words would be taken for names of files."""
    return _arguments_of(step, "operand")


def _cloud_paths_of(step: Step) -> list[str]:
    """The paths of the point clouds that a step reads."""
    given = _arguments_of(step, "paths")
    return [str(path) for paths in given for path in ([paths] if isinstance(paths, str) else paths)]
