"""Apply a file's keys, such as scale= and clip=, to values that are computed."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import numpy as np

from propagate.conventions.band_metadata import BandMetadata
from propagate.conventions.decoding import decoding
from propagate.conventions.spec import FileSpec, file_spec
from propagate.engine.stage import Input, Stage
from propagate.errors import PropagateError
from propagate.meaning import Label
from propagate.numerics.encoding import Encoding
from propagate.numerics.functions import equal, isnan, maximum, minimum, where
from propagate.ops.declaration import Model, Outcome, Product, Setup, Values
from propagate.ops.formula.apply import apply_model
from propagate.ops.opening import Opening
from propagate.ops.operands import with_units
from propagate.parameters import Parameter


def with_keys(operand: Input, keys: FileSpec, opening: Opening) -> Input:
    """The operand as if it had been saved, and that file opened with these keys."""
    if keys.band or keys.var:
        raise PropagateError("band= and var= choose from a file. Give them to the file itself.")
    if keys.bits:
        raise PropagateError("bits= takes stored integers. Give it to the file itself.")
    if keys.changes_values:
        written = replace(keys.for_reading, units=None).keys()
        (stage,) = apply_model(decode_model(written), {"values": operand}, {}, opening)
        if isinstance(operand, Stage):
            operand = replace(stage, label=_label_after(keys, operand.label))
        else:
            operand = replace(stage, label=stage.label._replace(units=operand.units))
    return with_units(operand, keys.units) if keys.units else operand


def _label_after(keys: FileSpec, before: Label) -> Label:
    return Label(
        before.name,
        before.long_name,
        before.units,
        before.units_by_user,
        meaning=None if keys.changes_meaning else before.meaning,
        masks_by="keep" if keys.keep else None,
        is_categorical=before.is_categorical and not keys.recode,
    )


def filled(stage: Stage, value: float, opening: Opening) -> Stage:
    """The stage with `value` in place of nodata."""
    (with_fill,) = apply_model(decode_model([f"fill={value}"]), {"values": stage}, {}, opening)
    return replace(with_fill, label=stage.label._replace(masks_by=None, is_fraction=False))


def decode_model(keys: list[str]) -> Model:
    """A model that applies keys, each written as `key=value`, to its one operand `values`."""
    spec = file_spec("the result", keys)
    decoded = decoding(BandMetadata(np.dtype("f4")), spec, "the result")
    notes = [*decoded.notes, *([] if spec.fill is None else [f"nodata filled with {spec.fill:g}"])]
    formula = partial(_decoded, _in_either_precision(decoded.encoding, spec), spec.fill)
    product = Product(formula, ("values",), "values", ", ".join(notes), masks_nodata=False)
    setup = Setup((product,), in_float64=True)
    return Model("decode", (Parameter("values"),), lambda *_: setup, recipe={"keys": keys})


def _in_either_precision(narrow: Encoding, spec: FileSpec) -> Encoding:
    """Add the keys' codes in float64 to those in float32: a save may still choose either type.

    `valid=` is left out, since its ends in float64 would mask their own roundings to float32.
    """
    wide = decoding(BandMetadata(np.dtype("f8")), replace(spec, valid=None), "the result").encoding
    return replace(
        narrow,
        masked=tuple(dict.fromkeys(narrow.masked + wide.masked)),
        recode=tuple(dict.fromkeys(narrow.recode + wide.recode)),
        keep=narrow.keep and tuple(dict.fromkeys(narrow.keep + (wide.keep or ()))),
    )


def _decoded(encoding: Encoding, fill: float | None, values: Values, layers: object) -> Outcome:
    stored = value = values["values"]
    if (encoding.scale, encoding.offset) != (1, 0):
        value = stored * encoding.scale + encoding.offset
    if encoding.clip is not None:
        value = minimum(maximum(value, float(encoding.clip[0])), float(encoding.clip[1]))
    for low, high in encoding.masked:
        value = where((stored >= low) & (stored <= high), math.nan, value)
    if encoding.keep is not None:
        is_kept = reduce(or_, [(stored >= low) & (stored <= high) for low, high in encoding.keep])
        value = where(is_kept, value, math.nan)
    for code, replacement in encoding.recode:
        is_code = isnan(stored) if math.isnan(code) else equal(stored, code)
        value = where(is_code, float(replacement), value)
    return Outcome(value if fill is None else where(isnan(value), fill, value))
