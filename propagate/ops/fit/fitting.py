"""Check what is asked of a fit, and make its stage and a stage for each of its quantities."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from propagate import units
from propagate.conventions.spec import Constant
from propagate.engine.carried import labelled_like
from propagate.engine.selection import View, select
from propagate.engine.stage import Builder, Input, Stage, require_at_hand, with_precision
from propagate.errors import PropagateError, unknown
from propagate.meaning import Label
from propagate.node import Node
from propagate.ops.declaration import Product, Setup
from propagate.ops.fit.clusters import clusters_of
from propagate.ops.fit.each import FittedEach
from propagate.ops.fit.function import OBSERVED
from propagate.ops.fit.overall import FittedOverall
from propagate.ops.fit.stage import Coefficient, Fitted, names_of
from propagate.ops.formula.apply import formula_stage
from propagate.ops.formula.stage import ModelCall
from propagate.ops.operands import stated
from propagate.ops.reduce.reduction import Reduction, dimensions_of, frame_without
from propagate.ops.sensitivity.stages import depends_on, unchanged
from propagate.ops.sensitivity.varied import find_varied, operands_in
from propagate.parameters import LOSSES
from propagate.raster.broadcast import broadcast
from propagate.raster.dates import time_axis
from propagate.raster.frame import DESCRIPTION, Coordinate, Frame
from propagate.report import FIT_LEGEND

MOST_FREE, MOST_STARTS, LONGEST_SERIES = 8, 100, 2**22
QUANTITY = "quantity"

Bounds = tuple[float, float]


class Fit(NamedTuple):
    free: Mapping[str, Bounds]
    over: object = None
    loss: str = "linear"
    starts: int = 1
    observed: object = None
    """As a command or a job gives it."""
    operands: Mapping[str, str] = {}
    """For a name from `let`, the operand that it is in the chain."""

    def require_valid(self) -> None:
        if not 0 < len(self.free) <= MOST_FREE:
            raise PropagateError(f"`free` names 1 to {MOST_FREE} numbers, not {len(self.free)}.")
        if self.loss not in LOSSES:
            raise unknown("loss", self.loss, LOSSES)
        if not isinstance(self.starts, int | np.integer) or not 0 < self.starts <= MOST_STARTS:
            raise PropagateError(f"`starts` is from 1 to {MOST_STARTS}, not {self.starts!r}.")
        if self.over == "none" and len(self.free) > 1:
            raise PropagateError("with `over` none, each value gives one unknown. Free only one.")


def require_kernel(backend: str | None) -> None:
    if backend == "reference":
        raise PropagateError("a fit has no reference back end. It computes in float64 in any case.")


def parse_free(given: Any) -> dict[str, Bounds]:
    """From names, texts such as `kappa=0:`, or a mapping of names to pairs, texts or None."""
    if isinstance(given, Mapping):
        items = list(given.items())
    else:
        texts = given if isinstance(given, list | tuple) else [given]
        items = [str(text).partition("=")[::2] for text in texts]
    free: dict[str, Bounds] = {}
    for typed, bounds in items:
        if (name := str(typed).strip().replace("-", "_")) in free:
            raise PropagateError(f"`free` has {name} twice.")
        ends = (bounds or ":").split(":") if isinstance(bounds, str | None) else bounds
        try:
            low, high = (
                usual if end is None or not str(end).strip() else float(end)
                for end, usual in zip(ends, (-math.inf, math.inf), strict=True)
            )
        except (TypeError, ValueError):
            low = high = math.nan
        if not low < high:
            raise PropagateError(
                f"the bounds of {name} are two numbers in its own unit, the lower first, as in 0:2 "
                f"or 0:, and not {bounds!r}."
            )
        free[name] = low, high
    return free


def fitted(result: Stage, observed: Input, fit: Fit) -> Fitted:
    fit.require_valid()
    if not isinstance(observed, Stage):
        raise PropagateError("`observed` is a number, and must be a raster, an array or a column.")
    if not (result.is_bare or observed.is_bare):
        _require_one_frame(result, observed)
    product = Product(unchanged, ("", OBSERVED), "fit", "fit", masks_nodata=False)
    operands = {"": result, OBSERVED: observed}
    pair: Stage = formula_stage(
        product,
        operands,
        ModelCall("fit", {}, operands, result.backend or "auto"),
        Setup((product,)),
    )
    require_at_hand(pair, "fit")
    precision, (pair,) = pair.precision, with_precision([pair], "float64")
    coefficients = _coefficients(pair, fit, _unit_for_a_prefactor(result, observed, fit))
    frame = pair.frame
    is_overall = fit.over == "all" or (fit.over is None and len(frame.dims) == 1)
    over: list[str] = []
    if not (is_overall or fit.over == "none"):
        over = _dimensions_over(pair, fit.over)
        is_overall = len(over) == len(frame.dims)
    if not frame.dims or 0 in frame.shape:
        raise PropagateError(f"there is nothing to fit: the values have the shape {frame.shape}.")
    names = names_of(coefficients)
    if twice := {name for name in names if [*names, "covariance"].count(name) > 1}:
        raise PropagateError(f"a fit gives {min(twice)} itself. Rename that coefficient.")
    what = f"{', '.join(x.name for x in coefficients)} by the loss {fit.loss}"
    fields: dict[str, Any] = {
        "label": Label(
            "fit", f"fit of {result.label.long_name or result.label.name}", is_of_a_fit=True
        ),
        "key": uuid.uuid4().hex,
        "source": pair,
        "coefficients": coefficients,
        "loss": fit.loss,
        "starts": int(fit.starts),
    }
    stage: Fitted
    if is_overall:
        over, clusters, errors = clusters_of(frame, len(coefficients))
        stage = FittedOverall(
            frame=_with_quantities(Frame({}), names + ["covariance"] * len(coefficients) ** 2),
            over=tuple(map(frame.dims.index, over)),
            over_as_given="all",
            clusters=clusters,
            own_precision="float64",
            summary=f"{what}, over all values, {errors}",
            **fields,
        )
    else:
        along = " and ".join(f"{frame.sizes[dim]:,} along {dim}" for dim in over)
        stage = FittedEach(
            frame=_with_quantities(frame_without(frame, over), names),
            over=tuple(map(frame.dims.index, over)),
            over_as_given=over or "none",
            own_precision=precision,
            summary=f"{what}, {f'over {along}' if over else 'at each value'}",
            **fields,
        )
    _require_observed_along(stage, frame.dims if is_overall else over)
    if stage.series.length > LONGEST_SERIES:
        raise PropagateError(
            f"each fit would take {stage.series.length:,} values, and the limit is "
            f"{LONGEST_SERIES:,}. Choose a smaller area or period, or `over` all."
        )
    return replace(stage, warnings=tuple(x for free in stage.function.free for x in free.warnings))


def _require_one_frame(result: Stage, observed: Stage) -> None:
    """Refuse grids or dates that differ, in a message that calls the two sides by name."""
    frames = {"the model": result.frame, OBSERVED: observed.frame}
    if all(size > 1 for frame in frames.values() for size in frame.shape):
        broadcast(frames)


def _require_observed_along(stage: Fitted, dims: Sequence[str]) -> None:
    """Refuse to compare one observation with the model's value on every date."""
    frame, observed = stage.source.frame, stage.function.observed(stage.function.data)
    observed_dims = {frame.dims[x.axis] for x in observed.placement.dims if x.axis is not None}
    if lacking := [dim for dim in dims if dim not in observed_dims and frame.sizes[dim] > 1]:
        raise PropagateError(
            f"the model has {frame.sizes[lacking[0]]:,} values along {lacking[0]}, and `observed` "
            "has no such dimension. If that is a table's column, name its column of dates with "
            "time=. Otherwise select or reduce the model's inputs first."
        )


