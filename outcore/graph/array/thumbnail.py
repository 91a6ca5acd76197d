"""A small picture of a large matrix, from one pass over it.

A cell is the mean of a block or, for a sparse matrix, the block's share of non-zeros. Tasks divide
the matrix the way it is stored, not along cells, so each yields its sums for the cells it meets.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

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
    overlap,
    volume,
    whole,
)
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, heaviest_region
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Pieces, Reads
from outcore.graph.core.records import RecordStage
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_MOST_TASKS = 256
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
        sums = self._sum_cells(planner)
        tiles = planner.bands(self.shape, _PIECE_ELEMENTS)
        return planner.first_fitting(
            CellMeans(sums, self.cells, sums.windows, tile) for tile in tiles
        )

    def _sum_cells(self, planner: Planner) -> CellSums:
        matrix = self.operand
        if not matrix.sparse:
            return planner.first_fitting(self._propose_dense_stages(planner))
        assert matrix.pattern is not None
        regions = list(map(matrix.pattern.grid.region, matrix.pattern.occupied()))
        step = max(1, ceil_div(len(regions), _MOST_TASKS))
        shares = [regions[first : first + step] for first in range(0, len(regions), step)]
        return CellSums(matrix, self.cells, shares, matrix.shape)

    def _propose_dense_stages(self, planner: Planner) -> Iterator[CellSums]:
        shape = self.operand.shape
        for piece in planner.bands(shape, _PIECE_ELEMENTS, self.operand.grain):
            elements = self.operand.size // _MOST_TASKS + 1
            while math.prod(Grid.regular(shape, band(shape, elements, piece)).counts) > _MOST_TASKS:
                elements *= 2
            shares = [[region] for region in boxes(whole(shape), band(shape, elements, piece))]
            yield CellSums(self.operand, self.cells, shares, piece)


@node
class CellSums(RecordStage):
    """Record `t` holds task `t`'s sums for the window of cells that its share meets."""

    operand: Node
    cells: Grid
    shares: list[list[Region]]  # These are the regions that each task reads.
    piece: Shape  # A task reads no more than this at once.
    name = "plot"

    def __post_init__(self) -> None:
        self.windows = [self.cells.touching(_enclose(regions)) for regions in self.shares]
        self.set_fields({"sums": _FLOAT}, list(map(volume, self.windows)))

    def reads(self, coord: Coord) -> Reads:
        return [Pieces(self.operand, region, self.piece) for region in self.shares[coord[0]]]

    def work(self, coord: Coord) -> Work:
        size = sum(map(self.operand.block_bytes, self.shares[coord[0]]))
        return Work(size / self.operand.dtype.itemsize, cost.SIMPLE)

    def working_bytes(self) -> int:
        sums = 6 * _FLOAT.itemsize * max(map(volume, self.windows), default=0)
        if self.operand.sparse:
            return sums + 6 * footprint(self.operand, heaviest_region(self.operand))
        piece = whole(self.piece)
        return sums + footprint(self.operand, piece) + 2 * _FLOAT.itemsize * volume(piece)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        window = self.windows[coord[0]]
        sums = np.zeros(extent(window))
        add_up = self._count_entries if self.operand.sparse else self._add_values
        for part in reader.regions():
            met = self.cells.touching(part)
            sums[index(met, window)] += add_up(next(reader), part, met)
        return {"sums": sums.reshape(-1)}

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


@node
class CellMeans(Stage):
    """The windows added up, with each cell divided by its area."""

    sums: Stage
    cells: Grid
    windows: list[Region]
    tile: Shape
    name = "plot"

    def __post_init__(self) -> None:
        self.set_layout(Layout(Grid.regular(self.cells.counts, self.tile), _FLOAT))

    def _find_windows(self, region: Region) -> dict[int, Region]:
        windows = enumerate(self.windows)
        return {at: window for at, window in windows if volume(overlap(window, region))}

    def reads(self, coord: Coord) -> Reads:
        windows = self._find_windows(self.layout.grid.region(coord))
        return [FieldRead(self.sums, at, {"sums": None}) for at in windows]

    def working_bytes(self) -> int:
        return 3 * self.sums.tile_bytes + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        out[...] = 0
        for window in self._find_windows(region).values():
            (sums,), part = next(reader), overlap(window, region)
            out[index(part, region)] += sums.reshape(extent(window))[index(part, window)]
        edges = (np.diff(self.cells.edges(axis)).astype(_FLOAT) for axis in (0, 1))
        out /= np.outer(*(each[index((span,))] for each, span in zip(edges, region, strict=True)))
        return out


def _enclose(regions: list[Region]) -> Region:
    return tuple(
        range(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*regions, strict=True)
    )
