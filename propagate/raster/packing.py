"""Results stored as integers."""

from dataclasses import dataclass

import numpy as np

from propagate.raster.array import Array

SATURATED, INFINITE = "saturated", "infinite"

CODES = {
    "uint8": ((0, 254), 255),
    "uint16": ((0, 65534), 65535),
    "int16": ((-32767, 32767), -32768),
}
"""The codes that span the range, and the one for nodata."""


@dataclass(frozen=True)
class Packing:
    dtype: str
    low: float
    high: float

    @property
    def codes(self) -> tuple[int, int]:
        return CODES[self.dtype][0]

    @property
    def nodata(self) -> int:
        return CODES[self.dtype][1]

    @property
    def scale(self) -> float:
        return (self.high - self.low) / (self.codes[1] - self.codes[0])

    @property
    def offset(self) -> float:
        return self.low - self.codes[0] * self.scale

    def position(self, values: Array) -> Array:
        """Where values fall among the codes, unrounded and unlimited."""
        return (values - self.offset) / self.scale

    def unpack(self, codes: Array) -> Array:
        return np.where(codes == self.nodata, np.nan, codes * self.scale + self.offset)
