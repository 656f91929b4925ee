"""The options of a run, declared once for Python, the commands and job files.

An option's name is a keyword of `propagate.save`, a job file's key, and with dashes a command's
option. Nothing here imports NumPy, so that `--help` is quick.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from propagate.engine.choices import BACKENDS, VERIFY_MODES, Backend, VerifyMode
from propagate.errors import PropagateError, unknown
from propagate.output.formats import DTYPES
from propagate.paths import PathLike

if TYPE_CHECKING:
    import numpy.typing as npt
    from distributed import Client

    from propagate.engine.executors import Execution

OptionKind = Literal["text", "flag", "count", "choice", "range", "settings", "operands"]
"""`settings` are NAME=VALUE, and `operands` are NAME=OPERAND; a command repeats either."""


class Option(NamedTuple):
    help: str
    kind: OptionKind = "text"
    metavar: str | None = None
    short: str | None = None
    choices: tuple[str, ...] = ()
    in_job_files: bool = True


@dataclass(frozen=True, repr=False, eq=False)
class RunOptions:
    output: Annotated[
        PathLike, Option("A .tif, .nc or .zarr.", metavar="FILE", short="-o", in_job_files=False)
    ]
    overwrite: Annotated[
        bool, Option("Replace an existing output.", "flag", in_job_files=False)
    ] = False
    format: Annotated[
        str | None, Option("GTiff, COG or another GDAL driver.", metavar="DRIVER", short="-f")
    ] = None
    co: Annotated[
        Mapping[str, object] | Iterable[str] | None,
        Option("GDAL's creation options.", "settings", "NAME=VALUE"),
    ] = None
    dtype: Annotated[
        "npt.DTypeLike",
        Option(
            "float64 uses the reference back end. Integers are packed.",
            "choice",
            short="-t",
            choices=DTYPES,
        ),
    ] = "float32"
    output_range: Annotated[
        tuple[float, float] | str | None,
        Option("What a packed output spans; 0:1 for a transmittance.", "range", "LO:HI"),
    ] = None
    like: Annotated[str | None, Option("Put every input on this file's grid.", metavar="FILE")] = (
        None
    )
    resampling: Annotated[
        str | None,
        Option("How: nearest (default), bilinear, cubic, average, ...", metavar="METHOD"),
    ] = None
    sigma: Annotated[
        Mapping[str, object] | None,
        Option("An operand's standard deviation, such as path=2m.", "operands", "NAME=OPERAND"),
    ] = None
    sigma_output: Annotated[
        str | None, Option("Where the result's standard deviation goes.", metavar="FILE")
    ] = None
    verify: Annotated[
        VerifyMode,
        Option(
            "Check some rows of every chunk against float64, all pixels, or none.",
            "choice",
            choices=VERIFY_MODES,
        ),
    ] = "sample"
    backend: Annotated[Backend, Option("Where the kernel runs.", "choice", choices=BACKENDS)] = (
        "auto"
    )
    chunks: Annotated[
        int | None, Option("The side of a chunk in pixels. The default suits the files.", "count")
    ] = None
    num_threads: Annotated[
        int | None,
        Option(
            "Threads. By default, the cores that may be used.",
            "count",
            short="-j",
            in_job_files=False,
        ),
    ] = None
    report: Annotated[
        PathLike | None, Option("Write the report as JSON.", metavar="FILE", in_job_files=False)
    ] = None
    quicklook: Annotated[
        PathLike | None, Option("Draw the result, with its histogram.", metavar="FILE.png")
    ] = None

    def __post_init__(self) -> None:
        """Checks all that needs no file. Those about the output's form are left to its `Target`."""
        if self.backend not in BACKENDS:
            raise unknown("backend", self.backend, BACKENDS)
        if self.verify not in VERIFY_MODES:
            raise unknown("verify mode", self.verify, VERIFY_MODES)
        require_count("chunks", self.chunks)
        require_count("num_threads", self.num_threads)
        if bool(self.sigma) != bool(self.sigma_output):
            raise PropagateError("`sigma` and `sigma_output` go together; give both.")
        if self.resampling and not self.like:
            raise PropagateError("`resampling` needs `like`, to say which grid to resample to.")

    def execution(self, client: "Client | None", progress: bool | None) -> "Execution":
        from propagate.engine.executors import Execution

        return Execution(self.num_threads, client, self.chunks, progress)


OPTIONS: dict[str, Option] = {
    name: declared.__metadata__[0] for name, declared in RunOptions.__annotations__.items()
}


def require_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise PropagateError(f"{name} must be a whole number of at least 1, not {value!r}.")
