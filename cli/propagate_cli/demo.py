"""`propagate demo`."""

import importlib.util
import shlex

import click

from propagate_cli import console


@click.command(epilog=console.example("demo"))
@click.argument("folder", metavar="[DIR]", default="propagate-demo")
@console.handles_errors
def demo(folder: str, verbose: bool) -> None:
    """Write a small synthetic scene, process it and verify it.

    The inputs are extinction in dB/m and canopy height in m, packed as uint16 and uint8. Beside
    them go some measured plots to fit to, and three stands for a table. DIR is propagate-demo by
    default.
    """
    from propagate.workflows.demo import write_scene

    request = write_scene(folder, picture=importlib.util.find_spec("matplotlib") is not None)
    options = request.options
    words = ["propagate", request.model]
    for name, value in request.arguments.items():
        words += [f"--{name}", str(value)]
    command = shlex.join([*words, "--verify", options.verify, "-o", str(options.output)])
    console.echo(
        f"Wrote a synthetic scene, not a real place, to {folder}. Running:\n\n  {command}\n"
    )
    report = request.prepare().run(options.execution(client=None, progress=None))
    console.show_report(report, quiet=False, verbose=verbose, err=False)
    missing = "none; for one, install the `plot` extra"
    console.echo(f"\nPicture: {options.quicklook or missing}")
