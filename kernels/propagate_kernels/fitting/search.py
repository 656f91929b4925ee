"""Run the solver's kernels until every problem has ended.

Lanes do not affect each other. So the few that take long are set aside, and go on with those of
other batches, and no bit depends on that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from propagate_kernels.calls import call_for
from propagate_kernels.cpu.launch import CpuDevice
from propagate_kernels.device import Device
from propagate_kernels.evaluation import arguments_on, launch_on
from propagate_kernels.fitting import step
from propagate_kernels.fitting.step import Rules, State
from propagate_kernels.fitting.sums import Model, Sums, ahead, count_sums, with_one_more
from propagate_kernels.graph import Array

_FEW = 128
"""With so few lanes, a turn takes less time than Python does to launch it."""


class Problem(NamedTuple):
    model: Model
    operands: int
    """How many arrays of data the model takes. Any further ones were computed from them ahead."""
    key: Hashable
    """Identifies the model in the cache of graphs."""
    rules: Rules
    starts: tuple[tuple[float, ...], ...]

    @property
    def unknowns(self) -> int:
        return len(self.rules.bounds)


Data = Sequence[Array]
"""Each has the series down its first axis, and the lanes along its second. Either may be 1 long."""


class _Batch(NamedTuple):
    data: Data
    state: Array
    places: Array
    """The column of the outcomes that each lane fills."""

    def only(self, lanes: Array) -> _Batch:
        is_alone = len(self.places) == 1
        data = [x if x.shape[1] == 1 and not is_alone else x.take(lanes, 1) for x in self.data]
        return _Batch(data, self.state.take(lanes, -1), self.places[lanes])


def _joined(batches: Sequence[_Batch]) -> _Batch:
    if len(batches) == 1:
        return batches[0]
    data = (
        [np.broadcast_to(x, (len(x), len(batch.places))) for x in batch.data] for batch in batches
    )
    _, states, places = zip(*batches, strict=True)
    joined = [np.hstack(parts) for parts in zip(*data, strict=True)]
    return _Batch(joined, np.concatenate(states, -1), np.concatenate(places))


def _first_state(problem: Problem, start: Sequence[float], lanes: int) -> Array:
    nothing = Sums.of([0.0] * count_sums(problem.unknowns), problem.unknowns)
    rows = State(step.SEARCHING, 0, 0, start, nothing, start, nothing).rows
    padded = lanes | 8  # rows that lie a power of two apart would evict each other from the cache
    return np.repeat(np.array(rows, float)[:, None, None], padded, 2)[..., :lanes]


def _adding(device: Device, problem: Problem, state: Array, data: Data) -> Callable[[], None]:
    """A function that adds the data to the sums at the trial."""
    *_, trial, at_trial = State.of(list(state), problem.unknowns)
    inputs = tuple(data[: problem.operands]), tuple(data[problem.operands :])
    trace, sums = partial(with_one_more, problem.model, problem.rules.loss), at_trial.rows
    call = call_for(trace, (tuple(sums), tuple(trial), *inputs), problem.key)
    return device.updating(call.listing, arguments_on(device, call), sums, max(map(len, data)))


def _made_ahead(problem: Problem, data: Data) -> Sequence[Array]:
    zeros = ((np.float64(0),) * n for n in (count_sums(problem.unknowns), problem.unknowns))
    trace = partial(ahead, problem.model, problem.rules.loss)
    call = call_for(trace, (*zeros, tuple(data)), (problem.key, ahead))
    shape = np.broadcast_shapes(*(array.shape for array in data))
    return launch_on(CpuDevice(), call, shape)[0] if call.listing.outputs else []


def _stepping(device: Device, problem: Problem, state: Array) -> Callable[[], None]:
    rows = tuple(state)
    call = call_for(partial(step.next_state, problem.rules), (rows,), problem.rules)
    return device.updating(call.listing, arguments_on(device, call), rows, 1)


def _outcome(device: Device, problem: Problem, state: Array) -> Array:
    key = problem.rules, step.outcome
    call = call_for(partial(step.outcome, problem.rules), (tuple(state),), key)
    rows = list(map(device.fetch, launch_on(device, call, state.shape[1:])[0]))
    device.wait()
    return np.concatenate(rows)


def _best_of(outcomes: Array) -> Array:
    """Pick among the starts on the second axis: most values, least cost, then lowest status."""
    if outcomes.shape[1] == 1:
        return outcomes[:-1, 0]
    *_, count, status, cost = outcomes
    best = np.lexsort((status, cost, -count, np.isnan(cost)), axis=0)[0]
    return outcomes[:-1, best, np.arange(len(best))]


def fit_each(
    device: Device, problem: Problem, batches: Iterable[tuple[Data, Array]], lanes: int
) -> Array:
    """The rows of `step.outcome` but the cost. Each batch comes with its lanes' places."""
    outcomes = np.empty((2 * problem.unknowns + 4, len(problem.starts) * lanes))
    waiting: list[_Batch] = []

    def run(batch: _Batch) -> None:
        state, is_left = _most_of_the_way(device, problem, batch)
        outcomes[:, batch.places] = _outcome(device, problem, state)
        if is_left.any():
            on_host = device.fetch(state)
            device.wait()
            waiting.append(batch._replace(state=on_host).only(np.flatnonzero(is_left)))

    def resume() -> None:
        batch = _joined(waiting)
        waiting.clear()
        run(batch)

    for operands, places in batches:
        # On a GPU, moving more arrays would take longer than the arithmetic that they save.
        data = [*operands, *(_made_ahead(problem, operands) if device.name == "cpu" else ())]
        for number, start in enumerate(problem.starts):
            run(_Batch(data, _first_state(problem, start, len(places)), places + number * lanes))
            if sum(len(batch.places) for batch in waiting) > len(places) // 2:
                resume()
    while waiting:
        resume()
    return _best_of(outcomes.reshape(len(outcomes), -1, lanes))


