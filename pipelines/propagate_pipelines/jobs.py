"""Read a job file, and check it before anything runs."""

from __future__ import annotations

import contextlib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from propagate.errors import PropagateError, unknown
from propagate.memory import Memory, remembering
from propagate.parameters import VALUE_KINDS
from propagate.paths import PathLike, locate, real_path, split_folder, within
from propagate.tables import MAY_BE_MISSING
from propagate.workflows.declarations import argument_kinds, parameters_of
from propagate.workflows.job_checks import has_all_inputs, require_operand
from propagate.workflows.options import RUN_OPTIONS, RunOptions
from propagate.workflows.request import Request, Step, input_paths
from propagate.workflows.scenes import written_by
from propagate_pipelines import placeholders
from propagate_pipelines.placeholders import Fills
from propagate_pipelines.scene_table import read_local_text, read_scenes
from propagate_pipelines.scenes import Scene, by_date, require_no_clash

Table = dict[str, Any]
KeyTypes = Mapping[str, str]
"""The kind of parameter that each key is, as `VALUE_KINDS` names it."""

_OPTION_TYPES = {
    name: option.kind
    for name, option in RUN_OPTIONS.items()
    if option.in_job_files and option.group != "fit"
}
_FIT_KEYS = {name: x.kind for name, x in RUN_OPTIONS.items() if x.group == "fit" or name == "over"}
_TOP_LEVEL = {
    **dict.fromkeys(
        ("model", "output", "scenes", "formula", "sigma_output", "coefficients"), "text"
    ),
    **dict.fromkeys(("inputs", "options", "sigma", "let", "steps", "fit"), "table"),
    "mask": "texts",
}
_OPTIONS_THAT_NAME_FILES = ("like", "aoi", "weights", "zones", "at", "coefficients")
_STEP_KEYS = {key: _TOP_LEVEL[key] for key in ("model", "formula", "inputs", "options")}


@dataclass(frozen=True)
class Job:
    path: str
    scenes: list[Scene]
    files: list[str]
    """Every file that the job reads or writes."""


def load_job(path: PathLike) -> Job:
    path = locate(os.fspath(path))
    text = read_local_text(path)
    try:
        with remembering(Memory()):
            return _job(tomllib.loads(text), path)
    except tomllib.TOMLDecodeError as error:
        raise PropagateError(
            f"{path} is not valid TOML: {error}. Put texts in straight quotes, write paths with / "
            "and decimals with a point."
        ) from None
    except PropagateError as error:
        raise PropagateError(f"{path}: {error}") from error


def first_request(path: PathLike) -> Request:
    return load_job(path).scenes[0].request


def _checked_keys(table: Table, what: str, known: KeyTypes) -> Table:
    """The table with its keys in their usual spelling. Raises for an unknown key or type."""
    checked: Table = {}
    for as_written, value in table.items():
        key = as_written.strip().lower().replace("-", "_")
        if key not in known:
            raise unknown(what, as_written, known)
        if key in checked:
            raise PropagateError(f"{key} is given twice.")
        if not isinstance(value, (kind := VALUE_KINDS[known[key]]).in_toml):
            raise PropagateError(f"{key} must be {kind.described}, not {value!r}.")
        checked[key] = value
    return checked


def _merged(*tables: Table) -> Table:
    keys = [key for table in tables for key in table]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise PropagateError(f"{repeated[0]} is given twice.")
    return {key: value for table in tables for key, value in table.items()}


