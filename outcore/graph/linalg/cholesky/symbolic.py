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
from outcore.graph.core.records import RecordStage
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
        records = planner.probe(Occupancy(matrix, grid, tiles))
        blocks = np.unique(np.concatenate([each["blocks"] for each in records]))
        return {"blocks": blocks, "triangles": np.stack([each["summary"] for each in records])}

    found = planner.analysis(("occupancy", edge), measure)
    if judges:
        judge_summaries(found["triangles"], matrix.dtype)
    blocks = found["blocks"]
    places = np.divmod(blocks, grid.counts[1])
    return Pattern.filled(grid, sp.coo_array((np.ones(len(blocks)), places), shape=grid.counts))


@node
class Occupancy(RecordStage):
    """Record `t` has a `summary` of the operand's tile `t`, and the `blocks` that it fills."""

    operand: Node
    blocks: Grid
    occupied: list[Coord]
    name = "occupancy"

    def __post_init__(self) -> None:
        pattern = self.operand.pattern
        assert pattern is not None
        self._regions = [pattern.grid.region(tile) for tile in self.occupied]
        bounds = [min(pattern.bound(r), volume(self.blocks.touching(r))) for r in self._regions]
        self.set_fields({"summary": "f8", "blocks": "i8"}, [(SUMMARY_LENGTH, n) for n in bounds])

    def reads(self, coord: Coord) -> list[Read]:
        return [Read(self.operand, self._regions[coord[0]])]

    def working_bytes(self) -> int:
        return tile_footprint(self.operand, 6)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rows, columns = region = self._regions[coord[0]]
        entries, (height, width) = next(reader).tocoo(), self.blocks.tile
        blocks = (entries.row.astype(np.int64) + rows.start) // height * self.blocks.counts[1]
        blocks = np.unique(blocks + (entries.col.astype(np.int64) + columns.start) // width)
        return {"summary": summarize_triangles(entries, region), "blocks": blocks}
