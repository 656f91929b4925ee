"""A large map from TIFFs to a TIFF, with each tile taken from file to payload while it is cached.

Python only starts a chunk, and checks the rows that were kept of it. So a chunk's pixels are never
held, and it can be larger. Anything unusual, such as a corrupt tile, is left to `ChunkTask`.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from propagate.conventions import screening
from propagate.engine.compare import compare_at, has_value, places_to_check
from propagate.engine.plan import Read
from propagate.engine.positions import Along, Held, Tallies
from propagate.engine.program import Workspace, kernel_errors
from propagate.engine.reporting import Summary
from propagate.engine.task import ChunkResult, ChunkTask
from propagate.formats.gdal.reader import GdalSource
from propagate.formats.geotiff import deflating, tile_steps
from propagate.formats.geotiff.writer import TileEncoder, Tiles
from propagate.formats.handles import many_reads, per_thread
from propagate.formats.variable import pixel_checksum
from propagate.numerics.arrays import Array, ArrayChunks
from propagate.numerics.encoding import INFINITE, Block, Range
from propagate.raster.indexing import (
    Region,
    Shape,
    Window,
    extent,
    region_of,
    round_up,
    shifted,
    window_count,
    windows,
)
from propagate_kernels.calls import Graph, call_for
from propagate_kernels.cpu import deflate, predictors
from propagate_kernels.cpu.compiler import BoundKernel, with_subnormals
from propagate_kernels.cpu.launch import RunningExtremes, bind_call
from propagate_kernels.cpu.steps import TileWalk
from propagate_kernels.device import Extremes
from propagate_kernels.evaluation import noting_fallbacks, uses_gpu
from propagate_kernels.graph import F32, I32, Expr

_PARTS = 3
"""How many of the usual chunks lie under each other in one of these."""
_TILES_AT_ONCE = 3
"""Memory for a payload is allocated for this many tiles at a time."""


@dataclass(frozen=True)
class OnePassTask:
    usual: ChunkTask
    """The task that it replaces, and falls back on."""
    part: Shape
    """That task's chunk."""
    encoder: TileEncoder
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, usual: ChunkTask, part: Shape) -> OnePassTask | None:
        """None unless each operand is one band of a TIFF whose tiles divide the output's."""
        plan, encoder = usual.plan, usual.deliveries[0].encoder
        if not (isinstance(encoder, TileEncoder) and encoder.compressed and len(plan.results) == 1):
            return None
        with noting_fallbacks() as reasons:
            backend = usual.decision().backend
            is_on_cpu = backend != "reference" and not uses_gpu(backend) and not reasons
        is_usual = (
            plan.form == "float32" and usual.verify != "full" and usual.part == usual.launch == part
        )
        has_maps = all(len(read.placement.dims) > 1 for read in plan.reads)
        if not (is_on_cpu and is_usual and has_maps and len(part) == 2) or usual.program.folds:
            return None
        whole = tuple(Along(range(n), axis) for axis, n in enumerate(plan.frame.shape, -2))
        for read in plan.reads:
            *bands, rows, columns = read.placement.dims
            layout = isinstance(read.field.source, GdalSource) and read.field.source.tile_layout()
            is_one_map = all(band.axis is None for band in bands) and (rows, columns) == whole
            if not (layout and is_one_map) or read.field.frame.shape[-2:] != plan.frame.shape:
                return None
            if encoder.side % layout.tile[0] or encoder.side % layout.tile[1]:
                return None
        return cls(usual, part, encoder)

    @property
    def chunk(self) -> Shape:
        """Several parts high, unless unfused stages load much, which a whole chunk would hold."""
        plan = self.usual.plan
        held = sum(leaf.stage.effort.bytes for leaf in plan.unfused)
        is_light = plan.values_per_pixel == 1 and held <= 1
        return (_PARTS if is_light else 1) * self.part[0], self.part[1]

    def __call__(self, window: Window, arrays: ArrayChunks) -> ChunkResult:
        parts = [shifted(part, window) for part in windows(extent(window), self.part)]
        with many_reads(), kernel_errors(), with_subnormals():
            pipeline = per_thread(self.token, lambda: _Pipeline(self))
            if pipeline.is_in_use and (done := pipeline.run(window, parts)) is not None:
                return done
        pipeline.is_in_use = False  # the next chunk would probably fall back too
        summary, payloads = Summary(), []
        for part in parts:
            (part_summary,), (part_payloads,) = self.usual(part, arrays)
            summary.add(part_summary)
            payloads += part_payloads
        return ChunkResult([summary], [payloads])


