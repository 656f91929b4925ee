"""One LAS, LAZ or COPC file, read in runs of points with laspy and lazrs."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from propagate.errors import PropagateError, optional_module
from propagate.formats.clouds.systems import System, system_of
from propagate.formats.identity import Files
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.paths import display_name
from propagate.storage.service import StorageError
from propagate.storage.snapshot import File, Snapshot, open_binary, size_of

Key = tuple[str, int]
"""One opening of a file, and the place of a run of points in it."""


class Spool:
    """A nameless temporary file, written round and round. What it lacks is decompressed again."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._begin()

    def _begin(self) -> None:
        self._lock = threading.RLock()  # `forget` may be called by the garbage collector
        self._file: IO[bytes] | None = None
        self._places: dict[Key, range] = {}
        self._end = 0

    def get(self, key: Key) -> bytes | None:
        with self._lock:
            if (place := self._places.get(key)) is None or self._file is None:
                return None
            self._file.seek(place.start)
            return self._file.read(len(place))

    def keep(self, key: Key, content: memoryview) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):  # a full disk only costs time
            start = self._end if self._end + len(content) <= self._most_bytes else 0
            place = range(start, start + len(content))
            for other, old in list(self._places.items()):
                if old.start < place.stop and place.start < old.stop:
                    self._places.pop(other, None)
            file = self._file or tempfile.TemporaryFile(buffering=0, prefix="propagate-")  # noqa: SIM115
            self._file = file
            file.seek(start)
            if file.write(content) == len(content) and file is self._file:
                self._places[key], self._end = place, place.stop

    def forget(self, token: str) -> None:
        with self._lock:
            for key in [key for key in list(self._places) if key[0] == token]:
                self._places.pop(key, None)
            if self._file is not None and not self._places:
                self._file.close()  # which deletes it
                self._file, self._end = None, 0


spool = Spool(2**31)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=spool._begin)


_UNCHUNKED_LAZ = 1
_FIRST_FORMAT_OF_LAS_1_4 = 6
_DEGREES_PER_STEP = 0.006

Records = Any
"""laspy's. In LAZ, any field that was not decompressed holds plausible junk."""

logging.getLogger("laspy").addHandler(logging.NullHandler())  # it logs what it also raises


class Reading(NamedTuple):
    """What the user says of a cloud's files, and what is needed of them."""

    cloud_crs: object = None
    z_units: object = None
    with_scan_angles: bool = False


class Run(NamedTuple):
    """Points that lie together in a file."""

    offset: int
    points: int
    chunks: tuple[tuple[int, int], ...] = ()
    """In LAZ, the points and the bytes of each."""


@dataclass(frozen=True)
class LasFile:
    path: str
    source: File
    files: Files
    token: str
    """Stands for this opening."""
    point_format: Any
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    system: System
    runs: tuple[Run, ...]
    compression: bytes
    """LAZ's record of how it is compressed."""
    with_scan_angles: bool

    @classmethod
    def open(cls, path: str, reading: Reading) -> LasFile:
        laspy = optional_module("laspy", "lidar", "reading point clouds")
        name, source, compression = display_name(path), Snapshot().file(path), b""
        files = Files.of_one(source)
        if isinstance(source, str) and not os.path.isfile(source):
            raise PropagateError(f"{name}: no such file. Check the path and the working folder.")
        with _naming_damage(path), open_binary(source) as opened, laspy.open(opened) as reader:
            header = reader.header
            _require_whole(header, name, size_of(source))
            if header.are_points_compressed:
                compression = bytes(header.vlrs.get("LasZipVlr")[0].record_data)
            runs = (
                _runs_of_laz(source, name, header, compression)
                if compression
                else _runs_of_las(header)
            )
        scales, offsets = tuple(header.scales.tolist()), tuple(header.offsets.tolist())
        if not (np.isfinite([scales, offsets]).all() and min(scales) > 0):
            raise PropagateError(f"{name} is damaged: its header has the scales {scales}.")
        file = cls(
            path,
            source,
            files,
            uuid.uuid4().hex,
            header.point_format,
            scales,
            offsets,
            system_of(header, name, reading.cloud_crs, reading.z_units),
            tuple(runs),
            compression,
            reading.with_scan_angles,
        )
        _require_no_more_points(file, int(sum(header.number_of_points_by_return)))
        weakref.finalize(file, spool.forget, file.token)
        return file

    def read(self, run: Run) -> Records:
        import laspy

        with self.files.watched(), _naming_damage(self.path):
            if not self.compression:
                content: Any = self._bytes(run.offset, run.points * self.point_format.size)
            elif (content := spool.get((self.token, run.offset))) is None:
                content = self._decompressed(run)
                spool.keep((self.token, run.offset), content.data)
            records = np.frombuffer(content, self.point_format.dtype(), run.points)
        return laspy.PackedPointRecord(records, self.point_format)

    def _bytes(self, offset: int, count: int) -> bytes:
        with open_binary(self.source) as file:
            file.seek(offset)
            return file.read(count)

    def _decompressed(self, run: Run) -> Array:
        """Decompress a run by its chunks. laspy's `seek` loses its way among COPC's uneven ones."""
        import lazrs
        from laspy import DecompressionSelection as Fields

        needed = Fields.base() | Fields.Z | Fields.CLASSIFICATION | Fields.FLAGS
        if self.with_scan_angles:
            needed |= Fields.SCAN_ANGLE
        stored = self._bytes(run.offset, sum(size for _, size in run.chunks))
        content = np.empty(run.points * self.point_format.size, "u1")
        lazrs.decompress_points_with_chunk_table(
            stored, self.compression, content, list(run.chunks), needed.to_lazrs()
        )
        return content


