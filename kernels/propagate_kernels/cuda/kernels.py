"""Choose, build and launch the ElementwiseKernel for a listing and its operands."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cupy
import numpy as np

from propagate_kernels.cuda.availability import current_gpu, versions
from propagate_kernels.cuda.emitter import emit_in_order, emit_plain, emit_words
from propagate_kernels.device import Choice, LaunchShape
from propagate_kernels.graph import DeviceArray, Listing, Table
from propagate_kernels.lowering import lower

USUAL_THREADS = 128
THREADS = (64, 128, 256, 512)
_PIXELS = (1, 2, 4, 8)
_WORD_PIXELS = 4
"""Pixels per thread of the word kernel by default: a float32 result is then one 16-byte store."""
_PLAIN, _WORDS = LaunchShape(USUAL_THREADS, 1), LaunchShape(USUAL_THREADS, _WORD_PIXELS)
_OF_ARRAYS = ("contiguous", "strided")
_LAYOUTS = dict.fromkeys(np.ScalarType, "scalar")


class Variant(NamedTuple):
    """All that decides which machine code CuPy runs."""

    listing: Listing
    shape: LaunchShape
    ndim: int
    layouts: tuple[str, ...]
    """`scalar`, `table`, `contiguous` or `strided`, for the arguments and then the outputs."""
    states: tuple[int, ...] = ()
    """If it goes through layers in order: for each output, the argument that it is fed back to."""

    @property
    def words(self) -> bool:
        return self.shape.depth > 1

    @property
    def layered(self) -> list[int]:
        """The arguments that it steps through."""
        arguments = enumerate(self.layouts[: -len(self.listing.outputs)] if self.states else ())
        return [k for k, layout in arguments if layout in _OF_ARRAYS and k not in self.states]


class CudaLaunch(NamedTuple):
    variant: Variant
    operands: list[DeviceArray]
    """The arguments and then the outputs. All arrays among them have one shape."""
    layers: tuple[int, ...] = ()
    """The number of layers, and the step in bytes of each argument that is layered."""

    @property
    def is_narrow(self) -> bool:
        for operand, layout in zip(_without_tables(self), self.variant.layouts, strict=True):
            if layout != "scalar" and not (operand._index_32_bits and operand.nbytes <= MOST_BYTES):
                return False
        return True

    def shaped(self, shape: LaunchShape) -> CudaLaunch:
        return self._replace(variant=self.variant._replace(shape=shape))


def arrange(
    listing: Listing, args: Sequence[DeviceArray], outs: Sequence[DeviceArray]
) -> CudaLaunch:
    """The usual launch for these operands."""
    operands, arrays, layouts = _laid_out([*args, *outs], outs[0].shape)
    has_codes = min([x.itemsize for x in arrays]) <= 2
    shape = _WORDS if has_codes and _takes_words(arrays, _WORD_PIXELS) else _PLAIN
    return CudaLaunch(Variant(listing, shape, arrays[0].ndim, layouts), operands)


def in_order(
    listing: Listing, args: Sequence[DeviceArray], states: Sequence[DeviceArray], count: int
) -> CudaLaunch:
    """The launch for `Device.update`."""
    fed_back = tuple([[arg is state for arg in args].index(True) for state in states])
    *outer, _, last = states[0].shape
    args = [
        cupy.broadcast_to(x, (*outer, count, last)) if _is_array(x) and k not in fed_back else x
        for k, x in enumerate(args)
    ]
    first_layer = [x[..., 0, :] if _is_array(x) else x for x in (*args, *states)]
    operands, arrays, layouts = _laid_out(first_layer, (*outer, last))
    variant = Variant(listing, _PLAIN, arrays[0].ndim, layouts, fed_back)
    return CudaLaunch(variant, operands, (count, *[args[k].strides[-2] for k in variant.layered]))


def _laid_out(
    operands: list[DeviceArray], shape: tuple[int, ...]
) -> tuple[list[DeviceArray], list[DeviceArray], tuple[str, ...]]:
    """The operands in one shape, flat if they can be; the arrays among them; and the layouts."""
    layouts = [_LAYOUTS.get(type(x)) or _layout(x) for x in operands]
    places = [k for k, layout in enumerate(layouts) if layout in _OF_ARRAYS]
    for k in places:
        if operands[k].shape != shape:
            operands[k] = cupy.broadcast_to(operands[k], shape)
            layouts[k] = _layout(operands[k])
    if "strided" not in layouts:
        for k in places:
            operands[k] = operands[k].ravel()
    return operands, [operands[k] for k in places], tuple(layouts)


def choice_of(usual: CudaLaunch) -> Choice:
    variant, arrays = usual.variant, list(filter(_is_array, usual.operands))
    depths = [pixels for pixels in _PIXELS if pixels == 1 or _takes_words(arrays, pixels)]
    shapes = tuple(LaunchShape(threads, depth) for depth in depths for threads in THREADS)
    return Choice("cuda", current_gpu(), versions(), (variant, depths[-1]), variant.shape, shapes)


def _takes_words(arrays: Sequence[DeviceArray], pixels: int) -> bool:
    for array in arrays:
        is_flat = array.ndim == 1 and array.flags.c_contiguous
        if not is_flat or array.data.ptr % min(16, pixels * array.itemsize):
            return False
    return True


def _is_array(operand: DeviceArray) -> bool:
    return isinstance(operand, cupy.ndarray)


def _layout(operand: DeviceArray) -> str:
    if isinstance(operand, cupy.ndarray):
        return "contiguous" if operand.flags.c_contiguous else "strided"
    return "table" if isinstance(operand, Table) else "scalar"


def _without_tables(launch: CudaLaunch) -> list[DeviceArray]:
    """The operands as CuPy takes them."""
    if "table" not in launch.variant.layouts:
        return launch.operands
    return [x.entries if isinstance(x, Table) else x for x in launch.operands]


class CudaKernel:
    """One variant. CuPy compiles it at the first call."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        listing = lower(variant.listing)
        self._arguments = len(listing.argument_dtypes)
        if variant.states:
            source = emit_in_order(listing, variant.layered, variant.states)
        elif variant.words:
            is_array = [layout in _OF_ARRAYS for layout in variant.layouts[: self._arguments]]
            source = emit_words(listing, is_array, variant.shape.depth)
        else:
            source = emit_plain(listing)
        # Merging axes would let CuPy compile further code that the probe has not seen.
        self._kernel = cupy.ElementwiseKernel(**source._asdict(), reduce_dims=False)

    def __call__(self, launch: CudaLaunch, counts: DeviceArray | None) -> None:
        """Launch on the current stream, and add to the `counts` on the device."""
        arrays = _without_tables(launch)
        args, outs = arrays[: self._arguments], arrays[self._arguments :]
        if counts is not None:
            outs.append(counts)
        threads, per_thread = self.variant.shape
        if self.variant.words:
            pixels = outs[0].size
            self._kernel(
                *args, pixels, *outs, size=math.ceil(pixels / per_thread), block_size=threads
            )
        else:
            self._kernel(*args, *launch.layers, *outs, block_size=threads)


