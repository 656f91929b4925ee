"""Warn of each tag that speaks of a scale, an offset or nodata, and that nothing has used."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from propagate.conventions.band_metadata import BandMetadata, letters_of, tag_numbers
from propagate.conventions.spec import FileSpec
from propagate.conventions.valid_range import VALID_RANGE_TAGS
from propagate.numerics.encoding import Encoding, nodata_codes

_READ_ELSEWHERE = ("scale_factor", "add_offset", "scales", "offsets")
_APPLIED_ALREADY = ("GRIB_missingValue",)
"""cfgrib has put NaN in its place, and only keeps the tag."""
_SCALE = re.compile(
    r".*(scal(e|ing)(factor|value)?|gain(value)?|multiplier|quantification(value)?|mult(band)?)s?|slope"
)
_OFFSET = re.compile(r".*(offset(value)?|addband)s?|intercept|bias")
_NODATA = re.compile(r".*(fill|nodata|missing|ignore|invalid|badvalue)(data)?(val|value|scaled)?s?")
_VALID = re.compile(r"valid(range|min|max)(imum)?")
_OF_SOMETHING_ELSE = re.compile(
    r"#|time|utc|date|header|line|samp|pixel|row|col|map|node|percent|count|number|gap|lat|lon"
    r"|(^|_)[xy](_|$|offset|scale)|statistics|gr[ae]y|bandpass",
)
"""GDAL lists another variable's attribute as `lat#scale_factor`."""


def unused_tag_warnings(band: BandMetadata, encoding: Encoding, spec: FileSpec) -> list[str]:
    """At most one warning for each part of the encoding, and none if the user gave that part."""
    found = {}
    for tag, numbers, word in _numeric_tags(band):
        shown = (
            f"has the tag {tag}={', '.join(f'{x:g}' for x in numbers[:3])}, which was not applied."
        )
        first = numbers[0]
        if _SCALE.fullmatch(word) and spec.scale is None and encoding.scale == 1:
            if first not in (0, 1) and math.isfinite(first):
                found["scale"] = (
                    f"{shown} Add scale={first:.9g} to multiply, scale={1 / first:.9g} to "
                    "divide, or scale=1 if the values are right as they are."
                )
        elif _OFFSET.fullmatch(word) and spec.offset is None and encoding.offset == 0:
            if first and math.isfinite(first):
                before = ""
                if encoding.scale != 1:
                    before = f"offset={first * encoding.scale:.9g} before it, "
                found["offset"] = (
                    f"{shown} Give offset={first:.9g} to add it after the scale, {before}or "
                    "offset=0 if the values are right as they are."
                )
        elif _NODATA.fullmatch(word) and not spec.nodata:
            for code in numbers:
                if not _is_masked(code, band, encoding):
                    found["nodata"] = f"{shown} If those pixels are nodata, add nodata={code:.9g}."
    limits = [tag for tag in band.outer_tags if _VALID.fullmatch(letters_of(tag))]
    if limits and spec.valid is None and band.tags.keys().isdisjoint(VALID_RANGE_TAGS):
        shown = " and ".join(f"{tag}={band.outer_tags[tag]}" for tag in limits)
        found["valid"] = (
            f"has {shown} in a group around it, which was not applied. If that holds for it, add "
            "valid=LO:HI; if not, valid=:."
        )
    return list(found.values())


def speaks_of_packing(tag: str) -> bool:
    word = letters_of(tag)
    speaks = any(pattern.fullmatch(word) for pattern in (_SCALE, _OFFSET, _NODATA))
    return speaks and not _OF_SOMETHING_ELSE.search(tag.lower())


def _numeric_tags(band: BandMetadata) -> Iterator[tuple[str, list[float], str]]:
    """The tags that speak of packing, each with its numbers and the letters of its name."""
    own = {
        tag: one
        for tag, one in band.tags.items()
        if tag not in (*_READ_ELSEWHERE, *_APPLIED_ALREADY)
    }
    outer = {tag: one for tag, one in band.outer_tags.items() if tag not in band.tags}
    for tag, value in (outer | own).items():
        if speaks_of_packing(str(tag)) and (numbers := tag_numbers(value)):
            yield tag, numbers, letters_of(tag)


def _is_masked(code: float, band: BandMetadata, encoding: Encoding) -> bool:
    """Whether a code is masked already, or is one that no pixel can have."""
    if band.dtype != band.code_dtype and band.code_dtype.kind == "u" and code < 0:
        code += 2 ** (8 * band.dtype.itemsize)
    span = nodata_codes((code, code), band.code_dtype)
    return span is None or any(low <= span[0] <= high for low, high in encoding.masked)
