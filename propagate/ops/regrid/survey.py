"""What is found out about two grids before any pixel is read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.numerics.arrays import Array
from propagate.ops.regrid.geometry import Geometry, UnevenAxis
from propagate.ops.regrid.positions import in_source, steps_in_source, turns_of
from propagate.raster.cells import stated_ends
from propagate.raster.crs import assumed_lonlat, crs_name, knows_datum_shift, transformer
from propagate.raster.frame import Frame
from propagate.raster.grid import Grid
from propagate.raster.pairing import factor_to_crs, is_in_degrees, kind_of

_SAMPLES, _OUTLINE_SAMPLES = 48, 512


class Georeference(NamedTuple):
    """Where a raster's pixels lie."""

    grid: Grid
    dims: tuple[str, ...]
    uneven: tuple[UnevenAxis, UnevenAxis] | None = None
    remark: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def key(self) -> object:
        """Equal for equal places. A stage keeps its own key when its coordinates are changed."""
        axes = [(x.centres.tobytes(), x.edges.tobytes(), x.sign) for x in self.uneven or ()]
        return self.grid.to_dict(), axes


def georeference_of(frame: Frame, name: str) -> Georeference:
    """A frame's grid, or else its uneven axes. `name` is the operand's, for messages."""
    if frame.grid is not None:
        return Georeference(frame.grid, frame.spatial)
    by_kind = {kind_of(frame, dim): dim for dim in frame.dims if dim in frame.coords}
    if not by_kind.keys() >= {"y", "x"}:
        raise without_map_grid(name, name)
    dims, crs = (by_kind["y"], by_kind["x"]), frame.crs
    remark = " from uneven axes, whose pixels end at their bounds or halfway to the next"
    if crs is None and is_in_degrees(frame.coords[dims[1]].attrs, "x"):
        crs, remark = assumed_lonlat(), f"{remark}, in WGS 84 for lack of a datum"
    grid = Grid(frame.sizes[dims[0]], frame.sizes[dims[1]], crs=crs)
    turn, axes, warnings = grid.turn, [], []
    for dim in dims:
        coord = frame.coords[dim]
        if coord.values.dtype.kind not in "iuf":
            raise without_map_grid(name, name)
        to_crs = factor_to_crs(coord.attrs, crs) or 1
        centres = np.asarray(coord.values, float) * to_crs
        if turn and dim == dims[1]:
            centres = np.unwrap(centres, period=turn)
        steps = np.diff(centres)
        if not (steps.size and ((steps > 0).all() or (steps < 0).all())):
            raise PropagateError(
                f"cannot regrid {name}: its {dim} needs two or more entries, in order."
            )
        if (abs(np.log(steps[1:] / steps[:-1])) > math.log(1.9)).any():
            warnings.append(f"{name} has a gap in {dim}, which the pixels on both sides now fill.")
        axis = _uneven_axis(centres, turn, is_longitude=dim == dims[1])
        if (ends := stated_ends(coord)) is not None and len(axis.centres) == len(ends):
            above = (ends * axis.sign).max(1) - coord.values * axis.sign
            axis.edges[1:-1] = (axis.centres + above * to_crs)[:-1]
        axes.append(axis)
    return Georeference(grid, dims, (axes[0], axes[1]), remark, tuple(warnings))


def without_map_grid(name: str, lacking: str) -> PropagateError:
    return PropagateError(
        f"cannot regrid {name}: {lacking} has no regular map grid. "
        "Warp it onto one first, as gdalwarp does."
    )


def _uneven_axis(centres: Array, turn: float | None, is_longitude: bool) -> UnevenAxis:
    sign = 1.0 if centres[1] > centres[0] else -1.0
    centres = centres * sign
    if turn and is_longitude:  # a column that comes round again is left out
        centres = centres[centres < centres[0] + turn * (1 - 1e-6)]
    steps = np.diff(centres)[[0, -1]]
    first, last = centres[0] - steps[0] / 2, centres[-1] + steps[1] / 2
    if turn and is_longitude and centres[0] + turn - centres[-1] <= 1.5 * steps.max():
        last = (centres[-1] + centres[0] + turn) / 2
        first = last - turn
    elif turn and not is_longitude:
        # Gaussian latitudes stop short of the poles, and their cells do not.
        first = min(-turn / 4, centres[0] - 1e-9) if centres[0] - steps[0] < -turn / 4 else first
        last = max(turn / 4, centres[-1] + 1e-9) if centres[-1] + steps[1] > turn / 4 else last
    return UnevenAxis(centres, np.array([first, *(centres[1:] + centres[:-1]) / 2, last]), sign)


def geometry_of(source: Georeference, target: Grid, name: str) -> Geometry:
    grid = source.grid
    if target.transform is None:
        raise without_map_grid(name, "the `like` raster")
    if grid.transform is None and source.uneven is None:
        raise without_map_grid(name, name)
    if bool(grid.crs) != bool(target.crs):
        lacking = "the `like` raster" if grid.crs else name
        raise PropagateError(
            f"cannot regrid {name}: {lacking} has no CRS. State one in the file, or in Python with "
            ".rio.write_crs. Longitudes and latitudes are known by their units, degrees_east and "
            "degrees_north."
        )
    is_one_system = target.crs_difference(grid) is None
    if not is_one_system:
        import pyproj

        try:
            transformer(target.crs or "", grid.crs or "")
        except pyproj.exceptions.ProjError as error:
            raise PropagateError(f"cannot regrid {name}: {error}") from None
    return Geometry(grid, target, is_one_system, source.uneven).with_nested_cells()


