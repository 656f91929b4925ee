"""Run a job's scenes, here or on a cluster, and skip those that are up to date."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from propagate.engine.executors import Execution, active_client, run_all
from propagate.engine.progress import progress_bar
from propagate.engine.run import VERIFY_MODES
from propagate.errors import PropagateError, VerificationError, redact
from propagate.output import quicklook
from propagate.output import side_files as companions
from propagate.output.draft import clear_leftovers, writing
from propagate.output.target import Target
from propagate.provenance import recipe
from propagate.provenance.tags import read_tags, written_by
from propagate.report import Verification
from propagate.sources.gdal_settings import Settings, configured, current_settings
from propagate.workflows import save as saving
from propagate_pipelines.jobs import Scene, load_job
from propagate_pipelines.scene import Request
from propagate_pipelines.summary import BatchReport, SceneReport, Status


def run_batch(
    job: str | os.PathLike[str],
    client: Any = None,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    report: str | os.PathLike[str] | None = None,
    num_threads: int | None = None,
    progress: bool | None = None,
) -> BatchReport:
    """Run a job file. One scene's failure does not stop the rest, so look at the report's `passed`.

    Whole scenes go to the workers of `client`, or of the active client, which must all see the
    same storage. With neither they run here. `overwrite` redoes every scene, and replaces files
    that the job did not write. `report` is a file for the report as JSON.
    """
    started = time.perf_counter()
    loaded = load_job(job)
    if report is not None:
        companions.require_free(os.fspath(report), loaded.files(), overwrite)
    client = None if dry_run else client or active_client()
    execution = Execution(num_threads, client, loaded.chunks)
    # Scenes run side by side. Only threads that they leave idle go to the chunks within one.
    inner = replace(execution, threads=max(1, execution.thread_count // max(1, len(loaded.scenes))))
    task = _SceneTask(
        loaded.path,
        overwrite,
        dry_run,
        current_settings(),
        loaded.chunks,
        None if client else inner,
    )
    reports: dict[str, SceneReport] = {}

    with progress_bar(len(loaded.scenes), "scenes", progress) as advance:

        def collect(result: tuple[str, SceneReport]) -> None:
            reports.update([result])
            advance()

        def summary() -> BatchReport:
            scenes = [
                reports.get(scene.request.output)
                or _outcome(scene, "failed", "the batch was stopped")[1]
                for scene in loaded.scenes
            ]
            return BatchReport(os.path.basename(loaded.path), scenes, time.perf_counter() - started)

        try:
            arguments: Any = ((scene, {}) for scene in loaded.scenes)
            run_all(
                task,
                arguments,
                collect,
                execution,
                lambda scene, why: _outcome(scene, "failed", why),
            )
        finally:
            if report is not None:
                companions.write(os.fspath(report), summary().to_json().encode())
    return summary()


def _outcome(
    scene: Scene, status: Status, cause: str = "", **found: Any
) -> tuple[str, SceneReport]:
    output = scene.request.output
    return output, SceneReport(scene.name, output, status, redact(cause), **found)


@dataclass(frozen=True)
class _SceneTask:
    job: str
    overwrite: bool
    dry_run: bool
    settings: Settings
    chunks: int | None
    execution: Execution | None
    """None on a cluster, where a scene has the one thread that Dask gives it."""

    def __call__(self, scene: Scene, pieces: Mapping[str, Any]) -> tuple[str, SceneReport]:
        try:
            with configured(self.settings):
                return self._run(scene)
        except VerificationError as error:
            found = error.report
            return _outcome(
                scene, "failed", str(error), verification=found.verification, report=found
            )
        except PropagateError as error:
            where = "" if self.execution else f" (on the worker at {socket.gethostname()})"
            return _outcome(scene, "failed", f"{error}{where}")
        except Exception as error:  # not even a bug that one scene meets may stop the others
            return _outcome(scene, "failed", f"unexpected {type(error).__name__}: {error}")

    def _run(self, scene: Scene) -> tuple[str, SceneReport]:
        request = scene.request
        targets = request.targets()
        plan = saving.prepare(request.plan(), targets)[0]
        for target in () if self.dry_run else targets:
            clear_leftovers(target.path)
        recipes = [
            made and made | {"job": recipe.relative(self.job, os.path.dirname(target.path))}
            for made, target in zip(saving.recipes_for(plan, targets), targets, strict=True)
        ]
        picture = request.companions().quicklook
        if picture:
            quicklook.require_drawable(picture)
        stored = None if self.overwrite else _stored_verification(targets, recipes)
        if stored and _is_enough(stored, request) and not (picture and not os.path.exists(picture)):
            return _outcome(scene, "skipped", verification=stored)

        existing = [target for target in targets if os.path.lexists(target.path)]
        foreign = [target.path for target in existing if not written_by(target.path, self.job)]
        if picture and os.path.exists(picture) and not quicklook.is_quicklook(picture):
            foreign.append(picture)
        if foreign and not self.overwrite:
            raise PropagateError(
                f"{foreign[0]} exists, and this job did not write it. "
                "Add --overwrite to replace it."
            )
        if self.dry_run:
            return _outcome(scene, "pending", "replaces its output" if existing else "")
        for path in filter(None, [picture, *(target.path for target in targets)]):
            with writing(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
        targets = [replace(target, overwrite=target in existing) for target in targets]
        execution = self.execution or Execution(1, chunks=self.chunks)
        report = request.companions().after(
            lambda: saving.save_plan(plan, targets, request.verify, execution, recipes),
            targets[0].path,
        )
        return _outcome(scene, "done", verification=report.verification, report=report)


def _is_enough(stored: Verification, request: Request) -> bool:
    """Whether an output was checked as closely as the job now asks, or cannot be."""
    unverifiable = request.backend == "reference" or str(request.dtype).lower() == "float64"
    return unverifiable or VERIFY_MODES.index(stored.mode) >= VERIFY_MODES.index(request.verify)


def _stored_verification(
    targets: Sequence[Target], recipes: Sequence[recipe.Recipe | None]
) -> Verification | None:
    """The first output's, if every output is there and was made as it would be now."""
    found = []
    for target, wanted in zip(targets, recipes, strict=True):
        try:
            tags = read_tags(target.path) if os.path.exists(target.path) else {}
            if not (
                wanted and recipe.gives_same_pixels(recipe.loads(tags.get(recipe.TAG), ""), wanted)
            ):
                return None
            found.append(Verification(**json.loads(tags[recipe.VERIFICATION_TAG])))
        except (PropagateError, KeyError, TypeError, ValueError):
            return None
    return found[0]
