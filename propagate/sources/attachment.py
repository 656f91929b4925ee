"""Let a lazy DataArray carry the field or the plan that it stands for."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

from propagate.raster.array import is_lazy

if TYPE_CHECKING:
    import xarray as xr

_CARRIED = "propagate"


def is_labelled(value: object) -> TypeGuard[xr.DataArray]:
    """Whether this is a DataArray, found without importing xarray."""
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


@dataclass(frozen=True, repr=False)
class _Carrier:
    dask_name: str
    payload: object

    def __deepcopy__(self, memo: object) -> _Carrier:
        return self


def attach(array: xr.DataArray, payload: object) -> None:
    array.encoding[_CARRIED] = _Carrier(array.data.name, payload)


def carried(array: object) -> object:
    """What `attach` gave the array; None if its values may have changed since.

    Attributes and encodings survive `a[0, 0] = 5`. The Dask name does not.
    """
    if not is_labelled(array):
        return None
    carrier = array.encoding.get(_CARRIED)
    if isinstance(carrier, _Carrier) and is_lazy(array) and array.data.name == carrier.dask_name:
        return carrier.payload
    return None
