"""Check a DEM, and make the stages of its rise to the east and to the north."""

from __future__ import annotations

from propagate.errors import PropagateError
from propagate.models.operands import stated
from propagate.stages.regrid.geometry import Geometry
from propagate.stages.regrid.target import CHOOSING, Resampled
from propagate.stages.stage import Input, Label, Stage
from propagate.stages.terrain.ground import Ground
from propagate.stages.terrain.rise import Rise
from propagate.stages.tree import require_at_hand, stages_of


def rises(dem: Input) -> list[Rise]:
    if not isinstance(dem, Stage):
        raise PropagateError("dem must be a raster. For one plane, give slope and aspect.")
    grid = dem.frame.grid
    if grid is None or grid.transform is None or not grid.crs:
        raise PropagateError(
            "dem needs a regular map grid with a CRS, to know how far apart its pixels are and "
            "where north is. Put it on one with `like`, or give slope and aspect."
        )
    if min(grid.height, grid.width) < 3:
        raise PropagateError("dem needs at least 3 rows and 3 columns to have a slope.")
    require_at_hand(dem, "take the slopes of")
    ground = Ground.of(grid, stated("dem", dem).require("length").factor)
    rows, columns = map(dem.frame.dims.index, dem.frame.spatial)
    return [
        Rise(
            frame=dem.frame,
            label=Label("rise", units="1"),
            key=f"{dem.key} rise {direction} {hash(ground)}",
            chunks=dem.chunks,
            warnings=_doubts(dem),
            source=dem,
            plane=(rows, columns),
            ground=ground,
            direction=direction,
            goes_round=Geometry(grid, grid, True).cycle == grid.width,
        )
        for direction in range(2)
    ]


def _doubts(dem: Stage) -> tuple[str, ...]:
    for _, stage in stages_of([dem], computed_only=True):
        is_picked = isinstance(stage, Resampled) and stage.resampling.method in CHOOSING
        if is_picked and getattr(stage, "method", None) != "shift":
            return (
                "dem was resampled by picking pixels, which makes steps of a smooth slope. Add "
                "resampling=bilinear to it.",
            )
    return ()
