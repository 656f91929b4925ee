"""Read a job file, and check it before anything runs."""

from __future__ import annotations

import contextlib
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from propagate.errors import PropagateError, redact, unknown
from propagate.models.operands import parse_operand
from propagate.provenance.replay import find_model
from propagate.provenance.tags import written_by
from propagate.sources.paths import locate
from propagate.sources.spec import FileSpec
from propagate.stages.constant import Constant
from propagate_pipelines import placeholders
from propagate_pipelines.scene import Request
from propagate_pipelines.tables import read_table, read_text

_TOP_LEVEL: dict[str, Any] = {
    **dict.fromkeys(("model", "output", "scenes", "formula", "sigma_output"), str),
    **dict.fromkeys(("inputs", "options", "sigma"), dict),
}
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("format", "dtype", "like", "resampling", "backend", "verify"), str),
    **dict.fromkeys(("formula", "sigma_output", "quicklook"), str),
    "co": dict | list,
    "output_range": str | list,
    "sigma": dict,
    "chunks": int,
}


class Scene(NamedTuple):
    values: dict[str, str]
    request: Request

    @property
    def name(self) -> str:
        return redact(", ".join(self.values.values())) or os.path.basename(self.request.output)


@dataclass(frozen=True)
class Job:
    path: str
    scenes: list[Scene]
    chunks: int | None
    table: str | None

    def files(self) -> list[str]:
        """All that the job reads or writes."""
        found = [self.path, *filter(None, [self.table])]
        for _, request in self.scenes:
            found += [*_inputs(request), *_outputs(request)]
        return found


def load_job(path: str | os.PathLike[str]) -> Job:
    path = locate(os.fspath(path))
    text = read_text(path)
    try:
        return _job(tomllib.loads(text), path)
    except tomllib.TOMLDecodeError as error:
        raise PropagateError(
            f"{path} is not valid TOML: {error}. Put texts in straight quotes, write paths with / "
            "and decimals with a point."
        ) from None
    except PropagateError as error:
        raise PropagateError(f"{path}: {error}") from error


def _keys(table: Mapping[str, Any], what: str, known: Mapping[str, Any]) -> dict[str, Any]:
    """Checked, and in their usual spelling."""
    found: dict[str, Any] = {}
    for spelt, value in table.items():
        key = spelt.strip().lower().replace("-", "_")
        if key not in known:
            raise unknown(what, spelt, known)
        if key in found:
            raise PropagateError(f"{key} is given twice.")
        if not isinstance(value, known[key]):
            kind = {str: "a text in quotes", dict: "a table", int: "a whole number"}.get(known[key])
            raise PropagateError(f"{key} must be {kind or 'a list'}, not {value!r}.")
        found[key] = value
    return found


def _merged(*tables: Mapping[str, Any]) -> dict[str, Any]:
    keys = [key for table in tables for key in table]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise PropagateError(f"{repeated[0]} is given twice.")
    return {key: value for table in tables for key, value in table.items()}


def _job(document: Mapping[str, Any], path: str) -> Job:
    base = os.path.dirname(path)
    top = _keys(document, "key", _TOP_LEVEL)
    for key in ("model", "output", "inputs"):
        if key not in top:
            raise PropagateError(f"the job has no {key}.")
    model, table = top.pop("model").strip().lower(), top.pop("scenes", None)
    parameters = () if model == "calc" else find_model(model).parameters
    own = dict.fromkeys((parameter.name for parameter in parameters), object)
    inputs = top.pop("inputs") if model == "calc" else _keys(top.pop("inputs"), "input", own)
    if "overwrite" in top.get("options", {}):
        raise PropagateError("overwrite is no key of a job. Run `propagate batch --overwrite`.")
    options = _keys(top.pop("options", {}), "option", own | _SETTINGS)
    arguments = _merged(inputs, {key: options.pop(key) for key in own if key in options})
    settings = _merged(top, options)
    if "formula" in settings and model != "calc":
        raise PropagateError('formula is for model = "calc".')
    chunks = settings.pop("chunks", None)

    wanted = placeholders.names_in([arguments, settings])
    if table is not None:
        rows = read_table(locate(table, base), wanted)
    else:
        operands = [*arguments.values(), *settings.get("sigma", {}).values(), settings.get("like")]
        rows = placeholders.match_files([x for x in operands if isinstance(x, str)], wanted, base)
    kinds = {parameter.name: parameter.kind for parameter in parameters}
    scenes = []
    for values in rows:
        filled = placeholders.fill(arguments, values)
        typed = {
            key: _typed(key, value, kinds.get(key, "operand")) for key, value in filled.items()
        }
        request = Request(model, typed, base=base, **placeholders.fill(settings, values))
        request.check()
        scenes.append(Scene(values, request))
    for key, value in arguments.items():  # what is wrong with these is wrong for every scene
        if isinstance(value, str) and kinds.get(key, "operand") == "operand":
            _require_readable(key, placeholders.fill(value, rows[0]), base, value)
    return Job(
        path, _without_clashes(scenes, path, table is None), chunks, table and locate(table, base)
    )


def _typed(key: str, value: Any, kind: str) -> Any:
    """A table's cells are all text, and TOML's lists are one value per band."""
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


def _require_readable(key: str, text: str, base: str, template: str) -> None:
    if not placeholders.names_in(template[len(placeholders.path_of(template)) :]):
        try:
            parse_operand(text, base)
        except PropagateError as error:
            if not placeholders.names_in(template) or "," in template:
                raise PropagateError(f"{key}: {error}") from None


def _inputs(request: Request) -> list[str]:
    specs: list[Constant | FileSpec] = []
    for value in (*request.arguments.values(), *request.sigma.values(), request.like):
        if isinstance(value, str):
            with contextlib.suppress(PropagateError):  # that scene will say so itself
                specs.append(parse_operand(value, request.base))
    return [os.path.realpath(spec.path) for spec in specs if isinstance(spec, FileSpec)]


def _outputs(request: Request) -> list[str]:
    paths = [target.path for target in request.targets()]
    return list(filter(None, [*paths, request.companions().quicklook]))


def _without_clashes(scenes: list[Scene], job: str, matched: bool) -> list[Scene]:
    """Refuse shared outputs. Drop scenes that are only this job's earlier outputs."""
    writers: dict[str, Scene] = {}
    for scene in scenes:
        for path in _outputs(scene.request):
            if (real := os.path.realpath(path)) in writers:
                raise PropagateError(
                    f"the scenes {writers[real].name!r} and {scene.name!r} have one "
                    f"output, {path}. "
                    "Put the placeholder that tells them apart in the output's name."
                )
            writers[real] = scene
    kept = []
    for scene in scenes:
        outputs = [path for path in _inputs(scene.request) if path in writers]
        if not outputs:
            kept.append(scene)
        elif not (matched and written_by(outputs[0], job)):
            raise PropagateError(f"{outputs[0]} is both an input and an output of this job.")
    return kept
