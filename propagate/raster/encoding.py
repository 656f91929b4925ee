"""What stored codes mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from propagate.raster.array import Array, DType
from propagate.raster.codes import Range

_NOTHING = (1, 0)


@dataclass(frozen=True)
class Encoding:
    """value = clip(code·scale + offset), unless the code is masked or recoded. NaN is nodata.

    In a `Block`, the scale, offset and masked ends may be arrays with one entry per band.
    """

    scale: Any = 1.0
    offset: Any = 0.0
    masked: tuple[tuple[Any, Any], ...] = ()
    """Inclusive ranges whose ends the codes' dtype holds exactly."""
    clip: Range | None = None
    recode: tuple[tuple[float, float], ...] = ()

    def map_bands(self, change: Callable[[Array], Array]) -> Encoding:
        def changed(number: Any) -> Any:
            return change(number) if isinstance(number, np.ndarray) else number

        masked = tuple((changed(low), changed(high)) for low, high in self.masked)
        return replace(self, scale=changed(self.scale), offset=changed(self.offset), masked=masked)


def stack(encodings: Sequence[Encoding], dtype: DType, shape: tuple[int, ...]) -> Encoding:
    """One encoding for all the bands, whose arrays take this shape."""
    if len(set(encodings)) == 1:
        return encodings[0]

    def column(values: Iterable[Any], kind: Any) -> Array:
        return np.array(list(values), kind).reshape(shape)

    count = max(len(encoding.masked) for encoding in encodings)
    padded = [(*e.masked, *[_NOTHING] * (count - len(e.masked))) for e in encodings]
    return replace(
        encodings[0],
        scale=column((encoding.scale for encoding in encodings), float),
        offset=column((encoding.offset for encoding in encodings), float),
        masked=tuple(
            (column((r[0] for r in ranges), dtype), column((r[1] for r in ranges), dtype))
            for ranges in zip(*padded, strict=True)
        ),
    )
