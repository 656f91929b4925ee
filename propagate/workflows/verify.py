"""Compare every pixel with float64: of a plan, or of a finished file by its recipe."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from propagate.conventions.spec import FileSpec, file_spec, split_keys
from propagate.engine.plan import Plan
from propagate.engine.run import Destination, run
from propagate.engine.stored import Stored
from propagate.engine.task import Delivery
from propagate.errors import PropagateError, unknown
from propagate.executors.threads import Execution
from propagate.formats.field import Field
from propagate.formats.file_set import open_file
from propagate.formats.geotiff.overviews import require_whole_overviews
from propagate.formats.identity import Identity
from propagate.formats.signatures import is_store
from propagate.formats.target import output_path
from propagate.job.recipe import Recipe, parse_recipe
from propagate.job.replay import Outdated, Replayed, replay, why_only_python
from propagate.job.tags import read_recipe, recipes_by_variable
from propagate.numerics.arrays import Array, indexed
from propagate.numerics.encoding import Packing, decode
from propagate.parameters import STORES, table_format
from propagate.paths import display_name, is_address, is_local, locate, split_folder
from propagate.raster.dates import PERIOD_WORD, date_in_description
from propagate.raster.frame import Coordinate, Frame, changed_labels, is_same
from propagate.raster.indexing import Shape, Window, extent
from propagate.report import DatasetReport, Report, Verification, worst_of
from propagate.storage.settings import trusting
from propagate.storage.side_files import (
    require_apart,
    require_side_file_replaceable,
    write_side_file,
)
from propagate.units import kinds_of


def verify_plan(plan: Plan) -> Report:
    """Compare every pixel of a plan with float64, and give the report of its worst result."""
    reports = run(plan, "full", Execution(progress=None).as_dask_is_set_up())
    return worst_of(reports)


def verify_file(
    path: str,
    num_threads: int | None = None,
    progress: bool | None = None,
    report_path: str | None = None,
    trust: Iterable[str] = (),
) -> Report | DatasetReport:
    """Replay an output's recipe in float64, and compare every pixel of the file with that.

    Inputs and output are read without the shortcuts that `save` takes around their libraries.
    Credentials go only to the output's own host, and to those in `trust`.
    """
    name, keys = split_keys(path)
    spec = file_spec(locate(name), keys)
    execution = Execution(num_threads, progress=progress).as_dask_is_set_up()
    if spec != FileSpec(spec.path, var=spec.var):
        raise PropagateError(
            f"an output is verified as it is. Of the keys, {name} takes only var=."
        )
    if report_path and not is_local(report_path):
        report_path = output_path(report_path)
    with trusting(trust, spec.path):
        report = _verify_variables(spec, execution, report_path)
    if report_path:
        write_side_file(report_path, report.to_json().encode())
    return report


def _verify_variables(
    spec: FileSpec, execution: Execution, report_path: str | None
) -> Report | DatasetReport:
    recipes = recipes_by_variable(spec.path)
    if recipes and spec.var and spec.var not in recipes:
        raise unknown("variable", spec.var, recipes)
    replayable = {
        var: recipe for var, recipe in recipes.items() if recipe and not why_only_python(recipe)
    }
    if table_format(spec.path) and len(recipes) < 2:
        heading = next(iter(recipes), "")
        return _verify_column(spec.path, heading, read_recipe(spec.path), execution, report_path)
    if spec.var or not recipes:
        return _verify_variable(spec, recipes.get(spec.var or ""), execution, report_path)
    if not replayable:
        raise PropagateError(f"no variable of {spec.name} has a recipe that its files can rebuild.")
    reports = {
        var: _verify_variable(replace(spec, var=var), recipe, execution, report_path)
        for var, recipe in replayable.items()
    }
    return DatasetReport(reports).leaving_out(recipes.keys() - reports.keys())


def _verify_variable(
    spec: FileSpec, recipe: Recipe | None, execution: Execution, report_path: str | None
) -> Report:
    """Verify one result. With no `recipe`, that in the file's global tags is replayed."""
    if table_format(spec.path):
        recipe = recipe or parse_recipe(None, f"{spec.var} in {spec.name}")
        return _verify_column(spec.path, spec.var or "", recipe, execution, report_path)
    output, folder = open_file(spec, direct=False), _folder_of(spec.path)
    name = f"{spec.var} in {spec.name}" if spec.var else spec.name
    recipe = recipe or read_recipe(spec.path)
    try:
        replayed = replay(recipe, folder, name)
    except Outdated as reason:
        _require_place_for_report(report_path, output.identities())
        (report,) = run(Plan.of([Stored.of(output)], "reference"), "off", execution)
        verification = Verification("unverified", detail=f"{reason}. Make it again")
        return replace(report, verification=verification, output=spec.name)
    plan = _plan_of(replayed)
    _require_place_for_report(report_path, [*output.identities(), *plan.identities()])
    _require_same_layout(plan, output)
    mislabelled = _label_difference(plan, output, replayed.file_format, recipe["stored_format"])
    if mislabelled and recipe["stored_format"] > 1:  # format 1 does not say if labels were set
        raise PropagateError(f"{spec.name} is not labelled as it was saved: {mislabelled}.")
    if replayed.file_format not in STORES:
        require_whole_overviews(spec.path, spec.name, replayed.has_mean_overviews)
    (report,) = run(
        plan,
        "full",
        execution,
        [Destination(Delivery(replayed.packing))],
        read_saved=_SavedResult(output, plan.frame.shape, replayed.packing),
        tile=_tile_of(output, plan),
    )
    report = _as_of_the_file(report, recipe, spec.name)
    if mislabelled:
        remark = f"{mislabelled}. Unless that was set in Python before saving, the file was edited."
        report = replace(report, warnings=[*report.warnings, remark])
    return report


