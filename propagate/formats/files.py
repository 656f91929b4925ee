"""Open a file with the reader that suits it."""

import os
from dataclasses import replace

from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.field import Field
from propagate.formats.gdal.reader import open_gdal
from propagate.formats.signatures import is_store
from propagate.paths import is_local


def open_file(spec: FileSpec, direct: bool = True) -> Field:
    """Read the metadata, and no pixels. `direct=False` leaves all tiles to their library."""
    if is_local(spec.path) and not os.path.exists(spec.path):
        raise PropagateError(f"{spec.name}: no such file. Check the path and the working folder.")
    if spec.name.lower().endswith((".las", ".laz")):
        raise PropagateError(
            f"{spec.name} is a point cloud. `propagate grid` makes a raster of it."
        )
    if is_store(spec.path):
        from propagate.formats.cf.reader import open_store

        return open_store(spec, direct)
    return open_gdal(spec, direct)


def open_for_grid(spec: FileSpec) -> Field:
    """Open a file for its grid or its files alone, whatever may be wrong with its values."""
    return open_file(ignoring_values(spec).for_reading)


def ignoring_values(spec: FileSpec) -> FileSpec:
    """A spec whose keys replace all that the file says of its values, so that none is refused."""
    return replace(spec, scale=1.0, offset=0.0, nodata=(None,), valid=(0, 1), units="1", bits=None)
