"""A command for each model, made from its declaration, and `calc`."""

import re
import typing
from collections.abc import Mapping
from typing import Any

import click

from propagate.parameters import Group, Parameter
from propagate.workflows.declarations import Model, formula_functions
from propagate.workflows.options import RUN_OPTIONS, RunOptions
from propagate_cli import console, options

# Python and job files do not have these, so they are not declared with the run options.
_ONLY_OF_COMMANDS = {
    "--scheduler",
    "--workers",
    "--dry-run",
    "--quiet",
    "--verbose",
    "-h",
    "--help",
}


class GroupedCommand(click.Command):
    """`-h` shows what to compute from, and an example. `--help` shows everything."""

    def __init__(self, *args: Any, example: str, has_operands: bool = True, **options: Any) -> None:
        self.example, self.has_operands = console.example(example), has_operands
        super().__init__(*args, **options)
        self.epilog = (_OPERANDS if has_operands else "") + self.example
        self.params.append(
            click.Option(
                ["-h"],
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=self._show_briefly,
                help="Show only the model's own options, and an example.",
            )
        )

    def _show_briefly(self, ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
        if not is_given:
            return
        formatter = ctx.make_formatter()
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        is_a_fit = any(option.name == "free" for option in self.params)
        wanted = ("output", *(("free", "observed", "over", "at") if is_a_fit else ()))
        shown = [x for x in self.params if _is_of_the_model(x) or x.name in wanted]
        with formatter.section("Main options"):
            formatter.write_dl([row for option in shown if (row := option.get_help_record(ctx))])
        formatter.write_paragraph()
        brief = _OPERANDS_BRIEFLY if self.has_operands else ""
        formatter.write_text(f"{brief}{self.example}\n\n--help shows every option.")
        console.echo(formatter.getvalue().rstrip())
        ctx.exit()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for group in typing.get_args(Group):
            members = [option for option in options if _group_of(option) == group]
            if rows := [row for member in members if (row := member.get_help_record(ctx))]:
                with formatter.section(group.title()):
                    formatter.write_dl(rows)


def _is_of_the_model(option: click.Parameter) -> bool:
    is_grouped = isinstance(option, click.Option) and _group_of(option) == "model"
    return is_grouped and option.name not in RUN_OPTIONS


def _group_of(option: click.Option) -> Group:
    if option.name in RUN_OPTIONS:
        return RUN_OPTIONS[option.name].group
    return "running" if _ONLY_OF_COMMANDS.intersection(option.opts) else "model"


_OPERANDS = """\
An OPERAND is a number (0.05), a number with a unit (0.3dB/m, 40deg), one value per band
("[0.05, 0.08] 1/m"), or a file, PATH[,key=value...], with the keys band, var, scale, offset,
nodata, valid, recode, clip, units, bits, keep, time, resampling, match, max_gap, skip and fill. A
PATH with *, ? or {date:%Y%m%d}, in quotes, is many files. It may also be a formula of the other
operands and of the names from --let: "=0.1*path,units=m". `propagate info OPERAND` shows how one
is read.

"""
_OPERANDS_BRIEFLY = """\
An OPERAND is a number (0.3dB/m), a file (height.tif,units=m), a pattern ('lai/{date:%Y%m%d}.tif')
or a formula ('=0.1*path').

"""
_CALC_EXAMPLE = 'calc "exp(-2*b*lai)" b=0.15 lai=lai.tif -o t.tif'
FIT_EXAMPLE = (
    "fit transmittance --kappa 0.1 --path 'lai/{date:%Y%m%d}.tif' "
    "--observed 'gaps/{date:%Y%m%d}.tif' --free kappa=0: -o kappa.tif"
)


def command_for(model: Model, is_a_fit: bool = False) -> click.Command:
    of_model = {parameter.name for parameter in model.parameters}
    has_operands = any(parameter.kind == "operand" for parameter in model.parameters)
    left_out = {*of_model, "units"}
    if not has_operands:
        left_out |= {"resampling", "sigma", "sigma_output", "coefficients"}

    @click.command(
        model.name,
        _Operands,
        params=[
            *map(_option, model.parameters),
            *(option for option in options.of_a_run(is_a_fit) if option.name not in left_out),
        ],
        help=model.doc,
        short_help=model.doc.partition("\n")[0],
        example=_example_of_a_fit(model) if is_a_fit else f"{model.name} {model.example}",
        has_operands=has_operands,
    )
    @console.handles_errors
    def command(**given: Any) -> None:
        arguments = {parameter.name: given.pop(parameter.name) for parameter in model.parameters}
        for name, _, _, default, choices, *_ in filter(_shares_its_name, model.parameters):
            words = arguments[name]
            arguments[name] = next((word for word in words if word in choices), default)
            given[name] = next((word for word in words if word not in choices), None)
        _run(model.name, arguments, is_a_fit, **given)

    return command


def _example_of_a_fit(model: Model) -> str:
    if not (free := re.search(r"--(kappa|energy) \d", model.example)):
        return FIT_EXAMPLE
    operands = model.example.rpartition(" -o ")[0]
    return (
        f"fit {model.name} {operands} --observed seen.tif --free {free[1]} --over all -o fit.json"
    )


def _shares_its_name(parameter: Parameter) -> bool:
    """As `column` does `at`. Its own choices are the model's, and any other word is the run's."""
    return bool(parameter.choices) and parameter.name in RUN_OPTIONS


def _option(parameter: Parameter) -> click.Parameter:
    """A model's own setting takes the place of the run's option of that name, and its form."""
    if _shares_its_name(parameter):
        of_run, words = RUN_OPTIONS[parameter.name], "|".join(map(str, parameter.choices))
        help = f"{parameter.help} The default is {parameter.default}. {of_run.help}"
        parameter = of_run._replace(help=help, kind="texts", metavar=f"{words}|{of_run.metavar}")
    elif parameter.name in RUN_OPTIONS:
        if parameter.kind != "setting":
            name = options.spelling(parameter.name)
            raise TypeError(f"a model cannot have {name}, which is an option of every run")
        parameter = RUN_OPTIONS[parameter.name]._replace(help=parameter.help)
    return options.option_for(parameter)


class _Operands(GroupedCommand):
    allow_extra_args = True  # so that they can be refused with a hint

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word.startswith("--coefficients") for word in args):  # they may stand in for any
            for option in self.params:
                option.required &= option.name in RUN_OPTIONS
        if extra := super().parse_args(ctx, args):
            raise click.UsageError(
                f"Got unexpected extra arguments ({' '.join(extra)}). An operand is one word: "
                "write 0.3dB/m and a.tif,units=m, or quote it, as you must a pattern.",
                ctx,
            )
        return []


