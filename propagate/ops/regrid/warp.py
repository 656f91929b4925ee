"""The methods that are left to GDAL. Both sides take its values, so they are not verified."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self, cast

import numpy as np
from affine import Affine
from rasterio import enums

from propagate.engine.arrays import ResultSource
from propagate.engine.plan import Plan
from propagate.engine.stage import RecipeWriter, Stage
from propagate.engine.stored import Stored
from propagate.formats.field import Field
from propagate.formats.gdal.errors import reading
from propagate.node import Node
from propagate.numerics.arrays import Array, indexed, on_host
from propagate.numerics.encoding import decode
from propagate.ops.opening import INTERPOLATING, Resampled
from propagate.ops.regrid.geometry import Geometry
from propagate.ops.regrid.positions import Box, box_under, clipped, in_source, turns_between
from propagate.ops.regrid.weights import cell_outlines
from propagate.parameters import Precision
from propagate.raster.grid import compose
from propagate.raster.indexing import Window, as_picks, extent, grow, overlap, windows

PLANE = 'LOCAL_CS["plane",UNIT["unknown",1]]'
"""Stands for both systems where they are one, so that GDAL moves no longitude by itself."""

_LARGEST_TILE = 512
_UNDER_A_TILE = 2**21
"""The most pixels of the source under one tile of the target."""
_MOST_READ = 2**25
"""Values of the source that are read at once."""
_REACH = 4  # of the widest interpolation, in pixels of the coarser grid


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Warped(Resampled, Stored):
    """The kernel takes it as stored values. Any model under it is checked on its own."""

    is_checked: bool
    """Whether a kernel computes the source, as opposed to the reference."""

    @cached_property
    def precision(self) -> Precision:
        return self.own_precision or self.source.precision

    def at_precision(self, precision: Precision) -> Self:
        """Give GDAL the source again, since that has been set to the new precision by now."""
        if self.own_precision == precision or not self.is_checked:
            return replace(self, own_precision=precision)
        warp = cast(WarpSource, self.field.source)
        backend = cast(ResultSource, warp.field.source).task.plan.backend
        warp = replace(warp, field=as_field(self.source, warp.field.name, backend)[0])
        field, key = replace(self.field, source=warp), f"{self.key} {precision}"
        return replace(self, own_precision=precision, field=field, key=key)

    def node(self, recipe: RecipeWriter) -> Node:
        return super().node(recipe).with_settings({"in_float64": not self.is_checked})

    def describe(self) -> str:
        return f"{self.source.describe()}; {self.resampling.describe()} by GDAL"

    @property
    def backend(self) -> str | None:
        return self.source.backend if self.is_checked else None

    @property
    def not_covered(self) -> str:
        warp = f"its resampling ({self.resampling.method}), for which both sides rest on GDAL"
        if not self.source.is_computed:
            return f"its decoding and {warp}"
        if not self.is_checked:
            return f"{warp}, and the steps under it, which the reference computed"
        return f"{warp}; the steps under it were checked on their own, at every pixel"


def as_field(stage: Stage, name: str, backend: str) -> tuple[Field, bool]:
    """The stage as a field for GDAL to warp, and whether a kernel computes and verifies it."""
    if isinstance(stage, Stored):
        return stage.field, False
    asked = (stage.backend or backend) if backend == "auto" else backend
    plan = Plan.of([stage], asked if stage.is_computed else "reference")
    is_checked = plan.backend != "reference"
    dtype = np.dtype(stage.precision if is_checked else "f8")
    return Field(name, stage.frame, dtype, ResultSource.of(plan)), is_checked


class _Extract(NamedTuple):
    """A window that may reach past the source, where it is nodata or goes on round the globe."""

    rows: range
    columns: range
    east: float = 0.0
    """How far to move its longitudes, for GDAL to find them where the target's are."""
    serves: Array | None = None
    """Which pixels of the tile take their values from it, if not all do."""


