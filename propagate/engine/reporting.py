"""Gather a result's statistics chunk by chunk, and make a report of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from propagate.conventions import screening
from propagate.conventions.spec import Constant
from propagate.engine.compare import Comparison
from propagate.engine.plan import Plan
from propagate.engine.stage import Stage, qualified, stages_of, walk
from propagate.numerics.encoding import INFINITE, SATURATED, Packing
from propagate.parameters import Precision
from propagate.report import Report, Verification
from propagate_kernels.device import Extremes


@dataclass
class Summary:
    """What is known of one product's pixels so far."""

    valid: int = 0
    low: float = math.inf
    high: float = -math.inf
    counts: Counter[str] = field(default_factory=Counter)
    backends: set[str] = field(default_factory=set)
    backend_reason: str = ""
    comparison: Comparison = field(default_factory=Comparison)
    fallbacks: set[str] = field(default_factory=set)
    """Warnings that the CPU has stood in for a GPU."""
    findings: dict[str, screening.Findings] = field(default_factory=dict)
    """The likely fills and the like in its inputs' codes, by the inputs' keys."""

    def add(self, other: Summary) -> None:
        self.valid += other.valid
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.counts.update(other.counts)
        self.backends |= other.backends
        self.backend_reason = other.backend_reason or self.backend_reason
        self.fallbacks |= other.fallbacks
        screening.merge(self.findings, other.findings)
        self.comparison.add(other.comparison)

    def add_extremes(self, extremes: Extremes, packing: Packing | None) -> None:
        low, high, valid, infinite = extremes
        low, high = low + 0.0, high + 0.0  # which zero was met first differs between back ends
        if packing is not None and valid:
            low, high = low * packing.scale + packing.offset, high * packing.scale + packing.offset
        self.valid += valid
        self.low, self.high = min(self.low, low), max(self.high, high)
        if infinite:
            self.counts[INFINITE] += infinite


_OFF_SHARE = 1e-3
"""More inconclusive pixels with large errors than this share of those checked get a warning."""
_INFINITE_WARNING = (
    "{} pixels are infinite, and do not count as valid. Look for a logarithm of 0, a division by "
    "0, or an exponent that is far too large."
)


def verification_of(
    result: Stage, summary: Summary, mode: str, why_unverified: str | None
) -> Verification:
    """Whether a result passed, failed or is unverified, from its comparison with float64."""
    if why_unverified:
        return Verification("unverified", detail=why_unverified)
    comparison = summary.comparison
    counted = Verification(
        "passed", mode, comparison.checked, comparison.inconclusive, comparison.failed
    )
    if comparison.failed:
        return replace(
            counted, status="failed", max_rel_error=comparison.error, detail=comparison.worst
        )
    if comparison.inconclusive > comparison.checked:
        detail = (
            f"{comparison.inconclusive:,} pixels are inconclusive, "
            f"and only {comparison.checked:,} could be checked"
        )
        return replace(counted, status="unverified", detail=detail)
    if not (comparison.checked or result.is_blank()):
        detail = "there was no finite pixel to vouch for"
        return replace(counted, status="unverified", detail=detail)
    return replace(counted, max_rel_error=comparison.error, detail=_not_covered(result))


def _not_covered(result: Stage) -> str:
    """What verification does not reach. A stage with several names is given under the nearest."""
    gaps = {
        stage.key: f"{name or 'the result'} ({stage.not_covered})"
        for name, stage in reversed(list(stages_of([result])))
        if stage.not_covered
    }
    return f"not covered: {'; '.join(reversed(gaps.values()))}" if gaps else ""


def describe_operands(results: Sequence[Stage]) -> dict[str, str]:
    """How each operand is read or made. One that several formulas use is shown once."""
    descriptions: dict[str, str] = {}
    shown: set[str] = set()
    for name, operand in walk(results):
        if name and name not in descriptions and ("." not in name or operand.key not in shown):
            descriptions[name] = (
                str(operand) if isinstance(operand, Constant) else operand.describe()
            )
            shown.add(operand.key)
        if isinstance(operand, Stage):
            for input_name, text in operand.report_rows.items():
                if text not in descriptions.values():
                    descriptions[qualified(name, input_name)] = text
    return descriptions


