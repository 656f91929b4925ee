"""Find which codes are valid by a band's `valid_range`, `valid_min` and `valid_max` tags.

CF wants that range in codes. But many packed files give it in physical units, and a file that has
been unpacked may still have the range of its old codes. Where the numbers themselves do not show
which is meant, a sample of the pixels does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from propagate.conventions.band_metadata import LEAST_DIVISOR, BandMetadata, Sample
from propagate.conventions.spec import show_range
from propagate.errors import PropagateError
from propagate.numerics.arrays import Array, DType
from propagate.numerics.encoding import Range

VALID_RANGE_TAGS = ("valid_range", "valid_min", "valid_max")

_KEY = "valid=LO:HI"
_SLACK = 0.01
"""In codes. A physical limit that was stored as float32 is not quite on its code."""


class ValidRange(NamedTuple):
    codes: Range | None
    """None if there is no range to apply."""
    source: str = ""
    """Where it came from, for a note."""
    warnings: tuple[str, ...] = ()


def tagged_valid_range(
    band: BandMetadata,
    name: str,
    scale: float,
    offset: float,
    masked: list[Range],
    sample: Sample | None,
) -> ValidRange:
    """The range in a band's tags, as codes.

    `scale` and `offset` are the file's own. The `masked` codes of the sample are left out.
    """
    tags = [tag for tag in VALID_RANGE_TAGS if tag in band.tags]
    if not tags:
        return ValidRange(None)
    stated, source = _stated_range(band, name), f"tag {tags[0]}"
    is_float, is_scaled = band.code_dtype.kind == "f", (scale, offset) != (1, 0)
    if is_float and not is_scaled and sample is not None:
        return _range_of_floats(band, name, stated, source, masked, sample)
    if is_float or not is_scaled or not scale:
        return ValidRange(stated, source)
    first, last = sorted((end - offset) / scale for end in stated)
    converted = first - _SLACK, last + _SLACK
    if _is_physical(stated, converted, band.code_dtype, masked, sample):
        return ValidRange(converted, f"{source} {show_range(stated)}, in physical units")
    return ValidRange(stated, source)


def _stated_range(band: BandMetadata, name: str) -> Range:
    if both := band.require_codes("valid_range", 2, name, _KEY):
        low, high = both
    else:
        (low,) = band.require_codes("valid_min", 1, name, _KEY) or [-math.inf]
        (high,) = band.require_codes("valid_max", 1, name, _KEY) or [math.inf]
    if not low <= high:
        raise PropagateError(
            f"{name} declares the empty valid range {low}:{high}. Replace it with {_KEY}."
        )
    return low, high


def _range_of_floats(
    band: BandMetadata, name: str, stated: Range, source: str, masked: list[Range], sample: Sample
) -> ValidRange:
    """The range of floats that may have been unpacked, with their old scale and range in tags."""
    scale = band.number("scale_factor") or 1
    offset = band.number("add_offset") or 0
    if (scale, offset) == (1, 0) or any(end % 1 for end in _finite_ends(stated)):
        return ValidRange(stated, source)
    values = _unmasked(np.ravel(sample()), masked)
    values = values[np.isfinite(values)]
    if (values % 1 == 0).all() and _keeps_a_pixel(stated, values):
        return ValidRange(stated, source)  # still codes
    factor = 1 / scale if abs(scale) >= LEAST_DIVISOR else scale
    low, high = sorted(end * factor + offset for end in stated)
    scaled = low - abs(factor) / 2, high + abs(factor) / 2
    if _keeps_a_pixel(scaled, values) or not values.size:
        return ValidRange(scaled, f"{source} {show_range(stated)}, scaled as the values were")
    if _keeps_a_pixel(stated, values):
        return ValidRange(stated, source)
    warning = (
        f"{name} has a valid range of {show_range(stated)} that fits its values neither "
        f"as it is nor scaled, so it was not applied. To set one, add {_KEY}."
    )
    return ValidRange(None, warnings=(warning,))


def _is_physical(
    stated: Range, converted: Range, dtype: DType, masked: list[Range], sample: Sample | None
) -> bool:
    """Whether packed integers have their range in physical units. `converted` is it as codes."""
    if any(end % 1 for end in _finite_ends(stated)):
        return True
    stated_fits, converted_fits = _fits(stated, dtype), _fits(converted, dtype)
    if converted_fits and not stated_fits:
        return True
    is_written_as_floats = any(isinstance(end, float) for end in _finite_ends(stated))
    if stated_fits == converted_fits and is_written_as_floats:
        return True
    if sample is None:
        return False
    codes = _unmasked(np.ravel(sample()).view(dtype), masked)
    return _keeps_a_pixel(converted, codes) and not _keeps_a_pixel(stated, codes)


def _finite_ends(span: Range) -> list[float]:
    return [end for end in span if math.isfinite(end)]


def _fits(span: Range, dtype: DType) -> bool:
    """Whether a range lies within an integer type's, give or take one code."""
    limits = np.iinfo(dtype)
    return all(limits.min - 1 <= end <= limits.max + 1 for end in _finite_ends(span))


def _unmasked(codes: Array, masked: list[Range]) -> Array:
    for low, high in masked:
        codes = codes[(codes < low) | (codes > high)]
    return codes


def _keeps_a_pixel(span: Range, codes: Array) -> bool:
    return bool(((codes >= span[0]) & (codes <= span[1])).any())
