"""Decode stored codes in float64, with NumPy alone.

The kernels have a decoder of their own. If it were shared, both would agree on its bugs.
"""

import math

import numpy as np

from propagate.raster.array import Array, on_host
from propagate.raster.block import Block


def decode(block: Block) -> Array:
    """Physical values, with NaN for nodata."""
    block = block.map(on_host)
    codes, encoding = block.codes, block.encoding
    with np.errstate(all="ignore"):
        values = np.array(codes, np.float64)
        if np.ndim(encoding.scale) or encoding.scale != 1:
            values *= encoding.scale
        if np.ndim(encoding.offset) or encoding.offset:
            values += encoding.offset
    if encoding.clip is not None:
        np.clip(values, *encoding.clip, out=values)
    for low, high in encoding.masked:
        single = not np.ndim(low) and low == high
        np.copyto(
            values, np.nan, where=codes == low if single else (codes >= low) & (codes <= high)
        )
    if block.mask is not None:
        np.copyto(values, np.nan, where=block.mask)
    for code, value in encoding.recode:
        np.copyto(values, value, where=np.isnan(codes) if math.isnan(code) else codes == code)
    return values
