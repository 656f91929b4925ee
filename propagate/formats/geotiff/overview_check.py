"""See that a finished raster's overviews are whole. A viewer shows those, and not its pixels."""

from __future__ import annotations

import uuid

import numpy as np
import rasterio
from numpy.lib.stride_tricks import sliding_window_view
from rasterio.io import DatasetReader

from propagate.errors import PropagateError
from propagate.formats.gdal.errors import reading
from propagate.formats.gdal.remote import Visit
from propagate.formats.geotiff import checks as tiff_checks
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Window, windows
from propagate.storage.snapshot import Snapshot

_SIDE = 512
_ROUNDING = 1e-5


def require_whole_overviews(path: str, name: str, are_means: bool) -> None:
    """Raise unless each overview can be read, and if they `are_means`, fits the level under it."""
    visit, token = Visit(Snapshot()), uuid.uuid4().hex
    with reading(path, name), visit.watched(), visit.open(path) as full:
        finer = full
        for number in range(len(full.overviews(1))):
            level = rasterio.open(full.name, overview_level=number, sharing=False)
            factor = full.width / level.width
            for part in windows((level.count, *level.shape), (1, _SIDE, _SIDE)):
                rows, columns = (
                    slice(int(one.start * factor), int(one.stop * factor)) for one in part[1:]
                )
                tiff_checks.require_intact(
                    full.files[0], token, [part[0].stop], (rows, columns), shrunk_by=factor
                )
                values = _read(level, part)
                if are_means and not _could_be_means(values, part, level, finer):
                    raise PropagateError(
                        f"overview {number + 1} of {name} does not show its pixels. Make the "
                        "output again."
                    )
            finer = level


def _could_be_means(
    values: Array, part: Window, level: DatasetReader, finer: DatasetReader
) -> bool:
    """Whether each value lies between the least and the greatest of those under and around it."""
    starts, under, padding = [], [], []
    for along, size, fine_size in zip(part[1:], level.shape, finer.shape, strict=True):
        first, last = max(0, along.start - 1), min(size, along.stop + 1)
        edges = np.arange(first, last + 1) * fine_size // size
        starts.append(edges[:-1] - edges[0])
        under.append(slice(edges[0], edges[-1]))
        padding.append((first - along.start + 1, along.stop + 1 - last))
    pixels = _read(finer, (part[0], *under))

    def around(pick: np.ufunc) -> Array:
        blocks = pick.reduceat(pick.reduceat(pixels, starts[0], 0), starts[1], 1)
        found: Array = np.pad(blocks, padding, "edge")
        for axis in (0, 1):
            found = pick.reduce(np.moveaxis(sliding_window_view(found, 3, axis), -1, 0))
        return found

    low, high = around(np.fmin), around(np.fmax)
    with np.errstate(invalid="ignore", over="ignore"):
        slack = _ROUNDING * np.maximum(abs(low), abs(high))
        is_between = (low - slack <= values) & (values <= high + slack)
        may_be_nodata = ~np.isfinite(around(np.maximum) - around(np.minimum))
    return bool(np.where(np.isnan(values), may_be_nodata, is_between | np.isinf(slack)).all())


def _read(dataset: DatasetReader, part: Window) -> Array:
    area = tuple((int(along.start), int(along.stop)) for along in part[1:])
    values = dataset.read(part[0].stop, window=area, masked=True)
    return np.asarray(values.astype(float).filled(np.nan))
