"""Find a model by the name that a command or a job file gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from propagate.errors import PropagateError
from propagate.models.catalog import command_named
from propagate.models.declaration import Model
from propagate.models.expression import names_used
from propagate.models.names import Names, as_formula
from propagate.models.user_formula import calc_model


def find_call(
    name: str,
    formula: str | None,
    arguments: Mapping[str, object],
    names: Names,
    masks: Iterable[object] = (),
    units: str | None = None,
) -> tuple[Model, dict[str, object], Names]:
    """The model, its arguments, and the names that its formulas may use.

    The operands of `calc` are exactly what its formula uses. So a name that it uses becomes an
    operand, and an argument that only other formulas or the `masks` use becomes a name.
    """
    if name != "calc":
        return command_named(name), dict(arguments), names
    if not isinstance(formula, str):
        raise PropagateError('calc needs a formula, such as "exp(-2*b*lai)".')
    known = [*arguments, *names.defined]
    used = names_used(formula, known)
    texts = [one.formula for value in (*arguments.values(), *masks) if (one := as_formula(value))]
    used_elsewhere = {other for text in texts for other in names_used(text, known)}
    helpers = {k: v for k, v in arguments.items() if k in used_elsewhere and k not in used}
    own = {key: value for key, value in arguments.items() if key not in helpers}
    own |= {key: f"={key}" for key in used if key in names.defined and key not in arguments}
    if twice := helpers.keys() & names.defined:
        raise PropagateError(f"{min(twice)} is both an operand and a name. Rename one of them.")
    return (
        calc_model(formula, own, units=units),
        own,
        names._replace(lets={**names.lets, **helpers}),
    )
