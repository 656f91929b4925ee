"""A file that a TIFF's tiles are appended to as they arrive, and where each of them lies."""

from __future__ import annotations

import math
from typing import BinaryIO

import numpy as np
from rasterio.io import DatasetReader

from propagate.output.tile_encoder import TileEncoder, Tiles, pixel_checksum


class TileLog:
    """The offsets and lengths of one image's tiles. Each overview of a COG is an image too."""

    def __init__(self, encoder: TileEncoder) -> None:
        self.encoder, count = encoder, math.prod(encoder.tile_counts)
        self.offsets, self.lengths = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._checksums: dict[int, int] = {}

    def append(self, file: BinaryIO, tiles: Tiles) -> int:
        """Write the tiles at the end of the file, and give the number of bytes written."""
        start, lengths = file.tell(), np.array([len(data) for data in tiles.data])
        file.writelines(tiles.data)
        self.offsets[tiles.numbers] = start + lengths.cumsum() - lengths
        self.lengths[tiles.numbers] = lengths
        self._checksums[tiles.numbers[0]] = tiles.checksum
        return int(lengths.sum())

    def require_all(self) -> None:
        if missing := int(np.count_nonzero(self.lengths == 0)):
            raise OSError(f"{missing} of its {self.lengths.size} tiles never arrived")

    def read_back(self, dataset: DatasetReader) -> None:
        """Check the first, middle and last payload through GDAL, which wrote none of them."""
        known, side = sorted(self._checksums), self.encoder.side
        for number in {known[0], known[len(known) // 2], known[-1]}:
            index = np.unravel_index(number, (dataset.count, *self.encoder.tile_counts[-2:]))
            band, row, column = map(int, index)
            rows = row * side, min((row + 1) * side, dataset.height)
            columns = column * side, min((column + 1) * side, dataset.width)
            pixels = dataset.read(band + 1, window=(rows, columns))
            if pixel_checksum(pixels) != self._checksums[number]:
                raise OSError(f"tile {number} does not read back as it was written")
