"""Go behind a VRT to the tiles of its TIFFs, to read them or to see that they are whole.

GDAL stops inflating a tile once it has enough bytes, and so passes most damage on as pixels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.windows
from rasterio.io import DatasetReader
from rasterio.warp import transform_bounds

from propagate.paths import display_name
from propagate.raster.array import Array, DType
from propagate.sources import tiff_tiles, vrt_text
from propagate.sources.gdal_errors import GDAL_ERRORS
from propagate.sources.gdal_remote import file_named, real_name
from propagate.sources.vrt_bands import source_path

Area = tuple[slice, slice]
"""Rows and columns."""

_MOST_INNER_VRTS = 64
_SHRINKING_FOR_AN_OVERVIEW = 1.5
"""GDAL may read an overview of a source that is made smaller by this factor."""
_MARGIN = 4
"""The pixels that a resampling reads beyond a window."""
_PLAIN_PARTS = {"SourceFilename", "SourceBand", "SourceProperties", "SrcRect", "DstRect"}


class _Rectangle(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @property
    def size(self) -> tuple[float, float]:
        return self.width, self.height


class _Source(NamedTuple):
    name: str
    band: int | None
    """None for a mask."""
    taken: _Rectangle
    """The part of the source that is used."""
    placed: _Rectangle
    """Where that goes in the VRT."""
    nodata: float | None
    is_copied: bool
    """Whether its codes reach the VRT one for one, but for its nodata."""

    def area_behind(self, area: Area) -> Area:
        """The source's own pixels that make an area of the VRT."""
        (rows, columns), placed, taken = area, self.placed, self.taken
        return (
            _behind(rows, placed.top, placed.height, taken.top, taken.height),
            _behind(columns, placed.left, placed.width, taken.left, taken.width),
        )


def _behind(part: slice, at: float, length: float, start: float, own_length: float) -> slice:
    ratio = own_length / length
    first, last = max(part.start, at) - at, min(part.stop, at + length) - at
    return slice(math.floor(start + first * ratio), math.ceil(start + last * ratio))


@dataclass(frozen=True)
class _Band:
    sources: list[_Source]
    """Each lies over those before it."""
    boxes: Array
    """Where each is placed, to find those of an area quickly."""
    background: float | None
    """None unless the band is no more than its sources, side by side."""

    def sources_in(self, area: Area) -> list[_Source]:
        left, top, width, height = self.boxes.T
        touches = (top < area[0].stop) & (top + height > area[0].start)
        touches &= (left < area[1].stop) & (left + width > area[1].start)
        return [self.sources[k] for k in np.flatnonzero(touches)]


class VrtTiles:
    """The tiles behind an open VRT. Like the dataset, it belongs to one thread."""

    def __init__(self, dataset: DatasetReader, token: str, depth: int = 0) -> None:
        self._dataset, self._token, self._depth = dataset, token, depth
        root = ElementTree.fromstring(dataset.tags(ns="xml:VRT").get("xml:VRT", "<none/>"))
        self._bands = [_band_of(one, dataset) for one in root.findall("VRTRasterBand")]
        warped = root.find("GDALWarpOptions/SourceDataset")
        self._warped = None if warped is None else source_path(warped, dataset.name)
        self._inner: dict[str, VrtTiles | None] = {}
        self._warp_source: DatasetReader | None = None

    def read(self, bands: Sequence[int], area: Area) -> Array | None:
        """An area of some bands. None unless all is copied from TIFFs that are read directly."""
        shape = len(bands), *(part.stop - part.start for part in area)
        out = np.empty(shape, self._dataset.dtypes[bands[0] - 1])
        for plane, number in zip(out, bands, strict=True):
            band = self._bands[number - 1]
            sources = band.sources_in(area)
            if band.background is None or not all(one.is_copied for one in sources):
                return None
            plane[...] = band.background
            if not all(self._copy(source, area, plane) for source in sources):
                return None
        return out

    def _copy(self, source: _Source, area: Area, plane: Array) -> bool:
        file, behind = file_named(source.name), source.area_behind(area)
        if file is None or source.band is None:
            return False
        if not tiff_tiles.has_window(file, self._token, source.band, *behind, plane.dtype):
            return False
        with _naming(source.name):
            codes = tiff_tiles.read(file, self._token, [source.band], *behind)
        if codes is None:
            return False
        top = max(0, int(source.placed.top) - area[0].start)
        left = max(0, int(source.placed.left) - area[1].start)
        target = plane[top : top + codes.shape[1], left : left + codes.shape[2]]
        is_kept = True if source.nodata is None else ~_is_nodata(codes[0], source.nodata)
        np.copyto(target, codes[0], where=is_kept)
        return True

    def require_intact(self, bands: Sequence[int], area: Area) -> None:
        for name, own_bands, behind in self._parts(bands, area):
            if vrt_text.is_vrt(real_name(name)):
                if (inner := self._vrt_named(name)) is not None:
                    inner.require_intact(own_bands, behind)
            elif (file := file_named(name)) is not None:
                with _naming(name):
                    tiff_tiles.require_intact(file, self._token, own_bands, *behind)

    def _parts(self, bands: Sequence[int], area: Area) -> Iterator[tuple[str, list[int], Area]]:
        """The name, bands and area of each source that GDAL will read for an area."""
        for band in (self._bands[number - 1] for number in bands if number <= len(self._bands)):
            for source in band.sources_in(area):
                behind = source.area_behind(area)
                if source.taken.size != source.placed.size:
                    behind = _widened(behind)
                if source.band is not None and not self._may_take_an_overview(source):
                    yield source.name, [source.band], behind
        if self._warped is not None and (warped := self._behind_warp(self._warped, area)):
            yield self._warped, *warped

    def _may_take_an_overview(self, source: _Source) -> bool:
        """Whether GDAL may skip a source's full tiles, so that checking them would be a waste."""
        if source.taken.width < _SHRINKING_FOR_AN_OVERVIEW * source.placed.width:
            return False
        with rasterio.open(source.name, sharing=False) as dataset:
            return bool(dataset.overviews(1))

    def _behind_warp(self, name: str, area: Area) -> tuple[list[int], Area] | None:
        own = self._dataset
        source = self._warp_source = self._warp_source or rasterio.open(name, sharing=False)
        if not (own.crs and source.crs and source.transform.b == source.transform.d == 0):
            return None
        window = rasterio.windows.Window.from_slices(*area)
        try:
            bounds = transform_bounds(own.crs, source.crs, *own.window_bounds(window))
        except GDAL_ERRORS:
            return None
        if not np.isfinite(bounds).all():
            return None
        width, _, left, _, height, top = tuple(source.transform)[:6]
        corners = (np.reshape(bounds, (2, 2)) - (left, top)) / (width, height)
        columns, rows = (slice(math.floor(min(one)), math.ceil(max(one))) for one in corners.T)
        is_shrunk = columns.stop - columns.start > _SHRINKING_FOR_AN_OVERVIEW * window.width
        if is_shrunk and source.overviews(1):
            return None
        return list(source.indexes), _widened((rows, columns))

    def _vrt_named(self, name: str) -> VrtTiles | None:
        if name not in self._inner:
            if len(self._inner) > _MOST_INNER_VRTS:
                self._inner.clear()
            dataset = (
                rasterio.open(name, sharing=False)
                if self._depth < vrt_text.DEEPEST_NESTING
                else None
            )
            self._inner[name] = dataset and VrtTiles(dataset, self._token, self._depth + 1)
        return self._inner[name]


