"""Help that lists a command's options under headings."""

import typing

import click

from propagate.parameters import Group
from propagate.workflows.options import RUN_OPTIONS

# Python and job files do not have these, so they are not declared with the run options.
_ONLY_OF_COMMANDS = {"--scheduler", "--workers", "--dry-run", "--quiet", "--verbose", "--help"}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        for group in typing.get_args(Group):
            members = [option for option in options if _group_of(option) == group]
            with formatter.section(group.title()):
                formatter.write_dl([row for one in members if (row := one.get_help_record(ctx))])


def _group_of(option: click.Option) -> Group:
    if option.name in RUN_OPTIONS:
        return RUN_OPTIONS[option.name].group
    return "running" if _ONLY_OF_COMMANDS.intersection(option.opts) else "model"
