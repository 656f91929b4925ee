"""The grid that operands are put on, and the method."""

from __future__ import annotations

from typing import NamedTuple

from propagate.errors import PropagateError, unknown
from propagate.raster.grid import Grid
from propagate.stages.stage import Entry

INTERPOLATING = ("bilinear", "cubic", "cubic_spline", "lanczos")
CHOOSING = ("nearest", "mode", "min", "max", "med", "q1", "q3")
"""These give one of the source's own values."""
METHODS = ("nearest", *INTERPOLATING, "average", *CHOOSING[1:], "sum", "rms")


def require_method(resampling: str) -> None:
    if resampling == "mean":  # whose nearest spelling is `min`
        raise PropagateError("unknown resampling 'mean'. GDAL calls it 'average'.")
    if resampling not in METHODS:
        raise unknown("resampling", resampling, METHODS)


class TargetGrid(NamedTuple):
    grid: Grid
    dims: tuple[str, ...] = ("y", "x")
    """The names of its rows and columns."""


class Resampling(NamedTuple):
    """What the user asked for."""

    target: TargetGrid
    method: str = "nearest"
    remark: str = ""

    def entry(self) -> Entry:
        grid, dims = self.target
        return {"like": grid.to_dict(), "dims": dims, "resampling": self.method}

    @classmethod
    def of_entry(cls, entry: Entry) -> Resampling:
        target = TargetGrid(Grid.from_dict(entry["like"]), tuple(entry["dims"]))
        return cls(target, entry["resampling"])

    def describe(self) -> str:
        return f"resampled ({self.method}){self.remark}"
