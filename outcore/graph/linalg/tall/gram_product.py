"""Xᴴ (X B) in one pass over a tall dense X, where two products would take two."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, ceil_div, round_up, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads
from outcore.graph.reductions.op import reduce
from outcore.kernels.dense.products import add_product, packing_bytes
from outcore.kernels.reductions.declared import SUM
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# With fewer rows than this, reading and writing the accumulator would outweigh the arithmetic.
_SLAB_ROWS = 256
_SLAB_ELEMENTS = 2**19
_TILE_SECONDS = 0.25
_MOST_PARTS = 4096


def _choose_step(x: Node) -> int:
    rows = max(_SLAB_ROWS, _SLAB_ELEMENTS // x.shape[1])
    return min(x.shape[0], round_up(rows, x.grain[0]))


def count_working_bytes(x: Node, columns: int) -> int:
    """Return about what a task holds, if B has that many columns."""
    return (3 * _choose_step(x) + 3 * columns) * x.shape[1] * x.dtype.itemsize


def multiply_gram(x: Node, block: Node) -> Node:
    """Return Xᴴ X B. The bands that are summed do not depend on the cluster."""
    rows, columns = x.shape[0], block.shape[1]
    parts = int(cost.seconds(4 * x.size * columns, x.size * x.dtype.itemsize) / _TILE_SECONDS)
    parts = max(1, min(parts, _MOST_PARTS, rows // (64 * columns)))
    step = _choose_step(x)
    return reduce(GramParts(x, block, round_up(ceil_div(rows, parts), step), step), SUM, 0, False)


@node
class GramParts(Node):
    """A stack of Xᵢᴴ Xᵢ B, for the bands Xᵢ of `height` rows."""

    matrix: Node
    block: Node
    height: int
    step: int
    name = "gram_product"

    def __post_init__(self) -> None:
        self.shape = ceil_div(self.matrix.shape[0], self.height), *self.block.shape
        self.dtype = self.matrix.dtype

    def lower(self, planner: Planner) -> Node:
        steps = (planner.cap(ceil_div(self.step, cuts)) for cuts in (1, 2, 4, 16, 64))
        return planner.first_fitting(
            GramTiles(self.matrix, self.block, self.height, step) for step in steps
        )


@node
class GramTiles(GramParts, Stage):
    """Each tile takes `height` rows, which it reads `step` at a time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_layout(Layout(Grid.regular(self.shape, (1, *self.block.shape)), self.dtype))
        self._columns = range(self.block.shape[0])

    def _find_rows(self, coord: Coord) -> range:
        return range(self.matrix.shape[0])[coord[0] * self.height :][: self.height]

    def reads(self, coord: Coord) -> Reads:
        region, slab = (self._find_rows(coord), self._columns), (self.step, len(self._columns))
        return Read(self.block, whole(self.block.shape)), Pieces(self.matrix, region, slab)

    def work(self, coord: Coord) -> Work:
        flops = 4.0 * len(self._find_rows(coord)) * self.block.size
        return Work(flops * (4 if self.dtype.kind == "c" else 1))

    def working_bytes(self) -> int:
        slab = range(self.step), self._columns
        reading = footprint(self.matrix, slab) + footprint(self.block, whole(self.block.shape))
        images = 2 * self.step * self.block.shape[1] * self.dtype.itemsize
        packing = packing_bytes(self.matrix.block_bytes(slab) + self.tile_bytes)
        return reading + images + packing + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        block = next(reader)
        # The adjoint is accumulated, so that only the small factor needs conjugating.
        total = np.zeros(block.shape[::-1], self.dtype)
        for slab in reader:
            add_product(total, (slab @ block).conj().T, slab, None)
            del slab
        return np.conjugate(total.T[np.newaxis], out=out)
