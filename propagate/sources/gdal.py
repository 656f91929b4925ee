"""Open whatever GDAL reads."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags

from propagate.errors import PropagateError
from propagate.raster.array import Array
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.raster.grid import Grid, require_supported
from propagate.raster.window import Window
from propagate.sources import tiff_tiles
from propagate.sources.field import Field, Origin
from propagate.sources.gdal_errors import reading
from propagate.sources.gdal_settings import Settings, configured, current_settings
from propagate.sources.handles import per_thread
from propagate.sources.identity import Stamp
from propagate.sources.metadata import Declared, decoding, require_real, tag_numbers, tagged_units
from propagate.sources.paths import is_local
from propagate.sources.spec import FileSpec

_SAMPLE_SIDE = 512


@dataclass(frozen=True)
class GdalSource:
    path: str = field(repr=False)
    name: str
    bands: tuple[int, ...]
    alpha: int | None
    has_mask: bool
    stamp: Stamp | None
    settings: Settings
    direct: bool
    """Whether this is a local TIFF, whose tiles may be simple enough to read without GDAL."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Handles belong to one opening, so that a worker never serves a replaced file's pixels."""

    def read(self, window: Window) -> tuple[Array, Array | None]:
        if self.stamp is not None:
            self.stamp.require_unchanged()
        *stack, rows, columns = window
        bands = self.bands[stack[0]] if stack else self.bands
        area = (rows.start, rows.stop), (columns.start, columns.stop)
        codes = mask = None
        with reading(self.path, self.name):
            if self.direct:
                codes = tiff_tiles.read(self.path, self.token, bands, rows, columns)
            if codes is None or self.alpha or self.has_mask:
                with configured(self.settings):
                    dataset = per_thread(
                        self.token, lambda: rasterio.open(self.path, sharing=False)
                    )
                    codes = dataset.read(list(bands), window=area) if codes is None else codes
                    mask = self._mask(dataset, bands, area)
        return (codes, mask) if stack else (codes[0], None if mask is None else mask[0])

    def _mask(self, dataset: Any, bands: Sequence[int], area: Any) -> Array | None:
        mask = dataset.read_masks(list(bands), window=area) == 0 if self.has_mask else None
        if self.alpha is None:
            return mask
        # GDAL's own mask ignores alpha where there is a nodata value too, or more than four bands.
        clear = dataset.read([self.alpha], window=area) == 0
        return clear if mask is None else mask | clear


def open_gdal(spec: FileSpec, direct: bool = True) -> Field:
    """`direct=False` leaves all reading to GDAL."""
    settings = current_settings()
    with reading(spec.path, spec.name), configured(settings):
        stamp = Stamp.of(spec.path) if os.path.isfile(spec.path) else None
        with rasterio.open(spec.path, sharing=False) as dataset:
            if spec.var is None and (dataset.count or not dataset.subdatasets):
                return _field(dataset, spec, spec.path, stamp, settings, direct)
            path = _subdataset(dataset, spec)
        with rasterio.open(path, sharing=False) as dataset:
            return _field(dataset, spec, path, stamp, settings, direct=False)


def _subdataset(dataset: Any, spec: FileSpec) -> str:
    paths = {path.rpartition(":")[2].strip('"/'): path for path in dataset.subdatasets}
    if spec.var not in paths:
        listed = (
            f"Choose with var=: {', '.join(paths)}." if paths else "It has bands, not variables."
        )
        problem = f"has no variable {spec.var!r}" if spec.var else "holds several rasters"
        raise PropagateError(f"{spec.name} {problem}. {listed}")
    return str(paths[spec.var])