# Cut a launch over huge arrays into pieces that CuPy indexes with 32 bits.
# For an array of over 2 GiB, or any view of one, it compiles other code than the probe has run.

MOST_BYTES = 2**30
_ALIGNED = 256
"""Elements. A piece that starts on a multiple of this is as well aligned as the whole."""


def is_narrow(array: DeviceArray) -> bool:
    """Whether CuPy indexes it with 32 bits."""
    return bool(array._index_32_bits)


def in_pieces(launch: CudaLaunch) -> list[CudaLaunch]:
    if launch.is_narrow:
        return [launch]
    variant, count = launch.variant, len(launch.variant.listing.outputs)
    pieces = _pieces(launch.operands)
    if not variant.states:
        return [arrange(variant.listing, piece[:-count], piece[-count:]) for piece in pieces]
    return [
        CudaLaunch(variant._replace(layouts=tuple(map(_layout, piece))), piece, launch.layers)
        for piece in pieces
    ]


def _pieces(operands: Sequence[DeviceArray]) -> Iterator[list[DeviceArray]]:
    arrays = [operand for operand in operands if isinstance(operand, cupy.ndarray)]
    if max(map(_reach, arrays)) <= MOST_BYTES:
        yield list(map(narrowed, operands))
        return
    shape = arrays[0].shape
    steps = [max(abs(array.strides[axis]) for array in arrays) for axis in range(len(shape))]
    axis = max(range(len(shape)), key=lambda k: (shape[k] - 1) * max(steps[k], 1))
    half = shape[axis] // 2
    half -= half % _ALIGNED if half > _ALIGNED else 0
    for part in (slice(0, half), slice(half, None)):
        index = (slice(None),) * axis + (part,)
        yield from _pieces([x[index] if isinstance(x, cupy.ndarray) else x for x in operands])


def _reach(array: DeviceArray) -> int:
    """In bytes: its size, or how far apart its ends lie if that is more."""
    apart = sum(abs(step) * (n - 1) for step, n in zip(array.strides, array.shape, strict=True))
    return int(max(array.nbytes, apart + array.itemsize))


def narrowed(operand: DeviceArray) -> DeviceArray:
    """The same memory, indexed with 32 bits. A view of a huge array would inherit its 64."""
    if isinstance(operand, Table):
        return Table(narrowed(operand.entries))
    if not isinstance(operand, cupy.ndarray) or is_narrow(operand):
        return operand
    strides = [step if n > 1 else 0 for step, n in zip(operand.strides, operand.shape, strict=True)]
    return cupy.ndarray(operand.shape, operand.dtype, operand.data, strides=strides)


def widened(array: DeviceArray) -> DeviceArray:
    """A flat array as CuPy would index it if it were huge, for a kernel that cannot be cut."""
    tall = cupy.broadcast_to(array, (2**31 // max(array.nbytes, 1) + 2, array.size))
    return tall[0]
