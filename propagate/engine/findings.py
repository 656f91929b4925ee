"""Make a report of what a run found."""

from __future__ import annotations

import math
from dataclasses import replace

from propagate.engine.formula import Product
from propagate.engine.plan import Plan
from propagate.engine.summary import Summary
from propagate.raster.packing import SATURATED, Packing
from propagate.report import Report, Verification

_INCONCLUSIVE_SHARE = 1e-3


def verification_of(summary: Summary, mode: str, why_unverified: str | None) -> Verification:
    if why_unverified:
        return Verification("unverified", detail=why_unverified)
    found = summary.comparison
    counted = Verification("passed", mode, found.checked, found.inconclusive, found.failed)
    if found.failed:
        return replace(counted, status="failed", max_rel_error=found.error, detail=found.worst)
    if not found.checked:
        return replace(
            counted, status="unverified", detail="there was no finite pixel to vouch for"
        )
    return replace(counted, max_rel_error=found.error)


def report_of(
    plan: Plan,
    product: Product,
    summary: Summary,
    verification: Verification,
    packing: Packing | None,
    seconds: float,
) -> Report:
    finite = summary.low <= summary.high
    counts = dict.fromkeys(product.warnings, 0) | dict(summary.counts)
    return Report(
        product.long_name,
        product.units,
        "+".join(sorted(summary.backends)) or plan.backend,
        math.prod(plan.result.shape),
        summary.valid,
        summary.low if finite else None,
        summary.high if finite else None,
        verification,
        [*plan.warnings, *_warnings(product, summary, verification, packing)],
        counts,
        {name: text for name, text in plan.descriptions().items() if name in product.operands},
        seconds=seconds,
    )


def _warnings(
    product: Product, summary: Summary, verification: Verification, packing: Packing | None
) -> list[str]:
    texts = dict(product.warnings, infinite="{} pixels are infinite; float32 ends at 3.4e38.")
    if packing is not None:
        texts[SATURATED] = (
            f"{{}} pixels lie outside {packing.low:g}:{packing.high:g} and were stored as its "
            "ends. Widen `output_range`."
        )
    found = [texts[case].format(f"{count:,}") for case, count in summary.counts.items() if count]
    advice = "Look at each input with `propagate info`."
    if not summary.valid:
        angles = " Angles of 90° or more give nodata." if "angle" in product.operands else ""
        found.append(f"every pixel of the result is nodata.{angles} {advice}")
    elif summary.low == summary.high == 0:
        found.append(
            f"every valid pixel of the result is 0; a scale or unit may be missing. {advice}"
        )
    if product.is_fraction and summary.high > 1 + 1e-6:
        found.append(f"the {product.long_name} is above 1 in places, up to {summary.high:.6g}.")
    if verification.inconclusive > _INCONCLUSIVE_SHARE * verification.checked:
        found.append(
            f"{verification.inconclusive:,} of the pixels that were compared are inconclusive: "
            "there the formula cancels, overflows or sits on a threshold in float32. "
            '`dtype="float64"` computes with more digits.'
        )
    return found
