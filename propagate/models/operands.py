"""Whatever was passed as an operand, as a constant, a field or a bare array."""

from __future__ import annotations

import numbers
import os
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.models.declaration import Operand
from propagate.paths import locate
from propagate.raster.array import Array, is_lazy
from propagate.raster.grid import Grid
from propagate.sources.arrays import from_labelled
from propagate.sources.attachment import is_labelled
from propagate.sources.field import Field
from propagate.sources.files import open_file
from propagate.sources.number_text import NUMBER
from propagate.sources.spec import FileSpec, file_spec, split_keys
from propagate.stages.constant import Constant, parse_constant
from propagate.units import Stated
from propagate_kernels.device import is_on_gpu


class Bare(NamedTuple):
    """An array whose dimensions have no names yet."""

    array: Array
    units: str | None = None
    from_list: bool = False


Input = Constant | Field | Bare


@dataclass(frozen=True)
class Opening:
    """How the files among the operands are opened."""

    base: str = ""
    like: Grid | None = None
    resampling: str = "nearest"

    def open(self, spec: FileSpec, direct: bool = True) -> Field:
        field = open_file(spec, direct)
        if self.like is None:
            return field
        from propagate.stages.regrid import regrid  # GDAL's warper is slow to import

        return regrid(field, self.like, self.resampling)


def resolve(name: str, value: Operand, opening: Opening) -> tuple[Input, Stated]:
    try:
        found, by_user = _resolve(name, value, opening)
    except PropagateError as error:
        raise PropagateError(f"{name}: {error}") from error
    if isinstance(found, Constant):
        return found, Stated(name, found.units, "number", by_user=True)
    is_file = isinstance(found, Field) and found.origin is not None
    return found, Stated(name, found.units, "file" if is_file else "array", by_user)


def _resolve(name: str, value: Operand, opening: Opening) -> tuple[Input, bool]:
    """Also says whether the unit is the user's, as opposed to the data's."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str):
        return _with_units(name, *value, opening), True
    if isinstance(value, os.PathLike):
        value = FileSpec(locate(os.fsdecode(value), opening.base))
    elif isinstance(value, str):
        value = parse_operand(value, opening.base)
    if isinstance(value, FileSpec):
        value = opening.open(value)
    elif is_labelled(value):
        value = from_labelled(value, "the array")
    if isinstance(value, Field):
        return value, value.origin is not None and value.origin.spec.units is not None
    if isinstance(value, Constant):
        return value, True
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return Constant(float(value)), True
    if isinstance(value, list | tuple):
        try:
            if any(is_labelled(item) or is_lazy(item) for item in value):
                raise PropagateError("join a list of rasters into one first, with xarray.concat.")
            has_masks = any(map(np.ma.isMaskedArray, value))
            array = np.ma.array(value, float) if has_masks else np.array(value, float)
            return Bare(array, from_list=True), False
        except (TypeError, ValueError):
            raise PropagateError(f"expected a list of numbers, not {value!r:.60}.") from None
    if hasattr(value, "units") and hasattr(value, "magnitude"):
        raise PropagateError("give a Pint quantity as a pair, such as (q.magnitude, 'm').")
    if isinstance(value, np.ndarray):
        return Bare(value if np.ma.isMaskedArray(value) else np.asarray(value)), False
    if is_on_gpu(value) or (is_lazy(value) and hasattr(value, "rechunk")):
        if np.isnan(value.shape).any():
            raise PropagateError("the array's size is unknown; call compute_chunk_sizes() first.")
        return Bare(value), False
    hint = " Choose one of its variables." if hasattr(value, "data_vars") else ""
    raise PropagateError(
        f"expected a number, a file or an array, not {type(value).__name__}.{hint}"
    )


def _with_units(name: str, value: Operand, units: str, opening: Opening) -> Input:
    if is_labelled(value):
        return from_labelled(value.assign_attrs(units=units), "the array")
    found = None if isinstance(value, str | os.PathLike) else _resolve(name, value, opening)[0]
    if isinstance(found, Bare):
        return found._replace(units=units)
    if isinstance(found, Constant):
        return Constant(found.value, units)
    raise PropagateError("a pair is (numbers or an array, unit). A file takes units=.")


def parse_operand(text: str, base: str = "") -> Constant | FileSpec:
    """Read an operand. A relative path starts at `base`."""
    if not text.strip():
        raise PropagateError("an operand is empty. Give a number or a file.")
    path, items = split_keys(text, base)
    if re.fullmatch(NUMBER, text.strip()) or not os.path.exists(locate(path, base)):
        constant = parse_constant(text)
        if constant is not None:
            return constant
    return file_spec(locate(path, base), items)
