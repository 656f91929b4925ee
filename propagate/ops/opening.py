"""How the operands of one call are opened."""

from __future__ import annotations

from dataclasses import dataclass

from propagate.engine.stage import Stage, is_too_large
from propagate.errors import PropagateError
from propagate.ops.resampling import Resampling, TargetGrid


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
    narrows_patterns: bool = True
    """Whether a mask or an operand with `match` keeps only the files whose dates are needed."""

    def resampling_for(self, own_method: str | None) -> Resampling | None:
        if self.like is None and own_method:
            raise PropagateError(
                "resampling= needs a grid to resample to: `like`, `crs` or `res`. Within a step, "
                "or a formula that has a method of its own, operands stay on their own grid."
            )
        return self.like and Resampling(self.like, own_method or self.resampling)

    def on_target(self, stage: Stage, own_method: str | None = None) -> Stage:
        """The stage on the grid `like`, if there is one."""
        if (asked := self.resampling_for(own_method)) is None:
            return stage
        from propagate.ops.regrid.regridding import regridded  # it would slow every other start

        return regridded(stage, asked, self.backend, is_own_method=own_method is not None)

    def can_fuse(self, stage: Stage) -> bool:
        """Whether an earlier result's stages may join this call's kernel.

        What was asked for in float64 is not computed again in float32.
        """
        keeps_digits = stage.backend != "reference" or self.backend == "reference"
        return keeps_digits and not is_too_large(stage)
