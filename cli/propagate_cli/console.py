"""How commands show their results and errors."""

from __future__ import annotations

import functools
import io
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click

from propagate.errors import PropagateError, VerificationError
from propagate.redaction import redact
from propagate_cli.options import spelling

if TYPE_CHECKING:
    from propagate.report import DatasetReport, Report

FAILED, NOT_VERIFIED = 1, 3

_PYTHON_OPTION = re.compile(r'`(?P<name>\w+)(?:="?(?P<value>[\w.:\[\]-]+)"?)?`')


def echo(text: str, err: bool = False) -> None:
    """The one way in which a command prints, so that no credential is shown."""
    click.echo(redact(text), err=err)  # noqa: TID251


class Commands(click.Group):
    """Shows click's own errors through `echo` too, since they quote the arguments."""

    def main(self, *args: Any, **options: Any) -> NoReturn:
        # On Windows, click would expand even a quoted pattern.
        options |= {"standalone_mode": False, "windows_expand_args": False}
        try:
            status: int | None = super().main(*args, **options)
        except click.ClickException as error:
            error.show(shown := io.StringIO())
            echo(shown.getvalue().rstrip(), err=True)
            status = error.exit_code
        except click.Abort:
            echo("Aborted!", err=True)
            status = FAILED
        sys.exit(status)


def example(*commands: str) -> str:
    """An epilog that click does not rewrap."""
    return "\b\nExample:\n" + "\n".join(f"  propagate {command}" for command in commands)


def respelt(text: str) -> str:
    """A message with its options as this command spells them.

    The library names an option as Python does, in backticks: `like`, `overwrite=True`. One that the
    command does not have stays so, since a job file spells it in the same way.
    """
    flags = {name for param in click.get_current_context().command.params for name in param.opts}

    def as_option(keyword: re.Match[str]) -> str:
        option, value = spelling(keyword["name"]), keyword["value"]
        if option not in flags:
            return keyword[0]
        return option if value in (None, "True") else f"{option} {value}"

    return _PYTHON_OPTION.sub(as_option, text)


def show_rows(rows: Sequence[tuple[str, str]]) -> None:
    from propagate.report import aligned

    echo(respelt(aligned(rows)))


def show_report(
    report: Report | DatasetReport, quiet: bool, verbose: bool, err: bool = True
) -> None:
    """What needs a look is shown even when quiet."""
    reports = list(report.values()) if isinstance(report, Mapping) else [report]
    if not quiet:
        echo(respelt(repr(report)), err=err)
        if verbose:
            if reports[0].backend_reason:
                echo(f"why {reports[0].backend}: {reports[0].backend_reason}", err=err)
            for case, count in reports[0].counts.items():
                echo(f"{case}: {count:,} pixels", err=err)
        return
    lines = []
    for shown in filter(None, (*reports, reports[0].sigma)):
        if shown.verification.status != "passed":
            lines.append(f"verification {shown.verification}")
        lines += [f"warning: {respelt(text)}" for text in shown.warnings]
    for line in dict.fromkeys(lines):
        echo(line, err=True)


def handles_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Adds -v, and shows an error as a few lines and an exit status."""

    @click.option(
        "-v", "--verbose", is_flag=True, help="More detail, and a traceback after an error."
    )
    @functools.wraps(command)
    def guarded(**options: object) -> None:
        if before_work := click.get_current_context().obj:  # `main.run` gives it
            before_work()
        try:
            command(**options)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if options["verbose"]:
                import traceback

                echo(traceback.format_exc(), err=True)
            echo(f"Error: {respelt(_explained(error))}", err=True)
            status = NOT_VERIFIED if isinstance(error, VerificationError) else FAILED
            raise click.exceptions.Exit(status) from None

    return guarded


def _explained(error: Exception) -> str:
    if isinstance(error, PropagateError):
        return str(error)
    if isinstance(error, UnicodeEncodeError):
        return f"a name cannot be written in this locale ({error.encoding}). Set LC_ALL=C.UTF-8."
    if isinstance(error, MemoryError):
        return "out of memory. Try smaller `chunks` or a lower `num_threads`."
    return f"unexpected {type(error).__name__}: {error}\nRun again with -v, and report it as a bug."