class _FormulaFirst(GroupedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A formula that starts with a minus sign is not an option."""
        if args and re.match(r"-[^-]", args[0]):
            spellings = {name for param in self.get_params(ctx) for name in param.opts}
            has_arithmetic = re.search(r"[*(+ ]", args[0])
            if has_arithmetic or args[0][:2] not in spellings:
                args = [f" {args[0]}", *args[1:]]
        return super().parse_args(ctx, args)


def command_for_calc(is_a_fit: bool = False) -> click.Command:
    @click.command(
        cls=_FormulaFirst,
        params=options.of_a_run(is_a_fit),
        help="Your own formula, fused and verified like the models.\n\n"
        f"It may use {formula_functions(with_constants=True)}. Units are not "
        "converted, and angles are in radians. Nodata in any operand is nodata in the result.",
        example=FIT_EXAMPLE if is_a_fit else _CALC_EXAMPLE,
    )
    @click.argument("formula")
    @click.argument("operands", nargs=-1, metavar="NAME=OPERAND...", callback=options.assignments)
    @console.handles_errors
    def calc(operands: dict[str, str], **given: Any) -> None:
        _run("calc", operands, is_a_fit, **given)

    return calc


def _run(
    model: str,
    arguments: Mapping[str, object],
    is_a_fit: bool,
    *,
    formula: str | None = None,
    scheduler: str | None,
    workers: int | None,
    dry_run: bool,
    quiet: bool,
    verbose: bool,
    **run_options: Any,
) -> None:
    options.require_one_cluster(scheduler, workers)
    if is_a_fit and not run_options["free"]:
        raise click.UsageError("a fit needs --free, for the numbers to fit, and --observed.")
    from propagate.workflows.connect import connected
    from propagate.workflows.request import Request

    chosen = RunOptions(**run_options)
    save = Request(model, arguments, chosen, formula).prepare()
    if dry_run:
        console.show_rows(save.dry_run(chosen.chunks))
        return
    with connected(scheduler, workers, chosen.num_threads) as client:
        report = save.run(chosen.execution(client, progress=False if quiet else None))
    console.show_report(report, quiet, verbose)
