"""Fields from the arrays that users hold in Python."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from propagate.errors import PropagateError
from propagate.raster.array import Array, is_lazy
from propagate.raster.frame import Frame
from propagate.sources.attachment import carried
from propagate.sources.attributes import array_decodings
from propagate.sources.field import Field
from propagate.sources.metadata import PACKING_ATTRIBUTES, BandMetadata, require_real
from propagate.sources.tag_values import tagged_units

if TYPE_CHECKING:
    import xarray as xr


def from_bare(array: Array, name: str, dims: tuple[str, ...], units: str | None) -> Field:
    """Of a NumPy, masked, CuPy or Dask array, whose axes of length 1 have been dropped."""
    require_real(array.dtype, name)
    return Field(
        "array",
        Frame(dict(zip(dims, array.shape, strict=True))),
        BandMetadata(array.dtype).code_dtype,
        array=array,
        units=units,
        chunks=getattr(array, "chunks", None) if is_lazy(array) else None,
    )


def from_labelled(array: xr.DataArray, name: str) -> Field:
    """Of a DataArray. Its units, dimensions and grid are read as they are now."""
    from propagate.sources.coordinates import frame_of

    frame, units = frame_of(array), _units(array.attrs, name)
    opened = carried(array) if array.attrs.keys().isdisjoint(PACKING_ATTRIBUTES) else None
    if isinstance(opened, Field) and (len(opened.encodings) == 1 or "band" in frame.dims):
        origin = opened.origin
        if origin is not None and units != opened.units:
            origin = origin.with_units(units or "1")
        if origin is not None and not frame.places_like(opened.frame):
            origin = replace(origin, relabelled=True)
        return replace(opened.with_frame(frame), units=units, origin=origin, chunks=array.chunks)

    require_real(array.dtype, name)
    dtype, decodings = array_decodings(array, name)
    return Field(
        "array" if array.name is None else f"array {array.name!r}",
        frame,
        dtype,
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
