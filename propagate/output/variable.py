"""What a writer is told about the result, and what it offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from propagate.engine.run import Sink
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

    @property
    def nodata(self) -> float:
        return self.packing.nodata if self.packing else float("nan")


class Writer(Sink, Protocol):
    def finish(self, tags: Mapping[str, str]) -> None:
        """Complete the file, and make sure that it reads back."""

    def close(self) -> None: ...
