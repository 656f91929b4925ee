"""Turn whatever was passed as an operand into a constant or a stage."""

from __future__ import annotations

import numbers
import os
import re
from dataclasses import replace
from typing import Any

from propagate.conventions.spec import (
    NUMBER,
    Constant,
    FileSpec,
    file_spec,
    parse_constant,
    split_keys,
)
from propagate.engine.stage import Input, Stage, stages_of
from propagate.engine.stored import Stored
from propagate.errors import PropagateError
from propagate.numerics.arrays import is_labelled
from propagate.ops.declaration import Operand
from propagate.ops.opening import Opening
from propagate.paths import locate
from propagate.units import Stated, is_of_classes
from propagate_kernels.cpu.compiler import with_subnormals


def parse_operand(text: str, base: str = "") -> Constant | FileSpec:
    """An operand in text, as a constant or a file with its keys. Paths start at `base`."""
    if not text.strip():
        raise PropagateError("an operand is empty. Give a number or a file.")
    path, items = split_keys(text, base)
    if re.fullmatch(NUMBER, text.strip()) or not os.path.exists(locate(path, base)):
        constant = parse_constant(text)
        if constant is not None:
            return constant
    return file_spec(locate(path, base), items)


def as_written(value: Operand, base: str) -> Any:
    """A text, a path or a list of paths as a `Constant` or a `FileSpec`, and all else as it is."""
    if isinstance(value, os.PathLike):
        return FileSpec(locate(os.fsdecode(value), base))
    if isinstance(value, str):
        return parse_operand(value, base)
    if (
        isinstance(value, list)
        and value
        and all(isinstance(item, str | os.PathLike) for item in value)
    ):
        if all(isinstance(item, str) and re.fullmatch(NUMBER, item.strip()) for item in value):
            return value
        first, *others = sorted(locate(os.fsdecode(item), base) for item in value)
        return FileSpec(first, other_paths=tuple(others))
    return value


def as_input(value: Operand, opening: Opening) -> Input:
    """A number or an array as a constant or a stage."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str):
        if isinstance(value[0], str | os.PathLike):
            raise PropagateError("a pair is (numbers or an array, unit). A file takes units=.")
        array = value[0].assign_attrs(units=value[1]) if is_labelled(value[0]) else value[0]
        return with_units(as_input(array, opening), value[1])
    value = as_written(value, opening.base)
    if isinstance(value, Stage | Constant):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with with_subnormals():  # a float32 may be one
            return Constant(float(value))
    from propagate.ops.arrays import array_as_stage

    return array_as_stage(value, opening)


def with_units(operand: Input, units: str) -> Input:
    """The operand in a unit that the user states, which overrules what its data say it is."""
    if isinstance(operand, Constant):
        return replace(operand, units=units)
    label = operand.label._replace(
        units=units, units_by_user=True, meaning=None, is_categorical=is_of_classes(units)
    )
    return replace(operand, label=label)


def stated(name: str, operand: Input) -> Stated:
    """What a model is told of an operand."""
    if isinstance(operand, Constant):
        number = operand.number if operand.is_scalar else None
        return Stated(name, operand.units, "number", by_user=True, number=number)
    label = operand.label
    statement = Stated(
        name, label.units, "array", label.units_by_user, label.meaning, label.angle_unit
    )
    if operand.backend is not None:
        return statement._replace(form="result")
    leaves = [stage for _, stage in stages_of([operand]) if isinstance(stage, Stored)]
    return statement._replace(form="file") if leaves[-1].field.origin else statement