def _job(document: Table, path: str) -> Job:
    base = os.path.dirname(path)
    top = _checked_keys(document, "key", _TOP_LEVEL)
    if "output" not in top:
        raise PropagateError("the job has no output.")
    scene_table = top.pop("scenes", None)
    steps = {name: _step(name, keys) for name, keys in top.pop("steps", {}).items()}
    fit = _checked_keys(top.pop("fit", {}), "key of a fit", _FIT_KEYS)
    main, run_options = _take_call(top, "job", _OPTION_TYPES)
    template = _Template(main, steps, _merged(run_options, fit))
    template.require_dotted_names_quoted()

    texts, files = template.texts(), [path]
    if scene_table is None:
        wanted, is_output = placeholders.names_in(texts), _earlier_output_test(template, path)
        rows = placeholders.match_files(template.paths(), wanted, base, is_output)
    else:
        files.append(locate(scene_table, base))
        rows = read_scenes(files[-1], texts)
    scenes = []
    for fills in rows:
        scene = Scene(placeholders.without_secrets(fills, texts), template.request_for(fills, base))
        if scene_table is not None:
            _require_no_missing_value(scene, scene_table)
            for operand in template.operand_texts():
                placeholders.require_single_values(operand, fills, base)
        scene.request.check()
        scenes += by_date(scene)
    for key, value in template.operands():
        if isinstance(value, str):
            _require_readable_template(key, value, rows[0], base)

    require_no_clash(scenes)
    files += input_paths(scene.request for scene in scenes)
    files += [path for scene in scenes for path in scene.request.output_paths()]
    return Job(path, scenes, files)


@dataclass(frozen=True)
class _Template:
    """What a job asks of each scene, with its placeholders not yet filled."""

    main: Step
    steps: Mapping[str, Step]
    run_options: Table

    @property
    def _calls(self) -> list[Step]:
        return [self.main, *self.steps.values()]

    @property
    def _sigmas_and_lets(self) -> list[tuple[str, object]]:
        options = self.run_options
        return [*options.get("sigma", {}).items(), *options.get("let", {}).items()]

    def require_dotted_names_quoted(self) -> None:
        """TOML takes `a.b = 1` for a table `a`."""
        for name, value in self._sigmas_and_lets:
            if isinstance(value, dict) and value:
                dotted = f"{name}.{next(iter(value))}"
                raise PropagateError(f'put a name with a dot in quotes: "{dotted}" = ...')

    def operands(self) -> list[tuple[str, object]]:
        """Every operand of the job, with its key in the job file."""
        of_calls = [item for call in self._calls for item in _operands_of(call)]
        observed = [item for item in self.run_options.items() if item[0] == "observed"]
        return [*observed, *of_calls, *self._sigmas_and_lets]

    def texts(self) -> list[str]:
        """Every text that may hold a placeholder."""
        of_calls = [[call.arguments, call.formula] for call in self._calls]
        return placeholders.texts_in([of_calls, self.run_options])

    def _inputs(self) -> list[str]:
        texts = [value for _, value in self.operands()]
        texts += [self.run_options.get(name) for name in _OPTIONS_THAT_NAME_FILES]
        texts += [path for call in self._calls for path in _cloud_paths_of(call)]
        return [text for text in texts if isinstance(text, str)]

    def operand_texts(self) -> list[str]:
        """The inputs, and the masks without any NAME= before them."""
        masks = placeholders.texts_in(self.run_options.get("mask"))
        return [*self._inputs(), *(re.sub(r"^\s*[\w-]+\s*=", "", mask) for mask in masks)]

    def paths(self) -> list[str]:
        """The texts that may name an input, and so can give the placeholders their values."""
        return [source for source in self._inputs() if not source.lstrip().startswith("=")]

    def request_for(self, fills: Fills, base: str) -> Request:
        main, options = _filled(self.main, fills), placeholders.fill(self.run_options, fills)
        if "let" in options:
            lets = options["let"].items()
            options["let"] = {name: _as_kind(name, value, "operand") for name, value in lets}
        steps = {name: _filled(step, fills) for name, step in self.steps.items()}
        return Request(main.model, main.arguments, RunOptions(**options), main.formula, base, steps)


def _earlier_output_test(template: _Template, job: str) -> Callable[[str], bool]:
    """A test of whether the job wrote a file. Such a file is no scene, even if it fits an input."""
    names = filter(None, map(template.run_options.get, ("output", "sigma_output")))
    expressions = []
    for name in names:
        start, *others = re.split(r"\{[^{}]*\}", locate(name, os.path.dirname(job)))
        folder, rest = split_folder(start + "_")
        parts = within(real_path(folder), rest)[:-1], *others
        expressions.append(".+".join(map(re.escape, parts)))
    fits = re.compile("|".join(expressions)).fullmatch
    return lambda path: bool(fits(real_path(path))) and written_by(path, job)


