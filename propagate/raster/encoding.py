"""What stored codes mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from propagate.raster.array import Array, DType
from propagate.raster.codes import Range

_EMPTY_RANGE = (1, 0)


PerBand: TypeAlias = Any
"""A number. In a `Block`, it may be an array with one entry per band."""


@dataclass(frozen=True)
class Encoding:
    """value = clip(code·scale + offset), unless the code is masked or recoded. NaN is nodata."""

    scale: PerBand = 1.0
    offset: PerBand = 0.0
    masked: tuple[tuple[PerBand, PerBand], ...] = ()
    """Inclusive ranges whose ends the codes' dtype holds exactly."""
    clip: Range | None = None
    recode: tuple[tuple[float, float], ...] = ()
    bits: tuple[int, int] | None = None
    """The first and last bit of a field that stands for the code, once that has been masked."""
    keep: tuple[Range, ...] | None = None
    """Inclusive ranges of codes, or of numbers in those bits. All others are nodata."""

    def map_bands(self, change: Callable[[Array], Array]) -> Encoding:
        def changed(number: PerBand) -> PerBand:
            return change(number) if isinstance(number, np.ndarray) else number

        masked = tuple((changed(low), changed(high)) for low, high in self.masked)
        return replace(self, scale=changed(self.scale), offset=changed(self.offset), masked=masked)


def stack(encodings: Sequence[Encoding], dtype: DType, shape: tuple[int, ...]) -> Encoding:
    """One encoding for all the bands, whose arrays take this shape."""
    if len(set(encodings)) == 1:
        return encodings[0]

    def column(values: Iterable[float], kind: DType | type) -> Array:
        return np.array(list(values), kind).reshape(shape)

    count = max(len(encoding.masked) for encoding in encodings)
    padded = [(*e.masked, *[_EMPTY_RANGE] * (count - len(e.masked))) for e in encodings]
    return replace(
        encodings[0],
        scale=column((encoding.scale for encoding in encodings), float),
        offset=column((encoding.offset for encoding in encodings), float),
        masked=tuple(
            (column((r[0] for r in ranges), dtype), column((r[1] for r in ranges), dtype))
            for ranges in zip(*padded, strict=True)
        ),
    )
