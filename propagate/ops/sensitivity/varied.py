"""Find the operand that a name means, anywhere in a chain, and every place where it is used.

`VariedOperand.is_used_as` is the one test of whether a use varies with the operand. `h[:5]` in one
model and `h` in another whose result is then cut to `[:5]` are different stages but the same
pixels, and so share an error; `find_varied` looks those up. Two dates of one stack do not.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from propagate.conventions.spec import Constant, FileSpec
from propagate.engine.plan import Plan
from propagate.engine.positions import Along
from propagate.engine.selection import Selection
from propagate.engine.stage import Input, Stage, placed_in, qualified, stages_as_named, walk
from propagate.engine.stored import Stored
from propagate.errors import PropagateError, unknown
from propagate.ops.opening import Resampled
from propagate.ops.reduce.stage import Reduced


class Use(NamedTuple):
    """One operand of one stage, with the pixels of it that the result needs."""

    full_name: str
    user: Stage
    name: str
    operand: Stage
    whole: Stage
    """The operand, or what it is a selection of."""
    dims: tuple[Along, ...]
    """The entries of the whole that the result needs."""

    @property
    def place(self) -> tuple[str, str]:
        """The key of the stage that takes the operand, and the operand's name there."""
        return self.user.key, self.name

    def has_pixels_of(self, other: Use) -> bool:
        return self.whole.key == other.whole.key and self.dims == other.dims

    def may_overlap(self, other: Use) -> bool:
        if self.whole.key != other.whole.key:
            return _read_one_file(self.whole, other.whole)
        pairs = zip(self.dims, other.dims, strict=True)
        return not any(set(a.picks).isdisjoint(b.picks) for a, b in pairs)


def _uses_in(result: Stage) -> Iterator[Use]:
    for outer, placed in placed_in(Plan.of([result]).placed):
        if isinstance(placed.stage, Reduced):
            inner = _uses_in(placed.stage.source)
            yield from (use._replace(full_name=qualified(outer, use.full_name)) for use in inner)
        for name, operand in placed.inputs.items():
            whole = operand
            while isinstance(whole.stage, Selection):
                whole = whole.inputs[""]
            if name:
                dims = whole.placement.dims
                yield Use(
                    qualified(outer, name), placed.stage, name, operand.stage, whole.stage, dims
                )


def share_a_file(first: Input, second: Input) -> bool:
    """Whether the two are computed, at any depth, from the same bands of some file."""
    first_stages, second_stages = (
        [part for _, part in walk([operand])] if isinstance(operand, Stage) else []
        for operand in (first, second)
    )
    return any(_read_one_file(a, b) for a in first_stages for b in second_stages)


def _read_one_file(first: Input, second: Input) -> bool:
    a, b = _spec_of(first), _spec_of(second)
    if a is None or b is None or (a.path, a.var) != (b.path, b.var):
        return False
    if a.band is None or b.band is None:
        return True
    if isinstance(a.band, str) or isinstance(b.band, str):
        return a.band == b.band or type(a.band) is not type(b.band)
    return a.band[0] <= b.band[1] and b.band[0] <= a.band[1]


def is_resampled_step(operand: Input) -> bool:
    source = _source_of(operand)
    return isinstance(source, Stage) and source is not operand and source.backend is not None


def _source_of(operand: Input) -> Input:
    """What a resampling was given, and any other operand itself."""
    return operand.source if isinstance(operand, Resampled) else operand


def _spec_of(operand: Input) -> FileSpec | None:
    source = _source_of(operand)
    origin = source.field.origin if isinstance(source, Stored) else None
    return origin.spec if origin else None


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
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def is_used_as(self, user: Stage, name: str, operand: Input) -> bool:
        """Whether another operand is this same quantity, and so varies with it."""
        if operand is self.operand or (user.key, name) in self.also_used_as:
            return True
        if user.key == self.user.key and name != self.short_name:
            return False  # one call's operands are apart, even if they hold the same values
        if operand.key == self.operand.key:
            return True
        # A number that was asked for by its short name varies in each model that has it so named.
        is_namesake = name == self.short_name and self.name == self.short_name
        return is_namesake and isinstance(operand, Constant) and operand == self.operand


def operands_in(result: Stage) -> Iterator[VariedOperand]:
    """Every operand of every stage in a chain, those nearest to the result first."""
    for name, stage in stages_as_named([result]):
        for short_name, operand in stage.operands.items():
            if short_name:
                yield VariedOperand(qualified(name, short_name), operand, stage)


def find_varied(result: Stage, name: str) -> VariedOperand:
    """The operand of this name, with the other uses of its pixels.

    It has a warning for each use that may depend on it, and is held still all the same.
    """
    varied, uses = _named(result, name), list(_uses_in(result))
    varied_uses = [use for use in uses if varied.is_used_as(use.user, use.name, use.operand)]
    others = [use for use in uses if use not in varied_uses and use.user.key != varied.user.key]
    apart = [
        use
        for use in others
        if not any(use.has_pixels_of(varied_use) for varied_use in varied_uses)
    ]
    # A stage may be needed for several selections. Its operand varies only if it does in them all.
    shared = {use.place for use in others} - {use.place for use in apart}
    doubtful = [
        f"{use.full_name} has some of the data of {name}, selected or decoded in another way"
        for use in others
        if use.place not in shared
        and any(use.may_overlap(varied_use) for varied_use in varied_uses)
    ]
    doubtful += [
        f"{use.full_name} was computed from a model outside this chain"
        for use in uses
        if isinstance(use.whole, Stored) and use.whole.is_from_model and use not in varied_uses
    ]
    warnings = (f"{text}. It is taken not to vary with {name}." for text in dict.fromkeys(doubtful))
    return varied._replace(also_used_as=frozenset(shared), warnings=tuple(warnings))


def _named(result: Stage, name: str) -> VariedOperand:
    """The operand of this name. The last part of a name is enough, where it means one quantity."""
    operands = list(operands_in(result))
    for operand in operands:
        if operand.name == name:
            return operand
    matches = [operand for operand in operands if operand.name.endswith(f".{name}")]
    if not matches:
        raise unknown("operand of this call", name, [operand.name for operand in operands])
    first = matches[0]._replace(name=matches[0].short_name)
    if not all(first.is_used_as(match.user, match.short_name, match.operand) for match in matches):
        choices = ", ".join(match.name for match in matches)
        raise PropagateError(f"{name} means several operands of this chain. Choose: {choices}.")
    return first


def full_name_of(operand: Input, given_name: str, result: Stage) -> str:
    """The full name, within the chain, of what a `let` or a step stands for."""
    operands = list(operands_in(result))
    uses = [use for use in operands if use.operand is operand]
    uses += [use for use in operands if use.operand.key == operand.key]
    if uses:
        return uses[0].name
    if share_a_file(operand, result):
        raise out_of_reach(given_name)
    raise PropagateError(f"the result does not depend on {given_name}.")


def out_of_reach(name: str) -> PropagateError:
    return PropagateError(
        f"{name} lies under a resampling, a match of dates, a DEM's slopes, a "
        "gradient or an uncertainty, and no derivative is taken through those."
    )
