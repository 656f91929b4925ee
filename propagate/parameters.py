"""How an operand or an option is declared, and the choices among options.

Nothing here imports NumPy, so that `--help` is quick.
"""

import inspect
import numbers
import os
from types import UnionType
from typing import Literal, NamedTuple, get_args

from propagate.errors import PropagateError, unknown

Backend = Literal["auto", "cpu", "cuda", "reference"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

Precision = Literal["float32", "float64"]
"""The type that a formula is computed in."""

VerifyMode = Literal["sample", "full", "off"]
VERIFY_MODES: tuple[VerifyMode, ...] = get_args(VerifyMode)

PERIODS = (
    *("year", "season", "month", "dekad", "week", "day"),
    *("time.season", "time.month", "time.dayofyear", "time.hour"),
)
LOSSES = ("linear", "db", "gamma")
TIME_UNITS = ("s", "hour", "day", "year")


def is_as_thorough(mode: str, other: str) -> bool:
    """Whether one mode of verification checks at least as many pixels as another."""
    order = ("off", "sample", "full")
    return order.index(mode) >= order.index(other)


DTYPES = ("float32", "float64", "uint8", "uint16", "int16")
STORES = ("netCDF", "Zarr")
"""The formats that are not written through GDAL."""

TABLES = ("CSV", "Parquet", "JSON")
"""JSON is only for the coefficients of a fit."""

_BY_SUFFIX = {".csv": "CSV", ".parquet": "Parquet", ".json": "JSON"} | {
    ".tif": "GTiff",
    ".tiff": "GTiff",
    ".nc": "netCDF",
    ".nc4": "netCDF",
    ".zarr": "Zarr",
}
_SPELLINGS = {name.lower(): name for name in ("GTiff", "COG", *STORES, *TABLES)} | {
    "geotiff": "GTiff"
}


def table_format(path: str) -> str | None:
    """None for a file that is no table, by its name."""
    implied = _BY_SUFFIX.get(os.path.splitext(path.partition("?")[0])[1].lower())
    return implied if implied in TABLES else None


def format_of(path: str, asked: str | None) -> str:
    """The format that was asked for, or else the one that the name's ending stands for."""
    implied = _BY_SUFFIX.get(os.path.splitext(path.rstrip("/"))[1].lower())
    if not asked:
        if implied is None:
            raise PropagateError(
                f"{path}: end the name in .tif, .nc, .zarr, .csv or .parquet, or give `format`."
            )
        return implied
    chosen = _SPELLINGS.get(asked.lower(), asked)
    is_misnamed = implied not in (None, chosen) and {chosen, implied} & {*STORES, *TABLES}
    if is_misnamed or (chosen in TABLES and implied is None):
        raise PropagateError(
            f"{path} is not a name for the format {chosen}. "
            "Change its ending, or leave out `format`."
        )
    return chosen


REQUIRED: object = inspect.Parameter.empty

Group = Literal["model", "fit", "selection", "output", "running"]
"""The headings of a command's help, in order."""


class Kind(NamedTuple):
    described: str
    """What a docstring or a message calls such a value."""
    in_toml: type | UnionType = object
    is_repeated: bool = False
    """Whether a command takes it more than once."""


VALUE_KINDS = {
    "operand": Kind("a number, a text or an array"),
    "paths": Kind("one or more paths"),
    "setting": Kind("a text or a Python value"),  # which its model parses
    "dimension": Kind("a dimension's name"),
    "number": Kind("a number"),
    "flag": Kind("true or false", bool),
    "choice": Kind("a text in quotes", str),
    "text": Kind("a text in quotes", str),
    "words": Kind("a text in quotes, or a list of them", str | list),
    "count": Kind("a whole number", int),  # from 1
    "whole": Kind("a whole number", int),  # from 0
    "quantity": Kind("a number or a text in quotes", str | int | float | list),
    "box": Kind("a list", str | list),
    "range": Kind("a list", str | list),
    "table": Kind("a table", dict),
    "texts": Kind("a list", str | list | dict, is_repeated=True),
    "settings": Kind("a list", dict | list, is_repeated=True),  # NAME=VALUE
    "operands": Kind("a table", dict, is_repeated=True),  # NAME=OPERAND
}


class Parameter(NamedTuple):
    name: str
    help: str = ""
    kind: str = "operand"
    default: object = REQUIRED
    choices: tuple[object, ...] = ()
    group: Group = "model"
    metavar: str | None = None
    short: str | None = None
    in_job_files: bool = True

    @property
    def described(self) -> str:
        return " or ".join(map(repr, self.choices)) or VALUE_KINDS[self.kind].described

    def checked(self, value: object) -> object:
        """A model's option from Python or a job file, checked and converted to its own type."""
        if self.kind == "choice":
            by_text = {str(choice): choice for choice in self.choices}
            if str(value) not in by_text:
                raise unknown(self.name, value, by_text)
            return by_text[str(value)]
        if self.kind == "setting":
            return value
        if self.kind == "paths":
            paths = list(value) if isinstance(value, list | tuple) else [value]
            if paths and all(isinstance(path, str | os.PathLike) for path in paths):
                return paths
        is_bool = isinstance(value, bool) or getattr(value, "dtype", None) == "bool"
        if self.kind == "flag" and is_bool:
            return bool(value)
        if self.kind == "number" and isinstance(value, numbers.Real) and not is_bool:
            return float(value)
        if self.kind == "dimension" and isinstance(value, str | int | None) and not is_bool:
            return value
        raise PropagateError(f"{self.name} must be {self.described}, not {value!r}.")
