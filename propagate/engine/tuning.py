"""Find the fastest shapes for a plan's kernels, among those that give the right bits."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propagate.engine import chunks, tuned
from propagate.engine.backends import decide
from propagate.engine.compare import Comparison, Strip, has_value
from propagate.engine.plan import Plan
from propagate.engine.positions import Tallies
from propagate.engine.program import Launch, Program, Workspace, kernel_errors
from propagate.formats.handles import many_reads
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Packing
from propagate.raster.indexing import (
    Region,
    Shape,
    Window,
    as_positions,
    ceil_div,
    extent,
    grow,
    region_of,
    windows,
)
from propagate_kernels.cpu.compiler import with_subnormals
from propagate_kernels.evaluation import evaluate
from propagate_kernels.graph import Listing
from propagate_kernels.sweep import Clock, Screen, Trial, Verdict, sweep, trial_of

WINDOW_PIXELS = 2**14
_PLACES = (0.0, 0.25, 0.5, 0.75, 1.0)
"""Where the windows lie along the diagonal. The last has the ends of rows, whose code differs."""


class Oracle:
    """Judges each candidate's results against float64, in a few windows of one launch."""

    def __init__(self, launch: Launch, around: Shape | None = None) -> None:
        """With `around`, one more window is judged, which holds that pixel."""
        plan, packings = launch.program.plan, launch.program.packings
        parts = _windows(_shape_of(launch), around)
        self._strips: list[tuple[int, Window, Strip]] = []
        for number, (result, packing) in enumerate(zip(plan.results, packings, strict=True)):
            for part in parts:
                strip = Strip(plan, result, launch.held, _positions(part, launch.region), packing)
                self._strips.append((number, part, strip))
        self.has_judged = False
        """Whether any pixel was well enough conditioned to vouch for a result."""

    @property
    def has_finite_pixel(self) -> bool:
        return any(np.isfinite(strip.expected).any() for *_, strip in self._strips)

    def __call__(self, arrays: Sequence[Array]) -> str | None:
        """What is wrong with a candidate's results, or None if nothing is."""
        comparison = Comparison()
        with np.errstate(all="ignore"):
            for number, part, strip in self._strips:
                comparison.add(strip.compare(arrays[number][part]))
        self.has_judged |= comparison.checked > 0
        if not comparison.failed:
            return None
        return f"{comparison.failed:,} pixels differ from float64. {comparison.worst}"


def _windows(shape: Shape, around: Shape | None) -> list[Window]:
    """The windows to judge by. Each is some whole rows, or a part of a very long one."""
    size = grow((*(1 for _ in shape[:-1]), min(shape[-1], WINDOW_PIXELS)), shape, (), WINDOW_PIXELS)
    starts = {
        tuple(round(place * (length - side)) for length, side in zip(shape, size, strict=True))
        for place in _PLACES
    }
    if around is not None:
        starts.add(
            tuple(min(at, n - side) for at, n, side in zip(around, shape, size, strict=True))
        )
    return [
        tuple(slice(first, first + side) for first, side in zip(start, size, strict=True))
        for start in sorted(starts)
    ]


def _positions(part: Window, region: Region) -> list[Array]:
    return [as_positions(picks[span]) for span, picks in zip(part, region, strict=True)]


def _shape_of(launch: Launch) -> Shape:
    return tuple(map(len, launch.region))


BUDGET_SECONDS = 50.0
_CHUNKS_TRIED = 9


class Finding(NamedTuple):
    """What tuning found for one kernel."""

    name: str
    verdict: Verdict | None = None
    """None if it was not swept."""
    remark: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.verdict is not None and self.verdict.status == "wrong"


NO_PIXEL = "float64 gives no finite pixel to judge by, so nothing was saved"
INCONCLUSIVE = "in float32 it cancels or overflows wherever it was judged, so nothing was saved"
NO_TIME = "left out, for lack of time"


