"""The same stages in float64, with NumPy's own functions. Nothing here comes from the kernels.

It asks each stage for pixels by their positions, and looks those up among the codes that were read.
So it does not rest on the kernel's idea of which window a stage needs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from propagate.engine.plan import Computed, Plan
from propagate.engine.reading import Held
from propagate.numerics.bits import ExactInteger
from propagate.numerics.values import Condition, Value
from propagate.raster.array import Array, Index, on_host
from propagate.raster.block import Block
from propagate.raster.decode import decode
from propagate.raster.encoding import Encoding
from propagate.raster.packing import SATURATED, Packing
from propagate.raster.picks import Picks, as_picks
from propagate.raster.window import Shape, Window, extent
from propagate.sources.field import Field
from propagate.stages.product import Values
from propagate.stages.stage import CaseKey, Evaluated, Form, Spots, Stage


def spots_of(plan: Plan, result: Stage, positions: Sequence[Array]) -> Spots:
    """`positions` are along the plan's axes."""
    dims = plan.frame.dims
    own = [dims.index(dim) for dim in result.frame.dims]
    return Spots(tuple(positions[k] for k in own), tuple(k - len(dims) for k in own), len(dims))


class Reference:
    """What stages ask of the reference; see `ReferenceSide`."""

    def __init__(self, held: Sequence[Held], counts_cases: bool = False) -> None:
        self.held, self.counts_cases = held, counts_cases
        self.operands: list[Values] = []
        """Of each formula, the innermost first."""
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

    def decode(self, key: str, field: Field, spots: Spots, form: Form) -> Any:
        block = _block_at(self.held, key, field, spots.positions)
        block = block.map(on_host).map(partial(_arranged, spots))
        if form != "integer":
            return self.lift(self.wanted_pixels(decode(block)), form)
        codes = self.wanted_pixels(block.codes)
        widened = codes.astype(np.int64 if codes.dtype.kind == "i" else np.uint64)
        return ExactInteger(widened, partial(self.lift, form="float32"))

    def note_operands(self, values: Values) -> None:
        self.operands.append(values)

    # `tolerance.py` does these in another way, on intervals.

    def wanted_pixels(self, array: Array) -> Array:
        return array

    def lift(self, exact: Array, form: Form) -> Value:
        return exact

    def as_operand(self, value: Value, form: Form) -> Value:
        return value

    def round_result(self, value: Value) -> Value:
        return np.asarray(value, np.float64)


def _block_at(held: Sequence[Held], key: str, field: Field, positions: Sequence[Array]) -> Block:
    for one in held:
        if one.read.key == key:
            found = [_find(*pair) for pair in zip(one.picks, positions, strict=True)]
            index = [along for along in found if along is not None]
            if len(index) == len(found):
                return one.block.map(partial(_taken, index))
    # The kernel did not read the pixels that are meant, which the comparison is about to show.
    picks = tuple(as_picks(along.tolist()) for along in positions)
    if field.source is not None:
        return field.block_at(picks)
    shape = tuple(map(len, picks))
    return Block(np.zeros(shape, field.dtype), np.ones(shape, bool), Encoding())


def _find(held: Picks, wanted: Array) -> Array | range | None:
    """Where each wanted entry lies among those that are held. None if one is not there."""
    if not wanted.size:
        return wanted
    if isinstance(held, range) and held.step == 1 and (wanted[1:] - wanted[:-1] == 1).all():
        run = range(wanted[0] - held.start, wanted[-1] + 1 - held.start)
        return run if run.start >= 0 and run.stop <= len(held) else None
    if isinstance(held, range):
        places, remainders = np.divmod(wanted - held.start, held.step)
        is_there = not remainders.any() and places.min() >= 0 and places.max() < len(held)
        return places if is_there else None
    place_of = {entry: place for place, entry in enumerate(held)}
    found = [place_of.get(entry, -1) for entry in wanted.tolist()]
    return None if -1 in found else np.array(found)


def _taken(index: Sequence[Array | range], array: Array) -> Array:
    """A view as far as the places are consecutive. An axis of length 1 holds for all of them."""
    scattered: list[Index] = []
    for axis, places in enumerate(index):
        before = (slice(None),) * axis
        if array.shape[axis] == 1 and len(places):
            continue
        if isinstance(places, range):
            array = array[(*before, slice(places.start, places.stop))]
        else:
            scattered.append((*before, places))
    for along in scattered:
        array = array[along]
    return array


def _arranged(spots: Spots, array: Array) -> Array:
    """With each dimension on the axis that was asked for."""
    single = tuple(k for k, axis in enumerate(spots.axes) if axis is None)
    axes = [axis for axis in spots.axes if axis is not None]
    if not single and axes == list(range(-spots.ndim, 0)):
        return np.asarray(array)
    array = np.asarray(array).squeeze(single)
    padded = array.reshape(array.shape + (1,) * (spots.ndim - array.ndim))
    return np.moveaxis(padded, range(len(axes)), axes)


def compute_in_float64(
    plan: Plan, held: Sequence[Held], window: Window, packings: Sequence[Packing | None]
) -> Computed:
    """The reference back end."""
    reference, shape = Reference(held, counts_cases=True), extent(window)
    positions = [np.arange(part.start, part.stop) for part in window]
    arrays, counts = [], []
    for result, names, packing in zip(plan.results, plan.cases, packings, strict=True):
        values, cases = reference.values(result, spots_of(plan, result, positions), shape)
        found = {
            names[key].name: int(np.count_nonzero(np.broadcast_to(np.asarray(case), shape)))
            for key, case in cases.items()
        }
        if packing is not None:
            with np.errstate(all="ignore"):
                nearest = np.rint(packing.position(values))
            limited = np.clip(nearest, *packing.codes)
            found[SATURATED] = int(np.count_nonzero((nearest > limited) | (nearest < limited)))
            values = np.where(np.isnan(values), packing.nodata, limited).astype(packing.dtype)
        arrays.append(np.array(values, order="C"))
        counts.append(found)
    return Computed(arrays, counts, "reference")
