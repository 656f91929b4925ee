"""TIFF's predictors, on little-endian machines."""

import numpy as np

from propagate_kernels.graph import Array


def undo(block: Array, predictor: int) -> Array:
    """The values of a block of rows, columns and samples."""
    if predictor == 2:
        bits = f"u{block.itemsize}"
        return np.cumsum(block.view(bits), 1, bits).view(block.dtype)
    rows, width, _ = block.shape
    planes = np.cumsum(block.view("u1").reshape(rows, -1), 1, "u1").reshape(rows, -1, width)
    return np.ascontiguousarray(planes[:, ::-1].transpose(0, 2, 1)).view(block.dtype)


def apply(tile: Array, out: Array) -> None:
    """Write the bytes of predictor 3 (floats) or 2 (integers) for a 2-D tile into `out`."""
    rows, width = tile.shape
    if tile.dtype.kind == "f":
        planes = tile.view("u1").reshape(rows, width, -1)[..., ::-1].transpose(0, 2, 1)
        tile = np.ascontiguousarray(planes).reshape(rows, -1)
    out = out.view(tile.dtype).reshape(tile.shape)
    out[:, 0] = tile[:, 0]
    np.subtract(tile[:, 1:], tile[:, :-1], out=out[:, 1:])
