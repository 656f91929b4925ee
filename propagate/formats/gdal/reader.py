"""Open whatever GDAL reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from propagate.conventions.band_metadata import (
    BandMetadata,
    counts_downwards,
    holds_classes,
    meaning_of_file,
    tagged_units,
)
from propagate.conventions.decoding import decoding, require_real
from propagate.conventions.screening import Screen
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.field import Field, Origin
from propagate.formats.gdal.bands import require_whole, subdataset
from propagate.formats.gdal.errors import reading
from propagate.formats.gdal.files import EVERY_READ, files_of, source_key
from propagate.formats.gdal.remote import Visit, file_named, settings_for_gdal, sidecars_to_ask_for
from propagate.formats.gdal.vrt_bands import declarations_through_vrts
from propagate.formats.geotiff import tiles as tiff_tiles
from propagate.formats.handles import drop_from_thread, per_thread
from propagate.formats.identity import Files, Identity
from propagate.formats.variable import BAND_UNITS
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Encoding
from propagate.paths import is_local
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.indexing import Window
from propagate.storage.settings import Settings, configured
from propagate.storage.snapshot import File, Snapshot

if TYPE_CHECKING:
    from propagate.formats.gdal.vrt_tiles import VrtTiles

_SAMPLE_SIDE = 512
_THE_FILE = "\0"
"""Stands for the file in a subdataset's name, since each visit has its own name for that."""
_FLAGS_WITHOUT_MASK_BAND = {MaskFlags.all_valid, MaskFlags.nodata, MaskFlags.alpha}
"""A band with none of these flags has a mask band, in the file or beside it."""


@dataclass(frozen=True)
class GdalSource:
    """Reads a raster's codes: straight from a TIFF's tiles if it can, and else through GDAL."""

    subdataset: str | None = field(repr=False)
    """GDAL's name for the part that is meant, with `_THE_FILE` in the file's place."""
    driver: str
    bands: tuple[int, ...]
    alpha: int | None
    has_mask: bool
    spec: FileSpec
    name: str
    """For messages. It is fixed at opening, since a worker may have another working folder."""
    files: Files
    files_by_source: Mapping[str, Sequence[str]]
    snapshot: Snapshot
    """Handles belong to its token, so that a worker never serves a replaced file's pixels."""
    settings: Settings = field(repr=False)
    direct: bool
    """Whether tiles that are simple enough are read without GDAL."""

    def read(self, window: Window) -> tuple[Array, Array | None]:
        *stack, rows, columns = window
        bands = self.bands[stack[0]] if stack else self.bands
        with self.watched():
            codes, mask = self._read(bands, rows, columns)
        return (codes, mask) if stack else (codes[0], None if mask is None else mask[0])

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Wrap a read: raise if the file has changed, and report GDAL's errors as ours."""
        with (
            self.files.watched(self.files_by_source[EVERY_READ]),
            reading(self.spec.path, self.name),
        ):
            yield

    def tile_layout(self) -> tiff_tiles.TiffLayout | None:
        """The TIFF's layout, if compiled steps can read its tiles and it has no mask or alpha."""
        tiff = None if self.alpha or self.has_mask or not self.direct else self._tiff
        return tiff_tiles.compiled_layout(tiff, self.snapshot.token) if tiff else None

    def _read(
        self, bands: Sequence[int], rows: slice, columns: slice
    ) -> tuple[Array, Array | None]:
        codes, tiff, token = None, self._tiff, self.snapshot.token
        if tiff is not None and self.direct:
            codes = tiff_tiles.read(tiff, token, bands, rows, columns)
        if codes is not None and not (self.alpha or self.has_mask):
            return codes, None
        with configured(self.settings), self._opened() as handle:
            if handle.vrt is None:
                return self._through_gdal(handle, bands, (rows, columns), codes)
            with_alpha = [*bands, self.alpha] if self.alpha else bands
            sources = list(handle.vrt.sources_under(with_alpha, (rows, columns), self.has_mask))
            keys = {source_key(source.name) for source in sources}
            with self.files.watched(
                [path for key in keys for path in self.files_by_source.get(key, ())]
            ):
                for source in sources:
                    source.require_alike(self.spec)
                codes = handle.vrt.read(bands, (rows, columns)) if self.direct else None
                if codes is None or self.alpha or self.has_mask:
                    for source in sources:
                        source.require_intact()
                return self._through_gdal(handle, bands, (rows, columns), codes)

    def _through_gdal(
        self, handle: _Handle, bands: Sequence[int], area: tuple[slice, slice], codes: Array | None
    ) -> tuple[Array, Array | None]:
        """The codes, unless they have been read already, and the mask."""
        dataset, window = handle.dataset, tuple((part.start, part.stop) for part in area)
        if self.driver == "GTiff":
            unread = [*(bands if codes is None else ()), *filter(None, [self.alpha])]
            name = dataset.name if self.subdataset or is_local(dataset.name) else dataset.files[0]
            from propagate.formats.geotiff import checks as tiff_checks

            tiff_checks.require_intact(
                name, self.snapshot.token, unread, area, with_mask=self.has_mask
            )
        if codes is None:
            codes = dataset.read(list(bands), window=window)
        mask = dataset.read_masks(list(bands), window=window) == 0 if self.has_mask else None
        if self.alpha is not None:
            # GDAL's own mask ignores alpha beside a nodata value, or more than four bands.
            clear = dataset.read([self.alpha], window=window) == 0
            mask = clear if mask is None else mask | clear
        return codes, mask

    @property
    def _tiff(self) -> File | None:
        if self.driver != "GTiff" or self.subdataset:
            return None
        if self.snapshot.states.get(self.spec.path):
            return self.snapshot.require(self.spec.path)
        return self.spec.path if is_local(self.spec.path) else None

    @contextmanager
    def _opened(self) -> Iterator[_Handle]:
        token = self.snapshot.token
        handle = per_thread(token, self._open)
        try:
            with handle.visit.watched():
                yield handle
        except BaseException:
            drop_from_thread(token)
            raise

    def _open(self) -> _Handle:
        visit = Visit(self.snapshot)
        with visit.watched():
            if self.subdataset:
                name = self.subdataset.replace(_THE_FILE, visit.name_for(self.spec.path))
                dataset = rasterio.open(name, sharing=False)
            else:
                dataset = visit.open(self.spec.path)
            if self.driver == "VRT":
                from propagate.formats.gdal.vrt_tiles import VrtTiles

                return _Handle(visit, dataset, VrtTiles(dataset, self.snapshot.token))
        return _Handle(visit, dataset, None)


