"""Find what a VRT's codes mean in its sources' tags, which GDAL does not pass on."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import rasterio
from rasterio.io import DatasetReader

from propagate.conventions.band_metadata import (
    FILL_TAGS,
    BandMetadata,
    ScaleError,
    doubtful_scales,
    tag_numbers,
    tagged_units,
)
from propagate.conventions.products import with_conventions
from propagate.conventions.spec import NO_KEYS, FileSpec
from propagate.conventions.valid_range import VALID_RANGE_TAGS
from propagate.errors import PropagateError
from propagate.formats.gdal.bands import declarations, require_size, require_whole
from propagate.formats.gdal.headers import with_mtl
from propagate.formats.gdal.remote import shown_name
from propagate.formats.gdal.vrt_text import DEEPEST_NESTING, beside
from propagate.paths import is_local
from propagate.raster.indexing import ceil_div
from propagate.storage.libgdal import gdal_errors
from propagate.units import is_same

_MOST_SOURCES = 64
"""Of a band's sources, the most whose tags are read as it is opened. A mosaic may have a hundred
thousand, so the others are compared with these when a chunk first reads them."""
_MASK_TAGS = (*FILL_TAGS, *VALID_RANGE_TAGS)
_CHANGE_THE_VALUES = ("ScaleRatio", "ScaleOffset", "LUT", "Exponent", "ColorTableComponent")

SourceBand = tuple[str, int]


def vrt_root(dataset: DatasetReader) -> ElementTree.Element:
    """A VRT's XML, as GDAL has understood it. Any other dataset gives an empty element."""
    return ElementTree.fromstring(dataset.tags(ns="xml:VRT").get("xml:VRT", "<none/>"))


def declarations_through_vrts(
    dataset: DatasetReader, bands: Sequence[int], spec: FileSpec, depth: int = 0
) -> list[BandMetadata]:
    """What a dataset says of each of these bands, and if it is a VRT, what their sources say."""
    declared = [with_mtl(dataset.name, metadata, spec) for metadata in declarations(dataset, bands)]
    if dataset.driver != "VRT" or depth > DEEPEST_NESTING or not len(root := vrt_root(dataset)):
        return declared
    elements, merged = root.findall("VRTRasterBand"), []
    for band, metadata in zip(bands, declared, strict=True):
        element = elements[band - 1]
        _require_whole_if_raw_band(element, dataset, metadata)
        names, rescaled = _source_bands(root, element, band, dataset.name)
        sources = {
            name: of_source
            for name in _sample(names)
            if (of_source := _source_metadata(name, spec, depth))
        }
        is_computed = element.find("PixelFunctionType") is not None
        changed = [_source_metadata(rescaled[0], spec, depth)] if rescaled else []
        changed += sources.values() if is_computed else []
        if any(of_source is not None and of_source.has_grib_temperature for of_source in changed):
            metadata = replace(metadata, is_made_from_grib_kelvins=True).with_warning(
                "computes on a GRIB temperature, which is read here in K, and by GDAL alone in °C. "
                "If it was made for °C, give the GRIB file itself."
            )
        merged.append(_merged(metadata, sources, is_computed, spec) if sources else metadata)
    return merged


def _sample(names: list[SourceBand]) -> list[SourceBand]:
    return names[:: ceil_div(len(names), _MOST_SOURCES) or 1]


