"""Look through an input's codes, as they are read, for numbers that are probably no values."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from propagate.conventions.spec import show_range
from propagate.numerics.arrays import Array, DType, on_host
from propagate.numerics.encoding import Block, Range, codes_outside, codes_within
from propagate.raster.indexing import ceil_div

PRESUMED_FILL = -9999
"""Nodata in a file that declares neither nodata nor a scale."""

_FILLS = (-99999, -32768, -32767, -9999.9, -9999, -999.9, -999, 9999, 32767, 65535)
"""Codes that products often use for nodata. So are 255 in bytes, and all that is `HUGE`."""
_ENDS = (-32768, -32767, 255, 32767, 65535)
"""A packer gives one of these codes to the most extreme value."""
HUGE = 1e30
_LEAST_GAP = 0.1
"""A fill lies beyond all other values, by at least this share of their spread."""
_SAMPLE_SIZE = 2048
_NEARLY_ALL = 0.9
_MOST_FLAGS = 16
"""Integers outside a valid range are taken for flags unless there are more kinds than this."""


class Screen(NamedTuple):
    """What to look for in one input."""

    for_fills: bool = False
    """Whether to warn of codes that look like undeclared nodata."""
    presumes_fill: bool = False
    """Whether `PRESUMED_FILL` is masked without being declared, and so must be counted."""
    nodata: tuple[Range, ...] = ()
    """The codes that are known to be no values."""
    valid: Range | None = None
    """The range that a tag states, which may be stale."""
    is_packed: bool = False
    is_undeclared: bool = False
    """Whether neither its file nor the user has said anything of nodata."""

    @classmethod
    def of_bands(cls, bands: Sequence[Screen]) -> Screen:
        return cls(
            any(band.for_fills for band in bands),
            any(band.presumes_fill for band in bands),
            tuple(dict.fromkeys(span for band in bands for span in band.nodata)),
            bands[0].valid if len({band.valid for band in bands}) == 1 else None,
            any(band.is_packed for band in bands),
            any(band.is_undeclared for band in bands),
        )

    @property
    def is_needed(self) -> bool:
        return self.for_fills or self.presumes_fill or self.valid is not None


@dataclass
class Findings:
    """What has been seen of one input."""

    name: str
    screen: Screen
    suspects: dict[int, Counter[float]] = field(default_factory=dict)
    """How often each possible fill occurs, by the part that was read. A part may be read twice."""
    low: float = math.inf
    high: float = -math.inf
    """The extremes of the ordinary values: exact in parts with a suspect, and else of a sample."""
    inside: int = 0
    outside: int = 0
    """Of the sampled values, how many the valid range keeps and masks."""

    def add(self, more: Findings) -> None:
        self.suspects |= more.suspects
        self.low, self.high = min(self.low, more.low), max(self.high, more.high)
        self.inside += more.inside
        self.outside += more.outside

    def widen(self, values: Array) -> None:
        if values.size:
            self.low = min(self.low, float(values.min()))
            self.high = max(self.high, float(values.max()))

    def stands_apart(self, code: float) -> bool:
        gap = max(self.low - code, code - self.high)
        return gap > _LEAST_GAP * max(self.high - self.low, 0)

    def fills(self) -> Iterator[tuple[float, int]]:
        """Each code that is worth a warning, with its count."""
        for code, count in sum(self.suspects.values(), Counter[float]()).items():
            is_the_packers_extreme = self.screen.is_packed and count == 1 and code in _ENDS
            is_all_white = code == 255 and self.low > self.high
            is_likely = self.stands_apart(code) and not (is_the_packers_extreme or is_all_white)
            if is_likely or self.presumes(code):
                yield code, count

    def is_suspect(self, code: float) -> bool:
        """Whether a code that occurs is worth counting."""
        return self.presumes(code) or (self.screen.for_fills and self.stands_apart(code))

    def presumes(self, code: float) -> bool:
        return self.screen.presumes_fill and code == PRESUMED_FILL


def screened(name: str, screen: Screen, block: Block, part: int) -> Findings:
    """The findings in one block. `part` tells it from the input's other blocks."""
    findings = Findings(name, screen)
    if not block.codes.size:
        return findings
    codes = block.codes if block.codes.ndim else block.codes.reshape(1)
    mask = None if block.mask is None else np.broadcast_to(block.mask, codes.shape)
    picks = _sample_of(codes.shape)
    sample = _ordinary(codes, mask, picks, screen)
    kept = sample if screen.valid is None else sample[_within(sample, screen.valid)]
    findings.widen(kept)
    if kept.size < sample.size:
        outside = sample[~_within(sample, screen.valid)]
        if codes.dtype.kind == "f" or np.unique(outside).size > _MOST_FLAGS:
            findings.outside = outside.size
    findings.inside = sample.size - findings.outside

    for code in _possible_fills(codes, findings):
        is_code = codes == code if mask is None else (codes == code) & ~mask
        if not is_code.any():
            continue
        # The rows that hold the code mostly show that it is an ordinary value, so the whole block
        # is looked at only after those.
        for index in () if findings.presumes(code) else (is_code.any(axis=-1), ...):
            if findings.stands_apart(code):
                values = _ordinary(codes, mask, index, screen)
                findings.widen(values[_within(values, screen.valid)])
        if findings.presumes(code) or findings.stands_apart(code):
            findings.suspects.setdefault(part, Counter())[code] = int(np.count_nonzero(is_code))
    return findings


