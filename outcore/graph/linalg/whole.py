"""An op that one task computes from all of its operands, which must therefore be small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Shape, whole
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.kernels.dense.products import packing_bytes
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# A singular value decomposition, the costliest of the kernels, holds this many more matrices.
_COPIES = 7


@node
class Whole(Node):
    """`kernel(*operands, **options)`, whose work is a factorization of the first operand."""

    name: str
    kernel: Callable[..., np.ndarray]
    operands: tuple[Node, ...]
    shape: Shape
    dtype: np.dtype
    options: tuple[tuple[str, Any], ...] = ()
    copies: int = _COPIES  # The kernel allocates at most this many times the first operand.

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        return planner.first_fitting([WholeTile(**self.arguments())])


@node
class WholeTile(Whole, Stage):
    """The stage of one tile to which a `Whole` is lowered."""

    def __post_init__(self) -> None:
        self.set_layout(Layout(Grid.regular(self.shape, self.shape), self.dtype))

    def reads(self, coord: Coord) -> list[Read]:
        return [Read(each, whole(each.shape)) for each in self.operands]

    def work(self, coord: Coord) -> Work:
        flops = 2.0 * self.operands[0].shape[-1] * sum(each.size for each in self.operands)
        return Work(flops, 4)

    def working_bytes(self) -> int:
        first, *others = (each.size * max(8, each.dtype.itemsize) for each in self.operands)
        reading = joint_footprint(*((each, whole(each.shape)) for each in self.operands))
        return reading + self.copies * first + 3 * sum(others) + packing_bytes(first)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        out[...] = self.kernel(*reader, **dict(self.options))
        return out