def warnings_about_datums(geometry: Geometry, name: str) -> list[str]:
    source, target = geometry.source.crs or "", geometry.target.crs or ""
    if geometry.is_one_system or knows_datum_shift(target, source):
        return []
    return [
        f"PROJ knows no shift between the datums of {name} ({crs_name(source)}) and of the target, "
        "so none was applied. Positions may be off by hundreds of metres."
    ]


def is_on_one_lattice(geometry: Geometry) -> bool:
    if geometry.uneven or not geometry.is_separable:
        return False
    steps, starts = np.diag(geometry.relative)[:2], geometry.relative[:2, 2]
    misses = [*(abs(steps) - 1) * 2**21, *(starts - np.rint(starts))]
    period = geometry.period
    if period and not period.is_integer() and not _is_in_first_turn(geometry):
        return False
    return bool(max(map(abs, misses)) < 1e-3)


def _is_in_first_turn(geometry: Geometry) -> bool:
    columns = geometry.relative[0] @ [[0.5, geometry.target.width - 0.5], [0, 0], [1, 1]]
    return not turns_of(geometry, columns).any()


class Survey(NamedTuple):
    """How a source meets the target, from a sample of the target's pixels."""

    covers: Array
    """Whether the source covers each of some of the target's pixels."""
    inner_count: int
    """How many of those, from the first on, are spread evenly. The rest are on its outline."""
    overlaps: bool
    factors: tuple[float, float]
    """The source's rows and columns to one pixel of the target, typically."""


def goes_round_twice(geometry: Geometry) -> bool:
    """Whether some of the target's columns come back to the longitudes of its first."""
    target, period = geometry.target, geometry.period
    if not (period and geometry.cycle):
        return False
    columns = np.linspace(1e-3, target.width - 1e-3, 9)
    if not geometry.is_on_earth(np.full(9, target.height / 2), columns).all():
        return False
    _, source_columns = in_source(geometry, np.array([target.height / 2]), columns)
    return bool(np.ptp(np.unwrap(source_columns, period=period)) > period)


def _is_covered(geometry: Geometry, rows: Array, columns: Array) -> Array:
    row, column = in_source(geometry, rows, columns)
    column, (height, width) = column - turns_of(geometry, column), geometry.extent
    return np.asarray((row >= -1e-6) & (row <= height) & (column >= -1e-6) & (column <= width))


def survey(geometry: Geometry, by_area: bool) -> Survey:
    """Sample the target. A pixel is covered if its centre is, or with `by_area` any corner too."""
    target = geometry.target
    rows, columns, inner_count = _sample(target.height, target.width)
    has_centre = is_covered = _is_covered(geometry, rows, columns)
    if by_area:
        for down, across in itertools.product((-0.499, 0.499), repeat=2):
            is_covered = is_covered | _is_covered(geometry, rows + down, columns + across)
    rows, columns = rows[has_centre], columns[has_centre]
    if not rows.size:  # the source may lie between the samples
        rows, columns = _source_in_target(geometry)
    if not rows.size:
        return Survey(is_covered, inner_count, False, (1.0, 1.0))
    some = slice(None, None, max(1, len(rows) // 256))
    steps = np.array(steps_in_source(geometry, rows[some], columns[some]))
    steps = steps[:, np.isfinite(steps).all(0)]
    down, across = np.median(steps, axis=1) if steps.size else (1, 1)
    if geometry.is_separable and not geometry.uneven:
        across, down = abs(np.diag(geometry.relative)[:2])
    return Survey(is_covered, inner_count, True, (float(down), float(across)))


def covered_share(surveys: Sequence[Survey]) -> float:
    """Roughly how much of one target the sources cover between them. It is 1 only if all."""
    covers = np.any([survey.covers for survey in surveys], axis=0)
    return 1.0 if covers.all() else min(0.999, float(covers[: surveys[0].inner_count].mean()))


def _sample(height: int, width: int) -> tuple[Array, Array, int]:
    """Pixel centres spread evenly and then along the outline, and how many are spread evenly."""

    def spread(size: int, count: int) -> Array:
        return np.unique(((np.arange(count) + 0.5) * size / count).astype(int))

    def outline(size: int) -> Array:
        return np.unique(np.linspace(0, size - 1, _OUTLINE_SAMPLES).astype(int))

    grids = [
        np.meshgrid(spread(height, _SAMPLES), spread(width, _SAMPLES)),
        np.meshgrid([0, height - 1], outline(width)),
        np.meshgrid(outline(height), [0, width - 1]),
    ]
    rows, columns = (np.concatenate([grid[axis].ravel() for grid in grids]) for axis in (0, 1))
    return rows + 0.5, columns + 0.5, grids[0][0].size


def coordinates_in(source: Georeference, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The x and y of positions in a raster."""
    if source.uneven is None:
        return source.grid.to_world(rows, columns)
    y, x = (
        np.interp(positions, np.arange(len(axis.edges)), axis.edges) * axis.sign
        for axis, positions in zip(source.uneven, (rows, columns), strict=True)
    )
    return x, y


def _source_in_target(geometry: Geometry) -> tuple[Array, Array]:
    """The target's positions of some of the source's pixels, as far as they lie within it."""
    source, target = geometry.source, geometry.target
    rows, columns, _ = _sample(source.height, source.width)
    x, y = coordinates_in(Georeference(source, (), geometry.uneven), rows, columns)
    if not geometry.is_one_system:
        x, y = transformer(source.crs or "", target.crs or "").transform(x, y)
    reverse = Geometry(target, Grid(1, 1, crs=target.crs), True)
    with np.errstate(invalid="ignore"):
        row, column = in_source(reverse, y, x)
        column = column - turns_of(reverse, column)
    is_inside = (row > 0) & (row < target.height) & (column > 0) & (column < target.width)
    return row[is_inside], column[is_inside]
