"""Choose, build and launch the ElementwiseKernel for a listing and its operands."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cupy

from propagate_kernels.cuda.availability import current_gpu, versions
from propagate_kernels.cuda.emitter import WORD_PIXELS, emit_plain, emit_words
from propagate_kernels.device import Choice, LaunchShape
from propagate_kernels.elementary import lower
from propagate_kernels.graph import DeviceArray, Listing, Table

USUAL_THREADS = 128
THREADS = (64, 128, 256, 512)
_PIXELS = (1, 2, 4, 8)


class Variant(NamedTuple):
    """All that decides which machine code CuPy runs."""

    listing: Listing
    shape: LaunchShape
    ndim: int
    layouts: tuple[str, ...]
    """`scalar`, `table`, `contiguous` or `strided`, for the arguments and then the outputs."""

    @property
    def words(self) -> bool:
        return self.shape.depth > 1


def arrange(
    listing: Listing, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
) -> tuple[Variant, list[DeviceArray]]:
    """The usual variant for these operands, and the operands as it takes them."""
    shape = outs[0].shape
    operands = [
        cupy.broadcast_to(x, shape) if _is_array(x) and x.shape != shape else x
        for x in (*args, *outs)
    ]
    if all(x.flags.c_contiguous for x in operands if _is_array(x)):
        operands = [x.reshape(-1) if _is_array(x) else x for x in operands]
    has_codes = any(x.itemsize <= 2 for x in operands if _is_array(x))
    pixels = WORD_PIXELS if has_codes and _takes_words(operands, WORD_PIXELS) else 1
    layouts = tuple(map(_layout, operands))
    return Variant(
        listing, LaunchShape(USUAL_THREADS, pixels), operands[-1].ndim, layouts
    ), operands


def choice_of(usual: Variant, operands: Sequence[DeviceArray]) -> Choice:
    depths = [pixel for pixel in _PIXELS if pixel == 1 or _takes_words(operands, pixel)]
    shapes = tuple(LaunchShape(threads, depth) for depth in depths for threads in THREADS)
    return Choice("cuda", current_gpu(), versions(), (usual, depths[-1]), usual.shape, shapes)


def _takes_words(operands: Sequence[DeviceArray], pixels: int) -> bool:
    return all(
        x.ndim == 1 and x.flags.c_contiguous and x.data.ptr % min(16, pixels * x.itemsize) == 0
        for x in operands
        if _is_array(x)
    )


def _is_array(operand: DeviceArray) -> bool:
    return isinstance(operand, cupy.ndarray)


def _layout(operand: DeviceArray) -> str:
    if isinstance(operand, Table):
        return "table"
    if not _is_array(operand):
        return "scalar"
    return "contiguous" if operand.flags.c_contiguous else "strided"


class CudaKernel:
    """One variant. CuPy compiles it at the first call."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        listing = lower(variant.listing)
        self._arguments = len(listing.argument_dtypes)
        layouts = variant.layouts[: self._arguments]
        is_array = [layout not in ("scalar", "table") for layout in layouts]
        source = (
            emit_words(listing, is_array, variant.shape.depth)
            if variant.words
            else emit_plain(listing)
        )
        # Merging axes would let CuPy compile further code that the probe has not seen.
        self._kernel = cupy.ElementwiseKernel(**source._asdict(), reduce_dims=False)

    def __call__(self, operands: Sequence[DeviceArray]) -> list[int]:
        """Launch on the current stream. Only reading counts waits for it."""
        arrays = [
            operand.entries if isinstance(operand, Table) else operand for operand in operands
        ]
        args, outs = arrays[: self._arguments], arrays[self._arguments :]
        counters = len(self.variant.listing.counters)
        if counters:
            outs.append(cupy.zeros(counters, "u8"))
        threads, per_thread = self.variant.shape
        if self.variant.words:
            pixels = outs[0].size
            self._kernel(
                *args, pixels, *outs, size=math.ceil(pixels / per_thread), block_size=threads
            )
        else:
            self._kernel(*args, *outs, block_size=threads)
        return [int(count) for count in outs[-1].get()] if counters else []


# Cut a launch over huge arrays into pieces that CuPy indexes with 32 bits.
# For an array of over 2 GiB, or any view of one, it compiles other code than the probe has run.

MOST_BYTES = 2**30
_ALIGNED = 256
"""Elements. A piece that starts on a multiple of this is as well aligned as the whole."""


def is_narrow(array: DeviceArray) -> bool:
    """Whether CuPy indexes it with 32 bits."""
    return bool(array._index_32_bits)


def in_pieces(operands: Sequence[DeviceArray]) -> Iterator[list[DeviceArray]]:
    """All arrays among the operands have one shape."""
    arrays = [operand for operand in operands if isinstance(operand, cupy.ndarray)]
    if max(map(_reach, arrays)) <= MOST_BYTES:
        yield list(map(_narrowed, operands))
        return
    shape = arrays[0].shape
    steps = [max(abs(array.strides[axis]) for array in arrays) for axis in range(len(shape))]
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
