"""The stage that hands each segment's row back to its members, for gradients of segment ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Shape, ceil_div, meet, whole
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.lowering import shorten_slab
from outcore.graph.core.node import Node, Read, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class GatherTiles(Stage):
    """Each tile reads the rows of `table` between its lowest and its highest id."""

    table: Node
    ids: Node
    is_sorted: bool
    tile: Shape
    name = "gather"
    estimated = True

    def __post_init__(self) -> None:
        shape = (self.ids.size, *self.table.shape[1:])
        # A gradient reads several gathers in one long expression, whose tiles are therefore small.
        slab = shorten_slab(self.tile)
        self.set_layout(Layout(Grid.regular(shape, self.tile), self.table.dtype, slab=slab))

    def reads(self, coord: Coord) -> Reads:
        rows, *rest = self.layout.grid.region(coord)
        height, count = self.table.shape[0], self.shape[0]
        likely = range(rows.start * height // count, ceil_div(rows.stop * height, count))
        used = (likely, *rest) if self.is_sorted else None
        return Read(self.ids, (rows,)), Bound(
            self.table, (range(height), *rest), 1, self.tile, used
        )

    def working_bytes(self) -> int:
        slab = whole((min(self.tile[0], self.table.shape[0]), *self.tile[1:]))
        indexing = 32 * self.tile[0] + self.tile_bytes
        return joint_footprint((self.table, slab), (self.ids, whole(self.tile[:1]))) + indexing

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        ids, rest = next(reader), self.layout.grid.region(coord)[1:]
        out[...] = 0
        reach = range(max(0, int(ids.min())), min(int(ids.max()) + 1, self.table.shape[0]))
        if not reach:
            return out
        step = self.tile[0]
        starts = step * np.flatnonzero(np.bincount(ids.clip(reach[0], reach[-1]) // step))
        spans = [meet(reach, range(start, start + step)) for start in starts.tolist()]
        blocks = reader.stream(Read(self.table, (span, *rest)) for span in spans)
        for span in spans:
            members = np.flatnonzero((ids >= span.start) & (ids < span.stop))
            out[members] = next(blocks)[ids[members] - span.start]
        return out
