"""All the files that a save writes: whether it may, and how they appear together."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from propagate.errors import PropagateError
from propagate.formats.handles import drop_from_all_threads
from propagate.formats.identity import Identity
from propagate.formats.target import Target, output_path
from propagate.formats.variable import Contents
from propagate.parameters import STORES
from propagate.paths import (
    PathLike,
    display_name,
    files_under,
    is_address,
    real_path,
    split_folder,
    with_suffix,
)
from propagate.report import DatasetReport, Report
from propagate.storage import lookup
from propagate.storage.disk import require_writable, writing
from propagate.storage.draft import Draft, drafted, has_leftovers, has_store_aside, stale_sidecars
from propagate.storage.lease import Busy
from propagate.storage.lookup import require_listing
from propagate.storage.protocols import service_for
from propagate.storage.service import Taken
from propagate.storage.side_files import (
    require_apart,
    require_side_file_replaceable,
    write_side_file,
)
from propagate.storage.waiting import holding_signals, pause
from propagate.workflows.options import RunOptions

if TYPE_CHECKING:
    from propagate.storage import swap


@dataclass(frozen=True)
class Places:
    """The targets and side files of one save."""

    targets: tuple[Target, ...]
    """That of the results, and then any of their sigmas."""
    report: str | None
    quicklook: str | None
    overwrite_side_files: bool

    @classmethod
    def of(cls, options: RunOptions, base: str = "") -> Places:
        """The places that the options name. Relative paths start at `base`."""

        def target(path: PathLike, dtype: object, span: object) -> Target:
            return Target.of(path, base, options.format, dtype, span, options.co, options.overwrite)

        targets = [target(options.output, options.dtype, options.output_range)]
        if options.sigma_output:
            # The range that suits the result would not suit its error, so that is never packed.
            dtype = "float64" if targets[0].dtype == "float64" else "float32"
            targets.append(target(options.sigma_output, dtype, None))
        if options.output_chunks and any(target.format not in STORES for target in targets):
            raise PropagateError(
                "`output_chunks` is for NetCDF and Zarr. Set a GeoTIFF's tiles with `co`."
            )
        report = None if options.report is None else output_path(options.report, base)
        picture = output_path(options.quicklook, base) if options.quicklook else None
        return cls(tuple(targets), report, picture, options.overwrite)

    @property
    def side_files(self) -> list[str]:
        return [path for path in (self.report, self.quicklook) if path]

    @property
    def paths(self) -> list[str]:
        return [*(target.path for target in self.targets), *self.side_files]

    def require_no_input_at_risk(self, inputs: Sequence[Identity]) -> None:
        """Raise if a file that is to be written is an input, or is named twice."""
        targets = self.targets
        if len({real_path(target.path) for target in targets}) < len(targets):
            raise PropagateError(f"{targets[0].name} is named for two outputs.")
        for target in targets:
            require_no_input_among([target.path, *stale_sidecars(target.path)], target.name, inputs)
        taken = [path for identity in inputs for path in identity.paths]
        taken += [target.path for target in targets]
        taken += [with_suffix(target.path, ".json") for target in targets if target.format == "CSV"]
        for path in self.side_files:
            require_apart(path, taken)
            require_no_input_among([path], display_name(path), inputs)
            taken.append(path)

    def require_replaceable(self, makes_folders: bool = False) -> None:
        """Raise unless what is in each place may be replaced, and its folder can be written.

        With `makes_folders`, a folder that is not there yet is no error.
        """

        def has_folder(path: str) -> bool:
            return not makes_folders or is_address(path) or os.path.exists(os.path.dirname(path))

        if self.quicklook:
            from propagate.formats.quicklook import require_drawable

            require_drawable(self.quicklook)
        for target in self.targets:
            target.require_replaceable()
            if has_folder(target.path):
                require_writable(target.path)
        for path in filter(has_folder, self.side_files):
            require_side_file_replaceable(path, self.overwrite_side_files)

    def write_report(self, report: Report | DatasetReport) -> None:
        if self.report:
            write_side_file(self.report, report.to_json().encode())

    def draw_picture(
        self, draft: str, contents: Contents, draw_instead: Callable[[str, Contents], bytes] | None
    ) -> bytes:
        """The quicklook, if one is wanted, of a finished draft. The output may be remote."""
        if not self.quicklook:
            return b""
        from propagate.formats.quicklook import draw

        return (draw_instead or draw)(draft, contents)

    def write_picture(self, picture: bytes) -> None:
        if self.quicklook:
            write_side_file(self.quicklook, picture)


def require_no_input_among(paths: Iterable[str], output: str, inputs: Sequence[Identity]) -> None:
    """Raise if any of these files, which writing the output would replace, is an input."""
    for path in paths:
        if any(identity.includes(path) for identity in inputs):
            if not lookup.exists(path) and any(source.patterns for source in inputs):
                raise PropagateError(
                    f"{output} matches the pattern of an input, and would become one. "
                    "Choose another name or folder for the output."
                )
            raise PropagateError(
                f"{display_name(path)} is also an input, and writing {output} would "
                "destroy it. Choose another name for the output."
            )


Finished = tuple[Draft, Target]

_WAIT_SECONDS = 30


def publish_together(outputs: Sequence[Finished]) -> None:
    """Publish a result and any sigma. However this ends, no new one lies beside an old one."""
    remote = [output for output in outputs if is_address(output[1].path)]
    local = [output for output in outputs if output not in remote]
    for draft, target in outputs:
        draft.require_publishable(target.overwrite)
    if len(outputs) == 1 and remote and _is_one_object(remote[0][0]):
        ((draft, target),) = remote
        service_for(target.path).write(target.path, draft.path, target.overwrite, lambda: None)
        return
    if remote:
        addresses = [target.path for _, target in remote]
        with ExitStack() as aside:
            for draft, target in local:
                with writing(target.name):
                    aside.enter_context(draft.previous_withdrawn(also_after_a_kill=True))
            from propagate.storage import swap

            with swap.swapping(
                addresses, lambda: [_upload_of(*pair) for pair in remote], not local
            ):
                aside.close()
    if local:
        _rename_together(local)


def _rename_together(outputs: Sequence[Finished]) -> None:
    """The old files of the later outputs are withdrawn before the first output is replaced."""
    (first, first_target), *later = outputs
    if sys.platform == "win32":
        drop_from_all_threads()
    with holding_signals():
        with ExitStack() as stack:
            for draft, target in later:
                stack.enter_context(writing(target.name))
                stack.enter_context(draft.previous_withdrawn())
            with writing(first_target.name):
                first.publish(first_target.overwrite)
        for draft, target in later:
            with writing(target.name):
                draft.publish(target.overwrite)


def _is_one_object(draft: Draft) -> bool:
    is_alone = os.path.isfile(draft.path) and not draft.own_sidecars()
    return is_alone and not stale_sidecars(draft.destination)


def _upload_of(draft: Draft, target: Target) -> swap.Upload:
    """A draft's objects and those that it replaces, which are looked at again under the lease."""
    target.require_replaceable()
    here, folder = os.path.dirname(draft.path), split_folder(target.path)[0]
    files = {os.path.relpath(file, here).replace(os.sep, "/"): file for file in files_under(here)}
    if os.path.isdir(draft.path):
        old = list(require_listing(target.path, deep=True))
    else:
        stale = stale_sidecars(target.path)
        others = lookup.present({*draft.own_sidecars().values(), target.path} - set(stale))
        if others and not target.overwrite:
            raise Taken.of(others[0])
        old = [*stale, *others]
    old_names = [file.removeprefix(folder).lstrip("/") for file in old]
    from propagate.storage import swap

    return swap.Upload(target.path, files, old_names, target.overwrite)


def recover(destinations: Sequence[str]) -> None:
    """Finish or undo the replacing of these outputs, if a run was killed amid it."""
    for path in filter(has_store_aside, destinations):
        with drafted(path):  # which puts it back
            pass
    if addresses := list(filter(is_address, destinations)):
        from propagate.storage import swap

        swap.settle(list(filter(swap.has_leftovers, addresses)))


def clear_leftovers(destinations: Sequence[str]) -> None:
    """Remove what a killed run left. A worker that outlived its client is given time to finish."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            for path in filter(has_leftovers, destinations):
                with drafted(path):  # which clears the disk
                    pass
            recover(destinations)
            return
        except Busy:
            pause(0.1)
