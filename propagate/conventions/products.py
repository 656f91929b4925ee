"""Packing that products state in their own tags, and warnings of the tags that are left.

Each convention removes the tags that it has used, so that the rest can be warned of.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from propagate.conventions.band_metadata import (
    BandMetadata,
    letters_of,
    tag_numbers,
    tagged_units,
)
from propagate.conventions.spec import FileSpec
from propagate.conventions.valid_range import VALID_RANGE_TAGS
from propagate.numerics.encoding import Encoding, nodata_codes
from propagate.units import find

_FREEZING = 273.15
"""In kelvins."""
_OFFSET_FOR_KELVINS = -200
"""An offset below this, such as -273.15 or -459.67, cannot have been meant for °C."""
_MRMS = "CENTER=161"
_NEVER_NEGATIVE = re.compile(r"\[(mm|mm/hr|km.*|kg/m\^[23]|g/m\^3|%|min|flag|non-dim|flashes.*)\]")
HDF4_TAGS = ("calibrated_nt", "scale_factor_err", "add_offset_err")
"""HDF4 writes these beside a scale, and they outlast a conversion to another format."""


def with_conventions(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """Turn a product's own tags into the band's scale, offset and nodata codes."""
    for convention in (_sentinel_2, _hdf4, _envi, _grib, _mrms):
        band = convention(band, spec)
    return band


def _sentinel_2(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """Reflectance is (stored + offset) / quantification. GDAL reports both, and applies neither."""
    name = str(band.tags.get("BANDNAME", ""))
    divisor = band.number("BOA_QUANTIFICATION_VALUE") or band.number("QUANTIFICATION_VALUE")
    if not (name and divisor):
        return band
    rest = band.without_tags("QUANTIFICATION_VALUE|_ADD_OFFSET|SPECIAL_VALUE")
    is_reflectance = re.fullmatch(r"B\d+A?", name) is not None
    if not is_reflectance:  # aerosol and water vapour have their own; classes have none
        divisor = band.number(f"{name}_QUANTIFICATION_VALUE")
    if not divisor or band.dtype.itemsize == 1:  # bytes are the true-colour picture
        return rest
    offset: float = 0
    if is_reflectance:
        offset = band.number("BOA_ADD_OFFSET") or band.number("RADIO_ADD_OFFSET") or 0
    if band.dtype.kind == "f":
        warning = (
            "holds floats with Sentinel-2's tags, which were not applied. If they are still codes, "
            f"add scale={1 / divisor:g},offset={offset / divisor:g},nodata=0; if not, scale=1."
        )
        return rest if spec.settles_scaling else rest.with_warning(warning)
    special = {tag: band.number(tag) for tag in band.tags if "SPECIAL_VALUE" in tag}
    codes = [(code, f"tag {tag}") for tag, code in special.items() if code is not None]
    rest = replace(rest, more_nodata=(*band.more_nodata, *codes))
    needs_offset = is_reflectance and (offset or (band.number("PROCESSING_BASELINE") or 0) >= 4)
    if needs_offset and (band.is_scaled or not offset) and not band.offset and spec.offset is None:
        rest = rest.with_warning(
            "is of Sentinel-2's baseline 4 or later, and no offset was applied. Unless that has "
            f"been removed already, add offset={(offset or -1000) / divisor:g}; "
            "if it has, offset=0."
        )
    if band.is_scaled:
        return rest
    return replace(
        rest,
        scale=1 / divisor,
        offset=offset / divisor,
        packing_source="Sentinel-2's",
        offset_is_in_codes=True,
    )


def _hdf4(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """HDF4 defines scale·(stored - offset), but some products in it mean scale·stored + offset.

    MODIS's atmosphere products follow the definition, with an offset of whole codes. Its land
    temperature products do not, and have a scale of 1 or a fraction for an offset.
    """
    scale, offset = band.number("scale_factor") or 1, band.number("add_offset")
    is_applied = band.dtype.kind != "f" or band.cf or band.is_scaled
    if not (offset and is_applied and any(tag in band.tags for tag in HDF4_TAGS)):
        return band
    readings = {"scale·(stored - offset)": -scale * offset, "scale·stored + offset": offset}
    if not any(math.isclose(band.offset, known, rel_tol=1e-6) for known in (0, *readings.values())):
        return band  # the band's own offset has been set by hand
    taken, rejected = readings
    if offset % 1 != 0 or scale == 1:
        taken, rejected = rejected, taken
    band = replace(band, scale=scale, offset=readings[taken], packing_source=f"tags, as {taken}")
    band = replace(band, offset_is_in_codes=readings[taken] != offset)
    if spec.offset is not None:
        return band
    return band.with_warning(
        f"comes from HDF4, whose products differ in what add_offset means. It was read as {taken}, "
        f"which offset={readings[taken]:.9g} confirms. For {rejected}, add "
        f"offset={readings[rejected]:.9g}."
    )


def _envi(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """An ENVI header may have a reflectance scale factor, which divides the codes."""
    divisor = band.number("reflectance_scale_factor")
    if not divisor or divisor == 1 or band.dtype.kind == "f":
        return band  # on floats it is often stale, and is left to be warned of
    if band.is_scaled:
        warning = (
            f"has a gain and a reflectance scale factor of {divisor:g}. Only the gain was applied."
        )
        return band.with_warning(warning) if spec.scale is None else band
    source = "1 / the header's reflectance scale factor"
    rest = band.without_tags("reflectance_scale_factor")
    return replace(rest, scale=1 / divisor, packing_source=source)


def _grib(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """Give a GRIB temperature in °C, where the user's unit or a VRT's asks for that.

    GDAL converts it so for other programs. Here it is otherwise read in kelvins.
    """
    if not band.is_grib_in_kelvins:
        return band
    unit = find(spec.units or tagged_units(band.tags) or "", "temperature")
    offset = band.offset if spec.offset is None else spec.offset
    wants_celsius = unit and unit.offset and not math.isclose(offset, -_FREEZING, abs_tol=0.2)
    if wants_celsius:
        return replace(
            band, code_shift=-_FREEZING, notes=(*band.notes, "GRIB's kelvins as °C first")
        )
    scale = band.scale if spec.scale is None else spec.scale
    if (scale, offset) != (1, 0) and offset > _OFFSET_FOR_KELVINS:
        return band.with_warning(
            "is a GRIB temperature, so its scale and offset apply to its kelvins, where GDAL alone "
            "mostly gives °C. If they were meant for °C, convert it in a formula instead."
        )
    return band


def _mrms(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """NOAA's radar mosaic MRMS has codes for "missing" and "no coverage" in place of a bitmap."""
    tags = band.tags
    if not (
        str(tags.get("GRIB_IDS")).startswith(_MRMS)
        and str(tags.get("GRIB_DISCIPLINE")).startswith("209")
    ):
        return band
    is_rain = str(tags.get("GRIB_PDS_TEMPLATE_NUMBERS")).startswith("6 ")
    codes = [-9999, -999, -99]
    if is_rain or _NEVER_NEGATIVE.fullmatch(str(tags.get("GRIB_UNIT"))):
        codes = [-9999, -999, -3, -1]
    return replace(band, more_nodata=(*band.more_nodata, *((code, "MRMS's") for code in codes)))


