"""Describe an operand: where it lies, how it is decoded, and what looks wrong."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from propagate import units
from propagate.conventions.band_metadata import ScaleError
from propagate.conventions.spec import Constant, FileSpec
from propagate.engine.plan import Plan
from propagate.engine.run import run
from propagate.engine.stage import Stage, stages_of
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.executors.threads import Execution
from propagate.formats.field import Field
from propagate.formats.file_set import FileSet
from propagate.formats.signatures import is_store
from propagate.job.recipe import as_damage, parse_recipe
from propagate.job.tags import VERIFICATION_TAG, read_tags, tags_by_variable
from propagate.meaning import RECIPE_TAG
from propagate.node import Node
from propagate.ops.mosaic.joining import frames_of
from propagate.ops.opening import Opening, require_method
from propagate.ops.operands import parse_operand
from propagate.ops.preparation import opened, prepared
from propagate.ops.regrid.target_grid import target_around
from propagate.parameters import table_format
from propagate.raster.frame import Frame, label_text
from propagate.raster.pairing import is_placed, map_dims
from propagate.report import Report, Verification
from propagate.storage.protocols import is_remote

_TELLING_SETTINGS = (
    *("model", "formula", "value", "path", "file", "keys"),
    *("resampling", "match", "statistic", "by"),
)

Row = tuple[str, str]
"""A name, and the text that is shown beside it."""


def describe_operand(operand: str) -> list[Row]:
    """The rows that `propagate info` shows. Every pixel is read, for the range."""
    spec = parse_operand(operand)
    if isinstance(spec, Constant):
        return [("value", str(spec)), ("units", _units(spec.units, "given"))]
    if not spec.is_many and (file_format := table_format(spec.path)):
        from propagate.formats.table.reader import read_metadata

        if columns := read_metadata(spec.path, file_format):
            return [("file", spec.name), *_column_rows(columns, spec)]
    require_method(spec.resampling or "nearest")
    source, scale_refusal = _open(spec)
    warnings = [scale_refusal] if scale_refusal else []
    opening = Opening()
    if isinstance(source, FileSet) and len(frames := frames_of(source)) > 1:
        opening = Opening(like=target_around([(spec.name, frames)], None, None))
        warnings.append("its files are on several lattices, and are shown on the first one's.")
    stage = prepared(
        source, replace(spec, resampling=None, match=None, max_gap=None, skip=None), opening
    )
    plan = Plan.of([stage], "cpu" if stage.is_computed else "reference")
    (report,) = run(plan, "off", Execution(progress=None))
    field = next(stored.field for _, stored in stages_of([stage]) if isinstance(stored, Stored))
    frame = stage.frame
    span = "no finite value" if report.min is None else f"{report.min:.9g} to {report.max:.9g}"
    return [
        *(_file_set_rows(source) if isinstance(source, FileSet) else [("file", field.name)]),
        ("dimensions", ", ".join(f"{dim} {size}" for dim, size in frame.sizes.items())),
        ("grid", str(frame.grid or "not regular; it can be written to .nc or .zarr only")),
        *_label_rows(frame),
        ("stored as", field.dtype.name),
        *_encoding_rows(field, is_unscaled=bool(scale_refusal)),
        *_later_key_rows(spec),
        ("units", _units(field.units, "given" if spec.units else "the file's")),
        ("valid", f"{report.valid:,} of {report.pixels:,} pixels"),
        ("range", span),
        *_provenance_rows(spec),
        *(("warning", text) for text in [*warnings, *_warnings(frame, report)]),
    ]


def _open(spec: FileSpec) -> tuple[Stage | FileSet, str | None]:
    """A file that a model would refuse for its scale is opened as stored, with that refusal."""
    try:
        return opened(spec), None
    except ScaleError as error:
        if spec.scale is not None:
            raise
        return opened(replace(spec, scale=1.0)), f"models refuse this: {error}"


def _label_rows(frame: Frame) -> list[Row]:
    """The first and last label of each coordinate off the map; of a table, its extremes."""
    rows = []
    for name, coord in frame.coords.items():
        if set(coord.dims).isdisjoint(frame.spatial) and coord.values.size:
            labels = coord.values.ravel()
            is_table = len(coord.dims) > 1 and labels.dtype.kind == "f"
            ends = (np.fmin.reduce(labels), np.fmax.reduce(labels)) if is_table else labels[[0, -1]]
            first, last = map(label_text, ends)
            rows.append((name, first if first == last else f"{first} to {last}"))
    return rows


def _encoding_rows(field: Field, is_unscaled: bool) -> list[Row]:
    notes = list(field.notes)
    if is_unscaled:
        notes = ["no scale applied", *(note for note in notes if not note.startswith("scale"))]
    return [("encoding", note) for note in notes or ["values as stored, with no nodata code"]]


def _later_key_rows(spec: FileSpec) -> list[Row]:
    """The operand's keys that apply after reading, and so are not part of its encoding."""
    keys, for_reading = spec.keys(), spec.for_reading.keys()
    later = [key.partition("=") for key in keys if key not in for_reading]
    return [(name, value) for name, _, value in later]


