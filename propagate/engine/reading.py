"""The codes that have been read for a chunk, and how both sides find some by their positions."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions import screening
from propagate.engine.positions import Spots
from propagate.formats.field import Field, read_points
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, Index, on_host
from propagate.numerics.encoding import Block, Encoding
from propagate.raster.indexing import Picks, as_picks, as_positions


class Held(NamedTuple):
    """Codes that were read, in their field's own order of axes, and the entries that they are."""

    key: str
    picks: tuple[Picks, ...]
    block: Block


CaseKey = tuple[str, str]
"""The key of a stage, and the name of a case that it counts."""


class Tallies:
    """The cases that stages count among their inputs, and what those hold, from any thread."""

    def __init__(self) -> None:
        self.findings: dict[str, screening.Findings] = {}
        self.counts: Counter[CaseKey] = Counter()
        self._lock = threading.Lock()

    def add(self, counts: Mapping[CaseKey, int]) -> None:
        with self._lock:
            self.counts.update(counts)

    def screen(self, key: str, field: Field, block: Block, part: Hashable) -> None:
        """Look through a part of a stored stage's codes."""
        if field.screen.is_needed:
            found = screening.screened(field.name, field.screen, block, hash(part))
            with self._lock:
                screening.merge(self.findings, {key: found})


_Found = tuple[Block, list[Array | range]]
"""A block, and along each of its axes the places of the entries that are wanted."""


def block_at_picks(held: Sequence[Held], key: str, field: Field, picks: Sequence[Picks]) -> Block:
    """A field's codes for every combination of the picks, in its own order of axes."""
    found = _among(held, key, picks)
    if found is None:
        return field.block_at(tuple(picks))
    block, index = found
    block = block.map(partial(_taken, index))
    if block.codes.shape == (shape := tuple(map(len, picks))):
        return block
    return replace(block, codes=np.broadcast_to(block.codes, shape))


def block_at_spots(held: Sequence[Held], key: str, field: Field, spots: Spots) -> Block:
    """A field's codes at the spots, on their axes."""
    found = _among(held, key, spots.positions)
    if found is None and field.source is None and field.array is None:
        # The kernel was not handed the pixels that are meant, as the comparison will show.
        return Block(np.zeros(spots.shape, field.dtype), np.ones(spots.shape, bool), Encoding())
    return _on_axes(spots, *(found or _read(field, spots)))


def held_at_spots(held: Sequence[Held], key: str, spots: Spots) -> Block | None:
    """As `block_at_spots`, but None where that would have to read."""
    found = _among(held, key, spots.positions)
    return None if found is None else _on_axes(spots, *found)


def _on_axes(spots: Spots, block: Block, index: list[Array | range]) -> Block:
    if spots.has_pairs:
        places = spots._replace(positions=tuple(map(np.asarray, index)))
        return block.map(partial(_paired, places))
    return block.map(partial(_arranged, spots, index))


def _among(held: Sequence[Held], key: str, positions: Sequence[Array | Picks]) -> _Found | None:
    """The first of the held blocks of a stage that has all these positions."""
    for one in held:
        if one.key == key:
            index: list[Any] = []
            for picks, wanted in zip(one.picks, positions, strict=True):
                if (places := _find(picks, wanted)) is None:
                    break
                index.append(places)
            else:
                return one.block, index
    return None


def _read(field: Field, spots: Spots) -> _Found:
    """Read the spots from the field itself, each of their entries once."""
    unique = [np.unique(along, return_inverse=True) for along in spots.positions]
    picks = [as_picks(entries.tolist()) for entries, _ in unique]
    index: list[Array | range] = [places for _, places in unique]
    by_length = sorted(range(len(picks)), key=lambda dim: len(picks[dim]))
    if (
        not spots.has_pairs
        or np.prod(list(map(len, picks)), dtype=float) <= LIMITS.get().scattered_block
    ):
        return field.block_at(tuple(picks)), index
    first, second = sorted(by_length[-2:])
    if spots.axes[first] != spots.axes[second]:
        return field.block_at(tuple(picks)), index

    # Every one of these rows with every one of these columns would be too many.
    def read(rows: Picks, columns: Picks) -> Block:
        chosen = dict(enumerate(picks)) | {first: rows, second: columns}
        block = field.block_at(tuple(chosen.values()))
        return block.map(lambda array: np.moveaxis(array, (first, second), (-2, -1)))

    piece = (LIMITS.get().scattered_side,) * 2
    block = read_points(read, spots.positions[first], spots.positions[second], piece)
    index[second] = np.arange(len(spots.positions[second]))
    return block.map(lambda array: np.moveaxis(array, (-2, -1), (first, second))), index


def _find(held: Picks, wanted: Array | Picks) -> Array | range | None:
    """Where each wanted entry lies among those that are held. None if one is not there."""
    if not isinstance(wanted, np.ndarray):
        if wanted == held:
            return range(len(held))
        wanted = as_positions(wanted)
    if not wanted.size:
        return wanted
    if not held:
        return None
    if not isinstance(held, range):
        entries = as_positions(held)
        order = np.argsort(entries)
        found = order[np.minimum(np.searchsorted(entries, wanted, sorter=order), len(order) - 1)]
        return found if (entries[found] == wanted).all() else None
    places = wanted - held.start
    if held.step != 1:
        places, remainders = np.divmod(places, held.step)
        if remainders.any():
            return None
    first, last = int(places.min()), int(places.max())
    if first < 0 or last >= len(held):
        return None
    is_a_run = last - first == len(places) - 1 and (places[1:] > places[:-1]).all()
    return range(first, last + 1) if is_a_run else places


def _taken(index: Sequence[Array | range], array: Array) -> Array:
    """The array at these places along each axis. An axis of length 1 holds for all of them.

    Consecutive places are taken first, since they give a view.
    """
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
    return on_host(array)


def _paired(places: Spots, array: Array) -> Array:
    """The array at these places, where dimensions that share an axis pair up."""
    first = np.zeros((1,) * places.ndim, np.intp)
    index = [places.along(dim) if size > 1 else first for dim, size in enumerate(array.shape)]
    return np.asarray(on_host(array)[tuple(index)])


def _arranged(spots: Spots, index: Sequence[Array | range], array: Array) -> Array:
    """The array at these places, with each dimension on the axis that the spots give it."""
    array = np.asarray(_taken(index, array))
    if spots.axes == tuple(range(-spots.ndim, 0)):
        return array
    single = tuple(k for k, axis in enumerate(spots.axes) if axis is None)
    axes = [axis for axis in spots.axes if axis is not None]
    array = array.squeeze(single)
    padded = array.reshape(array.shape + (1,) * (spots.ndim - array.ndim))
    return np.moveaxis(padded, range(len(axes)), axes)
