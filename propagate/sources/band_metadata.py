"""What a file or an array says of one band, before the user's keys are applied."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from propagate.errors import PropagateError
from propagate.raster.array import DType
from propagate.sources.tag_values import tag_numbers


class ScaleError(PropagateError):
    """A file's scale cannot be used, and `scale=` would replace it."""


@dataclass(frozen=True)
class BandMetadata:
    """What the data says of one band."""

    dtype: DType
    """As stored, before `_Unsigned`."""
    tags: Mapping[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    offset: float = 0.0
    nodata: float | None = None
    cf: bool = False
    """Whether the tags are CF attributes, whose scale applies to floats too."""
    packing_source: str = "the band's own"
    offset_is_in_codes: bool = False
    """Whether the file adds its offset before scaling, so that it follows the scale."""
    is_grib_in_kelvins: bool = False
    code_shift: float = 0.0
    """Added to every code before any scale, also the user's."""
    more_nodata: tuple[tuple[float, str], ...] = ()
    """Further codes, each with where it was found."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Each is to follow the name of the file."""

    def saying(self, warning: str) -> BandMetadata:
        return replace(self, warnings=(*self.warnings, warning))

    def without_tags(self, pattern: str) -> BandMetadata:
        """For tags that have been dealt with."""
        tags = {key: value for key, value in self.tags.items() if not re.search(pattern, str(key))}
        return replace(self, tags=tags)

    def number(self, tag: str) -> float | None:
        numbers = tag_numbers(self.tags.get(tag, ""))
        return numbers[0] if numbers and len(numbers) == 1 else None

    @property
    def code_dtype(self) -> DType:
        """The type that the stored bits are to be read as."""
        unsigned = str(self.tags.get("_Unsigned", "")).lower()
        if self.dtype.kind == "b":
            return np.dtype("u1")
        if self.dtype.kind not in "iu" or unsigned not in ("true", "false"):
            return self.dtype
        kind = "u" if unsigned == "true" else "i"
        return np.dtype(f"{self.dtype.byteorder}{kind}{self.dtype.itemsize}")
