"""An operand that has pixels, before any of them is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from propagate.meaning import Meaning
from propagate.raster.array import Array, DType, is_lazy, on_host
from propagate.raster.block import Block
from propagate.raster.encoding import Encoding, stack
from propagate.raster.frame import Frame
from propagate.raster.picks import Picks, outer_index
from propagate.raster.window import Window
from propagate.sources.identity import Identity
from propagate.sources.scattered import read_picks
from propagate.sources.screening import Screen
from propagate.sources.spec import FileSpec


class Source(Protocol):
    """Reads stored codes. It is small when pickled, and safe to call from any thread."""

    def read(self, window: Window) -> tuple[Array, Array | None]:
        """The codes, and a mask that is true at nodata if the data has one besides."""


@dataclass(frozen=True)
class Origin:
    """How to open a field again."""

    spec: FileSpec
    identity: Identity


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
    """Whether its numbers are classes or flags, between which there is nothing."""
    counts_downwards: bool = False
    """Whether its attributes say that it is a depth."""
    has_valid_times: bool = False
    """Whether its dates are a forecast's targets, where its name may have the start."""
    origin: Origin | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def block(self, window: Window) -> Block:
        """The stored data in a window of a field that has a source."""
        sizes = self.frame.shape
        return self.block_at(tuple(range(n)[part] for n, part in zip(sizes, window, strict=True)))

    def block_at(self, picks: tuple[Picks, ...], array: Array | None = None) -> Block:
        """The stored data at some entries of each dimension.

        A field with no source is mostly handed that part of the user's array.
        """
        mask: Array | None = None
        if array is None and self.array is not None:
            part: Any = outer_index(self.array, picks)
            array = on_host(part.compute(scheduler="synchronous") if is_lazy(part) else part)
        if self.source is not None:
            codes, mask = read_picks(self.source.read, picks, self.dtype)
        elif array is None:
            raise ValueError(f"{self.name} has no source, and was given no array")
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
            (one.scale, one.offset, one.clip, one.recode, one.bits) == (1, 0, None, (), None)
            for one in self.encodings
        )

    def identities(self) -> list[Identity]:
        """The identities of the files that this field reads. An array has none."""
        return [self.origin.identity] if self.origin else []

    def __str__(self) -> str:
        units = [f"in {self.units}"] if self.units else []
        return f"{self.name}: " + ", ".join([self.dtype.name, *self.notes, *units])
