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
from outcore.graph.segments.buckets import read_checked_ids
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
class _ChunkPass(Stage):
    """A stage whose tasks each stream one chunk of the data past a table of states."""

    rule: UnsortedScanRule
    operand: Node
    ids: Node
    chunks: Grid
    exhaustive = compiled = True

    @property
    def op_name(self) -> str:
        return self.rule.op

    @property
    def _step(self) -> int:
        rows = self.chunks.tile[0]
        wanted = min(_PIECE_ELEMENTS // math.prod(self.chunks.tile[1:]), rows // 4)
        return min(rows, max(1 << max(1, wanted).bit_length() - 1, self.operand.grain[0]))

    def _describe_work(self, region: Region, *others: Read) -> Work:
        reads = [Read(self.ids, region[:1]), Read(self.operand, region), *others]
        return Work(volume(region), reads, 4 * cost.SIMPLE)

    def _stream(self, region: Region, reader: Reader, order: slice) -> Iterator[tuple[Any, ...]]:
        for rows in list(split(region[0], self._step))[order]:
            ids = read_checked_ids(self.rule.op, reader, self.ids, rows, self.rule.segments)
            yield rows, ids, reader.read(self.operand, (rows, *region[1:])).reshape(len(rows), -1)

    def working_bytes(self) -> int:
        piece: Shape = (self._step, *self.chunks.tile[1:])
        width = math.prod(piece[1:])
        reading = joint_footprint((self.operand, whole(piece)), (self.ids, whole(piece[:1])))
        held = (self.dtype.itemsize + 16) * math.prod(piece)
        tables = 2 * self.rule.count_state_bytes(self.rule.segments * width)
        return reading + held + tables + self.rule.count_advance_bytes(piece[0], width)


@node
class ChunkTables(_ChunkPass):
    """The state of each segment's rows in each chunk, as (chunk, plane, segment, *columns)."""

    def __post_init__(self) -> None:
        self.name = f"{self.rule.op}_totals"
        planes, dtype = self.rule.arithmetic.state_type(self.rule.dtype)
        table = planes, self.rule.segments
        shape = (self.chunks.counts[0], *table, *self.chunks.shape[1:])
        self.set_layout(Layout(Grid.regular(shape, (1, *table, *self.chunks.tile[1:])), dtype))

    def work(self, coord: Coord) -> Work:
        return self._describe_work(self.chunks.region((coord[0], *coord[3:])))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region, arithmetic = self.chunks.region((coord[0], *coord[3:])), self.rule.arithmetic
        table = arithmetic.start((self.rule.segments, volume(region[1:])), self.rule.dtype)
        for _, ids, data in self._stream(region, reader, slice(None)):
            arithmetic.absorb_rows(table, data, ids, 0)
        out[...] = table.reshape(out.shape)
        return out


@node
class CarriedTables(Stage):
    """The states that flow into each chunk. A tile adds one chunk's totals to the tile before."""

    rule: UnsortedScanRule
    totals: ChunkTables
    exhaustive = compiled = True

    def __post_init__(self) -> None:
        self.name = f"{self.rule.op}_carries"
        self.set_layout(self.totals.layout)
        self.tiles_per_task = max(1, min(16, self.shape[0] // 8))

    @property
    def op_name(self) -> str:
        return self.rule.op

    @property
    def peers(self) -> list[Stage]:
        return [self]

    def tiles(self) -> list[Coord]:
        return list(self.layout.tiles())[self.rule.order]

    def work(self, coord: Coord) -> Work:
        before = coord[0] + (1 if self.rule.reverse else -1)
        if before not in range(self.shape[0]):
            return Work(0, [])
        region = self.layout.grid.region((before, *coord[1:]))
        return Work(volume(region), [Read(self, region), Read(self.totals, region)], cost.SIMPLE)

    def working_bytes(self) -> int:
        return 2 * self.tile_bytes + min(2**22, 8 * self.tile_bytes)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        out[0] = self.rule.arithmetic.start(out.shape[2:], self.rule.dtype)
        for target, region, _ in self.work(coord).reads:
            self.rule.arithmetic.merge(out[0], reader.read(target, region)[0])
        return out


@node
class TableScanTiles(_ChunkPass):
    """The result. There are no `carries` if one chunk holds all the rows."""

    carries: CarriedTables | None

    def __post_init__(self) -> None:
        self.name = self.rule.op
        self.set_layout(Layout(self.chunks, self.rule.dtype))

    def _list_carried(self, coord: Coord) -> list[Read]:
        if self.carries is None:
            return []
        return [Read(self.carries, self.carries.layout.grid.region((coord[0], 0, 0, *coord[1:])))]

    def work(self, coord: Coord) -> Work:
        return self._describe_work(self.chunks.region(coord), *self._list_carried(coord))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, region = self.rule, self.chunks.region(coord)
        table = rule.arithmetic.start((rule.segments, volume(region[1:])), rule.dtype)
        for target, carried, _ in self._list_carried(coord):
            table[...] = reader.read(target, carried).reshape(table.shape)
        for rows, ids, data in self._stream(region, reader, rule.order):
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
