"""Find a variable among the groups of a NetCDF file or a Zarr store, with all that it refers to."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from propagate.conventions.decoding import PACKING_ATTRIBUTES
from propagate.conventions.screening import PRESUMED_FILL
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError, unknown
from propagate.formats.cf.containers import (
    Container,
    bounds_in,
    bounds_variable,
    with_decoded_coordinates,
)
from propagate.formats.cf.grid_mapping import CRS_KEYS, is_grid_mapping, mapping_names
from propagate.raster.pairing import horizontal_kind, is_in_degrees, metres_per_unit


class Chosen(NamedTuple):
    array: xr.DataArray
    """With its codes as they are stored, and its coordinates decoded."""
    paths: dict[str, str]
    """The path within the container of the variable, and of each that it refers to, by name."""
    global_attrs: dict[str, Any]
    warnings: list[str]
    bounds: xr.Dataset
    group_attrs: dict[str, Any]
    """Those of its own group and of all above that."""


def choose_variable(container: Container, spec: FileSpec) -> Chosen:
    """The variable that `var=` names, or else the only raster. Call it within `access`."""
    groups = _Groups(container)
    path, warnings = _chosen_path(groups, spec)
    group, name = posixpath.split(path)
    dataset, paths = _with_what_it_refers_to(groups, group, name)
    dataset = with_decoded_coordinates(dataset, name)
    array = dataset[name]
    named = mapping_names(array.attrs.get("grid_mapping"), array.dims)[:1]
    for key in (*named, "crs", "spatial_ref"):
        if key in dataset.variables:
            array = array.assign_coords({key: xr.Variable((), 0, dataset[key].attrs)})
            break
    global_attrs = {**groups.raw("").attrs, **dataset.attrs}
    stated = {key: global_attrs[key] for key in CRS_KEYS if key in global_attrs}
    array = array.assign_attrs(stated | array.attrs)
    array, paths = _moved_to_centres(array, dataset), {name: path, **paths}
    if None not in spec.nodata:
        array, more_warnings = _without_filled_positions(array)
        warnings += more_warnings
    above = [name for name in groups.names() if f"{group}/".startswith(f"{name}/") or not name]
    group_attrs = {key: value for name in above for key, value in groups.raw(name).attrs.items()}
    return Chosen(array, paths, global_attrs, warnings, bounds_in(dataset), group_attrs)


def _without_filled_positions(array: xr.DataArray) -> tuple[xr.DataArray, list[str]]:
    """Make NaN of -9999 in a table of latitudes or longitudes that declares no fill."""
    warnings = []
    for name, table in array.coords.items():
        is_of_positions = table.ndim > 1 and horizontal_kind(str(name), table.attrs)
        is_declared = not table.encoding.keys().isdisjoint(
            ("_FillValue", "missing_value", "scale_factor")
        )
        if not is_of_positions or is_declared or metres_per_unit(table.attrs):
            continue
        if count := np.count_nonzero(table.values == PRESUMED_FILL):
            array = array.assign_coords(
                {name: table.variable.where(table.variable != PRESUMED_FILL)}
            )
            array[name].attrs.update(table.attrs)
            warnings.append(
                f"has {count:,} positions of {PRESUMED_FILL} in {name}, which were taken as "
                "nodata. To keep them, add nodata=none."
            )
    return array, warnings


class _Groups:
    """A container's groups, each of which is opened only once."""

    def __init__(self, container: Container) -> None:
        self.raw, self.names = cache(container.open_raw), cache(container.groups)

    def variable(self, path: str) -> xr.Variable | None:
        group, name = posixpath.split(path)
        return self.raw(group).variables.get(name) if not group or group in self.names() else None

    def find(self, reference: str, group: str) -> str | None:
        """The path that a reference leads to: by CF, a bare name is the nearest here or above."""
        if "/" in reference:
            places = [posixpath.normpath(posixpath.join("/", group, reference)).strip("/")]
        else:
            parts = group.split("/") if group else []
            places = ["/".join([*parts[:count], reference]) for count in range(len(parts), -1, -1)]
        return next((path for path in places if self.variable(path) is not None), None)

    def positions_for(self, of_values: xr.Variable, group: str) -> dict[str, xr.Variable]:
        """A swath's latitudes and longitudes that nothing refers to: the nearest of its shape."""
        positions: dict[str, xr.Variable] = {}
        for kind, word in (("y", "lat"), ("x", "lon")):
            tables = {
                posixpath.join(other, str(name)): variable
                for other in self.names()
                for name, variable in self.raw(other).variables.items()
                if _dims_within(variable, of_values)
                if is_in_degrees(variable.attrs, kind)
                or re.fullmatch(rf"(?i)(\w+_)?{word}(g?itude)?", str(name))
            }
            nearness = {
                path: len(posixpath.commonpath([f"/{path}", f"/{group}"])) for path in tables
            }
            nearest = [path for path in tables if nearness[path] == max(nearness.values())]
            if len(nearest) != 1:
                return {}
            positions[nearest[0]] = tables[nearest[0]]
        return positions

    def rasters(self, least_dims: int) -> list[str]:
        """The variables with enough dimensions that are not texts, coordinates or bounds."""
        variables = {
            posixpath.join(group, str(name)): variable
            for group in self.names()
            for name, variable in self.raw(group).data_vars.variables.items()
        }
        holders: list[xr.Dataset | xr.Variable] = [
            *map(self.raw, self.names()),
            *(
                variable
                for group in self.names()
                for variable in self.raw(group).variables.values()
            ),
        ]
        texts = [
            str(holder.attrs.get(key, ""))
            for holder in holders
            for key in ("coordinates", "bounds")
        ]
        auxiliary = {posixpath.basename(word) for text in texts for word in text.split()}
        return [
            path
            for path, variable in variables.items()
            if variable.ndim >= least_dims and variable.dtype.kind != "S"
            if posixpath.basename(path) not in auxiliary
        ]


