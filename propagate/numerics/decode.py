"""Decode stored codes in float64, with NumPy alone.

The kernels have a decoder of their own. If it were shared, both would agree on its bugs.
"""

import math

import numpy as np

from propagate.numerics.arrays import Array, on_host
from propagate.numerics.encoding import Block


def decode(block: Block) -> Array:
    """Physical values, with NaN for nodata."""
    block = block if isinstance(block.codes, np.ndarray) else block.map(on_host)
    codes, encoding = block.codes, block.encoding
    numbers, is_per_band = codes, isinstance(encoding.scale, np.ndarray)
    if encoding.bits is not None:
        first, last = encoding.bits
        all_ones = np.uint64(2 ** (last + 1 - first) - 1)
        numbers = (codes.astype(np.uint64) // np.uint64(2**first)) & all_ones
    with np.errstate(all="ignore"):
        values = np.array(numbers, np.float64)
        if is_per_band or encoding.scale != 1:
            values *= encoding.scale
        if is_per_band or encoding.offset:
            values += encoding.offset
    if encoding.clip is not None:
        np.clip(values, *encoding.clip, out=values)
    for low, high in encoding.masked:
        single = not is_per_band and low == high
        np.copyto(
            values, np.nan, where=codes == low if single else (codes >= low) & (codes <= high)
        )
    if encoding.keep is not None:
        is_kept = np.zeros(values.shape, bool)
        for low, high in encoding.keep:
            is_kept |= (numbers >= low) & (numbers <= high)
        np.copyto(values, np.nan, where=~is_kept)
    if block.mask is not None:
        np.copyto(values, np.nan, where=block.mask)
    for code, value in encoding.recode:
        np.copyto(values, value, where=np.isnan(codes) if math.isnan(code) else codes == code)
    return values