def _verify_column(
    path: str, heading: str, recipe: Recipe, execution: Execution, report_path: str | None
) -> Report:
    from propagate.formats.table.reader import read_result, sidecar_of

    name = display_name(path)
    replayed = replay(recipe, _folder_of(path), f"{heading} in {name}")
    plan = _plan_of(replayed)
    _require_place_for_report(report_path, plan.identities())
    if report_path:
        require_apart(report_path, [path, sidecar_of(path)])
    values = read_result(path, replayed.file_format, heading, plan.frame).astype(replayed.dtype)
    saved, tile = partial(_window_of, values), (1,) * values.ndim
    (report,) = run(plan, "full", execution, read_saved=saved, tile=tile)
    return _as_of_the_file(report, recipe, name)


def _plan_of(replayed: Replayed) -> Plan:
    plan = Plan.of([replayed.result], "reference").in_file_order()
    return replace(plan, form="float64" if replayed.dtype == "float64" else "float32")


def _window_of(values: Array, window: Window) -> Array:
    return indexed(values, *window)


def _folder_of(path: str) -> str:
    return split_folder(path if is_address(path) else os.path.realpath(path))[0]


def _as_of_the_file(report: Report, recipe: Recipe, name: str) -> Report:
    verification = report.verification
    if verification.status == "passed" and recipe["backend"] == "reference":
        # The file is intact, but it came from the very code that has just checked it.
        detail = "the file matches the reference back end, which wrote it and cannot verify itself"
        verification = Verification("unverified", "full", detail=detail)
    return replace(report, backend=recipe["backend"], verification=verification, output=name)


def _require_place_for_report(path: str | None, read: list[Identity]) -> None:
    if path:
        require_apart(path, [file for identity in read for file in identity.paths])
        require_side_file_replaceable(path, overwrite=False, has_overwrite_option=False)


def _tile_of(output: Field, plan: Plan) -> Shape | None:
    """A store's chunks, so that each is read once."""
    if output.frame.dims != plan.frame.dims or not is_store(output.identities()[0].path):
        return None
    return tuple(output.tile_shape.get(dim, 1) for dim in plan.frame.dims)


