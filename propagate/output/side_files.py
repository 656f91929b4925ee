"""The small files that go with a run: its report and its picture."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from propagate.errors import PropagateError, VerificationError
from propagate.output import quicklook
from propagate.output.draft import require_writable, staged, writing
from propagate.output.target import require_not_input
from propagate.report import Report


@dataclass(frozen=True)
class Companions:
    report: str | None = None
    quicklook: str | None = None

    @classmethod
    def of(cls, *paths: str | os.PathLike[str] | None) -> "Companions":
        return cls(*(None if path is None else os.fspath(path) for path in paths))

    def require_free(self, others: Iterable[str], overwrite: bool) -> None:
        """`others` are the run's inputs and outputs."""
        others = list(others)
        if self.quicklook is not None:
            quicklook.require_drawable(self.quicklook)
        for path in filter(None, (self.report, self.quicklook)):
            require_free(path, others, overwrite)
            others.append(path)

    def after(self, save: Callable[[], Report], output: str) -> Report:
        """Run `save` and write these files. The report is written of a failed verification too."""
        try:
            report = save()
        except VerificationError as error:
            self._write_report(error.report)
            raise
        self._write_report(report)
        if self.quicklook is not None:
            write(self.quicklook, quicklook.draw(output))
        return report

    def _write_report(self, report: Report) -> None:
        if self.report is not None:
            write(self.report, report.to_json().encode())


def require_free(path: str, others: Iterable[str], overwrite: bool | None) -> None:
    """Only an earlier report is replaced unasked. `None` says that there is no --overwrite."""
    others = list(others)
    if os.path.realpath(path) in map(os.path.realpath, others) or os.path.isdir(path):
        raise PropagateError(
            f"{path} is a folder, an input or another output. Choose another name."
        )
    require_not_input(path, others)
    if not _is_stream(path):
        require_writable(path)
        if os.path.exists(path) and not (overwrite or _is_report(path)):
            fix = "Choose another name" if overwrite is None else "Add --overwrite to replace it"
            raise PropagateError(f"{path} exists. {fix}.")


def write(path: str, content: bytes) -> None:
    with writing(path):
        if _is_stream(path):
            with open(path, "ab") as stream:
                stream.write(content)
            return
        with staged(os.path.abspath(path)) as stage:
            with open(stage.path, "wb") as file:
                file.write(content)
            stage.publish(overwrite=True)


def _is_stream(path: str) -> bool:
    return path in ("/dev/stdout", "/dev/stderr") or (
        os.path.exists(path) and not os.path.isfile(path)
    )


def _is_report(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(1)
            return not start or (
                start == b"{" and {"format", "propagate"} <= set(json.loads(start + file.read()))
            )
    except (OSError, ValueError):
        return False
