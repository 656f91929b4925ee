"""Run a job file."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from propagate.paths import PathLike
from propagate.workflows.job_checks import StorageOptions, reserve_report, using_storage_options
from propagate.workflows.scenes import SceneOutcome, run_scenes
from propagate_pipelines.jobs import load_job
from propagate_pipelines.summary import BatchReport, SceneReport

if TYPE_CHECKING:
    from distributed import Client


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
    with using_storage_options(storage_options):
        return _run(job, client, overwrite, dry_run, report, num_threads, progress)


def _run(
    job: PathLike,
    client: Client | None,
    overwrite: bool,
    dry_run: bool,
    report: PathLike | None,
    num_threads: int | None,
    progress: bool | None,
) -> BatchReport:
    started = time.perf_counter()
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
        summary = BatchReport(os.path.basename(loaded.path), scenes, time.perf_counter() - started)
        if write_report is not None:
            write_report(summary.to_json())
    return summary
