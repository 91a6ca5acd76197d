"""The stages of a scan: two parallel passes, with a small one between them.

The first pass finds the state that each chunk of rows leaves behind. The small pass chains those
into the state that flows into each chunk, and the last one scans every chunk from its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, volume, whole
from outcore.graph.array.reduce import INT64
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.segments.ids import add_next_row, check_range, read_sorted
from outcore.kernels.reductions.declared import Reduction
from outcore.kernels.reductions.wrapping import WrapCheck
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@dataclass(frozen=True)
class ScanSettings:
    """What the stages of one scan have in common."""

    op: str
    arithmetic: Reduction | WrapCheck
    dtype: np.dtype
    reverse: bool
    chunks: Grid

    def lay_out_states(self, chunks_per_tile: int) -> Layout:
        """Return the layout of one state for each chunk of rows."""
        planes, dtype = self.arithmetic.state_type(self.dtype)
        shape = (self.chunks.counts[0], planes, *self.chunks.shape[1:])
        tile = (chunks_per_tile, planes, *self.chunks.tile[1:])
        return Layout(Grid.regular(shape, tile), dtype, slab=(1, *tile[1:]))


@node
class _ScanStage(Stage):
    scan: ScanSettings
    exhaustive = compiled = True


@node
class _ChunkPass(_ScanStage):
    """A stage whose tasks each read one chunk of the data."""

    operand: Node
    ids: Node

    def _describe_work(self, region: Region) -> Work:
        reads = [Read(self.operand, region), Read(self.ids, (add_next_row(self.ids, region[0]),))]
        return Work(volume(region), reads, cost.SIMPLE)

    def _read_chunk(self, region: Region, reader: Reader) -> tuple[np.ndarray, np.ndarray]:
        ids = read_sorted(self.scan.op, reader, self.ids, region[0])
        check_range(self.scan.op, int(ids[0]), 0, 1)
        return reader.read(self.operand, region).reshape(len(ids), -1), ids

    def working_bytes(self) -> int:
        tile, arithmetic = whole(self.scan.chunks.tile), self.scan.arithmetic
        planes, dtype = arithmetic.state_type(self.scan.dtype)
        copies = 2 if isinstance(arithmetic, WrapCheck) else 1
        states = volume(tile) * copies * (planes + 1) * dtype.itemsize
        reading = footprint(self.operand, tile) + footprint(self.ids, tile[:1])
        return reading + states + self.tile_bytes


@node
class ChunkEnds(_ScanStage):
    """The first and the last id of each chunk."""

    ids: Node

    def __post_init__(self) -> None:
        self.name = f"{self.scan.op}_ends"
        self.set_layout(Layout(Grid.regular((self.scan.chunks.counts[0], 2), (256, 2)), INT64))

    def _list_places(self, coord: Coord) -> list[Region]:
        spans = [self.scan.chunks.span(0, chunk) for chunk in self.layout.grid.span(0, coord[0])]
        return [(end,) for span in spans for end in (span[:1], span[-1:])]

    def work(self, coord: Coord) -> Work:
        return Work(0, [Read(self.ids, place) for place in self._list_places(coord)])

    def working_bytes(self) -> int:
        return footprint(self.ids, whole(self.scan.chunks.tile[:1])) + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        ends = [int(reader.read(self.ids, place)[0]) for place in self._list_places(coord)]
        out[...] = np.reshape(ends, out.shape)
        return out


@node
class ChunkTails(_ChunkPass):
    """The state of the last segment that the scan visits in each chunk."""

    def __post_init__(self) -> None:
        self.name = f"{self.scan.op}_tails"
        self.set_layout(self.scan.lay_out_states(1))

    def work(self, coord: Coord) -> Work:
        return self._describe_work(self.scan.chunks.region((coord[0], *coord[2:])))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        scan = self.scan
        data, ids = self._read_chunk(scan.chunks.region((coord[0], *coord[2:])), reader)
        state = scan.arithmetic.start((1, data.shape[1]), data.dtype)
        scan.arithmetic.absorb_rows(state, data, ids, int(ids[0 if scan.reverse else -1]))
        out[...] = state.reshape(out.shape)
        return out


@node
class Carries(_ScanStage):
    """The state that flows into the first segment that the scan visits in each chunk."""

    ends: ChunkEnds
    tails: ChunkTails

    def __post_init__(self) -> None:
        self.name = f"{self.scan.op}_carries"
        self.set_layout(self.scan.lay_out_states(self.scan.chunks.counts[0]))

    def work(self, coord: Coord) -> Work:
        tails = Read(self.tails, self.layout.grid.region(coord))
        return Work(0, [Read(self.ends, whole(self.ends.shape)), tails])

    def working_bytes(self) -> int:
        return 2 * self.tile_bytes + 8 * self.ends.size * INT64.itemsize

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        order, arithmetic = slice(None, None, -1 if self.scan.reverse else 1), self.scan.arithmetic
        ends = reader.read(self.ends, whole(self.ends.shape))[order, order].tolist()
        tails = reader.read(self.tails, self.layout.grid.region(coord))[order]
        empty = arithmetic.start(out.shape[2:], self.scan.dtype)
        running, open_id = empty, None
        for carry, tail, (first, last) in zip(out[order], tails, ends, strict=True):
            carry[...] = running if first == open_id else empty
            running, open_id = np.array(carry if first == last else empty), last
            arithmetic.merge(running, tail)
        return out


@node
class ScanTiles(_ChunkPass):
    """The result. There are no `carries` if one chunk holds all the rows."""

    carries: Carries | None
    exclusive: bool

    def __post_init__(self) -> None:
        self.name = self.scan.op
        self.set_layout(Layout(self.scan.chunks, self.scan.dtype))

    def _locate_carry(self, coord: Coord) -> Region:
        planes, _ = self.scan.arithmetic.state_type(self.dtype)
        return (range(coord[0], coord[0] + 1), range(planes), *self.scan.chunks.region(coord)[1:])

    def work(self, coord: Coord) -> Work:
        work = self._describe_work(self.scan.chunks.region(coord))
        carried = [Read(self.carries, self._locate_carry(coord))] if self.carries else []
        return work._replace(reads=[*work.reads, *carried])

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        scan, carry = self.scan, None
        data, ids = self._read_chunk(scan.chunks.region(coord), reader)
        if self.carries:
            carry = reader.read(self.carries, self._locate_carry(coord)).reshape(-1, data.shape[1])
        states = scan.arithmetic.scan(
            data, ids, carry, reverse=scan.reverse, exclusive=self.exclusive
        )
        scan.arithmetic.finish(states.reshape(-1, *out.shape), out)
        return out
