"""Choose the writer for a target, and take an output from its first chunk to its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from propagate.engine.run import Destination
from propagate.engine.task import Delivery, Encoder, Payload
from propagate.output.convert import ConvertingWriter
from propagate.output.creation_options import gtiff_defaults, try_options
from propagate.output.draft import Draft, drafted, writing
from propagate.output.formats import STORES
from propagate.output.geotiff import GeoTiffWriter, grid_for_gdal
from propagate.output.target import Target
from propagate.output.variable import Variable
from propagate.raster.array import Array
from propagate.raster.window import Window


class Writer(Protocol):
    @property
    def encoder(self) -> Encoder:
        """Runs in the chunk's task, perhaps on another machine."""

    def write(self, payload: Payload) -> None:
        """Store what the encoder made."""

    def finish(self, tags: Mapping[str, str]) -> None:
        """Complete the file, and make sure that it reads back."""

    def close(self) -> None: ...


def require_storable(target: Target, variable: Variable) -> None:
    """Find out before the work whether the format can hold the result, with these options."""
    if target.format not in STORES:
        grid_for_gdal(variable.frame, target.name)
        try_options(target, variable)


@dataclass(frozen=True)
class Output:
    """A draft and its writer, whose failures are reported under the output's own name."""

    target: Target
    variable: Variable
    draft: Draft
    writer: Writer

    @property
    def destination(self) -> Destination:
        encoder = self.writer.encoder
        if self.variable.dtype == "float32":
            encoder = partial(_as_float32, encoder)
        return Destination(Delivery(self.variable.packing, encoder), self.write)

    def write(self, payload: Payload) -> None:
        with writing(self.target.name):
            self.writer.write(payload)

    def finish(self, tags: Mapping[str, str]) -> None:
        with writing(self.target.name):
            self.writer.finish(tags)
            self.draft.sync()

    def publish(self) -> None:
        with writing(self.target.name):
            self.draft.publish(self.target.overwrite)


@contextmanager
def open_output(target: Target, variable: Variable, threads: int) -> Iterator[Output]:
    """Whatever has not been published by the end is removed."""
    with drafted(target.path) as draft:
        with writing(target.name):
            writer = _writer(draft, variable, target, threads)
        try:
            yield Output(target, variable, draft, writer)
        finally:
            writer.close()


def _writer(draft: Draft, variable: Variable, target: Target, threads: int) -> Writer:
    # These two need xarray, which a command on GeoTIFFs does not import.
    if target.format == "Zarr":
        from propagate.output.zarr import ZarrWriter

        return ZarrWriter(draft.path, variable)
    if target.format == "netCDF":
        from propagate.output.netcdf import NetcdfWriter

        return NetcdfWriter(draft.path, variable)
    options = {name: value.upper() for name, value in target.creation_options.items()}
    options.pop("NUM_THREADS", None)
    bigtiff = options.pop("BIGTIFF", "IF_SAFER")
    are_defaults = options.items() <= gtiff_defaults(variable).items()
    if target.format == "GTiff" and are_defaults and bigtiff in ("YES", "IF_SAFER", "IF_NEEDED"):
        return GeoTiffWriter(draft.path, variable, bigtiff == "YES")
    return ConvertingWriter(draft, variable, target, threads)


def _as_float32(encoder: Encoder, array: Array, window: Window) -> Payload:
    """The reference back end gives float64, whatever is to be stored."""
    with np.errstate(over="ignore"):
        return encoder(array.astype(np.float32, copy=False), window)
