"""Find the operand that a name means, anywhere in a chain, and every place where it is used.

`VariedOperand.is_used_as` is the one test of whether a use varies with the operand. It sees by
itself when two operands are one stage. Two selections of the same pixels are different stages, so
`find_varied` looks those up with `uses.py`, and lists them for that test in `also_used_as`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from propagate.errors import PropagateError, unknown
from propagate.models.uses import share_a_file, uses_in
from propagate.stages.constant import Constant
from propagate.stages.stage import Input, Stage
from propagate.stages.stored import Stored
from propagate.stages.tree import qualified, walk


class VariedOperand(NamedTuple):
    """An operand that a gradient or an uncertainty is taken by."""

    name: str
    """Its name after those of the operands above it, as in "background.path"."""
    operand: Input
    user: Stage
    """The stage whose operand it is."""
    also_used_as: frozenset[tuple[str, str]] = frozenset()
    """Where other selections lead to its pixels: each such stage's key, and the name there."""
    warnings: tuple[str, ...] = ()

    @property
    def own_name(self) -> str:
        return self.name.rpartition(".")[2]

    def is_used_as(self, user: Stage, name: str, operand: Input) -> bool:
        """Whether another operand is this same quantity, and so varies with it."""
        if operand is self.operand or (user.key, name) in self.also_used_as:
            return True
        if user.key == self.user.key and name != self.own_name:
            return False  # one call's operands are apart, even if they hold the same values
        if operand.key == self.operand.key:
            return True
        # A number that was asked for by its short name varies in each model that has it so named.
        is_namesake = name == self.own_name and self.name == self.own_name
        return is_namesake and isinstance(operand, Constant) and operand == self.operand


def operands_in(result: Stage) -> Iterator[VariedOperand]:
    """Every operand of every stage in a chain, those nearest to the result first."""
    opened = set()
    for name, stage in walk([result]):
        if isinstance(stage, Stage) and stage.key not in opened:
            opened.add(stage.key)
            for own_name, operand in stage.operands.items():
                if own_name:
                    yield VariedOperand(qualified(name, own_name), operand, stage)


def find_varied(result: Stage, name: str) -> VariedOperand:
    """The operand of this name, with the other uses of its pixels.

    It has a warning for each use that may depend on it, and is held still all the same.
    """
    varied, uses = _named(result, name), list(uses_in(result))
    own = [use for use in uses if varied.is_used_as(use.user, use.name, use.operand)]
    others = [use for use in uses if use not in own and use.user.key != varied.user.key]
    apart = [use for use in others if not any(use.has_pixels_of(one) for one in own)]
    # A stage may be needed for several selections. Its operand varies only if it does in them all.
    shared = {use.place for use in others} - {use.place for use in apart}
    doubtful = [
        f"{use.full_name} has some of the data of {name}, selected or decoded in another way"
        for use in others
        if use.place not in shared and any(use.may_overlap(one) for one in own)
    ]
    doubtful += [
        f"{use.full_name} was computed from a model outside this chain"
        for use in uses
        if isinstance(use.whole, Stored) and use.whole.is_from_model and use not in own
    ]
    warnings = (f"{text}. It is taken not to vary with {name}." for text in dict.fromkeys(doubtful))
    return varied._replace(also_used_as=frozenset(shared), warnings=tuple(warnings))


def _named(result: Stage, name: str) -> VariedOperand:
    """The operand of this name. The last part of a name is enough, where it means one quantity."""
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


def name_of(operand: Input, given_name: str, result: Stage) -> str:
    """The full name, within the chain, of what a `let` or a step stands for."""
    operands = list(operands_in(result))
    found = [one for one in operands if one.operand is operand]
    found += [one for one in operands if one.operand.key == operand.key]
    if found:
        return found[0].name
    if share_a_file(operand, result):
        raise out_of_reach(given_name)
    raise PropagateError(f"{given_name} has a sigma, but the result does not depend on it.")


def out_of_reach(name: str) -> PropagateError:
    return PropagateError(
        f"{name} lies under a resampling, a match of dates, a reduction, a DEM's slopes, a "
        "gradient or an uncertainty, and no derivative is taken through those."
    )
