"""Find a model by the name that a command, a job file or a recipe gives."""

from __future__ import annotations

from collections.abc import Iterable

from propagate.errors import PropagateError
from propagate.models.catalog import command_named
from propagate.models.declaration import Model
from propagate.models.user_formula import calc_model


def find_model(name: str, formula: str | None = None, operands: Iterable[str] = ()) -> Model:
    """A built-in model, or for "calc" the one that this formula of these operands makes."""
    if name == "calc":
        if not isinstance(formula, str):
            raise PropagateError('calc needs a formula, such as "exp(-2*b*lai)".')
        return calc_model(formula, operands)
    return command_named(name)
