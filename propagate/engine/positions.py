"""Which entries of a stage each side needs, and how it finds them among the codes that were read.

A plan hands a placement down the tree, and each stage works out those of its inputs. So a selection
ends up in the reads. The reference does without: it asks for `Indices`.
"""

from __future__ import annotations

import math
import operator
import threading
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions import screening
from propagate.formats.field import Field, read_points
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array, Index, on_host
from propagate.numerics.encoding import Block, Encoding
from propagate.raster.indexing import Picks, Region, Shape, Window, as_picks, as_positions, pick


class Along(NamedTuple):
    """How one dimension of a stage lies in the kernel's arrays."""

    picks: Picks
    """The entries of the dimension that the whole result needs."""
    axis: int | None
    """Negative, so that axes can be put in front. None for a single entry, which has no axis."""
    is_whole: bool = False
    """Whether every chunk needs all the picks, as under a sum along this dimension."""


@dataclass(frozen=True)
class Placement:
    """How each dimension of a stage lies in the kernel's arrays."""

    dims: tuple[Along, ...]
    ndim: int
    """How many axes the kernel's arrays have at this stage."""
    is_summed: bool = False
    """Whether a formula above it sums along an axis."""

    def within(self, region: Region) -> Region:
        """Along each dimension, the picks that a region of the result needs."""
        if self._takes_all_in_order:
            return region[-self.ndim :]
        return tuple(
            [
                picks if axis is None or is_whole else pick(picks, region[axis])
                for picks, axis, is_whole in self.dims
            ]
        )

    @cached_property
    def _takes_all_in_order(self) -> bool:
        are_plain = (
            picks == range(len(picks)) and not is_whole for picks, _, is_whole in self.dims
        )
        return self.is_arranged and all(are_plain)

    def with_dims(self, dims: Iterable[Along]) -> Placement:
        return Placement(tuple(dims), self.ndim, self.is_summed)

    def of_input(self, axes: Sequence[int | None]) -> Placement:
        """An input's placement.

        `axes` has this stage's dimension for each of the input's, or None where it is broadcast.
        """
        return self.with_dims(Along(range(1), None) if k is None else self.dims[k] for k in axes)

    @cached_property
    def cutting_axes(self) -> list[int | None]:
        """For each dimension, the result's axis that cuts it into chunks. None if none does."""
        return [None if along.is_whole else along.axis for along in self.dims]

    def cut_to(self, window: Window) -> Window:
        """The window of its own dimensions that goes with a window of the result."""
        return tuple([slice(None) if axis is None else window[axis] for axis in self.cutting_axes])

    def arranged(self, array: Array) -> Array:
        """An array with the stage's dimensions, on the kernel's axes."""
        dropping, order, adding = self._arrangement
        return array[dropping].transpose(order)[adding]

    @cached_property
    def is_arranged(self) -> bool:
        """Whether the stage's dimensions are the kernel's axes already."""
        return [along.axis for along in self.dims] == list(range(-self.ndim, 0)) != []

    @cached_property
    def _arrangement(self) -> tuple[Index, list[int], Index]:
        dropping = (*(0 if along.axis is None else slice(None) for along in self.dims), ...)
        axes = [along.axis for along in self.dims if along.axis is not None]
        if not axes and not self.is_summed:
            # A GPU takes a scalar as a parameter, and an array only in its slower kernel.
            return dropping, [], (...,)
        adding = (*(slice(None) if k in axes else None for k in range(-self.ndim, 0)), ...)
        return dropping, sorted(range(len(axes)), key=axes.__getitem__), adding


