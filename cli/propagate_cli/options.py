"""The options that several commands share."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from propagate.workflows.options import RUN_OPTIONS, RunOptions

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

_COUNT = click.IntRange(min=1)


def spelling(name: str) -> str:
    """A keyword of Python's, as an option."""
    return f"--{name.replace('_', '-')}"


def run_option(name: str) -> Decorator:
    """One of the options that Python and job files have too, made from its declaration."""
    option = RUN_OPTIONS[name]
    settings: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    if option.kind == "flag":
        settings["is_flag"] = True
    elif option.kind == "count":
        settings |= {"type": _COUNT, "metavar": "N"}
    elif option.kind == "whole":
        settings |= {"type": click.IntRange(min=0), "metavar": "N"}
    elif option.kind == "box":
        settings |= {"type": float, "nargs": 4}
    elif option.kind == "choice":
        choice = click.Choice(option.choices, case_sensitive=False)
        settings |= {"type": choice, "default": getattr(RunOptions, name), "show_default": True}
    elif option.kind in ("texts", "settings", "operands"):
        settings |= {"multiple": True, "help": f"{option.help} Repeatable."}
        settings["callback"] = assignments if option.kind == "operands" else None
    has_default = hasattr(RunOptions, name)
    spellings = [option.short, spelling(name)] if option.short else [spelling(name)]
    return click.option(*spellings, required=not has_default, **settings)


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def assignments(
    context: click.Context, parameter: click.Parameter, items: Iterable[str]
) -> dict[str, str]:
    """The callback for repeated NAME=OPERAND."""
    found: dict[str, str] = {}
    for item in items:
        name, equals, operand = item.partition("=")
        if not equals or not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
            raise click.BadParameter(f"expected NAME=OPERAND, such as path=2m, not {item!r}.")
        if found.setdefault(name.replace("-", "_"), operand) != operand:
            raise click.BadParameter(f"{name} is given twice.")
    return found


def require_one_cluster(scheduler: str | None, workers: int | None) -> None:
    if scheduler is not None and workers is not None:
        raise click.UsageError("give --scheduler or --workers, not both.")


quiet = click.option("-q", "--quiet", is_flag=True, help="Show only warnings and errors.")
dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and stop.")
report, threads = run_option("report"), run_option("num_threads")
cluster = _together(
    click.option(
        "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster. A scheduler file will do."
    ),
    click.option("--workers", type=_COUNT, metavar="N", help="Run on N local processes."),
)


def _made_once(options: Decorator) -> list[click.Parameter]:
    """Options that commands can share. Making them for each would slow every start."""
    return click.command("shared")(options(lambda: None)).params


of_calc = _made_once(_together(*map(run_option, RUN_OPTIONS), cluster, dry_run, quiet))
of_every_model = [option for option in of_calc if option.name != "units"]
