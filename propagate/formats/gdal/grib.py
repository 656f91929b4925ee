"""A GRIB's elements, their dates, and where its points lie.

The grid is read from the file's own definitions. GDAL takes Gaussian latitudes for even ones,
believes a stated increment over the last point, and puts every message on the grid of the first.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np
from rasterio.io import DatasetReader

from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError, unknown
from propagate.numerics.arrays import Array
from propagate.raster.frame import GRID_MAPPING, Coordinate, Frame
from propagate.raster.grid import Grid
from propagate.storage.snapshot import File, open_binary

_KINDS = {
    1: {0: "regular", 4: "Gaussian", 50: "spherical harmonics"},
    2: {0: "regular", 40: "Gaussian", 50: "spherical harmonics", 101: "unstructured"},
}
"""By edition and code. Any other grid is a projection's, and is left to GDAL."""
_UNIT_SECONDS = {0: 60, 1: 3600, 2: 86_400, 10: 10_800, 11: 21_600, 12: 43_200, 254: 1}
_OF_A_RANGE = (2, 3, 4)
"""In the first edition: valid over a range of time, a mean over it, and an accumulation."""
_TIME_TAGS = ("GRIB_VALID_TIME", "GRIB_REF_TIME", "GRIB_FORECAST_SECONDS")
_HEAD_BYTES = 4096
_SLACK = 0.05
"""In pixels. An increment with few digits leaves the last point this far off."""


class Definition(NamedTuple):
    """One message's grid. The corners are the latitude and longitude of a point, in degrees."""

    kind: str
    octets: bytes
    """The bytes of the definition that are equal in messages on one grid."""
    first: tuple[float, float] = (0, 0)
    last: tuple[float, float] = (0, 0)
    parallels: int = 0
    """Of a Gaussian grid, those between a pole and the equator."""
    runs_westwards: bool = False
    seconds: int = 0
    """In the first edition, how long a mean or an accumulation has run."""


def definitions_in(file: File | None, name: str) -> list[Definition]:
    """The grid definition of each message. Raises if the first has no rows and columns."""
    if file is None:
        return []
    with open_binary(file) as opened:
        definitions = list(_definitions(opened))
    if definitions and (kind := definitions[0].kind) not in ("", "regular", "Gaussian"):
        raise PropagateError(
            f"{name} is a GRIB whose grid is {kind}, and so has no rows and columns. "
            "Ask its provider for a regular grid, or make one, as with `cdo setgridtype,regular` "
            "from a reduced grid, `cdo sp2gp` from harmonics, or `cdo remapcon` from any other."
        )
    return definitions


def _definitions(file: BinaryIO) -> Iterator[Definition]:
    start = 0
    while True:
        file.seek(start)
        if (skipped := file.read(_HEAD_BYTES).find(b"GRIB")) < 0:
            return
        file.seek(start := start + skipped)
        head = file.read(16).ljust(16, b"\0")
        if head[7] == 1:
            length, has_grid = int.from_bytes(head[4:7]), head[15] & 0x80
            unit, first, last, meaning = file.read(13).ljust(13, b"\0")[9:]
            seconds = (last - first) * _UNIT_SECONDS.get(unit, 0) if meaning in _OF_A_RANGE else 0
            file.seek(start + 8 + int.from_bytes(head[8:11]))
            definition = _of_edition_1(file.read(32)) if has_grid else Definition("", head[14:15])
            yield definition._replace(seconds=seconds)
        elif head[7] == 2:
            length = int.from_bytes(head[8:16])
            while len(section := file.read(5)) == 5 and section[4] < 3:
                file.seek(max(0, int.from_bytes(section[:4]) - 5), 1)
            yield _of_edition_2(section + file.read(min(int.from_bytes(section[:4]), 72) - 5))
        else:
            return
        start += max(length, 16)


def _signed(octets: bytes) -> int:
    """An integer as GRIB stores it: a sign bit, and then the magnitude."""
    sign, size = divmod(int.from_bytes(octets), 1 << (8 * len(octets) - 1))
    return -size if sign else size


def _kind(edition: int, code: int, columns: bytes) -> str:
    kind = _KINDS[edition].get(code, "")
    is_reduced = kind in ("regular", "Gaussian") and set(columns) == {0xFF}
    return f"reduced {kind.replace('regular', 'latitude-longitude')}" if is_reduced else kind


def _of_edition_1(octets: bytes) -> Definition:
    octets = octets.ljust(32, b"\0")
    lat1, lon1, lat2, lon2 = (_signed(octets[at : at + 3]) / 1e3 for at in (10, 13, 17, 20))
    kind, parallels = _kind(1, octets[5], octets[6:8]), int.from_bytes(octets[25:27])
    identifying = octets[5:16] + octets[17:23]
    return Definition(kind, identifying, (lat1, lon1), (lat2, lon2), parallels, octets[27] >= 0x80)


