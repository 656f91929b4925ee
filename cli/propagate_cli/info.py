"""`propagate info`."""

import click

from propagate_cli import console


@click.command(epilog=console.example("info lai.tif", "info height.tif,nodata=250:255,units=m"))
@click.argument("operand")
@console.handles_errors
def info(operand: str, verbose: bool) -> None:
    """Show how an operand is read, and what looks wrong.

    That is its grid, its encoding and where each part came from, its units, and the range of its
    decoded values, for which every pixel is read.
    """
    from propagate.workflows.info import describe_operand

    console.show_rows(describe_operand(operand))
