"""A scan over unsorted ids that are few enough for one task to hold the state of every segment.

The first pass reduces each chunk of rows. A small pass chains those tables into the table that
flows into each chunk, and the last one scans every chunk from its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, Grid, Region, Shape, index, split, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads, Slabs
from outcore.graph.segments.ids import check_unsorted
from outcore.kernels.reductions.declared import Reduction
from outcore.kernels.reductions.wrapping import CheckedProduct
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# The states of this many elements stay in the cache until they are rounded.
_BLOCK_ELEMENTS = 15_000
_PIECE_ELEMENTS = 2**18


@dataclass(frozen=True)
class UnsortedScanRule:
    """What a scan over unsorted ids computes."""

    op: str
    arithmetic: Reduction | CheckedProduct
    dtype: np.dtype
    segments: int
    reverse: bool
    exclusive: bool

    @property
    def order(self) -> slice:
        """The slice that puts rows into the order in which they are visited."""
        return slice(None, None, -1 if self.reverse else 1)

    @property
    def dropped(self) -> float:
        """The result for a row whose id is negative."""
        return 0 if self.dtype.kind in "iu" else np.nan

    def count_state_bytes(self, elements: int) -> int:
        """Return the size of the states of so many elements."""
        planes, dtype = self.arithmetic.state_type(self.dtype)
        return planes * dtype.itemsize * elements

    def count_advance_bytes(self, rows: int, width: int) -> int:
        """Return what `advance` allocates."""
        elements = min(rows * width, max(width, _BLOCK_ELEMENTS))
        return 2 * self.count_state_bytes(elements) + 80 * elements

    def advance(self, table: np.ndarray, data: np.ndarray, ids: Any, out: np.ndarray) -> None:
        """Scan the matrix `data` into `out`, from the states in `table`, and update those."""
        data, ids, out = data[self.order], ids[self.order], out[self.order]
        if data.size > _BLOCK_ELEMENTS:  # Faulting in each block's temporaries would be slow.
            buffers.keep_heap(32 * _BLOCK_ELEMENTS)
        for rows in split(range(len(ids)), max(1, _BLOCK_ELEMENTS // data.shape[1])):
            part = index((rows,))
            states = self.arithmetic.scan_unsorted(table, data[part], ids[part], self.exclusive)
            self.arithmetic.finish(states.reshape(-1, *out[part].shape), out[part])


@node
class _UnsortedPass(Stage):
    """A stage whose tasks each stream one chunk of the data past a table of states."""

    rule: UnsortedScanRule
    operand: Node
    ids: Node
    chunks: Grid
    exhaustive = compiled = True

    @property
    def _step(self) -> int:
        rows = self.chunks.tile[0]
        wanted = min(_PIECE_ELEMENTS // math.prod(self.chunks.tile[1:]), rows // 4)
        return min(rows, max(1 << max(1, wanted).bit_length() - 1, self.operand.grain[0]))

    def _find_chunk(self, coord: Coord) -> Region:
        return self.chunks.region((coord[0], *coord[len(coord) + 1 - self.operand.ndim :]))

    def _declare_chunk(self, coord: Coord, order: slice) -> Slabs:
        rows, *rest = self._find_chunk(coord)

        def list_reads(span: range) -> list[Read]:
            return [Read(self.ids, (span,)), Read(self.operand, (span, *rest))]

        return Slabs(list_reads, rows, lambda span: split(span, self._step)[order])

    def work(self, coord: Coord) -> Work:
        return Work(volume(self._find_chunk(coord)), 4 * cost.SIMPLE)

    def _stream(self, reader: Reader) -> Iterator[tuple[Any, ...]]:
        for (rows,) in reader.regions():
            ids = check_unsorted(self.rule.op, next(reader), self.rule.segments)
            yield rows, ids, next(reader).reshape(len(rows), -1)

    def working_bytes(self) -> int:
        piece: Shape = (self._step, *self.chunks.tile[1:])
        width = math.prod(piece[1:])
        reading = joint_footprint((self.operand, whole(piece)), (self.ids, whole(piece[:1])))
        held = (self.dtype.itemsize + 16) * math.prod(piece)
        tables = 2 * self.rule.count_state_bytes(self.rule.segments * width)
        return reading + held + tables + self.rule.count_advance_bytes(piece[0], width)


@node
class ChunkTables(_UnsortedPass):
    """The state of each segment's rows in each chunk, as (chunk, plane, segment, *columns)."""

    def __post_init__(self) -> None:
        self.name, self.op_name = f"{self.rule.op}_totals", self.rule.op
        planes, dtype = self.rule.arithmetic.state_type(self.rule.dtype)
        table = planes, self.rule.segments
        shape = (self.chunks.counts[0], *table, *self.chunks.shape[1:])
        self.set_layout(Layout(Grid.regular(shape, (1, *table, *self.chunks.tile[1:])), dtype))

    def reads(self, coord: Coord) -> Reads:
        return [self._declare_chunk(coord, slice(None))]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region, arithmetic = self._find_chunk(coord), self.rule.arithmetic
        table = arithmetic.start((self.rule.segments, volume(region[1:])), self.rule.dtype)
        for _, ids, data in self._stream(reader):
            arithmetic.absorb_rows(table, data, ids, 0)
        out[...] = table.reshape(out.shape)
        return out


