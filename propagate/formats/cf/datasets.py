"""Tell a Dataset's rasters from the variables that only describe them."""

from __future__ import annotations

import xarray as xr

from propagate.conventions.decoding import PACKING_ATTRIBUTES
from propagate.errors import PropagateError
from propagate.formats.cf.cell_bounds import bounds_variable
from propagate.formats.cf.grid_mapping import is_grid_mapping

_MOST_AS_THEY_ARE = 2**22
"""The most entries of an integer variable that is stored without going through the engine."""


def split_dataset(dataset: xr.Dataset) -> tuple[dict[str, xr.DataArray], xr.Dataset]:
    """The variables that go through the engine, and those that are stored as they are.

    The coordinates, bounds and grid mappings of the first are in neither: their frames have those.
    """
    mappings = [
        name
        for name in dataset.variables
        if not dataset[name].ndim
        and any(is_grid_mapping(dataset[name], array) for array in dataset.data_vars.values())
    ]
    dataset = dataset.set_coords(mappings)
    bounds = {name: bounds_variable(dataset, name) for name in dataset.coords}
    arrays = {
        str(name): array
        for name, array in dataset.data_vars.items()
        if name not in bounds.values() and not _is_stored_as_it_is(array)
    }
    if not arrays:
        raise PropagateError("the Dataset has no variable of floats. Save it with xarray.")
    for name, array in arrays.items():
        if not name or "/" in name or name != name.strip() or name.startswith("."):
            raise PropagateError(f"a store cannot have a variable named {name!r}. Rename it.")
        if not array.size or len(set(array.dims)) < array.ndim:
            raise PropagateError(f"{name} is empty, or has a dimension twice: {array.sizes}.")
    used = {name for array in arrays.values() for name in (array.name, *array.coords)}
    used |= {bounds[name] for name in used if bounds.get(name)}
    return arrays, dataset.drop_vars(used).drop_encoding()


def _is_stored_as_it_is(array: xr.DataArray) -> bool:
    """Texts and dates are, and so are flags and counts that need no decoding and fit in memory."""
    kind = getattr(array.dtype, "kind", "O")
    is_plain = array.attrs.keys().isdisjoint(PACKING_ATTRIBUTES) and array.size <= _MOST_AS_THEY_ARE
    return is_plain if kind in "biu" else kind not in "fc"
