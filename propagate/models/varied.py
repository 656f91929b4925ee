"""Find the operand that a name means, anywhere in a chain, and every place where it is used."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from propagate.errors import PropagateError, unknown
from propagate.stages.constant import Constant
from propagate.stages.stage import Input, Stage
from propagate.stages.tree import qualified, walk


class VariedOperand(NamedTuple):
    """An operand that is varied."""

    name: str
    """With those of the operands above it, as in "background.path"."""
    operand: Input
    user: Stage
    """The stage whose operand it is."""

    @property
    def own_name(self) -> str:
        return self.name.rpartition(".")[2]

    def is_used_as(self, user: Stage, name: str, operand: Input) -> bool:
        """Whether another operand is this same quantity, and so varies with it."""
        if operand is self.operand:
            return True
        if user.key == self.user.key and name != self.own_name:
            return False  # one call's operands are apart, even if they hold the same values
        if operand.key == self.operand.key:
            return True
        is_namesake = name == self.own_name and self.name == self.own_name
        return is_namesake and isinstance(operand, Constant) and operand == self.operand


def operands_in(result: Stage) -> Iterator[VariedOperand]:
    """The nearest first."""
    opened = set()
    for name, stage in walk([result]):
        if isinstance(stage, Stage) and stage.key not in opened:
            opened.add(stage.key)
            for own_name, operand in stage.operands.items():
                if own_name:
                    yield VariedOperand(qualified(name, own_name), operand, stage)


def find_varied(result: Stage, name: str) -> VariedOperand:
    """The last part of a name is enough, where that means one quantity."""
    operands = list(operands_in(result))
    for one in operands:
        if one.name == name:
            return one
    matches = [one for one in operands if one.name.endswith(f".{name}")]
    if not matches:
        raise unknown("operand of this call", name, [one.name for one in operands])
    first = matches[0]._replace(name=matches[0].own_name)
    if not all(first.is_used_as(one.user, one.own_name, one.operand) for one in matches):
        choices = ", ".join(one.name for one in matches)
        raise PropagateError(f"{name} means several operands of this chain. Choose: {choices}.")
    return first


def name_of(operand: Input, result: Stage) -> str:
    for one in operands_in(result):
        if one.operand.key == operand.key:
            return one.name
    raise PropagateError("a sigma is given for a name that the result does not depend on.")
