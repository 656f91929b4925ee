"""Run a job file, and say what became of each scene."""

from __future__ import annotations

import html
import json
import os
import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from propagate.paths import PathLike
from propagate.redaction import redact
from propagate.report import (
    REPORT_FORMAT,
    DatasetReport,
    Report,
    Verification,
    as_stored,
    html_table,
)
from propagate.version import __version__
from propagate.workflows.job_checks import StorageOptions, reserve_report, using_storage_options
from propagate.workflows.scenes import SceneOutcome, Status, run_scenes
from propagate_pipelines.jobs import load_job

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class SceneReport:
    """What became of one scene of a job.

    Attributes
    ----------
    scene, output
        Its name, and its output's path.
    status
        done, skipped, failed, or in a dry run pending.
    cause
        Why it failed. In a dry run, whether it would replace its output.
    verification
        Its output's comparison with float64, also if that was made by an earlier run.
    report
        Its `Report`, if it was computed.
    """

    scene: str
    output: str
    status: Status
    cause: str = ""
    verification: Verification | None = None
    report: Report | None = None

    def _row(self) -> tuple[str, str, str]:
        verdict = self.verification.status if self.verification else ""
        details = [self.cause] if self.status == "failed" else [self.cause, verdict]
        details += [*_fitted_values(self.report), *self.report.warnings] if self.report else []
        status = {"skipped": "up to date", "pending": "would run"}.get(self.status, self.status)
        return status, redact(self.output), redact("; ".join(filter(None, details)))

    def __str__(self) -> str:
        status, output, text = self._row()
        return f"{status:<10}  {output}" + (f"  ({text})".replace("\n", "\n    ") if text else "")


def _fitted_values(report: Report | DatasetReport) -> list[str]:
    """Each coefficient of a fit over all values, with its standard error."""
    if isinstance(report, DatasetReport) and report.is_of_a_fit and report["status"].pixels == 1:
        return [" ".join(row) for row in report.fitted_rows()]
    return []


@dataclass(frozen=True, repr=False)
class BatchReport:
    """The outcome of `run_batch`. Print it, or store it with `to_dict` or `to_json`.

    Attributes
    ----------
    passed
        Whether no scene failed. One that is only unverified has not failed.
    scenes, failed
        A `SceneReport` for each scene, and for each that failed.
    counts
        The number of scenes by their status.
    job, seconds
        The job file's name, and how long it took.
    """

    job: str
    scenes: list[SceneReport]
    seconds: float

    @property
    def failed(self) -> list[SceneReport]:
        return [scene for scene in self.scenes if scene.status == "failed"]

    @property
    def passed(self) -> bool:
        """Whether no scene failed."""
        return not self.failed

    @property
    def counts(self) -> dict[str, int]:
        by_status = Counter(scene.status for scene in self.scenes)
        return {"done": 0, "skipped": 0, "failed": 0} | dict(by_status.items())

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "propagate": __version__,
            "counts": self.counts,
            **as_stored(self),
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def totals(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        return f"{self.job}: {counts} in {self.seconds:.1f} s"

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.scenes), self.totals()])

    def _repr_html_(self) -> str:
        table = html_table([scene._row() for scene in self.scenes], ["status", "output", "details"])
        return f"{table}<p>{html.escape(self.totals())}</p>"


def run_batch(
    job: PathLike,
    client: Client | None = None,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    report: PathLike | None = None,
    num_threads: int | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions | None = None,
) -> BatchReport:
    """Run a job file. One scene's failure does not stop the rest, so look at the report's `passed`.

    Parameters
    ----------
    job
        The path of a TOML file.
    client
        Whole scenes go to its workers, or else to those of the active client, which must all see
        the same storage. With neither they run here.
    overwrite
        Redo every scene, and replace files that the job did not write.
    dry_run
        Only find out which scenes would run.
    report
        A file for the report as JSON.
    num_threads
        By default, the cores that may be used.
    progress
        By default shown on a terminal and in a notebook.
    storage_options
        For the buckets that the job names, as fsspec takes them.
    """
    started = time.perf_counter()
    with using_storage_options(storage_options):
        loaded = load_job(job)
        requests = [scene.request for scene in loaded.scenes]
        write_report = None
        if report is not None:
            write_report = reserve_report(report, loaded.files, requests, overwrite)
        outcomes = [SceneOutcome("failed", "the batch was stopped") for _ in loaded.scenes]
        try:
            run_scenes(
                requests,
                loaded.path,
                outcomes.__setitem__,
                client=client,
                overwrite=overwrite,
                dry_run=dry_run,
                num_threads=num_threads,
                progress=progress,
            )
        finally:
            scenes = [
                SceneReport(scene.name, scene.output, *outcome)
                for scene, outcome in zip(loaded.scenes, outcomes, strict=True)
            ]
            seconds = time.perf_counter() - started
            summary = BatchReport(os.path.basename(loaded.path), scenes, seconds)
            if write_report is not None:
                write_report(summary.to_json())
    return summary
