"""A small picture of a large matrix, from one pass over it.

A cell is the mean of a block or, for a sparse matrix, the block's share of non-zeros. Tasks divide
the matrix the way it is stored, not along cells, so each yields its sums for the cells it meets.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    band,
    boxes,
    ceil_div,
    extent,
    index,
    volume,
    whole,
)
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader, footprint, heaviest_region
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_MOST_TASKS = 256
_PIECE_ELEMENTS = 2**20
_FLOAT = np.dtype(np.float64)


@node
class Thumbnail(Node):
    """Row `t` holds task `t`'s sums, with the cells in C order."""

    operand: Node
    edge: int  # the most cells along an axis
    counting: bool  # non-zeros; a sparse operand may be lowered to a dense one
    name = "plot"
    sparse = True

    def __post_init__(self) -> None:
        shape = self.operand.shape
        self.cells = Grid.regular(shape, [ceil_div(size, self.edge) for size in shape])
        self.shape, self.dtype = (_MOST_TASKS, math.prod(self.cells.counts)), _FLOAT

    def lower(self, planner: Planner) -> Node:
        matrix = self.operand
        if not matrix.sparse:
            return planner.first_fitting(self._dense_stages(planner))
        assert matrix.pattern is not None
        regions = list(map(matrix.pattern.grid.region, matrix.pattern.occupied()))
        step = max(1, ceil_div(len(regions), _MOST_TASKS))
        shares = [regions[first : first + step] for first in range(0, len(regions), step)]
        return CellSums(matrix, self.cells, shares, matrix.shape, self.counting)

    def _dense_stages(self, planner: Planner) -> Iterator[CellSums]:
        shape = self.operand.shape
        for piece in planner.bands(shape, _PIECE_ELEMENTS, self.operand.grain):
            elements = self.operand.size // _MOST_TASKS + 1
            while math.prod(Grid.regular(shape, band(shape, elements, piece)).counts) > _MOST_TASKS:
                elements *= 2
            shares = [[region] for region in boxes(whole(shape), band(shape, elements, piece))]
            yield CellSums(self.operand, self.cells, shares, piece, self.counting)

    def means(self, value: sp.csr_array) -> np.ndarray:
        """The picture, from this node's value."""
        sums = np.bincount(value.indices, value.data, self.shape[1]).reshape(self.cells.counts)
        return sums / np.outer(*(np.diff(self.cells.edges(axis)).astype(float) for axis in (0, 1)))


@node
class CellSums(Stage):
    operand: Node
    cells: Grid
    shares: list[list[Region]]  # what each task reads
    piece: Shape  # the most that it reads at once
    counting: bool
    name = "plot"

    def __post_init__(self) -> None:
        self._windows = [self.cells.touching(_hull(regions)) for regions in self.shares]
        width = math.prod(self.cells.counts)
        grid, bounds = Grid.regular((_MOST_TASKS, width), (1, width)), np.zeros((_MOST_TASKS, 1))
        bounds[: len(self._windows), 0] = list(map(volume, self._windows))
        self.set_layout(Layout(grid, _FLOAT, True, Pattern.of(grid, bounds)))

    def work(self, coord: Coord) -> Work:
        reads = [Read(self.operand, region) for region in self.shares[coord[0]]]
        size = sum(self.operand.block_bytes(read.region) for read in reads)
        return Work(size / self.operand.dtype.itemsize, reads, cost.SIMPLE)

    def working_bytes(self) -> int:
        sums = 6 * _FLOAT.itemsize * max(map(volume, self._windows), default=0)
        if self.operand.sparse:
            return sums + 6 * footprint(self.operand, heaviest_region(self.operand))
        piece = whole(self.piece)
        return sums + footprint(self.operand, piece) + 2 * _FLOAT.itemsize * volume(piece)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        window = self._windows[coord[0]]
        sums = np.zeros(extent(window))
        add_up = self._sparse_sums if self.operand.sparse else self._dense_sums
        for region in self.shares[coord[0]]:
            for part in boxes(region, self.piece):
                met = self.cells.touching(part)
                sums[index(met, window)] += add_up(reader.read(self.operand, part), part, met)
        rows, columns = np.nonzero(sums)
        cells = (rows + window[0].start) * self.cells.counts[1] + columns + window[1].start
        return sp.csr_array((sums[rows, columns], cells, [0, len(cells)]), shape=(1, self.shape[1]))

    def _dense_sums(self, block: np.ndarray, part: Region, met: Region) -> np.ndarray:
        if self.counting:
            block = block != 0
        block = np.asarray(np.abs(block) if block.dtype.kind == "c" else block, _FLOAT)
        for axis in (1, 0):
            starts = np.array(met[axis]) * self.cells.tile[axis] - part[axis].start
            block = np.add.reduceat(block, np.maximum(starts, 0), axis)
        return block

    def _sparse_sums(self, block: Block, part: Region, met: Region) -> np.ndarray:
        entries = block.tocoo()
        rows, columns = (
            (at.astype(np.int64) + span.start) // edge - cells.start
            for at, span, edge, cells in zip(
                entries.coords, part, self.cells.tile, met, strict=True
            )
        )
        counts = np.bincount(rows * len(met[1]) + columns, entries.data != 0, volume(met))
        return counts.reshape(extent(met))


def _hull(regions: list[Region]) -> Region:
    return tuple(
        range(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*regions, strict=True)
    )
