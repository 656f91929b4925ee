"""Formulas as operands, and the names that they may use, as users write them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from propagate.paths import locate
from propagate.sources.spec import split_keys


class Step(NamedTuple):
    """A model of its own in a job file."""

    model: str
    arguments: Mapping[str, object]
    formula: str | None = None


class Names(NamedTuple):
    """What formulas may use besides the operands: the names from `let`, and the steps."""

    lets: Mapping[str, object] = {}
    """An operand for each name."""
    steps: Mapping[str, Step] = {}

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
