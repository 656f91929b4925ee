"""The kernel's side of a statistic that has running values, on either device."""

from __future__ import annotations

from collections.abc import Iterator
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


class _Share(NamedTuple):
    """All on the source's axes."""

    values: Block
    weights: list[Block]
    sizes: list[Array]


class Totals(Fold[Portion, Loader]):
    """Its state has the source's axes, with groups in place of each that has been reduced."""

    def __init__(self, terms: Terms, picks: Region, device: Device) -> None:
        self._terms, self._device, self._wanted = terms, device, terms.wanted(picks)
        self._asked = list(terms.groups_in(picks))
        self._place_of = {group: k for k, group in enumerate(dict.fromkeys(self._asked))}
        self._name = ("weighted " if terms.is_weighted else "") + terms.statistic.running
        self._state = self._begun(tuple(map(len, self._wanted)), terms.over[0])

    def _begun(self, shape: tuple[int, ...], axis: int) -> statistics.State:
        groups = len(self._place_of) if axis == self._terms.grouped else 1
        return statistics.begin(
            self._device, self._name, (*shape[:axis], groups, *shape[axis + 1 :])
        )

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
        for place, steps in self._groups_along(axis, piece.parts[0].picks[axis]):
            index = (*piece.window[:axis], slice(place, place + 1), *piece.window[axis + 1 :])
            layers = partial(_as_layers, axis, steps)
            statistics.include(
                self._device,
                self._name,
                [_as_layers(axis, slice(None), array[index]) for array in self._state],
                coded(share.values.map(layers), "float64"),
                *(coded(block.map(layers), "float64") for block in share.weights),
                *(plain(layers(sizes), "float64") for sizes in share.sizes),
            )

    def _groups_along(self, axis: int, entries: Picks) -> Iterator[tuple[int, slice | Array]]:
        """Each group's place in the state, and its places among some entries of an axis."""
        if axis != self._terms.grouped:
            yield 0, slice(None)
            return
        groups = self._terms.group_of[as_positions(entries)]
        for group in np.unique(groups).tolist():
            yield self._place_of[group], as_index(np.flatnonzero(groups == group))

    def finish(self) -> Array:
        terms, device, state = self._terms, self._device, self._state
        for axis in terms.over[1:]:
            merged = self._begun(state[0].shape, axis)
            for place, steps in self._groups_along(axis, self._wanted[axis]):
                totals = [_as_layers(axis, slice(place, place + 1), array) for array in merged]
                parts = [_as_layers(axis, steps, array) for array in state]
                statistics.merge(device, self._name, totals, parts)
            state = merged
        values: Array = statistics.finish(device, self._name, state, terms.min_count, terms.dtype)
        shape = [values.shape[dim] for dim in terms.kept]
        if terms.grouped is None:
            return values.reshape(shape)
        values = np.moveaxis(values, terms.grouped, 0).reshape(-1, *shape)
        is_repeated = len(self._asked) > len(self._place_of)
        return values[[self._place_of[group] for group in self._asked]] if is_repeated else values


def _as_layers(axis: int, steps: slice | Array, array: Array) -> Array:
    """Some entries of an axis, along the last but one. A single entry holds for all."""
    array = np.moveaxis(array if array.ndim > 1 else array[:, None], axis, -2)
    return array if array.shape[-2] == 1 else array[..., steps, :]