def _dimensions_over(pair: Stage, over: Any) -> list[str]:
    try:
        return dimensions_of(pair, Reduction("", over), time_axis(pair.frame))
    except PropagateError:
        raise PropagateError(
            f"there is no {over or 'time or stack of bands'} to fit over. `over` takes all, for "
            f"one set of coefficients; none, to solve at each value; "
            f"or {', '.join(pair.frame.dims)}."
        ) from None


def _coefficients(pair: Stage, fit: Fit, of_prefactor: str | None) -> tuple[Coefficient, ...]:
    varied = {name: find_varied(pair, fit.operands.get(name, name)) for name in fit.free}
    for (first, a), (second, b) in itertools.combinations(varied.items(), 2):
        if a.is_used_as(b.user, b.short_name, b.operand):
            raise PropagateError(f"{first} and {second} are one quantity. Free it once.")
    coefficients = []
    for name, (low, high) in fit.free.items():
        start = varied[name].operand
        if not (isinstance(start, Constant) and start.is_scalar and math.isfinite(start.number)):
            raise PropagateError(f"{name} is free, so give it one number, to start from.")
        if not low <= start.number <= high:
            raise PropagateError(f"{name} starts at {start}, outside its bounds {low:g}:{high:g}.")
        unit = start.units or (of_prefactor if varied[name].short_name == "prefactor" else None)
        coefficients.append(
            Coefficient(name, fit.operands.get(name, name), start.number, low, high, unit)
        )
    return tuple(coefficients)


