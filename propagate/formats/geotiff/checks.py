"""Test the DEFLATE tiles that GDAL is about to read against their checksums.

GDAL stops inflating a tile once it has enough bytes, and so passes most damage on as pixels.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from isal import igzip_lib

from propagate.errors import PropagateError
from propagate.formats import signatures
from propagate.formats.gdal.remote import file_named
from propagate.formats.geotiff.tiles import (
    TiffLayout,
    layout_of,
    open_tiff,
    stored_tiles,
    tile_name,
)
from propagate.numerics.arrays import Array
from propagate.storage.snapshot import File

Area = tuple[slice, slice]
"""Rows and columns."""

_PAGE_OF_A_FILE = re.compile(r"GTIFF_DIR:(\d+):(.*)")
_COARSEST_THAT_SERVES = 1.25
"""GDAL may take an overview that is this much coarser than what it is asked for."""
_INFLATED_AT_ONCE = 2**22


class _Image(NamedTuple):
    """A page's pixels or its mask, or an overview of either."""

    file: File
    size: tuple[int, int]
    is_mask: bool
    layout: TiffLayout | None
    is_checked: Array
    """For each tile, so that one which many windows touch is inflated once."""


def require_intact(
    name: str,
    token: str,
    bands: Sequence[int],
    area: Area,
    *,
    with_mask: bool = False,
    shrunk_by: float = 1,
) -> None:
    """Raise `OSError` for a damaged tile in an area of a TIFF. Any other file passes.

    `name` is GDAL's, and `token` stands for one opening. For an area that is shrunk, the overviews
    that GDAL may take are tested in place of the full image.
    """
    page = 0
    if match := _PAGE_OF_A_FILE.fullmatch(name):
        page, name = int(match[1]) - 1, match[2]
    if not (images := _images_in(name, token, page)):
        return
    size = images[0].size
    pixels = [image for image in images if not image.is_mask]
    if shrunk_by * _COARSEST_THAT_SERVES >= 2 and len(pixels) == 1:
        external = _images_in(name + signatures.OVERVIEWS, token)
        pixels += [image for image in external if not image.is_mask]
    for image in _serving(pixels, size, shrunk_by) if bands else ():
        _require_tiles(image, bands, area, size)
    if with_mask:
        internal = [image for image in images if image.is_mask]
        masks = internal or _images_in(name + signatures.MASK, token)
        for image in _serving(masks, size, shrunk_by):
            planes = range(1, len(image.is_checked) + 1)
            _require_tiles(image._replace(is_mask=True), planes, area, size)


def _images_in(name: str, token: str, page: int = 0) -> Sequence[_Image]:
    file = file_named(name)
    return () if file is None else _images_of(file, token, page)


@functools.lru_cache(maxsize=128)
def _images_of(file: File, token: str, page: int) -> Sequence[_Image]:
    """A page, and the masks and overviews that follow it."""
    images = []
    try:
        with open_tiff(file) as tiff:
            directory: Any
            for number, directory in enumerate(itertools.islice(tiff.pages, page, None)):
                if number and not (directory.is_mask or directory.is_reduced):
                    break
                layout = layout_of(directory, tiff.byteorder)
                is_checked = np.zeros(layout.lengths.shape if layout else 0, bool)
                size = directory.imagelength, directory.imagewidth
                images.append(_Image(file, size, directory.is_mask, layout, is_checked))
    except PropagateError:
        raise
    except Exception:  # whatever tifffile makes of an odd header, GDAL has the last word on it
        pass
    return images


def _serving(images: Sequence[_Image], size: tuple[int, int], shrunk_by: float) -> list[_Image]:
    """The coarsest image that is fine enough, and any that is only a little too coarse."""
    factors = [size[1] / image.size[1] for image in images]
    finest = max((factor for factor in factors if factor <= shrunk_by), default=1)
    coarsest = shrunk_by * _COARSEST_THAT_SERVES
    return [image for image, k in zip(images, factors, strict=True) if finest <= k <= coarsest]


def _require_tiles(image: _Image, bands: Sequence[int], area: Area, size: tuple[int, int]) -> None:
    if (layout := image.layout) is None or not layout.deflated:
        return
    rows, columns = (
        slice(math.floor(part.start * length / full), math.ceil(part.stop * length / full))
        for part, length, full in zip(area, image.size, size, strict=True)
    )
    touched = dict.fromkeys(layout.tiles_in(bands, rows, columns))
    tiles = [index for index in touched if layout.lengths[index] and not image.is_checked[index]]
    with stored_tiles(image.file, layout, tiles) as stored:
        for index in tiles:
            if not _inflates(stored(index), layout.tile_bytes):
                overview = "" if image.size == size else " of an overview"
                mask = " of the mask" if image.is_mask else ""
                raise OSError(f"{tile_name(index)}{mask}{overview} is corrupt")
            image.is_checked[index] = True


def _inflates(stored: bytes, most_bytes: int) -> bool:
    """Whether a stream ends, with the right checksum, within this many bytes."""
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        while most_bytes >= 0 and (piece := inflater.decompress(stored, _INFLATED_AT_ONCE)):
            stored, most_bytes = b"", most_bytes - len(piece)
            if inflater.eof:
                break
    except igzip_lib.IsalError:  # type: ignore[misc]
        return False
    return inflater.eof and most_bytes >= 0
