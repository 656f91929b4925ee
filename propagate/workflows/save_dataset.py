"""Save several results into one store, each with its own recipe and verification."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.errors import PropagateError, VerificationError
from propagate.output import attributes
from propagate.output.formats import STORES
from propagate.output.publishing import publish_together, recover
from propagate.output.target import Target
from propagate.output.variable import Attributes, Contents
from propagate.output.writers import open_output
from propagate.paths import split_folder
from propagate.provenance.recipe import make_recipe
from propagate.provenance.tags import tags_for
from propagate.raster.array import DType
from propagate.report import DatasetReport, Report
from propagate.stages.stage import Stage
from propagate.stages.stored import Stored
from propagate.workflows.options import RunOptions
from propagate.workflows.places import Places
from propagate.workflows.save import (
    require_no_failure,
    warned_if_past_its_model,
    warned_if_unplaced,
)
from propagate.workflows.variables import (
    for_its_files,
    require_dimensions,
    store_attrs,
    tile_for,
    variable_of,
)

if TYPE_CHECKING:
    import xarray as xr


class Member(NamedTuple):
    """A variable of a Dataset that holds numbers."""

    stage: Stage
    attrs: Attributes
    dtype: DType
    """The type of its array."""


def save_dataset(
    members: Mapping[str, Member], companions: xr.Dataset, options: RunOptions, execution: Execution
) -> DatasetReport:
    """Save a Dataset's `members`. `companions` is the rest of it, with its attributes."""
    started, places = time.perf_counter(), Places.of(options)
    (target,) = places.targets
    if target.format not in STORES:
        raise PropagateError("a Dataset goes into a .nc or a .zarr. Or save each of its variables.")
    if options.name:
        raise PropagateError("`name` is for a single array. Rename the Dataset's variables.")
    targets = {name: _target_of(member, target) for name, member in members.items()}
    passes = _passes(members, targets)
    require_dimensions(options.chunk_lengths, passes.values())
    variables = {}
    for names, plan in passes.items():
        tile = tile_for(plan, [target], options.chunk_lengths)
        for name in names:
            stage, attrs, _ = members[name]
            frame = stage.frame.spatial_last()
            variables[name] = variable_of(stage, frame, targets[name], tile, name, attrs)
    order, stages = list(members), [one.stage for one in members.values()]
    own = attributes.still_valid(companions.attrs) | attributes.asked_for(options.attributes)
    in_order = tuple(variables[name] for name in order)
    contents = Contents(in_order, store_attrs(own, stages, in_order), companions)

    recover([target.path])
    places.require_no_input_at_risk([one for plan in passes.values() for one in plan.identities()])
    places.require_replaceable()
    reports: dict[str, Report] = {}
    tags = {}
    folder = split_folder(target.path)[0]
    try:
        with open_output(target, contents, execution.thread_count) as output:
            for names, plan in passes.items():
                destinations = [output.destination(order.index(name)) for name in names]
                tile = variables[names[0]].tile
                found = run(plan, options.verify, execution, destinations, tile=tile)
                for name, result, report in zip(names, plan.results, found, strict=True):
                    settings = targets[name].settings(result.label)
                    recipe = make_recipe(result, plan.backend, folder, settings, job=None)
                    tags[name] = tags_for(report, recipe)
                    report = warned_if_past_its_model(report, result, options.verify)
                    reports[name] = warned_if_unplaced(report, result.frame, target)
                require_no_failure(found)
            output.finish([tags[name] for name in order])
            picture = places.draw_picture(output.draft.path, order[0])
            publish_together([(output.draft, target)])
    except VerificationError:
        places.write_report(DatasetReport(reports))
        raise
    seconds = time.perf_counter() - started
    done = DatasetReport(
        {name: replace(reports[name], output=target.name, seconds=seconds) for name in order}
    )
    places.write_report(done)
    places.write_picture(picture)
    return done


def _target_of(member: Member, target: Target) -> Target:
    """The target with this member's type: the option `dtype` is only for what models have made.

    Any other variable keeps its digits.
    """
    stage = member.stage
    if stage.is_computed or (isinstance(stage, Stored) and stage.is_from_model):
        return target
    dtype = "float32" if np.can_cast(member.dtype, np.float32) else "float64"
    return replace(target, dtype=dtype, output_range=None)


def _passes(
    members: Mapping[str, Member], targets: Mapping[str, Target]
) -> dict[tuple[str, ...], Plan]:
    """A plan for each group of members with the same dimensions, back end and type, by name.

    A group is one kernel, which reads each input once.
    """
    groups = defaultdict(list)
    for name, (stage, _, _) in members.items():
        dims = stage.frame.spatial_last().dims
        groups[dims, stage.backend, stage.is_computed, targets[name].dtype].append(name)
    return {
        tuple(names): for_its_files(Plan.of([members[name].stage for name in names]), dtype)
        for (*_, dtype), names in groups.items()
    }
