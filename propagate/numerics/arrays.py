"""The arrays that an operand may hold, and what works on all of them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast, get_args

import numpy as np
import numpy.typing as npt

from propagate.errors import PropagateError
from propagate.parameters import Precision

if TYPE_CHECKING:
    import xarray as xr

Array: TypeAlias = npt.NDArray[Any]
"""A NumPy array, or a CuPy or Dask array, which are used only as far as they are like one."""
DType: TypeAlias = np.dtype[Any]
Index: TypeAlias = tuple[Any, ...]
"""Anything that NumPy takes in square brackets."""


def cut(array: Array, index: Index) -> Array:
    """Index an array as if it had been broadcast, while leaving its axes of length 1 alone."""
    parts = (part if n != 1 else slice(None) for part, n in zip(index, array.shape, strict=True))
    return array[(*parts, ...)]


def indexed(array: Array, *index: object) -> Array:
    """`array[index]`, as an array even where the index leaves no axis."""
    keys: Index = (*index, ...)
    return array[keys]


def on_host(array: Array) -> Array:
    """A CuPy array as NumPy, and any other as it is."""
    download = getattr(array, "get", None)
    return array if download is None else np.asarray(download())


def on_its_gpu(array: Any) -> AbstractContextManager[object]:
    """Makes a CuPy array's GPU the current one. CuPy works there, and waits for no other."""
    gpu: Any = getattr(array, "device", None)
    return type(gpu)(gpu.id) if hasattr(gpu, "use") else nullcontext()


def is_lazy(array: object) -> bool:
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


ArrayChunks = Mapping[str, Array]
"""For each read of the user's own array, what one chunk needs. In a graph they are still lazy."""


def polynomial(coefficients: Any, x: Any) -> Any:
    """From the constant term up, by Horner's rule. Arrays and a kernel get the same bits."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def is_labelled(value: object) -> TypeGuard[xr.DataArray]:
    """Whether this is a DataArray, found without importing xarray."""
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


def is_dataset(value: object) -> TypeGuard[xr.Dataset]:
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].Dataset)


def precision_named(dtype: Any) -> Precision | None:
    """What a call's `dtype` asks for, by any of NumPy's names."""
    if dtype is None:
        return None
    with suppress(TypeError):
        if (name := np.dtype(dtype).name) in get_args(Precision):
            return cast(Precision, name)
    raise PropagateError(f"`dtype` is float32 or float64, not {dtype!r}. `save` can pack a result.")
