"""A small picture of a large matrix, from one pass over it.

A cell is the mean of a block or, for a sparse matrix, the block's share of non-zeros. The matrix is
read the way it is stored, not along cells, and each piece adds to the cells that it meets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outcore.base.regions import (
    Grid,
    Region,
    Shape,
    ceil_div,
    extent,
    index,
    overlap,
    volume,
    whole,
)
from outcore.graph.array.views import transpose
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.footprint import footprint, heaviest_region
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_PIECE_ELEMENTS = 2**20
_FLOAT = np.dtype(np.float64)


@node
class Thumbnail(Node):
    """The mean of each cell, in a picture with at most `edge` cells along an axis."""

    operand: Node
    edge: int
    counting: bool  # If it is true, the operand is sparse and its non-zeros are counted.
    name = "plot"

    def __post_init__(self) -> None:
        shape = self.operand.shape
        self.cells = Grid.regular(shape, [ceil_div(size, self.edge) for size in shape])
        self.shape, self.dtype = self.cells.counts, _FLOAT

    def lower(self, planner: Planner) -> Node:
        x = self.operand
        if x.is_column_major or (x.sparse and x.grain[0] > x.grain[1]):
            return transpose(replace(self, operand=transpose(x)).lower(planner))
        pieces = [x.shape] if x.sparse else list(planner.bands(x.shape, _PIECE_ELEMENTS, x.grain))
        tiles = planner.bands(self.shape, _PIECE_ELEMENTS)
        stages = (CellMeans(x, self.cells, tile, piece) for tile in tiles for piece in pieces)
        return spread(planner, planner.first_fitting(stages))


@node
class CellMeans(Fold):
    """A tile sums the matrix behind its cells, a `piece` or a sparse tile at a time."""

    operand: Node
    cells: Grid
    tile: Shape
    piece: Shape

    name, state_dtype = "plot", _FLOAT

    def __post_init__(self) -> None:
        x = self.operand
        self.set_layout(Layout(Grid.regular(self.cells.counts, self.tile), _FLOAT))
        parts = x.pattern.grid if x.sparse and x.pattern else Grid.regular(x.shape, self.piece)
        self._inner = int(np.argmax(parts.counts))
        self.step = self.piece[self._inner]

    def _list_parts(self, region: Region, span: range) -> list[Region]:
        """List the parts of the matrix that `span` adds to the cells in `region`."""
        x, across = self.operand, self._find_behind(region, 1 - self._inner)
        behind = (across, span) if self._inner else (span, across)
        if not (x.sparse and x.pattern):
            return [behind]
        return [overlap(behind, x.pattern.grid.region(at)) for at in x.pattern.occupied(behind)]

    def _find_behind(self, region: Region, axis: int) -> range:
        first, last = (self.cells.span(axis, region[axis][end]) for end in (0, -1))
        return range(first.start, last.stop)

    def enclose(self, region: Region) -> range:
        return self._find_behind(region, self._inner)

    def spans(self, region: Region) -> Sequence[range]:
        parts = self._list_parts(region, self.enclose(region))
        return sorted({part[self._inner] for part in parts}, key=lambda span: span.start)

    def span_reads(self, region: Region, span: range) -> Reads:
        return [Pieces(self.operand, part, self.piece) for part in self._list_parts(region, span)]

    def span_work(self, region: Region, span: range) -> Work:
        size = sum(map(self.operand.block_bytes, self._list_parts(region, span)))
        return Work(size / self.operand.dtype.itemsize, cost.SIMPLE)

    def working_bytes(self) -> int:
        x, piece = self.operand, whole(self.piece)
        if x.sparse:
            return self.state_bytes + 6 * footprint(x, heaviest_region(x))
        return self.state_bytes + footprint(x, piece) + 2 * _FLOAT.itemsize * volume(piece)

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        add_up = self._count_entries if self.operand.sparse else self._add_values
        for part in reader.regions():
            met = self.cells.touching(part)
            state[0][index(met, region)] += add_up(next(reader), part, met)

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        heights, widths = (np.diff(self.cells.edges(a))[index((region[a],))] for a in (0, 1))
        np.divide(state[0], np.outer(heights.astype(_FLOAT), widths), out=out)

    def _add_values(self, block: np.ndarray, part: Region, met: Region) -> np.ndarray:
        block = np.asarray(np.abs(block) if block.dtype.kind == "c" else block, _FLOAT)
        for axis in (1, 0):
            starts = np.array(met[axis]) * self.cells.tile[axis] - part[axis].start
            block = np.add.reduceat(block, np.maximum(starts, 0), axis)
        return block

    def _count_entries(self, block: Block, part: Region, met: Region) -> np.ndarray:
        entries = block.tocoo()
        rows, columns = (
            (at.astype(np.int64) + span.start) // edge - cells.start
            for at, span, edge, cells in zip(
                entries.coords, part, self.cells.tile, met, strict=True
            )
        )
        counts = np.bincount(rows * len(met[1]) + columns, entries.data != 0, volume(met))
        return counts.reshape(extent(met))
