"""Go behind a VRT to the sources under an area, to read their tiles or to check them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.windows
from rasterio.io import DatasetReader
from rasterio.warp import transform_bounds

from propagate.conventions.spec import FileSpec
from propagate.formats.gdal import vrt_text
from propagate.formats.gdal.remote import file_named, real_name, shown_name
from propagate.formats.gdal.vrt_bands import LaterSources, source_path, vrt_root
from propagate.formats.geotiff import checks as tiff_checks
from propagate.formats.geotiff import tiles as tiff_tiles
from propagate.formats.geotiff.checks import Area
from propagate.numerics.arrays import Array, DType
from propagate.storage.libgdal import gdal_errors
from propagate_kernels.device import read_buffer

_MOST_INNER_VRTS = 64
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
    uses_mask: bool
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


def _behind(part: slice, at: float, length: float, start: float, source_length: float) -> slice:
    """Along one axis: the source's pixels under a part of the VRT, in which it begins `at`."""
    ratio = source_length / length
    first, last = max(part.start, at) - at, min(part.stop, at + length) - at
    return slice(math.floor(start + first * ratio), math.ceil(start + last * ratio))


@dataclass(frozen=True)
class _Band:
    sources: list[_Source]
    """Each lies over those before it."""
    boxes: Array
    """Where each is placed, to find those of an area quickly."""
    background: float | None
    """The code where no source lies. None if the band does more than lay sources side by side."""
    later_sources: LaterSources

    def sources_in(self, area: Area) -> list[_Source]:
        left, top, width, height = self.boxes.T
        touches = (top < area[0].stop) & (top + height > area[0].start)
        touches &= (left < area[1].stop) & (left + width > area[1].start)
        return [self.sources[k] for k in np.flatnonzero(touches)]


class SourcePart(NamedTuple):
    """What GDAL reads of one source, at any depth."""

    name: str
    token: str
    bands: list[int]
    area: Area
    with_mask: bool
    shrunk_by: float
    later_sources: LaterSources | None

    def require_alike(self, spec: FileSpec) -> None:
        if self.later_sources and self.bands:
            self.later_sources.require_alike((self.name, self.bands[0]), spec)

    def require_intact(self) -> None:
        with _naming(self.name):
            tiff_checks.require_intact(
                self.name,
                self.token,
                self.bands,
                self.area,
                with_mask=self.with_mask,
                shrunk_by=self.shrunk_by,
            )


class VrtTiles:
    """The tiles behind an open VRT. Like the dataset, it belongs to one thread."""

    def __init__(self, dataset: DatasetReader, token: str, depth: int = 0) -> None:
        self._dataset, self._token, self._depth = dataset, token, depth
        root = vrt_root(dataset)
        self._bands = [_band_of(band, root, dataset) for band in root.findall("VRTRasterBand")]
        self._masks = [_band_of(band, root, dataset) for band in root.findall(".//MaskBand/*")]
        warped = root.find("GDALWarpOptions/SourceDataset")
        self._warped = None if warped is None else source_path(warped, dataset.name)
        self._inner: dict[str, VrtTiles] = {}
        self._warp_source: DatasetReader | None = None

    def read(self, bands: Sequence[int], area: Area) -> Array | None:
        """An area of some bands. None unless all is copied from TIFFs that are read directly."""
        shape = len(bands), *(part.stop - part.start for part in area)
        out = read_buffer(shape, self._dataset.dtypes[bands[0] - 1])
        for plane, number in zip(out, bands, strict=True):
            band = self._bands[number - 1]
            sources = band.sources_in(area)
            if band.background is None or not all(source.is_copied for source in sources):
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

    def sources_under(
        self, bands: Sequence[int], area: Area, with_mask: bool
    ) -> Iterator[SourcePart]:
        """Each source that GDAL will read for an area, and in turn those of any that is a VRT."""
        for part in self._parts(bands, area, with_mask):
            yield part
            if vrt_text.is_vrt(real_name(part.name)) and (inner := self._vrt_named(part.name)):
                for source in inner.sources_under(part.bands, part.area, part.with_mask):
                    yield source._replace(shrunk_by=source.shrunk_by * part.shrunk_by)

    def _parts(self, bands: Sequence[int], area: Area, with_mask: bool) -> Iterator[SourcePart]:
        wanted = [self._bands[number - 1] for number in bands if number <= len(self._bands)]
        for band in (*wanted, *(self._masks if with_mask else ())):
            for source in band.sources_in(area):
                behind = source.area_behind(area)
                if source.taken.size != source.placed.size:
                    behind = _widened(behind)
                numbers = [] if source.band is None else [source.band]
                shrunk_by = min(np.divide(source.taken.size, source.placed.size))
                yield SourcePart(
                    source.name,
                    self._token,
                    numbers,
                    behind,
                    source.uses_mask,
                    shrunk_by,
                    band.later_sources,
                )
        if self._warped is not None:
            yield self._behind_warp(self._warped, area)

    def _behind_warp(self, name: str, area: Area) -> SourcePart:
        """The part of a warped VRT's source under an area, or all where that cannot be told."""
        warped, window = self._dataset, rasterio.windows.Window.from_slices(*area)
        source = self._warp_source = self._warp_source or rasterio.open(name, sharing=False)
        behind, shrunk_by = (slice(0, source.height), slice(0, source.width)), 1.0
        with suppress(*gdal_errors(), ValueError, OverflowError):
            if warped.crs and source.crs:
                west, south, east, north = transform_bounds(
                    warped.crs, source.crs, *warped.window_bounds(window)
                )
                corners = [(x, y) for x in (west, east) for y in (south, north)]
                (~source.transform).itransform(corners)
                columns, rows = (
                    slice(math.floor(min(along)), math.ceil(max(along)))
                    for along in np.transpose(corners)
                )
                behind = _widened((rows, columns))
                shrunk_by = (columns.stop - columns.start) / window.width
        return SourcePart(name, self._token, list(source.indexes), behind, True, shrunk_by, None)

    def _vrt_named(self, name: str) -> VrtTiles | None:
        if self._depth >= vrt_text.DEEPEST_NESTING:
            return None
        if name not in self._inner:
            if len(self._inner) > _MOST_INNER_VRTS:
                self._inner.clear()
            dataset = rasterio.open(name, sharing=False)
            self._inner[name] = VrtTiles(dataset, self._token, self._depth + 1)
        return self._inner[name]


