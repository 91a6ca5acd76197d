"""A probe for where, in fine detail, a sparse matrix has its entries."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, ceil_div, volume
from outcore.graph.core.footprint import tile_footprint
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node, Read, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.records import Field, RecordStage
from outcore.graph.linalg.checks.blocks import SUMMARY_LENGTH, judge_summaries, summarize_triangles
from outcore.storage.source import Block


def fine_pattern(planner: Planner, matrix: Node, edge: int, judges: bool) -> Pattern | None:
    """The pattern of a matrix; for a sparse one, measured in blocks of `edge`.

    Measuring reads every entry, so at no cost it also `judges` the two triangles.
    """
    if not matrix.sparse:
        return matrix.pattern
    assert matrix.pattern is not None
    while ceil_div(max(matrix.shape), edge) > 2**16:
        edge *= 2
    grid = Grid.regular(matrix.shape, (edge, edge))
    tiles = matrix.pattern.occupied()
    if not tiles:
        return Pattern.of(grid, sp.csr_array(grid.counts))

    def measure() -> Arrays:
        stage = Occupancy(matrix, grid, tiles)
        numbers = planner.probe(Field(stage, "numbers"))
        heads = (np.cumsum(stage.lengths) - stage.lengths)[:, None] + np.arange(SUMMARY_LENGTH)
        blocks = np.unique(np.delete(numbers, heads)).astype(np.int64)
        return {"blocks": blocks[blocks > 0] - 1, "triangles": numbers[heads]}

    found = planner.analysis(("occupancy", edge), measure)
    if judges:
        judge_summaries(found["triangles"], matrix.dtype)
    blocks = found["blocks"]
    places = np.divmod(blocks, grid.counts[1])
    return Pattern.filled(grid, sp.coo_array((np.ones(len(blocks)), places), shape=grid.counts))


@node
class Occupancy(RecordStage):
    """Record `t` has a summary of the operand's tile `t`, and then the blocks that it fills.

    Both are in one field, as a probe gives one vector. Blocks are numbered in C order from 1, which
    tells them from the padding of a `Field`.
    """

    operand: Node
    blocks: Grid
    occupied: list[Coord]
    name = "occupancy"

    def __post_init__(self) -> None:
        pattern = self.operand.pattern
        assert pattern is not None
        self._regions = [pattern.grid.region(tile) for tile in self.occupied]
        bounds = [min(pattern.bound(r), volume(self.blocks.touching(r))) for r in self._regions]
        self.lengths = np.add(bounds, SUMMARY_LENGTH)
        self.set_fields({"numbers": np.float64}, self.lengths)

    def reads(self, coord: Coord) -> list[Read]:
        return [Read(self.operand, self._regions[coord[0]])]

    def working_bytes(self) -> int:
        return tile_footprint(self.operand, 6)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rows, columns = region = self._regions[coord[0]]
        entries, (height, width) = next(reader).tocoo(), self.blocks.tile
        blocks = (entries.row.astype(np.int64) + rows.start) // height * self.blocks.counts[1]
        blocks = np.unique(blocks + (entries.col.astype(np.int64) + columns.start) // width)
        return {"numbers": np.concatenate([summarize_triangles(entries, region), blocks + 1])}
