"""A job's scenes, and the check that none of them gets in another's way."""

import os
from collections.abc import Callable
from typing import NamedTuple

from propagate.errors import PropagateError
from propagate.paths import real_path
from propagate.patterns import first_that_would_match
from propagate.redaction import redact
from propagate.workflows.request import Request, input_paths
from propagate_pipelines.placeholders import Fills


class Scene(NamedTuple):
    shown_fills: Fills
    """The values that tell it from the others, without any that is a credential."""
    request: Request

    @property
    def output(self) -> str:
        return redact(os.fspath(self.request.options.output))

    @property
    def name(self) -> str:
        return ", ".join(self.shown_fills.values()) or os.path.basename(self.output)


def require_no_clash(scenes: list[Scene], sources_of: Callable[[str], list[str]]) -> None:
    """Refuse an output that is shared, or that any scene reads, or would read once it is there."""
    writers: dict[str, Scene] = {}
    for scene in scenes:
        for path in scene.request.output_paths():
            if (real := real_path(path)) in writers:
                raise PropagateError(
                    f"the scenes {writers[real].name!r} and {scene.name!r} have one output, "
                    f"{path}. Put the placeholder that tells them apart in the output's name."
                )
            writers[real] = scene

    inputs = input_paths(scene.request for scene in scenes)
    inputs += [source for path in inputs for source in sources_of(path)]
    if clash := next((path for path in inputs if path in writers), None):
        raise PropagateError(f"{clash} is both an input and an output of this job.")
    patterns = (one for scene in scenes for one in scene.request.input_patterns())
    outputs = (path for scene in scenes for path in scene.request.output_paths())
    if clash := first_that_would_match(patterns, outputs):
        raise PropagateError(
            f"{clash} matches the pattern of an input, and would become one. "
            "Choose another name or folder for the output."
        )
