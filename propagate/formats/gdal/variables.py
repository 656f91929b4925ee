"""What `var=` means in a file that GDAL reads: a subdataset, or an element of a GRIB file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from rasterio.io import DatasetReader

from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError, unknown
from propagate.numerics.arrays import Array


def subdataset(dataset: DatasetReader, spec: FileSpec) -> str:
    """GDAL's name for the subdataset that `var=` means: any part of it that no other has."""
    words = {path: _words(path) for path in dataset.subdatasets}
    every = [word for own in words.values() for word in own]
    names = {path: [word for word in own if every.count(word) == 1] for path, own in words.items()}
    for path, own in names.items():
        if spec.var in own:
            return str(path)
    choices = ", ".join(own[0] for own in names.values() if own)
    listed = f"Choose with var=: {choices}." if choices else "It has bands, not variables."
    is_unknown = spec.var and spec.var not in every
    problem = f"has no variable {spec.var!r}" if is_unknown else "holds several rasters"
    raise PropagateError(f"{spec.name} {problem}. {listed}")


def _words(path: str) -> list[str]:
    """The words that could name a subdataset: its last part, the other parts, and longer ends."""
    if path.startswith("GTIFF_DIR:"):
        return [path.split(":")[1]]
    parts = [part.strip('"/') for part in path.split(":")[2:] or path.split(":")[-1:]]
    ends = [":".join(parts[-count:]) for count in range(2, len(parts) + 1)]
    return list(dict.fromkeys([*parts[::-1], *ends, parts[-1].rpartition("/")[2]]))


def grib_bands(dataset: DatasetReader, spec: FileSpec) -> tuple[int, ...]:
    """The bands for `var=TMP`, or for `var=TMP:85000-ISBL` if TMP is on several levels."""
    names = {band: _grib_name(dataset, band) for band in dataset.indexes}
    wanted = (spec.var or "").lower()
    bands = [k for k, name in names.items() if wanted in (name.lower(), name.lower().split(":")[0])]
    if not bands:
        raise PropagateError(
            f"{spec.name}: {unknown('element', spec.var or '', grib_names(dataset))}"
        )
    if len(levels := dict.fromkeys(names[band] for band in bands)) > 1:
        raise PropagateError(
            f"{spec.name} has {spec.var} on several levels. Choose with var=: {', '.join(levels)}."
        )
    return tuple(bands)


def grib_names(dataset: DatasetReader) -> list[str]:
    """The choices for `var=`: each element, with its level if it has several."""
    names = list(dict.fromkeys(_grib_name(dataset, band) for band in dataset.indexes))
    elements = [name.split(":")[0] for name in names]
    return [e if elements.count(e) == 1 else name for e, name in zip(elements, names, strict=True)]


def _grib_name(dataset: DatasetReader, band: int) -> str:
    tags = dataset.tags(band)
    return f"{tags.get('GRIB_ELEMENT')}:{tags.get('GRIB_SHORT_NAME')}"


def grib_dates(dataset: DatasetReader, bands: Sequence[int]) -> Array:
    """The times at which the fields are valid."""
    found = [re.search(r"-?\d+", dataset.tags(band).get("GRIB_VALID_TIME", "")) for band in bands]
    seconds = [int(one[0]) if one else None for one in found]
    return np.array(seconds, "datetime64[s]").astype("datetime64[ns]")
