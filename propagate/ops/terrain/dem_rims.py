"""Keep the rims of a resampled DEM out of its slopes.

At the source's edges and around its voids, resampling makes do with the neighbours that it has.
Those heights are near enough, but they level off, so their differences are not.
"""

from __future__ import annotations

import math
from dataclasses import replace

from propagate.engine.stage import Stage
from propagate.meaning import Label
from propagate.ops.formula.apply import apply_model
from propagate.ops.formula.keys import filled
from propagate.ops.formula.stage import FormulaStage
from propagate.ops.formula.user import calc_model
from propagate.ops.mask import masked
from propagate.ops.opening import Opening, Resampled, Resampling, TargetGrid
from propagate.ops.regrid.regridding import regridded

_MOST_MISSING = 0.0087
"""The share of a pixel's weights that may lack heights. Not round, so nested grids never tie."""
_WIDEST_REACH = 3
"""How far any resampling method looks, in pixels of the coarser grid."""


def without_rims(stage: Stage) -> Stage:
    """The stage with nodata wherever a resampling under it lacked neighbours."""
    if isinstance(stage, FormulaStage) and not stage.product.masks_nodata:
        return stage  # a `fill` would take the rims for voids
    changed = {id(source): without_rims(source) for source in stage.inputs.values()}
    if any(changed[id(source)] is not source for source in stage.inputs.values()):
        stage = stage.map_inputs(lambda inner: changed.get(id(inner), inner))
        stage = replace(stage, key=f"{stage.key} without rims")
    if isinstance(stage, Resampled) and stage.blends:
        return masked(stage, _has_all_its_neighbours(stage), "partly_covered", is_condition=True)
    return stage


def _has_all_its_neighbours(stage: Resampled) -> Stage:
    """A condition that is true where hardly any of a pixel's weights fell on missing heights.

    That share comes from the same resampling, of a raster that is 1 wherever a height is missing.
    """
    zeros = _with_a_margin(_formula("0 * x", stage.source), stage.factors)
    is_missing = replace(filled(zeros, 1, Opening()), label=Label("missing"))
    share = _quiet(regridded(is_missing, stage.resampling, "auto"))
    return _formula(f"abs(x) < {_MOST_MISSING * min(1, *stage.factors)}", share)


def _with_a_margin(stage: Stage, factors: tuple[float, float]) -> Stage:
    """The stage within a border of nodata, which stands for what lies beyond its edges."""
    grid = stage.frame.grid
    if grid is None or grid.transform is None:
        return stage
    rows = math.ceil(_WIDEST_REACH * max(1, *factors))
    columns = 0 if grid.cycle else rows
    wider = grid.window(range(-rows, grid.height + rows), range(-columns, grid.width + columns))
    return _quiet(regridded(stage, Resampling(TargetGrid(wider, stage.frame.spatial)), "auto"))


def _formula(text: str, operand: Stage) -> Stage:
    (computed,) = apply_model(calc_model(text, ["x"]), {"x": operand}, {}, Opening())
    return _quiet(computed)


def _quiet(stage: Stage) -> Stage:
    """The stage with no warnings: the user did not ask for it, and gets those of the DEM itself."""
    return replace(stage, warnings=())
