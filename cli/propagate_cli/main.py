"""The entry point."""

import gc
import os
import sys

import click

from propagate.version import __version__
from propagate.workflows.declarations import COMMANDS
from propagate_cli import batch, console, demo, doctor, info, models, tune, verify


@click.group(
    cls=console.Commands,
    commands=[
        *map(models.command_for, COMMANDS.values()),
        models.calc,
        verify.verify,
        info.info,
        batch.batch,
        demo.demo,
        doctor.doctor,
        tune.tune,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with `propagate demo`. Exit status: 0 done, 1 bad input or a failed run, "
    "2 bad usage, 3 verification failed.",
)
@click.version_option(__version__, prog_name="propagate")
def cli() -> None:
    """Transmittance and Boltzmann weights over rasters, checked against float64."""


class _Stopped(SystemExit):
    """Unwinds the stack, which removes partial files."""


def _before_work() -> None:
    """Called once a command has been parsed, so that `--help` does not wait for it."""
    from propagate_cli import process

    process.keep_freed_memory()
    process.raise_on_signals(_Stopped)


def run() -> None:
    # Collections during the imports, and BLAS threads that nothing uses, only slow the start.
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            # Help has Greek letters, whatever the terminal has.
            stream.reconfigure(errors="replace")
    try:
        cli(prog_name="propagate", obj=_before_work)
    except _Stopped as stopped:
        notes = getattr(stopped, "__notes__", ["No partial output was left."])
        console.echo(f"\nStopped. {' '.join(notes)}", err=True)
        # A normal exit would wait for any thread that a library has left.
        os._exit(int(stopped.code or 1))
    finally:
        gc.freeze()
