"""Open whatever GDAL reads."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.raster.array import Array
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.window import Window
from propagate.sources import tiff_tiles
from propagate.sources.field import Field, Origin
from propagate.sources.gdal_errors import reading
from propagate.sources.gdal_files import files_of
from propagate.sources.gdal_settings import Settings, configured, current_settings
from propagate.sources.handles import per_thread
from propagate.sources.identity import Files, Identity
from propagate.sources.metadata import BandMetadata, decoding, require_real
from propagate.sources.spec import FileSpec
from propagate.sources.tag_values import meaning_of_file, tag_numbers, tagged_units

_SAMPLE_SIDE = 512
_MASKS_OF_NO_BAND = {MaskFlags.all_valid, MaskFlags.nodata, MaskFlags.alpha}
"""A band with none of these flags has a mask band, in the file or beside it."""


@dataclass(frozen=True)
class GdalSource:
    path: str = field(repr=False)
    name: str
    bands: tuple[int, ...]
    alpha: int | None
    has_mask: bool
    files: Files
    settings: Settings
    direct: bool
    """Whether this is a local TIFF, whose tiles may be simple enough to read without GDAL."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Handles belong to one opening, so that a worker never serves a replaced file's pixels."""

    def read(self, window: Window) -> tuple[Array, Array | None]:
        *stack, rows, columns = window
        bands = self.bands[stack[0]] if stack else self.bands
        with self.files.watched(), reading(self.path, self.name):
            codes, mask = self._read(bands, rows, columns)
        return (codes, mask) if stack else (codes[0], None if mask is None else mask[0])

    def _read(
        self, bands: Sequence[int], rows: slice, columns: slice
    ) -> tuple[Array, Array | None]:
        codes = None
        if self.direct:
            codes = tiff_tiles.read(self.path, self.token, bands, rows, columns)
        if codes is not None and not (self.alpha or self.has_mask):
            return codes, None
        area = (rows.start, rows.stop), (columns.start, columns.stop)
        with configured(self.settings):
            dataset = per_thread(self.token, lambda: rasterio.open(self.path, sharing=False))
            if codes is None:
                codes = dataset.read(list(bands), window=area)
            mask = dataset.read_masks(list(bands), window=area) == 0 if self.has_mask else None
            if self.alpha is not None:
                # GDAL's own mask ignores alpha beside a nodata value, or more than four bands.
                clear = dataset.read([self.alpha], window=area) == 0
                mask = clear if mask is None else mask | clear
        return codes, mask


def open_gdal(spec: FileSpec, direct: bool = True) -> Field:
    """`direct=False` leaves all reading to GDAL."""
    settings = current_settings()
    # A file that is replaced while it is being opened would get its successor's identity.
    named = Files.of([spec.path] if os.path.isfile(spec.path) else [])
    with named.watched(), reading(spec.path, spec.name), configured(settings):
        with rasterio.open(spec.path, sharing=False) as dataset:
            if spec.var is None and (dataset.count or not dataset.subdatasets):
                is_local_tiff = dataset.driver == "GTiff" and bool(named.paths)
                return _field(dataset, spec, spec.path, settings, direct and is_local_tiff)
            path = _subdataset(dataset, spec)
        with rasterio.open(path, sharing=False) as dataset:
            return _field(dataset, spec, path, settings, direct=False)


def _subdataset(dataset: DatasetReader, spec: FileSpec) -> str:
    paths = {path.rpartition(":")[2].strip('"/'): path for path in dataset.subdatasets}
    if spec.var not in paths:
        listed = (
            f"Choose with var=: {', '.join(paths)}." if paths else "It has bands, not variables."
        )
        problem = f"has no variable {spec.var!r}" if spec.var else "holds several rasters"
        raise PropagateError(f"{spec.name} {problem}. {listed}")
    return str(paths[spec.var])


