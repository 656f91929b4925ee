"""Read a file of NIST's reference sets for nonlinear regression."""

import re

import numpy as np
import xarray as xr

import propagate


def read_set(path):
    """Its formula, x, y, and for each coefficient two starts, the value and its error."""
    text = path.read_text(encoding="latin-1")
    formula = re.search(r"^\s*y\s*=(.*?)\+\s+e\s*$", text.split("Model:")[1], re.M | re.S)[1]
    formula = " ".join(formula.translate(str.maketrans("[]", "()")).split())
    rows = re.findall(r"^\s*(b\d) =((?:\s+\S+){4})", text, re.M)
    y, x = np.loadtxt(text.split("Data:")[-1].splitlines()[1:], unpack=True)
    table = {name: np.array(numbers.split(), float) for name, numbers in rows}
    return formula, xr.DataArray(x), xr.DataArray(y), table


def fit_set(path, start):
    """The fit, and how far off it is at most: in certified errors, and as a share of those."""
    formula, x, y, table = read_set(path)
    model = propagate.calc(formula, x=x, **{name: row[start] for name, row in table.items()})
    fit = propagate.fit(model, y, list(table), over="all")
    of_values = [abs(fit[name] - row[2]) / row[3] for name, row in table.items()]
    of_errors = [abs(fit[f"{name}_se"] / row[3] - 1) for name, row in table.items()]
    return fit, np.max(of_values), np.max(of_errors)