_APPLIED_ELSEWHERE = ("scale_factor", "add_offset", "scales", "offsets", "GRIB_missingValue")
"""cfgrib has put NaN in place of the last, and only keeps the tag."""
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
"""Tags that scale a time or a position, and GDAL's `lat#scale_factor` for another variable's."""


def unused_tag_warnings(band: BandMetadata, encoding: Encoding, spec: FileSpec) -> list[str]:
    """At most one warning for each part of the encoding, and none if the user gave that part."""
    by_key = {}
    for tag, numbers, word in _numeric_tags(band):
        shown = (
            f"has the tag {tag}={', '.join(f'{x:g}' for x in numbers[:3])}, which was not applied."
        )
        first = numbers[0]
        if _SCALE.fullmatch(word) and spec.scale is None and encoding.scale == 1:
            if first not in (0, 1) and math.isfinite(first):
                by_key["scale"] = (
                    f"{shown} Add scale={first:.9g} to multiply, scale={1 / first:.9g} to "
                    "divide, or scale=1 if the values are right as they are."
                )
        elif _OFFSET.fullmatch(word) and spec.offset is None and encoding.offset == 0:
            if first and math.isfinite(first):
                before = ""
                if encoding.scale != 1:
                    before = f"offset={first * encoding.scale:.9g} before it, "
                by_key["offset"] = (
                    f"{shown} Give offset={first:.9g} to add it after the scale, {before}or "
                    "offset=0 if the values are right as they are."
                )
        elif _NODATA.fullmatch(word) and not spec.nodata:
            for code in numbers:
                if not _is_masked(code, band, encoding):
                    by_key["nodata"] = f"{shown} If those pixels are nodata, add nodata={code:.9g}."
    limits = [tag for tag in band.outer_tags if _VALID.fullmatch(letters_of(tag))]
    if limits and spec.valid is None and band.tags.keys().isdisjoint(VALID_RANGE_TAGS):
        shown = " and ".join(f"{tag}={band.outer_tags[tag]}" for tag in limits)
        by_key["valid"] = (
            f"has {shown} in a group around it, which was not applied. If that holds for it, add "
            "valid=LO:HI; if not, valid=:."
        )
    return list(by_key.values())


def speaks_of_packing(tag: str) -> bool:
    """Whether a tag's name suggests a scale, an offset or a nodata code of the values."""
    word = letters_of(tag)
    speaks = any(pattern.fullmatch(word) for pattern in (_SCALE, _OFFSET, _NODATA))
    return speaks and not _OF_SOMETHING_ELSE.search(tag.lower())


def _numeric_tags(band: BandMetadata) -> Iterator[tuple[str, list[float], str]]:
    """The tags that speak of packing, each with its numbers and the letters of its name."""
    of_band = {tag: text for tag, text in band.tags.items() if tag not in _APPLIED_ELSEWHERE}
    outer = {tag: text for tag, text in band.outer_tags.items() if tag not in band.tags}
    for tag, value in (outer | of_band).items():
        if speaks_of_packing(str(tag)) and (numbers := tag_numbers(value)):
            yield tag, numbers, letters_of(tag)


def _is_masked(code: float, band: BandMetadata, encoding: Encoding) -> bool:
    """Whether a code is masked already, or is one that no pixel can have."""
    if band.dtype != band.code_dtype and band.code_dtype.kind == "u" and code < 0:
        code += 2 ** (8 * band.dtype.itemsize)
    span = nodata_codes((code, code), band.code_dtype)
    return span is None or any(low <= span[0] <= high for low, high in encoding.masked)


LANDSAT_SCALES = {"SR": (2.75e-05, -0.2), "ST": (0.00341802, 149.0)}
"""The scale and offset of Landsat's Level 2 products. They are suggested, and never applied."""


def landsat_scales_among(numbers: Iterable[float]) -> list[float]:
    """Those of Landsat's scales that a formula with these numbers seems to apply."""
    return [
        scale
        for number in numbers
        for scale, _ in LANDSAT_SCALES.values()
        if any(
            math.isclose(number, known, rel_tol=1e-2) for known in (scale, 1 / scale, 1e4 * scale)
        )
    ]
