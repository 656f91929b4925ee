"""A Zarr store's groups and arrays, with what xarray does not say of them."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing  # as xarray's guide for back ends has it

from propagate.raster.array import Array
from propagate.raster.frame import raster_dims
from propagate.sources.band_metadata import BandMetadata
from propagate.sources.signatures import is_zarr
from propagate.sources.spec import FileSpec
from propagate.sources.undecoded import open_undecoded
from propagate.sources.zarr_chunks import ZarrVariable


@dataclass(frozen=True)
class ZarrStore:
    path: str

    def access(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _node(self, name: str = "") -> Any:
        import zarr

        return zarr.open(os.path.join(self.path, name), mode="r")

    @property
    def is_one_array(self) -> bool:
        return hasattr(self._node(), "shape")

    def in_its_group(self) -> tuple[ZarrStore, str] | None:
        """If the path leads to an array within a group, which has its coordinates."""
        folder, name = os.path.split(os.path.normpath(self.path))
        if self.is_one_array and is_zarr(folder) and _dimension_names(self._node()):
            return ZarrStore(folder), name
        return None

    def groups(self) -> list[str]:
        found = [""]
        for group in [] if self.is_one_array else found:  # which grows meanwhile
            for name in sorted(os.listdir(os.path.join(self.path, group))):
                inner = f"{group}/{name}".strip("/")
                if is_zarr(os.path.join(self.path, inner)) and not hasattr(
                    self._node(inner), "shape"
                ):
                    found.append(inner)
        return found

    def open_raw(self, group: str) -> xr.Dataset:
        """Lazily, and with nothing decoded."""
        node = self._node(group)
        if hasattr(node, "shape"):
            return xr.Dataset({"values": _as_variable(node)})
        try:
            engine = xr.backends.ZarrBackendEntrypoint
            return open_undecoded(self.path, engine, group=group or None, consolidated=False)
        except KeyError:  # some array has no names for its dimensions
            arrays = {name: _as_variable(one) for name, one in node.arrays()}
            return xr.Dataset(_without_clashes(arrays), attrs=dict(node.attrs))

    def folder_of(self, variable: str) -> str:
        return self.path if self.is_one_array else os.path.join(self.path, variable)

    def chunks_of(self, variable: str) -> ZarrVariable | None:
        node = self._node("" if self.is_one_array else variable)
        return ZarrVariable.of(node, self.folder_of(variable))

    def with_fill_value(self, band: BandMetadata, variable: str, spec: FileSpec) -> BandMetadata:
        """Chunks that were never written hold it. Libraries default to 0, which is data too."""
        node = self._node("" if self.is_one_array else variable)
        if node.fill_value is None or "_FillValue" in node.attrs or band.dtype.kind == "b":
            return band
        fill, is_format_2 = np.asarray(node.fill_value).item(), node.metadata.zarr_format == 2
        if fill == 0 and not is_format_2:
            return band
        if "_FillValue" not in band.tags:
            band = replace(band, more_nodata=((fill, "Zarr's fill value"),))
        if fill != 0 or spec.nodata or 0 in (band.number("nodata"), band.number("missing_value")):
            return band
        return band.saying(
            "has the fill value 0, which was taken as nodata, as xarray does. If its zeros are "
            "data, add nodata=none; if not, nodata=0."
        )


def _dimension_names(array: Any) -> tuple[str, ...]:
    names = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    return tuple(names) if names and all(names) else ()


def _as_variable(array: Any) -> xr.Variable:
    dims = _dimension_names(array) or raster_dims(array.ndim)
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    encoding = {"preferred_chunks": dict(zip(dims, array.chunks, strict=True))}
    return xr.Variable(dims, indexing.LazilyIndexedArray(_LazyArray(array)), attrs, encoding)


def _without_clashes(variables: dict[str, xr.Variable]) -> dict[str, xr.Variable]:
    """Arrays of other shapes get dimensions of their own. The largest keep the usual names."""
    sizes: dict[object, int] = {}
    found = {}
    for name, one in sorted(variables.items(), key=lambda item: -item[1].size):
        if one.ndim == 1 and name in sizes:
            one.dims = (name,)
        elif any(sizes.get(dim, size) != size for dim, size in one.sizes.items()):
            one.dims = tuple(f"{name}_{dim}" for dim in one.dims)
        sizes |= one.sizes
        found[name] = one
    return found


class _LazyArray(xr.backends.BackendArray):
    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Array:
        support = indexing.IndexingSupport.BASIC
        found = indexing.explicit_indexing_adapter(
            key, self.shape, support, self._array.__getitem__
        )
        return np.asarray(found)
