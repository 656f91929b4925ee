"""The options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from propagate.models.declaration import BACKENDS

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_COUNT = click.IntRange(min=1)


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def assignments(context: click.Context, parameter: click.Parameter, items: Any) -> dict[str, str]:
    """The callback for repeated NAME=OPERAND."""
    found: dict[str, str] = {}
    for item in items:
        name, equals, operand = item.partition("=")
        if not equals or not name.replace("-", "_").isidentifier():
            raise click.BadParameter(
                f"expected NAME=OPERAND, such as path=2m, not {item.partition('?')[0]!r}."
            )
        if found.setdefault(name.replace("-", "_"), operand) != operand:
            raise click.BadParameter(f"{name} is given twice.")
    return found


def require_one_cluster(scheduler: str | None, workers: int | None) -> None:
    if scheduler is not None and workers is not None:
        raise click.UsageError("give --scheduler or --workers, not both.")


quiet = click.option("-q", "--quiet", is_flag=True, help="Show only warnings and errors.")
report = click.option("--report", metavar="FILE", help="Write the report as JSON.")
dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and stop.")
threads = click.option(
    "-j",
    "--num-threads",
    type=_COUNT,
    metavar="N",
    help="Threads. By default, the cores that may be used.",
)
cluster = _together(
    click.option(
        "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster. A scheduler file will do."
    ),
    click.option("--workers", type=_COUNT, metavar="N", help="Run on N local processes."),
)
of_every_model = _together(
    click.option("-o", "--output", metavar="FILE", required=True, help="A .tif, .nc or .zarr."),
    click.option("--overwrite", is_flag=True, help="Replace an existing output."),
    click.option("-f", "--format", metavar="DRIVER", help="GTiff, COG or another GDAL driver."),
    click.option(
        "--co", multiple=True, metavar="NAME=VALUE", help="A GDAL creation option; repeatable."
    ),
    click.option(
        "-t",
        "--dtype",
        type=click.Choice(["float32", "float64", "uint8", "uint16", "int16"], case_sensitive=False),
        help="float32 by default. float64 uses the reference back end. Integers are packed.",
    ),
    click.option(
        "--output-range",
        metavar="LO:HI",
        help="What a packed output spans; 0:1 for a transmittance.",
    ),
    click.option("--like", metavar="FILE", help="Put every input on this file's grid."),
    click.option(
        "--resampling",
        metavar="METHOD",
        help="For --like: nearest (default), bilinear, cubic, average, ...",
    ),
    click.option(
        "--sigma",
        multiple=True,
        metavar="NAME=OPERAND",
        callback=assignments,
        help="An operand's standard deviation, such as path=2m; repeatable.",
    ),
    click.option(
        "--sigma-output", metavar="FILE", help="Where the result's standard deviation goes."
    ),
    click.option(
        "--verify",
        type=click.Choice(["sample", "full", "off"]),
        default="sample",
        show_default=True,
        help="Check some rows of every chunk against float64, all pixels, or none.",
    ),
    click.option(
        "--backend",
        type=click.Choice(BACKENDS),
        default="auto",
        show_default=True,
        help="Where the kernel runs.",
    ),
    click.option(
        "--chunks",
        type=_COUNT,
        metavar="N",
        help="The side of a chunk in pixels. The default suits the files.",
    ),
    threads,
    cluster,
    report,
    click.option("--quicklook", metavar="FILE.png", help="Draw the result, with its histogram."),
    dry_run,
    quiet,
)
