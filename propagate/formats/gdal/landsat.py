"""Landsat Collection 2 keeps each band's scale and offset in the scene's MTL file."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from xml.etree import ElementTree

from propagate.conventions.band_metadata import BandMetadata, ScaleError
from propagate.conventions.spec import FileSpec
from propagate.formats.gdal.remote import file_named, real_name
from propagate.paths import display_name
from propagate.storage.snapshot import open_binary

_BAND = re.compile(
    r"(?P<scene>L[COTEM]\d\d_L[12][A-Z]{2}_\d{6}_\d{8}_\d{8}_0[2-9]_[A-Z0-9]{2})"
    r"_(?:(?P<product>SR|ST)_)?B(?P<band>\d+(?:_VCID_\d)?)\.(?:TIFF?|tiff?)$"
)
_USUAL = {"SR": (2.75e-05, -0.2), "ST": (0.00341802, 149.0)}
"""The scale and offset of all scenes so far. They only serve as advice."""
_LAYERS = {
    **dict.fromkeys(("ATRAN", "EMIS", "EMSD"), 1e-4),
    **dict.fromkeys(("TRAD", "URAD", "DRAD"), 1e-3),
    **dict.fromkeys(("QA", "CDIST"), 1e-2),
}
"""The scales of what surface temperature was made from."""

Groups = Mapping[str, Mapping[str, str]]


def with_mtl(path: str, band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """A band's metadata, with what the MTL beside it says. `path` is GDAL's name for it."""
    layer = re.search(r"_L2SP_\w+_ST_([A-Z]+)\.TIF$", path)
    if (
        layer
        and layer[1] in _LAYERS
        and band.dtype.kind == "i"
        and not (band.is_scaled or spec.scale)
    ):
        return band.with_warning(
            f"is named as Landsat's ST_{layer[1]}, whose scale is in no file. Add "
            f"scale={_LAYERS[layer[1]]:g}; for its codes, scale=1."
        )
    named = _BAND.search(path)
    is_settled = spec.scale == 1 or (spec.scale is not None and spec.offset is not None)
    if named is None or band.dtype.kind != "u" or band.is_scaled or is_settled:
        return band
    groups, product, number = _mtl(path[: named.end("scene")]), named["product"], named["band"]
    if product is None:
        return band if spec.scale else _with_level_1_advice(band, groups, number)
    if product == "SR":
        group, key = "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS", f"REFLECTANCE_{{}}_BAND_{number}"
    else:
        group, key = "LEVEL2_SURFACE_TEMPERATURE_PARAMETERS", f"TEMPERATURE_{{}}_BAND_ST_B{number}"
    if (found := _scaling(groups, group, key)) is None:
        scale, offset = _USUAL[product]
        return band.with_warning(
            "is named as a Landsat band, and no MTL beside it gives its scale. Put the scene's MTL "
            f"there, or add scale={scale:g},offset={offset:g}; for its codes, scale=1,offset=0."
        )
    in_kelvins = {"units": "K"} if product == "ST" and spec.scale is None else {}
    return replace(
        band,
        scale=found[0],
        offset=found[1],
        packing_source="Landsat's MTL",
        offset_is_in_codes=True,
        tags={**band.tags, **in_kelvins},
        more_nodata=((0, "Landsat's fill"),) if band.nodata is None else (),
    )


def _with_level_1_advice(band: BandMetadata, groups: Groups, number: str) -> BandMetadata:
    """Level 1 has a scale for each of two quantities, and only the user knows which is meant."""
    choices = [
        f"scale={found[0]:g},offset={found[1]:g} for {what}"
        for name, what in (
            ("RADIANCE", "radiance"),
            ("REFLECTANCE", "reflectance times the sine of the sun's elevation"),
        )
        if (found := _scaling(groups, "LEVEL1_RADIOMETRIC_RESCALING", f"{name}_{{}}_BAND_{number}"))
    ]
    if not choices:
        return band
    return band.with_warning(
        f"holds Landsat's Level 1 codes. By its MTL, add {', or '.join(choices)}; for the codes, "
        "scale=1."
    )


def _scaling(groups: Groups, group: str, key: str) -> tuple[float, float] | None:
    try:
        return float(groups[group][key.format("MULT")]), float(groups[group][key.format("ADD")])
    except (KeyError, ValueError):  # a band that was not measured has NULL
        return None


def _mtl(scene: str) -> Groups:
    for suffix, parse in (("txt", _from_text), ("xml", _from_xml), ("json", _from_json)):
        if (file := file_named(name := f"{scene}_MTL.{suffix}")) is None:
            continue
        with open_binary(file) as opened:
            content = opened.read()
        try:
            return parse(content)
        except (ValueError, KeyError, ElementTree.ParseError) as error:
            raise ScaleError(
                f"cannot read {display_name(real_name(name))}: {error}. Fetch it again, or give "
                "the band's scale= and offset=."
            ) from None
    return {}


def _from_text(content: bytes) -> Groups:
    text = content.decode("utf-8-sig")
    innermost = re.findall(r"\bGROUP = (\w+)((?:(?!GROUP = ).)*)END_GROUP = \1\b", text, re.DOTALL)
    return {name: dict(re.findall(r"(\w+) = (\S+)", body)) for name, body in innermost}


def _from_xml(content: bytes) -> Groups:
    root = ElementTree.fromstring(content)
    return {group.tag: {one.tag: one.text or "" for one in group} for group in root}


def _from_json(content: bytes) -> Groups:
    return dict(json.loads(content)["LANDSAT_METADATA_FILE"])


def scales_among(numbers: Iterable[float]) -> list[float]:
    """Landsat's scales, as far as a formula with these numbers seems to apply them."""
    return [
        scale
        for number in numbers
        for scale, _ in _USUAL.values()
        if any(math.isclose(number, one, rel_tol=1e-2) for one in (scale, 1 / scale, 1e4 * scale))
    ]
