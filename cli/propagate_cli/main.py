"""The entry point."""

import gc
import os
import signal
import sys
import time
from types import FrameType

import click

from propagate.version import __version__
from propagate.workflows.declarations import COMMANDS
from propagate_cli import batch, demo, doctor, info, models, verify

_CLEAN_UP_SECONDS = 5


@click.group(
    commands=[
        *map(models.command_for, COMMANDS.values()),
        models.calc,
        verify.verify,
        info.info,
        batch.batch,
        demo.demo,
        doctor.doctor,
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


def _stop(number: int, frame: FrameType | None) -> None:
    first = time.monotonic()

    def insist(number: int, frame: FrameType | None) -> None:
        if time.monotonic() - first > _CLEAN_UP_SECONDS:
            os._exit(128 + number)

    signal.signal(signal.SIGINT, insist)
    signal.signal(signal.SIGTERM, insist)
    raise _Stopped(128 + number)


def _before_work() -> None:
    """Called once a command has been parsed, so that `--help` does not wait for it."""
    from propagate_cli.memory import keep_freed_memory

    keep_freed_memory()


def run() -> None:
    # Collections during the imports, and BLAS threads that nothing uses, only slow the start.
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            # Help has Greek letters, whatever the terminal has.
            stream.reconfigure(errors="replace")
    try:
        cli(prog_name="propagate", obj=_before_work)
    except _Stopped as stopped:
        click.echo("\nStopped. No partial output was left.", err=True)
        # GDAL may still be copying in a thread, which a normal exit would pull the rug from.
        os._exit(int(stopped.code or 1))
    finally:
        gc.freeze()
