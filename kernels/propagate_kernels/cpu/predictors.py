"""TIFF's predictors and HDF5's shuffle, for little-endian machines. NumPy is too slow at them.

Each kernel loops over tiles, since Python would find its caches cold after each. Its table holds
their number, and for each: its rows and their length, then the source's address and row stride in
bytes, then the target's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.calls import Graph, call_for
from propagate_kernels.cpu.compiler import BoundKernel, Kernel, compiled
from propagate_kernels.cpu.launch import bind_call, compute_into
from propagate_kernels.device import read_buffer
from propagate_kernels.graph import Array, Expr

_WORTH_A_KERNEL = 2**15
"""In bytes. NumPy's transpose is many times slower for each, but has less to set up."""


def shuffled(values: Array) -> Array:
    """A row of bytes for each place within a value."""
    size, flat = values.itemsize, np.ascontiguousarray(values).reshape(-1)
    if size == 1 or flat.nbytes < _WORTH_A_KERNEL:
        return np.ascontiguousarray(flat.view("u1").reshape(-1, size).T)
    planes = np.empty((size, flat.size), "u1")
    compute_into(list(planes), _bytes_of, flat.view(f"u{size}"))
    return planes


def unshuffled(planes: Array) -> Array:
    """The bytes of one value after another, from the rows that `shuffled` gives."""
    size, count = planes.shape
    if size == 1 or planes.nbytes < _WORTH_A_KERNEL:
        return planes.T.ravel()
    words = read_buffer((count,), f"u{size}")
    compute_into([words], words_from, *planes)
    return words.view("u1")


def _bytes_of(words: Expr) -> Graph:
    return Graph([(words >> 8 * k).to("u1") for k in range(int(words.dtype[1]))])


def words_from(*planes: Expr) -> Graph:
    """Unsigned integers with one byte from each plane, the least significant first."""
    return Graph(
        [reduce(or_, [plane.to(f"u{len(planes)}") << 8 * k for k, plane in enumerate(planes)])]
    )


_LANES = 16  # a tile's width is a multiple of this

_ROWS = """
define void @kernel(ptr %table) nounwind {{
entry:
  %tiles = load i64, ptr %table
  %first.fields = getelementptr i64, ptr %table, i64 1
  br label %tile
tile:
  %t = phi i64 [0, %entry], [%t.next, %tile.end]
  %tile.fields = getelementptr [6 x i64], ptr %first.fields, i64 %t
  %fields = load <6 x i64>, ptr %tile.fields, align 8
  %rows = extractelement <6 x i64> %fields, i32 0
  %width = extractelement <6 x i64> %fields, i32 1
  %source.first = extractelement <6 x i64> %fields, i32 2
  %source.stride = extractelement <6 x i64> %fields, i32 3
  %target.first = extractelement <6 x i64> %fields, i32 4
  %target.stride = extractelement <6 x i64> %fields, i32 5
  br label %row
row:
  %r = phi i64 [0, %tile], [%r.next, %row.end]
  %source.row = phi i64 [%source.first, %tile], [%source.next, %row.end]
  %target.row = phi i64 [%target.first, %tile], [%target.next, %row.end]
  %source = inttoptr i64 %source.row to ptr
  %target = inttoptr i64 %target.row to ptr
  {start}
  br label %column
column:
  %i = phi i64 [0, %row], [%i.next, %column]
  %carry = phi {vector} [{initial}, %row], [{carried}, %column]
  %offset = mul i64 %i, {size}
  %from = getelementptr i8, ptr %source, i64 %offset
  %to = getelementptr i8, ptr %target, i64 %offset
  %value = load {vector}, ptr %from, align 1
  {body}
  %i.next = add i64 %i, {step}
  %more.columns = icmp slt i64 %i.next, %width
  br i1 %more.columns, label %column, label %row.end
row.end:
  %r.next = add i64 %r, 1
  %source.next = add i64 %source.row, %source.stride
  %target.next = add i64 %target.row, %target.stride
  %more.rows = icmp slt i64 %r.next, %rows
  br i1 %more.rows, label %row, label %tile.end
tile.end:
  %t.next = add i64 %t, 1
  %more.tiles = icmp slt i64 %t.next, %tiles
  br i1 %more.tiles, label %tile, label %done
done:
  ret void
}}
"""


