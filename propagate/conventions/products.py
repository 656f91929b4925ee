"""Packing that products state in their own tags, put in terms of a scale, an offset and nodata.

Each convention removes the tags that it has used, so that the rest can be warned of.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace

from propagate.conventions.band_metadata import BandMetadata, tagged_units
from propagate.conventions.spec import FileSpec
from propagate.units import find

FREEZING = 273.15
"""In kelvins."""
_OFFSET_FOR_KELVINS = -200
"""An offset below this, such as -273.15 or -459.67, cannot have been meant for °C."""
_MRMS = "CENTER=161"
_NEVER_NEGATIVE = re.compile(r"\[(mm|mm/hr|km.*|kg/m\^[23]|g/m\^3|%|min|flag|non-dim|flashes.*)\]")
HDF4_TAGS = ("calibrated_nt", "scale_factor_err", "add_offset_err")
"""HDF4 writes these beside a scale, and they outlast a conversion to another format."""


def with_conventions(band: BandMetadata, spec: FileSpec) -> BandMetadata:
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
    if not divisor or band.dtype.itemsize == 1:  # or it is the true-colour picture
        return rest
    offset: float = 0
    if is_reflectance:
        offset = band.number("BOA_ADD_OFFSET") or band.number("RADIO_ADD_OFFSET") or 0
    if band.dtype.kind == "f":
        doubt = (
            "holds floats with Sentinel-2's tags, which were not applied. If they are still codes, "
            f"add scale={1 / divisor:g},offset={offset / divisor:g},nodata=0; if not, scale=1."
        )
        is_settled = spec.scale == 1 or (spec.scale is not None and spec.offset is not None)
        return rest if is_settled else rest.with_warning(doubt)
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
    if not any(math.isclose(band.offset, one, rel_tol=1e-6) for one in (0, *readings.values())):
        return band  # the band's own offset has been set by hand
    taken, other = readings
    if offset % 1 != 0 or scale == 1:
        taken, other = other, taken
    band = replace(band, scale=scale, offset=readings[taken], packing_source=f"tags, as {taken}")
    band = replace(band, offset_is_in_codes=readings[taken] != offset)
    if spec.offset is not None:
        return band
    return band.with_warning(
        f"comes from HDF4, whose products differ in what add_offset means. It was read as {taken}, "
        f"which offset={readings[taken]:.9g} confirms. For {other}, add "
        f"offset={readings[other]:.9g}."
    )


def _envi(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """An ENVI header may have a reflectance scale factor, which divides the codes."""
    divisor = band.number("reflectance_scale_factor")
    if not divisor or divisor == 1 or band.dtype.kind == "f":
        return band  # on floats it is often stale, and is left to be warned of
    if band.is_scaled:
        doubt = (
            f"has a gain and a reflectance scale factor of {divisor:g}. Only the gain was applied."
        )
        return band.with_warning(doubt) if spec.scale is None else band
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
    wants_celsius = unit and unit.offset and not math.isclose(offset, -FREEZING, abs_tol=0.2)
    if wants_celsius:
        return replace(
            band, code_shift=-FREEZING, notes=(*band.notes, "GRIB's kelvins as °C first")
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
