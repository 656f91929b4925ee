"""The kernel's side of a statistic that has running values, on either device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Portion
from propagate.engine.program import coded, plain
from propagate.engine.stage import Loader
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Block
from propagate.ops.reduce.terms import Terms
from propagate.raster.indexing import Picks, Region, as_index, as_positions
from propagate_kernels import statistics
from propagate_kernels.device import Device


class GroupSlots:
    """Where a fold of the kernel's side keeps each group. One that is asked for twice has one."""

    def __init__(self, terms: Terms, picks: Region) -> None:
        """`picks` are the result's, and begin with the groups if it has any."""
        self._terms, groups = terms, [0] if terms.grouped is None else picks[0]
        self._slot_of = {group: slot for slot, group in enumerate(dict.fromkeys(groups))}
        self.count, self.asked = len(self._slot_of), [self._slot_of[group] for group in groups]

    def among(self, entries: Sequence[Picks]) -> Iterator[tuple[int, slice | Array]]:
        """The slot of each group in these entries of the source, and where its steps are there."""
        if self._terms.grouped is None:
            yield 0, slice(None)
            return
        groups = self._terms.group_of[as_positions(entries[self._terms.grouped])]
        for group in np.unique(groups).tolist():
            yield self._slot_of[group], as_index(np.flatnonzero(groups == group))


class _Share(NamedTuple):
    """One portion's values and weights, all on the source's axes."""

    values: Block
    weights: list[Block]
    sizes: list[Array]


class Totals(Fold[Portion, Loader]):
    """Its state has the source's axes, with groups in place of each that has been reduced."""

    def __init__(self, terms: Terms, picks: Region, device: Device) -> None:
        self._terms, self._device, self._wanted = terms, device, terms.wanted(picks)
        self._slots = GroupSlots(terms, picks)
        self._name = ("weighted " if terms.is_weighted else "") + terms.statistic.running
        self._state = self._begin(tuple(map(len, self._wanted)), terms.over[0])

    def _begin(self, shape: tuple[int, ...], axis: int) -> statistics.State:
        groups = self._slots.count if axis == self._terms.grouped else 1
        shape = (*shape[:axis], groups, *shape[axis + 1 :])
        return statistics.begin(self._device, self._name, shape)

    def add(self, piece: Portion, side: Loader) -> _Share | None:
        terms, (part, *of_weights) = self._terms, piece.parts
        positions = np.ix_(*map(as_positions, part.picks)) if terms.sizes else ()
        share = _Share(
            side.tallied_block_of(part, terms.form),
            [side.tallied_block_of(weights, "float64") for weights in of_weights],
            [sizes.at(*(positions[dim] for dim in dims)) for dims, sizes in terms.sizes],
        )
        if len(part.picks[terms.over[0]]) < len(self._wanted[terms.over[0]]):
            return share
        self.merge(piece, share)  # no other portion adds to its state, so it need not wait
        return None

    def merge(self, piece: Portion, share: _Share | None) -> None:
        if share is None:
            return
        axis = self._terms.over[0]
        for slot, steps in self._groups_along(axis, piece.parts[0].picks):
            index = (*piece.window[:axis], slice(slot, slot + 1), *piece.window[axis + 1 :])
            layers = partial(_as_layers, axis, steps)
            statistics.include(
                self._device,
                self._name,
                [_as_layers(axis, slice(None), array[index]) for array in self._state],
                coded(share.values.map(layers), "float64"),
                *(coded(block.map(layers), "float64") for block in share.weights),
                *(plain(layers(sizes), "float64") for sizes in share.sizes),
            )

    def _groups_along(
        self, axis: int, entries: Sequence[Picks]
    ) -> Iterable[tuple[int, slice | Array]]:
        return self._slots.among(entries) if axis == self._terms.grouped else [(0, slice(None))]

    def finish(self) -> Array:
        terms, device, state = self._terms, self._device, self._state
        for axis in terms.over[1:]:
            merged = self._begin(state[0].shape, axis)
            for slot, steps in self._groups_along(axis, self._wanted):
                totals = [_as_layers(axis, slice(slot, slot + 1), array) for array in merged]
                parts = [_as_layers(axis, steps, array) for array in state]
                statistics.merge(device, self._name, totals, parts)
            state = merged
        values: Array = statistics.finish(device, self._name, state, terms.min_count, terms.dtype)
        shape = [values.shape[dim] for dim in terms.kept]
        if terms.grouped is None:
            return values.reshape(shape)
        values = np.moveaxis(values, terms.grouped, 0).reshape(-1, *shape)
        is_repeated = len(self._slots.asked) > self._slots.count
        return values[self._slots.asked] if is_repeated else values


def _as_layers(axis: int, steps: slice | Array, array: Array) -> Array:
    """Move an axis to second last, and take some of its steps. A length of 1 broadcasts."""
    array = np.moveaxis(array if array.ndim > 1 else array[:, None], axis, -2)
    return array if array.shape[-2] == 1 else array[..., steps, :]
