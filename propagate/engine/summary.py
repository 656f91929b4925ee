"""The statistics of a result, gathered chunk by chunk."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from propagate.engine.compare import Comparison
from propagate.raster.array import Array
from propagate.raster.packing import INFINITE, Packing
from propagate.sources import screening

_CACHED_VALUES = 2**17
"""So many values stay in the CPU's cache over the several passes that are made."""


@dataclass
class Summary:
    """What is known of one product's pixels so far."""

    valid: int = 0
    low: float = math.inf
    high: float = -math.inf
    counts: Counter[str] = field(default_factory=Counter)
    backends: set[str] = field(default_factory=set)
    comparison: Comparison = field(default_factory=Comparison)
    fallbacks: set[str] = field(default_factory=set)
    """Warnings that the CPU has stood in for a GPU."""
    findings: dict[str, screening.Findings] = field(default_factory=dict)
    """What its inputs hold, by their keys."""

    def add(self, other: Summary) -> None:
        self.valid += other.valid
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.counts.update(other.counts)
        self.backends |= other.backends
        self.fallbacks |= other.fallbacks
        screening.merge(self.findings, other.findings)
        self.comparison.add(other.comparison)

    def add_values(self, values: Array, packing: Packing | None = None) -> None:
        if packing is not None:
            codes = values[values != packing.nodata]
            if codes.size:
                low, high = packing.unpack(np.array([codes.min(), codes.max()])).tolist()
                self.add(Summary(codes.size, low, high))
            return
        flat = values.reshape(-1)
        for start in range(0, flat.size, _CACHED_VALUES):
            self._add_floats(flat[start : start + _CACHED_VALUES])

    def _add_floats(self, values: Array) -> None:
        valid = values.size - int(np.count_nonzero(np.isnan(values)))
        if not valid:
            return
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if np.isinf(low) or np.isinf(high):
            finite = values[np.isfinite(values)]
            low, high = finite.min(initial=math.inf), finite.max(initial=-math.inf)
            self.counts[INFINITE] += valid - finite.size
            valid = finite.size
        self.valid += valid
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
