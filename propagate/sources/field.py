"""An operand that has pixels, before any of them is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from propagate.raster.array import Array, DType
from propagate.raster.block import Block
from propagate.raster.encoding import Encoding, stack
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid
from propagate.raster.window import Window
from propagate.sources.identity import Identity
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
    like: Grid | None = None
    resampling: str = "nearest"
    relabelled: bool = False
    """Whether the user has since given it another grid or other dimensions."""

    def with_units(self, units: str) -> Origin:
        """As if the file had been opened with `units=`."""
        return replace(
            self,
            spec=replace(self.spec, units=units),
            identity=replace(self.identity, units=units),
        )


@dataclass(frozen=True)
class Field:
    """Where its codes come from, what they mean, and where they lie."""

    name: str
    frame: Frame
    dtype: DType
    source: Source | None = None
    array: Array | None = None
    """In place of a source: the user's own array, of which each task is handed its window."""
    encodings: tuple[Encoding, ...] = (Encoding(),)
    """One for all, or one per entry of the dimension `band`."""
    units: str | None = None
    long_name: str | None = None
    tile_shape: Mapping[str, int] = field(default_factory=dict)
    """The extent, by dimension, of what the file compresses as one: a tile, strip or chunk."""
    chunks: tuple[tuple[int, ...], ...] | None = None
    """The Dask chunks that the user chose."""
    origin: Origin | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def block(self, window: Window, array: Array | None = None) -> Block:
        """The stored data in a window of this field's own dimensions.

        A field with no source is handed that window of the user's array.
        """
        mask: Array | None = None
        if self.source is not None:
            codes, mask = self.source.read(window)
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
        axis = self.frame.dims.index("band")
        shape = tuple(-1 if k == axis else 1 for k in range(codes.ndim))
        return Block(codes, mask, stack(self.encodings[window[axis]], self.dtype, shape))

    def with_frame(self, frame: Frame) -> Field:
        """Under other labels. The dimensions correspond by position."""
        names = dict(zip(self.frame.dims, frame.dims, strict=True))
        unit = {names[dim]: size for dim, size in self.tile_shape.items() if dim in names}
        return replace(self, frame=frame, tile_shape=unit)

    def identities(self) -> list[Identity]:
        """Of the files that this field reads. An array has none."""
        return [self.origin.identity] if self.origin else []

    def __str__(self) -> str:
        units = [f"in {self.units}"] if self.units else []
        return f"{self.name}: " + ", ".join([self.dtype.name, *self.notes, *units])