class Indices(NamedTuple):
    """Every combination of some positions along each dimension of a stage.

    Dimensions that share an axis are not combined, but pair up entry by entry.
    """

    positions: tuple[Array, ...]
    axes: tuple[int | None, ...]
    """For each dimension, its axis in the answer, from the right. None for a single position."""
    ndim: int
    """How many axes the answer has."""

    def along(self, dim: int) -> Array:
        """A dimension's positions, on their axis."""
        shape = [1] * self.ndim
        if (axis := self.axes[dim]) is not None:
            shape[axis] = -1
        return self.positions[dim].reshape(shape)

    @property
    def shape(self) -> Shape:
        lengths = dict(zip(self.axes, map(len, self.positions), strict=True))
        return tuple([lengths.get(axis, 1) for axis in range(-self.ndim, 0)])

    def of_input(self, axes: Sequence[int | None]) -> Indices:
        """The same pixels in an input.

        `axes` has this stage's dimension for each of the input's, or None where it is broadcast.
        """
        if axes == tuple(range(len(self.axes))):
            return self
        positions = tuple(np.array([0]) if k is None else self.positions[k] for k in axes)
        return Indices(
            positions, tuple(None if k is None else self.axes[k] for k in axes), self.ndim
        )

    @property
    def has_pairs(self) -> bool:
        """Whether any two dimensions share an axis."""
        return len(set(self.axes) - {None}) < len(self.axes) - self.axes.count(None)

    def one_by_one(self, wanted: Array | None = None) -> Indices:
        """The pixels in a row, on a single axis: all, or those where `wanted` is true."""
        shape = self.shape if wanted is None else wanted.shape
        spread = [np.broadcast_to(self.along(dim), shape) for dim in range(len(self.axes))]
        positions = tuple(
            position.ravel() if wanted is None else position[wanted] for position in spread
        )
        return Indices(positions, (-1,) * len(positions), 1)


class Held(NamedTuple):
    """Codes that were read, in their field's own order of axes, and the entries that they are."""

    key: str
    picks: tuple[Picks, ...]
    block: Block


CaseKey = tuple[str, str]
"""The key of a stage, and the name of a case that it counts."""


class Tallies:
    """Counts of cases, and likely fills, that any thread has met among the stages' inputs."""

    def __init__(self) -> None:
        self.findings: dict[str, screening.Findings] = {}
        self.counts: Counter[CaseKey] = Counter()
        self._lock = threading.Lock()

    def add(self, counts: Mapping[CaseKey, int]) -> None:
        with self._lock:
            self.counts.update({key: count for key, count in counts.items() if count})

    def add_once(self, passes: Sequence[Tallies]) -> None:
        """Add the tallies of several passes over the same pixels, counting each pixel once."""
        self.add(reduce(operator.or_, (tallies.counts for tallies in passes)))
        with self._lock:
            screening.merge(self.findings, ChainMap(*(tallies.findings for tallies in passes)))

    def add_copy(self, other: Tallies) -> None:
        """Take in those of a part that may be used again, and so must stay as they are."""
        self.add(other.counts)
        copies = {
            key: replace(findings, suspects=dict(findings.suspects))
            for key, findings in other.findings.items()
        }
        with self._lock:
            screening.merge(self.findings, copies)

    def screen(self, key: str, field: Field, block: Block, part: Hashable) -> None:
        """Look through a part of a stored stage's codes for likely fills."""
        if field.screen.is_needed:
            findings = screening.screened(field.name, field.screen, block, hash(part))
            with self._lock:
                screening.merge(self.findings, {key: findings})


_Located = tuple[Block, list[Array | range]]
"""A block, and along each of its axes the places of the entries that are wanted."""


def block_at_picks(held: Sequence[Held], key: str, field: Field, picks: Sequence[Picks]) -> Block:
    """A field's codes for every combination of the picks, in its own order of axes."""
    located = _locate(held, key, picks)
    if located is None:
        return field.block_at(tuple(picks))
    block, index = located
    block = block.map(partial(_taken, index))
    if block.codes.shape == (shape := tuple(map(len, picks))):
        return block
    return replace(block, codes=np.broadcast_to(block.codes, shape))


def part_of(held: Held, picks: Sequence[Picks]) -> Block:
    """Every combination of some of the entries that are held."""
    if picks == held.picks:
        return held.block
    located = _locate([held], held.key, picks)
    assert located is not None
    return held.block.map(partial(_taken, located[1]))


