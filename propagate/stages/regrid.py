"""Put a field on another grid, lazily."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from affine import Affine
from rasterio.enums import Resampling
from rasterio.warp import reproject

from propagate.errors import PropagateError, unknown
from propagate.raster.array import Array
from propagate.raster.crs import same_crs
from propagate.raster.decode import decode
from propagate.raster.encoding import Encoding
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid, compose
from propagate.raster.window import Window, extent, overlap, shifted
from propagate.sources.field import Field
from propagate.sources.gdal_errors import reading
from propagate.stages.footprint import bounding_box, is_geographic, pixel_ratios, source_box
from propagate.units import is_decibel

_INTERPOLATING = ("bilinear", "cubic", "cubic_spline", "lanczos")
_AGGREGATING = ("average", "mode", "min", "max", "med", "q1", "q3", "sum", "rms")
_CHOOSING = ("nearest", "mode", "min", "max", "med", "q1", "q3")
METHODS = ("nearest", *_INTERPOLATING, *_AGGREGATING)
_TILE = 512
_REACH = 4  # of the widest resampling kernel, in pixels of the coarser grid
_PLANE = 'LOCAL_CS["plane",UNIT["unknown",1]]'


def require_method(resampling: str) -> None:
    if resampling == "mean":  # whose nearest spelling is `min`
        raise PropagateError("unknown resampling 'mean'. GDAL calls it 'average'.")
    if resampling not in METHODS:
        raise unknown("resampling", resampling, METHODS)


def regrid(field: Field, target: Grid, resampling: str) -> Field:
    """The field on the target grid. It is returned as it is if it lies there already."""
    require_method(resampling)
    frame, grid = field.frame, field.frame.grid
    origin = field.origin and replace(field.origin, like=target, resampling=resampling)
    coords = {k: c for k, c in frame.coords.items() if set(c.dims).isdisjoint(frame.spatial)}
    if grid is not None and grid.is_same(target):
        return replace(field, frame=replace(frame, coords=coords, grid=target), origin=origin)
    if grid is None or grid.transform is None or target.transform is None:
        lacking = field.name if target.transform else "the `like` raster"
        raise PropagateError(
            f"`like` cannot place {field.name}: {lacking} has no regular map grid. "
            "Rectify it first, for one with gdalwarp."
        )
    if bool(grid.crs) != bool(target.crs):
        lacking = "the `like` raster" if grid.crs else field.name
        raise PropagateError(f"`like` cannot place {field.name}: {lacking} has no CRS.")

    warnings = (*field.warnings, *_doubts_about(resampling, field))
    source = WarpSource(field, grid, target, resampling, pixel_ratios(grid, target))
    with reading("", field.name):
        overlaps = source.footprint(slice(0, target.height), slice(0, target.width)) is not None
    if not overlaps:
        raise PropagateError(
            f"{field.name} lies outside the `like` raster. Check that both cover one place.\n"
            f"  {field.name}: {grid}\n  `like`: {target}"
        )
    sizes = {dim: size for dim, size in frame.sizes.items() if dim not in frame.spatial}
    is_lonlat = frame.spatial[1].lower().startswith("lon")
    spatial = ("y", "x") if is_lonlat and not is_geographic(target) else frame.spatial
    sizes |= dict(zip(spatial, (target.height, target.width), strict=True))
    return replace(
        field,
        frame=Frame(sizes, coords, target, spatial),
        dtype=np.dtype(np.float64),
        source=source,
        encodings=(Encoding(),),
        tile_shape=dict.fromkeys(spatial, _TILE),
        origin=origin,
        notes=(f"resampled ({resampling}) from {field.dtype.name}", *field.notes),
        warnings=warnings,
    )


def _doubts_about(resampling: str, field: Field) -> list[str]:
    """Of the methods that make new values out of several pixels."""
    if resampling in _CHOOSING:
        return []
    if field.is_categorical:
        raise PropagateError(
            f"{field.name} holds classes or flags, and {resampling} resampling would make up new "
            "ones. Use nearest or mode; or, if they are amounts after all, add units=1."
        )
    if is_decibel(field.units):
        return [
            f"{field.name} is in {field.units}, and its levels were resampled ({resampling}) as "
            "they are. That is lower than the level of the mean power; for that, resample "
            "10**(x/10)."
        ]
    return []


@dataclass(frozen=True)
class WarpSource:
    """Decodes and masks first, so that no nodata code is ever interpolated.

    GDAL's results depend on the window that it is given, so it is given fixed tiles of the target
    and one scale for all of them, whatever the chunks are.
    """

    field: Field
    grid: Grid
    target: Grid
    resampling: str
    factors: tuple[float, float]
    """Source pixels per target pixel, down and across."""

    def read(self, window: Window) -> tuple[Array, None]:
        *stack, rows, columns = window
        out = np.full(extent(window), np.nan)
        tiles = itertools.product(
            _tiles(rows, self.target.height), _tiles(columns, self.target.width)
        )
        for (down, out_rows, tile_rows), (across, out_columns, tile_columns) in tiles:
            with reading("", self.field.name):
                area = self.footprint(down, across)
                if area is None:
                    continue
                for index in np.ndindex(out.shape[:-2]):
                    band = shifted(tuple(slice(k, k + 1) for k in index), tuple(stack))
                    tile = self._warp_tile(band, area, down, across)
                    out[(*index, out_rows, out_columns)] = tile[tile_rows, tile_columns]
        return out, None

    @property
    def _may_wrap(self) -> bool:
        if not (is_geographic(self.grid) and is_geographic(self.target)):
            return False
        boxes = [
            bounding_box(g.affine, (0, g.width), (0, g.height)) for g in (self.grid, self.target)
        ]
        return any(box[0] < -180 or box[2] > 180 for box in boxes)

    def footprint(self, rows: slice, columns: slice) -> Window | None:
        """The source's rows and columns that a window of the target draws on."""
        box = source_box(self.grid, self.target, rows, columns)
        window = []
        for (low, high), size, factor in zip(
            box, (self.grid.height, self.grid.width), self.factors, strict=True
        ):
            margin = _REACH * max(1.0, factor) + 0.02 * (high - low)
            window.append(
                slice(max(0, math.floor(low - margin)), min(size, math.ceil(high + margin)))
            )
        return tuple(window) if all(part.start < part.stop for part in window) else None

    def _warp_tile(self, band: Window, area: Window, rows: slice, columns: slice) -> Array:
        frame = self.field.frame
        parts = dict(zip(frame.spatial_last().dims, (*band, *area), strict=True))
        values = decode(self.field.block(tuple(parts[dim] for dim in frame.dims)))
        values = np.moveaxis(values, [frame.dims.index(dim) for dim in frame.spatial], (-2, -1))
        out = np.full((rows.stop - rows.start, columns.stop - columns.start), np.nan)
        scales = {}
        if self.resampling in _INTERPOLATING:
            scales = {"YSCALE": min(1, 1 / self.factors[0]), "XSCALE": min(1, 1 / self.factors[1])}
        source = np.ascontiguousarray(values.reshape(values.shape[-2:]))
        # GDAL's own wrapping of longitudes misses some, and averages the globe at the seam.
        systems = self.grid.crs, self.target.crs
        if not (systems[0] and systems[1]) or same_crs(systems[0], systems[1]):
            systems = _PLANE, _PLANE
        for turn in (0, -360, 360) if self._may_wrap else (0,):
            part = np.full(out.shape, np.nan)
            reproject(
                source,
                part,
                src_transform=_transform_at(self.grid, area[0], area[1], turn),
                src_crs=systems[0],
                src_nodata=np.nan,
                dst_transform=_transform_at(self.target, rows, columns),
                dst_crs=systems[1],
                dst_nodata=np.nan,
                resampling=Resampling[self.resampling],
                **scales,
            )
            np.copyto(out, part, where=np.isnan(out))
        return out


def _tiles(wanted: slice, size: int) -> list[tuple[slice, slice, slice]]:
    """Each tile that a range touches, and their overlap within the range and within the tile."""
    return [
        (slice(start, min(start + _TILE, size)), *overlap(wanted, start, _TILE))
        for start in range(wanted.start - wanted.start % _TILE, wanted.stop, _TILE)
    ]


def _transform_at(grid: Grid, rows: slice, columns: slice, east: float = 0) -> Affine:
    corner = compose(tuple(grid.affine), (1, 0, columns.start, 0, 1, rows.start))
    return Affine(*compose((1, 0, east, 0, 1, 0), corner))
