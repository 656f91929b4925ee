"""Run a plan into files."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from propagate.engine import chunks
from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.engine.task import Encoder
from propagate.errors import PropagateError, VerificationError
from propagate.output.convert import ConvertingWriter, gtiff_defaults, try_options
from propagate.output.draft import Stage, require_writable, staged, writing
from propagate.output.geotiff import GeoTiffWriter, grid_for_gdal
from propagate.output.target import STORES, Target
from propagate.output.variable import Variable, Writer
from propagate.provenance import recipe
from propagate.raster.array import Array
from propagate.raster.window import Window
from propagate.report import Report


def input_files(plan: Plan) -> list[str]:
    return [p for one in plan.identities() for p in (one.path, *one.files.paths)]


def prepare(plan: Plan, targets: Sequence[Target]) -> tuple[Plan, list[Variable]]:
    """The plan as it will run into these targets, one per product. Nothing is written."""
    if any(target.dtype == "float64" for target in targets):
        if plan.backend in ("cpu", "cuda") and plan.products[0].call is not None:
            raise PropagateError(
                f"float64 comes from the reference back end, not from {plan.backend}. "
                "Leave out the back end, or choose float32."
            )
        plan = replace(plan, backend="reference")
    plan = plan.in_file_order()
    if not math.prod(plan.result.shape):
        raise PropagateError(f"the result has no pixels: its shape is {plan.result.shape}.")
    if len({os.path.realpath(target.path) for target in targets}) < len(targets):
        raise PropagateError(f"{targets[0].name} is named for two outputs.")
    layers = []
    for product, target in zip(plan.products, targets, strict=True):
        labels = product.name, product.long_name, product.units
        layers.append(
            Variable(
                plan.result, target.dtype, target.packing(product), chunks.tile_side(plan), *labels
            )
        )
        if target.format not in STORES:
            grid_for_gdal(plan.result, target.name)
            try_options(target, layers[-1])
    return plan, layers


def require_free(plan: Plan, targets: Sequence[Target]) -> None:
    for target in targets:
        target.require_free(input_files(plan))
        require_writable(target.path)


def recipes_for(plan: Plan, targets: Sequence[Target]) -> list[recipe.Recipe | None]:
    return [
        recipe.describe(plan, product, os.path.dirname(target.path), target.settings(product))
        for product, target in zip(plan.products, targets, strict=True)
    ]


def save_plan(
    plan: Plan,
    targets: Sequence[Target],
    verify: str,
    execution: Execution,
    recipes: Sequence[recipe.Recipe | None] | None = None,
) -> Report:
    """Raises `VerificationError`, and publishes nothing, if any product fails its check."""
    started = time.perf_counter()
    plan, layers = prepare(plan, targets)
    require_free(plan, targets)
    with ExitStack() as stack:
        outputs = []
        for target, variable in zip(targets, layers, strict=True):
            stage = stack.enter_context(staged(target.path))
            with writing(target.name):
                outputs.append(
                    _Output(target, stage, _writer(stage, variable, target, execution), variable)
                )
            stack.callback(outputs[-1].writer.close)
        recipes = recipes or recipes_for(plan, targets)
        reports = run(plan, verify, execution, [variable.packing for variable in layers], outputs)
        if failed := [report for report in reports if report.verification.status == "failed"]:
            raise VerificationError(failed[0])
        for output, report, made in zip(outputs, reports, recipes, strict=True):
            output.finish(_tags(report, made))
        for output in outputs:
            with writing(output.target.name):
                output.stage.publish(output.target.overwrite)
    seconds = time.perf_counter() - started
    first, *rest = (
        replace(r, output=t.name, seconds=seconds) for r, t in zip(reports, targets, strict=True)
    )
    return replace(first, sigma=rest[0] if rest else None)


def _tags(report: Report, made: recipe.Recipe | None) -> dict[str, str]:
    tags = {recipe.VERIFICATION_TAG: json.dumps(asdict(report.verification))}
    return tags | ({recipe.TAG: json.dumps(made | {"backend": report.backend})} if made else {})


def _writer(stage: Stage, variable: Variable, target: Target, execution: Execution) -> Writer:
    if target.format == "Zarr":
        from propagate.output.zarr import ZarrWriter

        return ZarrWriter(stage.path, variable)
    if target.format == "netCDF":
        from propagate.output.netcdf import NetcdfWriter

        return NetcdfWriter(stage.path, variable)
    options = {name: value.upper() for name, value in target.creation_options.items()}
    options.pop("NUM_THREADS", None)
    bigtiff = options.pop("BIGTIFF", "IF_SAFER")
    usual = options.items() <= gtiff_defaults(variable).items()
    if target.format == "GTiff" and usual and bigtiff in ("YES", "IF_SAFER", "IF_NEEDED"):
        return GeoTiffWriter(stage.path, variable, bigtiff == "YES")
    return ConvertingWriter(stage, variable, target, execution.thread_count)


@dataclass(frozen=True)
class _Output:
    """A writer whose failures are reported under the output's name."""

    target: Target
    stage: Stage
    writer: Writer
    variable: Variable

    @property
    def encoder(self) -> Encoder:
        if self.variable.dtype == "float32":
            return partial(_narrowed, self.writer.encoder)
        return self.writer.encoder

    def write(self, payload: Any) -> None:
        with writing(self.target.name):
            self.writer.write(payload)

    def finish(self, tags: Mapping[str, str]) -> None:
        with writing(self.target.name):
            self.writer.finish(tags)
            self.stage.sync()


def _narrowed(encoder: Encoder, array: Array, window: Window) -> Any:
    """The reference back end gives float64, whatever is to be stored."""
    with np.errstate(over="ignore"):
        return encoder(array.astype(np.float32, copy=False), window)
