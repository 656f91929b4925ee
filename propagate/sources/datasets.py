"""Tell a Dataset's rasters from the variables that only describe them."""

from __future__ import annotations

import xarray as xr

from propagate.errors import PropagateError
from propagate.sources.cell_bounds import bounds_variable
from propagate.sources.grid_mapping import is_grid_mapping


def split_dataset(dataset: xr.Dataset) -> tuple[dict[str, xr.DataArray], xr.Dataset]:
    """Its numeric variables, and all that is none of theirs, such as texts and dates.

    Bounds and grid mappings are in neither: an output writes those from each variable's frame.
    """
    bounds = {bounds_variable(dataset, name) for name in dataset.coords}
    mappings = [
        name
        for name in dataset.variables
        if not dataset[name].ndim
        and any(is_grid_mapping(dataset[name], array) for array in dataset.data_vars.values())
    ]
    dataset = dataset.set_coords(mappings).drop_vars(bounds & dataset.variables.keys())
    arrays = {
        str(name): array for name, array in dataset.data_vars.items() if array.dtype.kind in "biufc"
    }
    if not arrays:
        raise PropagateError("the Dataset has no variable that holds numbers.")
    for name in arrays:
        if not name or "/" in name or name != name.strip() or name.startswith("."):
            raise PropagateError(f"a store cannot have a variable named {name!r}. Rename it.")
    used = {name for array in arrays.values() for name in (array.name, *array.coords)}
    return arrays, dataset.drop_vars(used).drop_encoding()
