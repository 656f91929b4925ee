"""`propagate doctor`."""

import click

from propagate_cli import console


@click.command(epilog=console.example("doctor"))
@console.handles_errors
def doctor(verbose: bool) -> None:
    """Show versions, CPU and GPUs, and test each back end."""
    from propagate.workflows.doctor import check_installation

    rows, healthy = check_installation()
    console.show_rows(rows)
    if not healthy:
        raise click.exceptions.Exit(console.FAILED)
