"""What a writer is told about the results that it stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from propagate.raster.frame import Frame
from propagate.raster.packing import Packing
from propagate.raster.window import Shape, ceil_div

if TYPE_CHECKING:
    import xarray as xr

Attributes = Mapping[str, Any]


@dataclass(frozen=True)
class Variable:
    """A product as its writer sees it."""

    frame: Frame
    """With rows and columns last."""
    dtype: str
    packing: Packing | None
    tile: Shape
    """What is compressed as one. In a TIFF it is a square of one band."""
    name: str
    long_name: str
    units: str | None
    cell_methods: str | None = None
    is_categorical: bool = False
    attrs: Attributes = field(default_factory=dict)
    """The user's own attributes."""

    @property
    def nodata(self) -> float:
        return self.packing.nodata if self.packing else float("nan")

    @property
    def tile_counts(self) -> Shape:
        return tuple(map(ceil_div, self.frame.shape, self.tile))


@dataclass(frozen=True)
class Contents:
    """The variables of one output. Only a store can hold more than one."""

    variables: tuple[Variable, ...]
    attrs: Attributes = field(default_factory=dict)
    """A store's global attributes."""
    companions: xr.Dataset | None = None
    """The variables of a Dataset that hold no numbers. None if it is no Dataset."""


Tags = Mapping[str, str]
"""A variable's recipe and verification."""
