"""Whether two grids are parts of one."""

from __future__ import annotations

import numpy as np

from propagate.raster.grid import Grid, compose


def corner_on_lattice(grid: Grid, lattice: Grid) -> tuple[int, int] | None:
    """The row and column at which a grid begins in another's pixels. None off that lattice."""
    if grid == lattice:
        return 0, 0
    if grid.transform is None or lattice.transform is None:
        return (0, 0) if grid.is_same(lattice) else None
    _, _, column, _, _, row = compose(tuple(~lattice.affine), grid.transform)
    top, left = round(row), round(column)
    part = lattice.window(range(top, top + grid.height), range(left, left + grid.width))
    is_on_it = bool(grid.crs) == bool(lattice.crs) and part.difference(grid) is None
    return (top, left) if is_on_it else None


def covers_the_same(first: Grid | None, second: Grid | None) -> bool:
    """Whether two grids have one extent, to within a pixel of the coarser one."""
    if first is None or second is None or first == second:
        return first == second
    if first.crs_difference(second) or not (first.transform and second.transform):
        return first.is_same(second)
    fine, coarse = sorted((first, second), key=lambda grid: abs(grid.affine.determinant))
    a, b, c, d, e, f = compose(tuple(~coarse.affine), tuple(fine.affine))
    far = a * fine.width + b * fine.height + c, d * fine.width + e * fine.height + f
    return bool(np.allclose([c, f, *far], [0, 0, coarse.width, coarse.height], rtol=0, atol=0.99))
