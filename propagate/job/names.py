"""The names that a job defines, and the call that a model's name or a formula stands for."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from propagate.conventions.spec import split_keys
from propagate.errors import PropagateError
from propagate.models.catalog import command_named
from propagate.ops.declaration import Model
from propagate.paths import locate


class Step(NamedTuple):
    """A further model in a job file, whose result formulas use by its name."""

    model: str
    arguments: Mapping[str, object]
    formula: str | None = None


class Names(NamedTuple):
    """What formulas may use besides the operands: the names from `let`, and the steps."""

    lets: Mapping[str, object] = {}
    """An operand for each name."""
    steps: Mapping[str, Step] = {}
    optional: frozenset[str] = frozenset()
    """Those of the `lets` that no formula has to use."""

    @property
    def defined(self) -> list[str]:
        return [*self.lets, *self.steps]

    def operands(self) -> list[object]:
        """The operands that the names stand for, and the arguments of the steps."""
        of_steps = [value for step in self.steps.values() for value in step.arguments.values()]
        return [*self.lets.values(), *of_steps]


NO_NAMES = Names()


class FormulaOperand(NamedTuple):
    formula: str
    keys: list[str]
    """Each is written as `key=value`."""


def as_formula(value: object, base: str = "") -> FormulaOperand | None:
    """Split an operand such as `=0.1*lai,units=m`. None for any other, or if a file is so named."""
    if not (isinstance(value, str) and value.lstrip().startswith("=")):
        return None
    if os.path.exists(locate(split_keys(value, base)[0], base)):
        return None
    parts, depth = [""], 0
    for character in value.lstrip()[1:]:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    # What is no key=value is left in the formula, whose parser knows a decimal comma.
    first_key = next((k for k, part in enumerate(parts) if k and "=" in part), len(parts))
    return FormulaOperand(",".join(parts[:first_key]).strip(), parts[first_key:])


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
    from propagate.ops.formula.expression import names_used
    from propagate.ops.formula.user import calc_model

    known = [*arguments, *names.defined]
    used = names_used(formula, known)
    texts = [
        written.formula for value in (*arguments.values(), *masks) if (written := as_formula(value))
    ]
    used_elsewhere = {key for text in texts for key in names_used(text, known)}
    helpers = {k: v for k, v in arguments.items() if k in used_elsewhere and k not in used}
    of_call = {key: value for key, value in arguments.items() if key not in helpers}
    of_call |= {key: f"={key}" for key in used if key in names.defined and key not in arguments}
    if twice := helpers.keys() & names.defined:
        raise PropagateError(f"{min(twice)} is both an operand and a name. Rename one of them.")
    model = calc_model(formula, of_call, units=units)
    return model, of_call, names._replace(lets={**names.lets, **helpers})
