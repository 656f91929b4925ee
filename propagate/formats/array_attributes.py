"""What a DataArray's attributes say about its values.

A scale in `attrs` is still to be applied, and one in `encoding` has been. Arithmetic, `where` and
`astype` keep the first and drop the second, so after those an attribute may be stale.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import rasterio

from propagate.conventions.band_metadata import BandMetadata, tag_numbers
from propagate.conventions.decoding import OTHER_NODATA, Decoding, decoding
from propagate.conventions.products import HDF4_TAGS
from propagate.conventions.spec import FileSpec
from propagate.conventions.valid_range import VALID_RANGE_TAGS
from propagate.errors import PropagateError
from propagate.formats.gdal.vrt_bands import declarations_through_vrts
from propagate.formats.joined_arrays import require_one_packing
from propagate.numerics.arrays import Array, DType, on_host
from propagate.numerics.encoding import Encoding, Range, codes_within

if TYPE_CHECKING:
    import xarray as xr

_CF_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_MASKS_LEFT_BY_XARRAY = (*VALID_RANGE_TAGS, "nodata", *OTHER_NODATA)


def array_decodings(array: xr.DataArray, name: str, keys: FileSpec) -> tuple[DType, list[Decoding]]:
    """The type of the codes, and one decoding for all or one per band."""
    if array.dtype == bool:  # a comparison keeps the attributes of what was compared
        array = array.drop_attrs(deep=False).drop_encoding()
    attrs, encoding = array.attrs | _tags_lost_by_rioxarray(array), array.encoding
    stored = np.dtype(encoding.get("dtype", array.dtype))
    was_integer = array.dtype.kind == "f" and stored.kind in "iu"
    if _is_scaled(encoding):
        of_array = _of_unpacked(array, attrs, stored, name)
        return array.dtype, [_with_keys(of_array, array.dtype, keys, name)]
    if keys.scale is None or (keys.offset is None and "add_offset" in attrs):
        require_one_packing(array, name, _is_scaled(attrs))
    if keys.scale is None and _is_scaled(attrs) and _may_be_computed(array, stored):
        raise PropagateError(
            f"{name} was computed from packed values, and its attrs still have their scale, which "
            "may or may not have been applied. Open the file with mask_and_scale=True. Or give "
            "propagate.open the array with its scale= and offset=, or with scale=1, offset=0 to "
            "take its values as they are."
        )
    if keys.scale == 1 and _is_scaled(attrs) and _may_be_computed(array, stored):
        attrs = {key: x for key, x in attrs.items() if key not in VALID_RANGE_TAGS}  # of codes
    if was_integer and "scales" not in attrs and "offsets" not in attrs:
        ranged = _with_valid_range(array, stored, attrs, name, is_scaled=False, scale=keys.scale)
        return array.dtype, [_with_keys(ranged, array.dtype, keys, name)]

    warnings: list[str] = []
    if _has_lost_its_encoding(array) and not _is_scaled(attrs):
        attrs, warnings = _without_stale_attributes(array, attrs, keys, name)
    declared = BandMetadata(array.dtype, attrs, cf=True)
    sample = None if array.chunks else partial(_sample_of, array)
    decodings = [decoding(band, keys, name, sample) for band in _by_band(array, declared, name)]
    return declared.code_dtype, [
        replace(of_band, warnings=(*of_band.warnings, *warnings)) for of_band in decodings
    ]


def _of_unpacked(
    array: xr.DataArray, attrs: Mapping[str, Any], stored: DType, name: str
) -> Decoding:
    """The masks that are left to apply to an array which xarray has scaled already."""
    encoding = array.encoding
    if array.dtype.kind == "f" and stored.kind in "iu" and "scales" not in encoding:
        tags = {key: encoding[key] for key in _CF_PACKING if key in encoding}
        tags |= {key: attrs[key] for key in _MASKS_LEFT_BY_XARRAY if key in attrs}
        unpacked = _with_valid_range(array, stored, tags, name, is_scaled=True)
    else:
        unpacked = Decoding(Encoding())
    if encoding.get("add_offset") and any(tag in attrs for tag in HDF4_TAGS):
        warning = (
            f"{name} comes from HDF4, whose add_offset xarray may have applied in the wrong "
            "way. Open the file with propagate.open."
        )
        return replace(unpacked, warnings=(*unpacked.warnings, warning))
    return unpacked


def _with_keys(of_array: Decoding, dtype: DType, keys: FileSpec, name: str) -> Decoding:
    """Add the user's keys to the decoding of an array that another library has made floats of."""
    if not keys.changes_values:
        return of_array
    given = decoding(
        BandMetadata(dtype, {}, of_array.encoding.scale, of_array.encoding.offset), keys, name
    )
    masked = (*(of_array.encoding.masked if keys.valid is None else ()), *given.encoding.masked)
    return Decoding(replace(given.encoding, masked=masked), given.notes, of_array.warnings)


def _is_scaled(described: Mapping[str, Any]) -> bool:
    per_band = "scales" in described or "offsets" in described
    return per_band or (described.get("scale_factor", 1), described.get("add_offset", 0)) != (1, 0)


def has_scale_to_apply(array: xr.DataArray) -> bool:
    return _is_scaled(array.attrs)


def _has_lost_its_encoding(array: xr.DataArray) -> bool:
    return "dtype" not in array.encoding and "source" not in array.encoding


