"""Check the operands of sloping ground, and make a DEM's rises to the east and to the north."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from propagate.engine.stage import Input, Stage, require_at_hand, stages_of
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.meaning import Label
from propagate.ops.formula.stage import FormulaStage
from propagate.ops.matching import Matched
from propagate.ops.opening import Resampled
from propagate.ops.operands import stated
from propagate.ops.terrain.ground import Ground
from propagate.ops.terrain.rise import Rise, Rises
from propagate.raster.broadcast import broadcast
from propagate.raster.crs import counts_depths

if TYPE_CHECKING:
    from propagate.ops.sampling.stage import Sampled

_SMOOTH = ("bilinear", "cubic", "cubic_spline")
_SMOOTH_FROM = 4
"""An average over this many source pixels a side leaves hardly any steps in a slope."""


def rises(inputs: Mapping[str, Input]) -> list[Stage]:
    """How steeply the operand `dem` rises to the east, and to the north [1]."""
    dem = inputs["dem"]
    if not isinstance(dem, Stage):
        raise PropagateError("dem must be a raster. For one plane, give slope and aspect.")
    if isinstance(dem, Resampled) and dem.resampling.target.points:  # slopes need its own grid
        return [cast("Sampled", dem).of_another(rise) for rise in rises({"dem": dem.source})]
    grid = dem.frame.grid
    if grid is None or grid.transform is None or not grid.crs:
        raise PropagateError(
            "dem needs a regular map grid with a CRS, to know how far apart its pixels are and "
            "where north is. Put it on one with `like`, or give slope and aspect."
        )
    if min(grid.height, grid.width) < 3:
        raise PropagateError("dem needs at least 3 rows and 3 columns to have a slope.")
    _require_one_frame(inputs)
    require_at_hand(dem, "take the slopes of")
    ground = Ground.of(grid, stated("dem", dem).require("length").factor)
    rows, columns = map(dem.frame.dims.index, dem.frame.spatial)
    resamplings = [stage for _, stage in stages_of([dem], True) if isinstance(stage, Resampled)]
    warnings = (*_warnings_about_resampling(resamplings), *_warnings_about_depths(dem))
    if resamplings:
        from propagate.ops.terrain.dem_rims import without_rims  # it would slow every other start

        dem = without_rims(dem)
    both = Rises(
        frame=dem.frame,
        label=Label("rise", units="1"),
        key=f"{dem.key} rises {hash(ground)}",
        source=dem,
        plane=(rows, columns),
        ground=ground,
        goes_round=grid.cycle == grid.width,
    )
    return [
        Rise(
            frame=dem.frame,
            label=both.label,
            key=f"{both.key} {direction}",
            chunks=dem.chunks,
            warnings=warnings,
            source=both,
            direction=direction,
        )
        for direction in range(2)
    ]


def _require_one_frame(inputs: Mapping[str, Input]) -> None:
    """Compare the grids now, while an error can still name `dem` and not its rises."""
    stages = {name: source for name, source in inputs.items() if isinstance(source, Stage)}
    broadcast({name: stage.frame for name, stage in stages.items() if not stage.is_bare})


def _warnings_about_resampling(resamplings: list[Resampled]) -> Iterator[str]:
    advice = "Add resampling=bilinear to it."
    for stage in (resampling for resampling in resamplings if not resampling.only_moves):
        method = stage.resampling.method
        if method == "sum":
            raise PropagateError(f"dem was resampled by sum, which gives no heights. {advice}")
        averages_evenly = method == "average" and all(
            factor >= _SMOOTH_FROM or abs(factor - max(1, round(factor))) < 1e-6
            for factor in stage.factors
        )
        if method not in _SMOOTH and not averages_evenly:
            yield f"dem was resampled by {method}, which makes steps in a smooth slope. {advice}"


def _warnings_about_depths(dem: Stage) -> Iterator[str]:
    """Warn of a DEM that is marked as a depth. The mark can be wrong, so the sign is kept."""
    for stage in _under_no_formula(dem):
        if isinstance(stage, Stored) and stage.field.encodings[0].scale > 0:
            crs = stage.frame.crs
            if stage.field.counts_downwards or (crs and counts_depths(crs)):
                yield (
                    "dem is marked as a depth, and its values were taken as heights. If they grow "
                    "downwards, every slope is reversed; give it as a formula, as in =-depth."
                )


def checked_bearings(inputs: Mapping[str, Input]) -> dict[str, Input]:
    """Refuse an interpolated aspect, and give an interpolated azimuth back with a warning.

    Halfway from 350° to 10° comes out as south. A sensor's azimuth seldom passes north.
    """
    checked: dict[str, Input] = {}
    for name in ("aspect", "azimuth"):
        stage = inputs.get(name)
        if not (isinstance(stage, Stage) and any(map(_blends, _under_no_formula(stage)))):
            continue
        problem = (
            f"{name} was interpolated, which is wrong where it passes north: 350° and 10° give "
            "180°. Use resampling=nearest and match=nearest for it."
        )
        if name == "aspect":
            raise PropagateError(f"{problem} Or give a dem.")
        checked[name] = replace(stage, warnings=(*stage.warnings, problem))
    return checked


def _blends(stage: Stage) -> bool:
    if isinstance(stage, Matched):
        return stage.method == "linear"
    return isinstance(stage, Resampled) and stage.blends


def _under_no_formula(stage: Stage) -> Iterator[Stage]:
    """A stage, and those whose values it passes on with no formula. A `fill` counts as none."""
    yield stage
    if not (isinstance(stage, FormulaStage) and stage.product.masks_nodata):
        source = getattr(stage, "source", None)
        for inner in [source] if isinstance(source, Stage) else stage.inputs.values():
            yield from _under_no_formula(inner)