def report_of(
    plan: Plan,
    index: int,
    summary: Summary,
    verification: Verification,
    packing: Packing | None,
    seconds: float,
) -> Report:
    """The report on the plan's result with this index."""
    result, is_finite = plan.results[index], summary.low <= summary.high
    case_warnings = dict(plan.cases[index].values())
    inputs = describe_operands([result])
    if not plan.is_of_a_model:
        inputs = {"values": result.describe(), **inputs}
    if "stored" not in summary.backends:  # a saved result that is only checked counts no cases
        masks = [name for name, warning in case_warnings.items() if not warning]
        for mask in masks:
            removed = f"removed {summary.counts[mask]:,} values"
            inputs[mask] = f"{inputs[mask]}; {removed}" if mask in inputs else removed
    input_counts = {
        qualified(name, counted): count
        for name, stage in stages_of([result])
        for counted, count in stage.input_counts.items()
    }
    is_narrowed = result.precision == "float64" and plan.form == "float32"
    return Report(
        result.label.long_name or result.label.name,
        result.label.units,
        "+".join(sorted(summary.backends)) or plan.backend,
        math.prod(plan.frame.shape),
        summary.valid,
        summary.low if is_finite else None,
        summary.high if is_finite else None,
        verification,
        [
            *plan.warnings,
            *screening.warnings_of(summary.findings.values()),
            *sorted(summary.fallbacks),
            *_case_warnings(case_warnings, summary, packing, is_narrowed),
            *_warnings_about_values(result, summary, plan.precision_of(result)),
        ],
        dict.fromkeys(case_warnings, 0) | dict(summary.counts) | input_counts,
        inputs,
        seconds=seconds,
        backend_reason=summary.backend_reason,
    )


def _case_warnings(
    texts: dict[str, str], summary: Summary, packing: Packing | None, is_narrowed: bool
) -> list[str]:
    texts = texts | {INFINITE: _INFINITE_WARNING}
    if is_narrowed:
        texts[INFINITE] += " The output's float32 ends at 3.4e38: `dtype` float64 holds more."
    if packing is not None:
        texts[INFINITE] += " They were stored as the ends of `output_range`."
        texts[SATURATED] = (
            f"{{}} pixels lie outside {packing.low:g}:{packing.high:g} and were stored as its "
            "ends. Widen `output_range`."
        )
    return [
        texts[case].format(f"{count:,}")
        for case, count in summary.counts.items()
        if count and texts[case]
    ]


def _warnings_about_values(result: Stage, summary: Summary, precision: Precision) -> list[str]:
    """Warnings about a result that looks like a mistake, or that rounding serves badly."""
    warnings, label = [], result.label
    advice = "Look at each input with `propagate info`."
    if not (summary.valid or result.is_blank() or label.is_of_a_fit):
        state = "nodata or infinite" if summary.counts[INFINITE] else "nodata"
        hint = f" {label.nodata_hint}" if label.nodata_hint else ""
        warnings.append(f"every pixel of the result is {state}.{hint} {advice}")
    elif summary.low == summary.high == 0 and result.is_computed and not label.is_of_a_fit:
        warnings.append(
            f"every valid pixel of the result is 0; a scale or unit may be missing. {advice}"
        )
    if label.is_fraction and summary.high > 1 + 1e-6:
        warnings.append(f"the {label.long_name} is above 1 in places, up to {summary.high:.6g}.")
    if summary.comparison.off > _OFF_SHARE * summary.comparison.checked:
        warnings.append(
            f"{summary.comparison.off:,} of the pixels that were compared are inconclusive, and "
            "differ from float64 by over 0.1% of the result's spread. There the formula cancels, "
            f"overflows or sits on a threshold.{advice_on_digits(precision)}"
        )
    return warnings


def advice_on_digits(precision: Precision) -> str:
    return ' `dtype="float64"` computes with more digits.' if precision == "float32" else ""