class Predictor(NamedTuple):
    kernel: Kernel

    @property
    def address(self) -> int:
        """For other compiled code to call. It holds for as long as this lives."""
        return self.kernel.address

    def __call__(self, tiles: Sequence[Array], outs: Sequence[Array]) -> None:
        """Read one or more tiles, and write each into another array of its shape."""
        self.step(list(map(with_whole_rows, tiles)), outs).run()

    def step(self, tiles: Sequence[Array], outs: Sequence[Array]) -> BoundKernel:
        table = [len(tiles)]
        for tile, out in zip(tiles, outs, strict=True):
            is_alike = (tile.shape, tile.itemsize) == (out.shape, out.itemsize)
            if not (is_alike and out[0].flags.c_contiguous):
                raise ValueError(f"cannot write rows of shape {tile.shape} into {out.shape}")
            table += *tile.shape[:2], tile.ctypes.data, tile.strides[0]
            table += out.ctypes.data, out.strides[0]
        return BoundKernel(self.kernel, table, (tiles, outs))


def with_whole_rows(tile: Array) -> Array:
    return tile if tile[0].flags.c_contiguous else tile.copy()


def copying() -> Predictor:
    """No predictor, for rows of a multiple of 16 bytes."""
    return _on_rows(_copies)


def applying(dtype: np.dtype[Any], width: int) -> Predictor:
    """Predictor 3 for floats and 2 for integers, for tiles of rows and columns."""
    if width % _LANES:
        raise ValueError(f"cannot predict a tile that is {width} wide")
    return _on_rows(_byte_planes if dtype.kind == "f" else _differences, dtype.itemsize)


def undoing_differences(size: int, width: int, samples: int) -> Predictor:
    """The inverse of predictor 2, for tiles of rows, columns and samples of `size` bytes."""
    if samples == 1 and width % _LANES == 0:
        return _on_rows(_vector_sums, size)
    return _on_rows(_running_sums, size, samples)


def undo_byte_planes(tiles: Sequence[Array], outs: Sequence[Array]) -> None:
    """The inverse of predictor 3, for tiles of rows, columns and a single sample."""
    for tile, out in zip(tiles, outs, strict=True):
        differences = tile.view("u1").reshape(len(tile), -1, 1)
        summed = np.empty_like(differences)
        undoing_differences(1, differences.shape[1], 1)([differences], [summed])
        joining_byte_planes(summed[..., 0], out[..., 0]).run()


def joining_byte_planes(rows: Array, out: Array) -> BoundKernel:
    """Each row has the highest bytes of its values first, and then the next highest."""
    planes = np.moveaxis(rows.reshape(*out.shape[:-1], out.itemsize, -1), -2, 0)
    return bind_call(
        call_for(words_from, tuple(planes[::-1])), [out.view(f"u{out.itemsize}")], out.shape
    )


def _on_rows(source: Callable[..., str], *variant: int) -> Predictor:
    """The kernel whose IR is `source(*variant)`."""
    return Predictor(compiled((source, variant), partial(source, *variant)))


def _row_loop(
    lanes: int,
    size: int,
    body: Sequence[str],
    carried: str,
    *,
    samples: int = 1,
    start: Sequence[str] = (),
    initial: str = "zeroinitializer",
) -> str:
    """IR that runs `body` on each %value of a row: `lanes` pixels, with samples of `size` bytes.

    Its %carry is `initial`, which `start` may compute, and then the last turn's `carried`.
    """
    return _ROWS.format(
        vector=f"<{lanes * samples} x i{8 * size}>",
        size=size * samples,
        step=lanes,
        start="\n  ".join(start),
        body="\n  ".join(body),
        initial=initial,
        carried=carried,
    )


