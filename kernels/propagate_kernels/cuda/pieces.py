"""Cut a launch over huge arrays into pieces that CuPy indexes with 32 bits.

For an array of over 2 GiB, or any view of one, it compiles other code than the probe has run.
"""

from collections.abc import Iterator, Sequence

import cupy

from propagate_kernels.graph import DeviceArray, Table

MOST_BYTES = 2**30
_ALIGNED = 256
"""Elements. A piece that starts on a multiple of this is as well aligned as the whole."""


def is_narrow(array: DeviceArray) -> bool:
    """Whether CuPy indexes it with 32 bits."""
    return bool(array._index_32_bits)


def in_pieces(operands: Sequence[DeviceArray]) -> Iterator[list[DeviceArray]]:
    """All arrays among the operands have one shape."""
    arrays = [one for one in operands if isinstance(one, cupy.ndarray)]
    if max(map(_reach, arrays)) <= MOST_BYTES:
        yield list(map(_narrowed, operands))
        return
    shape = arrays[0].shape
    steps = [max(abs(one.strides[axis]) for one in arrays) for axis in range(len(shape))]
    axis = max(range(len(shape)), key=lambda k: (shape[k] - 1) * max(steps[k], 1))
    half = shape[axis] // 2
    half -= half % _ALIGNED if half > _ALIGNED else 0
    for part in (slice(0, half), slice(half, None)):
        index = (slice(None),) * axis + (part,)
        yield from in_pieces([x[index] if isinstance(x, cupy.ndarray) else x for x in operands])


def _reach(array: DeviceArray) -> int:
    """In bytes: its size, or how far apart its ends lie if that is more."""
    apart = sum(abs(step) * (n - 1) for step, n in zip(array.strides, array.shape, strict=True))
    return int(max(array.nbytes, apart + array.itemsize))


def _narrowed(operand: DeviceArray) -> DeviceArray:
    """A view takes the flag over from its base, and a new array on the same memory does not."""
    if isinstance(operand, Table):
        return Table(_narrowed(operand.entries))
    if not isinstance(operand, cupy.ndarray) or is_narrow(operand):
        return operand
    strides = [step if n > 1 else 0 for step, n in zip(operand.strides, operand.shape, strict=True)]
    return cupy.ndarray(operand.shape, operand.dtype, operand.data, strides=strides)


def widened(array: DeviceArray) -> DeviceArray:
    """A flat array as CuPy would index it if it were huge, for a kernel that cannot be cut."""
    tall = cupy.broadcast_to(array, (2**31 // max(array.nbytes, 1) + 2, array.size))
    return tall[0]