class _Operand:
    """One read's steps: a tile of its codes, the rows that are kept, and counts of any fills."""

    def __init__(self, read: Read, walk: TileWalk, rows: Array, side: int, width: int) -> None:
        self.read = read
        self.source = cast(GdalSource, read.field.source)
        *self._band, _, _ = (along.picks for along in read.placement.dims)
        layout: Any = self.source.tile_layout()
        screen = read.field.screen
        tile = np.empty((side, side), layout.dtype)
        self._kept = np.empty((len(rows), width), layout.dtype)
        self.block = self._block_of(tile)
        band = self.source.bands[self._band[0][0] if self._band else 0]
        self.inflating = tile_steps.Inflating(layout, band, walk.at, tile)
        self.steps = [*self.inflating.steps, walk.keeping(rows, tile, self._kept)]
        codes = self.block.codes.reshape(side, side)
        fills = screening.fills_to_count(screen, codes.dtype)
        call = call_for(_fills_among, (codes, fills, screen.nodata))
        self._fills, self.counting = fills, [bind_call(call, [], (side, side))] if fills else []

    def _block_of(self, codes: Array) -> Block:
        """Rows and columns of codes as a block, with the field's other dimensions added."""
        picks, with_band = (*self._band, *map(range, codes.shape)), codes[(None,) * len(self._band)]
        return replace(self.read.field, source=None).block_at(picks, with_band)

    def kept(self, rows: tuple[int, ...], columns: range) -> Held:
        block = self._block_of(self._kept[: len(rows), : len(columns)])
        return Held(self.read.key, (*self._band, rows, columns), block)

    def fills_met(self) -> list[float]:
        counts = [count for step in self.counting for count in step.take_counts()]
        return [fill for fill, count in zip(self._fills, counts, strict=True) if count]


def _fills_among(codes: Expr, fills: tuple[float, ...], nodata: tuple[Range, ...]) -> Graph:
    """A graph that counts each fill. Infinity stands for any huge code that is not nodata."""
    number = codes if codes.dtype[0] == "f" or codes.dtype[1] == "4" else codes.to(I32)
    counters = {fill: number.equals(fill) for fill in fills if fill != math.inf}
    if math.inf in fills:
        counters[math.inf] = abs(number) >= screening.HUGE
        for low, high in nodata:
            counters[math.inf] &= (number < low) | (number > high)
    return Graph([], counters)


class _Walks(NamedTuple):
    """A loaded call, as walks through a chunk's tiles."""

    computing: BoundKernel
    with_encoding: list[BoundKernel]
    """By ISA-L, and by our own encoder if that may be used."""
    kernel: BoundKernel
    labels: Sequence[Any]
    """What each of the kernel's counters counts."""


