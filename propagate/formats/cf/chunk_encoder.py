"""Cut a part of a result into a store's chunks, compress them, and keep count of those stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from propagate.formats.geotiff.tile_encoder import pixel_checksum, tiles_in
from propagate.formats.variable import Variable
from propagate.numerics.arrays import Array, indexed
from propagate.raster.indexing import Shape, Window


class CompressedChunks(NamedTuple):
    """The payload of a store's writer: the chunks of one part of one variable."""

    variable_number: int
    data: dict[Shape, bytes]
    """By their index, which counts chunks along each axis."""
    checksum: int
    """Of the first chunk's pixels, for `Arrivals.read_back`."""


@dataclass(frozen=True)
class ChunkEncoder:
    variable_number: int
    tile: Shape
    nodata: float
    compress: Callable[[Array], bytes]

    def __call__(self, array: Array, window: Window) -> CompressedChunks:
        first = indexed(array, *map(slice, self.tile))
        tiles = tiles_in(array, window, self.tile, self.nodata)
        data = {index: self.compress(tile) for index, tile in tiles}
        return CompressedChunks(self.variable_number, data, pixel_checksum(first))


def encoders_for(
    variables: Sequence[Variable], compress: Callable[[Array], bytes]
) -> list[ChunkEncoder]:
    return [
        ChunkEncoder(number, one.tile, one.nodata, compress) for number, one in enumerate(variables)
    ]


class Arrivals:
    """Which chunks of a store have been written."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = variables
        self._has_come = [np.zeros(one.tile_counts, bool) for one in variables]
        self._checksums: list[dict[Shape, int]] = [{} for _ in variables]

    def note(self, chunks: CompressedChunks) -> None:
        for index in chunks.data:
            self._has_come[chunks.variable_number][index] = True
        self._checksums[chunks.variable_number][next(iter(chunks.data))] = chunks.checksum

    def require_all(self) -> None:
        if missing := sum(int(np.count_nonzero(~one)) for one in self._has_come):
            total = sum(math.prod(one.tile_counts) for one in self._variables)
            raise OSError(f"{missing} of its {total} chunks never arrived")

    def read_back(self, read: Callable[[str, Window], Array]) -> None:
        """Check the first, middle and last payload through the library, which wrote none."""
        for variable, checksums in zip(self._variables, self._checksums, strict=True):
            known = sorted(checksums)
            for index in {known[0], known[len(known) // 2], known[-1]}:
                pairs = zip(index, variable.tile, strict=True)
                window = tuple(slice(k * step, (k + 1) * step) for k, step in pairs)
                if pixel_checksum(read(variable.name, window)) != checksums[index]:
                    raise OSError(f"chunk {index} does not read back as it was written")
