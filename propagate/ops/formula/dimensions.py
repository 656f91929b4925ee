"""Give every operand its dimensions, and find the frame that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.conventions.spec import Constant
from propagate.engine.stage import Input, Stage, stages_of
from propagate.errors import PropagateError, unknown
from propagate.ops.declaration import Layering
from propagate.ops.formula.stage import InputAxes
from propagate.raster.broadcast import broadcast
from propagate.raster.dates import TimeAxis, dates_from, fields_of, time_axis
from propagate.raster.frame import Frame


class LaidOut(NamedTuple):
    arrays: dict[str, Stage]
    """The operands that are not one number."""
    layout: InputAxes
    frame: Frame
    """The frame of the result."""
    is_bare: bool
    """Whether no operand has names for its dimensions, so that the result has none."""
    is_list: bool
    """Whether the operands are only lists and numbers, so that the result is a list too."""
    warnings: list[str]


def lay_out(inputs: Mapping[str, Input], layering: Layering | None, folds_numbers: bool) -> LaidOut:
    """Find the result's frame, and the axes of it along which each operand lies.

    Labelled operands pair by the names of their dimensions. Bare arrays broadcast from the right,
    as in NumPy. Lists go along the bands or layers.
    """
    labelled = {name: x for name, x in inputs.items() if isinstance(x, Stage) and not x.is_bare}
    frames = {name: stage.frame for name, stage in labelled.items()}
    single_dates = _single_dates(labelled)
    frames |= {name: frames[name].without(dim) for name, dim in single_dates.items()}
    labelled_frame = broadcast(frames).frame
    arrays, lists = _arrays_and_lists(inputs, layering, folds_numbers, with_rasters=bool(labelled))
    sizes = _sizes_with(arrays, labelled_frame)
    stack_dim = _stack_dim(sizes, labelled_frame, layering, arrays)
    if lists and layering is None and stack_dim not in sizes:
        _require_no_other_stacks(next(iter(lists)), labelled_frame)
    bare_dims: dict[str, tuple[str | None, ...]] = dict.fromkeys(lists, (stack_dim,))
    for name, stage in arrays.items():
        last = tuple(sizes)[len(sizes) - len(stage.frame.dims) :]
        lengths = dict(zip(last, stage.frame.shape, strict=True))
        frames[name] = Frame({dim: n for dim, n in lengths.items() if n == sizes[dim]})
        bare_dims[name] = tuple(dim if dim in frames[name].sizes else None for dim in last)
    frames |= {name: Frame({stack_dim: stage.frame.shape[0]}) for name, stage in lists.items()}

    frame, frames, warnings = broadcast(frames)
    for name, dim in single_dates.items():
        dims, at = frames[name].dims, labelled[name].frame.dims.index(dim)
        bare_dims[name] = (*dims[:at], None, *dims[at:])
    order = [*(dim for dim in frame.dims if dim not in sizes), *sizes]
    frame = replace(frame, sizes={dim: frame.sizes[dim] for dim in order})
    result = frame
    if layering is not None:
        _require_layers(frames, frame, stack_dim, layering)
        if layering.reduces:
            result = frame.without(stack_dim)
            order = [*result.dims, stack_dim]
    axes = {
        name: tuple(
            None if dim is None else order.index(dim)
            for dim in bare_dims.get(name, of_operand.dims)
        )
        for name, of_operand in frames.items()
    }
    layout = InputAxes(axes)
    if layering is not None:
        layout = InputAxes(axes, order.index(stack_dim), frame.sizes[stack_dim])
    is_list = (
        not labelled
        and len(result.dims) == 1
        and all(array.is_list or not array.frame.dims for array in arrays.values())
    )
    return LaidOut(labelled | arrays | lists, layout, result, not labelled, is_list, warnings)


def _single_dates(operands: Mapping[str, Stage]) -> dict[str, str]:
    """The operands whose one date goes with each of another's, and their dimensions of time."""
    if not any(1 in operand.frame.shape for operand in operands.values()):
        return {}
    axes = {name: axis for name, operand in operands.items() if (axis := time_axis(operand.frame))}
    if all(axis.dates.size == 1 for axis in axes.values()):
        return {}
    return {
        name: axis.dim
        for name, axis in axes.items()
        if axis.dim and axis.dates.size == 1 and not _may_have_missed_dates(operands[name], axis)
    }


