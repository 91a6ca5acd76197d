"""Solves that hold all the rows of a batch of columns in memory, so that they can be streamed."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np

from outcore.base.regions import Coord, Grid, align, ceil_div, round_up, whole
from outcore.base.units import MiB
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.reads import Pieces
from outcore.graph.core.streamed import Streamed
from outcore.storage.tiles.layout import Layout

# With this many columns, the arithmetic takes far longer than reading the factor.
_WIDE_ENOUGH = 1024
_PIECE_ELEMENTS = 2**16
# BLAS is quickest for a multiple of this many columns.
_BLAS_COLUMNS = 16
# A batch leaves this much to its reader: enough for most, and else for a long expression.
_READER_BYTES = 12 * MiB, 48 * MiB


class ColumnBatches(Stage):
    """Each tile takes `width` whole columns of `operand`, and changes them in place."""

    operand: Node
    width: int

    def __post_init__(self) -> None:
        x, rows = self.operand, self.operand.shape[0]
        self.set_layout(Layout(Grid.regular(x.shape, (rows, self.width)), x.dtype))
        height = ceil_div(_PIECE_ELEMENTS, self.width)
        if x.grain[0] <= 32 * height:
            height = round_up(height, x.grain[0])
        self._piece = min(rows, height), self.width

    def declare_operand(self, coord: Coord) -> Pieces:
        """Return the read of a tile's columns."""
        return Pieces(self.operand, self.layout.grid.region(coord), self._piece)

    def list_piece_rows(self) -> Iterator[slice]:
        """Yield the rows of each block that this read gives."""
        height = self._piece[0]
        return (slice(first, first + height) for first in range(0, self.shape[0], height))

    def count_loading_bytes(self) -> int:
        """Return the most that taking one of those blocks holds."""
        return footprint(self.operand, whole(self._piece))

    def count_flops(self, coord: Coord, entries: float) -> float:
        """Return the flops of multiplying a tile's columns by a matrix with so many entries."""
        columns = len(self.layout.grid.span(1, coord[1]))
        return 2.0 * entries * columns * (4 if np.dtype(self.dtype).kind == "c" else 1)


def stream_columns(
    planner: Planner, operand: Node, make: Callable[[int], ColumnBatches]
) -> Iterator[Node]:
    """Yield `make(width)`, streamed, for the widest batch that fits and then for narrower ones."""
    (rows, columns), (height, grain) = operand.shape, operand.grain
    widest = min(ceil_div(columns, planner.slots), max(_WIDE_ENOUGH, 2**20 // rows))
    widths, memory = range(1, planner.cap(widest) + 1), planner.memory

    def fit(room: int) -> int:
        most = bisect_right(widths, room, key=lambda width: make(width).peak)
        if not most or (operand.streamed and height >= rows and grain < columns):
            return most and align(most, grain)  # The operand has such batches too.
        unit = _BLAS_COLUMNS if most >= 6 * _BLAS_COLUMNS else 1
        # Every slot gets as many batches as the others.
        count = round_up(ceil_div(columns, most - most % unit), planner.slots)
        return round_up(ceil_div(columns, count), unit)

    rooms = [memory - min(size, memory // 4) for size in _READER_BYTES] + [memory // 3]
    return (Streamed(make(width)) for width in dict.fromkeys(map(fit, rooms)) if width)
