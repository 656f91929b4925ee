"""Recompute a finished file from its recipe."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

import numpy as np

from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.errors import PropagateError
from propagate.provenance import recipe
from propagate.provenance.replay import rebuild
from propagate.provenance.tags import read_tags
from propagate.raster.array import Array
from propagate.raster.decode import decode
from propagate.raster.packing import CODES, Packing
from propagate.raster.window import Window, extent
from propagate.report import Report, Verification
from propagate.sources.field import Field
from propagate.sources.files import open_file
from propagate.sources.paths import locate
from propagate.sources.spec import FileSpec


def verify_file(path: str, execution: Execution) -> Report:
    """Inputs and output are read without the shortcuts that `save` takes around GDAL."""
    spec = FileSpec(locate(path))
    output = open_file(spec, direct=False)
    tags = read_tags(spec.path)
    stored = recipe.loads(tags.get(recipe.TAG), spec.name)
    plan = rebuild(stored, os.path.dirname(os.path.realpath(spec.path)), spec.name)
    plan = replace(plan, backend="reference").in_file_order()
    dtype = stored["output"]["dtype"]
    packing = Packing(dtype, *stored["output"]["range"]) if dtype in CODES else None
    _require_same_layout(plan, output)
    reader = _Reader(output, plan.result.shape, packing)
    (report,) = run(plan, "full", execution, [packing], stored=reader)
    verification = report.verification
    if dtype == "float64" or stored["backend"] == "reference":
        # The file is intact, but it came from the very code that has just checked it.
        excuse = "the file matches the reference back end, which wrote it and cannot verify itself"
        if verification.status == "passed":
            verification = Verification("unverified", "full", detail=excuse)
    return replace(report, backend=stored["backend"], verification=verification, output=spec.name)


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
class _Reader:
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
            stacked = len(self.output.frame.dims) > 2
            windows = [(*[slice(k, k + 1)] * stacked, *window[-2:]) for k in numbers.flat]
            values = np.array([decode(self.output.block(one)) for one in windows])
        values = values.reshape(extent(window))
        if self.packing is None:
            return values.astype(self.output.dtype if self.output.dtype.kind == "f" else float)
        return np.where(
            np.isnan(values), self.packing.nodata, np.rint(self.packing.position(values))
        )
