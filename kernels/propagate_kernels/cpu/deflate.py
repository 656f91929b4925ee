"""DEFLATE (RFC 1951) for tiles of predicted float32, without the search for matches.

The low bytes of such floats are noise, and the high ones are mostly zeros. So a tile is one block
with one Huffman code, which is made from a sample of its rows, and runs of zeros are its only
matches. That takes a third of ISA-L's time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from propagate_kernels.cpu.compiler import BoundKernel
from propagate_kernels.cpu.loops import Buffer, Code, Number, Operand, compiled_loops
from propagate_kernels.cpu.predictors import Predictor, with_whole_rows
from propagate_kernels.graph import Array

_END_OF_BLOCK, _SYMBOLS = 256, 286
_LONGEST_CODE = 13
"""Four codes, the bits that wait for a whole byte, and a length then fit in 64 bits."""
_LONGEST_RUN = 32
"""In words of eight zeros. It is written as one zero and a match, which is at most 258 long."""
_FURTHER_BITS = 5
"""About how many bits follow the symbol of a match."""
_HEADER_BYTES = 160


def _run_codes() -> Array:
    """For each length of a run: its match's symbol, the number of extra bits, and their value."""
    extra_bits = np.maximum(0, np.arange(28) // 4 - 1)
    first_lengths = 3 + np.cumsum(2**extra_bits) - 2**extra_bits
    lengths = np.maximum(3, 8 * np.arange(_LONGEST_RUN + 1) - 1)
    kinds = np.searchsorted(first_lengths, lengths, "right") - 1
    return np.array([257 + kinds, extra_bits[kinds], lengths - first_lengths[kinds]])


_RUN_CODES = _run_codes()
_REVERSED = np.array([int(f"{number:07b}"[::-1], 2) for number in range(128)])
_COUNTS, _LENGTHS, _CODES = range(3)


class _Tables(NamedTuple):
    symbols: Any
    """A row each for the symbols' counts, lengths and codes."""
    run_codes: Any
    reversed: Any


def huffman_streams(
    tiles: Sequence[Array], predictor: Predictor, adler32: int, step: int
) -> list[Array | None]:
    """Each tile as a zlib stream, after the predictor. `adler32` is the address of that function.

    A tile's code is made from every `step`th row, and it is None if those misjudged it. The tiles
    have one shape, with a multiple of 16 columns.
    """
    tiles = list(map(with_whole_rows, tiles))
    predicted = np.empty(tiles[0].shape, tiles[0].dtype).view("u1")
    target = predicted.ctypes.data, predicted.strides[0]
    jobs = np.array(
        [(1, *tile.shape, tile.ctypes.data, tile.strides[0], *target) for tile in tiles]
    )
    streams = np.empty(len(tiles) * room_for(predicted), np.uint8)
    ends = np.full(len(tiles) + 1, streams.ctypes.data)
    first = np.zeros(1, np.int64)
    _encode(jobs, predictor.address, adler32, predicted, step, ends, first, _new_tables())
    places = itertools.pairwise((ends - ends[0]).tolist())
    return [streams[start:end] if end > start else None for start, end in places]


def huffman_step(
    predicted: Array, adler32: int, step: int, ends: Array, number: Array
) -> BoundKernel:
    """Encodes one tile from the address `ends[number[0]]`, and puts its end in the next entry."""
    return _encode.step(
        None, None, adler32, predicted.view("u1"), step, ends, number, _new_tables()
    )


def _new_tables() -> _Tables:
    return _Tables(np.empty((3, _SYMBOLS), np.int64), _RUN_CODES, _REVERSED)


def room_for(tile: Array) -> int:
    """The most bytes of a stream: it is given up at the tile's size, and a row at most doubles."""
    return _HEADER_BYTES + tile.nbytes + 3 * tile.nbytes // len(tile) + 32


class _Bits:
    """Writes codes into bytes, the least significant bit first.

    A code is 64 bits, with its own in the highest and their number in the lowest five.
    """

    def __init__(self, code: Code, address: Number) -> None:
        self._code, self.end = code, code.variable(address)
        self._latest, self._count = code.variable(0), code.variable(0)

    def put(self, *codes: Number) -> None:
        """Up to 52 bits in all."""
        joined = length = codes[0]
        for entry in codes[1:]:  # joined first, so as not to wait for the earlier bits
            joined, length = joined >> (entry & 63) | entry, length + entry
        latest, count = self._latest.value >> (length & 63) | joined, self._count.value + length
        self._code.store(self.end.value, latest >> (count * -1 & 63))
        self.end.value += (count & 255) >> 3
        self._latest.value, self._count.value = latest, count & 7


def _code_of(bits: Number, length: Operand) -> Number:
    return bits << bits.code.number(64) - length | length


@compiled_loops
def _encode(
    code: Code,
    jobs: Buffer | None,
    predictor: Number,
    adler32: Number,
    predicted: Buffer,
    step: Number,
    ends: Buffer,
    first: Buffer,
    tables: _Tables,
) -> None:
    (rows, length), symbols = predicted.shape, tables.symbols
    sampled_rows = (rows + step - 1) // step
    for tile in code.range(first[0], first[0] + (1 if jobs is None else jobs.shape[0])):
        if jobs is not None:
            code.call(predictor, jobs.address((tile, 0)))
        _choose_lengths(code, symbols, _count_symbols(code, predicted, sampled_rows, step, tables))
        cost = code.variable(0)
        for symbol in code.range(0, _SYMBOLS):
            size = symbols[_LENGTHS, symbol] + code.where(symbol > _END_OF_BLOCK, _FURTHER_BITS, 0)
            cost.value += (symbols[_COUNTS, symbol] - 1) * size
        _assign_codes(code, tables)
        bits = _Bits(code, ends[tile])
        _put_header(code, bits, tables)
        # The sample misjudged a tile that comes out an eighth larger than it promised.
        promised = cost.value * rows // sampled_rows >> 3
        most = ends[tile] + code.min(promised + (promised >> 3), rows * length) + _HEADER_BYTES
        for row in code.range(0, rows):
            with code.when(bits.end.value <= most):
                _put_row(code, bits, predicted, row, tables)
        bits.put(symbols[_CODES, _END_OF_BLOCK], _code_of(code.number(0), 7))
        checksum = code.call(adler32, 1, predicted.address((0, 0)), rows * length)
        for k in range(4):
            code.store(bits.end.value + k, checksum >> 24 - 8 * k)
        ends[tile + 1] = code.where(bits.end.value <= most, bits.end.value + 4, ends[tile])


def _pieces_of(code: Code, tile: Buffer, row: Number) -> Iterator[tuple[Number, Number | None]]:
    """A loop over a row, whose body is written twice: for a run of zeros, and for any other word.

    Gives where each begins, and the words in a run.
    """
    words, length, at = tile.words(), tile.shape[1], code.variable(0)
    with code.as_long_as(lambda: at.value < length):
        start = at.value
        at.value = start + 8
        with code.either(words[row, start].equals(0)) as (zeros, others):
            with zeros:
                last = code.min(start + 8 * _LONGEST_RUN, length) - 8
                with code.as_long_as(
                    lambda: (at.value <= last) & words[row, code.min(at.value, last)].equals(0)
                ):
                    at.value += 8
                yield start, at.value - start >> 3
            with others:
                yield start, None


def _count_symbols(
    code: Code, tile: Buffer, count: Number, step: Number, tables: _Tables
) -> Number:
    """Count from 1, so that a symbol which a sample lacks gets a code too. Gives the sum."""
    symbols, total = tables.symbols, code.variable(_SYMBOLS)
    for symbol in code.range(0, _SYMBOLS):
        symbols[_COUNTS, symbol], symbols[_LENGTHS, symbol] = 1, _LONGEST_CODE
    for number in code.range(0, count):
        row = number * step
        for start, run in _pieces_of(code, tile, row):
            if run is None:
                for place in code.range(start, start + 8):
                    symbols[_COUNTS, tile[row, place]] += 1
            else:
                symbols[_COUNTS, 0] += 1
                symbols[_COUNTS, tables.run_codes[0, run]] += 1
            total.value += 8 if run is None else 2
    return total.value


def _choose_lengths(code: Code, symbols: Buffer, total: Number) -> None:
    """Shorten codes, those first that save most for the room that they take, until none is left.

    That does end: the room is always a multiple of what a longest code takes to be shortened.
    """
    room, price = code.variable(2**_LONGEST_CODE - _SYMBOLS), code.variable(2 * total)
    with code.as_long_as(lambda: room.value > 0):
        for symbol in code.range(0, _SYMBOLS):

            def needed(symbol: Number = symbol) -> Number:
                return code.number(2**_LONGEST_CODE) >> symbols[_LENGTHS, symbol]

            def is_worth_it(symbol: Number = symbol) -> Number:
                saving = symbols[_COUNTS, symbol] << symbols[_LENGTHS, symbol]
                return (saving >= price.value) & (needed() <= room.value)

            with code.as_long_as(is_worth_it):
                room.value -= needed()
                symbols[_LENGTHS, symbol] -= 1
        price.value = price.value * 31 >> 5


def _assign_codes(code: Code, tables: _Tables) -> None:
    """Give each symbol the canonical Huffman code of its length."""
    symbols, taken = tables.symbols, code.variable(0)
    for length in code.range(1, _LONGEST_CODE + 1):
        for symbol in code.range(0, _SYMBOLS):
            with code.when(symbols[_LENGTHS, symbol].equals(length)):
                backwards = tables.reversed[taken.value & 127] << 7
                backwards |= tables.reversed[taken.value >> 7]
                symbols[_CODES, symbol] = _code_of(backwards, length)
                taken.value += code.number(2**14) >> length


def _put_header(code: Code, bits: _Bits, tables: _Tables) -> None:
    """Write the headers of zlib and of a last block with its own codes, of 4 bits to a length."""
    counts = (_SYMBOLS - 257) | (2 - 1) << 5 | (19 - 4) << 10  # of symbols, distances and lengths
    fours = int("100" * 8, 2), 24
    for value, length in ((0x0178, 16), (0b101, 3), (counts, 14), (0, 9), fours, fours):
        bits.put(_code_of(code.number(value), length))
    for symbol in code.range(0, _SYMBOLS + 2):
        length = tables.symbols[_LENGTHS, code.min(symbol, _SYMBOLS - 1)]
        bits.put(_code_of(tables.reversed[code.where(symbol < _SYMBOLS, length, 1) << 3], 4))


def _put_row(code: Code, bits: _Bits, tile: Buffer, row: Number, tables: _Tables) -> None:
    symbols, run_codes = tables.symbols, tables.run_codes
    for start, run in _pieces_of(code, tile, row):
        if run is None:
            entries = [symbols[_CODES, tile[row, start + k]] for k in range(8)]
            bits.put(*entries[:4])
            bits.put(*entries[4:])
        else:
            further = _code_of(run_codes[2, run], run_codes[1, run] + 1)  # the distance 1 is a 0
            bits.put(symbols[_CODES, 0], symbols[_CODES, run_codes[0, run]], further)