def _widened(area: Area) -> Area:
    rows, columns = (slice(part.start - _MARGIN, part.stop + _MARGIN) for part in area)
    return rows, columns


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"in {shown_name(source)}, {error}") from None


def _is_nodata(codes: Array, nodata: float) -> Array:
    if math.isnan(nodata):
        return np.isnan(codes)
    if codes.dtype.kind != "f":
        return np.asarray(codes == nodata)
    code, epsilon = codes.dtype.type(nodata), np.finfo("f4").eps
    with np.errstate(over="ignore", invalid="ignore"):  # GDAL's own test, which is not exact
        return np.asarray((codes == code) | (abs(codes - code) < epsilon * abs(codes + code) * 2))


def _band_of(
    element: ElementTree.Element, root: ElementTree.Element, dataset: DatasetReader
) -> _Band:
    number = int(element.get("band", "1"))
    dtype = np.dtype(dataset.dtypes[number - 1].replace("complex_int16", "F"))
    parts = [child for child in element if child.find("SourceFilename") is not None]
    sources = [_source_of(part, dataset, dtype) for part in parts]
    sources = [source for source in sources if min(*source.taken.size, *source.placed.size) > 0]
    is_plain = element.get("subClass", "VRTSourcedRasterBand") == "VRTSourcedRasterBand"
    is_plain &= len(sources) == sum(child.tag.endswith("Source") for child in element)
    is_plain &= element.find("Metadata/MDI[@key='NBITS']") is None
    background = float(element.findtext("NoDataValue", "0"))
    boxes = np.array([source.placed for source in sources], float).reshape(-1, 4)
    is_plain &= _holds(dtype, background)
    later_sources = LaterSources(root, element, dataset.name)
    return _Band(sources, boxes, background if is_plain else None, later_sources)


def _source_of(element: ElementTree.Element, dataset: DatasetReader, dtype: DType) -> _Source:
    taken = _rectangle_in(element.find("SrcRect"), dataset)
    placed = _rectangle_in(element.find("DstRect"), dataset)
    band, nodata_text = element.findtext("SourceBand", "1"), element.findtext("NODATA")
    nodata = None if nodata_text is None else float(nodata_text)
    allowed = {"SimpleSource": _PLAIN_PARTS, "ComplexSource": {*_PLAIN_PARTS, "NODATA"}}
    is_copied = (
        {child.tag for child in element} <= allowed.get(element.tag, set())
        and taken.size == placed.size
        and all(float(number).is_integer() for number in (*taken, *placed))
        and (nodata is None or _holds(dtype, nodata))
    )
    name = element.find("SourceFilename")
    assert name is not None
    path = source_path(name, dataset.name)
    number = int(band) if band.isdigit() else None
    uses_mask = number is None or element.findtext("UseMaskBand", "").lower() == "true"
    return _Source(path, number, uses_mask, taken, placed, nodata, is_copied)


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