def _copies() -> str:
    return _row_loop(_LANES, 1, [f"store <{_LANES} x i8> %value, ptr %to, align 1"], "undef")


def _running_sums(size: int, samples: int) -> str:
    """IR that adds each pixel to the one before, for samples of `size` bytes."""
    pixel = f"<{samples} x i{8 * size}>"
    body = [f"%sum = add {pixel} %carry, %value", f"store {pixel} %sum, ptr %to, align 1"]
    return _row_loop(1, size, body, "%sum", samples=samples)


def _vector_sums(size: int) -> str:
    """IR for running sums by vectors: it adds the lanes 1, 2, 4 and 8 places to the left."""
    vector = f"<{_LANES} x i{8 * size}>"

    def shuffle(name: str, source: str, lanes: Iterable[int]) -> str:
        picks = f"<{_LANES} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return f"{name} = shufflevector {vector} zeroinitializer, {vector} {source}, {picks}"

    lines, total = [], "%value"
    for shift in (1, 2, 4, 8):
        lines.append(shuffle(f"%left{shift}", total, range(_LANES - shift, 2 * _LANES - shift)))
        lines.append(f"%sum{shift} = add {vector} {total}, %left{shift}")
        total = f"%sum{shift}"
    lines += [
        f"%sum = add {vector} {total}, %carry",
        f"store {vector} %sum, ptr %to, align 1",
        shuffle("%last", total, [2 * _LANES - 1] * _LANES),
        f"%onward = add {vector} %carry, %last",
    ]
    return _row_loop(_LANES, size, lines, "%onward")


def _left_neighbours(vector: str) -> str:
    """The instruction that makes %previous, which has the pixel to the left of each in %value."""
    lanes = ", ".join(f"i32 {_LANES - 1 + k}" for k in range(_LANES))
    return f"%previous = shufflevector {vector} %carry, {vector} %value, <{_LANES} x i32> <{lanes}>"


def _differences(size: int) -> str:
    """IR for predictor 2: each pixel less the one before."""
    vector = f"<{_LANES} x i{8 * size}>"
    lines = [f"%step = sub {vector} %value, %previous", f"store {vector} %step, ptr %to, align 1"]
    return _row_loop(_LANES, size, [_left_neighbours(vector), *lines], "%value")


def _byte_planes(size: int) -> str:
    """IR for predictor 3, whose rows hold all highest bytes first, then the next highest.

    Each byte is stored less the one before.
    """
    word, octets, plane = f"i{8 * size}", f"<{_LANES * size} x i8>", f"<{_LANES} x i8>"
    vector = f"<{_LANES} x {word}>"
    # A plane's first byte follows the last pixel's byte in the plane above.
    start = [
        "%last.i = sub i64 %width, 1",
        f"%last.at = getelementptr {word}, ptr %source, i64 %last.i",
        f"%last = load {word}, ptr %last.at, align 1",
        f"%above = lshr {word} %last, 8",
        f"%initial = insertelement {vector} zeroinitializer, {word} %above, i32 {_LANES - 1}",
    ]
    lines = [
        _left_neighbours(vector),
        f"%a = bitcast {vector} %value to {octets}",
        f"%b = bitcast {vector} %previous to {octets}",
        f"%steps = sub {octets} %a, %b",
        "%here = getelementptr i8, ptr %target, i64 %i",
    ]
    for k in range(size):
        picks = ", ".join(f"i32 {lane * size + size - 1 - k}" for lane in range(_LANES))
        lines += [
            f"%plane{k} = shufflevector {octets} %steps, {octets} poison, <{_LANES} x "
            f"i32> <{picks}>",
            f"%skip{k} = mul i64 %width, {k}",
            f"%to{k} = getelementptr i8, ptr %here, i64 %skip{k}",
            f"store {plane} %plane{k}, ptr %to{k}, align 1",
        ]
    return _row_loop(_LANES, size, lines, "%value", start=start, initial="%initial")