def _field(
    dataset: Any, spec: FileSpec, path: str, stamp: Stamp | None, settings: Settings, direct: bool
) -> Field:
    grid = Grid.of(dataset)
    require_supported(spec.name, dataset.count, grid)
    bands, alpha = _choose_bands(dataset, spec)
    dtypes, flags = dataset.dtypes, dataset.mask_flag_enums
    if len({dtypes[band - 1] for band in bands}) > 1:
        raise PropagateError(f"{spec.name} has bands of different types. Choose some with band=.")
    require_real(dtypes[bands[0] - 1], spec.name)
    implied = {MaskFlags.all_valid, MaskFlags.nodata, MaskFlags.alpha}
    has_mask = any(implied.isdisjoint(flags[band - 1]) for band in bands)
    direct = direct and dataset.driver == "GTiff" and stamp is not None
    source = GdalSource(path, spec.name, bands, alpha, has_mask, stamp, settings, direct)

    declared = _declarations(dataset, bands)
    decodings = [
        decoding(one, spec, spec.name, lambda band=band: _sample(dataset, band))  # type: ignore[misc]
        for band, one in zip(bands, declared, strict=True)
    ]
    encodings = tuple(one.encoding for one in decodings)
    varies = len(set(encodings)) > 1
    notes = [f"{len(bands)} bands" + " (the first is shown)" * varies] * (len(bands) > 1)
    notes += [*decodings[0].notes, *["mask band"] * has_mask, *["alpha"] * (alpha is not None)]
    block_rows, block_columns = dataset.block_shapes[bands[0] - 1]
    interleaved = dataset.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "PIXEL"
    return Field(
        spec.name,
        _frame(dataset, bands, grid),
        declared[0].code_dtype,
        source,
        encodings=encodings if varies else encodings[:1],
        units=spec.units or _units(dataset, bands, declared, spec),
        long_name=declared[0].tags.get("long_name"),
        blocks={"band": len(bands) if interleaved else 1, "y": block_rows, "x": block_columns},
        origin=Origin(spec, () if "://" in path else _local_files(dataset)),
        notes=tuple(notes),
        warnings=tuple(dict.fromkeys(text for one in decodings for text in one.warnings)),
    )


def _choose_bands(dataset: Any, spec: FileSpec) -> tuple[tuple[int, ...], int | None]:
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


def _declarations(dataset: Any, bands: Sequence[int]) -> list[Declared]:
    dtype, shared = np.dtype(dataset.dtypes[bands[0] - 1]), dataset.tags()
    # Each of these properties walks over all the bands.
    scales, offsets, nodata = dataset.scales, dataset.offsets, dataset.nodatavals
    if dtype.name in ("int64", "uint64") or (dtype.name == "float32" and None in nodata):
        nodata = _nodata_as_written(dataset)
    return [
        Declared(dtype, shared | dataset.tags(b), scales[b - 1], offsets[b - 1], nodata[b - 1])
        for b in bands
    ]


def _nodata_as_written(dataset: Any) -> list[float | None]:
    """rasterio rounds a 64-bit code, and drops one just past its type's end. A VRT has both."""
    from xml.etree import ElementTree

    from rasterio import shutil

    with rasterio.MemoryFile(ext=".vrt") as description:
        shutil.copy(dataset, description.name, driver="VRT")
        text = description.read().decode(errors="replace")
    bands = ElementTree.fromstring(text).findall("VRTRasterBand")
    found = (tag_numbers(band.findtext("NoDataValue", "")) for band in bands)
    return [numbers[0] if numbers else None for numbers in found]


def _sample(dataset: Any, band: int) -> Array:
    top, left = (max(0, (side - _SAMPLE_SIDE) // 2) for side in dataset.shape)
    bottom, right = min(dataset.height, top + _SAMPLE_SIDE), min(dataset.width, left + _SAMPLE_SIDE)
    return dataset.read(band, window=((top, bottom), (left, right)))


def _units(
    dataset: Any, bands: Sequence[int], declared: Sequence[Declared], spec: FileSpec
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


def _frame(dataset: Any, bands: Sequence[int], grid: Grid) -> Frame:
    sizes = {"y": grid.height, "x": grid.width}
    dims = ("band",) * (len(bands) > 1)
    shape = (len(bands),) * len(dims)
    coords = {"band": Coordinate(dims, np.array(bands), binding=False)} if dims else {}
    descriptions = dataset.descriptions
    if any(texts := [descriptions[band - 1] or "" for band in bands]):
        coords[DESCRIPTION] = Coordinate(dims, np.array(texts).reshape(shape), binding=False)
    return Frame(dict(zip(dims, shape, strict=True)) | sizes, coords, grid, ("y", "x"))


def _local_files(dataset: Any) -> tuple[str, ...]:
    """Nothing if any part is remote. Viewers' statistics and overviews change no pixel."""
    files = [file for file in dataset.files if not file.endswith((".aux.xml", ".ovr"))]
    if not all(is_local(file) and os.path.exists(file) for file in files):
        return ()
    return tuple(os.path.abspath(file) for file in files)
