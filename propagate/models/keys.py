"""A file's keys and `like`, applied to values that are computed."""

from __future__ import annotations

import math
import uuid
from dataclasses import replace
from functools import partial

import numpy as np

from propagate.engine.arrays import ResultSource
from propagate.engine.plan import Plan
from propagate.errors import PropagateError
from propagate.models.apply import apply_model
from propagate.models.declaration import Model, Parameter
from propagate.models.operands import Opening, with_units
from propagate.models.setup import Setup
from propagate.numerics.functions import equal, isnan, maximum, minimum, where
from propagate.raster.encoding import Encoding
from propagate.sources.band_metadata import BandMetadata
from propagate.sources.field import Field
from propagate.sources.metadata import decoding
from propagate.sources.spec import FileSpec, file_spec
from propagate.stages.product import Outcome, Product, Values
from propagate.stages.regridded import Regridded
from propagate.stages.stage import Input, Label, Stage
from propagate.stages.stored import Stored


def with_keys(operand: Input, keys: FileSpec, opening: Opening) -> Input:
    """As if it had been saved as float32, and that file were opened with these keys."""
    if keys.band or keys.var:
        raise PropagateError("band= and var= choose from a file. Give them to the file itself.")
    if keys.changes_values:
        written = replace(keys, units=None).keys()
        (stage,) = apply_model(decode_model(written), {"values": operand}, {}, opening)
        if isinstance(operand, Stage):
            name, long_name, units, by_user, meaning, *_ = operand.label
            meaning = None if keys.changes_meaning else meaning
            operand = replace(stage, label=Label(name, long_name, units, by_user, meaning))
        else:
            operand = replace(stage, label=stage.label._replace(units=operand.units))
    return with_units(operand, keys.units) if keys.units else operand


def decode_model(keys: list[str]) -> Model:
    found = decoding(BandMetadata(np.dtype("f4")), file_spec("the result", keys), "the result")
    formula = partial(_decoded, found.encoding)
    product = Product(formula, ("values",), "values", ", ".join(found.notes), masks_nodata=False)
    setup = Setup((product,), in_float64=True)
    return Model("decode", (Parameter("values"),), lambda *_: setup, recipe={"keys": keys})


def _decoded(encoding: Encoding, values: Values, layers: object) -> Outcome:
    stored = value = values["values"]
    if (encoding.scale, encoding.offset) != (1, 0):
        value = stored * encoding.scale + encoding.offset
    if encoding.clip is not None:
        value = minimum(maximum(value, float(encoding.clip[0])), float(encoding.clip[1]))
    for low, high in encoding.masked:
        value = where((stored >= low) & (stored <= high), math.nan, value)
    for code, replacement in encoding.recode:
        found = isnan(stored) if math.isnan(code) else equal(stored, code)
        value = where(found, float(replacement), value)
    return Outcome(value)


def regridded(stage: Stage, opening: Opening) -> Stage:
    """On the grid `like`. It is computed on its own grid first, by a kernel that checks itself."""
    from propagate.stages.regrid import regrid

    like, own = opening.like, stage.frame.grid
    has_no_place = stage.is_bare or not stage.frame.dims
    if like is None or has_no_place or (own is not None and own.is_same(like)):
        return stage
    backend = stage.backend if opening.backend == "auto" else opening.backend
    plan = Plan.of([stage], backend if stage.backend else "reference")
    source, is_checked = ResultSource.of(plan), plan.backend != "reference"
    label, dtype = stage.label, np.dtype("f4" if is_checked else "f8")
    is_categorical = isinstance(stage, Stored) and stage.field.is_categorical
    own_grid = Field(
        label.name, stage.frame, dtype, source, units=label.units, is_categorical=is_categorical
    )
    field = regrid(own_grid, like, opening.resampling)
    return Regridded(
        frame=field.frame,
        label=label,
        key=uuid.uuid4().hex,
        warnings=field.warnings,
        field=field,
        result=stage,
        like=like,
        resampling=opening.resampling,
        is_checked=is_checked,
    )
