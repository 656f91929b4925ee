"""Give every operand its dimensions, and find the frame that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError, unknown
from propagate.models.operands import Bare, Input
from propagate.models.setup import Layering, Setup
from propagate.raster.broadcast import broadcast
from propagate.raster.frame import Frame
from propagate.sources.arrays import from_bare
from propagate.sources.field import Field
from propagate.stages.constant import Constant


class Layout(NamedTuple):
    fields: dict[str, Field]
    frame: Frame
    axis: str | None
    warnings: list[str]


def lay_out(inputs: Mapping[str, Input], setup: Setup) -> Layout:
    """Bare arrays broadcast from the right, as in NumPy. Lists go along the bands or layers."""
    fields = {name: one for name, one in inputs.items() if isinstance(one, Field)}
    labelled_frame = broadcast({name: field.frame for name, field in fields.items()}).frame
    arrays, lists = _arrays_and_lists(inputs, setup, with_rasters=bool(fields))
    sizes = _sizes_with(arrays, labelled_frame)
    stack_dim = _stack_dim(sizes, labelled_frame, setup.layering, arrays)
    for name, one in arrays.items():
        fields[name] = _from_the_right(name, one, sizes)
    for name, one in lists.items():
        fields[name] = from_bare(one.array, name, (stack_dim,), one.units)

    frame, frames, warnings = broadcast({name: field.frame for name, field in fields.items()})
    order = [*(dim for dim in frame.dims if dim not in sizes), *sizes]
    frame = replace(frame, sizes={dim: frame.sizes[dim] for dim in order})
    fields = {name: field.with_frame(frames[name]) for name, field in fields.items()}
    if setup.layering is None:
        return Layout(fields, frame, None, warnings)
    _require_layers(fields, frame, stack_dim, setup.layering)
    return Layout(fields, frame, stack_dim, warnings)


def _arrays_and_lists(
    inputs: Mapping[str, Input], setup: Setup, with_rasters: bool
) -> tuple[dict[str, Bare], dict[str, Bare]]:
    """The operands with no dimension names: those that broadcast, and those with one per band.

    A single number is in neither, unless the kernel has to take it as an array.
    """
    arrays, lists = {}, {}
    only_numbers = all(isinstance(one, Constant) and one.is_scalar for one in inputs.values())
    for name, one in inputs.items():
        if isinstance(one, Constant) and not one.is_scalar:
            lists[name] = Bare(np.array(one.value), one.units)
        elif isinstance(one, Constant) and (only_numbers or not setup.folds_numbers):
            arrays[name] = Bare(np.array(one.value), one.units)
        elif isinstance(one, Bare):
            is_per_band = _is_per_layer(name, setup.layering) or (one.from_list and with_rasters)
            if is_per_band and one.array.ndim == 1:
                lists[name] = one
            else:
                arrays[name] = one
    return arrays, lists


def _is_per_layer(name: str, layering: Layering | None) -> bool:
    """Whether this operand, as a one-dimensional array, runs along the layers."""
    if layering is None:
        return False
    # The number of an axis counts the stack's own axes, as it does in NumPy.
    is_named_stack = name == layering.stack and isinstance(layering.dim, str)
    return is_named_stack or name == layering.per_layer


def _from_the_right(name: str, bare: Bare, sizes: Mapping[str, int]) -> Field:
    """An array under the last of these dimensions, less those along which it is broadcast."""
    dims = tuple(sizes)[len(sizes) - bare.array.ndim :]
    own = [dim for dim, length in zip(dims, bare.array.shape, strict=True) if length == sizes[dim]]
    array = bare.array
    if len(own) < len(dims):
        array = array[(*(slice(None) if dim in own else 0 for dim in dims), ...)]
    return from_bare(array, name, tuple(own), bare.units)


def _sizes_with(bare: Mapping[str, Bare], frame: Frame) -> dict[str, int]:
    """The named operands' dimensions, after any that only the bare arrays have."""
    shapes = {name: one.array.shape for name, one in bare.items()}
    try:
        shape = np.broadcast_shapes(frame.shape, *shapes.values())
        fits = shape[len(shape) - len(frame.shape) :] == frame.shape
    except ValueError:
        fits = False
    if not fits:
        listed = [f"{name} {shape}" for name, shape in shapes.items()]
        if frame.dims:
            listed.append(f"the rasters {frame.shape}")
        raise PropagateError(f"the shapes do not broadcast: {', '.join(listed)}.")
    extra = [f"axis_{k}" for k in range(len(shape) - len(frame.dims))]
    return dict(zip((*extra, *frame.dims), shape, strict=True))


def _stack_dim(
    sizes: Mapping[str, int], frame: Frame, layering: Layering | None, arrays: Mapping[str, Bare]
) -> str:
    """The dimension of the layers, or else of one value per band. It may be a new one, "band"."""
    dims = tuple(sizes)
    chosen = "band" if layering is None else layering.dim
    if isinstance(chosen, int):
        if dims and not -len(dims) <= chosen < len(dims):
            raise PropagateError(f"there is no axis {chosen} among {len(dims)}.")
        return dims[chosen] if dims else "band"
    if chosen != "band" or "band" in dims:
        return chosen or "band"
    if layering is not None and layering.stack in arrays and dims and not frame.dims:
        return dims[0]  # of bare arrays alone, the first axis is the bands

    others = [dim for dim in dims if dim not in frame.spatial] if frame.spatial else dims[:-2]
    if len(others) > 1 and frame.dims:
        others = [dim for dim in others if sizes[dim] > 1]
    if len(others) != 1:
        return "band"
    # A dimension with a name of its own, such as time, is summed over only when it is asked for.
    return "band" if layering is not None and others[0] in frame.dims else others[0]


def _require_layers(
    fields: Mapping[str, Field], frame: Frame, dim: str, layering: Layering
) -> None:
    having = [name for name, field in fields.items() if dim in field.frame.dims]
    if set(having).isdisjoint(layering.operands) or not frame.sizes[dim]:
        if choices := [other for other in frame.dims if other not in (*frame.spatial, dim)]:
            problem = unknown("dimension", dim, choices)
            raise PropagateError(f"{problem} Choose with `{layering.option}`.")
        raise PropagateError(
            f"{layering.stack} has no layers along {dim!r}. Give a file with several bands, "
            "or one value each, as in '[0.1, 0.2]'."
        )
    varying = [name for name in having if name not in layering.operands]
    if layering.reduces and varying:
        raise PropagateError(
            f"{varying[0]} varies along {dim!r}, but must hold for all the layers."
        )
