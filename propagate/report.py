"""What a run did and found."""

from __future__ import annotations

import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from propagate.redaction import redact, redacted
from propagate.version import __version__

REPORT_FORMAT = 1
FIT_STATUSES = "converged", "on a bound", "not identifiable", "not converged", "too few values"
FIT_LEGEND = ", ".join(f"{number} {text}" for number, text in enumerate(FIT_STATUSES))


@dataclass(frozen=True)
class Verification:
    """The comparison with float64.

    Attributes
    ----------
    status
        passed, failed or unverified.
    mode
        sample, full or off.
    checked
        Pixels whose finite value was compared. Masks are compared besides.
    inconclusive
        Pixels that lie within a bound which is too wide to vouch for them.
    failed
        Pixels that no correct kernel could give.
    max_rel_error
        The largest relative error that was found.
    detail
        The worst pixel of a failure, why nothing was verified, or what `passed` does not cover.
    """

    status: Literal["passed", "failed", "unverified"]
    mode: str = "off"
    checked: int = 0
    inconclusive: int = 0
    failed: int = 0
    max_rel_error: float | None = None
    detail: str = ""

    def __str__(self) -> str:
        return self.describe("pixels")

    def describe(self, entries: str) -> str:
        """`entries` is the word for what was counted, such as pixels or rows."""
        if self.status == "unverified":
            return f"unverified: {self.detail}"
        if self.status == "failed":
            return f"failed at {self.failed:,} {entries}. {self.detail}"
        doubtful = f", {self.inconclusive:,} inconclusive" if self.inconclusive else ""
        gaps = f"; {self.detail}" if self.detail else ""
        return (
            f"passed ({self.mode}): {self.checked:,} {entries} against float64{doubtful}, "
            f"largest relative error {self.max_rel_error:.2g}{gaps}"
        )


def as_stored(report: Any) -> dict[str, Any]:
    """The fields of a report, and of those within it, that belong to its format."""
    fields: dict[str, Any] = asdict(
        report, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "backend_reason"}
    )
    return dict(redacted(fields))


def aligned(rows: Sequence[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)


def html_table(rows: Iterable[Sequence[str]], heads: Sequence[str] = ()) -> str:
    """For a notebook. A row's first cell is its heading."""

    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in texts)

    lines = [cells("th", heads), *(cells("th", row[:1]) + cells("td", row[1:]) for row in rows)]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines if line)}</table>"


