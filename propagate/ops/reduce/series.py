"""Each pixel's whole series, gathered from portions. What memory should not hold goes to a disk."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from propagate.errors import PropagateError
from propagate.executors.threads import in_order
from propagate.limits import LIMITS
from propagate.numerics.arrays import Array
from propagate.raster.indexing import Window

_STRIP = 2**21
"""Values that are summarised at a time."""
_Place = tuple[tuple[int, int], ...]
"""Where a window of the results starts and stops along each axis."""


class Piece(NamedTuple):
    """Some entries of the series of some pixels."""

    group: int
    window: Window
    values: Array
    """A row for each pixel of the window."""


class Series:
    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: npt.DTypeLike,
        summarise: Callable[[Array], Array],
        is_in_order: bool = True,
    ) -> None:
        """`shape` has the groups first. `summarise` gets a row for each pixel, and may change it.

        `is_in_order` says that all pieces of one window come before any of the next. Only one
        window's are then kept at a time.
        """
        self.results, self._summarise = np.full(shape, np.nan, dtype), summarise
        self._window: Window = ()
        self._is_in_order, self.threads = is_in_order, 1
        self._stored: dict[_Place, list[tuple[int, int]]] = defaultdict(list)
        """Where each piece begins in the file, and the length of its rows."""
        self._file = tempfile.SpooledTemporaryFile(LIMITS.get().series_bytes)  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def add(self, piece: Piece) -> None:
        if self._is_in_order and piece.window != self._window:
            self._summarise_stored()
        self._window = piece.window
        place = (piece.group, piece.group + 1), *((at.start, at.stop) for at in piece.window)
        self._stored[place].append((self._file.tell(), piece.values.shape[1]))
        try:
            self._file.write(np.ascontiguousarray(piece.values, self.results.dtype).data)
        except OSError as error:
            raise PropagateError(
                f"a percentile keeps its series in {tempfile.gettempdir()}, and could not write "
                f"there ({error.strerror}). Set TMPDIR to a folder with more room."
            ) from error

    def finish(self) -> Array:
        self._summarise_stored()
        return self.results

    def _summarise_stored(self) -> None:
        for place, pieces in self._stored.items():
            results = self.results[tuple(slice(*ends) for ends in place)]
            step = max(1, _STRIP // sum(length for _, length in pieces))
            starts = range(0, results.size, step)
            strips = (self._read(pieces, at, min(step, results.size - at)) for at in starts)
            threads = min(self.threads, len(starts))
            summaries = list(in_order(self._summary_of, strips, threads))
            results[...] = np.concatenate(summaries).reshape(results.shape)
        self._stored.clear()
        self._file.seek(0)

    def _read(self, pieces: list[tuple[int, int]], first: int, pixels: int) -> list[Array]:
        parts = [np.empty((pixels, length), self.results.dtype) for _, length in pieces]
        for (start, length), part in zip(pieces, parts, strict=True):
            self._file.seek(start + first * length * part.itemsize)
            self._file.readinto(part.data)
        return parts

    def _summary_of(self, parts: list[Array]) -> Array:
        by_entry = np.concatenate([part.T for part in parts])  # faster than a column at a time
        parts.clear()
        return self._summarise(np.ascontiguousarray(by_entry.T))
