"""The entry point."""

import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import re
import signal
import sys
import time
from collections import UserDict
from types import FrameType, ModuleType
from typing import Any

import click

from propagate.version import __version__
from propagate.workflows.declarations import COMMANDS, command_named
from propagate_cli import console, models

_MODELS = (*COMMANDS, "calc")
_TOOLS = ("verify", "info", "batch", "demo", "doctor", "tune")
"""The commands that run no model. Each has a module of its name."""
_CLEAN_UP_SECONDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """glibc otherwise gives each chunk's buffers back to the system, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)
        if ".laz" not in " ".join(sys.argv).lower():  # its decoders would queue for the arenas
            mallopt(_M_ARENA_MAX, max(1, (os.cpu_count() or 1) // 2))  # so that threads share them


def put_off_boto3() -> None:
    """rasterio imports it if it is installed, which is a third of our start. Wait for its use."""
    if "boto3" in sys.modules or (spec := importlib.util.find_spec("boto3")) is None:
        return
    stand_in = sys.modules["boto3"] = ModuleType("boto3")

    def attribute(name: str) -> Any:
        if sys.modules.get("boto3") is stand_in:
            del sys.modules["boto3"]
        return getattr(importlib.import_module("boto3"), name)

    vars(stand_in).update(__spec__=spec, __file__=spec.origin, __getattr__=attribute)


def import_pyogrio_alone() -> None:
    """It imports these if they are installed, which takes half a second. We read plain arrays."""
    unused = {"geopandas", "pandas", "pyarrow"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(unused))  # type: ignore[arg-type]
    with contextlib.suppress(ImportError):  # whatever needs it will say so
        importlib.import_module("pyogrio")
    for name in unused:
        del sys.modules[name]


def raise_on_signals(stopped: type[SystemExit]) -> None:
    """Ctrl-C and SIGTERM raise this. If the clean-up hangs, a later one ends the process."""

    def stop(number: int, frame: FrameType | None) -> None:
        first = time.monotonic()

        def insist(number: int, frame: FrameType | None) -> None:
            if time.monotonic() - first > _CLEAN_UP_SECONDS:
                os._exit(128 + number)

        signal.signal(signal.SIGINT, insist)
        signal.signal(signal.SIGTERM, insist)
        raise stopped(128 + number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)


class _OnDemand(UserDict[str, Any]):
    """The commands by their names. Only the one that is run is made."""

    def __getitem__(self, name: str) -> Any:
        if name in _TOOLS:
            return getattr(importlib.import_module(f"propagate_cli.{name}"), name)
        return _model_command(name, is_a_fit=False) if name in _MODELS else self.data[name]


class _FitsOnDemand(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _model_command(name, is_a_fit=True) if name in self.data else self.data[name]


def _model_command(name: str, is_a_fit: bool) -> click.Command:
    if name == "calc":
        return models.command_for_calc(is_a_fit)
    return models.command_for(command_named(name), is_a_fit)


@click.group(
    cls=console.Commands,
    commands=_FitsOnDemand(dict.fromkeys(name for name in _MODELS if name != "grid")),
    epilog=console.example(models.FIT_EXAMPLE),
)
def fit() -> None:
    """Fit a model's numbers to observations, at each pixel or over all."""


@click.group(
    cls=console.Commands,
    commands=_OnDemand(dict.fromkeys(_MODELS), fit=fit, **dict.fromkeys(_TOOLS)),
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
    keep_freed_memory()
    raise_on_signals(_Stopped)
    put_off_boto3()
    if re.search(r"\.(gpkg|shp|fgb|kml)\b", " ".join(sys.argv)):
        import_pyogrio_alone()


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
