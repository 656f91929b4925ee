"""For the kernel's side: zones cut into pieces by a raster's blocks, and windows that hold them.

A piece's pixels are added row by row, and a zone's pieces block by block. So neither the windows
nor the threads change a bit.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from propagate.numerics.arrays import Array
from propagate.ops.reduce.terms import Terms
from propagate.ops.reduce.zones.outlines import Outlines
from propagate.ops.scattered import Blocks
from propagate_kernels.cpu.coverage import Runs, covered


class Cover(NamedTuple):
    runs: Runs
    """In the window's own rows and columns."""
    areas: Array | None
    """The areas of the window's pixels, if the statistic is weighted by them."""


@dataclass(eq=False)
class ZoneWindow:
    """A window, with its pieces. Their coverage is found once, for all the layers."""

    outlines: Outlines
    numbers: Array
    """The numbers of its pieces among those of all windows."""
    zones: Array
    boxes: Array
    window: tuple[range, ...]
    _cover: Cover | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def cover(self, terms: Terms) -> Cover:
        with self._lock:
            if self._cover is None:
                outlines, (rows, columns) = self.outlines, self.window
                spans, least = outlines.spans[self.zones], outlines.least_shares[self.zones]
                runs = covered(outlines.edges, spans, self.boxes, least)
                runs.places[...] -= np.array([rows.start, columns.start, columns.start], np.int32)
                self._cover = Cover(runs, _areas(terms, rows, columns))
            return self._cover

    def forget(self) -> None:
        self._cover = None


def _areas(terms: Terms, rows: range, columns: range) -> Array | None:
    along = dict(zip(terms.over[-2:], np.ix_(rows, columns), strict=True))
    factors = [
        sizes.at(*(along[k] for k in dims)) for dims, sizes in terms.sizes if dims[0] in along
    ]
    if not factors:
        return None
    return np.broadcast_to(math.prod(factors[1:], start=factors[0]), (len(rows), len(columns)))


def pieces_of(outlines: Outlines, zones: Array, blocks: Blocks) -> tuple[Array, list[ZoneWindow]]:
    """Cut zones into pieces. Gives each piece's place in `zones`, rising, and the windows."""
    side = np.array(blocks.side * 2)
    boxes = outlines.boxes[zones]
    in_blocks = np.c_[boxes[:, :2] // side[:2], -(-boxes[:, 2:] // side[:2])]
    least = outlines.least_shares[zones] / math.prod(blocks.side) / 2
    runs = covered(outlines.edges / side[::-1], outlines.spans[zones], in_blocks, least)
    rows, columns, ends = runs.pixels()
    owners = np.repeat(np.arange(len(zones)), np.diff(ends))
    corners = np.c_[rows, columns] * side[:2]
    boxes = np.c_[
        np.maximum(corners, boxes[owners, :2]), np.minimum(corners + side[:2], boxes[owners, 2:])
    ]
    zone_windows = []
    for at in blocks.windows(rows, columns):
        at = at[np.lexsort((boxes[at, 1], boxes[at, 0] // 64))]  # neighbours share cache lines
        window = blocks.window_around(boxes[at, :2].min(0).tolist(), boxes[at, 2:].max(0).tolist())
        zone_windows.append(ZoneWindow(outlines, at, zones[owners[at]], boxes[at], window))
    return owners, zone_windows
