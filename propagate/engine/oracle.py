"""What float64 gives for a few windows of one launch, to screen many candidates by."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from propagate.engine.compare import Comparison, Strip
from propagate.engine.kernel import Launch
from propagate.raster.array import Array
from propagate.raster.window import Shape, Window, extent, grow, shifted

WINDOW_PIXELS = 2**14
_PLACES = (0.0, 0.25, 0.5, 0.75, 1.0)
"""Along the diagonal. The last has the ends of rows, which a kernel finishes in another way."""


class Oracle:
    """Judges a launch's results. Operands are cut to the windows before any is copied or cast."""

    def __init__(self, launch: Launch, around: Shape | None = None) -> None:
        """With `around`, there is one more window, which has that pixel."""
        plan, parts = launch.plan, _windows(extent(launch.window), around)
        self._strips: list[tuple[int, Window, Strip]] = []
        for number, (result, packing) in enumerate(zip(plan.results, launch.packings, strict=True)):
            for part in parts:
                strip = Strip(plan, result, launch.held, _positions(part, launch.window), packing)
                self._strips.append((number, part, strip))
        self.has_judged = False
        """Whether any pixel was well enough conditioned to vouch for a result."""

    @property
    def has_finite_pixel(self) -> bool:
        return any(np.isfinite(strip.expected).any() for *_, strip in self._strips)

    def __call__(self, arrays: Sequence[Array]) -> str | None:
        """What is wrong with a candidate's results, or None if nothing is."""
        found = Comparison()
        with np.errstate(all="ignore"):
            for number, part, strip in self._strips:
                found.add(strip.compare(arrays[number][part]))
        self.has_judged |= found.checked > 0
        if not found.failed:
            return None
        return f"{found.failed:,} pixels differ from float64. {found.worst}"


def _windows(shape: Shape, around: Shape | None) -> list[Window]:
    """The windows to judge by. Each is some whole rows, or a part of a very long one."""
    size = grow((*(1 for _ in shape[:-1]), min(shape[-1], WINDOW_PIXELS)), shape, (), WINDOW_PIXELS)
    starts = {
        tuple(round(place * (length - own)) for length, own in zip(shape, size, strict=True))
        for place in _PLACES
    }
    if around is not None:
        starts.add(tuple(min(at, n - own) for at, n, own in zip(around, shape, size, strict=True)))
    return [
        tuple(slice(first, first + own) for first, own in zip(start, size, strict=True))
        for start in sorted(starts)
    ]


def _positions(part: Window, window: Window) -> list[Array]:
    return [np.arange(along.start, along.stop) for along in shifted(part, window)]
