"""A Dask array that knows the tree of stages that it stands for.

Selecting, transposing, rechunking and copying keep the tree. Everything else that Dask does gives a
plain array, and an assignment changes the array's name; both drop the tree, as they should. A
selection is never inferred from coordinates, which `assign_coords` would defeat.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray

from propagate.engine.selection import View
from propagate.engine.stage import Stage
from propagate.raster.indexing import Picks, Shape, as_picks


class _PassesForDask(type):
    """xarray refuses to compute chunked arrays together if the set of their types has two."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is DaskArray

    def __hash__(cls) -> int:
        return hash(DaskArray)


class TreeArray(DaskArray, metaclass=_PassesForDask):
    _tree: tuple[str, Stage, View]
    """The array's name when it got its tree, and which part of which stage it is."""

    def tree(self) -> tuple[Stage, View] | None:
        """None if the array has been edited."""
        name, stage, view = self._tree
        return (stage, view) if name == self.name else None

    def _keeping_tree(self, array: DaskArray, change: Callable[[View], View | None]) -> DaskArray:
        tree = self.tree()
        view = None if tree is None else change(tree[1])
        return array if tree is None or view is None else with_tree(array, tree[0], view)

    def __getitem__(self, index: Any) -> DaskArray:
        def indexed(view: View) -> View | None:
            picks = _as_outer_index(index, self.shape)
            return None if picks is None else view.indexed(picks)

        return self._keeping_tree(super().__getitem__(index), indexed)

    def transpose(self, *axes: Any) -> DaskArray:
        listed = axes[0] if len(axes) == 1 and not isinstance(axes[0], numbers.Integral) else axes
        order = range(self.ndim)[::-1] if listed is None or len(listed) == 0 else listed
        return self._keeping_tree(super().transpose(*axes), lambda view: view.transposed(order))

    def rechunk(self, *args: Any, **options: Any) -> DaskArray:
        return self._keeping_tree(super().rechunk(*args, **options), lambda view: view)

    def copy(self) -> DaskArray:
        return self._keeping_tree(super().copy(), lambda view: view)

    def __reduce__(self) -> tuple[Any, ...]:
        plain, tree = super().copy(), self.tree()
        return plain.__reduce__() if tree is None else (with_tree, (plain, *tree))


def with_tree(array: DaskArray, stage: Stage, view: View) -> TreeArray:
    carrier = TreeArray(array.dask, array.name, array.chunks, meta=array._meta)
    carrier._tree = array.name, stage, view
    return carrier


def _as_outer_index(index: Any, shape: Shape) -> list[int | Picks] | None:
    """An index that Dask has accepted, for each axis. None if it does more than pick along axes."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if any(part is None or isinstance(part, DaskArray | bool | np.bool_) for part in parts):
        return None
    gap = next((k for k, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    parts = [*before, *(slice(None) for _ in range(len(shape) - len(before) - len(after))), *after]

    picks: list[int | Picks] = []
    for part, size in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            picks.append(range(size)[part])
            continue
        positions = np.asarray(part)
        if positions.ndim > 1 or positions.dtype.kind not in "biu":
            return None
        chosen = np.arange(size)[positions]
        picks.append(int(chosen) if positions.ndim == 0 else as_picks(chosen.tolist()))
    return picks
