"""A job's scenes, and the check that none of them gets in another's way."""

import os
from collections.abc import Callable
from typing import NamedTuple

from propagate.errors import PropagateError, redact
from propagate.paths import real_path
from propagate.workflows.request import Request
from propagate.workflows.rerun import written_by
from propagate_pipelines.placeholders import Fills


class Scene(NamedTuple):
    fills: Fills
    request: Request

    @property
    def output(self) -> str:
        return redact(os.fspath(self.request.options.output))

    @property
    def name(self) -> str:
        return redact(", ".join(self.fills.values())) or os.path.basename(self.output)


def without_clashes(
    scenes: list[Scene], job: str, sources_of: Callable[[str], list[str]], from_file_names: bool
) -> list[Scene]:
    """Refuse an output that is shared, or that any scene reads.

    Where scenes come from the names of files, the job's own earlier outputs may match too. Those
    are dropped.
    """
    writers: dict[str, Scene] = {}
    for scene in scenes:
        for path in scene.request.output_paths():
            if (real := real_path(path)) in writers:
                raise PropagateError(
                    f"the scenes {writers[real].name!r} and {scene.name!r} have one output, "
                    f"{path}. Put the placeholder that tells them apart in the output's name."
                )
            writers[real] = scene

    real_scenes = []
    for scene in scenes:
        inputs = scene.request.input_paths()
        clashes = [path for path in inputs if path in writers]
        if clashes and from_file_names and written_by(clashes[0], job):
            continue
        clashes += [source for path in inputs for source in sources_of(path) if source in writers]
        if clashes:
            raise PropagateError(f"{clashes[0]} is both an input and an output of this job.")
        real_scenes.append(scene)
    return real_scenes
