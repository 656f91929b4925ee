"""`propagate tune`."""

import click

from propagate_cli import console, options


@click.command(epilog=console.example("tune", "tune job.toml"))
@click.argument("job", required=False)
@click.option(
    "--backend",
    type=click.Choice(["auto", "cpu", "cuda"]),
    help="What to tune for. By default, what a run would use.",
)
@options.quiet
@console.handles_errors
def tune(job: str | None, backend: str | None, quiet: bool, verbose: bool) -> None:
    """Find this machine's fastest launch shapes, for later runs.

    It sweeps the built-in models on the usual types, or the kernels of a job file on the pixels of
    its first scene. Each candidate is compared with float64, and a winner gives the same bits as
    the default. With a GPU, the first also measures which jobs `--backend auto` should give it.
    Exits 3 if a default is wrong.
    """
    from propagate.workflows.tune import describe_finding, tune_job, tune_models

    progress = False if quiet else None
    if job is None:
        findings = tune_models(backend, progress)
    else:
        from propagate_pipelines.jobs import first_request

        findings = tune_job(first_request(job), backend, progress)
    for finding in findings:
        outcome, *refusals = describe_finding(finding)
        if refusals or finding.remark or not quiet:
            console.echo(console.respelt("\n  ".join([finding.name, outcome, *refusals])))
    if any(finding.is_wrong for finding in findings):
        raise click.exceptions.Exit(console.NOT_VERIFIED)
