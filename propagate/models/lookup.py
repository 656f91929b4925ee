"""Find a model by the name that a command, a job file or a recipe gives."""

from __future__ import annotations

from collections.abc import Iterable

from propagate.errors import PropagateError, unknown
from propagate.models.catalog import COMMANDS
from propagate.models.declaration import Model
from propagate.models.user_formula import calc_model


def find_model(name: str, formula: str | None = None, operands: Iterable[str] = ()) -> Model:
    """Of those that commands and job files offer."""
    if name == "calc":
        if not isinstance(formula, str):
            raise PropagateError('calc needs a formula, such as "exp(-2*b*lai)".')
        return calc_model(formula, operands)
    if name not in COMMANDS:
        raise unknown("model", name, [*COMMANDS, "calc"])
    return COMMANDS[name]
