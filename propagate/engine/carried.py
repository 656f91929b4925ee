"""Marks on the arrays that the user gets back, by which a later call finds their stages."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from propagate.engine.selection import select
from propagate.engine.stage import Stage
from propagate.meaning import Meaning
from propagate.numerics.arrays import Array, is_lazy, on_host, on_its_gpu
from propagate.raster.frame import Frame, changed_labels, is_same

if TYPE_CHECKING:
    import xarray as xr

MODEL_PREFIX = "propagate-model-"
"""Starts the Dask name of a model's result. That outlasts `persist`, which drops all else."""

_MARK = "propagate"
_MOVES_ONLY = ("getitem-", "transpose-", "rechunk-", "xarray-")
"""How Dask names the steps that select, reorder or chunk values."""
_REDUCES = re.compile(r"(nan)?(mean|sum|min|max|moment|std)\w*-(partial|aggregate)-")

Glimpse = tuple[tuple[int, ...], bytes]
"""An array's shape, and a few of its values."""


@dataclass(frozen=True, repr=False)
class Mark:
    """Kept in an array's `encoding`, which survives computing and editing but not arithmetic."""

    meaning: Meaning | None
    is_of_a_model: bool
    """False for an output that was opened again, which has a meaning too."""
    dask_name: str | None = None
    tree: Callable[[], Stage] | None = None
    """Gives the tree of a result that was computed at once. A rerun shows if it still holds."""
    data_id: int | None = None
    """The `id` of that result's values, which tells it from a selection or a copy."""
    glimpse: Glimpse | None = None

    def is_of(self, data: Array) -> bool:
        """Whether these are the values that the model returned, as far as a glimpse shows."""
        return id(data) == self.data_id and _glimpse(data) == self.glimpse

    def shows_an_edit(self, data: Any) -> bool:
        """Whether the values have visibly changed since, other than by selecting or reordering."""
        if is_lazy(data):
            return data.name != self.dask_name and not data.name.startswith(_MOVES_ONLY)
        if self.glimpse is None or data.shape != self.glimpse[0]:
            return False
        is_view = id(data) != self.data_id and id(data.base) == self.data_id
        return not is_view and _glimpse(data) != self.glimpse

    def __deepcopy__(self, memo: object) -> Mark:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the operands, which may be large.
        return Mark, (self.meaning, self.is_of_a_model, self.dask_name)


class _NameOfModel(str):
    """A result's `long_name`. xarray's arithmetic keeps this very object, and drops the mark."""

    labels: AbstractSet[object] = frozenset()
    """The result's dimensions, with their sizes, and the names of its coordinates."""


def _labels_of(array: xr.DataArray) -> AbstractSet[object]:
    return {*array.sizes.items(), *array.coords}


def has_labels_of_model(array: xr.DataArray) -> bool:
    """Whether it has no label that its model's result lacked, as it would after a `groupby`."""
    of_result: AbstractSet[object] = getattr(array.attrs.get("long_name"), "labels", set())
    return is_marked(array) or _labels_of(array) <= of_result


def has_only_steps_like_ours(lazy: Any) -> bool:
    """Whether all that Dask does after a model is to select, compute pixel by pixel, or reduce."""
    from dask.blockwise import Blockwise

    graph = lazy.__dask_graph__()
    models = {name for name in graph.layers if str(name).startswith(MODEL_PREFIX)}
    later, newest = set[str](), models
    while newest := {name for step in newest for name in graph.dependents[step]} - later:
        later |= newest
    return all(
        isinstance(graph.layers[name], Blockwise)
        or name.startswith((*_MOVES_ONLY, "setitem-"))
        or _REDUCES.match(name)
        for name in later
    )


def has_name_of_model(array: xr.DataArray) -> bool:
    return isinstance(array.attrs.get("long_name"), _NameOfModel)


def _glimpse(data: Array) -> Glimpse:
    count = min(data.size, 256)
    positions = np.arange(count) * (data.size - 1) // max(1, count - 1)
    with on_its_gpu(data):
        sample = data[np.unravel_index(positions, data.shape)] if data.ndim and data.size else data
        return data.shape, on_host(sample).tobytes()


def mark_result(array: xr.DataArray, stage: Stage, tree: Callable[[], Stage] | None = None) -> None:
    """Note on an array which stage it came from. `tree` makes it, if `stage` is a stand-in."""
    data, meaning, is_of_a_model = array.data, stage.label.meaning, stage.backend is not None
    if is_lazy(data):
        mark = Mark(meaning, is_of_a_model, dask_name=data.name)
    else:
        mark = Mark(meaning, is_of_a_model, None, tree or (lambda: stage), id(data), _glimpse(data))
    array.encoding[_MARK] = mark
    if is_of_a_model and "long_name" in array.attrs:
        name = array.attrs["long_name"] = _NameOfModel(array.attrs["long_name"])
        name.labels = _labels_of(array)


def is_marked(array: xr.DataArray) -> bool:
    return _MARK in array.encoding


def mark_of(array: xr.DataArray) -> Mark | None:
    """An array's mark, if it has one. That of an edited array has no `meaning`."""
    mark = array.encoding.get(_MARK)
    if not isinstance(mark, Mark):
        return None
    return replace(mark, meaning=None) if mark.shows_an_edit(array.data) else mark


def tree_of(array: object) -> Stage | None:
    """The stage that a lazy array stands for, without any labels that the user has changed."""
    module = sys.modules.get("propagate.engine.tree_array")  # no array has a tree before its import
    if module is None or not isinstance(array, module.TreeArray) or (tree := array.tree()) is None:
        return None
    return replace(select(*tree), chunks=dict(enumerate(array.chunks)))


def labelled_like(stage: Stage, frame: Frame, units: str | None) -> Stage:
    """The stage with the coordinates and units that its array has now."""
    natural = stage.natural_frame or stage.frame
    is_natural = frame.places_like(natural) and not changed_labels(natural, frame)
    bounded = {  # a DataArray cannot hold the bounds of its coordinates
        key: frame.coords[key]._replace(bounds=coord.bounds)
        for key, coord in stage.frame.coords.items()
        if coord.bounds is not None and key in frame.coords and is_same(coord, frame.coords[key])
    }
    frame, label = replace(frame, coords={**frame.coords, **bounded}), stage.label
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
