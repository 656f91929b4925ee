"""`propagate batch`."""

from collections import Counter

import click

from propagate_cli import console, options

_REPEATS = 5
_JOB = """

\b
with job.toml:
  model = "transmittance"
  output = "out/{scene}_t.tif"
  [inputs]
  kappa = "0.3 dB/m"
  path = "height/{scene}.tif,units=m"
"""


@click.command(epilog=console.example("batch job.toml --workers 4") + _JOB)
@click.argument("job")
@options.cluster
@options.threads
@click.option(
    "--overwrite",
    is_flag=True,
    help="Redo every scene, and replace files that the job did not write.",
)
@options.report
@options.dry_run
@options.quiet
@console.handles_errors
def batch(
    job: str,
    scheduler: str | None,
    workers: int | None,
    num_threads: int | None,
    overwrite: bool,
    report: str | None,
    dry_run: bool,
    quiet: bool,
    verbose: bool,
) -> None:
    """Run a job file over many scenes.

    Outputs that are up to date are skipped, and one bad scene does not stop the rest. Operands and
    their units are written as on the command line, and paths start at the job file.
    """
    options.require_one_cluster(scheduler, workers)
    from propagate.workflows.connect import connected
    from propagate_pipelines import run_batch

    if dry_run:
        scheduler = workers = None
    with connected(scheduler, workers, num_threads) as client:
        done = run_batch(
            job,
            client,
            overwrite=overwrite,
            dry_run=dry_run,
            report=report,
            num_threads=num_threads,
            progress=False if quiet else None,
        )
    causes: Counter[str] = Counter()
    for scene in done.scenes:
        causes[scene.cause] += scene.status == "failed"
        doubtful = scene.report and (scene.report.warnings or not scene.report.passed)
        if causes[scene.cause] <= _REPEATS and (scene.status == "failed" or doubtful or not quiet):
            console.echo(console.respelt(str(scene)), err=not dry_run)
    for cause, count in causes.items():
        if count > _REPEATS:
            console.echo(
                f"and {count - _REPEATS:,} more failed with: {console.respelt(cause)}",
                err=not dry_run,
            )
    if done.failed or not quiet:
        console.echo(done.totals(), err=not dry_run)
    if done.failed:
        wrong = any(scene.verification is not None for scene in done.failed)
        raise click.exceptions.Exit(console.NOT_VERIFIED if wrong else console.FAILED)