@node
class CarriedTables(Stage):
    """The states that flow into each chunk. A tile adds one chunk's totals to the tile before."""

    rule: UnsortedScanRule
    totals: ChunkTables
    slowness = cost.SIMPLE
    exhaustive = compiled = True

    def __post_init__(self) -> None:
        self.name, self.op_name = f"{self.rule.op}_carries", self.rule.op
        self.set_layout(self.totals.layout)
        self.tiles_per_task = max(1, min(16, self.shape[0] // 8))

    def tiles(self) -> list[Coord]:
        return list(self.layout.tiles())[self.rule.order]

    def reads(self, coord: Coord) -> Reads:
        if (before := coord[0] + (1 if self.rule.reverse else -1)) in range(self.shape[0]):
            region = self.layout.grid.region((before, *coord[1:]))
            yield from (Read(self, region), Read(self.totals, region))

    def working_bytes(self) -> int:
        return 2 * self.tile_bytes + min(2**22, 8 * self.tile_bytes)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        out[0] = self.rule.arithmetic.start(out.shape[2:], self.rule.dtype)
        for _ in reader.regions():
            self.rule.arithmetic.merge(out[0], next(reader)[0])
        return out


@node
class TableScanTiles(_UnsortedPass):
    """The result. There are no `carries` if one chunk holds all the rows."""

    carries: CarriedTables | None

    def __post_init__(self) -> None:
        self.name = self.rule.op
        self.set_layout(Layout(self.chunks, self.rule.dtype))

    def reads(self, coord: Coord) -> Reads:
        if self.carries:
            yield Read(self.carries, self.carries.layout.grid.region((coord[0], 0, 0, *coord[1:])))
        yield self._declare_chunk(coord, self.rule.order)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, region = self.rule, self.chunks.region(coord)
        table = rule.arithmetic.start((rule.segments, volume(region[1:])), rule.dtype)
        if self.carries:
            table[...] = next(reader).reshape(table.shape)
        for rows, ids, data in self._stream(reader):
            part = out[index((rows,), region[:1])]
            rule.advance(table, data, ids, part)
            if ids.min() < 0:
                part[ids < 0] = rule.dropped
        return out


def list_table_stages(rule: UnsortedScanRule, x: Node, ids: Node, chunks: Grid) -> list[Stage]:
    """Return the stages of a scan in these chunks. The last is the result."""
    if chunks.counts[0] == 1:
        return [TableScanTiles(rule, x, ids, chunks, None)]
    totals = ChunkTables(rule, x, ids, chunks)
    carries = CarriedTables(rule, totals)
    return [totals, carries, TableScanTiles(rule, x, ids, chunks, carries)]
