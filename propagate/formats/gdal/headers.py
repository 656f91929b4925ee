"""Scales, nodata and units in headers that GDAL does not read: Landsat's and SNAP's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from xml.etree import ElementTree

from rasterio.io import DatasetReader

from propagate.conventions.band_metadata import BandMetadata, ScaleError
from propagate.conventions.products import LANDSAT_SCALES
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.gdal.remote import file_named, shown_name
from propagate.formats.geotiff.tiles import open_tiff
from propagate.paths import is_local
from propagate.storage.snapshot import open_binary

_BAND = re.compile(
    r"(?P<scene>L[COTEM]\d\d_L[12][A-Z]{2}_\d{6}_\d{8}_\d{8}_0[2-9]_[A-Z0-9]{2})"
    r"_(?:(?P<product>SR|ST)_)?B(?P<band>\d+(?:_VCID_\d)?)\.(?:TIFF?|tiff?)$"
)
_LAYER_SCALES = {
    **dict.fromkeys(("ATRAN", "EMIS", "EMSD"), 1e-4),
    **dict.fromkeys(("TRAD", "URAD", "DRAD"), 1e-3),
    **dict.fromkeys(("QA", "CDIST"), 1e-2),
}
"""The scales of the auxiliary layers of Landsat's surface temperature product."""

_LEVEL_1_QUANTITIES = {
    "RADIANCE": "radiance",
    "REFLECTANCE": "reflectance times the sine of the sun's elevation",
}
_SNAP_TIFF_TAG = 65000

Groups = Mapping[str, Mapping[str, str]]
"""The values in an MTL file, by group and key."""


def with_mtl(path: str, band: BandMetadata, spec: FileSpec) -> BandMetadata:
    """A band's metadata, with what the MTL beside it says. `path` is GDAL's name for it."""
    layer = re.search(rf"_L2SP_\w+_ST_({'|'.join(_LAYER_SCALES)})\.TIF$", path)
    if layer and band.dtype.kind == "i" and not (band.is_scaled or spec.scale):
        return band.with_warning(
            f"is named as Landsat's ST_{layer[1]}, whose scale is in no file. Add "
            f"scale={_LAYER_SCALES[layer[1]]:g}; for its codes, scale=1."
        )
    named = _BAND.search(path)
    if named is None or band.dtype.kind != "u" or band.is_scaled or spec.settles_scaling:
        return band
    groups, product, number = _read_mtl(path[: named.end("scene")]), named["product"], named["band"]
    if product is None:
        return band if spec.scale else _with_level_1_advice(band, groups, number)
    if product == "SR":
        group, key = "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS", f"REFLECTANCE_{{}}_BAND_{number}"
    else:
        group, key = "LEVEL2_SURFACE_TEMPERATURE_PARAMETERS", f"TEMPERATURE_{{}}_BAND_ST_B{number}"
    if (scaling := _scaling(groups, group, key)) is None:
        scale, offset = LANDSAT_SCALES[product]
        return band.with_warning(
            "is named as a Landsat band, and no MTL beside it gives its scale. Put the scene's MTL "
            f"there, or add scale={scale:g},offset={offset:g}; for its codes, scale=1,offset=0."
        )
    in_kelvins = {"units": "K"} if product == "ST" and spec.scale is None else {}
    return replace(
        band,
        scale=scaling[0],
        offset=scaling[1],
        packing_source="Landsat's MTL",
        offset_is_in_codes=True,
        tags={**band.tags, **in_kelvins},
        more_nodata=((0, "Landsat's fill"),) if band.nodata is None else (),
    )


def _with_level_1_advice(band: BandMetadata, groups: Groups, number: str) -> BandMetadata:
    """Level 1 has a scale for each of two quantities, and only the user knows which is meant."""
    choices = []
    for key, quantity in _LEVEL_1_QUANTITIES.items():
        if scaling := _scaling(groups, "LEVEL1_RADIOMETRIC_RESCALING", f"{key}_{{}}_BAND_{number}"):
            choices.append(f"scale={scaling[0]:g},offset={scaling[1]:g} for {quantity}")
    if not choices:
        return band
    return band.with_warning(
        f"holds Landsat's Level 1 codes. By its MTL, add {', or '.join(choices)}; for the codes, "
        "scale=1."
    )


def _scaling(groups: Groups, group: str, key: str) -> tuple[float, float] | None:
    """A scale and offset, whose keys have MULT and ADD in place of the `{}` in `key`."""
    try:
        return float(groups[group][key.format("MULT")]), float(groups[group][key.format("ADD")])
    except (KeyError, ValueError):  # a band that was not measured has NULL
        return None