def _of_edition_2(octets: bytes) -> Definition:
    octets = octets.ljust(72, b"\0")
    angle, parts = (int.from_bytes(octets[at : at + 4]) % (2**32 - 1) for at in (38, 42))
    unit = angle / parts if angle and parts else 1e-6
    lat1, lon1, lat2, lon2 = (_signed(octets[at : at + 4]) * unit for at in (46, 50, 55, 59))
    kind = _kind(2, int.from_bytes(octets[12:14]), octets[30:34])
    identifying = (
        octets[30:38] + octets[46:54] + octets[55:63] if kind else octets[12:14] + octets[30:46]
    )
    parallels = int.from_bytes(octets[67:71])
    return Definition(kind, identifying, (lat1, lon1), (lat2, lon2), parallels, octets[71] >= 0x80)


def bands_of(dataset: DatasetReader, spec: FileSpec) -> tuple[int, ...]:
    """The bands for `var=TMP`, or for `var=TMP:85000-ISBL` if TMP is on several levels."""
    if spec.var is None:
        return tuple(dataset.indexes)
    names = {band: _element_and_level(dataset, band) for band in dataset.indexes}
    wanted = spec.var.lower()
    bands = [k for k, name in names.items() if wanted in (name.lower(), name.lower().split(":")[0])]
    if not bands:
        raise PropagateError(f"{spec.name}: {unknown('element', spec.var, element_names(dataset))}")
    if len(levels := dict.fromkeys(names[band] for band in bands)) > 1:
        raise PropagateError(
            f"{spec.name} has {spec.var} on several levels. Choose with var=: {', '.join(levels)}."
        )
    return tuple(bands)


def element_names(dataset: DatasetReader) -> list[str]:
    """The choices for `var=`: each element, with its level if it has several."""
    names = list(dict.fromkeys(_element_and_level(dataset, band) for band in dataset.indexes))
    elements = [name.split(":")[0] for name in names]
    return [e if elements.count(e) == 1 else name for e, name in zip(elements, names, strict=True)]


def _element_and_level(dataset: DatasetReader, band: int) -> str:
    tags = dataset.tags(band)
    return f"{tags.get('GRIB_ELEMENT')}:{tags.get('GRIB_SHORT_NAME')}"


def dated_and_placed(
    frame: Frame,
    dataset: DatasetReader,
    definitions: Sequence[Definition],
    bands: Sequence[int],
    spec: FileSpec,
) -> Frame:
    """GDAL's frame of some bands, with their dates, and on the grid that the file defines."""
    times = _times(dataset, bands, [definition.seconds for definition in definitions])
    frame = _dated(frame, times, is_one_element=spec.var is not None)
    return _placed(frame, definitions, bands, dataset.count, spec.name)


def _times(dataset: DatasetReader, bands: Sequence[int], ranges: Sequence[int]) -> Array:
    """For each field, the time at which it begins, and that at which it ends and is valid.

    `ranges` has each message's length in seconds, where GDAL does not give it.
    """

    def times_of(band: int) -> list[int | None]:
        tags = dataset.tags(band)
        numbers = (re.search(r"-?\d+", tags.get(tag, "")) for tag in _TIME_TAGS)
        valid, run, lead = (int(number[0]) if number else None for number in numbers)
        if valid is None or run is None or lead is None:
            return [valid, valid]
        if "GRIB_PDS_PDTN" in tags:
            return [min(valid, run + lead), valid]
        return [valid - (ranges[band - 1] if len(ranges) == dataset.count else 0), valid]

    return np.array(list(map(times_of, bands)), "datetime64[s]").astype("datetime64[ns]")


def _dated(frame: Frame, times: Array, is_one_element: bool) -> Frame:
    """An element's bands with one date each become a time axis. Any others stay bands."""
    dates, bounds = times[:, 1], times if (times[:, 0] < times[:, 1]).any() else None
    each = Coordinate(("band",), dates, bounds=bounds)
    has_one_span = bounds is not None and len(np.unique(bounds[:, 0])) == 1
    only = Coordinate((), dates[:1].reshape(()), bounds=times[0] if has_one_span else None)
    if not is_one_element:
        distinct = np.unique(dates)
        if np.isnat(dates).any() or len(distinct) not in (1, len(dates)):
            return frame
        return replace(frame, coords={**frame.coords, "time": each if len(distinct) > 1 else only})
    if "band" not in frame.dims:
        return replace(frame, coords={"time": only})
    if len(set(dates.tolist())) < len(dates):
        return replace(frame, coords={**frame.coords, "time": each})
    return replace(frame, coords={"band": each}).renamed({"band": "time"})


