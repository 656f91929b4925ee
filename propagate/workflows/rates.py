"""Measure what this machine's GPU saves and costs, which `auto` then goes by."""

from __future__ import annotations

import statistics
from typing import NamedTuple

import numpy as np

from propagate.engine import tuned
from propagate.engine.arrays import computed, task_for
from propagate.engine.plan import Plan
from propagate.engine.tuning import Finding
from propagate.job.names import NO_NAMES, find_call
from propagate.job.planner import make_plan
from propagate.limits import LIMITS
from propagate_kernels.sweep import Clock

CHOICE = "the choice of `auto`"
_LIGHT = "exp(-a * b / 1e7)"
_HEAVY = " + ".join(f"sin(a / {k}e4) * log(b + {k})" for k in range(1, 9))
_ROUNDS = 3


class _Timed(NamedTuple):
    steps: float
    bytes: float
    saved: float
    """The CPU's seconds less the GPU's."""


def tune_rates(clock: Clock, started: float) -> list[Finding]:
    """From arrays in host memory. It must be CUDA's first work since the time `started`."""
    few = _plan(_LIGHT, 1024, "cuda")
    _seconds(few, clock)
    start_seconds, run_seconds = clock() - started, _seconds(few, clock)
    light, heavy = (_timed(formula, clock) for formula in (_LIGHT, _HEAVY))
    per_step = max(0.0, (heavy.saved - light.saved) / (heavy.steps - light.steps))
    per_byte = (light.steps * per_step - light.saved - run_seconds) / light.bytes
    if per_step <= 0 or per_byte <= 0:
        verdict = (
            f"the {'CPU' if light.saved <= 0 else 'GPU'} is faster for short formulas and long ones"
        )
    else:
        verdict = f"the GPU is faster from {per_byte / per_step:.0f} steps of arithmetic to a byte"
    try:
        tuned.save_rates(tuned.Rates(per_step, per_byte, start_seconds, run_seconds))
    except OSError as error:
        return [Finding(CHOICE, remark=f"{tuned.folder()} cannot be written ({error.strerror})")]
    return [Finding(CHOICE, remark=f"{verdict}; CUDA takes {start_seconds:.1f} s to start: saved")]


def _timed(formula: str, clock: Clock) -> _Timed:
    plans = [_plan(formula, LIMITS.get().rated_pixels, backend) for backend in ("cpu", "cuda")]
    rounds = [[_seconds(plan, clock) for plan in plans] for _ in range(1 + _ROUNDS)]
    saved = statistics.median(on_cpu - on_gpu for on_cpu, on_gpu in rounds[1:])
    return _Timed(*plans[0].effort, saved)


def _plan(formula: str, pixels: int, backend: str) -> Plan:
    random = np.random.default_rng(0)
    codes = {
        name: random.integers(0, 255, pixels, kind) for name, kind in (("a", "u2"), ("b", "u1"))
    }
    model, arguments, names = find_call("calc", formula, codes, NO_NAMES)
    return make_plan(model, arguments, backend, names=names)


def _seconds(plan: Plan, clock: Clock) -> float:
    task, arrays, started = task_for(plan), plan.user_arrays(), clock()
    computed(task, arrays)
    return clock() - started
