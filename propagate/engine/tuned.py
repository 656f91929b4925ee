"""The launch shapes and the rates that `propagate tune` has saved, in the user's cache folder.

Each has a file of its own. A file that cannot be read, or that is for anything else than this very
kernel, means the default.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from typing import NamedTuple, TypeVar

from propagate.executors.threads import usable_cores
from propagate.limits import LIMITS
from propagate.version import __version__
from propagate_kernels.cpu.code_cache import cache_folder, replace_file
from propagate_kernels.cpu.compiler import host
from propagate_kernels.device import Choice, Chooser, LaunchShape, usual_shape

FORMAT = 1
_LARGEST_FILE = 2**14


class SavedShape(NamedTuple):
    """The launch shape that won for one kernel on one device, with the fields of its file."""

    format: int
    key: str
    name: str
    backend: str
    device: str
    compiler: str
    propagate: str
    width: int
    depth: int
    gain: float

    @property
    def shape(self) -> LaunchShape:
        return LaunchShape(self.width, self.depth)


class Rates(NamedTuple):
    """What a GPU saves and costs, against all the cores of the machine that it is in."""

    seconds_per_step: float
    """Saved for each step of arithmetic."""
    seconds_per_byte: float
    """Spent for each byte that goes there or comes back."""
    start_seconds: float
    """Spent once in a process."""
    run_seconds: float
    """Spent on each job, however small."""


Entry = TypeVar("Entry", SavedShape, Rates)


def folder() -> str:
    return cache_folder("tuned")


@functools.lru_cache(maxsize=256)
def key_of(choice: Choice) -> str:
    return _digest([__version__, choice.backend, choice.device, choice.compiler, choice.kernel])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def chooser(pixels: int = 0) -> Chooser | None:
    """What picks the launch shapes for a run. None for a small run, if no shape is saved."""
    if saved_shapes():
        return _saved_shape
    return usual_shape if pixels >= LIMITS.get().unrolled else None


def _saved_shape(choice: Choice) -> LaunchShape:
    entry = saved_shapes().get(key_of(choice))
    return entry.shape if entry and entry.shape in choice.candidates else choice.default


def saved_shapes() -> dict[str, SavedShape]:
    """All that is saved, by `key_of` its kernel. A process reads the folder once."""
    return _saved_in(folder())


@functools.lru_cache(maxsize=4)
def _saved_in(path: str) -> dict[str, SavedShape]:
    try:
        names = sorted(name for name in os.listdir(path) if name.endswith(".json"))
    except OSError:
        return {}
    entries = (_read(os.path.join(path, name), SavedShape) for name in names)
    return {entry.key: entry for entry in entries if entry and entry.format == FORMAT}


def _read(path: str, kind: type[Entry]) -> Entry | None:
    try:
        with open(path, "rb") as file:
            stored = json.loads(file.read(_LARGEST_FILE))
        checksum, entry = stored.pop("checksum"), kind(**stored)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return entry if checksum == _digest(tuple(entry)) else None


def _write(path: str, entry: SavedShape | Rates) -> None:
    text = json.dumps(entry._asdict() | {"checksum": _digest(tuple(entry))}, indent=1)
    replace_file(path, text.encode(), 0o644)


def save(choice: Choice, name: str, shape: LaunchShape, gain: float) -> None:
    """Store a kernel's winner. Raises `OSError` if the folder cannot be written."""
    where = choice.backend, choice.device, choice.compiler, __version__
    new = SavedShape(FORMAT, key_of(choice), name, *where, *shape, round(gain, 3))
    _write(_path_of(choice), new)
    _saved_in.cache_clear()


def forget(choice: Choice) -> None:
    """Remove a kernel's winner, if it has one. Raises `OSError` if that fails."""
    if os.path.lexists(_path_of(choice)):
        with contextlib.suppress(FileNotFoundError):
            os.remove(_path_of(choice))
    _saved_in.cache_clear()


def _path_of(choice: Choice) -> str:
    return os.path.join(folder(), f"{key_of(choice)}.json")


def saved_rates() -> Rates | None:
    return _rates_in(folder())


def save_rates(rates: Rates) -> None:
    """Raises `OSError` if the folder cannot be written."""
    _write(_rates_path(folder()), rates)
    _rates_in.cache_clear()


@functools.lru_cache(maxsize=4)
def _rates_in(path: str) -> Rates | None:
    return _read(_rates_path(path), Rates)


def _rates_path(path: str) -> str:
    """The file for this machine. It is named for the CPU, since naming a GPU would start it."""
    return os.path.join(path, f"rates-{_digest([__version__, host().name, usable_cores()])}.json")