def _require_same_layout(plan: Plan, output: Field) -> None:
    """Raise if the file's shape or grid is not that of the replayed result."""
    expected, saved = plan.frame, output.frame
    problem = expected.grid.difference(saved.grid) if expected.grid and saved.grid else None
    if expected.grid and saved.grid and expected.grid.crs and not saved.grid.crs:
        problem = "it has lost its CRS"
    if expected.grid and expected.grid.transform and saved.grid is None:
        problem = "it has lost its map position"
    if saved.grid and saved.grid.crs and not expected.crs and not _is_in_degrees(saved):
        problem = "it has a CRS, and they have none"
    if (expected.bands, expected.shape[-2:]) != (saved.bands, saved.shape[-2:]):
        problem = f"its shape is {saved.shape}, and the recipe gives {expected.shape}"
    if problem:
        raise PropagateError(f"{output.name} does not lie where its inputs do: {problem}.")


def _is_in_degrees(frame: Frame) -> bool:
    """Whether its columns are longitudes, which a store reads as WGS 84 even with no CRS."""
    columns = frame.coords.get(frame.spatial[1])
    return columns is not None and str(columns.attrs.get("units")).startswith("degree")


def _label_difference(
    plan: Plan, output: Field, file_format: str, recipe_format: int
) -> str | None:
    """How the file's units, dates or other labels differ from those of the result.

    Before recipes had format 3, some dates and a swath's positions were not read, and so not saved.
    """
    # Other formats may drop both, or name the bands as they please.
    keeps_labels = file_format in ("GTiff", "COG", *STORES)
    units = plan.results[0].label.units
    has_heights = any(word in (output.frame.crs or "") for word in ("VERT", "ellipsoidal height"))
    is_of_a_vertical_crs = (
        has_heights and units is None and "length" in kinds_of(output.units or "")
    )
    is_dropped = output.units is None and not keeps_labels
    if output.units != units and not (is_of_a_vertical_crs or is_dropped):
        return f"its units are {output.units or 'gone'}, and the recipe gives {units or 'none'}"
    if file_format in STORES:
        changed = changed_labels(plan.frame, output.frame).keys() & plan.frame.coords.keys()
        if recipe_format < 3:
            changed &= {*output.frame.coords, *plan.frame.dims}
        if changed:
            return f"its coordinate {min(changed)} is not that of its inputs"
        return _bounds_difference(plan.frame.with_centres(), output.frame, recipe_format)
    (identity,) = output.identities()
    for label, expected in zip(identity.labels, plan.frame.band_descriptions(), strict=True):
        words = set(label.split(", ")) ^ set(expected.split(", "))
        if recipe_format < 3:
            excused = PERIOD_WORD if date_in_description(label) else re.compile(r"time=.*|")
            words = {word for word in words if not excused.fullmatch(word)}
        if words and (keeps_labels or (label and expected)):
            return f"it has the band {label!r}, where the recipe gives {expected!r}"
    return None


def _bounds_difference(expected: Frame, saved: Frame, recipe_format: int) -> str | None:
    """Before recipes had format 3, fewer bounds were read, and so saved."""
    for name, coord in expected.coords.items():
        if coord.bounds is None or name not in saved.coords:
            continue
        bounds, dims = saved.coords[name].bounds, (*coord.dims, "bounds")
        if bounds is None and recipe_format < 3:
            continue
        if bounds is None or not is_same(Coordinate(dims, coord.bounds), Coordinate(dims, bounds)):
            return f"the bounds of its coordinate {name} are not those of its inputs"
    return None


@dataclass(frozen=True)
class _SavedResult:
    """Reads a window of the result from a file, which may keep its leading dimensions as bands.

    The values are decoded as the file says, so a scale or nodata that was edited is noticed.
    """

    output: Field
    shape: tuple[int, ...]
    packing: Packing | None

    def __call__(self, window: Window) -> Array:
        if self.output.frame.shape == self.shape:
            values = decode(self.output.block(window))
        else:
            numbers = np.arange(math.prod(self.shape[:-2])).reshape(self.shape[:-2])[window[:-2]]
            values = np.array([self._band(int(number), window[-2:]) for number in numbers.flat])
        values = values.reshape(extent(window))
        if self.packing is None:
            return values.astype(self.output.dtype if self.output.dtype.kind == "f" else float)
        return np.where(
            np.isnan(values), self.packing.nodata, np.rint(self.packing.position(values))
        )

    def _band(self, number: int, area: Window) -> Array:
        has_bands = len(self.output.frame.dims) > 2
        return decode(self.output.block((slice(number, number + 1), *area) if has_bands else area))
