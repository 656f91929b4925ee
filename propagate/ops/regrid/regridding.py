"""Put a stage on a target grid: check that it can go there, and choose how."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from propagate.engine.stage import Builder, Stage, require_at_hand
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.formats.field import Field
from propagate.node import Node
from propagate.numerics.encoding import Encoding
from propagate.ops.opening import CHOOSING, INTERPOLATING, Resampling, require_method
from propagate.ops.regrid.geometry import Geometry
from propagate.ops.regrid.stage import Method, Regrid
from propagate.ops.regrid.survey import (
    Georeference,
    Survey,
    covered_share,
    geometry_of,
    georeference_of,
    goes_round_twice,
    is_on_one_lattice,
    survey,
    warnings_about_datums,
)
from propagate.ops.regrid.warp import Warped, WarpSource, as_field
from propagate.raster.frame import GRID_MAPPING, Frame
from propagate.units import is_decibel

_SHRINKS_FROM = 1 / 0.95
"""Source pixels to a target pixel, from which GDAL's bilinear takes more than four."""


def regridded(
    stage: Stage, asked: Resampling, backend: str, is_operands_method: bool = True
) -> Stage:
    """The stage on the target grid.

    `is_operands_method` is false if the method was given for all of a job's operands. Classes that
    it would blend are then resampled by nearest with a warning, in place of an error.
    """
    (on_grid,) = regridded_together([stage], asked, backend, is_operands_method, _name_of(stage))
    return on_grid


def regridded_together(
    stages: Sequence[Stage], asked: Resampling, backend: str, is_operands_method: bool, name: str
) -> list[Stage]:
    """The parts of one operand on the target grid, without those that lie outside it."""
    require_method(asked.method)
    first, target = stages[0], asked.target.grid
    if first.is_bare or not first.frame.dims or (len(stages) == 1 and _is_on_target(first, asked)):
        return list(stages)
    if asked.target.points is not None:
        from propagate.ops.sampling.sampling import sampled_together

        asked, warnings = _suited_to_values(first, name, asked, is_operands_method)
        return sampled_together(stages, asked, name, warnings)
    sources = [georeference_of(stage.frame, name) for stage in stages]
    if target.transform is None and all(source.grid.is_same(target) for source in sources):
        # Ground control points only match, or do not.
        return [replace(first, frame=_frame_on_target(first.frame, sources[0].dims, asked))]
    geometries = [geometry_of(source, target, name) for source in sources]
    by_area = asked.method not in ("nearest", *INTERPOLATING)
    surveys = [survey(geometry, by_area) for geometry in geometries]
    if not any(survey.overlaps for survey in surveys):
        raise PropagateError(
            f"{name} lies outside the target grid. Check that both cover one place.\n"
            f"  {name}: {sources[0].grid}\n  target: {target}"
        )
    share = covered_share(surveys)
    gap = f"{name} covers {_share_in_words(share)} of the target grid; the rest is nodata."
    operand = _WholeOperand(asked, backend, is_operands_method, name, (gap,) if share < 1 else ())
    parts = zip(stages, sources, geometries, surveys, strict=True)
    return [
        _resampled(operand, stage, source, geometry, surveyed)
        for stage, source, geometry, surveyed in parts
        if surveyed.overlaps
    ]


class _WholeOperand(NamedTuple):
    """What holds for all the parts of the operand that is being resampled."""

    asked: Resampling
    backend: str
    is_operands_method: bool
    name: str
    warnings: tuple[str, ...]


def _resampled(
    operand: _WholeOperand, stage: Stage, source: Georeference, geometry: Geometry, surveyed: Survey
) -> Stage:
    asked, backend, is_operands_method, name, _ = operand
    require_at_hand(stage, "resample")
    frame = _frame_on_target(stage.frame, source.dims, asked)
    warnings = [*source.warnings, *warnings_about_datums(geometry, name), *operand.warnings]
    if asked.method == "sum" and goes_round_twice(geometry):
        warnings.append(
            f"the target grid is wider than the globe, so its sum counts a strip of {name} twice."
        )
    method: Method | None = "shift"
    if not is_on_one_lattice(geometry):
        asked, more_warnings = _suited_to_values(stage, name, asked, is_operands_method)
        warnings += more_warnings
        method = _method_for(asked.method, geometry, surveyed.factors)
    stack_dims = [dim for dim in stage.frame.dims if dim not in source.dims]
    dims = tuple(stage.frame.dims.index(dim) for dim in (*stack_dims, *source.dims))
    common: dict[str, Any] = {
        "frame": frame,
        "label": stage.label,
        "key": hashlib.sha256(repr((stage.key, dims, source.key, asked.key)).encode()).hexdigest(),
        "warnings": tuple(warnings),
        "source": stage,
        "factors": surveyed.factors,
        "resampling": asked._replace(remark=source.remark),
    }
    if method is not None:
        return Regrid(**common, source_dims=dims, geometry=geometry, method=method)
    if geometry.uneven:
        raise PropagateError(
            f"{name} has uneven axes, which {asked.method} resampling cannot take. Use nearest, "
            "bilinear, average or sum."
        )
    field, is_checked = as_field(stage, name, backend)
    warp = WarpSource(field, dims, geometry, asked.method, surveyed.factors)
    tile = (*(stage.tile_shape[dim] for dim in dims[:-2]), warp.tile, warp.tile)
    tile_shape = dict(zip(frame.dims, tile, strict=True))
    warped = Field(
        name, frame, np.dtype(float), warp, encodings=(Encoding(),), tile_shape=tile_shape
    )
    return Warped(**common, field=warped, is_checked=is_checked)


