"""A job whose output has {date:FORMAT} in its name has a scene for each date of its inputs."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from dataclasses import replace

from propagate.errors import PropagateError
from propagate.workflows.job_checks import dates_in_names
from propagate.workflows.request import Request
from propagate_pipelines.scenes import Scene

_DATE = re.compile(r"\{date:([^{}]*)\}")
_TIME_KEY = re.compile(r",\s*time\s*=[^,]*")
_NAMED_BY_DATE = "output", "sigma_output", "quicklook"


def by_date(scene: Scene) -> list[Scene]:
    """A scene for each date of its first dated input, if its output is named by date."""
    request = scene.request
    if not _DATE.search(str(request.options.output)):
        return [scene]
    operands = [*request.arguments.values(), *request.names.operands()]
    first = next(filter(_gives_dates, operands), None)
    if first is None:
        raise PropagateError(
            "the output has {date:...} in its name, so an input with no match= needs that too."
        )
    return [
        Scene({**scene.shown_fills, "date": text}, _on_date(request, text, moment))
        for text, moment in dates_in_names(str(first), request.base).items()
    ]


def _gives_dates(operand: object) -> bool:
    """Whether it is a pattern with dates of its own, which no match= pairs with another's."""
    is_dated = isinstance(operand, str) and _DATE.search(operand)
    return bool(is_dated) and not re.search(r",\s*match\s*=", str(operand))


def _on_date(request: Request, date: str, moment: datetime.datetime) -> Request:
    """The request with its dated inputs cut to one date, and its outputs named for that."""

    def restricted(operands: Mapping[str, object]) -> dict[str, object]:
        return {
            name: f"{_TIME_KEY.sub('', str(one))},time={date}" if _gives_dates(one) else one
            for name, one in operands.items()
        }

    options = replace(request.options, let=restricted(request.options.let or {}))
    for key in _NAMED_BY_DATE:
        if path := getattr(options, key):
            named = _DATE.sub(lambda found: moment.strftime(found[1]), path)
            options = replace(options, **{key: named})  # type: ignore[arg-type]
    steps = {
        name: step._replace(arguments=restricted(step.arguments))
        for name, step in request.steps.items()
    }
    return replace(request, arguments=restricted(request.arguments), options=options, steps=steps)
