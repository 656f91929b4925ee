"""A job's scenes, and the check that none of them gets in another's way."""

from __future__ import annotations

import datetime
import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from propagate.errors import PropagateError
from propagate.paths import real_path
from propagate.patterns import first_that_would_match
from propagate.redaction import redact
from propagate.workflows.job_checks import dates_in_names, narrowed_period, vrt_sources
from propagate.workflows.request import Request, input_paths
from propagate_pipelines.placeholders import Fills


class Scene(NamedTuple):
    shown_fills: Fills
    """The values that tell it from the others, without any that is a credential."""
    request: Request

    @property
    def output(self) -> str:
        return redact(os.fspath(self.request.options.output))

    @property
    def name(self) -> str:
        return ", ".join(self.shown_fills.values()) or os.path.basename(self.output)


def require_no_clash(scenes: list[Scene]) -> None:
    """Refuse an output that is shared, or that any scene reads, or would read once it is there."""
    writers: dict[str, Scene] = {}
    for scene in scenes:
        for path in scene.request.output_paths():
            if (real := real_path(path)) in writers:
                raise PropagateError(
                    f"the scenes {writers[real].name!r} and {scene.name!r} have one output, "
                    f"{path}. Put the placeholder that tells them apart in the output's name."
                )
            writers[real] = scene

    inputs = input_paths(scene.request for scene in scenes)
    inputs += [source for path in inputs for source in vrt_sources(path)]
    if clash := next((path for path in inputs if path in writers), None):
        raise PropagateError(f"{clash} is both an input and an output of this job.")
    patterns = (pattern for scene in scenes for pattern in scene.request.input_patterns())
    outputs = (path for scene in scenes for path in scene.request.output_paths())
    if clash := first_that_would_match(patterns, outputs):
        raise PropagateError(
            f"{clash} matches the pattern of an input, and would become one. "
            "Choose another name or folder for the output."
        )


Dates = dict[str, datetime.datetime]
"""For each value of `time=` that makes a scene, the moment that goes into its outputs' names."""

_DATE = re.compile(r"\{date:([^{}]*)\}")
_TIME_KEY = re.compile(r",\s*time\s*=([^,]*)")
_NAMED_BY_DATE = "output", "sigma_output", "quicklook"
_OPTIONS_WITH_OPERANDS = "let", "sigma", "observed", "weights"
"""Masks are not among them, since they follow the dates of what they mask."""


def by_date(scene: Scene) -> list[Scene]:
    """A scene for each date of its first dated input, if its output is named by date.

    With a reduction, all the dates that give the same name are one scene.
    """
    request = scene.request
    if not _DATE.search(str(request.options.output)):
        return [scene]
    operands = [*request.arguments.values(), *request.names.operands()]
    first = next(filter(_gives_dates, operands), None)
    if first is None:
        raise PropagateError(
            "the output has {date:...} in its name, so an input with no match= needs that too."
        )
    dates = dates_in_names(str(first), request.base, request.options.by)
    if request.options.reduce:
        dates = _by_output(dates, str(request.options.output))
    return [
        Scene({**scene.shown_fills, "date": text}, _on_date(request, text, moment))
        for text, moment in dates.items()
    ]


def _by_output(dates: Dates, output: str) -> Dates:
    """Join consecutive dates that give the same output into one period, FIRST/LAST."""
    periods = {}
    for _, run in itertools.groupby(dates, lambda date: _with_date(output, dates[date])):
        first, *others = run
        periods["/".join([first, *others[-1:]])] = dates[first]
    return periods


def _with_date(path: str, moment: datetime.datetime) -> str:
    return _DATE.sub(lambda directive: moment.strftime(directive[1]), path)


def _gives_dates(operand: object) -> bool:
    """Whether an operand is a pattern with {date:...} and no match=."""
    is_dated = isinstance(operand, str) and _DATE.search(operand)
    return bool(is_dated) and not re.search(r",\s*match\s*=", str(operand))


def _on_date(request: Request, date: str, moment: datetime.datetime) -> Request:
    """The request with its dated inputs cut to one date, and its outputs named for that."""

    def restricted(operand: Any) -> Any:
        if isinstance(operand, Mapping):
            return {name: restricted(value) for name, value in operand.items()}
        if not _gives_dates(operand):
            return operand
        period = narrowed_period(date, _TIME_KEY.findall(operand))
        return f"{_TIME_KEY.sub('', operand)},time={period}"

    changes = {key: restricted(getattr(request.options, key)) for key in _OPTIONS_WITH_OPERANDS}
    for key in _NAMED_BY_DATE:
        if path := getattr(request.options, key):
            changes[key] = _with_date(path, moment)
    options = replace(request.options, **changes)
    steps = {
        name: step._replace(arguments=restricted(step.arguments))
        for name, step in request.steps.items()
    }
    return replace(request, arguments=restricted(request.arguments), options=options, steps=steps)
