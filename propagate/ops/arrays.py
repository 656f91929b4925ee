"""The user's arrays as stages: their trees where they still have them, and else their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from propagate.conventions.decoding import PACKING_ATTRIBUTES
from propagate.conventions.spec import (
    NO_KEYS,
    FileSpec,
)
from propagate.engine.carried import (
    has_labels_of_model,
    has_name_of_model,
    has_only_steps_like_ours,
    labelled_like,
    mark_of,
    stages_in_graph,
    tree_of,
)
from propagate.engine.stage import Stage
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.formats.arrays import from_bare, from_labelled, units_of
from propagate.numerics.arrays import Array, is_labelled, is_lazy
from propagate.ops.declaration import Operand
from propagate.ops.opening import Opening
from propagate.raster.frame import unnamed_frame
from propagate_kernels.device import is_on_gpu

if TYPE_CHECKING:
    import xarray as xr


def array_as_stage(value: Operand, opening: Opening) -> Stage:
    if is_labelled(value):
        tree = labelled_tree(value)
        return tree if tree is not None and opening.can_fuse(tree) else as_stored(value, opening)
    if isinstance(value, list | tuple):
        return replace(bare_stage(_list_as_array(value)), is_list=True)
    _require_no_own_unit(value)
    if isinstance(value, np.ndarray):
        array = value if np.ma.isMaskedArray(value) else np.asarray(value)
        return _with_its_precision(bare_stage(array), opening)
    if is_on_gpu(value) or (is_lazy(value) and hasattr(value, "rechunk")):
        if np.isnan(value.shape).any():
            raise PropagateError("the array's size is unknown; call compute_chunk_sizes() first.")
        tree = tree_of(value)
        if tree and opening.can_fuse(tree):
            return _without_names(tree)
        return _with_its_precision(bare_stage(value), opening)
    hint = " Choose one of its variables." if hasattr(value, "data_vars") else ""
    if hasattr(value, "iloc"):
        hint = " If its rows are in the order of the other operands', pass its .to_numpy()."
    raise PropagateError(
        f"expected a number, a file or an array, not {type(value).__name__}.{hint}"
    )


def labelled_tree(array: xr.DataArray) -> Stage | None:
    """The tree of a lazy DataArray, under its present labels. None if it has none any more."""
    from propagate.formats.cf.dataarrays import frame_of

    is_packed_anew = not array.attrs.keys().isdisjoint(PACKING_ATTRIBUTES)
    tree = None if array.chunks is None or is_packed_anew else tree_of(array.data)
    return tree and labelled_like(tree, frame_of(array), units_of(array))


def as_stored(array: xr.DataArray, opening: Opening, keys: FileSpec = NO_KEYS) -> Stored:
    """A DataArray's own values, with what is still known of where they came from."""
    field = from_labelled(array, keys)
    stage = _with_its_precision(_with_history(Stored.of(field)), opening)
    if not is_lazy(array.data):
        stage = replace(stage, has_verified_way=has_labels_of_model(array))
    if keys.units:
        stage = replace(stage, label=stage.label._replace(units_by_user=True))
    if (mark := mark_of(array)) is None:
        return replace(stage, is_from_model=stage.is_from_model or has_name_of_model(array))
    claimed = mark.tree() if mark.tree else None
    if claimed and claimed.frame.shape == array.shape and opening.can_fuse(claimed):
        claimed = labelled_like(claimed, field.frame, field.units)
        stage = replace(stage, claimed=claimed, is_as_returned=mark.is_of(array.data))
    label = stage.label._replace(meaning=None if keys.changes_meaning else mark.meaning)
    if stage.claimed and stage.is_as_returned and stage.claimed.label.masks_by == "condition":
        label = label._replace(masks_by=label.masks_by or "condition")
    return replace(stage, label=label, is_from_model=stage.is_from_model or mark.is_of_a_model)


def bare_stage(array: Array, units: str | None = None) -> Stored:
    return replace(_with_history(Stored.of(from_bare(array, "the array", units))), is_bare=True)


def _with_history(stage: Stored) -> Stored:
    array = stage.field.array
    made_from, is_from_model = stages_in_graph(array)
    has_way = is_from_model and has_only_steps_like_ours(array)
    return replace(
        stage, made_from=made_from, is_from_model=is_from_model, has_verified_way=has_way
    )


def _with_its_precision(stage: Stored, opening: Opening) -> Stored:
    """The user's float64 array makes a result float64. A file or a list of numbers does not."""
    is_wide = stage.field.dtype.kind == "f" and stage.field.dtype.itemsize >= 8
    return stage.at_precision("float64") if is_wide and opening.dtype != "float32" else stage


def _without_names(tree: Stage) -> Stage:
    """The tree of a Dask array, which has no labels or units even if it came from a DataArray."""
    label = tree.label._replace(units=None)
    if tree.is_bare:
        return replace(tree, label=label)
    frame = unnamed_frame(tree.frame.shape)
    return replace(tree, label=label, frame=frame, natural_frame=tree.frame, is_bare=True)


def _require_no_own_unit(value: object) -> None:
    """Refuse quantities of Pint, astropy and unyt, which would lose their unit without a word."""
    if hasattr(value, "units") and hasattr(value, "magnitude"):
        raise PropagateError("give a Pint quantity as a pair, such as (q.magnitude, 'm').")
    if isinstance(value, np.ndarray) and (hasattr(value, "unit") or hasattr(value, "units")):
        raise PropagateError("give a quantity as a pair, such as (q.value, 'm').")


def _list_as_array(items: Sequence[Operand]) -> Array:
    for item in items:
        _require_no_own_unit(item)
    if any(is_labelled(item) or is_lazy(item) for item in items):
        raise PropagateError("join a list of rasters into one first, with xarray.concat.")
    try:
        has_masks = any(map(np.ma.isMaskedArray, items))
        return np.ma.array(items, float) if has_masks else np.array(items, float)
    except (TypeError, ValueError):
        raise PropagateError(f"expected a list of numbers, not {items!r:.60}.") from None