@dataclass(frozen=True)
class WarpSource:
    """Reads a field on the target's grid, through GDAL's warp.

    It decodes and masks first, so that no nodata code is ever interpolated.

    GDAL's results depend on the window that it is given, so it is given fixed tiles of the target
    and one scale for all of them, whatever the chunks are.
    """

    field: Field
    dims: tuple[int, ...]
    """The field's dimensions, with the rows and columns last."""
    geometry: Geometry
    method: str
    factors: tuple[float, float]
    """Source pixels per target pixel, down and across."""

    @property
    def tile(self) -> int:
        side = math.sqrt(_UNDER_A_TILE / (self.factors[0] * self.factors[1]))
        return int(2 ** math.floor(math.log2(min(_LARGEST_TILE, max(1, side)))))

    def read(self, window: Window) -> tuple[Array, None]:
        *stack, rows, columns = window
        target, out = self.geometry.target, np.full(extent(window), np.nan)
        for (down, out_rows, tile_rows), (across, out_columns, tile_columns) in itertools.product(
            _tiles(rows, self.tile, target.height), _tiles(columns, self.tile, target.width)
        ):
            for extract in self._extracts(down, across):
                for index, values in self._maps(tuple(stack), extract):
                    with reading("", self.field.name):
                        tile = self._warp(values, extract, down, across)
                    if extract.serves is not None:
                        tile[~extract.serves] = np.nan
                    part = indexed(out, *index, out_rows, out_columns)
                    np.copyto(part, tile[tile_rows, tile_columns], where=np.isnan(part))
        return out, None

    def _extracts(self, rows: slice, columns: slice) -> list[_Extract]:
        """The windows of the source that GDAL needs for one tile of the target."""
        geometry, (height, width) = self.geometry, self.geometry.extent
        down, across = np.arange(rows.start, rows.stop), np.arange(columns.start, columns.stop)
        box = box_under(geometry, range(rows.start, rows.stop), range(columns.start, columns.stop))
        if box is None:
            return []
        interpolates = self.method in INTERPOLATING
        reach = [_REACH * max(1, factor) if interpolates else 2 for factor in self.factors]
        box = box.grown(min(reach[0], height), min(reach[1], width))
        if not clipped(box.top, box.bottom, math.ceil(height)):
            return []
        # GDAL stretches an outermost pixel over a cell that overhangs, unless nodata lies beyond.
        padding = 0 if interpolates else 1
        source_rows = _padded(box.top, box.bottom, height, padding)
        if geometry.cycle:
            return self._round_the_globe(source_rows, box, down, across)

        serves = None
        if box.is_torn and not interpolates:  # GDAL would take all that lies between the two sides
            serves = np.zeros((len(down), len(across)), bool)
            serves.flat[cell_outlines(geometry, down, across, inset=0.0)[0]] = True
        extracts = [
            _Extract(
                source_rows,
                _padded(box.left - turn, box.right - turn, width, padding),
                turn * geometry.source.affine.a,
                serves,
            )
            for turn in turns_between(geometry, box.left, box.right)
        ]
        if geometry.turn and geometry.is_one_system and not geometry.period:  # rotated, in degrees
            return [
                extract._replace(east=k * geometry.turn) for extract in extracts for k in (0, -1, 1)
            ]
        return extracts

    def _round_the_globe(self, rows: range, box: Box, down: Array, across: Array) -> list[_Extract]:
        """Windows of a global source. GDAL cannot cross their seam, so a pole needs two of them."""
        geometry, cycle = self.geometry, self.geometry.cycle
        if geometry.is_one_system or box.right - box.left < 0.7 * cycle:
            return [_Extract(rows, range(math.floor(box.left), math.ceil(box.right)))]
        _, column = in_source(geometry, down[:, None] + 0.5, across + 0.5)
        is_central = abs(column % cycle - cycle / 2) < cycle / 4
        return [
            _Extract(rows, range(start, start + cycle - 1), serves=serves)
            for start, serves in ((0, is_central), (cycle // 2, ~is_central))
        ]

    def _maps(self, stack: Window, extract: _Extract) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each map's decoded extract. Many are read at once, as a file may store them together."""
        geometry = self.geometry
        rows = clipped(extract.rows.start, extract.rows.stop, geometry.source.height)
        columns = extract.columns
        if not geometry.cycle:
            columns = clipped(columns.start, columns.stop, math.ceil(geometry.extent[1]))
        inside = tuple(
            slice(pick.start - whole.start, pick.stop - whole.start)
            for pick, whole in ((rows, extract.rows), (columns, extract.columns))
        )
        picked = as_picks([k % geometry.cycle for k in columns]) if geometry.cycle else columns
        shape = extent(stack)
        most_maps = max(1, _MOST_READ // (len(rows) * len(columns)))
        for batch in windows(shape, grow((1,) * len(shape), shape, (), most_maps)):
            ranges = [
                range(whole.start, whole.stop)[span]
                for span, whole in zip(batch, stack, strict=True)
            ]
            picks = dict(zip(self.dims, (*ranges, rows, picked), strict=True))
            block = self.field.block_at(tuple(picks[dim] for dim in sorted(picks)))
            block = block.map(lambda array: on_host(array).transpose(self.dims))
            for index in np.ndindex(extent(batch)):
                values = np.full((len(extract.rows), len(extract.columns)), np.nan)
                values[inside] = decode(block.map(partial(_one_map, index)))
                yield tuple(span.start + k for span, k in zip(batch, index, strict=True)), values

    def _warp(self, values: Array, extract: _Extract, rows: slice, columns: slice) -> Array:
        from rasterio import warp  # it is slow to import

        geometry = self.geometry
        systems = (
            (PLANE, PLANE) if geometry.is_one_system else (geometry.source.crs, geometry.target.crs)
        )
        corner, east = geometry.source.window(extract.rows, extract.columns).affine, extract.east
        if geometry.turn and not geometry.is_one_system:  # GDAL looks only one turn away
            middle = corner.c + corner.a * len(extract.columns) / 2
            east = -geometry.turn * round(middle / geometry.turn)
        placed = Affine(*compose((1, 0, east, 0, 1, 0), tuple(corner)))
        # By these, GDAL also judges how far a cell may reach past the source.
        scales = {"YSCALE": min(1, 1 / self.factors[0]), "XSCALE": min(1, 1 / self.factors[1])}
        out = np.full(extent((rows, columns)), np.nan)
        warp.reproject(
            values,
            out,
            src_transform=placed,
            src_crs=systems[0],
            src_nodata=np.nan,
            dst_transform=geometry.target.subset((1, 0, columns.start, 0, 1, rows.start)).affine,
            dst_crs=systems[1],
            dst_nodata=np.nan,
            resampling=enums.Resampling[self.method],
            **scales,
        )
        return out


def _one_map(index: tuple[int, ...], array: Array) -> Array:
    """One map of a stack. An axis with a length of 1 holds for all."""
    return np.asarray(array[tuple(k % size for k, size in zip(index, array.shape, strict=False))])


def _padded(low: float, high: float, size: float, padding: int) -> range:
    return range(max(-padding, math.floor(low)), min(math.ceil(size) + padding, math.ceil(high)))


def _tiles(wanted: slice, side: int, size: int) -> list[tuple[slice, slice, slice]]:
    """Each tile that a range touches, and their overlap within the range and within the tile."""
    return [
        (slice(start, min(start + side, size)), *overlap(wanted, start, side))
        for start in range(wanted.start - wanted.start % side, wanted.stop, side)
    ]
