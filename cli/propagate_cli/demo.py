import importlib.util
import shlex

import click

from propagate_cli import console


@click.command(epilog=console.example("demo"))
@click.argument("folder", metavar="[DIR]", default="propagate-demo")
@console.handles_errors
def demo(folder: str, verbose: bool) -> None:
    """Write a small synthetic scene, process it and verify it.

    The inputs are extinction in dB/m and canopy height in m, packed as uint16 and uint8. DIR is
    propagate-demo by default.
    """
    from propagate.engine.executors import Execution
    from propagate_pipelines.demo import write_scene
    from propagate_pipelines.scene import run_scene

    request = write_scene(folder, picture=importlib.util.find_spec("matplotlib") is not None)
    words = [word for name, value in request.arguments.items() for word in (f"--{name}", value)]
    command = shlex.join(
        ["propagate", request.model, *words, "--verify", "full", "-o", request.output]
    )
    click.echo(f"Wrote a synthetic scene, not a real place, to {folder}. Running:\n\n  {command}\n")
    console.show_report(run_scene(request, Execution(progress=None)), False, verbose, err=False)
    missing = "none; for one, install the `plot` extra"
    click.echo(f"\nPicture: {request.quicklook or missing}")