def _may_have_missed_dates(operand: Stage, axis: TimeAxis) -> bool:
    """Whether a pattern has found only one date, and `time=` does not name that very date."""
    for _, stage in stages_of([operand]):
        if stage.origins and stage.frame.shape[0] == 1:
            period = stage.origins[0].spec.time
            if period is None or period.first != period.last:
                return True
            is_month_or_year = len(period.first) < 3
            if is_month_or_year and fields_of(dates_from([period.first])) != fields_of(axis.dates):
                return True
    return False


def _arrays_and_lists(
    inputs: Mapping[str, Input], layering: Layering | None, folds_numbers: bool, with_rasters: bool
) -> tuple[dict[str, Stage], dict[str, Stage]]:
    """The operands with no dimension names: those that broadcast, and those with one per band.

    A single number is in neither, unless the kernel has to take it as an array.
    """
    arrays: dict[str, Stage] = {}
    lists: dict[str, Stage] = {}
    only_numbers = all(
        isinstance(source, Constant) and source.is_scalar for source in inputs.values()
    )
    for name, source in inputs.items():
        if isinstance(source, Constant) and not source.is_scalar:
            lists[name] = _as_stage(source)
        elif isinstance(source, Constant) and (only_numbers or not folds_numbers):
            arrays[name] = _as_stage(source)
        elif isinstance(source, Stage) and source.is_bare:
            is_per_band = _is_per_layer(name, layering) or (source.is_list and with_rasters)
            if is_per_band and len(source.frame.dims) == 1:
                lists[name] = source
            else:
                arrays[name] = source
    return arrays, lists


def _as_stage(constant: Constant) -> Stage:
    from propagate.ops.arrays import bare_stage

    stage = bare_stage(np.array(constant.value), constant.units)
    return replace(stage, key=constant.key, is_constant=True)


def _is_per_layer(name: str, layering: Layering | None) -> bool:
    """Whether this operand, as a one-dimensional array, runs along the layers."""
    if layering is None:
        return False
    # The number of an axis counts the stack's own axes, as it does in NumPy.
    is_named_stack = name == layering.stack and isinstance(layering.dim, str)
    return is_named_stack or name in layering.per_layer


def _sizes_with(bare: Mapping[str, Stage], frame: Frame) -> dict[str, int]:
    """The named operands' dimensions, after any that only the bare arrays have."""
    shapes = {name: stage.frame.shape for name, stage in bare.items()}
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
    sizes: Mapping[str, int], frame: Frame, layering: Layering | None, arrays: Mapping[str, Stage]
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

    others = _besides_the_map(dims, frame)
    if len(others) > 1 and frame.dims:
        others = [dim for dim in others if sizes[dim] > 1]
    if len(others) != 1:
        return "band"
    # A dimension with a name of its own, such as time, is summed over only when it is asked for.
    return "band" if layering is not None and others[0] in frame.dims else others[0]


def _besides_the_map(dims: tuple[str, ...], frame: Frame) -> list[str]:
    """All but the rows and columns, which are the last two if the frame has no grid."""
    return [dim for dim in dims if dim not in frame.spatial] if frame.spatial else list(dims[:-2])


def _require_no_other_stacks(name: str, frame: Frame) -> None:
    others = _besides_the_map(frame.dims, frame)
    if stacks := [dim for dim in others if frame.sizes[dim] > 1]:
        raise PropagateError(
            f"{name} has one value per band, which could go along any of {', '.join(stacks)}. "
            f"In Python, give it as xarray.DataArray([...], dims={stacks[0]!r})."
        )


def _require_layers(
    frames: Mapping[str, Frame], frame: Frame, dim: str, layering: Layering
) -> None:
    having = [name for name, frame in frames.items() if dim in frame.dims]
    if set(having).isdisjoint(layering.operands) or not frame.sizes[dim]:
        if choices := [name for name in frame.dims if name not in (*frame.spatial, dim)]:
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
