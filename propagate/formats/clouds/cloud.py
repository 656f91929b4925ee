"""Files of points as one cloud, with the place of every block of them.

Opening reads all the points once, because a header's bounds can be wrong and it counts no classes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from propagate import patterns
from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError
from propagate.formats.clouds.las import LasFile, Reading, Records, Run, scan_angles
from propagate.formats.field import Origin
from propagate.formats.identity import Files, Identity
from propagate.numerics.arrays import Array
from propagate.paths import display_name, real_path
from propagate.raster.crs import crs_name, same_crs

NOISE = 7, 18
"""LAS's classes for low and high noise."""
TICKS = 1e6
"""The ticks in a unit of the map, and in a metre of height. Positions are rounded to whole ones."""
_SQUARE = 512 * TICKS
"""The side of the squares by which a very wide block says where its points are."""
_FARTHEST = 1e9 * TICKS


class PointBlock(NamedTuple):
    """A run of a file's points, with where they lie."""

    file: LasFile
    run: Run
    low: tuple[float, ...]
    high: tuple[float, ...]
    """The ends of x, y and z in ticks, among the points that are not dropped."""
    squares: Array | None
    """If it is very wide, as with a stray point: the corners of the squares that have points."""
    has_dropped: bool
    copies: Array | None = None
    """As packed bits, the points that an earlier file has too. They are read as withheld."""

    def reaches(self, low: tuple[float, float], high: tuple[float, float]) -> bool:
        if not all(self.low[k] <= high[k] and self.high[k] >= low[k] for k in (0, 1)):
            return False
        if self.squares is None:
            return True
        return bool(((self.squares <= high) & (self.squares + _SQUARE >= low)).all(axis=1).any())

    def read(self) -> Records:
        records = self.file.read(self.run)
        if self.copies is not None:
            records = type(records)(records.array.copy(), records.point_format)
            is_copy = np.unpackbits(self.copies, count=len(records))
            records["withheld"] = np.asarray(records["withheld"]) | is_copy
        return records


def ticks_of(file: LasFile, axis: int) -> float:
    """The ticks in a unit of the file's x, y or z."""
    return TICKS * (file.system.z_unit.metres if axis == 2 else 1.0)


def in_ticks(file: LasFile, axis: int, codes: Array) -> Array:
    return np.rint((codes * file.scales[axis] + file.offsets[axis]) * ticks_of(file, axis))


@dataclass(frozen=True, repr=False)
class Cloud:
    name: str
    files: tuple[LasFile, ...]
    blocks: tuple[PointBlock, ...]
    classes_by_file: dict[str, Counter[int]]
    """The points of each that are not dropped."""
    dropped: dict[str, int]
    origin: Origin

    @property
    def classes(self) -> Counter[int]:
        return sum(self.classes_by_file.values(), Counter())

    @property
    def crs(self) -> str:
        return self.files[0].system.crs

    @property
    def metres_per_unit(self) -> float:
        return self.files[0].system.metres_per_unit

    def ends(self, axis: int) -> tuple[float, float]:
        """The least and the greatest x, y or z, in ticks."""
        lowest = min(block.low[axis] for block in self.blocks)
        return lowest, max(block.high[axis] for block in self.blocks)

    def blocks_in(self, *box: float, margin: float = 0) -> list[PointBlock]:
        """The blocks that may have a point in a box of west, south, east and north, in ticks."""
        low, high = (box[0] - margin, box[1] - margin), (box[2] + margin, box[3] + margin)
        return [block for block in self.blocks if block.reaches(low, high)]

    def __str__(self) -> str:
        files = [f"{len(self.files):,} files"] if len(self.files) > 1 else []
        units = dict.fromkeys(file.system.z_unit for file in self.files)
        parts = [
            *files,
            f"{self.classes.total():,} points",
            *(f"Z in {unit.name} ({unit.stated_by})" for unit in units),
            "dropped {withheld:,} withheld and {noise:,} of noise".format(**self.dropped),
        ]
        if copies := self.dropped.get("copied"):
            parts.append(f"{copies:,} that lie in two files counted once")
        return f"{self.name}: {', '.join(parts)}"


def paths_in(spec: FileSpec) -> list[str]:
    """Each file once, however many of the paths and patterns name it."""
    paths: dict[str, str] = {}
    for given in (spec.path, *spec.other_paths):
        is_many = patterns.is_pattern(given)
        for path in [match.path for match in patterns.matches(given)] if is_many else [given]:
            paths.setdefault(real_path(path), path)
    return list(paths.values())


