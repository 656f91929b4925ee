"""All the files that a save writes, and whether it may write them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from propagate.errors import PropagateError
from propagate.formats import quicklook
from propagate.formats.identity import Identity
from propagate.formats.names import STORES
from propagate.formats.target import Target, output_path
from propagate.paths import PathLike, display_name, is_address, real_path
from propagate.report import DatasetReport, Report
from propagate.storage import lookup
from propagate.storage.disk import require_writable
from propagate.storage.draft import stale_sidecars
from propagate.storage.side_files import (
    require_apart,
    require_side_file_replaceable,
    write_side_file,
)
from propagate.workflows.options import RunOptions


@dataclass(frozen=True)
class Places:
    """The targets and side files of one save."""

    targets: tuple[Target, ...]
    """One for each result: the result, and then any sigma."""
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
        if options.output_chunks and any(one.format not in STORES for one in targets):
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
            quicklook.require_drawable(self.quicklook)
        for target in self.targets:
            target.require_replaceable()
            if has_folder(target.path):
                require_writable(target.path)
        for path in filter(has_folder, self.side_files):
            require_side_file_replaceable(path, self.overwrite_side_files)

    def write_report(self, report: Report | DatasetReport) -> None:
        if self.report:
            write_side_file(self.report, report.to_json().encode())

    def draw_picture(self, draft: str, variable: str | None = None) -> bytes:
        """The quicklook, if one is wanted, of a finished draft. The output may be remote."""
        return quicklook.draw(draft, variable) if self.quicklook else b""

    def write_picture(self, picture: bytes) -> None:
        if self.quicklook:
            write_side_file(self.quicklook, picture)


def require_no_input_among(paths: Iterable[str], output: str, inputs: Sequence[Identity]) -> None:
    """Raise if any of these files, which writing the output would replace, is an input."""
    for path in paths:
        if any(identity.includes(path) for identity in inputs):
            if not lookup.exists(path) and any(one.patterns for one in inputs):
                raise PropagateError(
                    f"{output} matches the pattern of an input, and would become one. "
                    "Choose another name or folder for the output."
                )
            raise PropagateError(
                f"{display_name(path)} is also an input, and writing {output} would "
                "destroy it. Choose another name for the output."
            )
