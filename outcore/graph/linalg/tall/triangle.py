"""The R of a QR factorization, in one pass that keeps nothing of Q.

Each task folds its rows into one triangle, and the stacked triangles are folded again until one
is left. This is the TSQR of Demmel, Grigori, Hoemmen and Langou (2012), and is backward stable.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from outcore.base.dtypes import widest
from outcore.base.regions import Coord, Grid, Shape, ceil_div, round_up
from outcore.graph.core import cost
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import choose_streaming_stage
from outcore.graph.core.node import Node, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads, Slabs
from outcore.kernels.dense import householder
from outcore.kernels.dense.products import packing_bytes
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# A flop of a Householder factorization takes this many times as long as one of a product.
SLOWNESS = 2.5
# The rows that are folded in at once should stay in a core's own cache.
_BATCH_ELEMENTS = 2**16
_LEAST_BATCH_ROWS = 256
_PIECE_ELEMENTS = 2**20
_LONGEST_TASK_SECONDS = 30


def count_flops(rows: int, columns: int, dtype: np.dtype) -> float:
    """Return the flops of folding in that many rows."""
    return 2.0 * rows * columns**2 * (4 if dtype.kind == "c" else 1)


@node
class Triangle(Node):
    """The square R of the dense `operands` side by side, in double precision."""

    operands: tuple[Node, ...]
    name: str

    def __post_init__(self) -> None:
        self.shape = (sum(each.shape[1] for each in self.operands),) * 2
        self.dtype = np.result_type(*(widest(each.dtype) for each in self.operands))

    def lower(self, planner: Planner) -> Node:
        operands, size = [each for each in self.operands if each.size], self.shape[0]
        if not operands:
            return Full(self.shape, self.dtype, 0)

        def count_passes(stage: TriangleTiles) -> list[tuple[float, Shape]]:
            return [(1, (stage.step, each.shape[1])) for each in stage.operands]

        while True:
            propose = partial(self._propose, planner)
            stage = choose_streaming_stage(planner, propose, operands, count_passes)
            if stage.shape[0] == size:
                return stage
            operands = [stage]

    def _propose(self, planner: Planner, *operands: Node) -> Iterator[TriangleTiles]:
        rows, size = operands[0].shape[0], self.shape[0]
        flops, read = count_flops(rows, size, self.dtype), rows * size * self.dtype.itemsize
        seconds = cost.seconds(SLOWNESS * flops, read)
        shared = min(4 * planner.slots, int(seconds / (10 * cost.TASK_SECONDS)))
        parts = max(1, min(max(shared, int(seconds / _LONGEST_TASK_SECONDS)), rows // (8 * size)))
        grain = min(rows, max(operands, key=lambda each: each.size).grain[0])
        lengths = [max(1, (_PIECE_ELEMENTS >> halvings) // size) for halvings in range(10)]
        for step in dict.fromkeys([*(round_up(n, grain) for n in lengths), *lengths]):
            step = planner.cap(min(step, rows))
            height = round_up(max(2 * size, planner.cap(ceil_div(rows, parts))), step)
            yield TriangleTiles(operands, self.name, self.dtype, height, step)


@node
class TriangleTiles(Stage):
    """Each tile is the R of `height` rows, which it reads `step` at a time."""

    operands: tuple[Node, ...]
    name: str
    dtype: np.dtype
    height: int
    step: int

    def __post_init__(self) -> None:
        self._size = size = sum(each.shape[1] for each in self.operands)
        count = ceil_div(self.operands[0].shape[0], self.height)
        self.set_layout(Layout(Grid.regular((count * size, size), (size, size)), self.dtype))
        self._batch = min(self.step, max(_LEAST_BATCH_ROWS, _BATCH_ELEMENTS // size))

    def _find_rows(self, coord: Coord) -> range:
        return range(self.operands[0].shape[0])[coord[0] * self.height :][: self.height]

    def reads(self, coord: Coord) -> Reads:
        def list_reads(rows: range) -> list[Pieces]:
            return [
                Pieces(x, (rows, range(x.shape[1])), (self.step, x.shape[1])) for x in self.operands
            ]

        return [Slabs(list_reads, self._find_rows(coord), self.step)]

    def work(self, coord: Coord) -> Work:
        return Work(count_flops(len(self._find_rows(coord)), self._size, self.dtype), SLOWNESS)

    def working_bytes(self) -> int:
        reading = joint_footprint(
            *((x, (range(self.step), range(x.shape[1]))) for x in self.operands)
        )
        batch = (self._batch + 2 * householder.PANEL) * self._size * self.dtype.itemsize
        return reading + batch + packing_bytes(batch) + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        triangle = np.zeros(out.shape, self.dtype, order="F")
        for rows, _ in reader.regions():
            blocks = [next(reader) for _ in self.operands]
            batch = ceil_div(len(rows), ceil_div(len(rows), self._batch))
            for first in range(0, len(rows), batch):
                parts = [block[first : first + batch] for block in blocks]
                householder.absorb_rows(triangle, householder.copy_to_columns(parts, self.dtype))
            del blocks, parts
        return np.multiply(triangle, householder.find_signs(triangle), out=out)