class Tuner:
    """Sweeps each kernel once, however many plans have it."""

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self._clock, self._deadline = clock, clock() + BUDGET_SECONDS
        self._swept: set[str] = set()

    @property
    def has_time(self) -> bool:
        return self._clock() < self._deadline

    def of_plan(
        self,
        name: str,
        plan: Plan,
        packings: Sequence[Packing | None] = (),
        tile: Shape | None = None,
    ) -> list[Finding]:
        """Sweep a plan's kernels. An unfused stage, such as a reduction, has some of its own."""
        # On the CPU, since a CUDA kernel that is wrong is to be refused, and not to stop the sweep.
        program = Program(replace(plan, backend="cpu"), packings or [None for _ in plan.results])
        backend = decide(plan.backend, lambda: plan.effort, is_resident=False).backend
        findings: dict[Listing, Finding | None] = {}
        with many_reads(), with_subnormals(), kernel_errors():
            for window in _windows_to_try(plan, tile):
                for listing, launch in _launches(program, window).items():
                    if listing not in findings or _lacks_pixels(findings[listing]):
                        suffix = "" if launch.program is program else ", an inner step"
                        findings[listing] = self._of_launch(name + suffix, launch, backend)
                if not any(map(_lacks_pixels, findings.values())):
                    break
        judged = [finding for finding in findings.values() if finding is not None]
        swept = [finding for finding in judged if not _lacks_pixels(finding)]
        return swept if len(swept) == len(judged) else [*swept, Finding(name, remark=NO_PIXEL)]

    def _of_launch(self, name: str, launch: Launch, backend: str) -> Finding | None:
        """Sweep one launch's kernel. None if it has been swept already."""
        if not self.has_time:
            return Finding(name, remark=NO_TIME)
        with trial_of(launch.call, _shape_of(launch), backend) as trial:
            if tuned.key_of(trial.choice) in self._swept:
                return None
            oracle = Oracle(launch)
            if not oracle.has_finite_pixel:
                oracle = Oracle(launch, _first_value(launch))
            if not oracle.has_finite_pixel:
                return Finding(name, remark=NO_PIXEL)
            verdict = sweep(trial, oracle, self._clock, self._deadline)
        if not oracle.has_judged and verdict.status != "wrong":
            return Finding(name, remark=INCONCLUSIVE)
        return self._record(name, verdict)

    def of_trial(self, name: str, trial: Trial, screen: Screen) -> Finding:
        return self._record(name, sweep(trial, screen, self._clock, self._deadline))

    def _record(self, name: str, verdict: Verdict) -> Finding:
        """Put a verdict into the cache: save its winner, or else go back to the default."""
        key = tuned.key_of(verdict.choice)
        self._swept.add(key)
        saved = tuned.saved_shapes().get(key)
        if saved is not None and saved.shape in verdict.untried:
            return Finding(name, remark=f"{NO_TIME}; its earlier winner stays")
        try:
            if verdict.status == "faster":
                tuned.save(verdict.choice, name, verdict.shape, verdict.gain)
            else:
                tuned.forget(verdict.choice)
        except OSError as error:
            remark = f"not kept, since {tuned.folder()} cannot be written ({error.strerror})"
            return Finding(name, verdict, remark)
        return Finding(name, verdict)


def _first_value(launch: Launch) -> tuple[int, ...] | None:
    """The first pixel for which the default kernel has a value, as a hint where to look."""
    values = evaluate(launch.call, _shape_of(launch), "cpu").arrays[0]
    is_valid = has_value(values, launch.program.packings[0])
    if not is_valid.any():
        return None
    return tuple(map(int, np.unravel_index(is_valid.argmax(), values.shape)))


def _lacks_pixels(finding: Finding | None) -> bool:
    return finding is not None and finding.remark == NO_PIXEL


def _windows_to_try(plan: Plan, tile: Shape | None) -> list[Window]:
    """A few windows across the result. The middle is first, since corners are often empty."""
    every = list(windows(plan.frame.shape, chunks.launch_shape(plan, tile=tile)))
    if not every:
        return []
    full_sized = [window for window in every if extent(window) == extent(every[0])]
    return [full_sized[len(full_sized) // 2], *every[:: ceil_div(len(every), _CHUNKS_TRIED)]]


def _launches(program: Program, window: Window) -> dict[Listing, Launch]:
    """For each kernel that computing this window needs, its first launch."""
    plan, region = program.plan, region_of(window)
    first: dict[Listing, Launch] = {}

    def note(launch: Launch) -> None:
        if launch.region and all(launch.region):
            first.setdefault(launch.call.listing, launch)

    held = program.read(region, plan.chunks_of(plan.user_arrays(), window))
    work = Workspace(held, Tallies(), on_launch=note)
    blocks = {read.name: codes.block for read, codes in zip(plan.reads, held, strict=False)}
    program.compute(blocks | program.fold(region, work, None, has_kernel=True), region, work)
    return first
