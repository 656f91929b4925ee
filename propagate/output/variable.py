"""What a writer is told about the result that it stores."""

from dataclasses import dataclass

from propagate.raster.frame import Frame
from propagate.raster.packing import Packing


@dataclass(frozen=True)
class Variable:
    frame: Frame
    """With rows and columns last."""
    dtype: str
    packing: Packing | None
    tile: int
    name: str
    long_name: str
    units: str | None
    cell_methods: str | None = None

    @property
    def nodata(self) -> float:
        return self.packing.nodata if self.packing else float("nan")
