"""Notice packed files that `open_mfdataset`, `concat` or `merge_arrays` made one DataArray of.

xarray joins their codes, and keeps the first file's scale and offset. The others' are lost.
"""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import rasterio
from rasterio.warp import transform_bounds

from propagate.errors import PropagateError

if TYPE_CHECKING:
    import xarray as xr


def require_one_packing(array: xr.DataArray, name: str, is_scaled: bool) -> None:
    """`is_scaled` says that its attrs have a scale that is still to be applied."""
    steps = _steps_of_its_graph(array)
    reads = [n for step, n in steps.items() if step.startswith(("open_dataset", "open_rasterio"))]
    joins_reads = "concatenate" in steps and max(reads, default=0) > 1
    # Where the first file has floats, nothing is left of the others' packing but their conversion.
    hides_codes = "astype" in steps and "_FillValue" in array.attrs and "source" in array.encoding
    signs = _outgrows_its_file, _has_other_dates, _is_cut_from_a_join, _has_values_beside_its_file
    if (joins_reads and (is_scaled or hides_codes)) or (
        is_scaled and any(shows_a_join(array) for shows_a_join in signs)
    ):
        raise PropagateError(
            f"{name} seems to join several files that are still packed, and has the scale and "
            "offset of the first alone. Open them with mask_and_scale=True, or as a pattern with "
            "propagate.open. If you know that all agree, say so with "
            "propagate.open(array, scale=..., offset=...)."
        )


def _steps_of_its_graph(array: xr.DataArray) -> Counter[str]:
    """The names of its Dask layers without their tokens. xarray's have the variable's name."""
    layers = getattr(array.data.dask, "layers", ()) if array.chunks else ()
    return Counter(re.sub("-[0-9a-f]{32}", "", str(layer)) for layer in layers)


def _outgrows_its_file(array: xr.DataArray) -> bool:
    """By what its encoding still says of the first file."""
    long = {dim: size for dim, size in array.sizes.items() if size > 1}
    if "rasterio_dtype" in array.encoding:
        repeats_bands = "band" in array.indexes and not array.indexes["band"].is_unique
        return repeats_bands or _has_new_dimension(array, long)
    shape = array.encoding.get("original_shape", array.shape)
    lengths = {
        dim: array[dim].encoding.get("original_shape", (size,))[0] for dim, size in long.items()
    }
    has_longer_axis = any(long[dim] > length for dim, length in lengths.items())
    return has_longer_axis or len(long) > len(shape) or array.size > math.prod(shape)


def _has_new_dimension(array: xr.DataArray, long: Mapping[Hashable, int]) -> bool:
    """Whether it has one that stands for none of its GeoTIFF's, be they renamed or stacked."""
    in_file = array.encoding.get("preferred_chunks", long)
    new = long.keys() - in_file.keys()
    selected = {name for name, coord in array.coords.items() if not coord.ndim}
    gone = in_file.keys() - array.dims - selected
    if new and "band" in gone and (shape := _shape_of_its_file(array)):
        numbers = list(range(1, shape[0] + 1))  # renamed bands keep these as their labels
        new = {dim for dim in new if array[dim].values.tolist() != numbers}
    return len(new) > len(gone - {"band"})


def _shape_of_its_file(array: xr.DataArray) -> tuple[int, ...]:
    """Empty if that is not known."""
    if "rasterio_dtype" in array.encoding and os.path.isfile(array.encoding.get("source", "")):
        with rasterio.open(array.encoding["source"]) as file:
            return file.count, *file.shape
    return tuple(array.encoding.get("original_shape", ()))


def _has_other_dates(array: xr.DataArray) -> bool:
    """Whether it has dates that the first file lacks, as a loaded part of many files has."""
    import xarray as xr

    source = array.encoding.get("source", "")
    dates = [x for x in array.coords.values() if x.dtype.kind == "M" and "source" in x.encoding]
    if not (dates and os.path.isfile(source) and "original_shape" in array.encoding):
        return False
    with xr.open_dataset(source, decode_timedelta=False) as file:
        return not all(x.isin(file[x.name].values).all() for x in dates if x.name in file)


def _is_cut_from_a_join(array: xr.DataArray) -> bool:
    """Whether it is a view of memory that holds more maps than its file does."""
    if not isinstance(whole := getattr(array.data, "base", None), np.ndarray):
        return False
    shape = _shape_of_its_file(array) or whole.shape
    return whole.shape[-2:] == shape[-2:] and whole.size > math.prod(shape)


def _has_values_beside_its_file(array: xr.DataArray) -> bool:
    """Whether it has values outside its file's bounds, as merged tiles have."""
    source = array.encoding.get("source", "")
    is_of_rioxarray = "rasterio_dtype" in array.encoding and hasattr(array, "rio")
    if not (is_of_rioxarray and os.path.isfile(source) and (crs := array.rio.crs)):
        return False
    with rasterio.open(source) as file:
        if not (file.crs and file.transform.is_rectilinear):
            return False
        left, bottom, right, top = transform_bounds(file.crs, crs, *file.bounds)
        right += 360 * (crs.is_geographic and right < left)
        spans = {"x": (left, right, file.width), "y": (bottom, top, file.height)}
    for dim, (*edges, pixels) in spans.items():
        if array.sizes.get(dim, 0) < 2 or dim not in array.coords:
            continue
        centres, length = array[dim].values, np.ptp(edges)
        margin = max(abs(centres[1] - centres[0]), length / pixels)  # a resampling reaches so far
        distances = centres - min(edges) + margin
        distances = distances % 360 if crs.is_geographic else distances
        if (is_outside := (distances < 0) | (distances > length + 2 * margin)).any():
            outside = array.isel({dim: is_outside})
            if (outside.notnull() & (outside != array.attrs.get("_FillValue", np.nan))).any():
                return True
    return False