def _is_on_target(stage: Stage, asked: Resampling) -> bool:
    """Whether a stage needs no resampling.

    A computed one that only nearly has the target's grid is left as it is too, and so stays fused.
    """
    grid, (target, dims, _, points) = stage.frame.grid, asked.target
    if grid is None or points or (stage.backend is None and stage.frame.spatial != dims):
        return False
    return grid.is_same(target) if stage.backend else grid.to_dict() == target.to_dict()


def _name_of(stage: Stage) -> str:
    return stage.field.name if isinstance(stage, Stored) else stage.label.long_name or "the array"


def _frame_on_target(frame: Frame, plane: tuple[str, ...], asked: Resampling) -> Frame:
    grid, dims, target_coords, _ = asked.target
    sizes = {dim: size for dim, size in frame.sizes.items() if dim not in plane}
    if taken := sizes.keys() & set(dims):
        raise PropagateError(f"the target's dimension {min(taken)!r} means something else here.")
    coords = {
        key: coord
        for key, coord in frame.coords.items()
        if set(coord.dims).isdisjoint(plane) and key not in (*dims, GRID_MAPPING)
    }
    sizes |= {dims[0]: grid.height, dims[1]: grid.width}
    return Frame(sizes, {**coords, **target_coords}, grid, dims)


def _share_in_words(share: float) -> str:
    if 0.01 <= share <= 0.99:
        return f"only about {share:.0%}"
    return "under 1%" if share < 0.01 else "not quite all"


def _suited_to_values(
    stage: Stage, name: str, asked: Resampling, is_operands_method: bool
) -> tuple[Resampling, list[str]]:
    """The resampling to use, with any warnings, since classes and decibels do not blend."""
    method, units = asked.method, stage.label.units
    if method in CHOOSING:
        return asked, []
    if stage.label.is_categorical:
        problem = f"{name} holds classes or flags, and {method} resampling would make up new ones."
        if_amounts = "if they are amounts after all, add units=1."
        if is_operands_method:
            raise PropagateError(f"{problem} Use nearest or mode; or, {if_amounts}")
        advice = (
            f"It was resampled by nearest. To choose, add resampling=nearest or mode; {if_amounts}"
        )
        return asked._replace(method="nearest"), [f"{problem} {advice}"]
    if is_decibel(units):
        return asked, [
            f"{name} is in {units}, and its levels were resampled ({method}) as they are. That is "
            "lower than the level of the mean power; for that, resample 10**(x/10). As a model's "
            "signal or background, it is resampled as power."
        ]
    return asked, []


def _method_for(asked: str, geometry: Geometry, factors: tuple[float, float]) -> Method | None:
    """The kernel's own method, or None to leave it to GDAL.

    GDAL's `sum` is off by up to several per cent, so that is never left to it. Its `average` takes
    all pixels for the same size.
    """
    shrinks = max(factors) > _SHRINKS_FROM
    if asked == "nearest":
        return "nearest"
    if asked == "sum":
        return "sum"
    if asked == "average" and (
        geometry.is_one_system or geometry.uneven or _areas_differ(geometry, factors[0])
    ):
        return "average"
    if asked == "bilinear" and shrinks and geometry.is_separable:
        return "tent"
    if asked == "bilinear" and (geometry.uneven or not shrinks):
        return "bilinear"
    return None


def _areas_differ(geometry: Geometry, rows: float) -> bool:
    """Whether true areas change by over a thousandth within so many of the source's rows."""
    if not geometry.has_latitudes:
        return False
    ends = geometry.latitudes(np.array([0, geometry.source.height]))
    span = np.ptp(ends) / geometry.source.height * rows
    return bool(span * np.tan(min(abs(ends).max(), 1.57)) > 1e-3)


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    backend = "reference" if node.settings.get("in_float64") else "cpu"
    source = builder.values(node, name, as_amounts=True)
    resampling = Resampling.from_json(node.settings, node, [source.frame], builder)
    return regridded(source, resampling, backend)
