"""Choose the writer for a target, and take an output from its first chunk to a finished draft."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from propagate.engine.run import Destination
from propagate.engine.task import Delivery, Encoder, Payload
from propagate.errors import PropagateError
from propagate.formats.creation_options import COG_DEFAULTS, gtiff_defaults, try_options
from propagate.formats.target import Target
from propagate.formats.variable import Contents, Tags
from propagate.numerics.arrays import Array
from propagate.parameters import STORES, TABLES
from propagate.raster.frame import COLUMN
from propagate.raster.indexing import Window
from propagate.storage.disk import writing
from propagate.storage.draft import Draft, drafted


class Writer(Protocol):
    @property
    def encoders(self) -> Sequence[Encoder]:
        """One for each variable. They run in the chunks' tasks, perhaps on another machine."""

    def write(self, payload: Payload) -> None:
        """Store what an encoder made."""

    def finish(self, tags: Sequence[Tags]) -> None:
        """Complete the file, and make sure that it reads back."""

    def close(self) -> None:
        """After this, none of its threads runs."""


def require_storable(target: Target, contents: Contents) -> None:
    """Find out before the work whether the format can hold the results, with these options."""
    variable, *others = contents.variables
    if target.format in TABLES:
        from propagate.formats.table.writer import rows_of

        rows_of(contents, target.format)
    elif target.format not in STORES:
        from propagate.formats.geotiff.writer import grid_for_gdal

        if others:
            raise PropagateError("several statistics go into a .nc, a .zarr, a .csv or a .parquet.")
        if any(COLUMN in coord.attrs for coord in variable.frame.coords.values()):
            raise PropagateError(f"{target.name}: a table is no map. Write .csv, .parquet or .nc.")
        grid_for_gdal(variable.frame, target.name)
        try_options(target, variable)


@dataclass(frozen=True)
class Output:
    """A draft and its writer, whose failures are reported under the output's own name."""

    target: Target
    contents: Contents
    draft: Draft
    writer: Writer

    def destination(self, number: int, backend: str) -> Destination:
        """Where the engine delivers the variable with this number."""
        variable, encoder = self.contents.variables[number], self.writer.encoders[number]
        if variable.dtype == "float32" and backend == "reference":
            encoder = partial(_as_float32, encoder)
        return Destination(Delivery(variable.packing, encoder), self.write)

    def write(self, payload: Payload) -> None:
        with writing(self.target.name):
            self.writer.write(payload)

    def finish(self, tags: Sequence[Tags]) -> None:
        with writing(self.target.name):
            self.writer.finish(tags)
            self.draft.sync()


@contextmanager
def open_output(target: Target, contents: Contents, threads: int) -> Iterator[Output]:
    """Begin a draft and its writer. Whatever has not been published by the end is removed."""
    with drafted(target.path) as draft:
        with writing(target.name):
            writer = _writer_for(draft, contents, target, threads)
        with closing(writer):
            yield Output(target, contents, draft, writer)


def _writer_for(draft: Draft, contents: Contents, target: Target, threads: int) -> Writer:
    """One of our own writers, unless the format or a creation option needs GDAL's.

    Each is imported only when it is needed.
    """
    if target.format == "Zarr":
        from propagate.formats.zarr.writer import ZarrWriter

        return ZarrWriter(draft.path, contents)
    if target.format == "netCDF":
        from propagate.formats.netcdf.writer import NetcdfWriter

        return NetcdfWriter(draft.path, contents)
    if target.format in TABLES:
        from propagate.formats.table.writer import TableWriter

        return TableWriter(draft.path, contents, target.format)
    (variable,) = contents.variables
    options = {name: value.upper() for name, value in target.creation_options.items()}
    options.pop("NUM_THREADS", None)
    bigtiff = options.pop("BIGTIFF", "IF_SAFER")
    if bigtiff in ("YES", "IF_SAFER", "IF_NEEDED"):
        if target.format == "GTiff" and options.items() <= gtiff_defaults(variable).items():
            from propagate.formats.geotiff.writer import GeoTiffWriter

            return GeoTiffWriter(draft.path, variable, bigtiff == "YES")
        takes_means = target.format == "COG" and not variable.is_categorical
        if takes_means and options.items() <= COG_DEFAULTS.items():
            from propagate.formats.geotiff.cog import CogWriter

            return CogWriter(draft, variable, bigtiff == "YES", threads)
    from propagate.formats.gdal.writer import ConvertingWriter

    return ConvertingWriter(draft, variable, target, threads)


def _as_float32(encoder: Encoder, array: Array, window: Window) -> Payload:
    """Encode as float32. The reference back end gives float64, whatever is to be stored."""
    with np.errstate(over="ignore"):
        return encoder(array.astype(np.float32, copy=False), window)
