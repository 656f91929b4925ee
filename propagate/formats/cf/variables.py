"""Find a variable among the groups of a NetCDF file or a Zarr store, with all that it refers to."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions.band_metadata import FILL_TAGS
from propagate.conventions.screening import PRESUMED_FILL
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError, unknown
from propagate.formats.cf.containers import Container
from propagate.formats.cf.coordinates import as_coordinate
from propagate.formats.cf.grid_mapping import CRS_KEYS, mapping_names
from propagate.formats.cf.group import CfVariable, Group
from propagate.numerics.arrays import Array
from propagate.raster.cells import stated_ends
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.pairing import horizontal_kind, is_in_degrees, metres_per_unit

_NO_LABELS = (*FILL_TAGS, "coordinates")


class Chosen(NamedTuple):
    """The variable to read, with its labels and the attributes around it."""

    variable: CfVariable
    """With its codes as they are stored."""
    path: str
    labelled: Frame
    """With its decoded coordinates, their bounds, and any grid mapping."""
    paths: list[str]
    """Within the container: its own, and then those of its coordinates."""
    global_attrs: dict[str, Any]
    group_attrs: dict[str, Any]
    """Those of its own group and of all above that."""
    warnings: list[str]


def choose_variable(container: Container, spec: FileSpec) -> Chosen:
    """The variable that `var=` names, or else the only raster. Call it within `access`."""
    groups = _Groups(container)
    path, warnings = _chosen_path(groups, spec)
    place, name = posixpath.split(path)
    group, paths = _with_what_it_refers_to(groups, place, name)
    variable, coords = group.variables[name], {}
    for key in group.coordinate_names():
        if set(group.dims_of(key)) <= set(variable.dims):
            coords[key] = _coordinate(group, key, None in spec.nodata, warnings)
    named = mapping_names(variable.attrs.get("grid_mapping"), variable.dims)[:1]
    for key in (*named, "crs", "spatial_ref"):
        if key in group.variables:
            attrs = {k: v for k, v in group.variables[key].attrs.items() if k not in _NO_LABELS}
            coords[key] = Coordinate((), np.array(0), attrs)
            break
    global_attrs = {**groups.at("").attrs, **group.attrs}
    attrs = {key: global_attrs[key] for key in CRS_KEYS if key in global_attrs}
    attrs |= {key: value for key, value in variable.attrs.items() if key != "coordinates"}
    above = [name for name in groups.names() if f"{place}/".startswith(f"{name}/") or not name]
    return Chosen(
        replace(variable, attrs=attrs),
        path,
        Frame(variable.sizes, coords),
        [path, *(paths.get(key, posixpath.join(place, key)) for key in sorted(coords))],
        global_attrs,
        {key: value for name in above for key, value in groups.at(name).attrs.items()},
        warnings,
    )


def _coordinate(group: Group, name: str, keeps_fills: bool, warnings: list[str]) -> Coordinate:
    """A decoded coordinate with its bounds. Undeclared fills among positions become NaN."""
    decoded = group.decoded(name)
    coord = as_coordinate(name, decoded.dims, decoded.values, decoded.attrs)
    coord = coord._replace(bounds=group.bounds_of(name))
    if not horizontal_kind(name, coord.attrs):
        return coord
    if coord.dims == (name,) and coord.bounds is not None:
        is_named = decoded.attrs.get("bounds") in group.variables
        coord = coord._replace(values=_centres(coord.values, coord.bounds)) if is_named else coord
        return coord if stated_ends(coord) is not None else coord._replace(bounds=None)
    is_declared = group.variables[name].attrs.keys() & {*FILL_TAGS, "scale_factor"}
    if len(coord.dims) < 2 or keeps_fills or is_declared or metres_per_unit(coord.attrs):
        return coord
    if not (count := np.count_nonzero(coord.values == PRESUMED_FILL)):
        return coord
    warnings.append(
        f"has {count:,} positions of {PRESUMED_FILL} in {name}, which were taken as nodata. To "
        "keep them, add nodata=none."
    )
    return coord._replace(values=np.where(coord.values == PRESUMED_FILL, np.nan, coord.values))


def _centres(labels: Array, bounds: Array) -> Array:
    """The labels of rows or columns, moved to the middle of their cells' bounds.

    CF lets a coordinate lie anywhere within its bounds. Bounds that miss it are stale.
    """
    if bounds.shape != (labels.size, 2) or not labels.size:
        return labels
    edges = bounds.astype(float)
    offsets, widths = edges.mean(axis=1) - labels, abs(edges[:, 1] - edges[:, 0])
    is_even = np.ptp(offsets) < 0.01 * widths.min()
    is_within = (abs(offsets) < 0.51 * widths).all()
    is_off_centre = abs(offsets[0]) > 0.05 * widths[0]
    return labels + offsets.mean() if is_even and is_within and is_off_centre else labels


class _Groups:
    """A container's groups, each of which is opened only once."""

    def __init__(self, container: Container) -> None:
        self.at, self.names = cache(container.open_group), cache(container.groups)

    def variable(self, path: str) -> CfVariable | None:
        group, name = posixpath.split(path)
        return self.at(group).variables.get(name) if not group or group in self.names() else None

    def find(self, reference: str, group: str) -> str | None:
        """The path that a reference leads to: by CF, a bare name is the nearest here or above."""
        if "/" in reference:
            places = [posixpath.normpath(posixpath.join("/", group, reference)).strip("/")]
        else:
            parts = group.split("/") if group else []
            places = ["/".join([*parts[:count], reference]) for count in range(len(parts), -1, -1)]
        return next((path for path in places if self.variable(path) is not None), None)

    def positions_for(self, swath: CfVariable, group: str) -> dict[str, CfVariable]:
        """A swath's latitudes and longitudes that nothing refers to: the nearest of its shape."""
        positions: dict[str, CfVariable] = {}
        for kind, word in (("y", "lat"), ("x", "lon")):
            tables = {
                posixpath.join(place, name): variable
                for place in self.names()
                for name, variable in self.at(place).variables.items()
                if _dims_within(variable, swath)
                if is_in_degrees(variable.attrs, kind)
                or re.fullmatch(rf"(?i)(\w+_)?{word}(g?itude)?", name)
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
        groups = {place: self.at(place) for place in self.names()}
        variables = [variable for group in groups.values() for variable in group.variables.values()]
        auxiliary = {
            posixpath.basename(word)
            for attrs in (*(g.attrs for g in groups.values()), *(v.attrs for v in variables))
            for key in ("coordinates", "bounds")
            for word in str(attrs.get(key, "")).split()
        }
        return [
            posixpath.join(place, name)
            for place, group in groups.items()
            for name, variable in group.variables.items()
            if len(variable.dims) >= least_dims and variable.dtype.kind != "S"
            if name not in auxiliary and name not in variable.dims
        ]


def _dims_within(table: CfVariable, variable: CfVariable) -> tuple[str, ...]:
    """The two dimensions of a variable that a table lies along: by name, or else by their sizes."""
    if len(table.dims) != 2:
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


def _with_what_it_refers_to(groups: _Groups, place: str, name: str) -> tuple[Group, dict[str, str]]:
    """The variable's group, with the coordinates and the grid mapping that lie in other groups.

    Also gives their paths.
    """
    group = groups.at(place)
    variable = group.variables[name]
    mappings = mapping_names(variable.attrs.get("grid_mapping"), variable.dims)
    coordinates = variable.names_in("coordinates")
    references, paths = [*variable.dims, *coordinates, *mappings], {}
    for reference in references:  # which grows meanwhile
        path, key = groups.find(reference, place), posixpath.basename(reference)
        referred = None if path is None else groups.variable(path)
        if path is None or referred is None or key in paths:
            continue
        paths[key] = path
        fits = all(group.sizes.get(dim, size) == size for dim, size in referred.sizes.items())
        if key not in group.variables and fits:
            group = group.with_variable(key, referred)
            references += referred.names_in("bounds")

    is_placed = mappings or any(
        horizontal_kind(key, group.variables[key].attrs) for key in paths if key in group.variables
    )
    for path, table in {} if is_placed else groups.positions_for(variable, place).items():
        if (key := posixpath.basename(path)) != name:
            group = group.with_variable(key, replace(table, dims=_dims_within(table, variable)))
            coordinates.append(key)
            paths[key] = path

    attrs = {**variable.attrs, "coordinates": " ".join(map(posixpath.basename, coordinates))}
    if mappings:
        attrs["grid_mapping"] = posixpath.basename(mappings[0])
    return group.with_variable(name, replace(variable, attrs=attrs)), paths
