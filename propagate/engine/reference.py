"""The same stages in float64, with NumPy's own functions. Nothing here comes from the kernels.

It asks each stage for pixels by their positions, and looks those up among the codes that were read.
So it does not rest on the kernel's idea of which window a stage needs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from propagate.engine import chunks
from propagate.engine.plan import Computed, Plan, Tallies
from propagate.engine.positions import Spots
from propagate.engine.product import Values
from propagate.engine.reading import Held, block_at_spots, held_at_spots
from propagate.engine.stage import CaseKey, Evaluated, Form, Stage
from propagate.formats.field import Field
from propagate.numerics.arrays import Array
from propagate.numerics.bits import ExactInteger
from propagate.numerics.decode import decode
from propagate.numerics.encoding import INFINITE, SATURATED, Packing
from propagate.numerics.functions import Condition, Value
from propagate.raster.indexing import (
    Shape,
    Window,
    as_positions,
    extent,
    grow,
    pick,
    shifted,
    windows,
)

T = TypeVar("T")

_STRIP_PIXELS = 2**17
_MOST_DEPTH = 4
"""A stage that takes many values for each pixel goes through them in batches of its own."""


def spots_of(plan: Plan, result: Stage, positions: Sequence[Array]) -> Spots:
    """The pixels of a result that lie at these positions along the plan's axes."""
    dims = plan.frame.dims
    if plan.placement is not None:
        alongs = plan.placement.dims
        entries = (
            as_positions(
                one.picks if one.axis is None else pick(one.picks, tuple(positions[one.axis]))
            )
            for one in alongs
        )
        return Spots(tuple(entries), tuple(one.axis for one in alongs), len(dims))
    own = [dims.index(dim) for dim in result.frame.dims]
    return Spots(tuple(positions[k] for k in own), tuple(k - len(dims) for k in own), len(dims))


class Reference:
    """What stages ask of the reference; see `ReferenceSide`."""

    def __init__(self, held: Sequence[Held], tallies: Tallies | None = None) -> None:
        """With `tallies`, cases are counted."""
        self.held, self._tallies, self.counts_cases = held, tallies, tallies is not None
        self.operands: list[Values] = []
        """What each formula was called with, the innermost first."""
        self._shared: dict[Hashable, Any] = {}
        self._evaluated: dict[object, Evaluated] = {}

    def values(
        self, result: Stage, spots: Spots, shape: Shape
    ) -> tuple[Array, Mapping[CaseKey, Condition]]:
        with np.errstate(all="ignore"):
            value, cases = self.evaluate(result, spots, "float32")
        return np.broadcast_to(np.asarray(value), shape), cases

    def evaluate(self, stage: Stage, spots: Spots, form: Form) -> Evaluated:
        key = stage.key, spots.axes, spots.ndim, form, *(one.tobytes() for one in spots.positions)
        if key not in self._evaluated:
            result = stage.in_float64(self, spots, form)
            self._evaluated[key] = result._replace(value=self.as_operand(result.value, form))
        return self._evaluated[key]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def afresh(self) -> Reference:
        return type(self)(self.held, self._tallies)

    def decode(self, key: str, field: Field, spots: Spots, form: Form) -> Any:
        block = block_at_spots(self.held, key, field, spots)
        if self._tallies is not None:
            places = (int(one.sum()) for one in spots.positions)  # the same in every process
            self._tallies.screen(key, field, block, (spots.shape, *places))
        if form == "integer":
            return self.integers(block.codes)
        return self.numbers(decode(block), form)

    def numbers(self, exact: Array, form: Form) -> Value:
        return self.lift(exact, np.asarray(False), form)

    def integers(self, codes: Array) -> ExactInteger:
        widened = codes.astype(np.int64 if codes.dtype.kind == "i" else np.uint64)
        return ExactInteger(widened, partial(self.lift, form="float32"))

    def recalled(self, key: str, spots: Spots) -> Array | None:
        block = None if self.gives_bounds else held_at_spots(self.held, key, spots)
        return None if block is None else block.codes

    def tally(self, counts: Mapping[CaseKey, int]) -> None:
        if self._tallies is not None:
            self._tallies.add(counts)

    def note_operands(self, values: Values) -> None:
        self.operands.append(values)

    # `tolerance.py` does these in another way, on intervals.

    gives_bounds = False

    def lift(self, exact: Array, is_open: Array, form: Form) -> Value:
        """Exact numbers as values. Where `is_open`, a correct kernel might have had any other."""
        return exact

    def as_operand(self, value: Value, form: Form) -> Value:
        return value

    def round_result(self, value: Value) -> Value:
        return np.asarray(value, np.float64)


def strips(plan: Plan, shape: Shape) -> Iterator[Window]:
    """Parts of a window that are small enough to keep float64 temporaries in the cache."""
    whole, hidden_layers = chunks.layering_of(plan)
    unit = tuple(size if axis in whole else 1 for axis, size in enumerate(shape))
    pixels = _STRIP_PIXELS // (hidden_layers * min(chunks.values_per_pixel(plan), _MOST_DEPTH))
    return windows(shape, grow(tuple(max(1, length) for length in unit), shape, (), pixels))


def compute_in_float64(
    plan: Plan,
    held: Sequence[Held],
    window: Window,
    packings: Sequence[Packing | None],
    tallies: Tallies,
) -> Computed:
    """The reference back end."""
    shape = extent(window)
    arrays = [np.empty(shape, packing.dtype if packing else float) for packing in packings]
    counts: list[Counter[str]] = [Counter() for _ in packings]
    for strip in strips(plan, shape):
        reference = Reference(held, tallies)
        positions = [np.arange(part.start, part.stop) for part in shifted(strip, window)]
        for index, (result, packing) in enumerate(zip(plan.results, packings, strict=True)):
            spots = spots_of(plan, result, positions)
            values, cases = reference.values(result, spots, extent(strip))
            for key, case in cases.items():
                holds = np.broadcast_to(np.asarray(case), values.shape)
                counts[index][plan.cases[index][key].name] += int(np.count_nonzero(holds))
            if packing is not None:
                infinite = int(np.count_nonzero(np.isinf(values)))
                values, saturated = _packed(values, packing)
                counts[index].update({SATURATED: saturated - infinite, INFINITE: infinite})
            arrays[index][strip] = values
    return Computed(arrays, [dict(found) for found in counts], "reference")


def _packed(values: Array, packing: Packing) -> tuple[Array, int]:
    """The codes, and how many of them saturated."""
    with np.errstate(all="ignore"):
        nearest = np.rint(packing.position(values))
    limited = np.clip(nearest, *packing.codes)
    saturated = int(np.count_nonzero((nearest > limited) | (nearest < limited)))
    return np.where(np.isnan(values), packing.nodata, limited), saturated
