"""The small files that GDAL keeps beside a raster."""

import os
from xml.etree import ElementTree

from propagate.paths import split_query

PAM = ".aux.xml"
"""GDAL's "persistent auxiliary metadata": georeferencing and scales, but also statistics."""
OVERVIEWS = ".ovr"
MASK = ".msk"

_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".wld")
_BEARS_ON_PIXELS = {"SRS", "GeoTransform", "GCPList", "NoDataValue", "Scale", "Offset", "UnitType"}


def is_pam(path: str) -> bool:
    return path.endswith(PAM)


def is_tiff(path: str) -> bool:
    return split_query(path)[0].lower().endswith((".tif", ".tiff"))


def beside_tiff(path: str) -> list[str]:
    """A TIFF's masks, overviews and world files, found without the cost of opening it."""
    stem = os.path.splitext(path)[0]
    parts = [(path, MASK), (path, OVERVIEWS), *((stem, suffix) for suffix in _WORLD_FILES)]
    names = [start + spelt for start, suffix in parts for spelt in (suffix, suffix.upper())]
    return [name for name in names if os.path.exists(name)]


def of_remote_tiff(address: str) -> list[str]:
    """The sidecars that can bear on a TIFF with its own georeferencing. They may not exist."""
    bare, query = split_query(address)
    names = [bare + suffix for suffix in (PAM, MASK, MASK.upper(), OVERVIEWS)]
    return [name + query for name in (*names, os.path.splitext(bare)[0] + ".aux")]


def pam_statements(path: str) -> list[str]:
    """What a PAM file says of values and positions. A viewer's statistics are not among that."""
    try:
        dataset = ElementTree.parse(path).getroot()
    except ElementTree.ParseError:  # GDAL ignores such a file too
        return []
    return [
        f"{parent.get('band', '')} {ElementTree.tostring(child, 'unicode').strip()}"
        for parent in dataset.iter()
        for child in parent
        if child.tag in _BEARS_ON_PIXELS
    ]