def _widened(area: Area) -> Area:
    rows, columns = (slice(part.start - _MARGIN, part.stop + _MARGIN) for part in area)
    return rows, columns


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"in {display_name(real_name(source))}, {error}") from None


def _is_nodata(codes: Array, nodata: float) -> Array:
    if math.isnan(nodata):
        return np.isnan(codes)
    if codes.dtype.kind != "f":
        return np.asarray(codes == nodata)
    code, epsilon = codes.dtype.type(nodata), np.finfo("f4").eps
    with np.errstate(over="ignore", invalid="ignore"):  # GDAL's own test, which is not exact
        return np.asarray((codes == code) | (abs(codes - code) < epsilon * abs(codes + code) * 2))


def _band_of(element: ElementTree.Element, dataset: DatasetReader) -> _Band:
    dtype = np.dtype(
        dataset.dtypes[int(element.get("band", "1")) - 1].replace("complex_int16", "F")
    )
    parts = [one for one in element if one.find("SourceFilename") is not None]
    sources = [_source_of(one, dataset, dtype) for one in parts]
    sources = [one for one in sources if min(*one.taken.size, *one.placed.size) > 0]
    is_plain = element.get("subClass", "VRTSourcedRasterBand") == "VRTSourcedRasterBand"
    is_plain &= len(sources) == sum(one.tag.endswith("Source") for one in element)
    is_plain &= element.find("Metadata/MDI[@key='NBITS']") is None
    background = float(element.findtext("NoDataValue", "0"))
    boxes = np.array([one.placed for one in sources], float).reshape(-1, 4)
    return _Band(sources, boxes, background if is_plain and _holds(dtype, background) else None)


def _source_of(element: ElementTree.Element, dataset: DatasetReader, dtype: DType) -> _Source:
    taken = _rectangle_in(element.find("SrcRect"), dataset)
    placed = _rectangle_in(element.find("DstRect"), dataset)
    band, nodata_text = element.findtext("SourceBand", "1"), element.findtext("NODATA")
    nodata = None if nodata_text is None else float(nodata_text)
    allowed = {"SimpleSource": _PLAIN_PARTS, "ComplexSource": {*_PLAIN_PARTS, "NODATA"}}
    is_copied = (
        {one.tag for one in element} <= allowed.get(element.tag, set())
        and taken.size == placed.size
        and all(float(number).is_integer() for number in (*taken, *placed))
        and (nodata is None or _holds(dtype, nodata))
    )
    name = element.find("SourceFilename")
    assert name is not None
    path = source_path(name, dataset.name)
    return _Source(path, int(band) if band.isdigit() else None, taken, placed, nodata, is_copied)


def _rectangle_in(element: ElementTree.Element | None, dataset: DatasetReader) -> _Rectangle:
    if element is None:
        return _Rectangle(0.0, 0.0, dataset.width, dataset.height)
    return _Rectangle(*(float(element.get(key, "0")) for key in ("xOff", "yOff", "xSize", "ySize")))


def _holds(dtype: DType, number: float) -> bool:
    """Whether the type has this very number."""
    if dtype.kind == "f":
        return math.isnan(number) or abs(number) <= np.finfo(dtype).max
    limits = np.iinfo(dtype) if dtype.kind in "iu" and dtype.itemsize < 8 else None
    return limits is not None and number.is_integer() and limits.min <= number <= limits.max
