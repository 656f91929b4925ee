"""What the user's arrays still say about the stages that they came from."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from propagate.meaning import Meaning
from propagate.raster.array import is_lazy
from propagate.raster.frame import Frame
from propagate.raster.labels import changed_labels
from propagate.stages.selection import select
from propagate.stages.stage import Stage

if TYPE_CHECKING:
    import xarray as xr

MODEL_PREFIX = "propagate-model-"
"""Starts the Dask name of a model's result. That outlasts `persist`, which drops all else."""

_MARK = "propagate"


@dataclass(frozen=True, repr=False)
class Mark:
    """Kept in a result's `encoding`, which survives computing and editing but not arithmetic."""

    meaning: Meaning | None
    dask_name: str | None = None
    stage: Stage | None = None
    """Of a result that was computed at once. Only computing it again shows that it still holds."""
    data_id: int | None = None
    """The `id` of that result's values, which tells it from a selection or a copy."""

    def __deepcopy__(self, memo: object) -> Mark:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.meaning, self.dask_name)  # without the operands, which may be large


def mark_result(array: xr.DataArray, stage: Stage) -> None:
    lazy = is_lazy(array.data)
    mark = (
        Mark(stage.label.meaning, array.data.name)
        if lazy
        else Mark(stage.label.meaning, None, stage, id(array.data))
    )
    array.encoding[_MARK] = mark


def mark_of(array: xr.DataArray) -> Mark | None:
    mark = array.encoding.get(_MARK)
    if not isinstance(mark, Mark):
        return None
    is_edited = is_lazy(array.data) and array.data.name != mark.dask_name
    return replace(mark, meaning=None) if is_edited else mark


def tree_of(array: object) -> Stage | None:
    """The stage that a lazy array is, under the labels that its inputs give it."""
    module = sys.modules.get("propagate.stages.tree_array")  # no array has a tree before its import
    if module is None or not isinstance(array, module.TreeArray) or (tree := array.tree()) is None:
        return None
    return replace(select(*tree), chunks=dict(enumerate(array.chunks)))


def labelled_like(stage: Stage, frame: Frame, units: str | None) -> Stage:
    """The stage with the coordinates and units that its array has now."""
    natural = stage.natural_frame or stage.frame
    is_natural = frame.places_like(natural) and not changed_labels(natural, frame)
    label = stage.label
    if units != label.units:
        label = label._replace(units=units, units_by_user=stage.backend is None)
    return replace(
        stage,
        frame=frame,
        label=label,
        is_bare=False,
        natural_frame=None if is_natural else natural,
    )


class _Note:
    """Ties a stage to its layer in a Dask graph, and stays behind when the graph is sent away."""

    def __init__(self, stage: Stage | None = None) -> None:
        self.stage = stage

    def __reduce__(self) -> tuple[Any, ...]:
        return _Note, ()


def note_in_graph(array: Any, stage: Stage) -> None:
    array.dask.layers[array.name].propagate_note = _Note(stage)


def stages_in_graph(array: Any) -> tuple[tuple[Stage, ...], bool]:
    """The stages that computing a Dask array would run, and whether it rests on any model."""
    layers = getattr(array.__dask_graph__(), "layers", {}) if is_lazy(array) else {}
    notes = [getattr(layer, "propagate_note", _Note()) for layer in layers.values()]
    stages = tuple(note.stage for note in notes if note.stage is not None)
    return stages, any(str(name).startswith(MODEL_PREFIX) for name in layers)
