"""Run a plan over all its chunks, and report on it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from propagate.engine import chunks
from propagate.engine.executors import Execution, run_chunks
from propagate.engine.plan import Plan, Product
from propagate.engine.task import ChunkResult, ChunkTask, Encoder, Summary
from propagate.errors import unknown
from propagate.raster.array import Array
from propagate.raster.packing import SATURATED, Packing
from propagate.raster.window import Window
from propagate.report import Report, Verification

VERIFY_MODES = ("off", "sample", "full")  # each closer than the one before
_INCONCLUSIVE_SHARE = 1e-3


class Sink(Protocol):
    @property
    def encoder(self) -> Encoder: ...

    def write(self, payload: Any) -> None: ...


def run(
    plan: Plan,
    verify: str,
    execution: Execution,
    packings: Sequence[Packing | None] = (),
    sinks: Sequence[Sink] = (),
    stored: Callable[[Window], Array] | None = None,
) -> list[Report]:
    """One report per product. With no sinks the results are only checked."""
    if verify not in VERIFY_MODES:
        raise unknown("verify mode", verify, VERIFY_MODES)
    started = time.perf_counter()
    excuse = _why_unverified(plan, verify, stored is not None)
    nothing = (None,) * len(plan.products)
    side = execution.chunks
    task = ChunkTask(
        plan.for_tasks(),
        "off" if excuse else verify,
        tuple(packings) or nothing,
        tuple(sink.encoder for sink in sinks) or nothing,
        chunks.chunk_shape(plan, side) if side else chunks.part_shape(plan),
        chunks.part_shape(plan, side),
        stored,
    )
    summaries = [Summary() for _ in plan.products]

    def collect(result: ChunkResult) -> None:
        for total, summary in zip(summaries, result.summaries, strict=True):
            total.add(summary)
        for sink, payloads in zip(sinks, result.payloads, strict=False):
            for payload in payloads:
                sink.write(payload)

    run_chunks(plan, task, collect, execution)
    for identity in plan.identities():
        identity.files.require_unchanged()
    seconds = time.perf_counter() - started
    return [
        _report(plan, product, summary, _verification(summary, verify, excuse), packing, seconds)
        for product, summary, packing in zip(plan.products, summaries, task.packings, strict=True)
    ]


def _why_unverified(plan: Plan, verify: str, stored: bool) -> str | None:
    if plan.products[0].call is None:
        return "the array is not a lazy result as its model returned it"
    if plan.backend == "reference" and not stored:
        return "the reference back end cannot verify itself"
    return "verification is off" if verify == "off" else None


def _verification(summary: Summary, mode: str, excuse: str | None) -> Verification:
    if excuse:
        return Verification("unverified", detail=excuse)
    found = summary.comparison
    counted = Verification("passed", mode, found.checked, found.inconclusive, found.failed)
    if found.failed:
        return replace(counted, status="failed", max_rel_error=found.error, detail=found.worst)
    if not found.checked:
        return replace(
            counted, status="unverified", detail="there was no finite pixel to vouch for"
        )
    return replace(counted, max_rel_error=found.error)


def _report(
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
            "ends. Widen --output-range."
        )
    found = [texts[case].format(f"{count:,}") for case, count in summary.counts.items() if count]
    advice = "Look at each input with `propagate info`."
    if not summary.valid:
        angles = " Angles of 90° or more give nodata." * ("angle" in product.operands)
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
            "-t float64 computes with more digits."
        )
    return found