class _Handle(NamedTuple):
    visit: Visit
    dataset: DatasetReader
    vrt: VrtTiles | None


def open_gdal(spec: FileSpec, direct: bool = True) -> Field:
    """Read a raster's metadata. `direct=False` leaves all its tiles to GDAL."""
    visit = Visit(Snapshot())
    file_before = Files.before_opening(spec.path)
    with (
        file_before.watched(),
        reading(spec.path, spec.name),
        configured(settings_for_gdal(spec.path, visit.snapshot.settings)),
        visit.watched(),
    ):
        with visit.open(spec.path) as dataset:
            has_bands = spec.var is None and (dataset.count or not dataset.subdatasets)
            if has_bands or dataset.driver == "GRIB":
                return _field(dataset, spec, None, visit.snapshot, direct)
            name = subdataset(dataset, spec)
        with rasterio.open(name, sharing=False) as dataset:
            part = name.replace(visit.name_for(spec.path), _THE_FILE)
            return _field(dataset, spec, part, visit.snapshot, direct)


def _field(
    dataset: DatasetReader, spec: FileSpec, part: str | None, snapshot: Snapshot, direct: bool
) -> Field:
    """The field of an open dataset. `part` is `GdalSource.subdataset`."""
    grid, is_grib = Grid.of(dataset), dataset.driver == "GRIB"
    if is_grib:
        from propagate.formats.gdal import grib

        definitions = grib.definitions_in(file_named(dataset.name), spec.name)
    require_supported(spec.name, dataset.count, grid)
    require_whole(dataset, spec.name)
    candidates = grib.bands_of(dataset, spec) if is_grib else tuple(dataset.indexes)
    bands, alpha = _choose_bands(dataset, candidates, spec)
    dtypes, flags = dataset.dtypes, dataset.mask_flag_enums
    if len({dtypes[band - 1] for band in bands}) > 1:
        raise PropagateError(f"{spec.name} has bands of different types. Choose some with band=.")
    require_real(dtypes[bands[0] - 1], spec.name)
    has_mask = any(_FLAGS_WITHOUT_MASK_BAND.isdisjoint(flags[band - 1]) for band in bands)
    files, files_by_source, network_warnings = files_of(dataset, spec, snapshot)

    declared = declarations_through_vrts(dataset, bands, spec)
    decodings = [
        decoding(metadata, spec, spec.name, partial(_sample, dataset, band))
        for band, metadata in zip(bands, declared, strict=True)
    ]
    encodings = _one_if_alike([decoded.encoding for decoded in decodings])
    as_stated = _one_if_alike([decoded.as_stated for decoded in decodings])
    is_replaced = spec.units and not is_grib
    units, warnings = (None, []) if is_replaced else _units(dataset, declared, spec.name)
    units = spec.units or units
    if dataset.driver == "GTiff" and len(dataset.subdatasets) > 1 and spec.var is None:
        warnings.append(
            f"{spec.name} has several pages, and the first was read. Choose with var=1."
        )
    warnings += network_warnings
    all_warnings = [text for decoded in decodings for text in (*decoded.warnings, *warnings)]
    descriptions = dataset.descriptions
    labels = tuple(descriptions[band - 1] or "" for band in bands)

    notes = list(decodings[0].notes)
    if len(bands) > 1:
        remark = " (the first is shown)" if len(encodings) > 1 else ""
        notes.insert(0, f"{len(bands)} bands{remark}")
    if has_mask:
        notes.append("mask band")
    if alpha is not None:
        notes.append("alpha")
    notes += _notes_on_files(files, snapshot)
    frame = _frame(bands, labels, grid)
    if is_grib:
        frame = grib.dated_and_placed(frame, dataset, definitions, bands, spec)
    has_palette = dataset.colorinterp[bands[0] - 1] == ColorInterp.palette
    is_plain = (encodings[0].scale, encodings[0].offset, encodings[0].recode) == (1, 0, ())
    is_a_legend = has_palette and is_plain and not units
    rows, columns = dataset.block_shapes[bands[0] - 1]
    interleaved = dataset.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "PIXEL"
    source = GdalSource(
        subdataset=part,
        driver=dataset.driver,
        bands=bands,
        alpha=alpha,
        has_mask=has_mask,
        spec=spec,
        name=spec.name,
        files=files,
        files_by_source=files_by_source,
        snapshot=snapshot,
        settings=settings_for_gdal(spec.path, snapshot.settings),
        direct=direct,
    )
    return Field(
        spec.name,
        frame,
        declared[0].code_dtype,
        source,
        encodings=encodings,
        screen=Screen.of_bands([decoded.screen for decoded in decodings]),
        units=units,
        long_name=declared[0].tags.get("long_name"),
        tile_shape={"band": len(bands) if interleaved else 1, "y": rows, "x": columns},
        meaning=meaning_of_file(declared[0].tags, spec),
        is_categorical=holds_classes(declared[0].tags, spec) or is_a_legend,
        counts_downwards=counts_downwards(declared[0].tags),
        has_valid_times=is_grib,
        origin=Origin(spec, Identity(spec.path, files, as_stated, units, frame.grid, labels)),
        notes=tuple(notes),
        warnings=tuple(dict.fromkeys(all_warnings)),
    )


