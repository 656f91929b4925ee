"""What a plan's results are called in their files, and how they are cut into tiles there."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from propagate.engine import chunks
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage, stages_of, with_precision
from propagate.engine.stored import Stored
from propagate.errors import PropagateError, unknown
from propagate.formats.target import Target
from propagate.formats.variable import Attributes, Variable, appended_history
from propagate.parameters import STORES, TABLES
from propagate.raster.frame import Frame
from propagate.raster.indexing import Shape, grow, round_up

_LARGEST_CHUNK = 2**26
"""The most values in a store's chunk, since each task holds at least one whole."""


def for_its_files(plan: Plan, dtype: str) -> Plan:
    """The plan with its axes in the files' order, and in float64 if they are."""
    if dtype == "float64":
        plan = replace(plan, results=with_precision(plan.results, "float64"))
    plan = replace(plan, form="float64" if dtype == "float64" else "float32")
    if not math.prod(plan.frame.shape):
        raise PropagateError(f"the result has no pixels: its shape is {plan.frame.shape}.")
    return plan.in_file_order()


def variable_of(
    result: Stage, frame: Frame, target: Target, tile: Shape, name: str, attrs: Attributes
) -> Variable:
    label, others = result.label, dict(attrs)
    return Variable(
        frame,
        target.dtype,
        target.packing(label),
        tile,
        name,
        str(others.pop("long_name", label.long_name or name)),
        label.units,
        others.pop("cell_methods", label.cell_methods),
        label.is_categorical,
        others,
    )


def tile_for(plan: Plan, targets: Sequence[Target], asked: Mapping[str, int]) -> Shape:
    """The tile of all the plan's targets.

    `asked` has the lengths that `output_chunks` gives, perhaps for other plans' dimensions too.
    """
    shape = plan.frame.shape
    if all(target.format in TABLES for target in targets):
        return (1,) * len(shape)
    if any(target.format not in (*STORES, *TABLES) for target in targets):
        side = chunks.tile_side(plan)
        if all(target.format == "COG" for target in targets):
            side = min(side, round_up(max(shape[-2:], default=1), 16))
        return tuple(side if axis >= len(shape) - 2 else 1 for axis in range(len(shape)))
    usual = chunks.store_tile(plan)
    lengths = {
        axis: size if asked[dim] == -1 else min(size, asked[dim])
        for axis, (dim, size) in enumerate(plan.frame.sizes.items())
        if dim in asked
    }
    if not lengths:
        return usual
    # The other dimensions make up a chunk of about the usual size.
    least = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    most = tuple(lengths.get(axis, size) for axis, size in enumerate(shape))
    tile = grow(least, most, range(len(shape))[-2:], max(math.prod(usual), chunks.TILE**2))
    if math.prod(tile) > _LARGEST_CHUNK:
        raise PropagateError(
            f"`output_chunks` gives chunks of {math.prod(tile):,} values, and the limit is "
            f"{_LARGEST_CHUNK:,}."
        )
    return tile


def with_two_overviews(plan: Plan, tile: Shape) -> Shape:
    """The pixels under one tile of a COG's second overview, unless a task would be too large."""
    wide = (*tile[:-2], *(4 * side for side in tile[-2:]))
    usual, needed = (math.prod(chunks.chunk_shape(plan, tile=shape)) for shape in (tile, wide))
    return wide if needed <= 2 * usual else tile


def require_dimensions(asked: Iterable[str], plans: Iterable[Plan]) -> None:
    """Raise if `output_chunks` names a dimension that none of the plans has."""
    dims = dict.fromkeys(dim for plan in plans for dim in plan.frame.dims)
    for dim in asked:
        if dim not in dims:
            raise PropagateError(f"`output_chunks`: {unknown('dimension', dim, dims)}")


def as_variable_name(name: object) -> str:
    return re.sub(r"\W", "_", str(name or "values"))


def store_attrs(
    of_user: Attributes, results: Sequence[Stage], variables: Sequence[Variable]
) -> Attributes:
    """A store's global attributes: the user's, with a title and a history.

    The history goes on from the user's, or else from that of the first input that has one.
    """
    fields = (stage.field for _, stage in stages_of(results) if isinstance(stage, Stored))
    earlier = of_user.get("history") or next(
        (field.history for field in fields if field.history), None
    )
    made = ", ".join(variable.long_name for variable in variables)
    return {"title": made, **of_user, "history": appended_history(earlier, made)}