def _dims_within(table: xr.Variable, variable: xr.Variable) -> tuple[Hashable, ...]:
    """The two dimensions of a variable that a table lies along: by name, or else by their sizes."""
    if table.ndim != 2:
        return ()
    if table.sizes.items() <= variable.sizes.items():
        return table.dims
    pairs = variable.dims[-2:], variable.dims[:2]
    return next((dims for dims in pairs if tuple(map(variable.sizes.get, dims)) == table.shape), ())


def _chosen_path(groups: _Groups, spec: FileSpec) -> tuple[str, list[str]]:
    wanted = spec.var and spec.var.strip("/")
    if wanted and groups.variable(wanted) is not None:
        return wanted, []
    rasters = groups.rasters(2) or groups.rasters(1) or groups.rasters(0)
    fitting = [path for path in rasters if not wanted or path.endswith(f"/{wanted}")]
    if len(fitting) == 1:
        return fitting[0], []
    if wanted and not fitting:
        raise PropagateError(f"{spec.name}: {unknown('variable', wanted, rasters)}")
    listed = f"Choose one with var=: {', '.join(fitting)}." if fitting else ""
    at_root = [path for path in fitting if "/" not in path]
    if len(at_root) == 1:
        return at_root[0], [f"has rasters in groups too, and {at_root[0]} was read. {listed}"]
    raise PropagateError(f"{spec.name} holds {len(fitting)} rasters. {listed}")


def _with_what_it_refers_to(
    groups: _Groups, group: str, name: str
) -> tuple[xr.Dataset, dict[str, str]]:
    """The variable's group, with the coordinates and the grid mapping that lie in other groups."""
    dataset = groups.raw(group).copy()
    variable = dataset[name].variable
    mappings = mapping_names(variable.attrs.get("grid_mapping"), variable.dims)
    coordinates = str(variable.attrs.get("coordinates", "")).split()
    references, paths = [*map(str, variable.dims), *coordinates, *mappings], {}
    for reference in references:  # which grows meanwhile
        path, key = groups.find(reference, group), posixpath.basename(reference)
        referred = None if path is None else groups.variable(path)
        if path is None or referred is None or key in paths:
            continue
        paths[key] = path
        if key not in dataset.variables and all(
            dataset.sizes.get(d, n) == n for d, n in referred.sizes.items()
        ):
            dataset[key] = referred
            references += str(referred.attrs.get("bounds", "")).split()
    is_placed = mappings or any(
        horizontal_kind(key, dataset[key].attrs) for key in paths if key in dataset.variables
    )
    for path, table in {} if is_placed else groups.positions_for(variable, group).items():
        if (key := posixpath.basename(path)) != name:
            dataset[key] = xr.Variable(
                _dims_within(table, variable), table.data, table.attrs, table.encoding
            )
            coordinates.append(key)
            paths[key] = path
    attrs = dataset[name].attrs
    if coordinates:
        attrs["coordinates"] = " ".join(
            key for key in map(posixpath.basename, coordinates) if key in dataset.variables
        )
    if mappings:
        attrs["grid_mapping"] = posixpath.basename(mappings[0])
    return dataset, {str(key): posixpath.join(group, str(key)) for key in dataset.variables} | paths


def _moved_to_centres(array: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """Move the labels of rows and columns to the middle of their cells' bounds.

    CF lets a coordinate lie anywhere within its bounds. Bounds that miss it are stale.
    """
    for dim in array.dims:
        axis = array[dim].variable
        bounds = dataset.variables.get(str(axis.attrs.get("bounds")))
        if bounds is None or bounds.shape != (axis.size, 2) or not axis.size:
            continue
        if not horizontal_kind(str(dim), axis.attrs):
            continue
        edges = bounds.values.astype(float)
        offsets, widths = edges.mean(axis=1) - axis.values, abs(edges[:, 1] - edges[:, 0])
        is_even = np.ptp(offsets) < 0.01 * widths.min()
        is_within = (abs(offsets) < 0.51 * widths).all()
        is_off_centre = abs(offsets[0]) > 0.05 * widths[0]
        if is_even and is_within and is_off_centre:
            centres = xr.Variable(dim, axis.values + offsets.mean(), axis.attrs)
            array = array.assign_coords({dim: centres})
    return array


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
