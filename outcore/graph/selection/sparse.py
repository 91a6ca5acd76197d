"""Stages that take rows of a sparse matrix: in one pass if they are sorted, or else in two."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, balanced_starts
from outcore.base.regions import Coord, Grid, Region
from outcore.base.units import KiB
from outcore.graph.array.elementwise import STORED, elementwise
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, tile_footprint
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.exchange.pieces import number_buckets
from outcore.graph.reductions.op import FLOAT64, Reduce
from outcore.graph.selection.vectors import is_sorted, supply
from outcore.graph.selection.view import view_sparse
from outcore.kernels.reductions.declared import SUM
from outcore.kernels.selection import take_sparse
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import assemble, index_dtype


@node
class PickSparseTiles(Stage):
    """Of each tile of the operand, a task reads the span that holds the rows which it wants."""

    operand: Node
    indices: Node
    layout: Layout
    # For each tile, this has the lowest index, the highest, and the share that is read.
    reaches: tuple[tuple[int, int, float], ...]
    name = "take"
    estimated = True

    def __post_init__(self) -> None:
        self.set_layout(self.layout)

    def reads(self, coord: Coord) -> Reads:
        (rows, columns), (low, high, share) = self.layout.grid.region(coord), self.reaches[coord[0]]
        yield Read(self.indices, (rows,))
        yield Bound(self.operand, (range(low, high + 1), columns), share)

    def work(self, coord: Coord) -> Work:
        assert self.pattern is not None
        return Work(self.pattern.count(coord), 10 * cost.SIMPLE)

    def working_bytes(self) -> int:
        assert self.operand.pattern is not None
        rows = range(self.layout.grid.tile[0])
        # Parts that lie side by side are joined through their coordinates.
        copies = 2 if self.operand.pattern.grid.counts[1] == 1 else 5
        sorting = footprint(self.indices, (rows,)) + 48 * len(rows)
        return copies * self.tile_bytes + tile_footprint(self.operand, 2) + sorting

    def _list_parts(self, ordered: np.ndarray) -> Iterator[tuple[range, Region]]:
        """Yield each block to read, after the positions of the sorted indices that it holds."""
        pattern = self.operand.pattern
        assert pattern is not None
        for tile, (start, stop) in enumerate(pairwise(ordered.searchsorted(pattern.grid.edges(0)))):
            for column in pattern.row(tile) if start < stop else ():
                rows = range(ordered[start], ordered[stop - 1] + 1)
                yield range(start, stop), (rows, pattern.grid.span(1, column))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rows, columns = self.layout.grid.region(coord)
        order = np.argsort(indices := next(reader))
        ordered, parts = indices[order], []
        blocks = reader.stream(Read(self.operand, at) for _, at in self._list_parts(ordered))
        for positions, region in self._list_parts(ordered):
            wanted = ordered[positions.start : positions.stop] - region[0].start
            parts.append(((positions, region[1]), take_sparse(next(blocks).tocsr(), wanted, 0)))
        block, parts = assemble((range(len(rows)), columns), parts, self.dtype), []
        return take_sparse(block, np.argsort(order), 0)


def pick_sparse_rows(planner: Planner, x: Node, indices: np.ndarray) -> Node:
    """Return the stage that takes the rows `indices`. Planning it counts their entries."""

    def count() -> Arrays:
        # A view of the rows in order reads only the tiles that hold any of them.
        distinct, places = np.unique(indices, return_inverse=True)
        view = view_sparse(planner, x, distinct, 0)
        totals = Reduce(elementwise(STORED, view or x), SUM, (1,), FLOAT64).lower(planner)
        found = planner.probe(totals)[places if view else indices, 0]
        return {"lengths": found.astype(index_dtype(x.shape[1] + 1))}

    planner.check_room("take", 72 * len(indices))
    lengths = planner.analysis("lengths", count)["lengths"]
    starts = _cut_rows(planner, lengths, planner.sparse_entries)
    if is_sorted(indices) or len(starts) <= 2:
        return _pick(planner, x, indices, lengths, starts)
    # Each tile of the result reads a piece of every bucket, so those are as large as can be.
    # A bucket is a plain tile, whose offsets say where its pieces are.
    order = np.argsort(indices, kind="stable")
    firsts = _cut_rows(planner, lengths[order], max(planner.sparse_entries, planner.memory // 160))
    order = np.argsort(number_buckets(order, np.append(firsts, len(order))), kind="stable")
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    piece_bytes = int(lengths.sum()) * x.dtype.itemsize // (len(firsts) * len(starts))
    buckets = _pick(planner, x, indices[order], lengths[order], firsts, max(KiB, piece_bytes // 16))
    return _pick(planner, buckets, places, lengths, starts)


def _cut_rows(planner: Planner, lengths: np.ndarray, most: int) -> tuple[int, ...]:
    cumulative = np.concatenate([[0], lengths.cumsum()])
    return balanced_starts(cumulative, most, planner.cap(min(most, MAX_SPARSE_EDGE)))


def _pick(
    planner: Planner,
    x: Node,
    indices: np.ndarray,
    lengths: np.ndarray,
    starts: tuple[int, ...],
    slab_bytes: int = 0,
) -> Stage:
    assert x.pattern is not None
    grid, edges = Grid((len(indices), x.shape[1]), (starts, (0,))), x.pattern.grid.edges(0)
    pattern = Pattern.of(grid, np.add.reduceat(lengths, starts, dtype=np.int64)[:, None])
    reaches = []
    for part in map(np.sort, np.split(indices, starts[1:])):
        cuts = np.unique(part.searchsorted(edges))
        low, high, read = int(part[0]), int(part[-1]), part[cuts[1:] - 1] - part[cuts[:-1]] + 1
        reaches.append((low, high, int(read.sum()) / (high + 1 - low)))
    layout = Layout(grid, x.dtype, True, pattern, (slab_bytes,) if slab_bytes else None)
    stage = PickSparseTiles(x, supply(planner, indices), layout, tuple(reaches))
    return planner.first_fitting([stage])