def _most_of_the_way(device: Device, problem: Problem, batch: _Batch) -> tuple[Array, Array]:
    """The state on the device once few lanes are still searching, and which those are."""
    state, *data = device.load_all([batch.state, *batch.data])
    add, advance = _adding(device, problem, state, data), _stepping(device, problem, state)
    while True:
        add()
        advance()
        status = device.fetch(state[0, 0])
        device.wait()
        is_left = status == step.SEARCHING
        if np.count_nonzero(is_left) <= (len(is_left) // 3 if len(is_left) > _FEW else 0):
            return state, is_left


def sums_of_lanes(device: Device, problem: Problem, at: Sequence[float], data: Data) -> Array:
    """A row for each of the sums."""
    lanes = max(array.shape[1] for array in data)
    sums, *loaded = device.load_all([np.zeros((count_sums(len(at)), 1, lanes)), *data])
    trace, rows = partial(with_one_more, problem.model, problem.rules.loss), tuple(sums)
    call = call_for(trace, (rows, tuple(map(np.float64, at)), tuple(loaded)), problem.key)
    device.update(call.listing, arguments_on(device, call), rows, max(map(len, data)))
    on_host = device.fetch(sums)
    device.wait()
    return np.array(on_host[:, 0])


def fit_once(problem: Problem, sums_at: Callable[[Array], Array]) -> Array:
    """As `fit_each`, for one problem whose sums come from a pass over all of its data."""
    device, outcomes = CpuDevice(), []
    for start in problem.starts:
        state = _first_state(problem, start, 1)
        advance, rows = _stepping(device, problem, state), state[:, 0, 0]
        while rows[0] == step.SEARCHING:
            sums = sums_at(np.array(State.of(list(rows), problem.unknowns).trial))
            rows[-len(sums) :] = sums
            advance()
        outcomes.append(_outcome(device, problem, state))
    return _best_of(np.stack(outcomes, 1))[:, 0]
