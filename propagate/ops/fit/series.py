"""What a fit is made from, with each series down one axis and the pixels along another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from propagate.engine.arrays import fits_float32
from propagate.engine.positions import Indices
from propagate.engine.reference import Reference
from propagate.engine.stage import Loader, Part, Placed
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Region, Shape, Window, as_positions, grow, windows

_MOST_VALUES, _MOST_LANES = 2**19, 2**13
"""Of one operand in a batch, and its pixels. The sums of that many stay in a processor's cache."""


class FitSeries(NamedTuple):
    """Pixels are given by their entries along the dimensions that are not fitted over."""

    data: Sequence[Placed]
    shape: Shape
    over: tuple[int, ...]

    @property
    def kept(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if dim not in self.over]

    @property
    def length(self) -> int:
        return math.prod(self.shape[dim] for dim in self.over)

    def _region(self, pixels: Region) -> Region:
        entries = dict(zip(self.kept, pixels, strict=True))
        return tuple(entries.get(dim, range(size)) for dim, size in enumerate(self.shape))

    def parts(self, pixels: Region) -> list[Part]:
        region = self._region(pixels)
        return [
            Part(x.stage, tuple(range(len(x.placement.dims))), x.placement.within(region))
            for x in self.data
        ]

    def batches(self, pixels: Region, scale: float = 1) -> Iterator[tuple[Window, Region]]:
        """The pixels a few at a time, each with its window among them."""
        shape = tuple(map(len, pixels))
        lanes = int(scale * min(_MOST_LANES, _MOST_VALUES // self.length))
        for window in windows(shape, grow((1,) * len(shape), shape, (), max(1, lanes))):
            yield window, tuple(x[span] for x, span in zip(pixels, window, strict=True))

    def decoded(self, loader: Loader, pixels: Region) -> list[Array]:
        """The data of these pixels as the kernels decode them, in float32 if that is exact."""
        arrays = []
        for placed, part in zip(self.data, self.parts(pixels), strict=True):
            is_narrow = (field := part.stage.stored_field) is not None and fits_float32(field)
            block, counts = loader.block_of(
                part, "float32" if is_narrow else "float64", decoded=True
            )
            loader.tally(counts)
            arrays.append(self._as_lanes(placed.placement.arranged(block.codes), pixels))
        return arrays

    def exact(self, reference: Reference, pixels: Region) -> list[Array]:
        """The same data as the reference decodes them."""
        positions, arrays = list(map(as_positions, self._region(pixels))), []
        for placed in self.data:
            dims = placed.placement.dims
            entries = [
                as_positions(x)[[0] if axis is None else positions[axis]] for x, axis, _ in dims
            ]
            indices = Indices(tuple(entries), tuple(along.axis for along in dims), len(self.shape))
            value, _ = reference.afresh().evaluate(placed.stage, indices, "float64")
            arrays.append(self._as_lanes(np.asarray(value, float), pixels))
        return arrays

    def _as_lanes(self, array: Array, pixels: Region) -> Array:
        array = array.reshape((1,) * (len(self.shape) - array.ndim) + array.shape)
        array, count = array.transpose(*self.over, *self.kept), len(self.over)
        steps, lanes = array.shape[:count], array.shape[count:]
        steps = tuple(self.shape[dim] for dim in self.over) if math.prod(steps) > 1 else steps
        lanes = tuple(map(len, pixels)) if math.prod(lanes) > 1 else lanes
        flat = np.broadcast_to(array, (*steps, *lanes)).reshape(math.prod(steps), math.prod(lanes))
        return np.ascontiguousarray(flat)
