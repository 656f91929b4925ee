"""Find every file that a GDAL dataset reads, through any depth of VRTs."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import rasterio
from rasterio.io import DatasetReader

from propagate.conventions.spec import FileSpec
from propagate.formats import signatures
from propagate.formats.gdal.headers import header_beside
from propagate.formats.gdal.remote import PREFIX, real_name, sidecars_to_ask_for
from propagate.formats.gdal.vrt_bands import source_path, vrt_root
from propagate.formats.gdal.vrt_text import is_vrt
from propagate.formats.identity import Files, RemoteFiles
from propagate.paths import as_address, display_name, is_address, is_local, names_a_server
from propagate.storage.libgdal import gdal_errors
from propagate.storage.protocols import why_left_to_gdal
from propagate.storage.snapshot import Snapshot

_HIDE_THEIR_SOURCES = {"GTI", "STACIT", "STACTA", "WMS", "WMTS", "WCS", "OGCAPI", "HTTP", "MRF"}
"""Drivers that list a file which only describes where the pixels are."""

_ZARR_METADATA = (*signatures.ZARR_MARKS, ".zmetadata")
_MOST_REMOTE_SOURCES = 1000
"""Of a VRT with more, it would take too long to ask for the version of each."""


EVERY_READ = ""
"""The key, among those of a VRT's sources, for the files that every read draws on."""


class DatasetFiles(NamedTuple):
    files: Files
    by_source: Mapping[str, Sequence[str]]
    """The local paths that belong to each source of a VRT, by `source_key`."""
    warnings: list[str]


def files_of(dataset: DatasetReader, spec: FileSpec, snapshot: Snapshot) -> DatasetFiles:
    """All of a dataset's files, and a warning if GDAL itself fetches any of them."""
    search = _Search()
    # The effect of its own PAM file is in its encoding and grid, and its overviews are not read.
    unused = signatures.PAM, signatures.OVERVIEWS
    listed = [file for file in _listed(dataset) if not file.endswith(unused)]
    search.add_dataset(dataset, listed, EVERY_READ)
    if len(search.addresses) <= _MOST_REMOTE_SOURCES:
        beside = (sidecars_to_ask_for(address, snapshot.settings) for address in search.addresses)
        snapshot.find_all([*search.addresses, *(name for names in beside for name in names)])
    else:
        search.is_complete = False
    files = Files.of(search.paths, search.is_complete, RemoteFiles.seen_in(snapshot))
    reasons = (why_left_to_gdal(as_address(file), snapshot.settings) for file in search.elsewhere)
    if (reason := next(filter(None, reasons), None)) is None:
        return DatasetFiles(files, search.by_source, [])
    warning = (
        f"GDAL itself fetches {display_name(spec.path)} or a part of it, because {reason}. It "
        "notices no change to it, and takes a sidecar that keeps failing for one that is absent."
    )
    return DatasetFiles(files, search.by_source, [warning])


def source_key(name: str) -> str:
    return os.path.normpath(real_name(name))


def _listed(dataset: DatasetReader) -> list[str]:
    """A dataset's files. A remote VRT's are taken from its text, since GDAL would request each."""
    if dataset.driver != "VRT" or not dataset.name.startswith(PREFIX):
        return list(dataset.files)
    root = vrt_root(dataset)
    sources = (*root.iter("SourceFilename"), *root.iter("SourceDataset"))
    return [dataset.name, *(source_path(source, dataset.name) for source in sources)]