def open_files(spec: FileSpec, reading: Reading) -> tuple[LasFile, ...]:
    """Read the headers of a cloud's files, which must share one CRS."""
    first, *others = files = [LasFile.open(path, reading) for path in paths_in(spec)]
    for other in others:
        if not same_crs(first.system.crs, other.system.crs):
            raise PropagateError(
                f"{display_name(first.path)} is in {crs_name(first.system.crs)}, and "
                f"{display_name(other.path)} in {crs_name(other.system.crs)}. Grid them apart, or "
                "if those are one system, name it with `cloud_crs`."
            )
    return tuple(files)


def identity_of(spec: FileSpec, files: Iterable[LasFile]) -> Identity:
    given = tuple(filter(patterns.is_pattern, (spec.path, *spec.other_paths)))
    clouds = list(files)
    together = Files.together([cloud.files for cloud in clouds])
    return Identity(clouds[0].path, together, (), None, None, patterns=given)


class _Survey(NamedTuple):
    """What was found in one run of points."""

    block: PointBlock | None
    by_class: Array
    """The count of each class, among the points that are not withheld."""
    withheld: int


def survey_cloud(
    spec: FileSpec, files: tuple[LasFile, ...], in_parallel: Callable[..., Iterator[Any]]
) -> Cloud:
    """Read every point once, to make a cloud of the files. `in_parallel` is like `map`."""
    name = display_name(spec.path) + (" and others" if spec.other_paths else "")
    blocks, withheld = [], 0
    classes: dict[str, Counter[int]] = {file.path: Counter() for file in files}
    runs = [(file, run) for file in files for run in file.runs]
    for (file, _), surveyed in zip(runs, in_parallel(lambda run: _survey(*run), runs), strict=True):
        if surveyed.block:
            blocks.append(surveyed.block)
        classes[file.path] += Counter(dict(enumerate(surveyed.by_class.tolist())))
        withheld += surveyed.withheld
    noise = sum(kind.pop(noise, 0) for kind in classes.values() for noise in NOISE)
    if not blocks:
        but = " but withheld ones and noise" if withheld or noise else ""
        raise PropagateError(f"{name} has no points{but}.")
    origin, dropped = Origin(spec, identity_of(spec, files)), {"withheld": withheld, "noise": noise}
    return Cloud(name, files, tuple(blocks), classes, dropped, origin)


def _survey(file: LasFile, run: Run) -> _Survey:
    records = file.read(run)
    is_kept, classes = np.asarray(records["withheld"]) == 0, np.asarray(records["classification"])
    withheld = len(records) - int(np.count_nonzero(is_kept))
    by_class = np.bincount(classes[is_kept] if withheld else classes, minlength=256)
    has_dropped = bool(withheld or by_class[list(NOISE)].any())
    codes = [np.ascontiguousarray(records[name]) for name in "XYZ"]
    if has_dropped:
        is_kept &= (classes != NOISE[0]) & (classes != NOISE[1])
        codes = [code[is_kept] for code in codes]
    if not codes[0].size:
        return _Survey(None, by_class, withheld)
    if file.with_scan_angles and (widest := abs(scan_angles(records)[is_kept]).max()) >= 90:
        raise PropagateError(
            f"{display_name(file.path)} has a scan angle of {widest:g}°, and extinction is only "
            "for beams that come from above."
        )
    ends = np.array(
        [in_ticks(file, k, np.r_[code.min(), code.max()]) for k, code in enumerate(codes)]
    )
    if abs(ends).max() > _FARTHEST:
        raise PropagateError(
            f"{display_name(file.path)} has a coordinate of {abs(ends).max() / TICKS:g}, which is "
            "on no map. Its header's scales or offsets are wrong."
        )
    squares = None
    if np.diff(ends[:2]).max() > 4 * _SQUARE:
        column, row = (in_ticks(file, k, codes[k]) // _SQUARE for k in (0, 1))
        # As complex numbers, pairs are sorted far faster than by `unique` along an axis.
        squares = np.unique(column + 1j * row).view(float).reshape(-1, 2) * _SQUARE
    low, high = ends.T.tolist()
    return _Survey(
        PointBlock(file, run, tuple(low), tuple(high), squares, has_dropped), by_class, withheld
    )