def _unit_for_a_prefactor(result: Stage, observed: Stage, fit: Fit) -> str | None:
    """Raises unless the two can be equal. A free prefactor with no unit takes the observed one."""
    model, data = stated("the model", result), stated(OBSERVED, observed)
    in_db = [units.is_decibel(x.label.units) or x.label.holds_decibels for x in (result, observed)]
    if any(in_db) and fit.loss != "linear":
        raise PropagateError(
            f"the loss {fit.loss} is for powers. Values in dB take the loss linear."
        )
    is_a_formula = result.label.units is None and result.label.name == "result"
    if in_db[0] != in_db[1] and not is_a_formula and (in_db[1] or data.text is not None):
        sides = ("the model", "`observed`") if in_db[0] else ("`observed`", "the model")
        raise PropagateError(
            f"{sides[0]} is in dB, and {sides[1]} is not. Convert one, as with '=10**(x/10)'."
        )
    if model.text is None or data.text is None or units.is_same(model.text, data.text):
        return None
    if model.is_plain and data.is_plain:
        return None
    if model.is_plain and any(name.endswith("prefactor") for name in fit.free):
        return data.text
    raise PropagateError(
        f"the model gives {model.text}, and `observed` is in {data.text}. Convert one, or if the "
        f"values are right as they are, give `observed` units={model.text}."
    )


def _with_quantities(frame: Frame, names: Sequence[str]) -> Frame:
    coords = {key: coord for key, coord in frame.coords.items() if key != DESCRIPTION}
    coords[DESCRIPTION] = Coordinate((QUANTITY,), np.array(names))
    return replace(frame, sizes={QUANTITY: len(names), **frame.sizes}, coords=coords)


def quantities(stage: Fitted) -> list[Stage]:
    """A stage for each, with its own name and unit."""
    observed, free = stage.observed, stage.coefficients
    of_residuals = {"linear": units.of_a_difference(observed.label.units), "db": "dB", "gamma": "1"}
    texts = [
        *((f"fitted {x.name}{_as_a_rate(stage, x)}", x.units) for x in free),
        *((f"standard error of {x.name}", units.of_a_difference(x.units)) for x in free),
        ("root mean square of the residuals", of_residuals[stage.loss]),
        ("number of values", "1"),
        (f"status: {FIT_LEGEND}", None),
    ]
    whole, frame, stages = View.whole(stage.frame.shape), stage.frame.without(QUANTITY), []
    for place, name in enumerate(stage.names):
        selected = labelled_like(
            select(stage, whole.indexed([place, *whole.picks[1:]])), frame, None
        )
        label = Label(name, *texts[place], is_of_a_fit=True)
        stages.append(replace(selected, label=label))
    return stages


def _as_a_rate(stage: Fitted, coefficient: Coefficient) -> str:
    """What a coefficient within a Boltzmann prefactor refers to. `Coefficients` reads it back."""
    varied, texts = find_varied(stage.source, coefficient.operand), set()
    for use in operands_in(stage.source):
        is_within = isinstance(use.operand, Stage) and depends_on(use.operand, varied)
        is_itself = varied.is_used_as(use.user, use.short_name, use.operand)
        if use.short_name == "prefactor" and (is_within or is_itself):
            texts.add(use.user.operands.get("reference_temperature", "none"))
    is_known = len(texts) == 1 and not isinstance(reference := texts.pop(), Stage)
    return f" (reference temperature: {reference})" if is_known else ""


def from_node(node: Node, builder: Builder, name: str) -> Stage:
    settings = node.settings
    free = parse_free({entry["name"]: entry["bounds"] for entry in settings["free"]})
    operands = {entry["name"]: entry["operand"] for entry in settings["free"]}
    fit = Fit(free, settings["over"], settings["loss"], settings["starts"], operands=operands)
    return fitted(builder.values(node, name), builder.build(node.inputs[OBSERVED], OBSERVED), fit)