def _field(
    dataset: DatasetReader, spec: FileSpec, path: str, settings: Settings, direct: bool
) -> Field:
    grid = Grid.of(dataset)
    require_supported(spec.name, dataset.count, grid)
    bands, alpha = _choose_bands(dataset, spec)
    dtypes, flags = dataset.dtypes, dataset.mask_flag_enums
    if len({dtypes[band - 1] for band in bands}) > 1:
        raise PropagateError(f"{spec.name} has bands of different types. Choose some with band=.")
    require_real(dtypes[bands[0] - 1], spec.name)
    has_mask = any(_MASKS_OF_NO_BAND.isdisjoint(flags[band - 1]) for band in bands)
    files = files_of(dataset)

    declared = _declarations(dataset, bands)
    decodings = [
        decoding(one, spec, spec.name, partial(_sample, dataset, band))
        for band, one in zip(bands, declared, strict=True)
    ]
    encodings = tuple(one.encoding for one in decodings)
    if len(set(encodings)) == 1:
        encodings = encodings[:1]
    units = spec.units or _units(dataset, bands, declared, spec)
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
    rows, columns = dataset.block_shapes[bands[0] - 1]
    interleaved = dataset.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "PIXEL"
    return Field(
        spec.name,
        _frame(bands, labels, grid),
        declared[0].code_dtype,
        GdalSource(path, spec.name, bands, alpha, has_mask, files.for_reader(), settings, direct),
        encodings=encodings,
        units=units,
        long_name=declared[0].tags.get("long_name"),
        tile_shape={"band": len(bands) if interleaved else 1, "y": rows, "x": columns},
        meaning=meaning_of_file(declared[0].tags, spec),
        origin=Origin(spec, Identity(spec.path, files, encodings, units, grid, labels)),
        notes=tuple(notes),
        warnings=tuple(dict.fromkeys(text for one in decodings for text in one.warnings)),
    )


def _choose_bands(dataset: DatasetReader, spec: FileSpec) -> tuple[tuple[int, ...], int | None]:
    roles = dict(zip(dataset.indexes, dataset.colorinterp, strict=True))
    alphas = [band for band, role in roles.items() if role == ColorInterp.alpha]
    first, last = spec.band or (1, dataset.count)
    if last > dataset.count:
        raise PropagateError(f"{spec.name} has no band {last}; it has {dataset.count}.")
    bands = tuple(band for band in range(first, last + 1) if band not in alphas)
    if not bands or (spec.band and len(bands) <= last - first):
        cause = f"band {alphas[0]} is alpha, which is a mask" if alphas else "it has no bands"
        raise PropagateError(f"{spec.name} has no data there: {cause}.")
    return bands, alphas[0] if alphas else None


def _declarations(dataset: DatasetReader, bands: Sequence[int]) -> list[BandMetadata]:
    dtype, shared = np.dtype(dataset.dtypes[bands[0] - 1]), dataset.tags()
    # Each of these properties walks over all the bands.
    scales, offsets, nodata = dataset.scales, dataset.offsets, dataset.nodatavals
    if dtype.name in ("int64", "uint64") or (dtype.name == "float32" and None in nodata):
        nodata = _nodata_as_written(dataset)
    return [
        BandMetadata(dtype, shared | dataset.tags(b), scales[b - 1], offsets[b - 1], nodata[b - 1])
        for b in bands
    ]


def _nodata_as_written(dataset: DatasetReader) -> list[float | None]:
    """rasterio rounds a 64-bit code, and drops one just past its type's end. A VRT has both."""
    from xml.etree import ElementTree

    from rasterio import shutil

    with rasterio.MemoryFile(ext=".vrt") as description:
        shutil.copy(dataset, description.name, driver="VRT")
        text = description.read().decode(errors="replace")
    bands = ElementTree.fromstring(text).findall("VRTRasterBand")
    found = (tag_numbers(band.findtext("NoDataValue", "")) for band in bands)
    return [numbers[0] if numbers else None for numbers in found]


def _sample(dataset: DatasetReader, band: int) -> Array:
    top, left = (max(0, (side - _SAMPLE_SIDE) // 2) for side in dataset.shape)
    bottom, right = min(dataset.height, top + _SAMPLE_SIDE), min(dataset.width, left + _SAMPLE_SIDE)
    return np.asarray(dataset.read(band, window=((top, bottom), (left, right))))


def _units(
    dataset: DatasetReader, bands: Sequence[int], declared: Sequence[BandMetadata], spec: FileSpec
) -> str | None:
    own = dataset.units
    found = {own[b - 1] or tagged_units(one.tags) for b, one in zip(bands, declared, strict=True)}
    if len(found) > 1:
        raise PropagateError(
            f"the bands of {spec.name} are in different units "
            f"({', '.join(sorted(map(str, found)))}). "
            "Choose some with band=, or replace the units with units=."
        )
    return found.pop()


def _frame(bands: Sequence[int], descriptions: Sequence[str], grid: Grid) -> Frame:
    """A single band has no dimension of its own, so that it goes with any stack."""
    stack = {"band": len(bands)} if len(bands) > 1 else {}
    coords = {}
    if stack:
        coords["band"] = Coordinate(("band",), np.array(bands), binding=False)
    if any(descriptions):
        texts = np.array(descriptions).reshape(tuple(stack.values()))
        coords[DESCRIPTION] = Coordinate(tuple(stack), texts, binding=False)
    return Frame(stack | {"y": grid.height, "x": grid.width}, coords, grid, ("y", "x"))
