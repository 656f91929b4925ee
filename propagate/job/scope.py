"""Resolve a call's operands, where some are formulas of the others, of names or of steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from propagate.conventions.spec import NO_KEYS, Constant, FileSpec, file_spec
from propagate.engine.stage import MAX_DEPTH, Input, Stage
from propagate.errors import GridError, NoTargetError, PropagateError, unknown
from propagate.formats.file_set import FileSet, narrowed, open_file_set
from propagate.job.names import Names, as_formula, find_call
from propagate.ops.dates import within_period
from propagate.ops.formula.apply import apply_model
from propagate.ops.mask import Mask, are_bands_of_one_set, by_other_band, mask_name
from propagate.ops.opening import Opening
from propagate.ops.operands import as_written, stated
from propagate.ops.preparation import as_mask, dates_of, opened, prepared, resolve
from propagate.raster.dates import TimeAxis
from propagate.units import ratio

if TYPE_CHECKING:
    from propagate.formats.points import Points


class _NameError(PropagateError):
    """An error about the names as a whole, which gets no operand's name in front of it."""


class Scope:
    """The operands of one model. Each is resolved once, however many formulas use it."""

    def __init__(
        self,
        operands: Mapping[str, object],
        names: Names,
        opening: Opening,
        outer: Scope | None = None,
        masks: Mapping[str, Sequence[object]] | None = None,
    ) -> None:
        """A step's scope has an `outer` one, which resolves the names that the step lacks."""
        self._operands, self._names, self._opening, self._outer = operands, names, opening, outer
        self._masks = masks or {}
        """The masks of each operand, name or step."""
        self._on_job_grid: Scope | None = None
        """In a scope from `_on_own_grids`: the one it was made from, which has the target grid."""
        self._with_target: Scope | None = None
        """In a scope from `_without_target`: the nearest that it came from that has a target."""
        self._resolved: dict[tuple[str, str], Input] = {}
        self._resolving: list[tuple[int, str, str]] = outer._resolving if outer else []
        """The scope, kind and name of all that is being resolved now, to find cycles."""
        self._open_steps: list[Scope] = []
        """The scopes of the steps that it is resolving now."""
        self._used: set[str] = outer._used if outer else set()
        if twice := names.lets.keys() & names.steps.keys():
            raise PropagateError(f"{min(twice)} is both a name and a step. Rename one of them.")

    def operand(self, name: str) -> Input:
        return self._once("operand", name, lambda: self.resolve(self._operands[name], name, name))

    def resolve(self, value: object, asker: str | None = None, name: str = "") -> Input:
        """A value, which may be a formula, as a constant or a stage under the masks for `name`.

        `asker` is the operand whose value this is. In its formula, its own name means a name or
        step that is called so too.
        """
        written = as_formula(value, self._opening.base)
        if written is None:
            value = as_written(value, self._opening.base)
            if isinstance(value, FileSpec):
                return self._of_files(value, name)
            resolved = resolve(value, self._opening)
            return self._prepared(resolved, NO_KEYS, name) if name in self._masks else resolved
        keys = file_spec(f"={written.formula}", written.keys)
        # With a method or a mask of its own, it is computed first and resampled afterwards.
        is_resampled_last = (
            keys.resampling
            or (name in self._masks and written.formula.isidentifier())
            or ((keys.match or keys.time) and self._dates_of_rows)
        )
        scope = self._on_own_grids if is_resampled_last else self
        try:
            resolved = scope._formula(written.formula, keys, asker)
        except GridError as error:
            if scope is self:
                raise
            raise PropagateError(
                f"{error.difference}\nWith resampling= of its own, a formula is computed on its "
                "operands' grid, so they must share one."
            ) from None
        if isinstance(resolved, Stage):
            resolved = within_period(resolved, keys.time, keys.name)
        opening = self._opening if is_resampled_last else replace(self._opening, like=None)
        return self._prepared(resolved, keys, name, opening)

    def _of_files(self, spec: FileSpec, name: str) -> Stage:
        if spec.match:
            spec = self._narrowed(spec, self.dates())
        source = opened(spec)
        masks = self._masks_of(name, source)
        if isinstance(source, FileSet) and name:
            masks += self._masks_by_other_bands(spec, name, source)
        return prepared(source, spec, self._opening, masks, self.dates)

    def _narrowed(self, spec: FileSpec, wanted: TimeAxis | None) -> FileSpec:
        return narrowed(spec, wanted) if wanted and self._opening.narrows_patterns else spec

    def _masks_by_other_bands(self, spec: FileSpec, name: str, files: FileSet) -> list[Mask]:
        """Masks by which, where files overlap, a pixel comes from the first with all its bands."""
        from propagate.ops.mosaic.joining import files_overlap

        base, masks = self._opening.base, []
        siblings = {
            sibling: keys
            for sibling, value in {**self._names.lets, **self._operands}.items()
            if sibling != name
            and as_formula(value, base) is None
            and isinstance(keys := as_written(value, base), FileSpec)
            and are_bands_of_one_set(spec, keys)
            and keys.fill is None
        }
        if not (siblings and files_overlap(files)):
            return []
        for sibling, keys in siblings.items():
            bands = open_file_set(self._narrowed(keys, self.dates()) if keys.match else keys)
            sibling_masks = self._masks_of(sibling, bands, only_patterns=True)
            masks += by_other_band(sibling, files, bands, sibling_masks)
        return masks

    def _masks_of(
        self, name: str, source: Input | FileSet, only_patterns: bool = False
    ) -> list[Mask]:
        return [
            self._mask(name, number, value, source)
            for number, value in enumerate(self._masks.get(name, ()))
            if not (only_patterns and as_formula(value, self._opening.base))
        ]

    def _prepared(
        self, source: Input, keys: FileSpec, name: str, opening: Opening | None = None
    ) -> Input:
        masks = self._masks_of(name, source)
        if not isinstance(source, Constant):
            return prepared(source, keys, opening or self._opening, masks, self.dates)
        if masks or keys.time or keys.match:
            raise PropagateError("a number has no pixels or dates to mask, select or match.")
        return source

    def _mask(self, operand: str, number: int, value: object, source: Input | FileSet) -> Mask:
        name, scope = mask_name(number), self._without_masks_of(operand)
        try:
            if (written := as_formula(value, self._opening.base)) is not None:
                keys = file_spec(f"={written.formula}", written.keys)
                condition = scope._formula(written.formula, keys, None)
            elif isinstance(keys := as_written(value, self._opening.base), FileSpec):
                return as_mask(name, opened(self._narrowed(keys, dates_of(source))), keys)
            else:
                condition, keys = resolve(value, self._opening), NO_KEYS
        except PropagateError as error:
            raise PropagateError(f"{name}: {error}") from error
        if isinstance(condition, Constant):
            raise PropagateError(f"{name} is a number, and must be a raster or a condition.")
        return as_mask(name, within_period(condition, keys.time, name), keys)

    def result_mask(self, value: object, name: str, dates: TimeAxis | None) -> Input:
        """A mask for the result. It is resampled by nearest, unless it names another method."""
        written = as_formula(value, self._opening.base)
        keys = as_written(value, self._opening.base) if written is None else None
        if isinstance(keys, FileSpec):
            method = keys.resampling or ("nearest" if self._opening.like else None)
            value = replace(keys if keys.match else self._narrowed(keys, dates), resampling=method)
        return self._once("mask", name, lambda: self.resolve(value))

    def dates(self) -> TimeAxis | None:
        """The dates for `match`: those of the first operand, name or step that has its own."""
        if self._dates_of_rows:
            return self._dates_of_rows
        # A name with `match` that a step uses may have only that step's dates to go by.
        axes = self._own_dates() or [x for step in self._open_steps for x in step._own_dates()]
        if not axes and self._outer is not None:
            return self._outer.dates()
        return min(axes, key=lambda axis: axis.dim is None, default=None)

    def _own_dates(self) -> list[TimeAxis]:
        values = {**self._names.lets, **self._operands} if self._outer is None else self._operands
        names = [*self._operands, *(self._names.defined if self._outer is None else ())]
        busy = {name for _, _, name in self._resolving}
        axes = []
        for name in dict.fromkeys(names):
            if name in busy or (name in values and not self._may_give_dates(values[name])):
                continue
            if axis := self._dates_of(name):
                axes.append(axis)
        return axes

    def _dates_of(self, name: str) -> TimeAxis | None:
        """An operand with `resampling=` gives its dates also to those that have no target."""
        try:
            return dates_of(self.operand(name) if name in self._operands else self.named(name))
        except NoTargetError:
            if self._with_target is None or self._with_target._dates_of_rows:
                raise
        return self._with_target._dates_of(name)

    @property
    def _dates_of_rows(self) -> TimeAxis | None:
        return self._opening.like.dates if self._opening.like else None

    @property
    def _points(self) -> Points | None:
        return self._opening.like.points if self._opening.like else None

    def _may_give_dates(self, value: object) -> bool:
        """False for a formula or a file with `match`, which take their dates from others."""
        if as_formula(value, self._opening.base) is not None:
            return False
        return getattr(as_written(value, self._opening.base), "match", None) is None

    def _formula(self, formula: str, keys: FileSpec, asker: str | None) -> Input:
        from propagate.ops.formula.expression import names_used
        from propagate.ops.formula.keys import with_keys
        from propagate.ops.formula.user import calc_model, require_numbers_in_unit

        used = names_used(formula, self._known())
        inputs = {name: self.named(name, asker) for name in used}
        if used == [formula]:
            computed = inputs[formula]
        else:
            result_units = keys.units if (keys.scale, keys.offset) == (None, None) else None
            require_numbers_in_unit(
                formula, [stated(*named) for named in inputs.items()], result_units
            )
            model = calc_model(formula, used, as_operand=True)
            (computed,) = apply_model(model, inputs, {}, self._opening)
        label = stated(formula, computed)
        is_relabelled = keys.units and label.text and label.by_user and not keys.changes_values
        if is_relabelled and ratio(label.text or "", keys.units or "") not in (None, 1):
            raise PropagateError(
                f"{label.name} is in {label.text}, and units={keys.units} converts nothing."
            )
        return with_keys(computed, keys, self._opening)

    def named(self, name: str, asker: str | None = None) -> Input:
        """What a name in a formula stands for: an operand, a name from `let`, or a step."""
        if name in self._operands and (name != asker or name not in self._defined()):
            is_also_defined = self._outer is None and name in self._names.defined
            if is_also_defined and as_formula(self._operands[name]) != (name, []):
                raise _NameError(f"{name} is both an operand and a name. Rename one of them.")
            return self.operand(name)
        if self._outer is not None:
            return self._outer.named(name, name if name in self._names.defined else None)
        self._used.add(name)
        if name in self._names.lets:
            return self._once("let", name, lambda: self.resolve(self._names.lets[name], None, name))
        if name in self._names.steps:
            return self._once("step", name, lambda: self._step(name))
        problem = unknown("name", name, [known for known in self._known() if known != asker])
        raise PropagateError(f"{problem} Give it a value with `let`, as in {name}=FILE.")

    def require_all_used(self) -> None:
        if strangers := self._masks.keys() - self._known():
            raise unknown("operand to mask", min(strangers), self._known())
        accepted = self._used | self._names.optional
        if unused := [name for name in self._names.defined if name not in accepted]:
            raise PropagateError(f"no formula uses {', '.join(unused)}. Use it or leave it out.")

    def _defined(self) -> list[str]:
        return self._names.defined if self._outer is None else self._outer._known()

    def _known(self) -> list[str]:
        return list(dict.fromkeys([*self._operands, *self._defined()]))

    @cached_property
    def _on_own_grids(self) -> Scope:
        """This scope with no target grid, so that each operand stays on its own."""
        if self._opening.like is None:
            return self
        scope = self._without_target(self._masks)
        scope._on_job_grid = self
        return scope

    def _without_masks_of(self, name: str) -> Scope:
        """This scope with no target grid and no masks for `name`.

        A mask may be a condition on the very operand that it masks.
        """
        if name not in self._masks:
            return self._on_own_grids
        return self._without_target({key: self._masks[key] for key in self._masks if key != name})

    def _without_target(self, masks: Mapping[str, Sequence[object]]) -> Scope:
        outer = self._outer and self._outer._on_own_grids
        scope = Scope(self._operands, self._names, replace(self._opening, like=None), outer, masks)
        scope._resolving, scope._used = self._resolving, self._used
        scope._with_target = self if self._opening.like else self._with_target
        return scope

    def _step(self, name: str) -> Input:
        """A step's result. It is computed on its own inputs' grid, and then put on the job's.

        Its inputs are resampled instead at points, or if any of them has `resampling=`. That key
        may lie behind formulas, names and other steps, so only resolving them shows it.
        """
        step, opening = self._names.steps[name], self._opening
        model, arguments, names = find_call(step.model, step.formula, step.arguments, self._names)
        operands, options = model.bind(arguments)
        if name in self._masks or (opening.like and not (self._points and operands)):
            try:
                result = self._without_masks_of(name).named(name, asker=name)
                return self._prepared(result, NO_KEYS, name)
            except NoTargetError:
                if opening.like is None:
                    raise
        helpers = {key: value for key, value in names.lets.items() if key not in self._names.lets}
        scope = Scope({**operands, **helpers}, self._names, opening, self)
        self._open_steps.append(scope)
        try:
            inputs = {key: scope.operand(key) for key in operands}
        finally:
            self._open_steps.pop()
        (stage,) = apply_model(model, inputs, options, opening)
        return self._prepared(stage, NO_KEYS, name) if name in self._masks else stage

    def _once(self, kind: str, name: str, make: Callable[[], Input]) -> Input:
        """What `make` gives, which is kept for the next time that this name is asked for."""
        if (kind, name) not in self._resolved:
            with self._within(kind, name):
                self._resolved[kind, name] = make()
        resolved, job = self._resolved[kind, name], self._on_job_grid
        if job is not None and kind != "step" and not job._would_resample(resolved):
            # Both then use one stage, so that a sigma finds the name in both.
            return job._resolved.setdefault((kind, name), resolved)
        return resolved

    def _would_resample(self, operand: Input) -> bool:
        like = self._opening.like
        if not isinstance(operand, Stage) or operand.is_bare or like is None:
            return False
        if like.points is not None:
            return operand.frame.dims[-1:] != like.dims
        return operand.frame.grid is None or not operand.frame.grid.is_same(like.grid)

    @contextmanager
    def _within(self, kind: str, name: str) -> Iterator[None]:
        """While a name is resolved: refuse a cycle, and put the name in front of any error."""
        place = id(self), kind, name
        if place in self._resolving:
            circle = [link for _, _, link in self._resolving[self._resolving.index(place) :]]
            path = " -> ".join(link for link, _ in itertools.groupby(circle))
            raise _NameError(f"{name} depends on itself, in a cycle: {path} -> {name}.")
        if len(self._resolving) > 2 * MAX_DEPTH:
            raise _NameError(f"names are nested too deeply, at {name}.")
        self._resolving.append(place)
        try:
            yield
        except _NameError:
            raise
        except GridError as error:
            raise GridError(f"{name}: {error.difference.removeprefix(f'{name}: ')}") from error
        except PropagateError as error:
            message = str(error).removeprefix(f"{name}: ")
            kind_of_error = NoTargetError if isinstance(error, NoTargetError) else PropagateError
            raise kind_of_error(f"{name}: {message}") from error
        finally:
            self._resolving.pop()
