"""Which back end `auto` takes: the one that should be faster. No bit depends on it.

Reading and writing cost the same on both. So a GPU pays if the arithmetic that it saves would take
longer than it does to start, and to move the data there and back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from propagate.engine import tuned
from propagate.engine.stage import Effort
from propagate.executors.threads import usable_cores
from propagate_kernels.cuda import availability

_CORE_SECONDS_PER_STEP = 3e-11
_BUS_SECONDS_PER_BYTE = 1e-10
"""The speed of PCIe 3, which is slower than most buses."""
_START_SECONDS = 3.0
_RUN_SECONDS = 0.005


class Decision(NamedTuple):
    backend: str
    """`auto` here is a GPU that may give way to the CPU."""
    reason: str


def decide(backend: str, effort: Callable[[], Effort], is_resident: bool) -> Decision:
    """Choose the back end for a whole job. CuPy is not imported unless a GPU would be faster."""
    if backend != "auto":
        return Decision(backend, "it was asked for")
    if is_resident:  # the CPU is no fallback, since a failed GPU cannot return the operand
        return Decision("cuda", "an operand is on the GPU")
    if not availability.may_have_gpu():
        return Decision("cpu", "there is no NVIDIA driver")
    measured = tuned.saved_rates()
    rates, (steps, size) = measured or _usual_rates(), effort()
    saved = steps * rates.seconds_per_step
    spent = size * rates.seconds_per_byte + rates.run_seconds
    if not availability.has_started():
        spent += rates.start_seconds
    source = "as tuned" if measured else "at usual rates; `propagate tune` measures this machine's"
    reason = (
        f"a GPU would save {saved:.2g} s of arithmetic, and take {spent:.2g} s to start and to "
        f"move the data ({source})"
    )
    if saved <= spent:
        return Decision("cpu", reason)
    return Decision("auto", availability.why_unavailable() or reason)


@functools.cache
def _usual_rates() -> tuned.Rates:
    per_step = _CORE_SECONDS_PER_STEP / usable_cores()
    return tuned.Rates(per_step, _BUS_SECONDS_PER_BYTE, _START_SECONDS, _RUN_SECONDS)
