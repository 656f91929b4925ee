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
from propagate.models.operands import parse_operand
from propagate.provenance.tags import VERIFICATION_TAG, read_tags
from propagate.raster.frame import label_text
from propagate.report import Report
from propagate.sources.band_metadata import ScaleError
from propagate.sources.field import Field
from propagate.sources.files import open_file
from propagate.sources.spec import FileSpec
from propagate.stages.constant import Constant
from propagate.stages.stored import Stored

_SENTINELS = (-32768, -32767, -9999, -999, 9999, 32767, 65535)


def describe_operand(operand: str) -> list[tuple[str, str]]:
    """Rows of a name and a text. Every pixel is read, for the range."""
    spec = parse_operand(operand)
    if isinstance(spec, Constant):
        return [("value", str(spec)), ("units", _units(spec.units, "given"))]
    field, refusal = _open(spec)
    (report,) = run(Plan.of([Stored.of(field)], "reference"), "off", Execution(progress=None))
    frame = field.frame
    span = "no finite value" if report.min is None else f"{report.min:.9g} to {report.max:.9g}"
    labels = [
        (name, " to ".join(dict.fromkeys(map(label_text, coord.values.ravel()[[0, -1]]))))
        for name, coord in frame.coords.items()
        if set(coord.dims).isdisjoint(frame.spatial) and coord.values.size
    ]
    tags = read_tags(spec.path) if os.path.exists(spec.path) else {}
    return [
        ("file", field.name),
        ("dimensions", ", ".join(f"{dim} {size}" for dim, size in frame.sizes.items())),
        ("grid", str(frame.grid or "not regular; it can be written to .nc or .zarr only")),
        *labels,
        ("stored as", field.dtype.name),
        *(("encoding", note) for note in field.notes or ["values as stored, with no nodata code"]),
        ("units", _units(field.units, "given" if spec.units else "the file's")),
        ("valid", f"{report.valid:,} of {report.pixels:,} pixels"),
        ("range", span),
        *(
            (name, tags[tag])
            for name, tag in (("recipe", RECIPE_TAG), ("verified", VERIFICATION_TAG))
            if tag in tags
        ),
        *(("warning", text) for text in [*refusal, *field.warnings, *_suspicions(field, report)]),
    ]


def _open(spec: FileSpec) -> tuple[Field, list[str]]:
    """A file that a model would refuse for its scale is shown as stored, with that refusal."""
    try:
        return open_file(spec), []
    except ScaleError as error:
        if spec.scale is not None:
            raise
        field = open_file(replace(spec, scale=1.0))
        notes = tuple(note for note in field.notes if not note.startswith("scale"))
        return replace(field, notes=("no scale applied", *notes)), [f"models refuse this: {error}"]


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