class _Pipeline:
    """One thread's buffers and steps, which serve all its chunks."""

    def __init__(self, task: OnePassTask) -> None:
        self._task, self.is_in_use = task.usual, True
        self._encoder, side, width = task.encoder, task.encoder.side, task.chunk[1]
        self._packing = task.usual.deliveries[0].packing
        dtype = self._packing.dtype if self._packing else F32
        self._tile, self._predicted = np.empty((2, side, side), dtype)
        self._walk = TileWalk(self._tile, self._encoder.nodata)
        sampled = places_to_check((slice(0, task.part[0]), slice(0, 1)), True)[0]
        self._rows = np.empty(_PARTS * (len(sampled) + 8), np.int64)
        self._kept = np.empty((len(self._rows), round_up(width, side)), dtype)
        self._operands = [
            _Operand(read, self._walk, self._rows, side, round_up(width, side))
            for read in self._task.plan.reads
        ]
        nodata = self._packing.nodata if self._packing else None
        self._extremes = RunningExtremes(self._tile, nodata)
        self._predictor = predictors.applying(self._tile.dtype, side)
        self._ends = np.zeros(window_count(task.chunk, (side, side)) + 1, np.int64)
        """The address at which each compressed tile begins, and that at which the last ends."""
        self._room = deflate.room_for(self._tile)
        predicting = self._predictor.step([self._tile], [self._predicted])
        general = tile_steps.deflating(self._predicted, self._room, self._ends, self._walk.number)
        self._encodings = [[predicting, general]]
        if self._encoder.may_use_huffman(self._tile.dtype):
            own = deflating.huffman_step(self._predicted, self._ends, self._walk.number)
            self._encodings.append([predicting, own, general])
        self._encoding = list(map(self._walk.through, self._encodings))
        self._for_any_chunk: _Walks | None = None

    def _load(self, region: Region, work: Workspace) -> _Walks:
        program, operands, walk = self._task.program, self._operands, self._walk
        blocks = {operand.read.name: operand.block for operand in operands}
        call = program.call_for(blocks, region, work)
        tiles = [block.codes for block in blocks.values()]
        *moving, kernel = walk.kernel(call, tuple(map(len, region)), tiles, program.chooser)
        counting = [step for operand in operands for step in operand.counting]
        cut = [*counting, kernel, self._extremes.step]
        steps = [*(step for operand in operands for step in operand.steps), *moving, *cut]
        steps.append(walk.keeping(self._rows, self._tile, self._kept))
        with_encoding = [walk.through(steps + encoding, cut) for encoding in self._encodings]
        walks = _Walks(walk.through(steps, cut), with_encoding, kernel, call.labels)
        if len(program.plan.leaves) == len(operands):  # any other leaf loads its own window
            self._for_any_chunk = walks
        return walks

    def run(self, window: Window, parts: list[Window]) -> ChunkResult | None:
        """None if the chunk is unusual, and must be done again by `ChunkTask`."""
        region = region_of(window)
        work = Workspace(self._task.program.read_ahead(region), Tallies())
        walks = self._for_any_chunk or self._load(region, work)
        samples = [part[0].start + places_to_check(part, True)[0] for part in parts]
        rows = np.concatenate(samples)
        self._rows[: len(rows)], self._rows[len(rows) :] = rows, -1
        with ExitStack() as stack:
            for operand in self._operands:
                stack.enter_context(operand.source.watched())
                stack.enter_context(operand.inflating.of_file(operand.source.spec.path))
            tiles, extremes = self._encoded(window, parts, walks)
        is_corrupt = any(operand.inflating.has_failed for operand in self._operands)
        if is_corrupt or not all(tiles.lengths):
            return None
        columns, summary = range(window[1].start, window[1].stop), self._summary(walks, extremes)
        if self._has_met_a_likely_fill(rows, columns, work):
            return None
        self._task.add_tallies(summary, 0, work.tallies)
        is_verified = self._task.verify != "off"
        if is_verified and not self._compare(summary, samples, columns, extremes, work):
            return None
        return ChunkResult([summary], [[tiles]])

    def _encoded(
        self, window: Window, parts: list[Window], walks: _Walks
    ) -> tuple[Tiles, list[Extremes]]:
        """The compressed tiles, and each part's extremes. The first tile picks the encoder."""
        walk, ends, (height, width) = self._walk, self._ends, extent(window)
        walk.take(window, range(1), walks.computing)
        checksum = pixel_checksum(self._tile[:height, :width])
        is_own = len(self._encoding) > 1 and deflating.suits_huffman([self._tile], self._predictor)
        data, lengths, extremes, free = [], list[int](), [], np.empty(0, np.uint8)
        ends[:] = 0
        for part in parts:
            stop = len(lengths) + window_count(extent(part), self._tile.shape)
            while (first := len(lengths)) < stop:
                if len(free) < self._room:
                    free = np.empty(_TILES_AT_ONCE * self._room, np.uint8)
                    ends[first] = free.ctypes.data
                last = min(first + len(free) // self._room, stop)
                if first == 0:
                    walk.take(window, range(1), self._encoding[is_own])
                walk.take(window, range(max(1, first), last), walks.with_encoding[is_own])
                lengths += (ends[first + 1 : last + 1] - ends[first:last]).tolist()
                data.append(free[: ends[last] - ends[first]])
                free = free[len(data[-1]) :]
            extremes.append(self._extremes.take())
        return Tiles(self._encoder.numbers_in(window), data, lengths, checksum), extremes

    def _summary(self, walks: _Walks, extremes: list[Extremes]) -> Summary:
        summary = Summary()
        summary.backends.add("cpu")
        summary.backend_reason = self._task.decision().reason
        for (_, label), count in zip(walks.labels, walks.kernel.take_counts(), strict=True):
            summary.counts[label] += count
        summary.valid -= summary.counts.get(INFINITE, 0)  # packed, they look valid
        for of_a_part in extremes:
            summary.add_extremes(of_a_part, self._packing)
        return summary

    def _has_met_a_likely_fill(self, rows: Array, columns: range, work: Workspace) -> bool:
        """Add the kept rows to `work`, and say whether a fill was met that they make suspect."""
        findings = work.tallies.findings
        for operand in self._operands:
            work.held.append(kept := operand.kept(tuple(rows.tolist()), columns))
            work.tallies.screen(kept.key, operand.read.field, kept.block, kept.picks)
            if any(findings[kept.key].is_suspect(fill) for fill in operand.fills_met()):
                return True
        return False

    def _compare(
        self,
        summary: Summary,
        samples: list[Array],
        columns: range,
        extremes: list[Extremes],
        work: Workspace,
    ) -> bool:
        """Compare the kept rows. False if a part has values and its sample has none."""
        plan, packing, kept = self._task.plan, self._packing, self._kept[:, : len(columns)]
        for rows, (_, _, valid, _) in zip(samples, extremes, strict=True):
            actual, kept = kept[: len(rows)], kept[len(rows) :]
            if valid and not has_value(actual, packing).any():
                return False
            positions = [rows, np.arange(columns.start, columns.stop)]
            summary.comparison.add(
                compare_at(plan, plan.results[0], work.held, positions, actual, packing)
            )
        return True
