"""A fit as a stage. Its first dimension has the quantities that it gives."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from propagate.engine.folds import Fold, Folded, Portion
from propagate.engine.plan import Plan
from propagate.engine.positions import Indices, held_at_indices
from propagate.engine.program import Program, loader_on_cpu
from propagate.engine.reference import Evaluated, Form, Reference
from propagate.engine.stage import Derived, Input, Loader, RecipeWriter, Stage, stages_of
from propagate.node import Node
from propagate.numerics.arrays import Array
from propagate.ops.fit.function import OBSERVED, FittedFunction
from propagate.ops.fit.series import FitSeries
from propagate.ops.opening import Resampled
from propagate.ops.sensitivity.varied import find_varied
from propagate.raster.indexing import Region, as_picks, as_positions
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.device import Device
from propagate_kernels.fitting import step
from propagate_kernels.fitting.search import Problem

_WARNINGS = {
    "on_a_bound": "{} fits ended on a bound (status 1).",
    "not_identifiable": "{} fits cannot tell their coefficients apart, or one has no effect "
    "(status 2). Hold one fixed, or start elsewhere.",
    "not_converged": "{} fits did not converge (status 3). Try other starts, `starts`, or bounds.",
    "too_few_values": "{} fits have too few values (status 4). Only those count at which neither "
    "the observation nor the model at its start is nodata.",
    "uncertain": "in {} fits, a standard error exceeds its coefficient.",
}
_NOT_POSITIVE = {
    "not_positive": "{} observed values are 0 or less, and this loss leaves them out. Unless they "
    "are nodata, that biases the fit upwards: use the loss linear."
}


class Coefficient(NamedTuple):
    name: str
    """As the user typed it."""
    operand: str
    """Its full name in the chain."""
    start: float
    low: float
    high: float
    units: str | None


def names_of(coefficients: Sequence[Coefficient]) -> list[str]:
    names = [each.name.replace(".", "_") for each in coefficients]
    return [*names, *(f"{name}_se" for name in names), "rmse", "count", "status"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fitted(Derived, Folded):
    """The quantities are the coefficients, their standard errors, the RMSE, count and status.

    Its source has the model and the observations as its two operands.
    """

    coefficients: tuple[Coefficient, ...]
    over: tuple[int, ...]
    """The source's dimensions that each series runs along."""
    loss: str
    starts: int
    over_as_given: object
    summary: str

    # What the two kinds of fit differ in

    @property
    @abstractmethod
    def rules(self) -> step.Rules: ...

    @abstractmethod
    def solved(self, loader: Loader, device: Device, pixels: Region) -> Array:
        """The kernels' quantities for these entries of its other dimensions."""

    @abstractmethod
    def judged(self, reference: Reference, pixels: Region, claimed: Array) -> Array:
        """The claimed quantities where the reference agrees, and its values where it does not."""

    def count_inputs(self, loader: Loader) -> None:
        """Report the cases among its inputs, if `solved` does not."""

    # What they share

    @cached_property
    def function(self) -> FittedFunction:
        free = [find_varied(self.source, each.operand) for each in self.coefficients]
        return FittedFunction.of(self.source, free)

    @cached_property
    def series(self) -> FitSeries:
        return FitSeries(self.function.data, self.source.frame.shape, self.over)

    @property
    def observed(self) -> Stage:
        return self.source.inputs[OBSERVED]

    @property
    def names(self) -> list[str]:
        """Of the quantities that are the same for any kind of fit."""
        return names_of(self.coefficients)

    @property
    def bounds(self) -> tuple[tuple[float, float], ...]:
        return tuple((each.low, each.high) for each in self.coefficients)

    @property
    def first_start(self) -> tuple[float, ...]:
        return tuple(each.start for each in self.coefficients)

    @cached_property
    def problem(self) -> Problem:
        starts = [
            tuple(_start(x, k, n) for k, x in enumerate(self.coefficients))
            for n in range(self.starts)
        ]
        return Problem(self.function, len(self.function.data), self.key, self.rules, tuple(starts))

    @cached_property
    def rounding(self) -> float:
        """The share by which the two sides' data may differ. Positions have a tolerance."""
        blends = any(isinstance(x, Resampled) and x.blends for _, x in stages_of([self.source]))
        return 1e-5 if blends else 1e-8

    def where_judged(self, claimed: Array) -> Array:
        """The claimed coefficients, or the start where there are none."""
        coefficients = claimed[: len(self.coefficients)]
        return np.where(np.isnan(coefficients), np.array(self.first_start)[:, None], coefficients)

    def widened(self, picks: Region) -> Region:
        return range(self.frame.shape[0]), *picks[1:]

    def start(self, picks: Region, device: Device) -> Fold[Portion, Loader]:
        return _Solving(self, picks, device)

    def start_exact(self, picks: Region, places: Sequence[Array]) -> Fold[Portion, Reference]:
        return _Judging(self, picks, places)

    @cached_property
    def program(self) -> Program:
        return Program(Plan.of([self.source], "cpu"), [None])

    def checked(self, reference: Reference, pixels: Region) -> Array:
        """The solver gives the same bits anywhere, so its claim for some pixels is made anew."""
        claimed = self.solved(loader_on_cpu(self.program, reference.held), CpuDevice(), pixels)
        return self.judged(Reference(reference.held), pixels, claimed)

    def unfolded_in_float64(self, reference: Reference, indices: Indices) -> Evaluated:
        wanted = [np.unique(positions) for positions in indices.positions[1:]]
        values = self.checked(reference, tuple(as_picks(x.tolist()) for x in wanted))
        places = (np.searchsorted(x, indices.along(dim)) for dim, x in enumerate(wanted, 1))
        return Evaluated(values[(indices.along(0), *places)])

    def in_float64(self, reference: Reference, indices: Indices, form: Form) -> Evaluated:
        known = held_at_indices(reference.held, self.key, indices)
        values = (
            self.unfolded_in_float64(reference, indices).value if known is None else known.codes
        )
        return Evaluated(
            reference.round_result(values, "float64" if form == "float64" else "float32")
        )

    def count_left_out(self, loader: Loader, data: Sequence[Array]) -> None:
        if self.loss != "linear":
            count = int(np.count_nonzero(self.function.observed(data) <= 0))
            loader.tally({(self.key, case): count for case in _NOT_POSITIVE})

    def counted(self, values: Array) -> dict[tuple[str, str], int]:
        m, status = len(self.coefficients), values[2 * len(self.coefficients) + 2]
        is_uncertain = (values[m : 2 * m] > abs(values[:m])).any(0)
        cases = *(status == number for number in range(1, 5)), is_uncertain
        return {(self.key, x): int(case.sum()) for x, case in zip(_WARNINGS, cases, strict=True)}

    @property
    def case_warnings(self) -> Mapping[str, str]:
        return _WARNINGS | _NOT_POSITIVE

    @property
    def not_covered(self) -> str:
        return "whether another start fits better"

    @property
    def operands(self) -> Mapping[str, Input]:
        return self.source.operands

    @property
    def input_pixels(self) -> float:
        return self.series.length

    @property
    def own_steps(self) -> float:
        """About eight turns of the model, with its derivatives."""
        turn = self.source.effort.steps * (1 + len(self.coefficients))
        return 8 * self.starts * turn * self.input_pixels

    def node(self, recipe: RecipeWriter) -> Node:
        free = [
            {"name": x.name, "operand": x.operand, "bounds": f"{x.low}:{x.high}"}
            for x in self.coefficients
        ]
        settings = {"free": free, "over": self.over_as_given, "loss": self.loss}
        inputs = {"values": self.operands[""], OBSERVED: self.operands[OBSERVED]}
        nodes = {name: recipe.node(operand) for name, operand in inputs.items()}
        return Node("fit", settings | {"starts": self.starts}, nodes)

    def describe(self) -> str:
        return self.summary

    @property
    def report_rows(self) -> Mapping[str, str]:
        return {"fit": self.summary}


