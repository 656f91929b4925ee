"""How a call's operands are opened: their grid and method, and what resampled stages have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from propagate.engine.stage import Builder, Input, RecipeWriter, Stage, is_too_large
from propagate.errors import NoTargetError, PropagateError, unknown
from propagate.node import Json, Node
from propagate.parameters import Precision
from propagate.raster.dates import TimeAxis
from propagate.raster.frame import Coordinate, Frame
from propagate.raster.grid import Grid

if TYPE_CHECKING:
    from propagate.formats.points import Points

INTERPOLATING = ("bilinear", "cubic", "cubic_spline", "lanczos")
CHOOSING = ("nearest", "mode", "min", "max", "med", "q1", "q3")
"""These give one of the source's own values."""
METHODS = ("nearest", *INTERPOLATING, "average", *CHOOSING[1:], "sum", "rms")
ON_THE_LATTICE = "on the target's lattice"
"""What a report says of a source that needed no resampling."""


def require_method(resampling: str) -> None:
    if resampling == "mean":  # whose nearest spelling is `min`
        raise PropagateError("unknown resampling 'mean'. GDAL calls it 'average'.")
    if resampling not in METHODS:
        raise unknown("resampling", resampling, METHODS)


class TargetGrid(NamedTuple):
    grid: Grid
    dims: tuple[str, ...] = ("y", "x")
    """The names of its rows and columns."""
    coords: Mapping[str, Coordinate] = {}
    """Its own labels for those, to the last digit, since xarray aligns arrays by them."""
    points: Points | None = None
    """A table's, in place of the grid's pixels."""

    @classmethod
    def of(cls, points: Points) -> TargetGrid:
        return cls(Grid(1, len(points)), points.frame.dims, points=points)

    @property
    def dates(self) -> TimeAxis | None:
        return self.points.dates if self.points else None


def _revision_of(method: str, sources: Sequence[Frame]) -> int:
    """The last that changed a method's results from such sources, so that other outputs stand."""
    are_flat = all(frame.grid and not frame.grid.turn for frame in sources)
    return 2 if method == "bilinear" or (method in ("average", "sum") and not are_flat) else 1


class Resampling(NamedTuple):
    """The grid and the method that the user asked for."""

    target: TargetGrid
    method: str = "nearest"
    remark: str = ""

    @property
    def key(self) -> object:
        return self.to_json([]), self.target.points and self.target.points.key

    def to_json(self, sources: Sequence[Frame]) -> Json:
        grid, dims, _, points = self.target
        if points is not None:
            return {"resampling": self.method}
        entry: Json = {"like": grid.to_dict(), "dims": dims, "resampling": self.method}
        if (revision := _revision_of(self.method, sources)) > 1:
            entry["resampling_revision"] = revision
        return entry

    def inputs(self, recipe: RecipeWriter) -> dict[str, Node]:
        points = self.target.points
        return {} if points is None else {"at": recipe.features("points", points.features)}

    @classmethod
    def from_json(
        cls, entry: Mapping[str, Any], node: Node, sources: Sequence[Frame], builder: Builder
    ) -> Resampling:
        method, revision = entry["resampling"], entry.get("resampling_revision", 1)
        if "at" in node.inputs:
            return cls(TargetGrid.of(builder.build(node.inputs["at"], "at")), method)
        builder.require_revision(revision, f"{method} resampling", _revision_of(method, sources))
        return cls(TargetGrid(Grid.from_dict(entry["like"]), tuple(entry["dims"])), method)

    def describe(self) -> str:
        return f"resampled ({self.method}){self.remark}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Resampled(Stage):
    """Its dimensions are the source's other ones, the stack, and then the rows and columns."""

    source: Stage
    resampling: Resampling
    factors: tuple[float, float]
    """The source's rows and columns to one pixel of the target, typically."""

    @property
    def only_moves(self) -> bool:
        """Whether both grids are on one lattice, so that the method does not matter."""
        return False

    @property
    def blends(self) -> bool:
        """Whether it makes new values out of several."""
        return not (self.only_moves or self.resampling.method in CHOOSING)

    @property
    def operands(self) -> Mapping[str, Input]:
        return {"": self.source}

    def node(self, recipe: RecipeWriter) -> Node:
        settings = self.resampling.to_json([self.source.frame])
        return Node(
            "regrid",
            settings,
            {"values": recipe.node(self.source), **self.resampling.inputs(recipe)},
        )

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source))

    @property
    def has_lost_its_integers(self) -> bool:
        """Whether it has made new values of stored integers."""
        is_lost = self.integer_dtype is None and self.source.integer_dtype is not None
        return is_lost and self.resampling.method not in CHOOSING


@dataclass(frozen=True)
class Opening:
    """How a call's operands are opened."""

    base: str = ""
    """Where relative paths start."""
    like: TargetGrid | None = None
    """The grid that all operands are put on."""
    resampling: str = "nearest"
    """The method for operands that name none of their own."""
    backend: str = "auto"
    """The back end that the call asked for."""
    dtype: Precision | None = None
    """The precision that it asked for."""
    narrows_patterns: bool = True
    """Whether a mask or an operand with `match` keeps only the files whose dates are needed."""

    def resampling_for(self, own_method: str | None) -> Resampling | None:
        if self.like is None and own_method:
            raise NoTargetError(
                "resampling= needs a target: `like`, `crs`, `res` or `at`. There is none within a "
                "formula or a step whose own result is resampled: save that result first."
            )
        return self.like and Resampling(self.like, own_method or self.resampling)

    def can_fuse(self, stage: Stage) -> bool:
        """Whether an earlier result's stages may join this call's kernel.

        What was asked of the reference is not computed again by a kernel.
        """
        keeps_digits = stage.backend != "reference" or self.backend == "reference"
        return keeps_digits and not is_too_large(stage)
