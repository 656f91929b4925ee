"""Fields from the arrays that users hold in Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from propagate.errors import PropagateError
from propagate.operands import FileSpec
from propagate.rasters.encoding import Array, Encoding, codes_outside, on_host
from propagate.rasters.field import Field
from propagate.rasters.frame import Frame
from propagate.rasters.metadata import (
    PACKING_ATTRIBUTES,
    Declared,
    Decoding,
    decoding,
    require_real,
    tagged_units,
)

_CARRIED = "propagate"
_NO_KEYS = FileSpec("")
_VALID = ("valid_range", "valid_min", "valid_max")


def is_labelled(value: Any) -> bool:
    """Whether this is a DataArray, found without importing xarray."""
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


def is_lazy(array: Any) -> bool:
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


@dataclass(frozen=True, repr=False)
class _Carrier:
    dask_name: str
    load: Any

    def __deepcopy__(self, memo: object) -> _Carrier:
        return self


def attach(array: Any, load: Any) -> None:
    """Let a lazy DataArray carry the field or the plan that it stands for."""
    array.encoding[_CARRIED] = _Carrier(array.data.name, load)


def carried(array: Any) -> Any:
    """What `attach` gave the array; None if its values may have changed since.

    Attributes and encodings survive `a[0, 0] = 5`. The Dask name does not.
    """
    carrier = array.encoding.get(_CARRIED) if is_labelled(array) else None
    if isinstance(carrier, _Carrier) and array.chunks and array.data.name == carrier.dask_name:
        return carrier.load
    return None


def from_bare(array: Array, name: str, dims: tuple[str, ...], units: str | None) -> Field:
    """Of a NumPy, masked, CuPy or Dask array, whose axes of length 1 have been dropped."""
    require_real(array.dtype, name)
    return Field(
        "array",
        Frame(dict(zip(dims, array.shape, strict=True))),
        Declared(array.dtype).code_dtype,
        array=array,
        units=units,
        chunks=array.chunks if is_lazy(array) else None,
    )


def from_labelled(array: Any, name: str) -> Field:
    """Of a DataArray. Its units, dimensions and grid are read as they are now."""
    from propagate.rasters.labelled import frame_of

    frame, units = frame_of(array), _units(array.attrs, name)
    opened = carried(array)
    if isinstance(opened, Field) and (len(opened.encodings) == 1 or "band" in frame.dims):
        origin = opened.origin
        if origin is not None and units != opened.units:
            origin = replace(origin, spec=replace(origin.spec, units=units or "1"))
        if origin is not None and not frame.places_like(opened.frame):
            origin = replace(origin, relabelled=True)
        return replace(opened.with_frame(frame), units=units, origin=origin, chunks=array.chunks)

    require_real(array.dtype, name)
    declared, decodings = _decodings(array, name)
    return Field(
        "array" if array.name is None else f"array {array.name!r}",
        frame,
        declared.code_dtype,
        array=array.data,
        encodings=tuple(one.encoding for one in decodings),
        units=units,
        long_name=text if isinstance(text := array.attrs.get("long_name"), str) else None,
        chunks=array.chunks,
        notes=decodings[0].notes,
        warnings=decodings[0].warnings,
    )


def _units(attrs: Mapping[str, Any], name: str) -> str | None:
    if not isinstance(attrs.get("units"), tuple | list):
        return tagged_units(attrs)
    if len(set(attrs["units"])) > 1:  # rioxarray lists them by band
        raise PropagateError(f"{name} has several units, {attrs['units']}. Set attrs['units'].")
    return attrs["units"][0] or None


def _decodings(array: Any, name: str) -> tuple[Declared, list[Decoding]]:
    """A scale in `attrs` is still to be applied. One in `encoding` has been."""
    attrs, applied = dict(array.attrs), array.encoding
    attrs |= _tags_lost_by_rioxarray(array)
    factor, shift = (
        applied.get(key, neutral) for key, neutral in (("scale_factor", 1), ("add_offset", 0))
    )
    if "scales" in applied or "offsets" in applied or (factor, shift) != (1, 0):
        declared = Declared(array.dtype, cf=True)
        return declared, [_already_decoded(array, attrs, name)]

    declared = Declared(array.dtype, attrs, cf=True)
    if array.dtype.kind == "f" and np.dtype(applied.get("dtype", "f4")).kind in "iu":
        decoding(replace(declared, dtype=np.dtype(applied["dtype"])), _NO_KEYS, name)  # may refuse
    sample = (
        None if is_lazy(array) else lambda: on_host(array.data.ravel()[:: 1 + array.size // 2**16])
    )
    if "scales" not in attrs and "offsets" not in attrs:
        return declared, [decoding(declared, _NO_KEYS, name, sample)]
    if "band" not in array.coords:
        raise PropagateError(
            f"{name} has a scale per band, but no band coordinate to match them by."
        )

    def of_band(key: str, common: str, neutral: float, band: int) -> float:
        return float(attrs[key][band - 1] if key in attrs else attrs.get(common, neutral))

    bands = [
        replace(
            declared,
            scale=of_band("scales", "scale_factor", 1, b),
            offset=of_band("offsets", "add_offset", 0, b),
        )
        for b in np.ravel(array["band"].values)
    ]
    return declared, [decoding(band, _NO_KEYS, name) for band in bands]


def _tags_lost_by_rioxarray(array: Any) -> dict[str, Any]:
    """rioxarray overwrites a file's `scale_factor` tag with the band's scale, even a 1."""
    stated = array.encoding | array.attrs
    source = array.encoding.get("source", "")
    if not (
        "int" in array.encoding.get("rasterio_dtype", "")
        and (stated.get("scale_factor"), stated.get("add_offset")) == (1, 0)
        and os.path.isfile(source)
    ):
        return {}
    import rasterio

    with rasterio.open(source) as dataset:
        tags = dataset.tags() | dataset.tags(1)
    return {key: tags[key] for key in ("scale_factor", "add_offset") if key in tags}


def _already_decoded(array: Any, attrs: Mapping[str, Any], name: str) -> Decoding:
    """xarray decodes a packed variable but leaves its valid range in codes, unapplied."""
    applied = array.encoding
    stored = np.dtype(applied.get("dtype", array.dtype))
    if stored.kind not in "iu" or "scales" in applied or attrs.keys().isdisjoint(_VALID):
        return Decoding(Encoding())
    tags = {
        k: applied[k]
        for k in PACKING_ATTRIBUTES
        if k in applied and k not in ("_FillValue", "missing_value")
    }
    declared = Declared(stored, tags | {k: attrs[k] for k in _VALID if k in attrs}, cf=True)
    packed = decoding(declared, _NO_KEYS, name)
    limits, encoding = np.iinfo(declared.code_dtype), packed.encoding
    low = max((b + 0.5 for a, b in encoding.masked if a == limits.min), default=-np.inf)
    high = min((a - 0.5 for a, b in encoding.masked if b == limits.max), default=np.inf)
    low, high = sorted(code * encoding.scale + encoding.offset for code in (low, high))
    masked = tuple(codes_outside((low, high), array.dtype))
    return Decoding(Encoding(masked=masked), (f"valid {low:.6g}:{high:.6g}",), packed.warnings)
