"""Give every operand its dimensions, and find the frame that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError, unknown
from propagate.models.operands import Bare, Input
from propagate.models.setups import Setup
from propagate.raster.broadcast import join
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
    frame = join({name: field.frame for name, field in fields.items()})[0]
    only_numbers = all(
        isinstance(one, Constant) and not np.ndim(one.value) for one in inputs.values()
    )
    bare, per_band = {}, {}
    for name, one in inputs.items():
        if isinstance(one, Constant):
            if np.ndim(one.value):
                per_band[name] = Bare(np.array(one.value), one.units)
            elif only_numbers or not setup.folds_numbers:
                bare[name] = Bare(np.array(one.value), one.units)
        elif isinstance(one, Bare):
            # An axis number counts the first operand's own axes, as it does in NumPy.
            along_axis = (
                setup.axis is not None and name in setup.layered[isinstance(setup.axis, int) : 2]
            )
            is_list = one.array.ndim == 1 and (along_axis or (one.from_list and bool(fields)))
            (per_band if is_list else bare)[name] = one

    sizes = _bare_sizes(bare, frame)
    stack = _stack_dim(sizes, frame, setup, bare) if per_band or setup.axis is not None else ""
    for name, (array, units, _) in bare.items():
        dims = tuple(sizes)[len(sizes) - array.ndim :]
        kept = [length == sizes[dim] for dim, length in zip(dims, array.shape, strict=True)]
        squeezed = array if all(kept) else array[(*(slice(None) if k else 0 for k in kept), ...)]
        own = tuple(dim for dim, keep in zip(dims, kept, strict=True) if keep)
        fields[name] = from_bare(squeezed, name, own, units)
    for name, (array, units, _) in per_band.items():
        fields[name] = from_bare(array, name, (stack,), units)

    frame, frames, warnings = join({name: field.frame for name, field in fields.items()})
    order = [*(dim for dim in frame.dims if dim not in sizes), *sizes]
    frame = replace(frame, sizes={dim: frame.sizes[dim] for dim in order})
    fields = {name: field.with_frame(frames[name]) for name, field in fields.items()}
    if setup.axis is not None:
        _require_layers(fields, frame, stack, setup)
    return Layout(fields, frame, None if setup.axis is None else stack, warnings)


def _bare_sizes(bare: Mapping[str, Bare], frame: Frame) -> dict[str, int]:
    """The named operands' dimensions, after any that only the bare arrays have."""
    shapes = {name: one.array.shape for name, one in bare.items()}
    try:
        shape = np.broadcast_shapes(frame.shape, *shapes.values())
        fits = shape[len(shape) - len(frame.shape) :] == frame.shape
    except ValueError:
        fits = False
    if not fits:
        listed = [f"{name} {shape}" for name, shape in shapes.items()]
        listed += [f"the rasters {frame.shape}"] * bool(frame.dims)
        raise PropagateError(f"the shapes do not broadcast: {', '.join(listed)}.")
    extra = [f"axis_{k}" for k in range(len(shape) - len(frame.dims))]
    return dict(zip((*extra, *frame.dims), shape, strict=True))


def _stack_dim(
    sizes: Mapping[str, int], frame: Frame, setup: Setup, bare: Mapping[str, Bare]
) -> str:
    """The dimension that "band" means here. It is a new one if the operands are all flat."""
    dims, axis = tuple(sizes), setup.axis
    if isinstance(axis, int):
        if dims and not -len(dims) <= axis < len(dims):
            raise PropagateError(f"there is no axis {axis} among {len(dims)}.")
        return dims[axis] if dims else "band"
    if axis not in (None, "band") or "band" in dims:
        return axis or "band"
    if axis is not None and not frame.dims and setup.layered[0] in bare and dims:
        return dims[0]
    others = [dim for dim in dims if dim not in frame.spatial] if frame.spatial else dims[:-2]
    if len(others) > 1 and frame.dims:
        others = [dim for dim in others if sizes[dim] > 1]
    named = axis is not None and bool(others) and others[-1] in frame.dims
    return others[-1] if len(others) == 1 and not named else "band"


def _require_layers(fields: Mapping[str, Field], frame: Frame, axis: str, setup: Setup) -> None:
    having = [name for name, field in fields.items() if axis in field.frame.dims]
    if not set(having) & set(setup.layered) or not frame.sizes[axis]:
        choices = [dim for dim in frame.dims if dim not in frame.spatial and dim != axis]
        if choices:
            option = "dim" if setup.layered[0] == "kappa" else "normalize"
            raise PropagateError(f"{unknown('dimension', axis, choices)} Choose with --{option}.")
        raise PropagateError(
            f"{setup.layered[0]} has no layers along {axis!r}. Give a file with several bands, "
            "or one value each, as in '[0.1, 0.2]'."
        )
    if setup.reduces and (varying := [name for name in having if name not in setup.layered]):
        raise PropagateError(
            f"{varying[0]} varies along {axis!r}, but must hold for all the layers."
        )