def _require_no_missing_value(scene: Scene, table: str) -> None:
    """Refuse a cell such as NA, unless the scene's files exist: NA may also be a name."""
    for column, cell in scene.shown_fills.items():
        if cell.lower() in MAY_BE_MISSING and not has_all_inputs(scene.request):
            raise PropagateError(
                f"{table}, the row {scene.name}: {column} is {cell}, and so has no value."
            )


def _step(name: str, keys: object) -> Step:
    try:
        if not (isinstance(keys, dict) and name.isidentifier()):
            raise PropagateError("a step is a table [steps.NAME], named as a formula can use it.")
        return _take_call(_checked_keys(keys, "key", _STEP_KEYS), "step", {})[0]
    except PropagateError as error:
        raise PropagateError(f"step {name}: {error}") from error


def _take_call(table: Table, what: str, run_options: KeyTypes) -> tuple[Step, Table]:
    """Take a job's or a step's model and arguments from its table. Also gives the other keys."""
    if "model" not in table:
        raise PropagateError(f"the {what} has no model.")
    model = table.pop("model").strip().lower()
    if "inputs" not in table and model != "calc":  # a formula may use names and steps alone
        raise PropagateError(f"the {what} has no inputs.")
    kinds = dict.fromkeys((parameter.name for parameter in parameters_of(model)), "setting")
    inputs = table.pop("inputs", {})
    if model != "calc":
        inputs = _checked_keys(inputs, "input", kinds)
    if "overwrite" in table.get("options", {}):
        raise PropagateError("overwrite is no key of a job. Run `propagate batch --overwrite`.")
    options = _checked_keys(
        table.pop("options", {}), "option", {**kinds, **run_options, "formula": "text"}
    )
    for parameter in parameters_of(model):
        # `column` and the run both have an `at`. It is the model's only if it is among its choices.
        name, choices = parameter.name, parameter.choices
        if choices and name in run_options and options.get(name) not in choices:
            del kinds[name]
    arguments = _merged(inputs, {key: options.pop(key) for key in kinds if key in options})
    rest = _merged(table, options)
    if "formula" in rest and model != "calc":
        raise PropagateError('formula is for model = "calc".')
    return Step(model, arguments, rest.pop("formula", None)), rest


def _operands_of(call: Step) -> list[tuple[str, object]]:
    kinds = argument_kinds(call.model, call.arguments)
    return [(key, value) for key, value in call.arguments.items() if kinds[key] == "operand"]


def _cloud_paths_of(call: Step) -> list[str]:
    kinds = argument_kinds(call.model, call.arguments)
    return placeholders.texts_in([call.arguments[key] for key in kinds if kinds[key] == "paths"])


def _filled(call: Step, fills: Fills) -> Step:
    kinds = argument_kinds(call.model, call.arguments)
    arguments = placeholders.fill(call.arguments, fills)
    typed = {key: _as_kind(key, value, kinds[key]) for key, value in arguments.items()}
    formula = call.formula and placeholders.fill_formula(call.formula, fills)
    return Step(call.model, typed, formula)


def _as_kind(key: str, value: object, kind: str) -> object:
    """A value as this kind of parameter takes it.

    A CSV file's cells are all text, and TOML's list for an operand is one value per band.
    """
    if kind == "operand" and isinstance(value, list):
        return str(value)
    if kind == "operand" and (isinstance(value, bool) or not isinstance(value, str | int | float)):
        raise PropagateError(f"{key} must be a number, a list or a text in quotes, not {value!r}.")
    if kind == "flag" and isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower(), value)
    if kind == "number" and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _require_readable_template(key: str, template: str, fills: Fills, base: str) -> None:
    """Parse an operand whose keys have no placeholder. A mistake there would fail every scene."""
    keys = template.removeprefix(placeholders.path_of(template))
    may_be_any_operand = placeholders.names_in(template) and "," not in template
    if placeholders.names_in(keys) or may_be_any_operand:
        return
    try:
        require_operand(placeholders.fill(template, fills), base)
    except PropagateError as error:
        raise PropagateError(f"{key}: {error}") from None
