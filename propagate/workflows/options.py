"""The options of a run, declared once for Python, the commands and job files.

Every model's command has them, with dashes; only `calc` has `units`. Job files have those marked
`in_job_files`, and `propagate.save` those that are about the output and not about the operands.

Nothing here imports NumPy, so that `--help` is quick.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from propagate.errors import PropagateError, unknown
from propagate.parameters import (
    BACKENDS,
    DTYPES,
    LOSSES,
    PERIODS,
    REQUIRED,
    TIME_UNITS,
    VERIFY_MODES,
    Backend,
    Group,
    Parameter,
    VerifyMode,
    table_format,
)
from propagate.paths import PathLike

if TYPE_CHECKING:
    import numpy.typing as npt
    from distributed import Client

    from propagate.executors.threads import Execution


def _option(
    group: Group, help: str, kind: str = "text", metavar: str | None = None, **more: Any
) -> Parameter:
    """An option's declaration, but for its name and its default, which are those of its field."""
    return Parameter("", help, kind, group=group, metavar=metavar, **more)


NOT_WITH_A_FIT = ("reduce", "zones", "by", "weights", "per", "min_count", "sigma", "sigma_output")


@dataclass(frozen=True, repr=False, eq=False)
class RunOptions:
    """The options of one run. Each field is annotated with its declaration."""

    output: Annotated[
        PathLike,
        _option(
            "output",
            "A .tif, .nc or .zarr, or as a table .csv or .parquet; here or in a bucket.",
            metavar="FILE",
            short="-o",
            in_job_files=False,
        ),
    ]
    overwrite: Annotated[
        bool, _option("output", "Replace an existing output.", "flag", in_job_files=False)
    ] = False
    format: Annotated[
        str | None,
        _option("output", "GTiff, COG or another GDAL driver.", metavar="DRIVER", short="-f"),
    ] = None
    co: Annotated[
        Mapping[str, object] | Iterable[str] | None,
        _option("output", "GDAL's creation options.", "settings", "NAME=VALUE"),
    ] = None
    dtype: Annotated[
        "npt.DTypeLike",
        _option(
            "output",
            "With float64, every step is computed in that. Integers are packed.",
            "choice",
            short="-t",
            choices=DTYPES,
        ),
    ] = "float32"
    output_range: Annotated[
        tuple[float, float] | str | None,
        _option("output", "What a packed output spans; 0:1 for a transmittance.", "range", "LO:HI"),
    ] = None
    name: Annotated[
        str | None,
        _option("output", "The variable's name in a NetCDF or Zarr output.", metavar="NAME"),
    ] = None
    attr: Annotated[
        Mapping[str, object] | Iterable[str] | None,
        _option(
            "output", "Attributes for the output, such as a comment.", "settings", "NAME=VALUE"
        ),
    ] = None
    units: Annotated[
        str | None, _option("output", "The result's unit. Nothing is converted.", metavar="UNITS")
    ] = None
    output_chunks: Annotated[
        Mapping[str, object] | Iterable[str] | None,
        _option(
            "output",
            "Chunks of a NetCDF or Zarr output, such as time=744; -1 is all. The rest are fitted.",
            "settings",
            "DIMENSION=N",
        ),
    ] = None
    like: Annotated[
        str | None, _option("selection", "Put every input on this file's grid.", metavar="FILE")
    ] = None
    at: Annotated[
        str | None,
        _option(
            "selection",
            "Compute only at the points of this CSV or vector file. It takes id=, x=, y=, crs=, "
            "time= and layer=.",
            metavar="FILE",
        ),
    ] = None
    resampling: Annotated[
        str | None,
        _option(
            "selection",
            "How to regrid: nearest (default), bilinear, cubic, average, ...",
            metavar="METHOD",
        ),
    ] = None
    crs: Annotated[
        str | int | None,
        _option(
            "selection",
            "Put every input on a grid in this CRS, such as EPSG:3035.",
            "quantity",
            "CRS",
        ),
    ] = None
    res: Annotated[
        str | float | Sequence[float] | None,
        _option(
            "selection",
            "The size of that grid's pixels: 30m, 0.25deg or 10x20.",
            "quantity",
            "SIZE",
        ),
    ] = None
    mask: Annotated[
        Mapping[str, object] | Sequence[object] | str | None,
        _option(
            "selection",
            "What to keep of the result, or with NAME= of that operand: a file with keep=, such as "
            "qc.tif,bits=5:7,keep=0:1, or a condition, such as '=ndvi>0.2'.",
            "texts",
            "[NAME=]OPERAND",
        ),
    ] = None
    bounds: Annotated[
        Sequence[float] | str | None,
        _option(
            "selection", "Only this part of the grid, widened to whole pixels.", "box", "W S E N"
        ),
    ] = None
    bounds_crs: Annotated[
        str | int | None,
        _option("selection", "The CRS of the bounds, if not the grid's.", "quantity", "CRS"),
    ] = None
    aoi: Annotated[
        str | None,
        _option(
            "selection",
            "Only the pixels within this file's polygons. It takes layer=.",
            metavar="FILE",
        ),
    ] = None
    reduce: Annotated[
        str | Sequence[str] | None,
        _option(
            "selection",
            "A statistic of the result: mean, sum, min, max, std, count, integral, median, or a "
            "percentile such as p95; or several, as in mean,std. Nodata is skipped.",
            "words",
            "STATISTIC",
        ),
    ] = None
    zones: Annotated[
        str | None,
        _option(
            "selection",
            "Reduce within each polygon of this file. It takes id= and layer=.",
            metavar="FILE",
        ),
    ] = None
    over: Annotated[
        str | Sequence[str] | None,
        _option(
            "selection",
            "What to reduce along: a dimension, space, or several as in time,space. By default "
            "time, or else the bands.",
            "words",
            "DIMENSION",
        ),
    ] = None
    by: Annotated[
        str | None,
        _option(
            "selection",
            "One result for each year, season, month, dekad, week or day; or over all years, for "
            "each time.season, time.month, time.dayofyear or time.hour.",
            "choice",
            "PERIOD",
            choices=PERIODS,
        ),
    ] = None
    weights: Annotated[
        str | None,
        _option(
            "selection",
            "Of mean and std: none, or an operand. By default, durations and areas.",
            metavar="OPERAND",
        ),
    ] = None
    per: Annotated[
        str | None,
        _option(
            "selection", "An integral's unit of time; s by default.", "choice", choices=TIME_UNITS
        ),
    ] = None
    min_count: Annotated[
        int | None,
        _option("selection", "A statistic of fewer values is nodata. The default is 1.", "whole"),
    ] = None
    sigma: Annotated[
        Mapping[str, object] | None,
        _option(
            "model", "An operand's standard deviation, such as path=2m.", "operands", "NAME=OPERAND"
        ),
    ] = None
    sigma_output: Annotated[
        str | None,
        _option("output", "Where the result's standard deviation goes.", metavar="FILE"),
    ] = None
    let: Annotated[
        Mapping[str, object] | None,
        _option(
            "model", "A name for formulas to use, such as lai=lai.tif.", "operands", "NAME=OPERAND"
        ),
    ] = None
    coefficients: Annotated[
        str | None,
        _option(
            "model",
            "A fit's values replace those of the same names, and carry its covariance.",
            metavar="FIT.json",
        ),
    ] = None
    observed: Annotated[
        str | None, _option("fit", "What the result should equal.", metavar="OPERAND")
    ] = None
    free: Annotated[
        Mapping[str, object] | Sequence[str] | str | None,
        _option(
            "fit",
            "A number to fit, with any bounds, as in kappa=0:. Its given value is the start.",
            "texts",
            "NAME[=LO:HI]",
        ),
    ] = None
    loss: Annotated[
        str | None,
        _option(
            "fit",
            "Squares of differences (the default), of differences in dB, or the likelihood under "
            "speckle.",
            "choice",
            choices=LOSSES,
        ),
    ] = None
    starts: Annotated[
        int | None, _option("fit", "Search from so many starts, and keep the best.", "count")
    ] = None
    verify: Annotated[
        VerifyMode,
        _option(
            "running",
            "Check some rows of every chunk against float64, all pixels, or none.",
            "choice",
            choices=VERIFY_MODES,
        ),
    ] = "sample"
    backend: Annotated[
        Backend, _option("running", "Where the kernel runs.", "choice", choices=BACKENDS)
    ] = "auto"
    chunks: Annotated[
        int | None,
        _option("running", "The side of a chunk in pixels. The default suits the files.", "count"),
    ] = None
    num_threads: Annotated[
        int | None,
        _option(
            "running",
            "Threads. By default, the cores that may be used.",
            "count",
            short="-j",
            in_job_files=False,
        ),
    ] = None
    report: Annotated[
        PathLike | None,
        _option("output", "Write the report as JSON.", metavar="FILE", in_job_files=False),
    ] = None
    quicklook: Annotated[
        PathLike | None,
        _option("output", "Draw the result, with its histogram.", metavar="FILE.png"),
    ] = None

    def __post_init__(self) -> None:
        """Check all that needs no file. The output's format and type are left to its `Target`."""
        if self.backend not in BACKENDS:
            raise unknown("backend", self.backend, BACKENDS)
        if self.verify not in VERIFY_MODES:
            raise unknown("verify mode", self.verify, VERIFY_MODES)
        require_count("chunks", self.chunks)
        require_count("num_threads", self.num_threads)
        if self.name is not None and not re.fullmatch(r"[^\W\d_]\w*", str(self.name)):
            raise PropagateError(
                f"`name` is a letter and then letters, digits or _, not {self.name!r}."
            )
        self._require_whole_fit()
        has_no_place = self.sigma and not (
            self.sigma_output or table_format(os.fspath(self.output))
        )
        if has_no_place or (self.sigma_output and not (self.sigma or self.coefficients)):
            raise PropagateError("`sigma` and `sigma_output` go together; give both.")
        for name in ("over", "by", "weights", "per", "min_count", "zones"):
            is_of_the_fit = name == "over" and self.free
            if getattr(self, name) is not None and self.reduce is None and not is_of_the_fit:
                raise PropagateError(f"`{name}` needs `reduce`, to say which statistic.")
        for name in ("like", "crs", "res", "bounds", "aoi", "zones") if self.at else ():
            if getattr(self, name) is not None:
                raise PropagateError(f"`at` says where to compute, so it takes no `{name}`.")
        if self.resampling and not (self.has_target_grid or self.at):
            raise PropagateError(
                "`resampling` needs `like`, `crs` or `res`, to say which grid to resample to."
            )

    def _require_whole_fit(self) -> None:
        if not (self.free or self.observed or self.loss or self.starts):
            return
        if not (self.free and self.observed):
            raise PropagateError("a fit needs `observed`, and `free` for the numbers to fit.")
        for name in NOT_WITH_A_FIT:
            if getattr(self, name):
                raise PropagateError(f"a fit takes no `{name}`. Use that on its output.")

    @property
    def attributes(self) -> dict[str, object]:
        return _by_name("attr", self.attr)

    @property
    def chunk_lengths(self) -> dict[str, int]:
        """The option `output_chunks`, as a length for each dimension. -1 is the whole."""
        given = self.output_chunks
        if isinstance(given, Iterable) and not isinstance(given, Mapping):
            texts = [given] if isinstance(given, str) else given
            given = [item for text in texts for item in str(text).split(",")]
        lengths = _by_name("output_chunks", given)
        for dim, length in lengths.items():
            if not re.fullmatch(r"-1|[1-9]\d*", str(length).strip()):
                raise PropagateError(
                    f"`output_chunks` takes a count for {dim}, or -1 for all, not {length!r}."
                )
        return {dim: int(str(length)) for dim, length in lengths.items()}

    @property
    def has_target_grid(self) -> bool:
        return bool(self.like) or self.crs is not None or self.res is not None

    def execution(self, client: "Client | None", progress: bool | None) -> "Execution":
        from propagate.executors.threads import Execution

        return Execution(self.num_threads, client, self.chunks, progress)


RUN_OPTIONS: dict[str, Parameter] = {
    name: annotation.__metadata__[0]._replace(
        name=name, default=getattr(RunOptions, name, REQUIRED)
    )
    for name, annotation in RunOptions.__annotations__.items()
}


def _by_name(option: str, given: Mapping[str, object] | Iterable[str] | None) -> dict[str, object]:
    """An option that is given as a mapping, or as one or more texts of the form NAME=VALUE."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    items = given if is_several else [given]
    by_name: dict[str, object] = {}
    for item in items:
        name, equals, value = str(item).partition("=")
        if not (name.strip() and equals):
            raise PropagateError(f"`{option}` takes NAME=VALUE, not {item!r}.")
        if by_name.setdefault(name.strip(), value) != value:
            raise PropagateError(f"`{option}` gives {name} twice.")
    return by_name


def require_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise PropagateError(f"{name} must be a whole number of at least 1, not {value!r}.")