class LaterSources:
    """Those of a VRT band's sources that were not looked at when it was opened."""

    def __init__(self, root: ElementTree.Element, element: ElementTree.Element, vrt: str) -> None:
        plain, rescaled = _source_bands(root, element, int(element.get("band", "1")), vrt)
        self._sample, self._plain = _sample(plain), set(plain)
        self._unseen = {*plain, *rescaled} - set(self._sample)
        self._has_nodata = element.find("NoDataValue") is not None
        self._sampled: list[dict[str, Any]] | None = None

    def require_alike(self, source: SourceBand, spec: FileSpec) -> None:
        """Raise if a source is cut short, or decodes unlike all that were sampled at opening."""
        if source not in self._unseen:
            return
        if (declared := _source_metadata(source, spec, 1)) is not None and source in self._plain:
            if self._sampled is None:
                sampled = (_source_metadata(name, spec, 1) for name in self._sample)
                self._sampled = [self._statements(metadata) for metadata in sampled if metadata]
            for key, stated in self._statements(declared).items():
                if stated is None or getattr(spec, key) not in (None, ()):
                    continue
                is_alike = is_same if key == "units" else operator.eq
                if not any(is_alike(stated, statements[key]) for statements in self._sampled):
                    raise PropagateError(
                        f"{spec.name} has a source, {shown_name(source[0])}, that differs from "
                        f"the others in its {key}. Give the files as a pattern, which decodes "
                        f"each by its own tags, or say what holds for all with {key}=."
                    )
        self._unseen.remove(source)

    def _statements(self, band: BandMetadata) -> dict[str, Any]:
        """What a source says of its codes, by the key that would replace that."""
        fills = [code for tag in FILL_TAGS for code in tag_numbers(band.tags.get(tag, "")) or ()]
        fills += [code for code, _ in band.more_nodata]
        codes = {code for code in (*fills, band.nodata) if not (code is None or math.isnan(code))}
        limits = [tag_numbers(band.tags.get(tag, "")) for tag in VALID_RANGE_TAGS]
        return {
            "scale": (_packing(band), doubtful_scales(band.tags)),
            "units": tagged_units(band.tags),
            "nodata": (codes - {band.nodata} if self._has_nodata else codes) or None,
            "valid": limits if any(limits) else None,
        }


def _require_whole_if_raw_band(
    element: ElementTree.Element, dataset: DatasetReader, band: BandMetadata
) -> None:
    name = element.find("SourceFilename")
    if element.get("subClass") == "VRTRawRasterBand" and name is not None:
        start, across, down = (
            int(element.findtext(f"{part}Offset", "0")) for part in ("Image", "Pixel", "Line")
        )
        last = start + max(0, across * (dataset.width - 1)) + max(0, down * (dataset.height - 1))
        path = source_path(name, dataset.name)
        require_size(path, last + band.dtype.itemsize, shown_name(path))


def _tags_as_text(band: BandMetadata) -> str:
    """A text that is the same for sources whose tags for nodata, range and scale agree."""
    tags = {tag: tag_numbers(band.tags.get(tag, "")) for tag in _MASK_TAGS}
    return repr((tags, [code for code, _ in band.more_nodata], doubtful_scales(band.tags)))


def _source_bands(
    root: ElementTree.Element, element: ElementTree.Element, band: int, vrt: str
) -> tuple[list[SourceBand], list[SourceBand]]:
    """The sources whose codes reach a band as they are, and those that the VRT rescales."""
    plain: list[SourceBand] = []
    rescaled: list[SourceBand] = []
    for source in element:
        name, number = source.find("SourceFilename"), source.findtext("SourceBand", "1")
        is_scaled = any(source.find(tag) is not None for tag in _CHANGE_THE_VALUES)
        if name is not None and number.isdigit():
            (rescaled if is_scaled else plain).append((source_path(name, vrt), int(number)))
    if (warped := root.find("GDALWarpOptions/SourceDataset")) is not None:
        mapping = root.find(f"GDALWarpOptions/BandList/BandMapping[@dst='{band}']")
        if mapping is not None:
            plain.append((source_path(warped, vrt), int(mapping.get("src", band))))
    return list(dict.fromkeys(plain)), rescaled


def source_path(element: ElementTree.Element, vrt: str) -> str:
    name = element.text or ""
    if element.get("relativeToVRT") != "1":
        return name
    if vrt.startswith("vrt://"):
        vrt = vrt.removeprefix("vrt://").partition("?")[0]
    folder = os.path.dirname(os.path.realpath(vrt) if is_local(vrt) else vrt)
    return beside(name, folder)


