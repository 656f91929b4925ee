"""The JSON file of a fit over all values. docs/formats.md has its format."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from propagate.errors import PropagateError
from propagate.formats.polygons import on_this_disk, read_json
from propagate.formats.variable import Variable
from propagate.numerics.arrays import Array
from propagate.paths import display_name

FORMAT = 1
_OF_THE_FIT = ("rmse", "count", "status")


def names_of(variables: Sequence[Variable]) -> list[str]:
    """Of the coefficients. Raises unless the variables are all that such a fit gives."""
    by_name = {variable.name: variable for variable in variables}
    labels = by_name["covariance"].frame.coords.get("cov_i") if "covariance" in by_name else None
    names: list[str] = [] if labels is None else np.asarray(labels.values).tolist()
    if by_name.keys() != {*names, *(f"{name}_se" for name in names), *_OF_THE_FIT, "covariance"}:
        raise PropagateError("a .json holds a whole fit with `over` all. Write .csv, .nc or .tif.")
    return names


def as_document(variables: Sequence[Variable], arrays: Sequence[Array]) -> dict[str, Any]:
    names, units = names_of(variables), {variable.name: variable.units for variable in variables}
    numbers = {
        variable.name: np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
        for variable, array in zip(variables, arrays, strict=True)
    }
    rows = zip(names, numbers["covariance"], strict=True)
    return {
        "format": FORMAT,
        "values": {name: numbers[name] for name in names},
        "standard_errors": {name: numbers[f"{name}_se"] for name in names},
        "units": {name: units[name] for name in names},
        "covariance": {name: dict(zip(names, row, strict=True)) for name, row in rows},
        "rmse": numbers["rmse"],
        **{name: int(numbers[name]) for name in ("count", "status")},
    }


def read_quantity(path: str, name: str) -> Array:
    """One of the variables that the file was made from."""
    with open(path, "rb") as file:
        document = json.load(file)
    names = list(document["values"])
    numbers = {key: document[key] for key in _OF_THE_FIT} | document["values"]
    numbers |= {f"{key}_se": error for key, error in document["standard_errors"].items()}
    numbers["covariance"] = [[document["covariance"][a][b] for b in names] for a in names]
    return np.array(numbers[name], float)


def _reference_temperatures(document: Mapping[str, Any]) -> dict[str, str]:
    """From the long names, which a fit keeps even if it was computed before it was saved."""
    long_names = {name: x.get("long_name", "") for name, x in document.get("columns", {}).items()}
    pattern = re.compile(r"\(reference temperature: (.+)\)")
    return {name: match[1] for name, text in long_names.items() if (match := pattern.search(text))}


class Coefficients(NamedTuple):
    values: Mapping[str, str]
    """Each as an operand, with its unit."""
    errors: Mapping[str, float]
    correlations: Mapping[tuple[str, str], float]
    reference_temperatures: Mapping[str, str] = {}
    """For each coefficient in a Boltzmann prefactor, that of its fit, or "none"."""

    @classmethod
    def open(cls, path: str) -> Coefficients:
        name = display_name(path)
        with on_this_disk(path) as (local, _):
            document = read_json(local, name)
        try:
            if document["format"] > FORMAT:
                raise PropagateError(f"{name} has a later format. Upgrade propagate.")
            if None in document["values"].values():
                raise PropagateError(f"the fit in {name} has failed, and has no coefficients.")
            units = document["units"]
            values = {
                x: f"{float(n)} {units[x] or ''}".strip() for x, n in document["values"].items()
            }
            fitted = cls.of(values, document["covariance"])
            return fitted._replace(reference_temperatures=_reference_temperatures(document))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise PropagateError(
                f"{name} is not the JSON of a fit, with format, values, units and covariance."
            ) from None

    @classmethod
    def of(
        cls, values: Mapping[str, str], covariance: Mapping[str, Mapping[str, float]]
    ) -> Coefficients:
        errors = {name: math.sqrt(covariance[name][name]) for name in covariance}
        correlations = {
            (a, b): covariance[a][b] / (errors[a] * errors[b] or math.inf)
            for a in errors
            for b in errors
            if a != b
        }
        return cls(values, errors, correlations)
