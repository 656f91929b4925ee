"""A window, some bands or dates, or another order of axes. It moves down to the reads."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from propagate.engine.positions import Along, Indices, Placement
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Builder, Operands, RecipeWriter, Stage
from propagate.node import Node
from propagate.numerics.arrays import Array, DType
from propagate.raster.frame import Frame, unnamed_frame
from propagate.raster.indexing import Picks, Shape, as_slice, ceil_div, pick


class View(NamedTuple):
    """Which part of an array is meant, and in which order."""

    picks: tuple[int | Picks, ...]
    """For each axis of the whole. A single number drops its axis."""
    order: tuple[int, ...]
    """For each axis of the part, the axis of the whole that it comes from."""

    @classmethod
    def whole(cls, shape: Shape) -> View:
        return cls(tuple(map(range, shape)), tuple(range(len(shape))))

    def along(self, axis: int) -> Picks:
        """The picks along an axis of the whole, also where they are a single number."""
        picks = self.picks[axis]
        return range(picks, picks + 1) if isinstance(picks, int) else picks

    def indexed(self, index: Sequence[int | Picks]) -> View:
        """A part of this part, with an index for each of its axes."""
        picks, order = list(self.picks), []
        for axis, wanted in zip(self.order, index, strict=True):
            if isinstance(wanted, int):
                picks[axis] = self.along(axis)[wanted]
            else:
                picks[axis] = pick(self.along(axis), wanted)
                order.append(axis)
        return View(tuple(picks), tuple(order))

    def transposed(self, axes: Sequence[int]) -> View:
        return self._replace(order=tuple(self.order[axis] for axis in axes))


def select(whole: Stage, view: View) -> Stage:
    """A part of a stage. A selection of a selection becomes one."""
    if view == View.whole(whole.frame.shape):
        return whole
    if isinstance(whole, Selection) and whole.natural_frame is None:
        inner = whole.view.indexed(view.picks)
        remaining = sorted(view.order)
        combined = select(whole.whole, inner.transposed([remaining.index(k) for k in view.order]))
        return replace(combined, label=whole.label)
    return Selection(
        frame=_selected_frame(whole, view),
        label=whole.label,
        key=hashlib.sha256(repr((whole.key, view)).encode()).hexdigest(),
        is_bare=whole.is_bare,
        whole=whole,
        view=view,
    )


def _selected_frame(whole: Stage, view: View) -> Frame:
    """A view's frame. Its grid is found from the remaining labels, as for a user's array."""
    if whole.is_bare:
        return unnamed_frame(tuple(len(view.along(axis)) for axis in view.order))
    if (window := _window_of_grid(whole.frame, view)) is not None:
        return window
    from propagate.formats.cf.coordinates import locate_grid
    from propagate.raster.dataarray import with_cf_coordinates

    frame = whole.frame
    index = dict(zip(frame.dims, map(_as_index, view.picks), strict=True))
    selected = with_cf_coordinates(frame).selected(index)
    sizes = {frame.dims[axis]: selected.sizes[frame.dims[axis]] for axis in view.order}
    return locate_grid(replace(selected, sizes=sizes), {}, []).frame


def _as_index(picks: int | Picks) -> int | slice | Array:
    if isinstance(picks, range):
        return as_slice(picks)
    return picks if isinstance(picks, int) else np.array(picks, np.intp)


def _window_of_grid(frame: Frame, view: View) -> Frame | None:
    """A view's frame without PROJ, if it only chooses consecutive rows and columns of a grid."""
    picks = dict(zip(frame.dims, view.picks, strict=True))
    spans = [picks[dim] for dim in frame.spatial]
    rest = View.whole(frame.shape).picks
    is_plain = view.order == tuple(range(len(picks))) and all(
        dim in frame.spatial or picks[dim] == whole for dim, whole in zip(picks, rest, strict=True)
    )
    is_labelled = any(
        not set(coord.dims).isdisjoint(frame.spatial) for coord in frame.coords.values()
    )
    ranges = [span for span in spans if isinstance(span, range) and span.step == 1 and span]
    if frame.grid is None or is_labelled or not is_plain or len(ranges) < 2:
        return None
    sizes = {**frame.sizes, **dict(zip(frame.spatial, map(len, ranges), strict=True))}
    return replace(frame, sizes=sizes, grid=frame.grid.window(*ranges))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Selection(Stage):
    whole: Stage
    view: View

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.whole}

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        dims = [Along(self.view.along(axis), None) for axis in range(len(self.view.picks))]
        for axis, along in zip(self.view.order, placement.dims, strict=True):
            dims[axis] = along._replace(picks=pick(self.view.along(axis), along.picks))
        return {"": placement.with_dims(dims)}

    def trace(self, loaded: None, operands: Operands, form: Form) -> Evaluated:
        return operands["", form]

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        positions: list[Array] = []
        axes: list[int | None] = []
        for axis, picks in enumerate(self.view.picks):
            if isinstance(picks, int):
                positions.append(np.array([picks]))
                axes.append(None)
                continue
            source_axis = self.view.order.index(axis)
            wanted = indices.positions[source_axis]
            if isinstance(picks, range):
                positions.append(picks.start + picks.step * wanted)
            else:
                positions.append(np.array(picks, np.intp)[wanted])
            axes.append(indices.axes[source_axis])
        in_whole = Indices(tuple(positions), tuple(axes), indices.ndim)
        return reference.evaluate(self.whole, in_whole, form)

    def node(self, recipe: RecipeWriter) -> Node:
        picks = [
            {"start": pick.start, "stop": pick.stop, "step": pick.step}
            if isinstance(pick, range)
            else pick
            for pick in self.view.picks
        ]
        settings = {"select": picks, "order": self.view.order}
        return Node("select", settings, {"values": recipe.node(self.whole)})

    def describe(self) -> str:
        shown = []
        for (dim, size), picks in zip(self.whole.frame.sizes.items(), self.view.picks, strict=True):
            if isinstance(picks, int):
                shown.append(f"{dim} at {picks}")
            elif picks != range(size):
                shown.append(f"{len(picks):,} of {size:,} along {dim}")
        return f"{self.whole.describe()}; selected: {', '.join(shown) or 'all, in another order'}"

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, whole=change(self.whole))

    def is_blank(self, first: int | None = None) -> bool:
        return isinstance(self.view.picks[0], int) and self.whole.is_blank(self.view.picks[0])

    @property
    def is_stored(self) -> bool:
        return self.whole.is_stored

    @property
    def tile_shape(self) -> Shape:
        lengths = self.whole.tile_shape
        steps = [abs(getattr(self.view.picks[axis], "step", 1)) for axis in self.view.order]
        return tuple(
            ceil_div(lengths[axis], step) for axis, step in zip(self.view.order, steps, strict=True)
        )

    @property
    def integer_dtype(self) -> DType | None:
        return self.whole.integer_dtype


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    def picks(stored: Any) -> int | Picks:
        if isinstance(stored, dict):
            return range(stored["start"], stored["stop"], stored["step"])
        return stored if isinstance(stored, int) else tuple(stored)

    view = View(tuple(map(picks, node.settings["select"])), tuple(node.settings["order"]))
    return select(builder.values(node, name), view)
