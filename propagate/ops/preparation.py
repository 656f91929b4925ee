"""All that happens to an operand before a model gets it, in order.

Its files are picked and decoded, masked, joined, resampled, matched to other dates, and filled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from propagate.conventions.spec import FileSpec
from propagate.engine.stage import Input, Stage
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.formats.file_set import FileSet, axis_of, open_file, open_file_set
from propagate.ops.dates import matched, within_period
from propagate.ops.declaration import Operand
from propagate.ops.mask import Mask, masked_where_it_lies
from propagate.ops.opening import Opening
from propagate.ops.operands import as_input, as_written
from propagate.raster.dates import TimeAxis, time_axis

Dates = Callable[[], TimeAxis | None]
"""Finds the dates that `match` is to give."""


def opened(spec: FileSpec, direct: bool = True) -> Stage | FileSet:
    """A file or a set of files, with only the dates that are within its `time`."""
    if spec.is_many:
        return open_file_set(spec, direct)
    return within_period(Stored.of(open_file(spec.for_reading, direct)), spec.time, spec.name)


def resolve(value: Operand, opening: Opening) -> Input:
    """Any `Operand` as a constant or a stage. A file is opened, and put on the target grid."""
    value = as_written(value, opening.base)
    if isinstance(value, FileSpec):
        return prepared(opened(value), value, opening)
    return as_input(value, opening)


def dates_of(source: Input | FileSet) -> TimeAxis | None:
    if not isinstance(source, FileSet):
        return time_axis(source.frame) if isinstance(source, Stage) else None
    return axis_of(source.members)


def prepared(
    source: Stage | FileSet,
    keys: FileSpec,
    opening: Opening,
    masks: Sequence[Mask] = (),
    dates: Dates = lambda: None,
) -> Stage:
    """An opened operand: masked, joined, resampled, matched and filled, as far as is asked."""
    is_operands_method = keys.resampling is not None
    asked = opening.resampling_for(keys.resampling)
    if isinstance(source, FileSet) or masks:
        from propagate.ops.mosaic.joining import joined
    if isinstance(source, FileSet):
        stage = joined(source, masks, asked, opening.backend, is_operands_method)
    else:
        stage = source
        for mask in masks:
            condition = mask.source if isinstance(mask.source, Stage) else joined(mask.source)
            stage = masked_where_it_lies(stage, mask, condition)
        if asked is not None:
            from propagate.ops.regrid.regridding import regridded

            stage = regridded(stage, asked, opening.backend, is_operands_method=is_operands_method)
    if opening.like and opening.like.dates:
        from propagate.ops.sampling.rows import on_times_of_rows

        stage = on_times_of_rows(stage, keys.match, keys.max_gap, bool(keys.skip), keys.name)
    elif keys.match is not None:
        if (wanted := dates()) is None:
            raise PropagateError(
                "match= needs dates to match: those of an operand with no match=, or in Python "
                "`times`. For the date in a file's name, write {date:FORMAT} in its place."
            )
        stage = matched(stage, wanted, keys.match, keys.max_gap, keys.name, bool(keys.skip))
    if keys.fill is not None:
        from propagate.ops.formula.keys import filled

        stage = filled(stage, keys.fill, opening)
    return stage


def as_mask(name: str, source: Stage | FileSet, keys: FileSpec) -> Mask:
    if keys.fill is not None:
        raise PropagateError(f"{name}: a mask with fill= would have no nodata left to mask with.")
    return Mask(
        name,
        source,
        replace(
            FileSpec(keys.path),
            resampling=keys.resampling,
            match=keys.match,
            max_gap=keys.max_gap,
            skip=keys.skip,
        ),
    )