def _start(coefficient: Coefficient, place: int, number: int) -> float:
    """Further starts are spread between two bounds, or else from a tenth to ten times the first."""
    _, _, first, low, high, _ = coefficient
    if not number:
        return first
    share = (0.5 + number * math.sqrt((2, 3, 5, 7, 11, 13, 17, 19)[place])) % 1
    if math.isfinite(high - low):
        return low + share * (high - low)
    origin = next(filter(math.isfinite, (low, high)), 0.0)
    distance = first - origin or (-1.0 if origin == high else 1.0)
    return origin + distance * math.pow(100, share - 0.5)


def _within(picks: Region, window: Sequence[slice]) -> Region:
    return tuple(entries[span] for entries, span in zip(picks, window, strict=True))


class _Solving(Fold[Portion, Loader]):
    """Each portion has pixels of its own, so there is nothing to merge."""

    def __init__(self, stage: Fitted, picks: Region, device: Device) -> None:
        self._stage, self._pixels, self._device = stage, picks[1:], device
        self._values = np.empty(tuple(map(len, picks)))

    def add(self, piece: Portion, side: Loader) -> None:
        values = self._stage.solved(side, self._device, _within(self._pixels, piece.window))
        self._values[(slice(None), *piece.window)] = values
        self._stage.count_inputs(side)
        side.tally(self._stage.counted(values))

    def merge(self, piece: Portion, share: None) -> None:
        pass

    def finish(self) -> Array:
        return self._values


class _Judging(Fold[Portion, Reference]):
    def __init__(self, stage: Fitted, picks: Region, places: Sequence[Array]) -> None:
        self._stage, self._quantities, self._places = stage, places[0], places[1:]
        self._pixels = tuple(
            as_picks(as_positions(entries)[at].tolist())
            for entries, at in zip(picks[1:], self._places, strict=True)
        )
        self._values = np.full(tuple(map(len, places)), np.nan)

    def add(self, piece: Portion, side: Reference) -> None:
        pairs = zip(self._places, piece.window, strict=True)
        window = [slice(*np.searchsorted(at, (span.start, span.stop))) for at, span in pairs]
        if all(pixels := _within(self._pixels, window)):
            values = self._stage.checked(side, pixels)
            self._values[(slice(None), *window)] = values[self._quantities]

    def merge(self, piece: Portion, share: None) -> None:
        pass

    def finish(self) -> Array:
        return self._values
