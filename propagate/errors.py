"""The errors and the warning that users meet.

A message names an option as Python does, in backticks: `like`, `overwrite=True`. The command line
respells those as it shows them.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from propagate.redaction import redact

if TYPE_CHECKING:
    from propagate.report import Report


class PropagateError(Exception):
    """Bad input or a failed run. The message names the cause and, where there is one, the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class NoTargetError(PropagateError):
    """An operand has a method of resampling, and there is no grid to put it on."""


class GridError(PropagateError):
    """Two operands are on different grids."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"{difference}\nPut them on one with `like`, which takes the file whose grid to use. "
            "In Python it is a keyword of propagate.open."
        )
        self.difference = difference

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.difference,)


class VerificationError(PropagateError):
    """A result disagrees with float64, so it was not used. `report` has the details."""

    def __init__(self, report: Report, consequence: str = "Nothing was saved.") -> None:
        super().__init__(f"verification {report.verification}\n{consequence}")
        self.report, self._consequence = report, consequence

    def __reduce__(self) -> tuple[type, tuple[Report, str]]:
        return type(self), (self.report, self._consequence)


class PropagateWarning(UserWarning):
    """The result is what was asked for, but something about it deserves a look."""


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(redact(message), PropagateWarning, stacklevel=3)


def unknown(what: str, word: object, known: Iterable[str]) -> PropagateError:
    """The error for a misspelt name, with the nearest valid one."""
    import difflib  # not on the way to `--help`

    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    valid = f" Valid: {', '.join(names.values())}." if 0 < len(names) <= 24 else ""
    return PropagateError(f"unknown {what} {word!r}.{hint}{valid}")


def optional_module(name: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PropagateError(
            f"{purpose} needs {name.partition('.')[0]}, which does not import ({error}). Install "
            f"the `{extra}` extra: pip install 'propagate-raster[{extra}]', "
            f"or '.[{extra}]' in a checkout."
        ) from error