def _placed(
    frame: Frame, definitions: Sequence[Definition], bands: Sequence[int], count: int, name: str
) -> Frame:
    """The frame of some of a GRIB's `count` bands, from the one that GDAL gives them."""
    if not definitions or frame.grid is None:
        return frame
    first = definitions[0]
    is_one_each = len(definitions) == count  # else some messages hold several fields
    used = [definitions[k - 1] for k in bands] if is_one_each else definitions[: max(bands)]
    if any(not _is_same_grid(definition, first) for definition in used):
        raise PropagateError(
            f"{name} has messages on several grids, and only those on the first one's can be read. "
            "Choose among those with var= or band=, or split the file, as with grib_copy."
        )
    if not first.kind or not frame.grid.is_rectilinear:
        return frame
    grid = _up_to_last_point(frame.grid, first, name)
    if first.kind == "regular":
        return replace(frame, grid=grid)
    import pyproj

    latitudes = _gaussian_rows(first, grid.height, name)
    attrs = {"units": "degrees_north", "long_name": "Gaussian latitude"}
    coords = {
        "y": Coordinate(("y",), latitudes, attrs),
        "x": Coordinate(("x",), grid.centres(1)[0], {"units": "degrees_east"}),
    }
    mapping = pyproj.CRS(grid.crs).to_cf() | {"crs_wkt": grid.crs}
    coords[GRID_MAPPING] = Coordinate((), np.array(0), mapping, binding=False)
    return Frame(frame.sizes, {**frame.coords, **coords})


def _is_same_grid(a: Definition, b: Definition) -> bool:
    """Compared by their bytes, or by their corners if they are of different editions."""
    apart = (np.subtract([a.first, a.last], [b.first, b.last]) + 180) % 360 - 180
    mixes_editions = len(a.octets) != len(b.octets) and a.kind == b.kind
    return a.octets == b.octets or bool(mixes_editions and abs(apart).max() < 2e-3)


def _up_to_last_point(grid: Grid, definition: Definition, name: str) -> Grid:
    """GDAL's grid, with its steps corrected to lead from the first point to the last."""
    a, _, c, _, e, f = tuple(grid.affine)[:6]
    west, east = definition.first[1], definition.last[1]
    if definition.runs_westwards:
        west, east = east, west
    south, north = sorted((definition.first[0], definition.last[0]))
    if definition.runs_westwards and abs((c + a / 2 - east + 180) % 360 - 180) < _SLACK * a:
        c -= (east - west) % 360  # GDAL turns the rows round, and still begins at the first point
    if grid.width > 1:
        step = ((east - west) % 360 or 360) / (grid.width - 1)
        if abs(step - a) * grid.width > _SLACK * step:
            if abs((c + a / 2 - west + 180) % 360 - 180) > _SLACK * step:  # its columns were moved
                raise PropagateError(
                    f"{name} states an increment of {a:g}°, but its first and last points give "
                    f"{step:g}°. Correct it, as with grib_set."
                )
            a, c = step, c + (a - step) / 2
        # Where GDAL moves the western half of a globe to the front, it begins at -180 regardless.
        shift = (west - c - a / 2) % step
        c += shift if _SLACK * step < shift < (1 - _SLACK) * step else 0
    if grid.height > 1 and north > south:
        step = (north - south) / (grid.height - 1)
        if max(abs(step + e) * grid.height, abs(f + e / 2 - north)) > _SLACK * step:
            e, f = -step, north + step / 2
    return replace(grid, transform=(a, 0.0, c, 0.0, e, f))


def _gaussian_rows(definition: Definition, height: int, name: str) -> Array:
    """The latitudes from north to south, as GDAL orders the rows."""
    south, north = sorted((definition.first[0], definition.last[0]))
    latitudes = _gaussian_latitudes(2 * min(definition.parallels, 2**13))
    rows = latitudes[(latitudes <= north + 0.01) & (latitudes >= south - 0.01)]
    if len(rows) != height:
        raise PropagateError(
            f"{name} has {height} rows, but the Gaussian grid N{definition.parallels} has "
            f"{len(rows)} between its first and last points. Its grid definition is wrong."
        )
    return rows


def _gaussian_latitudes(count: int) -> Array:
    """Where the Legendre polynomial of the latitude's sine is 0, by Newton's method."""
    sines = np.cos(np.pi * (np.arange(count) + 0.75) / (count + 0.5))
    for _ in range(4):
        before, value = np.ones(count), sines
        for degree in range(2, count + 1):
            following = ((2 * degree - 1) * sines * value - (degree - 1) * before) / degree
            before, value = value, following
        sines = sines - value * (sines**2 - 1) / (count * (sines * value - before))
    return np.asarray(np.degrees(np.arcsin(sines)))
