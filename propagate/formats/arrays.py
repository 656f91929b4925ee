"""Fields from the arrays that users hold in Python."""

from __future__ import annotations

import operator
import os
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from propagate.conventions.band_metadata import (
    BandMetadata,
    counts_downwards,
    holds_classes,
    meaning_of_file,
    tagged_units,
)
from propagate.conventions.decoding import require_real
from propagate.conventions.screening import Screen
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.array_attributes import array_decodings, has_scale_to_apply
from propagate.formats.field import Field
from propagate.formats.signatures import is_local_store
from propagate.meaning import RECIPE_TAG, Meaning
from propagate.numerics.arrays import Array
from propagate.raster.frame import unnamed_frame
from propagate.units import ratio

if TYPE_CHECKING:
    import xarray as xr


_MOST_LABELS = 2**15


def from_bare(array: Array, name: str, units: str | None) -> Field:
    """The field of a NumPy, masked, CuPy or Dask array."""
    require_real(array.dtype, name)
    dtype = BandMetadata(array.dtype).code_dtype
    return Field("array", unnamed_frame(array.shape), dtype, array=array, units=units)


def from_labelled(array: xr.DataArray, keys: FileSpec) -> Field:
    """The field of a DataArray as it is now, with the user's keys."""
    from propagate.formats.cf.dataarrays import locate_array, with_bounds_from_its_store

    array = _without_pint(array)
    located = locate_array(array)
    require_real(array.dtype, "the array")
    dtype, decodings = array_decodings(array, "the array", keys)
    return Field(
        "array" if array.name is None else f"array {array.name!r}",
        with_bounds_from_its_store(located.frame, array),
        dtype,
        array=array.data,
        encodings=tuple(decoding.encoding for decoding in decodings),
        screen=Screen.of_bands([decoding.screen for decoding in decodings]),
        units=keys.units or units_of(array),
        long_name=str(text) if isinstance(text := array.attrs.get("long_name"), str) else None,
        meaning=_meaning(array, keys),
        is_categorical=holds_classes(array.attrs, keys),
        counts_downwards=counts_downwards(array.attrs),
        notes=(*decodings[0].notes, *located.notes),
        warnings=(*decodings[0].warnings, *(f"the array {text}" for text in located.warnings)),
    )


def labels_of(array: xr.DataArray) -> bytes | None:
    """All that `from_labelled` makes use of, but for the values. Equal bytes mean equal fields.

    None if that is much, or is lazy. Some of it may come from the array's file.
    """
    if array.dtype.kind == "f" and has_scale_to_apply(array):  # its values show if they are codes
        return None
    variable, size = array.variable, 0
    labels = [array.name, variable.dims, variable.attrs, variable.encoding]
    if isinstance(source := variable.encoding.get("source"), str) and os.path.exists(source):
        labels += operator.attrgetter("st_ino", "st_size", "st_mtime_ns")(os.stat(source))
    for name, coord in array.coords.variables.items():
        size += coord.size
        if size > _MOST_LABELS or type(values := coord.data) is not np.ndarray:
            return None
        labels += [name, coord.dims, coord.attrs, coord.encoding, values]
    try:
        return pickle.dumps(labels)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


def _without_pint(array: xr.DataArray) -> xr.DataArray:
    """Move the unit of a Pint quantity, which pint-xarray keeps with the data, into `attrs`."""
    data = array.data
    if not (hasattr(data, "magnitude") and hasattr(data, "units")):
        return array
    of_quantity, stated = f"{data.units:~}" or "1", units_of(array)
    if stated is not None and ratio(of_quantity, stated) != 1:
        raise PropagateError(
            f"the array is a Pint quantity in {of_quantity}, but is said to be in {stated}."
        )
    return array.copy(data=data.magnitude, deep=False).assign_attrs(units=of_quantity)


def units_of(array: xr.DataArray) -> str | None:
    units = array.attrs.get("units")
    if not isinstance(units, tuple | list):
        return tagged_units(array.attrs)
    if len(set(units)) > 1:  # rioxarray lists them by band
        raise PropagateError(f"the array has several units, {units}. Set attrs['units'].")
    return units[0] or None


def _meaning(array: xr.DataArray, keys: FileSpec) -> Meaning | None:
    """What an array is, if it is a model's output that another library has opened.

    Arithmetic drops the encoding's `source`, and with it the meaning.
    """
    source = array.encoding.get("source")
    if not isinstance(source, str):
        return None
    tags: Mapping[str, Any] = array.attrs  # rioxarray copies the file's tags
    is_of_a_beam = str(tags.get("long_name")).startswith(("one-way ", "two-way "))
    if is_of_a_beam and RECIPE_TAG not in tags and is_local_store(source):
        from propagate.formats.cf.containers import read_attributes

        tags = read_attributes(source)
    return meaning_of_file(tags, keys)
