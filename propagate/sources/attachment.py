"""Let a lazy DataArray carry the field or the plan that it stands for."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from propagate.raster.array import is_lazy

_CARRIED = "propagate"


def is_labelled(value: Any) -> bool:
    """Whether this is a DataArray, found without importing xarray."""
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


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
    if isinstance(carrier, _Carrier) and is_lazy(array) and array.data.name == carrier.dask_name:
        return carrier.load
    return None
