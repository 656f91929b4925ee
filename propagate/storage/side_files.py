"""The small files that go with a run: its report and its picture."""

import json
import os
from collections.abc import Iterable

from propagate.errors import PropagateError
from propagate.paths import display_name, is_address, overlaps
from propagate.storage import lookup
from propagate.storage.disk import require_writable, writing
from propagate.storage.draft import drafted
from propagate.storage.protocols import service_for
from propagate.storage.service import Taken
from propagate.storage.snapshot import Snapshot, open_binary


def require_side_file_replaceable(
    path: str, overwrite: bool, has_overwrite_option: bool = True
) -> None:
    """Raise unless a side file may go to this path. Only an earlier report is replaced unasked."""
    if lookup.is_folder(path):
        raise PropagateError(f"{display_name(path)} is a folder. Choose another name.")
    if _is_stream(path):
        return
    require_writable(path)
    if not overwrite and lookup.is_file(path) and not is_report(path):
        if has_overwrite_option:
            raise Taken.of(path)
        raise PropagateError(f"{display_name(path)} exists. Choose another name.")


def require_apart(path: str, others: Iterable[str]) -> None:
    """Raise if the path overlaps `others`: what the run reads, and what else it writes."""
    if overlaps(path, others):
        raise PropagateError(
            f"{display_name(path)} is an input or another output. Choose another name."
        )


def write_side_file(path: str, content: bytes) -> None:
    if is_address(path):
        service_for(path).write(path, content, True, lambda: None)
        return
    with writing(path):
        if _is_stream(path):
            with open(path, "ab") as stream:
                stream.write(content)
            return
        with drafted(os.path.abspath(path)) as draft:
            with open(draft.path, "wb") as file:
                file.write(content)
            draft.publish(overwrite=True)


def _is_stream(path: str) -> bool:
    return path in ("/dev/stdout", "/dev/stderr") or (
        os.path.exists(path) and not os.path.isfile(path)
    )


def is_report(path: str) -> bool:
    """Whether the file is one of our reports, or is empty."""
    try:
        with open_binary(Snapshot().file(path)) as file:
            start = file.read(1)
            return not start or (
                start == b"{" and {"format", "propagate"} <= set(json.loads(start + file.read()))
            )
    except (OSError, ValueError):
        return False
