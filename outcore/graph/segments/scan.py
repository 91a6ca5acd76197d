"""Running sums and products within segments, in two parallel passes with a small one between.

The first pass finds the state that each chunk of rows leaves behind. The small pass chains those
into the state that flows into each chunk, and the last one scans every chunk from its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, Shape, volume, whole
from outcore.graph.array.elementwise import cast, conjugate, ufunc, where
from outcore.graph.array.reduce import INT64, widest
from outcore.graph.array.views import dense
from outcore.graph.core import cost
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader, footprint
from outcore.graph.segments.ids import check_range, one_id_a_row, read_sorted, with_next_row
from outcore.kernels.reductions.declared import PROD, SUM, Reduction
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class Scan(Node):
    operand: Node
    ids: Node
    reduction: Reduction
    reverse: bool
    exclusive: bool = False

    def __post_init__(self) -> None:
        self.name = f"segment_cum{self.reduction.name}"
        self.shape, self.dtype = self.operand.shape, self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        for stages in self._candidates(planner):
            if max(stage.peak for stage in stages) <= planner.memory:
                return stages[-1]
        planner.refuse(self.name, max(stage.peak for stage in stages))

    def _candidates(self, planner: Planner) -> Iterator[list[Stage]]:
        elements = planner.streaming_elements(self.size, 16)
        # Chunks of a few rows would leave as much state behind as there is data.
        grain = (min(self.shape[0], 64), *(1,) * (self.ndim - 1))
        for tile in planner.bands(self.shape, elements, grain):
            if tile[0] >= self.shape[0]:
                yield [ScanTiles(self, tile, None)]
            else:
                ends, tails = ChunkEnds(self, tile), ChunkTails(self, tile)
                carries = Carries(self, tile, ends, tails)
                yield [ends, tails, carries, ScanTiles(self, tile, carries)]

    def gradient(self, upstream: Node, position: int) -> Node:
        def scanned(x: Node, reduction: Reduction, reverse: bool, exclusive: bool = False) -> Node:
            return Scan(x, self.ids, reduction, reverse, exclusive)

        if self.reduction is SUM:
            return scanned(upstream, SUM, not self.reverse, self.exclusive)
        # With a segment's first zero read as 1, dividing by an element takes it out of a product.
        x = cast(self.operand, widest(self.dtype))
        is_zero = ufunc(np.equal, x, 0)
        zeros_so_far = scanned(cast(is_zero, INT64), SUM, self.reverse)
        first_zero = ufunc(np.logical_and, is_zero, ufunc(np.equal, zeros_so_far, 1))
        lifted = where(first_zero, 1, x)

        def totals(values: Node) -> Node:
            products = conjugate(scanned(values, PROD, self.reverse, self.exclusive))
            return scanned(
                ufunc(np.multiply, upstream, products), SUM, not self.reverse, self.exclusive
            )

        before = where(
            ufunc(np.equal, zeros_so_far, 0), ufunc(np.divide, totals(x), conjugate(x)), 0
        )
        return where(first_zero, totals(lifted), before)


class _ScanStage(Stage):
    exhaustive = compiled = True

    def __init__(self, scan: Scan, tile: Shape, suffix: str) -> None:
        self.operand, self.ids, self.inputs = scan.operand, scan.ids, scan.inputs
        self.reduction, self.reverse, self.exclusive = scan.reduction, scan.reverse, scan.exclusive
        self.op, self.name = scan.name, scan.name + suffix
        self.chunks = Grid.regular(scan.shape, tile)
        self.planes, self.state_dtype = scan.reduction.state_type(scan.dtype)

    def _states(self, chunks_per_tile: int) -> Layout:
        """The layout of one state for each chunk of rows."""
        shape = (self.chunks.counts[0], self.planes, *self.chunks.shape[1:])
        tile = (chunks_per_tile, self.planes, *self.chunks.tile[1:])
        return Layout(Grid.regular(shape, tile), self.state_dtype, slab=(1, *tile[1:]))

    def _chunk_work(self, region: Region) -> Work:
        ids = with_next_row(self.ids, region[0])
        return Work(
            volume(region), [Read(self.operand, region), Read(self.ids, (ids,))], cost.SIMPLE
        )

    def _chunk(self, region: Region, reader: Reader) -> tuple[np.ndarray, np.ndarray]:
        ids = read_sorted(self.op, reader, self.ids, region[0])
        check_range(self.op, int(ids[0]), 0, 1)
        return reader.read(self.operand, region).reshape(len(ids), -1), ids

    def working_bytes(self) -> int:
        tile = whole(self.chunks.tile)
        states = volume(tile) * (self.planes + 1) * self.state_dtype.itemsize
        return (
            footprint(self.operand, tile) + footprint(self.ids, tile[:1]) + states + self.tile_bytes
        )


class ChunkEnds(_ScanStage):
    """The first and the last id of each chunk."""

    def __init__(self, scan: Scan, tile: Shape) -> None:
        super().__init__(scan, tile, "_ends")
        self.set_layout(Layout(Grid.regular((self.chunks.counts[0], 2), (256, 2)), INT64))

    def _places(self, coord: Coord) -> list[Region]:
        spans = [self.chunks.span(0, chunk) for chunk in self.layout.grid.span(0, coord[0])]
        return [(end,) for span in spans for end in (span[:1], span[-1:])]

    def work(self, coord: Coord) -> Work:
        return Work(0, [Read(self.ids, place) for place in self._places(coord)])

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        ends = [int(reader.read(self.ids, place)[0]) for place in self._places(coord)]
        out[...] = np.reshape(ends, out.shape)
        return out


class ChunkTails(_ScanStage):
    """The state of the last segment that the scan visits in each chunk."""

    def __init__(self, scan: Scan, tile: Shape) -> None:
        super().__init__(scan, tile, "_tails")
        self.set_layout(self._states(1))

    def work(self, coord: Coord) -> Work:
        return self._chunk_work(self.chunks.region((coord[0], *coord[2:])))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        data, ids = self._chunk(self.chunks.region((coord[0], *coord[2:])), reader)
        state = self.reduction.start((1, data.shape[1]), data.dtype)
        self.reduction.absorb_rows(state, data, ids, int(ids[0 if self.reverse else -1]))
        out[...] = state.reshape(out.shape)
        return out


class Carries(_ScanStage):
    """The state that flows into the first segment that the scan visits in each chunk."""

    def __init__(self, scan: Scan, tile: Shape, ends: ChunkEnds, tails: ChunkTails) -> None:
        super().__init__(scan, tile, "_carries")
        self.ends, self.tails, self.inputs = ends, tails, (ends, tails)
        self.set_layout(self._states(self.chunks.counts[0]))

    def work(self, coord: Coord) -> Work:
        tails = Read(self.tails, self.layout.grid.region(coord))
        return Work(0, [Read(self.ends, whole(self.ends.shape)), tails])

    def working_bytes(self) -> int:
        return 2 * self.tile_bytes + 8 * self.ends.size * INT64.itemsize

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        order = slice(None, None, -1 if self.reverse else 1)
        ends = reader.read(self.ends, whole(self.ends.shape))[order, order].tolist()
        tails = reader.read(self.tails, self.layout.grid.region(coord))[order]
        empty = self.reduction.start(out.shape[2:], self.operand.dtype)
        running, open_id = empty, None
        for carry, tail, (first, last) in zip(out[order], tails, ends, strict=True):
            carry[...] = running if first == open_id else empty
            running, open_id = np.array(carry if first == last else empty), last
            self.reduction.merge(running, tail)
        return out


class ScanTiles(_ScanStage):
    def __init__(self, scan: Scan, tile: Shape, carries: Carries | None) -> None:
        super().__init__(scan, tile, "")
        self.carries, self.inputs = carries, (*scan.inputs, *([carries] if carries else []))
        self.set_layout(Layout(self.chunks, scan.dtype))

    def _carry(self, coord: Coord) -> Region:
        return (range(coord[0], coord[0] + 1), range(self.planes), *self.chunks.region(coord)[1:])

    def work(self, coord: Coord) -> Work:
        work = self._chunk_work(self.chunks.region(coord))
        carried = [Read(self.carries, self._carry(coord))] if self.carries else []
        return work._replace(reads=[*work.reads, *carried])

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        data, ids = self._chunk(self.chunks.region(coord), reader)
        carry = None
        if self.carries:
            carry = reader.read(self.carries, self._carry(coord)).reshape(self.planes, -1)
        states = self.reduction.scan(
            data, ids, carry, reverse=self.reverse, exclusive=self.exclusive
        )
        self.reduction.finish(states.reshape(self.planes, *out.shape), out)
        return out


def scan(reduction: Reduction, data: Node, ids: Node, reverse: bool, exclusive: bool) -> Node:
    ids = one_id_a_row(f"segment_cum{reduction.name}", data, ids)
    return Scan(dense(data), ids, reduction, bool(reverse), bool(exclusive))