class _Search:
    """Gathers the files of a dataset, and in turn those of its sources."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.by_source: dict[str, list[str]] = {EVERY_READ: []}
        self.addresses: set[str] = set()
        self.elsewhere: list[str] = []
        """Names that lead to no file here, nor to an address that is read here."""
        self.is_complete = True
        self._opened: set[tuple[str, str]] = set()

    def add_dataset(self, dataset: DatasetReader, names: list[str], owner: str) -> None:
        """`owner` is the source whose reading draws on this dataset."""
        if dataset.driver in _HIDE_THEIR_SOURCES:
            self.is_complete = False
        if names_a_server(dataset.name):
            self._add_name(dataset.name, owner)
        if dataset.driver == "ENVI" and (header := header_beside(dataset.name)):
            self._add_name(header, owner)
        has_sources = dataset.driver in ("VRT", "DERIVED")
        root = vrt_root(dataset)
        masks = _sources_in(root, ".//MaskBand//", dataset.name)  # GDAL does not list these
        placed = set()
        if dataset.driver == "VRT" and (owner == EVERY_READ or is_vrt(real_name(dataset.name))):
            placed = set(map(source_key, _sources_in(root, ".//*[DstRect]/", dataset.name)))
        for name in (*names, *masks):
            holder = source_key(name) if source_key(name) in placed else owner
            self._add_name(name, holder)
            if has_sources and name != dataset.name:
                self._add_source(name, holder)

    def _add_paths(self, paths: list[str], owner: str) -> None:
        self.paths += paths
        self.by_source.setdefault(owner, []).extend(paths)

    def _add_name(self, name: str, owner: str) -> None:
        if name.startswith(PREFIX) and is_address(real_name(name)):
            self.addresses.add(real_name(name))
            return
        if PREFIX in name[1:]:  # a subdataset, whose file has been looked at already
            return
        named = _files_named_in(real_name(name))
        if not named:
            self.is_complete = False
            self.elsewhere.append(name)
        for path in named:
            # Of a Zarr store, GDAL lists the metadata and none of the chunks beside it.
            is_metadata = os.path.basename(path) in _ZARR_METADATA
            self._add_paths([os.path.dirname(path) if is_metadata else path], owner)

    def _add_source(self, name: str, owner: str) -> None:
        """Add a source's sidecars and its own sources, neither of which a VRT lists."""
        key = os.path.realpath(name) if is_local(name) else name, owner
        is_remote = name.startswith(PREFIX)
        if key in self._opened or signatures.is_pam(name):
            return
        if not (is_remote or _files_named_in(name)):
            return
        self._opened.add(key)
        if is_remote and (signatures.is_tiff(name) or len(self.addresses) > _MOST_REMOTE_SOURCES):
            return
        if is_local(name):
            self._add_paths([os.path.abspath(name) + signatures.PAM], owner)
            if signatures.is_tiff(name):  # a mosaic may have thousands
                self._add_paths(signatures.beside_tiff(os.path.abspath(name)), owner)
                return
        try:
            with rasterio.open(name, sharing=False) as source:
                self.add_dataset(source, _listed(source), owner)
        except gdal_errors():
            # Raw bytes are a source that opens only through the VRT, and has no other files.
            self.is_complete &= is_local(name) or is_remote


def _sources_in(root: ElementTree.Element, parents: str, vrt: str) -> list[str]:
    return [source_path(source, vrt) for source in root.iterfind(f"{parents}SourceFilename")]


def _files_named_in(name: str) -> list[str]:
    """A path itself, the a.nc of `NETCDF:"a.nc":t2m`, or the a.zip of `/vsizip/a.zip/b.tif`."""
    if is_local(name):
        return [os.path.abspath(name)]
    if names_a_server(name) or name.startswith(("/vsimem/", PREFIX)):
        return []
    quoted = re.findall(r'"([^"]+)"', name)
    words = quoted or re.split(r"vrt://|/vsi\w+/|[:?,{}]", name)
    files = [_file_at_start(re.sub(r"/vsi\w+/", "", word)) for word in words]
    return [os.path.abspath(path) for path in files if path]


def _file_at_start(path: str) -> str | None:
    """The store at this path, or the file that it names or leads into."""
    if any(os.path.isfile(os.path.join(path, mark)) for mark in _ZARR_METADATA) and path:
        return path
    while path and not os.path.exists(path):
        path = os.path.dirname(path)
    return path if os.path.isfile(path) else None
