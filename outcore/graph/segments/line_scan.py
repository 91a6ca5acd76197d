"""A scan along the axis that is contiguous in storage, such as `cumsum` along each row."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Shape, band, index, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads
from outcore.graph.segments.scan_rules import ScanRule
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_PIECE_ELEMENTS = 2**17


@node
class LineScanTiles(Stage):
    """Scans along the last axis. Tiles and pieces hold whole lines, so nothing is carried over."""

    rule: ScanRule
    operand: Node
    grid: Grid
    piece: Shape
    compiled = True

    def __post_init__(self) -> None:
        self.name = self.rule.op
        self.set_layout(Layout(self.grid, self.rule.dtype))

    def reads(self, coord: Coord) -> Reads:
        return [Pieces(self.operand, self.layout.grid.region(coord), self.piece)]

    def work(self, coord: Coord) -> Work:
        return Work(volume(self.layout.grid.region(coord)), cost.SIMPLE)

    def working_bytes(self) -> int:
        planes, dtype = self.rule.arithmetic.state_type(self.dtype)
        # A checked product holds its states twice. Each element also has an id and may be copied.
        each = 2 * (planes + 1) * dtype.itemsize + 4
        return math.prod(self.piece) * each + footprint(self.operand, whole(self.piece))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        lines = np.arange(math.prod(self.piece[:-1]), dtype=np.int32).repeat(self.shape[-1])
        empty = self.rule.arithmetic.start((1, 1), self.dtype)
        for part in reader.regions():
            # A block is scanned as one column, in which each line is a segment.
            column, own = next(reader).reshape(-1, 1), out[index(part, self.grid.region(coord))]
            self.rule.advance(empty, column, lines[: own.size], own)
            del column
        return out


def list_line_tilings(planner: Planner, x: Node) -> Iterator[tuple[Grid, Shape]]:
    """Yield ever smaller tiles of whole lines of `x`, each with the piece to scan at a time."""
    elements = planner.streaming_elements(x.size, x.dtype.itemsize)
    grain = (*x.grain[:-1], x.shape[-1])
    for size in (elements, elements // 4, elements // 16):
        piece = band(x.shape, min(size, _PIECE_ELEMENTS), grain)
        tile = band(x.shape, size, piece)
        if max(tile) == planner.cap(max(tile)):
            yield Grid.regular(x.shape, tile), piece
