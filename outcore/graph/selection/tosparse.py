"""Leaving out the zeros of a dense matrix, which may be far larger than the disk.

Planning counts the non-zeros in small cells, and joins those into tiles of about equal size. The
tasks then read only the pieces of the matrix that hold any. If the non-zeros are few, the count
brings them along, and there is no second pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import HALVES
from outcore.base.errors import InputChangedError, InvalidArgumentError, UnsupportedError
from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, balanced_starts
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    band,
    boxes,
    ceil_div,
    index,
    volume,
    whole,
)
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import where
from outcore.graph.array.views import undo_dense
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.leaves import Constant, hold_in_memory
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Pieces, Reads
from outcore.graph.core.streamed import Streamed
from outcore.graph.core.traffic import read_seconds
from outcore.kernels.selection import compress_rows
from outcore.storage.formats.in_memory.arrays import hold_arrays
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import assemble

# A row of pieces that is too full for a tile is made several times. So many of them may be.
_FULL_SHARE = 0.1
_TASK_SECONDS = 10
# The count keeps the non-zeros of a matrix that has at least so many elements for each.
_KEPT_FROM = 64


@node
class DropZeros(Node):
    """A matrix with its zeros left out, stored ones among them."""

    operand: Node
    name, sparse, reads_once = "tosparse", True, True

    def __post_init__(self) -> None:
        x = self.operand
        if x.ndim != 2:
            raise InvalidArgumentError(
                f"tosparse: the shape is {x.shape}, and a sparse tensor is a matrix; reshape it"
            )
        if x.dtype in HALVES:
            raise UnsupportedError(
                f"tosparse: a sparse tensor cannot be {x.dtype.name}; use astype('float32') first"
            )
        self.shape, self.dtype = x.shape, x.dtype

    def lower(self, planner: Planner) -> Node:
        if (x := undo_dense(self.operand)).sparse:
            return where(x, x, False)
        if not x.size:
            return hold_in_memory(assemble(whole(x.shape), [], x.dtype))
        pieces = planner.bands(x.shape, planner.sparse_entries, x.grain)
        counter = planner.first_fitting(_propose_counter(planner, x, piece) for piece in pieces)
        planner.check_room(self.name, 4 * counter.size)
        # Other tiles round differently, which can move a value across a threshold.
        stages = (y.stage if isinstance(y, Streamed) else y for y in ancestors([x]))
        made = (y for y in stages if isinstance(y, Stage) and y.supplied is None)
        key = counter.piece, counter.height, tuple((y.name, y.layout.grid.tile) for y in made)
        found = planner.analysis(key, lambda: counter.unpack(planner.probe(counter)))
        for array in found.values():
            planner.hold(self.name, array)
        if (counts := found.get("counts")) is None:
            return Constant(hold_arrays(found, x.shape)).lower(planner)
        sizes = (planner.sparse_entries >> halvings for halvings in range(4))
        return planner.first_fitting(_join_cells(planner, counter, counts, n) for n in sizes)

    def gradient(self, upstream: Node, position: int) -> Node:
        return upstream


@node
class CountCells(Stage):
    """A tile is the bytes of one record, for a box of so many `pieces`.

    It has the number of non-zeros in each cell, which is `height` rows of a piece. It also has the
    non-zeros themselves, unless they exceed its `room`.
    """

    operand: Node
    piece: Shape
    height: int
    pieces: Shape
    room: int
    name = "count_nonzero"

    def __post_init__(self) -> None:
        x = self.operand
        self.cells = Grid.regular(x.shape, (self.height, self.piece[1]))
        self.cells_a_piece = ceil_div(self.piece[0], self.height)
        self._boxes = Grid.regular(x.shape, np.multiply(self.pieces, self.piece).tolist())
        cells = self.pieces[0] * self.cells_a_piece, self.pieces[1]
        entries = [("places", np.int64, (2, self.room)), ("values", x.dtype, (self.room,))]
        self._record = np.dtype([("counts", np.int64, cells), *entries], align=True)
        size = self._record.itemsize
        grid = Grid.regular((*self._boxes.counts, size), (1, 1, size))
        self.set_layout(Layout(grid, np.dtype("uint8")))

    def reads(self, coord: Coord) -> Reads:
        return [Pieces(self.operand, self._boxes.region(coord[:2]), self.piece)]

    def work(self, coord: Coord) -> Work:
        return Work(volume(self._boxes.region(coord[:2])), cost.SIMPLE)

    def working_bytes(self) -> int:
        entries = min(self.room, math.prod(self.piece)) * (24 + self.operand.dtype.itemsize)
        return footprint(self.operand, whole(self.piece)) + 2 * math.prod(self.piece) + entries

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        out[...] = total = 0
        record = out.view(self._record).reshape(())
        own = self.cells.touching(self._boxes.region(coord[:2]))
        for piece in reader.regions():
            mask = (block := next(reader)).astype(bool, copy=False)
            tops = range(0, len(mask), self.height)
            counts = [np.count_nonzero(mask[top : top + self.height]) for top in tops]
            record["counts"][index(self.cells.touching(piece), own)] = np.c_[counts]
            kept = slice(total, total := total + int(sum(counts)))
            if any(counts) and total <= self.room:
                places = np.divmod(np.flatnonzero(mask), mask.shape[1])
                record["values"][kept] = block[places]
                for axis, span in enumerate(piece):
                    record["places"][axis, kept] = places[axis] + span.start
            del mask, block
        return out

    def unpack(self, tiles: np.ndarray) -> Arrays:
        """Return the vectors of the sparse matrix if all of it was kept, or else the `counts`."""
        records = np.ascontiguousarray(tiles).view(self._record)[..., 0]
        totals = records["counts"].sum((2, 3))
        if not self.room or totals.max() > self.room:
            counts = np.concatenate(np.concatenate(records["counts"], 1), 1)
            return {"counts": counts[index(whole(self.cells.counts))]}
        kept = np.arange(self.room) < totals[..., np.newaxis]
        places = tuple(records["places"][:, :, axis][kept] for axis in (0, 1))
        matrix = sp.csr_array((records["values"][kept], places), shape=self.operand.shape)
        return {"values": matrix.data, "columns": matrix.indices, "offsets": matrix.indptr}


@node
class NonzeroTiles(Stage):
    """The sparse tiles of `operand`. `is_used` marks those of its pieces that are not all zero."""

    operand: Node
    piece: Shape
    is_used: np.ndarray
    layout: Layout
    name, estimated = DropZeros.name, True

    def __post_init__(self) -> None:
        self.set_layout(self.layout)
        self._pieces = Grid.regular(self.shape, self.piece)

    def _list_used(self, region: Region) -> Iterator[Read]:
        marks = self.is_used[index(self._pieces.touching(region))].flat
        pairs = zip(boxes(region, self.piece), marks, strict=True)
        return (Read(self.operand, part) for part, is_used in pairs if is_used)

    def _measure_share(self, region: Region) -> float:
        return float(self.is_used[index(self._pieces.touching(region))].mean())

    def reads(self, coord: Coord) -> Reads:
        region = self.layout.grid.region(coord)
        share, listed = self._measure_share(region), self._list_used(region)
        return [Bound(self.operand, region, share, self.piece, listed=listed)]

    def work(self, coord: Coord) -> Work:
        region = self.layout.grid.region(coord)
        return Work(volume(region) * self._measure_share(region), cost.SIMPLE)

    def working_bytes(self) -> int:
        assert self.pattern is not None
        reading = footprint(self.operand, whole(self.piece)) + math.prod(self.piece)
        # Each piece that is kept has its own offsets, and is an object of Python's.
        count = math.prod(map(ceil_div, self.layout.grid.tile, self.piece))
        kept = min(count, self.pattern.most) * (4 * self.piece[0] + 1024)
        return reading + kept + self.pattern.most * (24 + 2 * self.dtype.itemsize)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        assert self.pattern is not None
        parts = [(part, compress_rows(next(reader))) for part in reader.regions()]
        if sum(block.nnz for _, block in parts) > self.pattern.count(coord):
            raise InputChangedError(
                "tosparse: the matrix has more non-zeros than were counted in it. Its inputs must "
                "not change, and a function must give the same values each time; or persist it"
            )
        return assemble(self.layout.grid.region(coord), parts, self.dtype)


def _propose_counter(planner: Planner, x: Node, piece: Shape) -> CountCells:
    """Return the counter whose cells, however full they are, fit a tile."""
    most = max(1, planner.sparse_entries // piece[1])
    height = next(n for n in range(min(most, piece[0]), 0, -1) if piece[0] % n == 0)
    counts = tuple(map(ceil_div, x.shape, piece))
    seconds = read_seconds(x, whole(piece)) + cost.seconds(cost.SIMPLE * math.prod(piece))
    each_task = min(math.prod(counts) / (4 * planner.slots), _TASK_SECONDS / seconds)
    pieces = band(counts, max(1, int(each_task)))
    most_kept = min(x.size // _KEPT_FROM, planner.memory // 4 // (16 + x.dtype.itemsize))
    room = most_kept // math.prod(map(ceil_div, counts, pieces))
    return CountCells(x, piece, height, pieces, room if 32 * x.shape[0] <= planner.memory else 0)


def _join_cells(planner: Planner, counter: CountCells, counts: np.ndarray, most: int) -> Stage:
    """Return the stage whose tiles have up to `most` entries, and are as wide as can be."""
    cells, step, (down, across) = counter.cells, counter.cells_a_piece, counter.pieces
    tops, width = np.arange(0, len(counts), step), across
    while True:
        lefts = np.arange(0, counts.shape[1], width)
        joined = np.add.reduceat(counts, lefts, 1)
        fullest = np.add.reduceat(joined, tops, 0).max(1)
        if width == 1 or (joined.max() <= most and (fullest > most).mean() <= _FULL_SHARE):
            break
        width = ceil_div(width, 2)
    longest = min(down, MAX_SPARSE_EDGE // counter.piece[0]) if len(lefts) == 1 else 1
    firsts = balanced_starts(np.append(0, fullest.cumsum()), most, longest)
    is_first = np.repeat(fullest > most, step)[: len(counts)]
    is_first[tops[list(firsts)]] = True
    rows = np.flatnonzero(is_first)
    starts = cells.edges(0)[rows].tolist(), cells.edges(1)[lefts].tolist()
    grid, totals = Grid(cells.shape, tuple(map(tuple, starts))), np.add.reduceat(joined, rows, 0)
    # A user's function may round differently on a block that is cut differently.
    pattern = Pattern.of(grid, totals + (totals > 0) * (totals // 64 + 8))
    layout = Layout(grid, counter.operand.dtype, True, pattern)
    return NonzeroTiles(counter.operand, counter.piece, np.add.reduceat(counts, tops) > 0, layout)
