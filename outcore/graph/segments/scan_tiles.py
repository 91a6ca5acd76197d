"""The stages of a scan whose table of states fits one task: two passes, and a small one between.

The first pass reduces each chunk of rows to a table. The small pass chains those into the table
that flows out of each chunk, and the last one scans every chunk from that of the chunk before.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, index, split, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, joint_footprint
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads, Slabs
from outcore.graph.reductions.op import INT64
from outcore.graph.segments.ids import add_next_row
from outcore.graph.segments.scan_rules import ScanRule
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_PIECE_ELEMENTS = 2**18


@node
class _ScanStage(Stage):
    rule: ScanRule
    chunks: Grid
    exhaustive = compiled = True

    def _lay_out_tables(self, name: str, per_tile: int) -> None:
        """Make this a stage of one table for each chunk, as (chunk, plane, segment, *columns)."""
        self.name, self.op_name = f"{self.rule.op}_{name}", self.rule.op
        planes, dtype = self.rule.arithmetic.state_type(self.rule.dtype)
        shape = (self.chunks.counts[0], planes, self.rule.segments, *self.chunks.shape[1:])
        tile = (per_tile, *shape[1:3], *self.chunks.tile[1:])
        slab = (1, *tile[1:]) if per_tile > 1 else None
        self.set_layout(Layout(Grid.regular(shape, tile), dtype, slab=slab))

    def _declare_inflow(self, carries: Node, chunk: int, columns: Region) -> list[Read]:
        """Declare the read of the table that flows into `chunk`, unless that is visited first."""
        before = chunk + (1 if self.rule.reverse else -1)
        region = (range(before, before + 1), *whole(carries.shape[1:3]), *columns)
        return [Read(carries, region)] if 0 <= before < self.chunks.counts[0] else []


@node
class _ScanPass(_ScanStage):
    """A stage whose tasks each stream one chunk of the data past a table."""

    operand: Node
    ids: Node

    @property
    def _step(self) -> int:
        rows = self.chunks.tile[0]
        wanted = min(_PIECE_ELEMENTS // math.prod(self.chunks.tile[1:]), rows // 4)
        wanted = max(1 << max(1, wanted).bit_length() - 1, self.operand.grain[0])
        return rows if self.rule.is_sorted else min(rows, wanted)

    def _find_chunk(self, coord: Coord) -> Region:
        return self.chunks.region((coord[0], *coord[len(coord) + 1 - self.operand.ndim :]))

    def _declare_chunk(self, coord: Coord, order: slice) -> Slabs:
        rows, *rest = self._find_chunk(coord)

        def list_reads(span: range) -> list[Read]:
            checked = add_next_row(self.ids, span) if self.rule.is_sorted else span
            return [Read(self.ids, (checked,)), Read(self.operand, (span, *rest))]

        return Slabs(list_reads, rows, lambda span: split(span, self._step)[order])

    def work(self, coord: Coord) -> Work:
        return Work(
            volume(self._find_chunk(coord)), cost.SIMPLE * (1 if self.rule.is_sorted else 4)
        )

    def _stream(self, reader: Reader) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
        """Yield some rows with their data, as a matrix, and their checked ids."""
        for (rows,) in reader.regions():
            self.rule.check(ids := next(reader), rows)
            data = next(reader)
            yield rows[: len(data)], data.reshape(len(data), -1), ids[: len(data)]

    def working_bytes(self) -> int:
        piece, rule = (self._step, *self.chunks.tile[1:]), self.rule
        width = math.prod(piece[1:])
        reading = joint_footprint((self.operand, whole(piece)), (self.ids, whole(piece[:1])))
        held = (self.dtype.itemsize + (0 if rule.is_sorted else 16)) * math.prod(piece)
        tables = 2 * rule.count_state_bytes(rule.segments * width)
        return reading + held + tables + rule.count_advance_bytes(piece[0], width)


@node
class ChunkTotals(_ScanPass):
    """The table of each chunk's own rows."""

    def __post_init__(self) -> None:
        self._lay_out_tables("totals", 1)

    def reads(self, coord: Coord) -> Reads:
        return [self._declare_chunk(coord, slice(None))]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, width = self.rule, math.prod(out.shape[3:])
        table = rule.arithmetic.start((rule.segments, width), rule.dtype)
        for _, data, ids in self._stream(reader):
            rule.absorb(table, data, ids)
        out[...] = table.reshape(out.shape)
        return out


