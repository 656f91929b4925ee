"""All that happens to an operand before a model gets it, in order.

Its files are picked and decoded, masked, joined, resampled, matched to other dates, and filled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from propagate.errors import PropagateError
from propagate.models.dates import matched, within_period
from propagate.models.joining import joined
from propagate.models.keys import filled
from propagate.models.masks import Mask, masked_where_it_lies
from propagate.models.operands import Opening
from propagate.raster.dates import TimeAxis, time_axis
from propagate.sources.file_set import FileSet, open_file_set
from propagate.sources.files import open_file
from propagate.sources.spec import FileSpec
from propagate.stages.stage import Input, Stage
from propagate.stages.stored import Stored

Dates = Callable[[], TimeAxis | None]
"""Finds the dates that `match` is to give."""


def opened(spec: FileSpec, direct: bool = True) -> Stage | FileSet:
    """A file or a set of files, with only the dates that are within its `time`."""
    if spec.is_many:
        return open_file_set(spec, direct)
    return within_period(Stored.of(open_file(spec.for_reading, direct)), spec.time, spec.name)


def dates_of(source: Input | FileSet) -> TimeAxis | None:
    if not isinstance(source, FileSet):
        return time_axis(source.frame) if isinstance(source, Stage) else None
    dates = [member.dates for member in source.members if member.dates is not None]
    return TimeAxis("time", np.concatenate(dates), "time") if dates else None


def prepared(
    source: Stage | FileSet,
    keys: FileSpec,
    opening: Opening,
    masks: Sequence[Mask] = (),
    dates: Dates = lambda: None,
) -> Stage:
    """An opened operand: masked, joined, resampled, matched and filled, as far as is asked."""
    if isinstance(source, FileSet):
        asked = opening.resampling_for(keys.resampling)
        stage = joined(source, masks, asked, opening.backend, keys.resampling is not None)
    else:
        stage = source
        for mask in masks:
            own = mask.source if isinstance(mask.source, Stage) else joined(mask.source)
            stage = masked_where_it_lies(stage, mask, own)
        stage = opening.on_target(stage, keys.resampling)
    if keys.match is not None:
        if (wanted := dates()) is None:
            raise PropagateError(
                "match= needs dates to match: those of an operand with no match=, or in Python "
                "`times`. For the date in a file's name, write {date:FORMAT} in its place."
            )
        stage = matched(stage, wanted, keys.match, keys.max_gap, keys.name)
    return stage if keys.fill is None else filled(stage, keys.fill, opening)


def as_mask(name: str, source: Stage | FileSet, keys: FileSpec) -> Mask:
    if keys.fill is not None:
        raise PropagateError(f"{name}: a mask with fill= would have no nodata left to mask with.")
    return Mask(
        name,
        source,
        replace(
            FileSpec(keys.path), resampling=keys.resampling, match=keys.match, max_gap=keys.max_gap
        ),
    )
