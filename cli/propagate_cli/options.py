"""The options that several commands share."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from propagate.parameters import REQUIRED, VALUE_KINDS, Parameter
from propagate.workflows.options import NOT_WITH_A_FIT, RUN_OPTIONS

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

_COUNT = click.IntRange(min=1)
_BY_KIND: dict[str, dict[str, Any]] = {
    "operand": {"metavar": "OPERAND"},
    "setting": {"metavar": "VALUE"},
    "dimension": {"metavar": "DIMENSION"},
    "number": {"type": float},
    "flag": {"is_flag": True},
    "count": {"type": _COUNT, "metavar": "N"},
    "whole": {"type": click.IntRange(min=0), "metavar": "N"},
    "box": {"type": float, "nargs": 4},
}


def spelling(name: str) -> str:
    """A keyword of Python's, as an option."""
    return f"--{name.replace('_', '-')}"


def option_for(parameter: Parameter) -> click.Parameter:
    """The option of a model or of every run, from its declaration."""
    name, default = spelling(parameter.name), parameter.default
    if parameter.kind == "paths":
        return click.Argument([parameter.name], nargs=-1, required=True)
    if default is True:
        return click.Option([f"{name}/--no-{name[2:]}"], default=True, help=parameter.help)
    settings: dict[str, Any] = {"help": parameter.help, "required": default is REQUIRED}
    settings |= _BY_KIND.get(parameter.kind, {})
    if parameter.metavar:
        settings["metavar"] = parameter.metavar
    if parameter.choices:
        settings["type"] = click.Choice(list(map(str, parameter.choices)), case_sensitive=False)
    if default and default is not REQUIRED:
        settings |= {"default": str(default), "show_default": True}
    if VALUE_KINDS[parameter.kind].is_repeated:
        settings |= {"multiple": True, "help": f"{parameter.help} Repeatable."}
        settings["callback"] = assignments if parameter.kind == "operands" else None
    return click.Option([parameter.short, name] if parameter.short else [name], **settings)


def run_option(name: str) -> Decorator:
    """One of the options of a run, for a command that has only some of them."""

    def decorate(command: Command) -> Command:
        command.__dict__.setdefault("__click_params__", []).append(option_for(RUN_OPTIONS[name]))
        return command

    return decorate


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
    by_name: dict[str, str] = {}
    for item in items:
        name, equals, operand = item.partition("=")
        if not equals or not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
            raise click.BadParameter(f"expected NAME=OPERAND, such as path=2m, not {item!r}.")
        if by_name.setdefault(name.replace("-", "_"), operand) != operand:
            raise click.BadParameter(f"{name} is given twice.")
    return by_name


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


_OF_A_RUN = _made_once(_together(*map(run_option, RUN_OPTIONS), cluster, dry_run, quiet))
_OF_A_FIT = {name for name, option in RUN_OPTIONS.items() if option.group == "fit"}
_OVER = (
    "What to fit over: a dimension, all, or none. By default time or the bands, and at points all."
)


def of_a_run(is_a_fit: bool) -> list[click.Parameter]:
    left_out = {*NOT_WITH_A_FIT, "over"} if is_a_fit else _OF_A_FIT
    over = option_for(RUN_OPTIONS["over"]._replace(help=_OVER))
    return [option for option in _OF_A_RUN if option.name not in left_out] + [over] * is_a_fit
