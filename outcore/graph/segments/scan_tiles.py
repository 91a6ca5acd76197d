"""The stages of a scan: two parallel passes, with a small one between them.

The first pass finds the state that each chunk of rows leaves behind. The small pass chains those
into the state that flows into each chunk, and the last one scans every chunk from its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.reductions.op import INT64
from outcore.graph.segments.ids import add_next_row, check_order, check_range
from outcore.kernels.reductions.declared import Reduction
from outcore.kernels.reductions.wrapping import CheckedProduct
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@dataclass(frozen=True)
class ScanSettings:
    """What the stages of one scan have in common."""

    op: str
    arithmetic: Reduction | CheckedProduct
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
class _SortedPass(_ScanStage):
    """A stage whose tasks each read one chunk of the data."""

    operand: Node
    ids: Node

    def _find_chunk(self, coord: Coord) -> Region:
        return self.scan.chunks.region((coord[0], *coord[len(coord) + 1 - self.operand.ndim :]))

    def reads(self, coord: Coord) -> list[Read]:
        region = self._find_chunk(coord)
        return [Read(self.ids, (add_next_row(self.ids, region[0]),)), Read(self.operand, region)]

    def work(self, coord: Coord) -> Work:
        return Work(volume(self._find_chunk(coord)), cost.SIMPLE)

    def _take_chunk(self, coord: Coord, reader: Reader) -> tuple[np.ndarray, np.ndarray]:
        """Take the data and the checked ids from the start of a tile's stream."""
        rows, ids = self.scan.chunks.span(0, coord[0]), next(reader)
        check_order(self.scan.op, ids, add_next_row(self.ids, rows))
        check_range(self.scan.op, int(ids[0]), 0, 1)
        return next(reader).reshape(len(rows), -1), ids[: len(rows)]

    def working_bytes(self) -> int:
        tile, arithmetic = whole(self.scan.chunks.tile), self.scan.arithmetic
        planes, dtype = arithmetic.state_type(self.scan.dtype)
        copies = 2 if isinstance(arithmetic, CheckedProduct) else 1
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

    def reads(self, coord: Coord) -> list[Read]:
        spans = [self.scan.chunks.span(0, chunk) for chunk in self.layout.grid.span(0, coord[0])]
        return [Read(self.ids, (end,)) for span in spans for end in (span[:1], span[-1:])]

    def working_bytes(self) -> int:
        return footprint(self.ids, whole(self.scan.chunks.tile[:1])) + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        out[...] = np.reshape([int(end[0]) for end in reader], out.shape)
        return out


@node
class ChunkTails(_SortedPass):
    """The state of the last segment that the scan visits in each chunk."""

    def __post_init__(self) -> None:
        self.name = f"{self.scan.op}_tails"
        self.set_layout(self.scan.lay_out_states(1))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        scan = self.scan
        data, ids = self._take_chunk(coord, reader)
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

    def reads(self, coord: Coord) -> list[Read]:
        return [
            Read(self.ends, whole(self.ends.shape)),
            Read(self.tails, self.layout.grid.region(coord)),
        ]

    def working_bytes(self) -> int:
        return 2 * self.tile_bytes + 8 * self.ends.size * INT64.itemsize

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        order, arithmetic = slice(None, None, -1 if self.scan.reverse else 1), self.scan.arithmetic
        ends, tails = next(reader)[order, order].tolist(), next(reader)[order]
        empty = arithmetic.start(out.shape[2:], self.scan.dtype)
        running, open_id = empty, None
        for carry, tail, (first, last) in zip(out[order], tails, ends, strict=True):
            carry[...] = running if first == open_id else empty
            running, open_id = np.array(carry if first == last else empty), last
            arithmetic.merge(running, tail)
        return out


@node
class ScanTiles(_SortedPass):
    """The result. There are no `carries` if one chunk holds all the rows."""

    carries: Carries | None
    exclusive: bool

    def __post_init__(self) -> None:
        self.name = self.scan.op
        self.set_layout(Layout(self.scan.chunks, self.scan.dtype))

    def reads(self, coord: Coord) -> list[Read]:
        if self.carries is None:
            return super().reads(coord)
        _, *rest = self.carries.layout.grid.region((0, 0, *coord[1:]))
        return [*super().reads(coord), Read(self.carries, (range(coord[0], coord[0] + 1), *rest))]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        scan, (data, ids) = self.scan, self._take_chunk(coord, reader)
        carry = next(reader).reshape(-1, data.shape[1]) if self.carries else None
        states = scan.arithmetic.scan(
            data, ids, carry, reverse=scan.reverse, exclusive=self.exclusive
        )
        scan.arithmetic.finish(states.reshape(-1, *out.shape), out)
        return out