def _sample_of(array: xr.DataArray) -> Array:
    return on_host(array.data.ravel()[:: 1 + array.size // 2**16])


def _may_be_computed(array: xr.DataArray, stored: DType) -> bool:
    """Whether its values may no longer be the codes that its attributes speak of."""
    is_float = array.dtype.kind == "f"
    if _has_lost_its_encoding(array):  # integers may also be codes that the user has labelled
        has_coords_of_a_file = any("source" in x.encoding for x in array.coords.values())
        return is_float or has_coords_of_a_file or "AREA_OR_POINT" in array.attrs
    was_integer = "int" in array.encoding.get("rasterio_dtype", stored.name)
    # Arithmetic in place keeps the encoding.
    return is_float and was_integer and not array.chunks and bool((_sample_of(array) % 1 > 0).any())


def _without_stale_attributes(
    array: xr.DataArray, attrs: dict[str, Any], keys: FileSpec, name: str
) -> tuple[dict[str, Any], list[str]]:
    """For an array that has lost its encoding: the attributes to go by, and any warning."""
    label = f"{name} {array.name!r}" if array.name else name
    if "scale_factor_err" in attrs and "scale_factor" in attrs and keys.scale is None:
        raise PropagateError(
            f"{label} has a scale_factor_err, so its file has a scale, which rioxarray has "
            "overwritten with 1. Open the file with propagate.open, or give the scale with "
            "propagate.open(array, scale=...)."
        )
    warnings = []
    if "scale_factor_err" in attrs and keys.scale is None:
        warnings.append(f"{label} has a scale_factor_err but no scale, and was used as it is.")
    ranges = [key for key in VALID_RANGE_TAGS if key in attrs and _are_integers(attrs[key])]
    if ranges and array.dtype.kind == "f" and "scale_factor" not in attrs:  # they may be of codes
        warnings.append(f"{label} holds floats, so its {ranges[0]} of integers was not applied.")
        attrs = {key: value for key, value in attrs.items() if key not in ranges}
    return attrs, [f"{text} To be sure, use propagate.open." for text in warnings]


def _are_integers(attribute: object) -> bool:
    numbers = tag_numbers(attribute)
    return numbers is not None and all(isinstance(number, int) for number in numbers)


def _by_band(array: xr.DataArray, declared: BandMetadata, name: str) -> list[BandMetadata]:
    """The metadata of each band that the array has, or one for all.

    rioxarray lists scales that differ, and only the band numbers follow a selection.
    """
    attrs = declared.tags
    lists = [attrs[key] for key in ("scales", "offsets") if key in attrs]
    if not lists:
        return [declared]
    numbers = np.ravel(array["band"]).tolist() if "band" in array.coords else [0]
    if not set(numbers) <= set(range(1, len(lists[0]) + 1)):
        raise PropagateError(
            f"{name} has a scale per band, but not the file's band numbers to match them by. "
            "Open it with mask_and_scale=True, or with propagate.open."
        )
    scales = attrs.get("scales", [attrs.get("scale_factor", 1)] * len(lists[0]))
    offsets = attrs.get("offsets", [attrs.get("add_offset", 0)] * len(lists[0]))
    return [
        replace(declared, scale=float(scales[int(k) - 1]), offset=float(offsets[int(k) - 1]))
        for k in numbers
    ]


def _tags_lost_by_rioxarray(array: xr.DataArray) -> dict[str, Any]:
    """Read a file's tags again, as rioxarray overwrites `scale_factor` with even a scale of 1."""
    stated = array.encoding | array.attrs
    source = array.encoding.get("source", "")
    if not (
        "int" in array.encoding.get("rasterio_dtype", "")
        and (stated.get("scale_factor"), stated.get("add_offset")) == (1, 0)
        and os.path.isfile(source)
    ):
        return {}
    with rasterio.open(source) as dataset:
        (band,) = declarations_through_vrts(dataset, [1], FileSpec(source, scale=1.0))
    tags = dict(band.tags)
    if band.is_scaled:  # that of a VRT's sources, or of SNAP's header
        tags |= {"scale_factor": band.scale, "add_offset": band.offset}
    hidden = [key for key in VALID_RANGE_TAGS if key not in array.attrs]
    return {key: tags[key] for key in ("scale_factor", "add_offset", *hidden) if key in tags}


def _with_valid_range(
    array: xr.DataArray,
    stored: DType,
    tags: Mapping[str, Any],
    name: str,
    is_scaled: bool,
    scale: float | None = None,
) -> Decoding:
    """Mask integers that were made floats, and perhaps scaled. xarray applies no valid range."""
    declared = BandMetadata(stored, tags, cf=True)
    packed = decoding(declared, FileSpec("", scale=scale), name)
    limits, encoding = np.iinfo(declared.code_dtype), packed.encoding
    factor, offset = (encoding.scale, encoding.offset) if is_scaled else (1, 0)
    masked: list[Range | None] = []
    for low, high in encoding.masked:
        ends = (
            -np.inf if low == limits.min else low - 0.5,
            np.inf if high == limits.max else high + 0.5,
        )
        first, last = sorted(end * factor + offset for end in ends)
        masked.append(codes_within((first, last), array.dtype))
    spans = tuple(filter(None, masked))
    if is_scaled:
        return Decoding(Encoding(masked=spans), ("decoded already",), packed.warnings)
    return replace(packed, encoding=replace(encoding, masked=spans))
