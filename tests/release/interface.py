"""List what programs may rely on: public names, parameters and options."""

import dataclasses
import inspect
from pathlib import Path

import propagate
import propagate_pipelines
from propagate.ops.reduce.statistics import STATISTICS
from propagate_cli.main import cli


def public_interface(report, batch_report):
    """One line for each thing that a caller could use, so that a loss is a missing line."""
    lines = []
    for package in (propagate, propagate_pipelines):
        for name in package.__all__:
            lines += _python_name(f"{package.__name__}.{name}", getattr(package, name))
    for returned in (report, report.verification, batch_report, batch_report.scenes[0]):
        kind = type(returned)
        names = {field.name for field in dataclasses.fields(kind)} | set(dir(kind))
        lines += [f"{kind.__name__}.{name}" for name in names if not name.startswith("_")]
    for name, command in {"": cli, **cli.commands}.items():
        lines += _command(f"$ propagate {name}".strip(), command)
    return sorted(set(lines))


def _python_name(name, value):
    if isinstance(value, type) and issubclass(value, BaseException):
        return [f"{name} is a {base.__name__}" for base in value.__mro__[1:-1]]
    if not callable(value):
        return [name]
    lines = [name]
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            lines.append(f"{name} takes {parameter.name} at position {position}")
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            lines.append(f"{name} takes {parameter.name} by keyword")
        if parameter.kind == parameter.VAR_KEYWORD:
            lines.append(f"{name} takes any keyword")
        if parameter.default is not parameter.empty:
            lines.append(f"{name} defaults {parameter.name} to {parameter.default!r}")
    return lines


def _command(name, command):
    lines = [name]
    for parameter in command.params:
        takes = "flag" if getattr(parameter, "is_flag", False) else "value"
        for spelling in parameter.opts:
            lines.append(f"{name} {spelling}: {takes}")
            if not parameter.required:
                lines.append(f"{name} {spelling}: optional")
            if parameter.multiple or parameter.nargs == -1:
                lines.append(f"{name} {spelling}: repeatable")
            known = {"--reduce": STATISTICS, "--at": str(parameter.metavar).split("|")}.get(
                spelling, ()
            )
            for choice in getattr(parameter.type, "choices", known):
                lines.append(f"{name} {spelling} {choice}")
    return lines


def pinned_interface(release):
    return Path(release, "interface.txt").read_text(encoding="utf-8").splitlines()
