"""Where a chain uses each of its operands, and which pixels of it each use needs.

`h[:5]` in one model and `h` in another whose result is then cut to `[:5]` are the same pixels, and
so share an error. Two dates of one stack do not.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from propagate.engine.plan import Plan
from propagate.sources.spec import FileSpec
from propagate.stages.placement import Along
from propagate.stages.regrid.target import Resampled
from propagate.stages.selection import Selection
from propagate.stages.stage import Input, Stage
from propagate.stages.stored import Stored
from propagate.stages.tree import qualified, walk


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
        return not any(set(mine.picks).isdisjoint(theirs.picks) for mine, theirs in pairs)


def uses_in(result: Stage) -> Iterator[Use]:
    waiting, seen = [("", root) for root in Plan.of([result]).placed], set()
    while waiting:
        outer, placed = waiting.pop(0)
        if placed.name in seen:
            continue
        seen.add(placed.name)
        for name, operand in placed.inputs.items():
            waiting.append((qualified(outer, name), operand))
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
    mine, theirs = (
        [part for _, part in walk([one])] if isinstance(one, Stage) else []
        for one in (first, second)
    )
    return any(_read_one_file(a, b) for a in mine for b in theirs)


def _read_one_file(first: Input, second: Input) -> bool:
    mine, theirs = _spec_of(first), _spec_of(second)
    if mine is None or theirs is None or (mine.path, mine.var) != (theirs.path, theirs.var):
        return False
    if mine.band is None or theirs.band is None:
        return True
    if isinstance(mine.band, str) or isinstance(theirs.band, str):
        return mine.band == theirs.band or type(mine.band) is not type(theirs.band)
    return mine.band[0] <= theirs.band[1] and theirs.band[0] <= mine.band[1]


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
