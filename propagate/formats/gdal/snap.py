"""ESA's SNAP keeps scales, nodata and units in an XML header that GDAL does not read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from xml.etree import ElementTree

from rasterio.io import DatasetReader

from propagate.conventions.band_metadata import BandMetadata
from propagate.errors import PropagateError
from propagate.formats.gdal.remote import file_named
from propagate.formats.geotiff.header import open_tiff
from propagate.paths import is_local
from propagate.storage.snapshot import open_binary

_TIFF_TAG = 65000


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
    text = _header(dataset)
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
            return [_applied(entries[k - 1], one) for k, one in zip(bands, declared, strict=True)]
    except (ElementTree.ParseError, ValueError):
        pass
    doubt = "has a SNAP header that does not fit its bands, so its scale and nodata were not used."
    return [one.with_warning(doubt) for one in declared]


def _header(dataset: DatasetReader) -> bytes:
    name = header_beside(dataset.name) if dataset.driver == "ENVI" else dataset.name
    path = file_named(name) if name and dataset.driver in ("ENVI", "GTiff") else None
    if path is None:
        return b""
    if dataset.driver == "ENVI":
        with open_binary(path) as file:
            return file.read()
    try:
        with open_tiff(path) as tiff:
            text = tiff.pages.first.tags.valueof(_TIFF_TAG, "")
    except PropagateError:
        raise
    except Exception:  # GDAL has opened it, and will say so if it cannot be read
        return b""
    return text.encode("latin-1", "replace") if isinstance(text, str) else b""


def _applied(entry: dict[str, str], band: BandMetadata) -> BandMetadata:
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
