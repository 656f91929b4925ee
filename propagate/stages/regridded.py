"""An array or a model's result on another grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from propagate.raster.grid import Grid
from propagate.stages.stage import Entry, Input, RecipeWriter, Stage
from propagate.stages.stored import Stored


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regridded(Stored):
    """The kernel takes it as stored values: its field computes, checks and resamples the result."""

    result: Stage
    like: Grid
    resampling: str
    is_checked: bool
    """Whether a kernel computes the result, as opposed to the reference."""

    @property
    def operands(self) -> Mapping[str, Input]:
        return {"": self.result}

    def entry(self, recipe: RecipeWriter) -> Entry:
        like = self.like.to_dict()
        entry = {"regrid": recipe.entry(self.result), "like": like, "resampling": self.resampling}
        return entry | {"in_float64": not self.is_checked}

    def describe(self) -> str:
        return f"{self.result.describe()}; resampled ({self.resampling})"

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, result=change(self.result))

    @property
    def backend(self) -> str | None:
        return self.result.backend if self.is_checked else None

    @property
    def not_covered(self) -> str | None:
        if self.result.backend is None:
            return None
        if not self.is_checked:
            return "its resampling, and the model under it, which the reference computed"
        return "its resampling; the model under it was checked on its own, at every pixel"