def as_typed(inputs: Mapping[str, str]) -> list[tuple[str, str]]:
    """The inputs under the names that the user gave them. An outer name only tells two apart."""
    paths = [[part for part in name.split(".") if part != "values"] or [name] for name in inputs]
    last_parts = Counter(parts[-1] for parts in paths)
    rows = []
    for parts, text in zip(paths, inputs.values(), strict=True):
        last = re.sub(r"^mask\d+", "mask", parts[-1])
        is_clear = last_parts[parts[-1]] == 1 and not last.startswith(("mask", "gaps of"))
        rows.append((last if is_clear else ".".join([*parts[-2:-1], last]), text))
    return rows


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of `save` or `verify`. Print it, or store it with `to_dict` or `to_json`.

    Attributes
    ----------
    passed
        True only if pixels were compared with float64 and all agreed.
    verification
        The details of that comparison.
    quantity, units, output
        What was made, and where it went.
    backend, seconds
        What computed it, and how long that took.
    backend_reason
        Why that back end was taken. It is not stored with the report.
    pixels, valid
        All pixels, and the finite ones.
    min, max
        Over the finite pixels; None if there are none.
    warnings
        What deserves a look.
    counts
        Pixels in each special case that the model or the packing looks for.
    inputs
        How each operand was decoded.
    sigma
        The report of the uncertainty that was computed in the same pass.
    """

    quantity: str
    units: str | None
    backend: str
    pixels: int
    valid: int
    min: float | None
    max: float | None
    verification: Verification
    warnings: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    output: str | None = None
    seconds: float = 0.0
    sigma: Report | None = None
    backend_reason: str = field(default="", compare=False)

    @property
    def passed(self) -> bool:
        """True only if pixels were compared with float64 and all agreed."""
        return self.verification.status == "passed" and (self.sigma is None or self.sigma.passed)

    def to_dict(self) -> dict[str, Any]:
        return {"format": REPORT_FORMAT, "propagate": __version__, **as_stored(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def _span(self, spread: str = "") -> str:
        units = "" if self.units in (None, "1") else f" {self.units}"
        if self.min is None:
            return "no finite value"
        lowest = "" if self.pixels == 1 else f"{self.min:.6g} to "
        return f"{lowest}{self.max:.6g}{spread}{units}"

    def _rows(self) -> list[tuple[str, str]]:
        share = f" ({self.valid / self.pixels:.1%})" if self.pixels else ""
        is_one = self.pixels == self.valid == 1
        entries = "rows" if (self.output or "").endswith((".csv", ".parquet")) else "pixels"
        rows = [
            *as_typed(self.inputs),
            ("back end", f"{self.backend}, {self.seconds:.2f} s"),
            ("valid", f"{self.valid:,} of {self.pixels:,} {entries}{share}"),
            ("value" if is_one else "range", f"{self._span()} ({self.quantity})"),
            ("verification", self.verification.describe(entries)),
            *(("warning", warning) for warning in self.warnings),
            *([("output", self.output)] if self.output else []),
        ]
        if self.sigma is not None:
            sigmas = {k: x for k, x in self.sigma.inputs.items() if k.startswith("sigma ")}
            of_sigma = replace(self.sigma, inputs=sigmas)._rows()
            of_sigma = [row for row in of_sigma if row not in rows or row[0] == "verification"]
            rows += [(f"sigma {name.removeprefix('sigma ')}", text) for name, text in of_sigma]
        return [(name, redact(text)) for name, text in rows]

    def __repr__(self) -> str:
        return aligned(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())


@dataclass(frozen=True, repr=False)
class DatasetReport(Mapping[str, Report]):
    """A mapping of each variable of a Dataset to its `Report`.

    It has `to_dict` and `to_json` too, and `passed` is true only if every variable has passed.
    """

    variables: Mapping[str, Report]

    def __getitem__(self, name: str) -> Report:
        return self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    @property
    def passed(self) -> bool:
        """True only if every variable has passed."""
        return all(report.passed for report in self.values())

    @property
    def verification(self) -> Verification:
        """The worst of its variables'."""
        return worst_of(self.values()).verification

    @property
    def warnings(self) -> list[str]:
        """Of all its variables, each once."""
        return list(dict.fromkeys(text for report in self.values() for text in report.warnings))

    @property
    def is_of_a_fit(self) -> bool:
        return {"rmse", "count", "status"} <= self.keys() and any(
            f"{name}_se" in self for name in self
        )

    def leaving_out(self, names: Iterable[str]) -> DatasetReport:
        """With a warning that these variables were not checked."""
        texts = [
            f"{name} was not checked, since it cannot be made again here." for name in sorted(names)
        ]
        first, report = next(iter(self.items()))
        return DatasetReport({**self, first: replace(report, warnings=[*report.warnings, *texts])})

    def to_dict(self) -> dict[str, Any]:
        variables = {name: report.to_dict() for name, report in self.items()}
        return {"format": REPORT_FORMAT, "propagate": __version__, "variables": variables}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def _sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        """What the variables have in common is shown once, with the first."""
        if self.is_of_a_fit:
            yield "", self._rows_of_a_fit()
            return
        shown = set[tuple[str, str]]()
        for name, report in self.items():
            rows = [row for row in report._rows() if row not in shown or row[0] == "verification"]
            shown.update(rows)
            yield name, rows

    def fitted_rows(self) -> Iterator[tuple[str, str]]:
        """Each coefficient of a fit: its value and standard error, or the range of its map."""
        for name, report in self.items():
            if error := self.get(f"{name}_se"):
                spread = f" ± {error.max:.2g}" if error.pixels == error.valid == 1 else ""
                yield f"fitted {name}", report._span(spread)

    def _rows_of_a_fit(self) -> list[tuple[str, str]]:
        """Its quantities were made and checked together."""
        first, verification = next(iter(self.values())), self.verification
        rows = [*as_typed(first.inputs), ("back end", f"{first.backend}, {first.seconds:.2f} s")]
        rows += self.fitted_rows()
        counts = dict.fromkeys(
            f"{x:,.0f}" for x in (self["count"].min or 0, self["count"].max or 0)
        )
        rows += [("rmse", self["rmse"]._span()), ("count", " to ".join(counts))]
        status = self["status"]
        is_alike = status.min == status.max and status.min in range(len(FIT_STATUSES))
        mixed = f"{status._span()} ({FIT_LEGEND})"
        rows.append(("status", FIT_STATUSES[int(status.min or 0)] if is_alike else mixed))
        if first.pixels > 1:
            rows.append(("valid", f"{first.valid:,} of {first.pixels:,} fits"))
        is_one_pass = first.pixels == 1 and verification.status == "passed"
        verdict = f"passed on all values; {verification.detail}" if is_one_pass else verification
        rows += [("verification", str(verdict)), *(("warning", text) for text in self.warnings)]
        rows += [("output", first.output)] if first.output else []
        return [(name, redact(text)) for name, text in rows]

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}\n{aligned(rows)}".lstrip() for name, rows in self._sections())

    def _repr_html_(self) -> str:
        return "".join(
            f"<h4>{html.escape(name)}</h4>" * bool(name) + html_table(rows)
            for name, rows in self._sections()
        )


def worst_of(reports: Iterable[Report]) -> Report:
    """The first that failed, or else the first that is unverified, or else the first."""
    worst_first = "failed", "unverified", "passed"
    return min(reports, key=lambda report: worst_first.index(report.verification.status))
