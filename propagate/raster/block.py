"""A window of an operand, as it is stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from propagate.raster.array import Array
from propagate.raster.encoding import Encoding


@dataclass(frozen=True)
class Block:
    """Part of an operand, as stored. `mask` is true at nodata, besides the encoding's own."""

    codes: Array
    mask: Array | None
    encoding: Encoding

    def map(self, change: Callable[[Array], Array]) -> Block:
        """Apply the same cut or transposition to all that varies by pixel or band."""
        mask = None if self.mask is None else change(self.mask)
        return Block(change(self.codes), mask, self.encoding.map_bands(change))