def _provenance_rows(spec: FileSpec) -> list[Row]:
    """The recipe and the verification, if the operand is one of our outputs."""
    if spec.is_many or not (is_remote(spec.path) or os.path.exists(spec.path)):
        return []
    tags = read_tags(spec.path)
    if spec.var and VERIFICATION_TAG not in tags and is_store(spec.path):  # it is a Dataset
        from propagate.formats.cf.containers import read_variable_attributes

        tags = read_variable_attributes(spec.path).get(spec.var, {})
    return _rows_of_tags(tags, spec.name)


def _column_rows(columns: Mapping[str, Mapping[str, str]], spec: FileSpec) -> Iterator[Row]:
    """Of a table of ours."""
    tags = tags_by_variable(spec.path)
    for heading, attrs in columns.items():
        yield "column", f"{heading}: {attrs.get('long_name', heading)}"
        yield "units", _units(attrs.get("units"), "the file's")
        yield from _rows_of_tags(tags[heading], spec.name)


def _rows_of_tags(tags: Mapping[str, str], name: str) -> list[Row]:
    rows = []
    with contextlib.suppress(PropagateError), as_damage(name):  # `verify` says what is wrong
        if VERIFICATION_TAG in tags:
            rows.append(("verified", str(Verification(**json.loads(tags[VERIFICATION_TAG])))))
        recipe = parse_recipe(tags.get(RECIPE_TAG), name)
        by_job = f", by the job {recipe['job']}" if "job" in recipe else ""
        rows.append(("made with", f"propagate {recipe['propagate']}{by_job}"))
        steps = Node.from_json(recipe["nodes"]).walk()
        rows += [
            ("recipe", f"{name}: {_step(node)}") for name, node in steps if node.kind != "copy"
        ]
    return rows


def _step(node: Node) -> str:
    """A node by the settings that say most, without its grids, dates and checksums."""
    words = [
        ",".join(value) if key == "keys" else str(value)
        for key in _TELLING_SETTINGS
        if (value := node.settings.get(key))
    ]
    return " ".join(words if node.kind in ("model", "number", "file") else [node.kind, *words])


def _file_set_rows(files: FileSet) -> list[Row]:
    names = [member.field.name for member in files.members]
    readings = {(member.field.dtype, member.field.encodings) for member in files.members}
    remark = f", stored in {len(readings):,} ways; the first is shown" if len(readings) > 1 else ""
    return [("files", f"{len(names):,}{remark}"), ("first", names[0]), ("last", names[-1])]


def _units(text: str | None, source: str) -> str:
    if text is None:
        return "none"
    kinds = ["decibels"] if units.is_decibel(text) else units.kinds_of(text)
    return f"{text} ({source}; {' or '.join(kinds) or 'not a unit that is converted'})"


def _warnings(frame: Frame, report: Report) -> list[str]:
    """The run's warnings, without those that would send the user here."""
    warnings = [text for text in report.warnings if "`propagate info`" not in text]
    if not report.valid:
        warnings.append("every pixel is nodata.")
    if map_dims(frame) and not is_placed(frame):
        warnings.append("there is no CRS.")
    return warnings