def _source_metadata(source: SourceBand, spec: FileSpec, depth: int) -> BandMetadata | None:
    path, band = source
    try:
        with rasterio.open(path, sharing=False) as dataset:
            if band > dataset.count or "complex" in dataset.dtypes[band - 1]:
                return None
            require_whole(dataset, shown_name(path))
            return declarations_through_vrts(dataset, [band], spec, depth + 1)[0]
    except gdal_errors():
        return None  # reading its pixels will say why


def _packing(band: BandMetadata) -> tuple[float, float]:
    band = with_conventions(band, NO_KEYS)
    if band.is_scaled or band.dtype.kind == "f":
        return band.scale, band.offset
    return band.number("scale_factor") or 1, band.number("add_offset") or 0


def _merged(
    of_vrt: BandMetadata, sources: dict[SourceBand, BandMetadata], is_computed: bool, spec: FileSpec
) -> BandMetadata:
    """A VRT band's metadata together with its sources'. What the VRT states itself comes first."""
    first = next(iter(sources.values()))
    packings = {_packing(source): shown_name(path) for (path, _), source in sources.items()}
    listed = " and ".join(f"{path} ({s:g}, {o:g})" for (s, o), path in list(packings.items())[:2])
    if is_computed:
        if spec.scale is None and _packing(of_vrt) == (1, 0) and set(packings) != {(1, 0)}:
            return of_vrt.with_warning(
                f"computes on its sources' codes, without the scale and offset of {listed}. "
                "Give the result's with scale= and offset=."
            )
        return of_vrt
    if len(packings) > 1 and spec.scale is None:
        raise ScaleError(
            f"{spec.name} joins sources that differ in scale and offset: {listed}. No one scale "
            "suits them, so unpack each first: propagate calc x x=SOURCE -o UNPACKED.tif."
        )
    if len(packings) > 1:
        of_vrt = of_vrt.with_warning(
            f"joins sources that differ in scale and offset, and all got yours: {listed}."
        )
    by_tags = {_tags_as_text(source): shown_name(path) for (path, _), source in sources.items()}
    if len(by_tags) > 1:
        of_vrt = of_vrt.with_warning(
            f"joins sources whose tags for nodata, range or scale differ, such as "
            f"{' and '.join([*by_tags.values()][:2])}. The first one's were used for all; to avoid "
            "that, unpack each with propagate calc."
        )
    units = {tagged_units(source.tags) for source in sources.values()} - {None}
    if not all(is_same(*pair) for pair in itertools.pairwise(units)):
        of_vrt = of_vrt.with_warning(
            f"joins sources in different units: {', '.join(sorted(map(str, units)))}."
        )
    is_from_kelvins = of_vrt.is_made_from_grib_kelvins or first.is_made_from_grib_kelvins
    source_warnings = [text for source in sources.values() for text in source.warnings]
    merged = replace(
        of_vrt,
        tags={**first.tags, **of_vrt.tags},
        is_grib_in_kelvins=first.is_grib_in_kelvins,
        is_made_from_grib_kelvins=is_from_kelvins,
        more_nodata=(*of_vrt.more_nodata, *first.more_nodata),
        warnings=(*of_vrt.warnings, *source_warnings),
    )
    holds_codes_as_floats = of_vrt.dtype.kind == "f" and first.dtype.kind != "f"
    if _packing(of_vrt) == (1, 0) and (holds_codes_as_floats or first.is_scaled):
        scale, offset = _packing(first)
        merged = replace(merged, scale=scale, offset=offset, packing_source="its sources'")
        merged = replace(merged, offset_is_in_codes=first.offset_is_in_codes)
    codes = [
        source.nodata
        for source in sources.values()
        if source.nodata is not None and not math.isnan(source.nodata)
    ]
    if of_vrt.nodata is None and codes and not spec.nodata:
        merged = merged.with_warning(
            f"has no nodata code, but its sources have {codes[0]:.9g}. Add nodata={codes[0]:.9g} "
            "to mask that, or nodata=none to keep it."
        )
    return merged