@node
class ChunkEnds(_ScanStage):
    """The first and the last of each chunk's sorted ids."""

    ids: Node

    def __post_init__(self) -> None:
        self.name, self.op_name = f"{self.rule.op}_ends", self.rule.op
        self.set_layout(Layout(Grid.regular((self.chunks.counts[0], 2), (256, 2)), INT64))

    def reads(self, coord: Coord) -> Reads:
        spans = [self.chunks.span(0, chunk) for chunk in self.layout.grid.span(0, coord[0])]
        return [Read(self.ids, (end,)) for span in spans for end in (span[:1], span[-1:])]

    def working_bytes(self) -> int:
        return footprint(self.ids, whole(self.chunks.tile[:1])) + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        out[...] = np.reshape([int(end[0]) for end in reader], out.shape)
        return out


@node
class Carries(_ScanStage):
    """The table that flows out of each chunk. With sorted ids those are small, and share a tile."""

    totals: Node
    ends: Node | None
    slowness = cost.SIMPLE

    def __post_init__(self) -> None:
        self._lay_out_tables("carries", self.chunks.counts[0] if self.ends else 1)
        self.tiles_per_task = max(1, min(16, self.layout.grid.counts[0] // 8))

    def tiles(self) -> list[Coord]:
        return list(self.layout.tiles())[self.rule.order]

    def reads(self, coord: Coord) -> Reads:
        yield Read(self.totals, region := self.layout.grid.region(coord))
        if self.ends:
            yield Read(self.ends, whole(self.ends.shape))
        else:
            yield from self._declare_inflow(self, coord[0], region[3:])

    def working_bytes(self) -> int:
        merging = min(2**22, 8 * self.tile_bytes // self.layout.grid.tile[0])
        return 2 * self.tile_bytes + merging + 128 * self.layout.grid.tile[0]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        order, arithmetic = self.rule.order, self.rule.arithmetic
        totals, empty = next(reader), arithmetic.start((1,) * (out.ndim - 2), self.rule.dtype)
        # A sorted segment's state passes through a chunk, and on into the next, while its id lasts.
        ends = next(reader)[order, order].ravel() if self.ends else np.zeros(2)
        lasts = (np.diff(ends, append=ends[-1]) == 0).reshape(-1, 2)
        (before,) = next(reader, [empty])
        for carry, total, (through, onward) in zip(out[order], totals[order], lasts, strict=True):
            carry[...] = before if through else empty
            arithmetic.merge(before := carry, total)
            if not onward:
                carry[...] = empty
        return out


@node
class ScanTiles(_ScanPass):
    """The result. There are no `carries` if one chunk holds all the rows."""

    carries: Node | None

    def __post_init__(self) -> None:
        self.name = self.rule.op
        self.set_layout(Layout(self.chunks, self.rule.dtype))

    def _declare_carry(self, coord: Coord) -> list[Read]:
        columns = self.chunks.region(coord)[1:]
        return self._declare_inflow(self.carries, coord[0], columns) if self.carries else []

    def reads(self, coord: Coord) -> Reads:
        return [*self._declare_carry(coord), self._declare_chunk(coord, self.rule.order)]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, region = self.rule, self.chunks.region(coord)
        table = rule.arithmetic.start((rule.segments, volume(region[1:])), rule.dtype)
        if self._declare_carry(coord):
            table[...] = next(reader).reshape(table.shape)
        for rows, data, ids in self._stream(reader):
            rule.advance(table, data, ids, out[index((rows,), region[:1])])
        return out


def list_scan_stages(rule: ScanRule, x: Node, ids: Node, chunks: Grid) -> list[Stage]:
    """Return the stages of a scan in these chunks. The last is the result."""
    if chunks.counts[0] == 1:
        return [ScanTiles(rule, chunks, x, ids, None)]
    totals = ChunkTotals(rule, chunks, x, ids)
    ends = ChunkEnds(rule, chunks, ids) if rule.is_sorted else None
    carries = Carries(rule, chunks, totals, ends)
    return [*filter(None, [ends]), totals, carries, ScanTiles(rule, chunks, x, ids, carries)]