def _read_mtl(scene: str) -> Groups:
    for suffix, parse in (("txt", _from_text), ("xml", _from_xml), ("json", _from_json)):
        if (file := file_named(name := f"{scene}_MTL.{suffix}")) is None:
            continue
        with open_binary(file) as opened:
            content = opened.read()
        try:
            return parse(content)
        except (ValueError, KeyError, ElementTree.ParseError) as error:
            raise ScaleError(
                f"cannot read {shown_name(name)}: {error}. Fetch it again, or give "
                "the band's scale= and offset=."
            ) from None
    return {}


def _from_text(content: bytes) -> Groups:
    text = content.decode("utf-8-sig")
    innermost = re.findall(r"\bGROUP = (\w+)((?:(?!GROUP = ).)*)END_GROUP = \1\b", text, re.DOTALL)
    return {name: dict(re.findall(r"(\w+) = (\S+)", body)) for name, body in innermost}


def _from_xml(content: bytes) -> Groups:
    root = ElementTree.fromstring(content)
    return {group.tag: {element.tag: element.text or "" for element in group} for group in root}


def _from_json(content: bytes) -> Groups:
    return dict(json.loads(content)["LANDSAT_METADATA_FILE"])


def header_beside(path: str) -> str | None:
    """`scene.dim`, for a band that is stored as `scene.data/Sigma0_VV.img`."""
    stem, suffix = os.path.splitext(
        os.path.dirname(os.path.abspath(path) if is_local(path) else path)
    )
    return f"{stem}.dim" if suffix == ".data" and file_named(f"{stem}.dim") else None


def with_snap_header(
    dataset: DatasetReader, bands: Sequence[int], declared: list[BandMetadata]
) -> list[BandMetadata]:
    """The bands' metadata, with what SNAP's header says of them if they have one."""
    text = _snap_header(dataset)
    if b"<Dimap_Document" not in text:
        return declared
    try:
        entries = [
            {part.tag: (part.text or "").strip() for part in entry}
            for entry in ElementTree.fromstring(text).iter("Spectral_Band_Info")
        ]
        entries = [entry for entry in entries if entry.get("VIRTUAL_BAND") != "true"]
        if dataset.driver == "ENVI":
            name = os.path.splitext(os.path.basename(dataset.name))[0]
            entries = [entry for entry in entries if entry.get("BAND_NAME") == name]
        if len(entries) == dataset.count:
            return [
                _with_snap_entry(entries[k - 1], metadata)
                for k, metadata in zip(bands, declared, strict=True)
            ]
    except (ElementTree.ParseError, ValueError):
        pass
    warning = (
        "has a SNAP header that does not fit its bands, so its scale and nodata were not used."
    )
    return [metadata.with_warning(warning) for metadata in declared]


def _snap_header(dataset: DatasetReader) -> bytes:
    name = header_beside(dataset.name) if dataset.driver == "ENVI" else dataset.name
    path = file_named(name) if name and dataset.driver in ("ENVI", "GTiff") else None
    if path is None:
        return b""
    if dataset.driver == "ENVI":
        with open_binary(path) as file:
            return file.read()
    try:
        with open_tiff(path) as tiff:
            text = tiff.pages.first.tags.valueof(_SNAP_TIFF_TAG, "")
    except PropagateError:
        raise
    except Exception:  # GDAL has opened it, and will say so if it cannot be read
        return b""
    return text.encode("latin-1", "replace") if isinstance(text, str) else b""


def _with_snap_entry(entry: dict[str, str], band: BandMetadata) -> BandMetadata:
    if unit := entry.get("PHYSICAL_UNIT"):
        band = replace(band, tags={**band.tags, "unit": unit})
    if entry.get("NO_DATA_VALUE_USED") == "true":
        code = float(entry.get("NO_DATA_VALUE", "")), "SNAP's header"
        band = replace(band, more_nodata=(*band.more_nodata, code))
    if term := entry.get("VALID_MASK_TERM"):
        band = band.with_warning(
            f"is valid only where {term}, by SNAP's header. That was not applied: give the band "
            "that it names as a mask, with bits= and keep= for a flag."
        )
    if entry.get("LOG10_SCALED") == "true":
        band = band.with_warning(
            "holds logarithms, by SNAP's header. Its quantity is 10**x of these values."
        )
    scale, offset = float(entry.get("SCALING_FACTOR", 1)), float(entry.get("SCALING_OFFSET", 0))
    if (scale, offset) == (1, 0) or band.is_scaled:
        return band
    if band.dtype.kind == "f" and "int" in entry.get("DATA_TYPE", ""):
        # Whether the floats are still codes is not known, so these are left to be warned of.
        return replace(band, tags={**band.tags, "SCALING_FACTOR": scale, "SCALING_OFFSET": offset})
    return replace(band, scale=scale, offset=offset, packing_source="SNAP's header")
