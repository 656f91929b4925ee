"""Packing that products state in their own tags, put in terms of a scale, an offset and nodata.

Each convention removes the tags that it has used, so that the rest can be warned of.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace

from propagate.sources.band_metadata import BandMetadata
from propagate.sources.spec import FileSpec
from propagate.units import find

HDF4_TAGS = ("calibrated_nt", "scale_factor_err", "add_offset_err")
"""HDF4 writes these beside a scale, and they outlast a conversion to another format."""


def with_conventions(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    for convention in (_sentinel_2, _hdf4, _envi, _grib):
        band = convention(band, spec)
    return band


def _sentinel_2(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """Reflectance is (stored + offset) / quantification. GDAL reports both, and applies neither."""
    name = str(band.tags.get("BANDNAME", ""))
    divisor = band.number("BOA_QUANTIFICATION_VALUE") or band.number("QUANTIFICATION_VALUE")
    if not (name and divisor):
        return band
    rest = band.without_tags("QUANTIFICATION_VALUE|_ADD_OFFSET|SPECIAL_VALUE")
    if band.dtype.kind == "f":
        return band  # someone has worked on it, and the tags are left to be warned of
    if (band.scale, band.offset) != (
        1,
        0,
    ) or band.dtype.itemsize == 1:  # or the true-colour picture
        return rest
    if not re.fullmatch(r"B\d+A?", name):  # aerosol and water vapour have their own; classes none
        own = band.number(f"{name}_QUANTIFICATION_VALUE")
        return replace(rest, scale=1 / own, packing_source="Sentinel-2's") if own else rest
    offset = band.number("BOA_ADD_OFFSET") or band.number("RADIO_ADD_OFFSET") or 0
    if not offset and (band.number("PROCESSING_BASELINE") or 0) >= 4 and spec.offset is None:
        rest = rest.saying(
            "is of Sentinel-2's baseline 4 or later, and states no offset. Unless that has been "
            "removed already, add offset=-0.1; if it has, offset=0."
        )
    special = [(band.number(tag), f"tag {tag}") for tag in band.tags if "SPECIAL_VALUE" in tag]
    return replace(
        rest,
        scale=1 / divisor,
        offset=offset / divisor,
        packing_source="Sentinel-2's",
        offset_is_in_codes=True,
        more_nodata=(
            *band.more_nodata,
            *((code, tag) for code, tag in special if code is not None),
        ),
    )


def _hdf4(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """HDF4 defines scale·(stored - offset), but some products in it mean scale·stored + offset.

    MODIS's atmosphere products follow the definition, with an offset of whole codes. Its land
    temperature products do not, and have a scale of 1 or a fraction for an offset.
    """
    scale, offset = band.number("scale_factor") or 1, band.number("add_offset")
    is_applied = band.dtype.kind != "f" or band.cf or (band.scale, band.offset) != (1, 0)
    if not (offset and is_applied and any(tag in band.tags for tag in HDF4_TAGS)):
        return band
    readings = {"scale·(stored - offset)": -scale * offset, "scale·stored + offset": offset}
    if not any(math.isclose(band.offset, one, rel_tol=1e-6) for one in (0, *readings.values())):
        return band  # the band's own offset has been set by hand
    taken, other = list(readings)[:: 1 if offset % 1 == 0 and scale != 1 else -1]
    band = replace(band, scale=scale, offset=readings[taken], packing_source=f"tags, as {taken}")
    if spec.offset is not None:
        return band
    return band.saying(
        f"comes from HDF4, whose products differ in what add_offset means. It was read as {taken}, "
        f"which offset={readings[taken]:.9g} confirms. For {other}, add "
        f"offset={readings[other]:.9g}."
    )


def _envi(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    divisor = band.number("reflectance_scale_factor")
    if not divisor or divisor == 1 or (band.scale, band.offset) != (1, 0):
        return band
    source = "1 / the header's reflectance scale factor"
    rest = band.without_tags("reflectance_scale_factor")
    return replace(rest, scale=1 / divisor, packing_source=source)


def _grib(band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """Other programs see GDAL's conversion to °C, so `units=degC` on kelvins asks for that."""
    asked = find(spec.units or "", "temperature")
    is_kelvin = band.tags.get("GRIB_UNIT") == "[K]" and band.tags.get("units") == "K"
    if is_kelvin and asked and asked.offset and not band.offset:
        return replace(band, offset=-asked.offset, packing_source="from GRIB's kelvins")
    return band
