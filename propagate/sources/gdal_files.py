"""Find every local file that a GDAL dataset reads, through any depth of VRTs."""

import os
import re
from xml.etree import ElementTree

import rasterio
from rasterio.io import DatasetReader

from propagate.paths import is_local
from propagate.sources import sidecars
from propagate.sources.gdal_errors import GDAL_ERRORS
from propagate.sources.identity import Files
from propagate.sources.snap import header_beside
from propagate.sources.vrt_bands import source_path

_HIDE_THEIR_SOURCES = {"GTI", "STACIT", "STACTA", "WMS", "WMTS", "WCS", "OGCAPI", "HTTP", "MRF"}
"""Drivers that list a file which only describes where the pixels are."""

_REMOTE = re.compile(r"/vsi(?!zip|gzip|tar|7z|rar|subfile)|(?<!vrt)://")
_ZARR_METADATA = (".zarray", ".zgroup", ".zmetadata", "zarr.json")


def files_of(dataset: DatasetReader) -> Files:
    search = _Search()
    # The effect of its own PAM file is in its encoding and grid, and its overviews are not read.
    own = [name for name in dataset.files if not name.endswith((sidecars.PAM, sidecars.OVERVIEWS))]
    search.add_dataset(dataset, own)
    return Files.of(search.paths, search.is_complete)


class _Search:
    def __init__(self) -> None:
        self.paths: list[str] = []
        self.is_complete = True
        self._opened: set[str] = set()

    def add_dataset(self, dataset: DatasetReader, names: list[str]) -> None:
        if dataset.driver in _HIDE_THEIR_SOURCES or _REMOTE.search(dataset.name):
            self.is_complete = False
        if dataset.driver == "ENVI" and (header := header_beside(dataset.name)):
            self.paths.append(header)
        has_sources = dataset.driver in ("VRT", "DERIVED")
        for name in (*names, *_mask_sources(dataset)):
            self._add_name(name)
            if has_sources and name != dataset.name:
                self._add_source(name)

    def _add_name(self, name: str) -> None:
        found = _files_named_in(name)
        self.is_complete &= bool(found)
        for path in found:
            # Of a Zarr store, GDAL lists the metadata and none of the chunks beside it.
            is_metadata = os.path.basename(path) in _ZARR_METADATA
            self.paths.append(os.path.dirname(path) if is_metadata else path)

    def _add_source(self, name: str) -> None:
        """A VRT lists its sources, but neither their sidecars nor their own sources."""
        key = os.path.realpath(name) if is_local(name) else name
        if key in self._opened or sidecars.is_pam(name) or not _files_named_in(name):
            return
        self._opened.add(key)
        if is_local(name):
            self.paths.append(os.path.abspath(name) + sidecars.PAM)
            if sidecars.is_tiff(name):  # a mosaic may have thousands
                self.paths += sidecars.beside_tiff(os.path.abspath(name))
                return
        try:
            with rasterio.open(name, sharing=False) as source:
                self.add_dataset(source, source.files)
        except GDAL_ERRORS:
            # Raw bytes are a source that opens only through the VRT, and has no other files.
            self.is_complete &= is_local(name)


def _mask_sources(dataset: DatasetReader) -> list[str]:
    """What the mask bands of a VRT read, which GDAL leaves out of its list of files."""
    text = dataset.tags(ns="xml:VRT").get("xml:VRT", "") if dataset.driver == "VRT" else ""
    if "<MaskBand" not in text:
        return []
    sources = ElementTree.fromstring(text).iterfind(".//MaskBand//SourceFilename")
    return [source_path(source, dataset.name) for source in sources]


def _files_named_in(name: str) -> list[str]:
    """A path itself, the a.nc of `NETCDF:"a.nc":t2m`, or the a.zip of `/vsizip/a.zip/b.tif`."""
    if is_local(name):
        return [os.path.abspath(name)]
    if _REMOTE.search(name):
        return []
    quoted = re.findall(r'"([^"]+)"', name)
    words = quoted or re.split(r"vrt://|/vsi\w+/|[:?,{}]", name)
    found = [_file_at_start(re.sub(r"/vsi\w+/", "", word)) for word in words]
    return [os.path.abspath(path) for path in found if path]


def _file_at_start(path: str) -> str | None:
    """The store at this path, or the file that it names or leads into."""
    if any(os.path.isfile(os.path.join(path, mark)) for mark in _ZARR_METADATA) and path:
        return path
    while path and not os.path.exists(path):
        path = os.path.dirname(path)
    return path if os.path.isfile(path) else None
