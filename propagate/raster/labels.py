"""Compare the labels of two frames."""

from __future__ import annotations

import numpy as np

from propagate.raster.frame import GRID_MAPPING, Coordinate, Frame, label_text


def first_difference(a: Coordinate, b: Coordinate) -> tuple[int, str, str] | None:
    """The first entry at which two coordinates differ, and its text in each. None if none does.

    The two must have the same dimensions, in any order.
    """
    dask_name = getattr(a.values, "name", None)
    if a.values is b.values or (dask_name and dask_name == getattr(b.values, "name", None)):
        return None
    mine = np.asarray(a.values)
    theirs = np.asarray(b.values).transpose([b.dims.index(dim) for dim in a.dims])
    kinds = {mine.dtype.kind, theirs.dtype.kind}
    if kinds == {"f"}:  # the same labels may have been stored in float32 once
        narrow = np.float32 if mine.dtype != theirs.dtype else np.float64
        differs = ~np.isclose(mine.astype(narrow), theirs.astype(narrow), 1e-14, 0, equal_nan=True)
    elif kinds in ({"M"}, {"m"}):
        differs = (mine != theirs) & ~(np.isnat(mine) & np.isnat(theirs))
    elif len(kinds) == 1 or kinds <= set("iuf") or kinds <= set("OUT"):
        differs = np.asarray(mine != theirs)
    else:
        differs = np.ones(mine.shape, bool)
    if not differs.any():
        return None
    at = int(np.argmax(differs))
    return at, label_text(mine.flat[at]), label_text(theirs.flat[at])


def changed_labels(before: Frame, after: Frame) -> dict[str, Coordinate | None]:
    """The coordinates that differ, as they are afterwards, with None for one that has gone.

    The grid's own rows and columns are left out.
    """
    changed: dict[str, Coordinate | None] = {}
    for name in sorted(
        {*before.coords, *after.coords} - {*before.spatial, *after.spatial, GRID_MAPPING}
    ):
        old, new = before.coords.get(name), after.coords.get(name)
        if old is None or new is None or _sizes(old) != _sizes(new) or first_difference(old, new):
            changed[name] = new
    return changed


def _sizes(coord: Coordinate) -> dict[str, int]:
    return dict(zip(coord.dims, coord.values.shape, strict=True))
