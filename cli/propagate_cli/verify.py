"""`propagate verify`."""

from collections.abc import Mapping

import click

from propagate_cli import console, options


@click.command(epilog=console.example("verify t.tif"))
@click.argument("output")
@click.option(
    "--trust",
    metavar="HOST",
    multiple=True,
    help="Your credentials may go to this host of the recipe. Repeatable.",
)
@options.threads
@options.report
@options.quiet
@console.handles_errors
def verify(
    output: str,
    trust: tuple[str, ...],
    num_threads: int | None,
    report: str | None,
    quiet: bool,
    verbose: bool,
) -> None:
    """Check every pixel of a finished file against float64.

    The recipe is in the file's tags, with the paths of the inputs relative to it. Exits 3 if pixels
    differ, and 1 if an input has changed or only Python can rebuild the result.
    """
    from propagate.report import DatasetReport, Report
    from propagate.workflows.verify import verify_file

    progress = False if quiet else None
    verified = verify_file(output, num_threads, progress, report, trust)
    reports: Mapping[str, Report | DatasetReport] = {"": verified}
    if isinstance(verified, DatasetReport) and not verified.is_of_a_fit:
        reports = verified
    for name, variable_report in reports.items():
        if name and not (quiet and variable_report.passed and not variable_report.warnings):
            console.echo(f"variable {name}", err=quiet)
        console.show_report(variable_report, quiet, verbose, err=False)
    if any(checked.verification.status == "failed" for checked in reports.values()):
        raise click.exceptions.Exit(console.NOT_VERIFIED)
