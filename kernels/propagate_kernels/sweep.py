"""Try each launch shape of a kernel on its live operands, and find one that is right and faster."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

import numpy as np

from propagate_kernels.calls import Call
from propagate_kernels.device import Choice, Device, Disagreement, GpuFailure, LaunchShape
from propagate_kernels.evaluation import arguments_on, choose_device
from propagate_kernels.graph import Array, DeviceArray, Listing

Clock = Callable[[], float]
Screen = Callable[[Sequence[Array]], str | None]
"""Says how some results differ from float64, if they do."""

LEAST_GAIN = 0.03
_FIRST_JUNK, _LATER_JUNK = 0xA5, 0x5A
"""What the buffers are filled with. They differ, so that a pixel which no launch writes shows."""
_SAMPLE_SECONDS, _MOST_REPEATS = 0.002, 200
_HEATS, _FINALS = 5, 21
"""Rounds of timing: of all the rivals, and then of the best one against the default."""


class Results(NamedTuple):
    arrays: list[Array]
    counts: list[int]


class Trial(Protocol):
    """One kernel, with its operands in place."""

    @property
    def choice(self) -> Choice: ...

    def results(self, shape: LaunchShape, junk: int) -> Results:
        """Launch it into buffers that are full of the byte `junk`, and fetch what it gives."""

    def repeat(self, shape: LaunchShape, times: int) -> None:
        """Launch it, and wait for the end."""


class Verdict(NamedTuple):
    choice: Choice
    status: Literal["faster", "default", "wrong"]
    """`wrong`: the default shape is wrong, so no other can be compared with its bits."""
    shape: LaunchShape
    """The fastest of those that are right, or the default."""
    gain: float
    """The default's time over that one's."""
    noise: float
    refused: dict[LaunchShape, str]
    untried: tuple[LaunchShape, ...] = ()
    """The candidates for which no time was left."""


def sweep(trial: Trial, screen: Screen, clock: Clock, deadline: float = math.inf) -> Verdict:
    """Screen each shape, time those that are right, and set the best against the default.

    Past the deadline, it goes on with the candidates that it has screened by then.
    """
    choice = trial.choice
    refused: dict[LaunchShape, str] = {}
    default = choice.default
    usual, fault = _screened(trial, default, _FIRST_JUNK, screen, None)
    if fault:
        refused[default] = fault
    tried: list[LaunchShape] = []
    for shape in dict.fromkeys((default, *choice.candidates)):
        if len(tried) > 1 and clock() > deadline:
            break
        tried.append(shape)
        _, fault = _screened(trial, shape, _LATER_JUNK, screen, usual)
        if fault:
            refused.setdefault(shape, fault)
    if default in refused:
        return Verdict(choice, "wrong", default, 1.0, 0.0, refused)
    rivals = [shape for shape in tried if shape not in refused and shape != default]
    untried = tuple(candidate for candidate in choice.candidates if candidate not in tried)
    if not rivals:
        return Verdict(choice, "default", default, 1.0, 0.0, refused, untried)

    (once,) = _timed(trial, [default], 1, 1, clock)[default]
    repeats = max(1, min(_MOST_REPEATS, round(_SAMPLE_SECONDS / max(once, 1e-9))))
    heats = _timed(trial, rivals, _HEATS, repeats, clock)
    best = min(rivals, key=lambda shape: statistics.median(heats[shape]))
    # The best of many is partly the luckiest, so it is timed afresh.
    finals = _timed(trial, [default, best], _FINALS, repeats, clock)
    gains = [old / max(new, 1e-12) for old, new in zip(finals[default], finals[best], strict=True)]
    low, gain, high = statistics.quantiles(gains, n=4)
    noise = max(high - low, LEAST_GAIN)
    return Verdict(
        choice, "faster" if gain - 1 > noise else "default", best, gain, noise, refused, untried
    )


def _screened(
    trial: Trial, shape: LaunchShape, junk: int, screen: Screen, usual: Results | None
) -> tuple[Results | None, str | None]:
    """A shape's results, and what is wrong with them, if anything. `usual` are the default's."""
    try:
        results = trial.results(shape, junk)
    except Disagreement:
        return None, "it disagrees with the CPU on its self-test"
    except GpuFailure as error:
        if shape == trial.choice.default:
            raise
        return None, f"it does not run: {error}"
    fault = screen(results.arrays)
    if fault is None and usual is not None and not _same_bits(results, usual):
        fault = "its bits or its counts are not the default's"
    return results, fault


def _same_bits(first: Results, second: Results) -> bool:
    """Whether the arrays and the counts are the same, taking all NaNs for one."""
    for array, other in zip(first.arrays, second.arrays, strict=True):
        differs = array.view(f"u{array.itemsize}") != other.view(f"u{array.itemsize}")
        if not (np.isnan(array[differs]) & np.isnan(other[differs])).all():
            return False
    return first.counts == second.counts


def _timed(
    trial: Trial, shapes: Sequence[LaunchShape], rounds: int, repeats: int, clock: Clock
) -> dict[LaunchShape, list[float]]:
    """Each shape's seconds in each round. The order alternates, so that a drift favours none."""
    seconds: dict[LaunchShape, list[float]] = {shape: [] for shape in shapes}
    for number in range(rounds):
        for shape in reversed(shapes) if number % 2 else shapes:
            started = clock()
            trial.repeat(shape, repeats)
            seconds[shape].append(clock() - started)
    return seconds


def junk_array(shape: tuple[int, ...], dtype: str, byte: int) -> Array:
    array = np.empty(shape, dtype)
    array.reshape(-1).view("u1")[:] = byte
    return array


@contextmanager
def trial_of(call: Call, size: tuple[int, ...], backend: str) -> Iterator[Trial]:
    """A trial of the kernel that `launch_on` would launch. The result needs a pixel and an axis."""
    device = choose_device(backend)
    with device.session():
        yield _ElementwiseTrial(device, call.listing, arguments_on(device, call), size)


class _ElementwiseTrial:
    def __init__(
        self, device: Device, listing: Listing, args: list[DeviceArray], size: tuple[int, ...]
    ) -> None:
        self._device, self._listing, self._args, self._size = device, listing, args, size
        self._outs = [device.empty(size, dtype) for dtype in listing.output_dtypes]
        self.choice = device.choice_for(listing, args, self._outs)

    def results(self, shape: LaunchShape, junk: int) -> Results:
        device = self._device
        outs = device.load_all(
            [junk_array(self._size, t, junk) for t in self._listing.output_dtypes]
        )
        device.wait()  # so that a launch which is not waited for leaves the junk to be read
        counts = device.launch(self._listing, self._args, outs, lambda _: shape)
        arrays = [device.fetch(out) for out in outs]
        device.wait()
        return Results(arrays, counts)

    def repeat(self, shape: LaunchShape, times: int) -> None:
        for _ in range(times):
            self._device.launch(self._listing, self._args, self._outs, lambda _: shape)
        self._device.wait()
