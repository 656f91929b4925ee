"""Open a NetCDF file or a Zarr store as one kind of thing, and look up metadata in it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from propagate.errors import PropagateError, optional_module
from propagate.formats.netcdf.file import NetcdfFile, netcdf_at
from propagate.formats.signatures import is_remote_zarr
from propagate.formats.zarr.store import ZarrStore
from propagate.paths import display_name, is_address

Container = NetcdfFile | ZarrStore


@contextmanager
def reading_store(name: str) -> Iterator[None]:
    """Report any library's error within the block as one of ours, which names the store."""
    try:
        yield
    except PropagateError:
        raise
    except (KeyError, TypeError, NotImplementedError) as error:  # of metadata that has been read
        raise PropagateError(f"cannot make sense of {name}: {error}") from error
    except Exception as error:  # each codec and storage library has errors of its own
        raise PropagateError(
            f"cannot read {name}: {error}. It may be truncated or damaged."
        ) from error


def container_at(path: str, name: str) -> Container:
    is_zarr = is_remote_zarr(path) if is_address(path) else os.path.isdir(path)
    if is_zarr:
        optional_module("zarr", "zarr", f"reading {name}")
        return ZarrStore.at(path)
    optional_module("netCDF4", "netcdf", f"reading {name}")
    with reading_store(name):
        return netcdf_at(path)


@contextmanager
def opened_store(path: str) -> Iterator[Container]:
    container = container_at(path, display_name(path))
    with reading_store(path), container.access():
        yield container


def read_attributes(path: str) -> dict[str, str]:
    """A store's global attributes, as text."""
    with opened_store(path) as container:
        return {str(name): str(value) for name, value in container.open_group("").attrs.items()}


def read_variable_attributes(path: str) -> dict[str, dict[str, str]]:
    """The attributes of each variable outside any group, as text."""
    with opened_store(path) as container:
        return {
            str(name): {str(key): str(value) for key, value in variable.attrs.items()}
            for name, variable in container.open_group("").variables.items()
        }
