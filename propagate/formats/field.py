"""An operand that has pixels, and how any choice of them is read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from propagate.conventions.screening import Screen
from propagate.conventions.spec import FileSpec
from propagate.formats.identity import Identity
from propagate.limits import LIMITS
from propagate.meaning import Meaning
from propagate.numerics.arrays import Array, DType, Index, is_lazy
from propagate.numerics.encoding import Block, Encoding, stack
from propagate.raster.frame import Frame
from propagate.raster.indexing import Picks, Shape, Window, as_positions, outer_index


def _read_picks(
    source: Source, picks: tuple[Picks, ...], dtype: DType
) -> tuple[Array, Array | None]:
    """The codes and any mask at the picks along every axis. `dtype` is for an empty result."""
    shape = tuple(map(len, picks))
    if not math.prod(shape):
        return np.empty(shape, dtype), None
    window, flips = [], []
    for pick in picks:
        if len(pick) == 1 or (isinstance(pick, range) and abs(pick.step) == 1):
            window.append(slice(min(pick[0], pick[-1]), max(pick[0], pick[-1]) + 1))
            flips.append(slice(None, None, -1 if pick[0] > pick[-1] else 1))
    if len(window) == len(picks):
        codes, mask = source.read(tuple(window))
        index: Index = (*flips, ...)
        return codes[index], None if mask is None else mask[index]
    runs = [_runs(as_positions(pick), axis >= len(picks) - 2) for axis, pick in enumerate(picks)]
    all_codes = all_masks = None
    for run in itertools.product(*runs):
        codes, mask = source.read(tuple(span for span, _, _ in run))
        wanted = np.ix_(*(within for _, within, _ in run))
        places = np.ix_(*(place for _, _, place in run))
        if all_codes is None:
            all_codes = np.empty(shape, codes.dtype)
        all_codes[places] = codes[wanted]
        if mask is not None:
            all_masks = np.zeros(shape, bool) if all_masks is None else all_masks
            all_masks[places] = np.broadcast_to(mask, codes.shape)[wanted]
    assert all_codes is not None  # there is at least one run
    return all_codes, all_masks


def _runs(positions: Array, is_in_plane: bool) -> list[tuple[slice, Array, Array]]:
    """For each stretch to read: its span, the wanted entries within it, and their places."""
    order = np.argsort(positions, kind="stable")
    ascending = positions[order]
    breaks = np.diff(ascending) > (LIMITS.get().widest_gap if is_in_plane else 1)
    if is_in_plane:
        breaks |= np.diff(ascending // LIMITS.get().longest_run) > 0
    runs = []
    for places in np.split(order, np.flatnonzero(breaks) + 1):
        entries = positions[places]
        runs.append((slice(int(entries[0]), int(entries[-1]) + 1), entries - entries[0], places))
    return runs


def read_points(
    read: Callable[[Picks, Picks], Block], rows: Array, columns: Array, piece: Shape
) -> Block:
    """The pixels at pairs of a row and a column, as one row. There must be at least one.

    `read` gives blocks that end in rows and columns, and is asked for at most a piece at a time.
    """
    numbers = rows // piece[0] * (columns.max() // piece[1] + 1) + columns // piece[1]
    order = np.argsort(numbers, kind="stable")
    codes, masks = [], []
    for group in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        down, across = rows[group], columns[group]
        top, left = down.min(), across.min()
        block = read(range(top, down.max() + 1), range(left, across.max() + 1))
        index = ..., down - top, across - left
        codes.append(block.codes[index])
        mask = False if block.mask is None else block.mask
        masks.append(np.broadcast_to(mask, block.codes.shape)[index])
    as_asked = ..., None, np.argsort(order)
    all_codes, all_masks = (np.concatenate(parts, -1)[as_asked] for parts in (codes, masks))
    return Block(all_codes, all_masks if all_masks.any() else None, block.encoding)


class Source(Protocol):
    """Reads stored codes. It is small when pickled, and safe to call from any thread."""

    def read(self, window: Window) -> tuple[Array, Array | None]:
        """The codes, and a mask that is true at nodata if the file has a separate one."""


@dataclass(frozen=True)
class Origin:
    """How to open a field again."""

    spec: FileSpec
    identity: Identity
    is_by_intervals: bool = False
    """Whether `time=` has chosen among steps that have bounds."""


@dataclass(frozen=True)
class Field:
    """An operand with pixels: where its codes come from, what they mean, and where they lie."""

    name: str
    frame: Frame
    dtype: DType
    source: Source | None = None
    array: Array | None = None
    """In place of a source: the user's own array, of which each task is handed its window."""
    encodings: tuple[Encoding, ...] = (Encoding(),)
    """One for all, or one per entry of the dimension `band`, or else of the first."""
    screen: Screen = Screen()  # noqa: RUF009
    units: str | None = None
    long_name: str | None = None
    tile_shape: Mapping[str, int] = field(default_factory=dict)
    """The extent, by dimension, of what the file compresses as one: a tile, strip or chunk."""
    meaning: Meaning | None = None
    """What it is, if a model made the file."""
    variable: str | None = None
    """Its name within a store."""
    history: str | None = None
    is_categorical: bool = False
    """Whether its numbers are classes or flags, which must not be interpolated."""
    counts_downwards: bool = False
    """Whether its attributes say that it is a depth."""
    has_valid_times: bool = False
    """Whether its dates are those that a forecast is for. Its name may have the run's date."""
    origin: Origin | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def block(self, window: Window) -> Block:
        """The stored data in a window of a field that has a source."""
        sizes = self.frame.shape
        return self.block_at(tuple(range(n)[part] for n, part in zip(sizes, window, strict=True)))

    def block_at(self, picks: tuple[Picks, ...], array: Array | None = None) -> Block:
        """The stored data at some entries of each dimension.

        For a field with no source, `array` is that part of the user's array, if the task has it.
        """
        mask: Array | None = None
        if array is None and self.array is not None:
            part: Any = outer_index(self.array, picks)
            array = part.compute(scheduler="synchronous") if is_lazy(part) else part
        if self.source is not None:
            codes, mask = _read_picks(self.source, picks, self.dtype)
        elif array is None:
            raise ValueError(f"{self.name} has no source, and was given no array")
        elif type(array) is np.ndarray:  # which spares the import of numpy.ma
            codes = array
        elif isinstance(array, np.ma.MaskedArray):
            codes = array.data
            mask = None if array.mask is np.ma.nomask else np.asarray(array.mask)
        else:
            codes = np.asarray(array) if isinstance(array, np.generic) else array
        if codes.dtype.kind != self.dtype.kind:  # signed bytes that `_Unsigned` says are not
            codes = codes.view(self.dtype.newbyteorder(codes.dtype.byteorder))
        if len(self.encodings) == 1:
            return Block(codes, mask, self.encodings[0])
        axis = self.frame.dims.index("band") if "band" in self.frame.dims else 0
        encodings = [self.encodings[band] for band in picks[axis]] or self.encodings[:1]
        shape = tuple(-1 if k == axis else 1 for k in range(codes.ndim))
        return Block(codes, mask, stack(encodings, self.dtype, shape))

    @property
    def is_plain_integer(self) -> bool:
        """Whether its values are its codes, apart from those that are masked."""
        return self.dtype.kind in "iu" and all(
            (encoding.scale, encoding.offset, encoding.clip, encoding.recode, encoding.bits)
            == (1, 0, None, (), None)
            for encoding in self.encodings
        )

    def identities(self) -> list[Identity]:
        """The identities of the files that this field reads. An array has none."""
        return [self.origin.identity] if self.origin else []

    def __str__(self) -> str:
        units = [f"in {self.units}"] if self.units else []
        return f"{self.name}: " + ", ".join([self.dtype.name, *self.notes, *units])
