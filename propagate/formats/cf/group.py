"""A group of variables, whether of NetCDF, of Zarr or of xarray, and the labels that they give."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from propagate.conventions.band_metadata import FILL_TAGS
from propagate.formats.cf.times import as_dates
from propagate.numerics.arrays import Array, DType
from propagate.raster.dates import is_dates, of_one_type
from propagate.raster.indexing import Shape

_corners: WeakValueDictionary[object, Array] = WeakValueDictionary()
"""The corners of curvilinear cells by content, so that the files of one grid share an array."""


@dataclass(frozen=True, eq=False)
class CfVariable:
    dims: tuple[str, ...]
    data: Any
    """Whatever has a shape and a dtype, and can be indexed. A store's is read only then."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    tile: Shape = ()
    """The shape of its chunks, if it has any."""

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    @property
    def dtype(self) -> DType:
        dtype: DType = self.data.dtype
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    @property
    def values(self) -> Array:
        return np.asarray(self.data[...], self.dtype)

    def names_in(self, key: str) -> list[str]:
        """The variables that one of its attributes lists."""
        return str(self.attrs.get(key, "")).split()


class Group(NamedTuple):
    variables: Mapping[str, CfVariable]
    attrs: Mapping[str, Any] = {}
    is_decoded: bool = False
    """True for the user's own Dataset, which xarray has decoded as far as they wanted."""

    @property
    def sizes(self) -> dict[str, int]:
        return {dim: n for variable in self.variables.values() for dim, n in variable.sizes.items()}

    def coordinate_names(self) -> list[str]:
        """The names of its axes, and of all that it or any variable lists as coordinates."""
        named = {*self.sizes, *str(self.attrs.get("coordinates", "")).split()}
        named.update(*(variable.names_in("coordinates") for variable in self.variables.values()))
        return [name for name in self.variables if name in named]

    def is_text_axis(self, dim: str) -> bool:
        """Whether a dimension only counts the characters of texts."""
        users = [variable for variable in self.variables.values() if dim in variable.dims]
        is_last = all(user.dtype == "S1" and user.dims[-1] == dim for user in users)
        return is_last and dim not in self.variables

    def dims_of(self, name: str) -> tuple[str, ...]:
        """A variable's dimensions once it is decoded."""
        dims = self.variables[name].dims
        return dims[:-1] if dims and self.is_text_axis(dims[-1]) else dims

    def decoded(self, name: str, inherited: Mapping[str, Any] = {}) -> CfVariable:
        """A coordinate in memory, as the numbers, dates or texts that it stands for."""
        stored, dims = self.variables[name], self.dims_of(name)
        if self.is_decoded:
            return stored
        values, attrs = stored.values, {**inherited, **stored.attrs}
        attrs.pop("coordinates", None)
        if dims != stored.dims:
            length = max(1, values.shape[-1])
            values = np.ascontiguousarray(values).view(f"S{length}").reshape(values.shape[:-1])
        if values.dtype.kind == "S" and "_Encoding" in attrs:
            values = np.strings.decode(values, attrs.pop("_Encoding"))
        elif values.dtype.kind in "OT" and all(isinstance(text, str) for text in values.flat):
            values = np.array(values.tolist(), str)
        elif values.dtype.kind in "iuf":
            values = _unpacked(values, attrs)
        attrs.pop("_FillValue", None)
        return CfVariable(dims, values, attrs)

    def name_of_bounds(self, name: str) -> str | None:
        """The bounds that a coordinate names, or usual ones that enclose it.

        Assigning an array to a Dataset drops the attribute that names them.
        """
        coord = self.variables[name]
        for candidate in (*coord.names_in("bounds"), f"{name}_bnds", f"{name}_bounds"):
            stored = self.variables.get(candidate)
            if stored is None or not stored.dims or stored.dims[:-1] != coord.dims:
                continue
            if stored.shape[-1] != 2:
                if stored.shape[-1] > 2 and stored.dtype.kind == coord.dtype.kind == "f":
                    return candidate  # the corners of cells
                continue
            ends, values = self._ends(name, candidate), self.decoded(name).values
            is_ordered = is_dates(ends) or ends.dtype.kind in "iuf"
            if is_dates(ends) != is_dates(values) or not is_ordered:
                continue
            ends, values = of_one_type([ends, values])
            is_named = candidate in coord.names_in("bounds")
            if is_named or ((ends.min(-1) <= values) & (values <= ends.max(-1))).all():
                return candidate
        return None

    def bounds_of(self, name: str) -> Array | None:
        bounds = self.name_of_bounds(name)
        if bounds is None:
            return None
        if (ends := self._ends(name, bounds)).shape[-1] == 2:
            return None if ends.ndim > 2 else ends
        key = ends.shape, hashlib.sha256(np.ascontiguousarray(ends).data).digest()
        return _corners.setdefault(key, ends)

    def _ends(self, name: str, bounds: str) -> Array:
        """Decoded bounds. Those of dates may take their units and calendar from the coordinate."""
        attrs = self.variables[name].attrs
        keys = ("units", "calendar") if attrs.get("bounds") == bounds else ("calendar",)
        return self.decoded(bounds, {key: attrs[key] for key in keys if key in attrs}).values

    def with_variable(self, name: str, variable: CfVariable) -> Group:
        return self._replace(variables={**self.variables, name: variable})


def _unpacked(codes: Array, attrs: dict[str, Any]) -> Array:
    """Decode numbers to the types that xarray gives, and take the attributes used from `attrs`."""
    fills = [fill for key in FILL_TAGS for fill in np.ravel(attrs.pop(key, ())) if fill == fill]
    is_missing = np.isin(codes, [fill for fill in fills if not isinstance(fill, str | bytes)])
    kind = {"true": "u", "false": "i"}.get(attrs.pop("_Unsigned", None))
    if kind and codes.dtype.kind != "f":
        codes = codes.view(f"{kind}{codes.itemsize}")
    packing = {
        key: np.ravel(attrs.pop(key))[0] for key in ("scale_factor", "add_offset") if key in attrs
    }
    values = codes
    if packing:
        is_single = all(number.dtype == "f4" for number in packing.values())
        is_wide = codes.dtype in ("i4", "u4")
        needs_digits = "add_offset" in packing and (is_wide or "scale_factor" not in packing)
        values = codes.astype("f4" if is_single and not needs_digits else "f8")
        values *= packing.get("scale_factor", 1)
        values += packing.get("add_offset", 0)
    if " since " in (units := str(attrs.get("units"))):
        dates = as_dates(values, is_missing, units, str(attrs.get("calendar", "standard")))
        if dates is not None:
            del attrs["units"]
            attrs.pop("calendar", None)
            return dates
    if attrs.get("dtype") == "bool":  # xarray's way to store those
        return values.astype(attrs.pop("dtype"))
    if not fills:
        return values
    return np.where(is_missing, np.nan, values.astype(np.result_type(values, "f4")))
