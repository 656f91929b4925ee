"""Read the tags of a finished output."""

import os

import rasterio

from propagate.errors import PropagateError
from propagate.provenance import recipe
from propagate.sources.files import is_store
from propagate.sources.gdal_errors import reading


def read_tags(path: str) -> dict[str, str]:
    if is_store(path):
        from propagate.sources.stores import read_attributes

        return {name.lower(): value for name, value in read_attributes(path).items()}
    with reading(path, path), rasterio.open(path) as dataset:
        return {name.lower(): value for name, value in dataset.tags().items()}


def written_by(path: str, job: str) -> bool:
    """Whether this output came from the job file at that path."""
    try:
        mark = recipe.loads(read_tags(path).get(recipe.TAG), path).get("job")
    except PropagateError:
        return False
    return bool(mark == recipe.relative(job, os.path.dirname(path)))
