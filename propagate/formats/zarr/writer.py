"""Write Zarr's format 2, which GDAL and older readers understand too.

Zarr makes the metadata and the coordinates in memory, and the tasks compress the chunks. Only this
writer touches the disk: Zarr's own threads would go on writing after a run has been stopped.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from propagate.errors import optional_module
from propagate.formats.cf.writing import (
    Arrivals,
    CfLayout,
    CompressedChunks,
    encoders_for,
    for_json,
    storing_coordinates,
)
from propagate.formats.variable import Contents, Tags
from propagate.numerics.arrays import Array

_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}


class ZarrWriter:
    def __init__(self, path: str, contents: Contents) -> None:
        self._zarr = optional_module("zarr", "zarr", "writing Zarr")
        self._path, self._layout = path, (layout := CfLayout.of(contents))
        self.encoders = encoders_for(layout.variables, _compressed)
        self._arrivals = Arrivals(layout.variables)
        self._small_files: dict[str, Any] = {}
        self._store = self._zarr.storage.MemoryStore(self._small_files)
        self._group = self._zarr.create_group(
            self._store, zarr_format=2, attributes=for_json(layout.coordinates.attrs)
        )
        with storing_coordinates():
            for name, coord in layout.coordinates.variables.items():
                self._group.create_array(
                    name,
                    data=coord.values,
                    fill_value=None,
                    attributes=for_json(coord.attrs) | {"_ARRAY_DIMENSIONS": list(coord.dims)},
                    config={"write_empty_chunks": True},
                )
        for variable in layout.variables:
            frame = variable.frame
            attributes = for_json(variable.attrs) | {"_ARRAY_DIMENSIONS": list(frame.dims)}
            if frame.grid and frame.grid.crs:
                attributes["_CRS"] = {"wkt": frame.grid.crs}  # where GDAL looks
            self._group.create_array(
                variable.name,
                shape=frame.shape,
                dtype=variable.dtype,
                chunks=variable.tile,
                compressors=_COMPRESSOR,
                filters=None,
                order="C",
                fill_value=variable.nodata,
                attributes=attributes,
            )
            os.makedirs(os.path.join(path, variable.name))

    def write(self, chunks: CompressedChunks) -> None:
        name = self._layout.variables[chunks.variable_number].name
        for index, data in chunks.data.items():
            self._put(f"{name}/{'.'.join(map(str, index or (0,)))}", data)
        self._arrivals.note(chunks)

    def _put(self, key: str, data: bytes) -> None:
        with open(os.path.join(self._path, key), "wb") as file:
            file.write(data)

    def finish(self, tags: Sequence[Tags]) -> None:
        self._arrivals.require_all()
        for name, of_variable in self._layout.tags_by_variable(tags).items():
            (self._group[name] if name else self._group).attrs.update(of_variable)
        self._zarr.consolidate_metadata(self._store, zarr_format=2)
        for key, buffer in self._small_files.items():
            os.makedirs(os.path.dirname(os.path.join(self._path, key)), exist_ok=True)
            self._put(key, buffer.to_bytes())
        stored = self._zarr.open_group(self._path, mode="r", zarr_format=2)
        self._arrivals.read_back(lambda name, window: stored[name][window])

    def close(self) -> None:
        """No file stays open."""


def _compressed(chunk: Array) -> bytes:
    import numcodecs

    return bytes(numcodecs.get_codec(dict(_COMPRESSOR)).encode(np.ascontiguousarray(chunk)))