@lru_cache(maxsize=64)
def _sample_of(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Strided slices that pick about `_SAMPLE_SIZE` values, evenly along each axis."""
    picks, room = [slice(None)] * len(shape), _SAMPLE_SIZE
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        count = min(shape[axis], max(1, int(room ** (1 / (len(shape) - done)))))
        picks[axis], room = slice(None, None, ceil_div(shape[axis], count)), room // count
    return tuple(picks)


@cache
def _fills_of(dtype: DType) -> tuple[float, ...]:
    spans = (codes_within((code, code), dtype) for code in _FILLS)
    return (255,) if dtype == np.uint8 else tuple(dict.fromkeys(span[0] for span in spans if span))


def _ordinary(codes: Array, mask: Array | None, index: Any, screen: Screen) -> Array:
    """Of the codes at an index, those that are neither nodata nor a possible fill."""
    codes = on_host(codes[index]).ravel() if mask is None else codes[index][~mask[index]]
    first, *others = _fills_of(codes.dtype) or [math.nan]
    kept = codes != first
    if codes.dtype.kind == "f":
        kept &= abs(codes) < np.float64(HUGE)
    for code in others:
        kept &= codes != code
    for span in screen.nodata:
        kept &= ~_within(codes, span)
    ordinary: Array = codes[kept]
    return ordinary


def _within(codes: Array, span: Range | None) -> Array:
    if span is None:
        return np.ones(codes.shape, bool)
    return (codes >= np.float64(span[0])) & (codes <= np.float64(span[1]))


def _possible_fills(codes: Array, findings: Findings) -> set[float]:
    """The codes that are worth counting. In a clean block, its two extremes rule out all."""
    screen = findings.screen
    if not (screen.for_fills or screen.presumes_fill):
        return set()
    low = 0 if codes.dtype.kind == "u" else np.fmin.reduce(codes, None).item()
    high = np.fmax.reduce(codes, None).item()
    huge = [end for end in (low, high) if abs(end) >= HUGE]
    return {
        code
        for code in (*_fills_of(codes.dtype), *huge)
        if low <= code <= high
        and not _is_masked(code, screen, codes.dtype)
        and findings.is_suspect(code)
    }


def fills_to_count(screen: Screen, dtype: DType) -> tuple[float, ...]:
    """The codes that could be a finding. An infinity stands for all that is `HUGE`."""
    if not (screen.for_fills or screen.presumes_fill):
        return ()
    fills = [code for code in _fills_of(dtype) if not _is_masked(code, screen, dtype)]
    return (*fills, math.inf) if dtype.kind == "f" else tuple(fills)


def _is_masked(code: float, screen: Screen, dtype: DType) -> bool:
    masked = (*screen.nodata, *(codes_outside(screen.valid, dtype) if screen.valid else ()))
    return any(first <= code <= last for first, last in masked)


def merge(into: dict[str, Findings], more: Mapping[str, Findings]) -> None:
    """Add findings to those of the same input. A new input's are taken over without a copy."""
    for key, added in more.items():
        if into.setdefault(key, added) is not added:
            into[key].add(added)


def warnings_of(all_findings: Iterable[Findings], with_counts: bool = True) -> list[str]:
    """One warning for each kind of finding, however many files have it."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for findings in all_findings:
        for code, count in findings.fills():
            counts[_fill_warning(code, findings.presumes(code))][findings.name] += count
        sampled = findings.inside + findings.outside
        if findings.screen.valid and findings.outside > _NEARLY_ALL * sampled:
            text = (
                f"the valid range {show_range(findings.screen.valid)} masks nearly all values. If "
                "it is left from before some arithmetic, replace it with valid=LO:HI, or remove it "
                "from the attributes."
            )
            counts[text][findings.name] += 1
    warnings = []
    for text, by_name in sorted(counts.items()):
        more = f" and {len(by_name) - 1:,} more" if len(by_name) > 1 else ""
        number = f"{by_name.total():,}" if with_counts else "some"
        warnings.append(f"in {min(by_name)}{more}, {text.format(number)}")
    return warnings


def _fill_warning(code: float, is_presumed: bool) -> str:
    """The warning of a fill, with `{}` in place of its count."""
    shown = show_range((code, code))
    if is_presumed:
        return (
            f"{{}} of the values read are {shown}, and were taken as nodata, since none is "
            f"declared. Add nodata={shown} to confirm that, or nodata=none to keep them."
        )
    if math.isinf(code):
        return f"{{}} of the values read are infinite. If they are nodata, add nodata={shown}."
    return (
        f"{{}} of the values read are stored as {shown}, which is often nodata, and lies far from "
        f"the rest. If it is nodata here, add nodata={shown}."
    )
