"""A result's entries as the rows of a table: their order, and the columns that label them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.numerics.arrays import Array
from propagate.raster.dataarray import with_cf_coordinates
from propagate.raster.dates import fields_of, is_dates, show_date, time_axis
from propagate.raster.frame import COLUMN, DESCRIPTION, Frame

if TYPE_CHECKING:
    from propagate.formats.cf.group import CfVariable

MOST_ROWS = 2**25
STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class LabelColumn(NamedTuple):
    dim: str
    values: Array


class Rows(NamedTuple):
    """Zones or points change most slowly, and then the other dimensions in their order."""

    frame: Frame
    dims: tuple[str, ...]
    labels: dict[str, LabelColumn]
    """By their headings."""

    @classmethod
    def of(cls, frame: Frame, others: Mapping[str, CfVariable] | None = None) -> Rows:
        """`others` are further variables that hold no floats."""
        if (count := math.prod(frame.shape)) > MOST_ROWS:
            raise PropagateError(
                f"this table would have {count:,} rows, and the limit is {MOST_ROWS:,}. Use "
                "`zones`, `at` or `reduce`, or write .nc."
            )
        coords = with_cf_coordinates(frame).coords
        labels = {
            str(coord.attrs[COLUMN]): LabelColumn(coord.dims[0], np.asarray(coord.values))
            for coord in coords.values()
            if COLUMN in coord.attrs and len(coord.dims) == 1
        }
        row_dims = tuple(dict.fromkeys(label.dim for label in labels.values()))
        dims, time = (
            (*row_dims, *(dim for dim in frame.dims if dim not in row_dims)),
            time_axis(frame),
        )
        for dim in dims[len(row_dims) :]:
            name, values = dim, coords[dim].values if dim in coords else np.arange(frame.sizes[dim])
            if time and time.dim == dim:
                name, values = "time" if time.name == DESCRIPTION else time.name, time.dates
            elif DESCRIPTION in coords and coords[DESCRIPTION].dims == (dim,):
                values = coords[DESCRIPTION].values if all(coords[DESCRIPTION].values) else values
            labels[unused(name, labels)] = LabelColumn(dim, np.asarray(values))
        for name, variable in (others or {}).items():
            if len(variable.dims) != 1 or variable.dims[0] not in dims:
                raise PropagateError(f"{name} cannot be a column. Drop it, or make it floats.")
            labels[unused(name, labels)] = LabelColumn(variable.dims[0], variable.values)
        return cls(frame, dims, labels)

    def entries(self, start: int, stop: int) -> dict[str, Array]:
        """Along each dimension, those of some rows."""
        shape = [self.frame.sizes[dim] for dim in self.dims]
        places = np.unravel_index(np.arange(start, min(stop, math.prod(shape))), shape or 1)
        return dict(zip(self.dims, places, strict=False))

    def as_column(self, array: Array) -> Array:
        return array.transpose([self.frame.dims.index(dim) for dim in self.dims]).ravel()

    def as_array(self, column: Array) -> Array:
        array = column.reshape([self.frame.sizes[dim] for dim in self.dims])
        return array.transpose([self.dims.index(dim) for dim in self.frame.dims])


def unused(heading: str, taken: Mapping[str, object]) -> str:
    return unused(f"{heading}_values", taken) if heading in taken else heading


def as_texts(values: Array) -> list[str]:
    """As in a CSV file. A gap is empty, and a text that a spreadsheet would run begins with '."""
    if values.dtype.kind == "M":
        are_days = (values.astype("M8[D]") == values)[~np.isnat(values)].all()
        texts = np.datetime_as_string(values, "D" if are_days else "s")
        return list(np.where(np.isnat(values), "", texts).tolist())
    if is_dates(values):
        dates = list(map(show_date, fields_of(values)))
        has_hours = any("T" in date for date in dates)
        return [f"{date}T00:00:00" if has_hours and "T" not in date else date for date in dates]
    if values.dtype.kind == "f":
        is_single = values.dtype == "f4"
        numbers = (_with_fewest_digits(values) if is_single else values).tolist()
        lines = ("%.9g\n" if is_single else "%r\n") * len(numbers) % tuple(numbers)
        return lines.replace("nan", "").splitlines()
    if values.dtype.kind in "iub":
        return list(map(str, values.tolist()))
    return [as_text(text) for text in values.astype(str).tolist()]


def _with_fewest_digits(values: Array) -> Array:
    """For float32, the shortest decimals that give it again. NumPy's own way is far slower."""
    exact = values.astype(float)
    shortest = exact.copy()
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(abs(exact)))
        for digits in (9, 8, 7, 6):
            powers = 10.0 ** (digits - 1 - exponents)
            decimals = np.rint(exact * powers) / powers
            shortest = np.where(decimals.astype("f4") == values, decimals, shortest)
    # Here the powers of ten above are not exact.
    are_far = (exact != 0) & ((exponents < -13) | (exponents > 5))
    shortest[are_far] = values[are_far].astype(str).astype(float)
    return shortest


def as_text(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(STARTS_A_FORMULA) else text
