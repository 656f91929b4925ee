"""Compare every pixel with float64: of a plan, or of a finished file by its recipe."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.run import Destination, run
from propagate.engine.task import Delivery
from propagate.errors import PropagateError
from propagate.output.side_files import (
    require_apart,
    require_side_file_replaceable,
    write_side_file,
)
from propagate.paths import locate
from propagate.provenance.replay import replay
from propagate.provenance.tags import read_recipe
from propagate.raster.array import Array
from propagate.raster.decode import decode
from propagate.raster.packing import CODES, Packing
from propagate.raster.window import Window, extent
from propagate.report import Report, Verification
from propagate.sources.field import Field
from propagate.sources.files import open_file
from propagate.sources.spec import FileSpec

if TYPE_CHECKING:
    from distributed import Client

_WORST_FIRST = ("failed", "unverified", "passed")


def verify_plan(plan: Plan, client: Client | None) -> Report:
    """The report of its worst product."""
    reports = run(plan, "full", Execution(client=client, progress=None))
    return min(reports, key=lambda report: _WORST_FIRST.index(report.verification.status))


def verify_file(
    path: str,
    client: Client | None = None,
    num_threads: int | None = None,
    progress: bool | None = None,
    report_path: str | None = None,
) -> Report:
    """Inputs and output are read without the shortcuts that `save` takes around GDAL."""
    spec = FileSpec(locate(path))
    output = open_file(spec, direct=False)
    recipe = read_recipe(spec.path)
    plan = replay(recipe, os.path.dirname(os.path.realpath(spec.path)), spec.name).in_file_order()
    if report_path:
        read = [*output.identities(), *plan.identities()]
        require_apart(report_path, [file for identity in read for file in identity.paths])
        require_side_file_replaceable(report_path, overwrite=False, has_overwrite_option=False)
    dtype = recipe["output"]["dtype"]
    packing = Packing(dtype, *recipe["output"]["range"]) if dtype in CODES else None
    _require_same_layout(plan, output)
    (report,) = run(
        plan,
        "full",
        Execution(num_threads, client, progress=progress),
        [Destination(Delivery(packing))],
        read_saved=_SavedResult(output, plan.result.shape, packing),
    )
    verification = report.verification
    if verification.status == "passed" and (dtype == "float64" or recipe["backend"] == "reference"):
        # The file is intact, but it came from the very code that has just checked it.
        detail = "the file matches the reference back end, which wrote it and cannot verify itself"
        verification = Verification("unverified", "full", detail=detail)
    report = replace(report, backend=recipe["backend"], verification=verification, output=spec.name)
    if report_path:
        write_side_file(report_path, report.to_json().encode())
    return report


def _require_same_layout(plan: Plan, output: Field) -> None:
    mine, theirs = plan.result, output.frame
    problem = mine.grid.difference(theirs.grid) if mine.grid and theirs.grid else None
    if mine.grid and theirs.grid and mine.grid.crs and not theirs.grid.crs:
        problem = "it has lost its CRS"
    if (mine.bands, mine.shape[-2:]) != (theirs.bands, theirs.shape[-2:]):
        problem = f"its shape is {theirs.shape}, and the recipe gives {mine.shape}"
    if problem:
        raise PropagateError(f"{output.name} does not lie where its inputs do: {problem}.")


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