def _one_if_alike(encodings: list[Encoding]) -> tuple[Encoding, ...]:
    return tuple(encodings[:1] if len(set(encodings)) == 1 else encodings)


def _notes_on_files(files: Files, snapshot: Snapshot) -> list[str]:
    notes = []
    if snapshot.forbidden:
        notes.append('sidecars that are "forbidden" taken as absent')
    if files.remote and not sidecars_to_ask_for(files.addresses[0], snapshot.settings):
        notes.append("no sidecar looked for, by GDAL's settings")
    return notes + files.notes


def _choose_bands(
    dataset: DatasetReader, bands: tuple[int, ...], spec: FileSpec
) -> tuple[tuple[int, ...], int | None]:
    """The bands for `band=`, and any alpha that masks them. Alpha that is asked for is data."""
    roles = dict(zip(dataset.indexes, dataset.colorinterp, strict=True))
    alphas = [band for band, role in roles.items() if role == ColorInterp.alpha]
    if spec.band is None:
        bands = tuple(band for band in bands if band not in alphas)
    else:
        descriptions = dataset.descriptions
        first, last = spec.band_range([descriptions[band - 1] or "" for band in bands])
        if last > len(bands):
            raise PropagateError(f"{spec.name} has no band {last}; it has {len(bands)}.")
        bands = bands[first - 1 : last]
    if not bands:
        cause = "it has no bands"
        if alphas:
            cause = f"band {alphas[0]} is alpha; to read it, add band={alphas[0]}"
        raise PropagateError(f"{spec.name} has no data there: {cause}.")
    return bands, alphas[0] if alphas and set(alphas).isdisjoint(bands) else None


def _sample(dataset: DatasetReader, band: int) -> Array:
    top, left = (max(0, (side - _SAMPLE_SIDE) // 2) for side in dataset.shape)
    bottom, right = min(dataset.height, top + _SAMPLE_SIDE), min(dataset.width, left + _SAMPLE_SIDE)
    return np.asarray(dataset.read(band, window=((top, bottom), (left, right))))


def _units(
    dataset: DatasetReader, declared: Sequence[BandMetadata], name: str
) -> tuple[str | None, list[str]]:
    """The unit that all bands share, and any warning."""
    stated = {tagged_units(metadata.tags) for metadata in declared}
    of_quantities = {metadata.tags.get(BAND_UNITS) for metadata in declared}
    if len(stated) == 1:
        return stated.pop() or (of_quantities.pop() if len(of_quantities) == 1 else None), []
    problem = f"the bands of {name} are in different units ({', '.join(sorted(map(str, stated)))})."
    if dataset.driver == "GRIB":
        from propagate.formats.gdal.grib import element_names

        choices = ", ".join(element_names(dataset))
        return None, [f"{problem} Choose an element with var=: {choices}."]
    raise PropagateError(f"{problem} Choose some with band=, or replace the units with units=.")


def _frame(bands: Sequence[int], descriptions: Sequence[str], grid: Grid) -> Frame:
    """The frame of some bands. A single one has no dimension, so that it goes with any stack."""
    stack = {"band": len(bands)} if len(bands) > 1 else {}
    coords = {}
    if stack:
        coords["band"] = Coordinate(("band",), np.array(bands), binding=False)
    if any(descriptions):
        texts = np.array(descriptions).reshape(tuple(stack.values()))
        coords[DESCRIPTION] = Coordinate(tuple(stack), texts, binding=False)
    return Frame(stack | {"y": grid.height, "x": grid.width}, coords, grid, ("y", "x"))
