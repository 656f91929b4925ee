"""Resample a signal that is an amplitude or a level in dB as the power that it stands for.

The mean of amplitudes or of levels is lower than that of the mean power: under speckle, by up to
1 dB and 2.5 dB.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

from propagate.engine.positions import Indices, Placement
from propagate.engine.program import rounded, to_compute_with
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.selection import Selection
from propagate.engine.stage import Derived, Operands, Stage, merged_cases
from propagate.numerics.functions import exp, log10, sqrt, where
from propagate.ops.formula.stage import FormulaStage
from propagate.ops.mosaic.stage import Mosaic
from propagate.ops.opening import Resampled
from propagate.ops.regrid.regridding import regridded
from propagate.raster.indexing import Shape
from propagate.units import DB_PER_NEPER, is_amplitude, is_decibel

if TYPE_CHECKING:
    from propagate.ops.sampling.stage import Sampled


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Power(Derived):
    """The power of amplitudes, or of levels in dB."""

    of_levels: bool

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {"": placement}

    def forms_of_input(self, name: str, form: Form) -> list[Form]:
        return [self.precision]

    def trace(self, loaded: None, operands: Operands, form: Form) -> Evaluated:
        value, cases = operands["", self.precision]
        power = self._of(to_compute_with(value, self.precision))
        return Evaluated(rounded(power, self.precision), cases)

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        value, cases = reference.evaluate(self.source, indices, self.precision)
        power = self._of(reference.to_compute_with(value, self.precision))
        return Evaluated(reference.round_result(power, self.precision), cases)

    def _of(self, value: Any) -> Any:
        return exp(value * (1 / DB_PER_NEPER)) if self.of_levels else value * value


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ResampledAsPower(Resampled):
    """Amplitudes or levels again, from their resampled power."""

    power: Stage
    of_levels: bool

    @property
    def inputs(self) -> Mapping[str, Stage]:
        return {"": self.power}

    def map_inputs(self, change: Callable[[Stage], Stage]) -> Self:
        return replace(self, source=change(self.source), power=change(self.power))

    def place_inputs(self, placement: Placement) -> Mapping[str, Placement]:
        return {"": placement}

    def forms_of_input(self, name: str, form: Form) -> list[Form]:
        return [self.precision]

    def trace(self, loaded: None, operands: Operands, form: Form) -> Evaluated:
        value, cases = operands["", self.precision]
        value, cases = self._of(Evaluated(to_compute_with(value, self.precision), cases))
        return Evaluated(rounded(value, self.precision), cases)

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        value, cases = reference.evaluate(self.power, indices, self.precision)
        value, cases = self._of(Evaluated(reference.to_compute_with(value, self.precision), cases))
        return Evaluated(reference.round_result(value, self.precision), cases)

    def _of(self, power: Evaluated) -> Evaluated:
        value = 10 * log10(power.value) if self.of_levels else sqrt(power.value)
        overshoots: Any = power.value < 0
        cases = merged_cases(power.cases, {(self.key, "negative_power"): overshoots})
        return Evaluated(where(overshoots, math.nan, value), cases)

    @property
    def case_warnings(self) -> Mapping[str, str]:
        text = "{} pixels are nodata, since the resampled power is negative. Use bilinear."
        return {"negative_power": text}

    @property
    def tile_shape(self) -> Shape:
        return self.power.tile_shape

    def describe(self) -> str:
        return f"{self.source.describe()}; {self.resampling.describe()} as power"


def resampled_as_power(operand: Stage) -> Stage:
    """Redo each blending resampling of an operand on its power. Those under a formula are kept."""
    of_levels = is_decibel(operand.label.units)

    def changed(stage: Stage) -> Stage:
        if isinstance(stage, _ResampledAsPower):
            return stage
        if isinstance(stage, Resampled) and stage.blends and stage.resampling.method != "rms":
            return _as_power(stage, changed(stage.source), of_levels)
        keys = str(stage.call.record.get("keys")) if isinstance(stage, FormulaStage) else ""
        if not ("fill=" in keys or isinstance(stage, Derived | Resampled | Selection | Mosaic)):
            return stage
        values = getattr(stage, "source", None)  # and not its mask, or its weights
        new = stage.map_inputs(lambda under: changed(under) if values in (None, under) else under)
        if all(new.inputs[name] is under for name, under in stage.inputs.items()):
            return stage
        return replace(new, key=f"{stage.key} as power")

    return changed(operand) if of_levels or is_amplitude(operand.label.units) else operand


def _as_power(stage: Resampled, source: Stage, of_levels: bool) -> Stage:
    label, key = source.label._replace(units=None), f"power of {source.key}"
    power = _Power(frame=source.frame, label=label, key=key, source=source, of_levels=of_levels)
    if stage.resampling.target.points:
        resampled: Stage = cast("Sampled", stage).of_another(power)
    else:
        resampled = replace(regridded(power, stage.resampling, "auto"), warnings=())
    return _ResampledAsPower(
        frame=stage.frame,
        natural_frame=stage.natural_frame,
        chunks=stage.chunks,
        label=stage.label._replace(error_floor=float(of_levels)),
        key=f"{stage.key} as power",
        warnings=tuple(text for text in stage.warnings if "mean power" not in text),
        source=source,
        resampling=stage.resampling,
        factors=stage.factors,
        power=resampled,
        of_levels=of_levels,
    )