def block_at_indices(held: Sequence[Held], key: str, field: Field, indices: Indices) -> Block:
    """A field's codes at the indices, on their axes."""
    located = _locate(held, key, indices.positions)
    if located is None and field.source is None and field.array is None:
        # The kernel was not handed the pixels that are meant, as the comparison will show.
        return Block(np.zeros(indices.shape, field.dtype), np.ones(indices.shape, bool), Encoding())
    return _on_axes(indices, *(located or _read(field, indices)))


def held_at_indices(held: Sequence[Held], key: str, indices: Indices) -> Block | None:
    """As `block_at_indices`, but None where that would have to read."""
    located = _locate(held, key, indices.positions)
    return None if located is None else _on_axes(indices, *located)


def _on_axes(indices: Indices, block: Block, index: list[Array | range]) -> Block:
    if indices.has_pairs:
        places = indices._replace(positions=tuple(map(np.asarray, index)))
        return block.map(partial(_paired, places))
    return block.map(partial(_arranged, indices, index))


def _locate(held: Sequence[Held], key: str, positions: Sequence[Array | Picks]) -> _Located | None:
    """The first of the held blocks of a stage that has all these positions."""
    for candidate in held:
        if candidate.key == key:
            index: list[Any] = []
            for picks, wanted in zip(candidate.picks, positions, strict=True):
                if (places := _places_among(picks, wanted)) is None:
                    break
                index.append(places)
            else:
                return candidate.block, index
    return None


def _read(field: Field, indices: Indices) -> _Located:
    """Read the indices from the field itself, each of their entries once."""
    unique = [np.unique(along, return_inverse=True) for along in indices.positions]
    picks = [as_picks(entries.tolist()) for entries, _ in unique]
    index: list[Array | range] = [places for _, places in unique]
    values = math.prod(map(len, picks))
    if not indices.has_pairs or values <= LIMITS.get().scattered_block:
        return field.block_at(tuple(picks)), index
    first, second = sorted(sorted(range(len(picks)), key=lambda dim: len(picks[dim]))[-2:])
    if indices.axes[first] != indices.axes[second]:
        return field.block_at(tuple(picks)), index

    # Its two longest dimensions pair up as points, whose rows by columns would be too many.
    def read(rows: Picks, columns: Picks) -> Block:
        chosen = dict(enumerate(picks)) | {first: rows, second: columns}
        block = field.block_at(tuple(chosen.values()))
        return block.map(lambda array: np.moveaxis(array, (first, second), (-2, -1)))

    piece = (LIMITS.get().scattered_side,) * 2
    block = read_points(read, indices.positions[first], indices.positions[second], piece)
    index[second] = np.arange(len(indices.positions[second]))
    return block.map(lambda array: np.moveaxis(array, (-2, -1), (first, second))), index


def _places_among(held: Picks, wanted: Array | Picks) -> Array | range | None:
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
        at = order[np.minimum(np.searchsorted(entries, wanted, sorter=order), len(order) - 1)]
        return at if (entries[at] == wanted).all() else None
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
    return array


def _paired(places: Indices, array: Array) -> Array:
    """The array at these places, where dimensions that share an axis pair up."""
    first = np.zeros((1,) * places.ndim, np.intp)
    index = [places.along(dim) if size > 1 else first for dim, size in enumerate(array.shape)]
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
        return np.asarray(on_host(array[tuple(index)]))
    flat = index[0]  # one index is several times as fast as two
    for size, along in zip(array.shape[1:], index[1:], strict=True):
        flat = flat * size + along
    return np.asarray(array.take(flat))


def _arranged(indices: Indices, index: Sequence[Array | range], array: Array) -> Array:
    """The array at these places, with each dimension on the axis that the indices give it."""
    array = np.asarray(on_host(_taken(index, array)))
    if indices.axes == tuple(range(-indices.ndim, 0)):
        return array
    single = tuple(k for k, axis in enumerate(indices.axes) if axis is None)
    axes = [axis for axis in indices.axes if axis is not None]
    array = array.squeeze(single)
    padded = array.reshape(array.shape + (1,) * (indices.ndim - array.ndim))
    return np.moveaxis(padded, range(len(axes)), axes)
