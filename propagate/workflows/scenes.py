"""Run the scenes of a job side by side, here or on a cluster. One failure stops no other."""

from __future__ import annotations

import json
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from propagate.engine.task import gpu_for, using_gpu
from propagate.errors import PropagateError, VerificationError
from propagate.executors.progress import progress_bar
from propagate.executors.threads import Execution, execute
from propagate.formats import quicklook
from propagate.job.recipe import Recipe, gives_same_pixels, parse_recipe
from propagate.job.tags import VERIFICATION_TAG, read_recipe, tags_of_results
from propagate.meaning import RECIPE_TAG
from propagate.memory import Memory, remembering
from propagate.numerics.arrays import ArrayChunks
from propagate.parameters import is_as_thorough
from propagate.paths import relative_path, split_folder
from propagate.redaction import redact
from propagate.report import Report, Verification
from propagate.storage import lookup
from propagate.storage.service import StorageError
from propagate.storage.settings import Settings, configured, current_settings
from propagate.workflows.options import require_count
from propagate.workflows.places import clear_leftovers
from propagate.workflows.request import Request
from propagate.workflows.save import Save

if TYPE_CHECKING:
    from distributed import Client


def verification_if_up_to_date(
    save: Save, with_whole_patterns: Callable[[], Save]
) -> Verification | None:
    """The stored verification of a save that need not be run again, or else None.

    Every file must be there, made as it would be now, and checked at least as closely. Before
    format 3, a recipe has all the files of a pattern, and so is compared with the other save too.
    """
    if not all(map(lookup.exists, save.places.paths)):
        return None
    try:
        on_file = [tags for x in save.places.targets for tags in tags_of_results(x.path)]
        stored = [parse_recipe(tags.get(RECIPE_TAG), "the output") for tags in on_file]
        is_current = _are_the_same(stored, save)
        if not is_current and stored[0]["stored_format"] == 2:
            is_current = _are_the_same(stored, with_whole_patterns())
        verifications = [Verification(**json.loads(tags[VERIFICATION_TAG])) for tags in on_file]
    except StorageError as error:
        if not error.is_not_found:
            raise
        return None
    except (PropagateError, KeyError, TypeError, ValueError, AttributeError):
        return None  # a damaged output is not up to date
    if not is_current:
        return None
    cannot_be_verified = save.passes[0].plan.backend == "reference"
    is_checked = cannot_be_verified or is_as_thorough(verifications[0].mode, save.options.verify)
    return verifications[0] if is_checked else None


def _are_the_same(stored: Sequence[Recipe], save: Save) -> bool:
    """In any order, since a Zarr store keeps none."""
    wanted = save.recipes()
    are_stored = (new and any(gives_same_pixels(old, new) for old in stored) for new in wanted)
    return len(stored) == len(wanted) and all(are_stored)


def replacing_own_files(save: Save, job: str, overwrite: bool) -> Save:
    """Let the save replace what is there now. Without `overwrite`, the job must have made it."""
    places = save.places
    existing = [target.path for target in places.targets if target.exists]
    if not overwrite:
        foreign = [path for path in existing if not written_by(path, job)]
        picture = places.quicklook
        if picture and lookup.is_file(picture) and not quicklook.is_quicklook(picture):
            foreign.append(picture)
        if foreign:
            raise PropagateError(
                f"{foreign[0]} exists, and this job did not write it. "
                "Add `overwrite=True` to replace it."
            )
    targets = tuple(replace(target, overwrite=target.path in existing) for target in places.targets)
    return replace(save, places=replace(places, targets=targets, overwrite_side_files=True))


def written_by(path: str, job: str) -> bool:
    """Whether this output came from the job file at that path."""
    try:
        return bool(read_recipe(path).get("job") == relative_path(job, split_folder(path)[0]))
    except StorageError as error:
        if not error.is_not_found:
            raise
        return False
    except PropagateError:
        return False


Status = Literal["done", "skipped", "failed", "pending"]
"""`skipped` is up to date, and `pending` is what a dry run would do."""

_NO_ARRAYS: ArrayChunks = {}
"""A scene reads only files, so its task is handed no chunks of lazy arrays."""


class SceneOutcome(NamedTuple):
    status: Status
    cause: str = ""
    verification: Verification | None = None
    report: Report | None = None


def run_scenes(
    requests: Sequence[Request],
    job: str,
    collect: Callable[[int, SceneOutcome], None],
    *,
    client: Client | None,
    overwrite: bool,
    dry_run: bool,
    num_threads: int | None,
    progress: bool | None,
) -> None:
    """`collect` gets each request's position and outcome as soon as that is known."""
    require_count("num_threads", num_threads)
    execution = Execution(num_threads, client).as_dask_is_set_up()
    if dry_run:
        execution = replace(execution, client=None)
    # Only threads that the scenes leave idle go to the chunks within one.
    threads_per_scene = max(1, execution.thread_count // max(1, len(requests)))
    within_scene = None if execution.client else replace(execution, threads=threads_per_scene)
    task = _SceneTask(job, overwrite, dry_run, current_settings(), within_scene, Memory())

    def on_lost(scene: tuple[int, Request], cause: str) -> tuple[int, SceneOutcome]:
        position, _ = scene
        return position, SceneOutcome("failed", cause)

    with progress_bar(len(requests), "scenes", progress) as advance:

        def collect_and_advance(result: tuple[int, SceneOutcome]) -> None:
            collect(*result)
            advance()

        scenes = [(scene, _NO_ARRAYS) for scene in enumerate(requests)]
        with using_gpu(None if execution.client else gpu_for()):
            execute(task, scenes, collect_and_advance, execution, on_lost)


@dataclass(frozen=True)
class _SceneTask:
    job: str
    overwrite: bool
    dry_run: bool
    settings: Settings
    execution: Execution | None
    """None on a cluster, where a scene has the one thread that Dask gives it."""
    memory: Memory

    def __call__(self, scene: tuple[int, Request], arrays: ArrayChunks) -> tuple[int, SceneOutcome]:
        position, request = scene
        try:
            with configured(self.settings), remembering(self.memory):
                return position, self._run(request)
        except VerificationError as error:
            report = error.report
            return position, SceneOutcome("failed", str(error), report.verification, report)
        except PropagateError as error:
            where = "" if self.execution else f" (on the worker at {socket.gethostname()})"
            return position, SceneOutcome("failed", f"{error}{where}")
        except Exception as error:  # not even a bug that one scene meets may stop the others
            cause = redact(f"unexpected {type(error).__name__}: {error}")
            return position, SceneOutcome("failed", cause)

    def _run(self, request: Request) -> SceneOutcome:
        save = request.prepare(self.job)
        if not self.dry_run:
            clear_leftovers([target.path for target in save.places.targets])
        unnarrowed = partial(request.prepare, self.job, narrows_patterns=False)
        if not self.overwrite and (verification := verification_if_up_to_date(save, unnarrowed)):
            return SceneOutcome("skipped", verification=verification)
        save = replacing_own_files(save, self.job, self.overwrite)
        if self.dry_run:
            save.check()
            replaces = any(target.overwrite for target in save.places.targets)
            return SceneOutcome("pending", "replaces its output" if replaces else "")
        execution = replace(self.execution or Execution(threads=1), chunks=request.options.chunks)
        report = save.run(execution)
        return SceneOutcome("done", verification=report.verification, report=report)
