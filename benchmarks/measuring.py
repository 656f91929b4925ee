"""Time contenders side by side."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from propagate.executors.threads import usable_cores

# A child's peak memory starts from its parent's, so a small process stands in between.
_PARENT = """
import os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def hardware() -> str:
    description = Path("/proc/cpuinfo")
    found = description.exists() and re.search(r"model name\s*: (.*)", description.read_text())
    return f"{found[1] if found else platform.machine()}, {usable_cores()} cores"


def alternate(contenders: Mapping[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Median seconds. Taking turns spreads any drift of the machine over all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def process_cost(command: Sequence[str], env: Mapping[str, str] | None = None) -> Cost:
    """Of a whole process, from its start to its exit."""
    parent = [sys.executable, "-S", "-c", _PARENT, *command]
    done = subprocess.run(parent, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


_missed: list[str] = []


def verdict(claim: str, value: float, *, at_least: float = 0, at_most: float = 0) -> None:
    met = value >= at_least if at_least else value <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"  {claim}: {value:.3g} (target {target}: {'met' if met else 'MISSED'})", flush=True)
    if not met:
        _missed.append(claim)


def exit_if_any_missed() -> None:
    if _missed:
        raise SystemExit(f"missed: {'; '.join(_missed)}")


def run_cases(cases: Mapping[str, Callable[[Path, int], None]], description: str | None) -> None:
    """Those that the command line names. Each gets a folder and the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the inputs here between runs")
    options = parser.parse_args()
    print(f"{hardware()}; medians of {options.rounds}")
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            print(case, flush=True)
            cases[case](options.folder or Path(scratch), options.rounds)
    exit_if_any_missed()
