"""Describe an operand: where it lies, how it is decoded, and what looks wrong."""

from __future__ import annotations

import math
import os
from dataclasses import replace

from propagate import units
from propagate.engine.executors import Execution
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.meaning import RECIPE_TAG
from propagate.models.joining import frames_of
from propagate.models.operands import Opening, parse_operand
from propagate.models.preparation import opened, prepared
from propagate.models.target_grid import target_around
from propagate.provenance.tags import VERIFICATION_TAG, read_tags
from propagate.raster.frame import label_text
from propagate.report import Report
from propagate.sources.band_metadata import ScaleError
from propagate.sources.field import Field
from propagate.sources.file_set import FileSet
from propagate.sources.spec import FileSpec
from propagate.stages.constant import Constant
from propagate.stages.regrid.target import require_method
from propagate.stages.stage import Stage
from propagate.stages.stored import Stored
from propagate.stages.tree import stages_of
from propagate.storage.protocols import is_remote

_SENTINELS = (-32768, -32767, -9999, -999, 9999, 32767, 65535)


def describe_operand(operand: str) -> list[tuple[str, str]]:
    """Rows of a name and a text. Every pixel is read, for the range."""
    spec = parse_operand(operand)
    if isinstance(spec, Constant):
        return [("value", str(spec)), ("units", _units(spec.units, "given"))]
    require_method(spec.resampling or "nearest")
    source, refusal = _open(spec)
    opening, is_unscaled = Opening(), bool(refusal)
    if isinstance(source, FileSet) and len(frames := frames_of(source)) > 1:
        opening = Opening(like=target_around([(spec.name, frames)], None, None))
        refusal.append("its files are on several lattices, and are shown on the first one's.")
    stage = prepared(source, replace(spec, resampling=None, match=None, max_gap=None), opening)
    plan = Plan.of([stage], "cpu" if stage.is_computed else "reference")
    (report,) = run(plan, "off", Execution(progress=None))
    field = next(one.field for _, one in stages_of([stage]) if isinstance(one, Stored))
    frame = stage.frame
    span = "no finite value" if report.min is None else f"{report.min:.9g} to {report.max:.9g}"
    labels = [
        (name, " to ".join(dict.fromkeys(map(label_text, coord.values.ravel()[[0, -1]]))))
        for name, coord in frame.coords.items()
        if set(coord.dims).isdisjoint(frame.spatial) and coord.values.size
    ]
    notes = list(field.notes)
    if is_unscaled:
        notes = ["no scale applied", *(note for note in notes if not note.startswith("scale"))]
    own_keys, all_keys = spec.for_reading.keys(), spec.keys()
    later_keys = [key for key in all_keys if key not in own_keys]
    tags = (
        read_tags(spec.path)
        if not spec.is_many and (is_remote(spec.path) or os.path.exists(spec.path))
        else {}
    )
    return [
        *(_files(source) if isinstance(source, FileSet) else [("file", field.name)]),
        ("dimensions", ", ".join(f"{dim} {size}" for dim, size in frame.sizes.items())),
        ("grid", str(frame.grid or "not regular; it can be written to .nc or .zarr only")),
        *labels,
        ("stored as", field.dtype.name),
        *(("encoding", note) for note in notes or ["values as stored, with no nodata code"]),
        *((key.partition("=")[0], key.partition("=")[2]) for key in later_keys),
        ("units", _units(field.units, "given" if spec.units else "the file's")),
        ("valid", f"{report.valid:,} of {report.pixels:,} pixels"),
        ("range", span),
        *(
            (name, tags[tag])
            for name, tag in (("recipe", RECIPE_TAG), ("verified", VERIFICATION_TAG))
            if tag in tags
        ),
        *(("warning", text) for text in [*refusal, *plan.warnings, *_suspicions(field, report)]),
    ]


def _open(spec: FileSpec) -> tuple[Stage | FileSet, list[str]]:
    """A file that a model would refuse for its scale is shown as stored, with that refusal."""
    try:
        return opened(spec), []
    except ScaleError as error:
        if spec.scale is not None:
            raise
        return opened(replace(spec, scale=1.0)), [f"models refuse this: {error}"]


def _files(files: FileSet) -> list[tuple[str, str]]:
    names = [one.field.name for one in files.members]
    readings = {(one.field.dtype, one.field.encodings) for one in files.members}
    remark = f", stored in {len(readings):,} ways; the first is shown" if len(readings) > 1 else ""
    return [("files", f"{len(names):,}{remark}"), ("first", names[0]), ("last", names[-1])]


def _units(text: str | None, source: str) -> str:
    if text is None:
        return "none"
    kinds = ["decibels"] if units.is_decibel(text) else units.kinds_of(text)
    return f"{text} ({source}; {' or '.join(kinds) or 'not a unit that is converted'})"


def _suspicions(field: Field, report: Report) -> list[str]:
    found = []
    if not report.valid:
        found.append("every pixel is nodata.")
    if infinite := report.counts.get("infinite"):
        found.append(f"{infinite:,} pixels are infinite.")
    if report.min is not None and report.min == report.max:
        found.append(f"every valid pixel is {report.min:g}.")
    encoding = field.encodings[0]
    sentinels = (*_SENTINELS, 255) if field.dtype.name == "uint8" else _SENTINELS
    for extreme in {report.min, report.max} - {None}:
        code = (float(extreme or 0) - encoding.offset) / encoding.scale
        if abs(code) >= 1e30 or any(math.isclose(code, known) for known in sentinels):
            found.append(
                f"the stored value {code:.9g} is often nodata. "
                f"If it is here, add nodata={code:.9g}."
            )
    if field.frame.grid is not None and field.frame.grid.crs is None:
        found.append("there is no CRS.")
    return found
