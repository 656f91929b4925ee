"""How a notebook shows a fit."""

import numpy as np
import xarray as xr

from propagate.report import FIT_STATUSES, html_table


class FitDataset(xr.Dataset):  # type: ignore[no-untyped-call]
    """Once it is computed, a table of its coefficients stands above xarray's own view."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        names = [str(name) for name in self if f"{name}_se" in self]
        is_ready = names and "status" in self and not any(x.chunks for x in self.values())
        return (self._table(names) if is_ready else "") + super()._repr_html_()

    def _table(self, names: list[str]) -> str:
        status = self["status"].to_numpy()
        heads = ["value", "standard error"]
        if status.ndim:
            heads = [f"median {head}" for head in heads]
        rows = [
            (
                name,
                _typical(self[name]),
                _typical(self[f"{name}_se"]),
                _unit(self[name]),
            )
            for name in names
        ]
        rows += [
            (name, _typical(self[name]), "", _unit(self[name]))
            for name in ("rmse", "count")
            if name in self
        ]
        counts = {text: int((status == number).sum()) for number, text in enumerate(FIT_STATUSES)}
        statuses = [f"{n:,} {text}" if status.ndim else text for text, n in counts.items() if n]
        return html_table([*rows, ("status", ", ".join(statuses), "", "")], ["", *heads, "unit"])


def _typical(quantity: xr.DataArray) -> str:
    values = quantity.to_numpy()
    values = values[np.isfinite(values)]
    return f"{np.median(values):.6g}" if values.size else "none"


def _unit(quantity: xr.DataArray) -> str:
    return "" if (unit := quantity.attrs.get("units", "1")) == "1" else str(unit)