def scan_angles(records: Records) -> Array:
    """Each point's angle from the vertical [deg]. Right only if read `with_scan_angles`."""
    if records.point_format.id < _FIRST_FORMAT_OF_LAS_1_4:
        return np.asarray(records["scan_angle_rank"], float)
    return np.asarray(records["scan_angle"] * _DEGREES_PER_STEP)


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (PropagateError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in lazrs is no Exception
        raise PropagateError(
            f"cannot read {display_name(path)} as a point cloud. It may be cut short or damaged, "
            f"or be no LAS or LAZ file ({error})."
        ) from error


def _runs_of_las(header: Any) -> list[Run]:
    count, size = header.point_count, header.point_format.size
    return [
        Run(
            header.offset_to_point_data + first * size, min(LIMITS.get().cloud_block, count - first)
        )
        for first in range(0, count, LIMITS.get().cloud_block)
    ]


def _runs_of_laz(source: File, name: str, header: Any, compression: bytes) -> list[Run]:
    lazrs = optional_module("lazrs", "lidar", "reading LAZ")
    if compression[0] == _UNCHUNKED_LAZ:
        raise PropagateError(
            f"{name} is a LAZ of the earliest kind, which cannot be read in parts. "
            "Compress it again, for example with `pdal translate`."
        )
    layout = lazrs.LazVlr(compression)
    with open_binary(source) as file:
        file.seek(header.offset_to_point_data)
        table = lazrs.read_chunk_table(file, layout)
    listed = sum(points for points, _ in table)
    # With chunks of one size, the table takes the last to be full.
    spare = 0 if layout.uses_variable_size_chunks() else layout.chunk_size() - 1
    if not header.point_count and sum(size for _, size in table) < header.point_format.size:
        return []
    if not listed - spare <= header.point_count <= listed:
        raise PropagateError(
            f"{name} has a wrong header: it counts {header.point_count:,} points, "
            f"and its chunks hold about {listed:,}."
        )
    offset, left = header.offset_to_point_data + 8, header.point_count  # after the table's address
    runs = [Run(offset, 0)]
    for points, size in table:
        points = min(points, left)
        if runs[-1].points + points > LIMITS.get().cloud_block:
            runs.append(Run(offset, 0))
        offset, left, last = offset + size, left - points, runs.pop()
        if points:
            runs.append(Run(last.offset, last.points + points, (*last.chunks, (points, size))))
        else:  # an empty chunk may still have bytes
            runs += last, Run(offset, 0)
    return [run for run in runs if run.points]


def _require_no_more_points(file: LasFile, by_return: int) -> None:
    """Refuse a LAZ file with more points than it counts, as its count `by_return` may suggest.

    Only decompressing can show which of a header's two counts is that of the last chunk.
    """
    counted = sum(run.points for run in file.runs)
    if not (file.compression and 0 < counted < by_return < counted + LIMITS.get().cloud_block):
        return
    offset, points, (*others, (in_last, size)) = file.runs[-1]
    more = by_return - counted
    try:
        with _naming_damage(file.path):
            file._decompressed(Run(offset, points + more, (*others, (in_last + more, size))))
    except StorageError:
        raise
    except PropagateError:
        return
    raise PropagateError(
        f"{display_name(file.path)} has a wrong header: it counts {counted:,} points, and holds "
        f"{by_return:,}."
    )


def _require_whole(header: Any, name: str, size: int) -> None:
    """Refuse a file that is cut at a record's end, or counts too few. laspy says nothing."""
    last_records = header.start_of_first_evlr if header.number_of_evlrs else 0
    if size < header.offset_to_point_data or size <= last_records:
        raise PropagateError(f"{name} is cut short: it has only {size:,} bytes.")
    if header.are_points_compressed:
        return
    after_points = header.start_of_waveform_data_packet_record, last_records
    end = min([size, *(record for record in after_points if record > header.offset_to_point_data)])
    held = max(0, end - header.offset_to_point_data) // header.point_format.size
    if held != header.point_count:
        problem = "is cut short" if held < header.point_count else "has a wrong header"
        raise PropagateError(
            f"{name} {problem}: it counts {header.point_count:,} points, and holds {held:,}."
        )
