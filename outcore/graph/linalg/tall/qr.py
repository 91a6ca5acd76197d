"""Both factors of a reduced QR factorization.

The rows are cut into leaves, and the leaves' stacked triangles are factored in the same way. Q is
each leaf's own Q times its part of the Q of that stack, which keeps it orthonormal at any rank.

The leaves depend on the shape alone, and never on the budget. Rounding errors decide some columns
of Q if the matrix is nearly singular, and Q and R must still fit when two runs compute them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from outcore.base.dtypes import widest
from outcore.base.errors import InputChangedError, UnsupportedError
from outcore.base.regions import Coord, Grid, ceil_div, split
from outcore.graph.array.elementwise import REAL, adjoint, cast, elementwise, ufunc
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import choose_streaming_stage
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.linalg.matmul.op import matmul
from outcore.graph.linalg.matrices import Diagonal, DiagonalMatrix, Tril, add_diagonal, triu
from outcore.graph.linalg.solve import solve
from outcore.graph.linalg.tall.triangle import SLOWNESS, count_flops
from outcore.kernels.dense import householder
from outcore.kernels.dense.products import packing_bytes
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

LEAF_ELEMENTS = 2**18


@node
class Leaves(Node):
    """The stacked R of each `leaf` rows or, given those as `triangles`, each Q times `weights`."""

    operand: Node
    leaf: int
    dtype: np.dtype
    triangles: Node | None = None
    weights: Node | None = None
    name = "qr"

    def __post_init__(self) -> None:
        rows, columns = self.operand.shape
        stacked = rows // self.leaf * columns + min(rows % self.leaf, columns)
        self.shape = (rows, self.weights.shape[1]) if self.weights else (stacked, columns)

    def lower(self, planner: Planner) -> Node:
        x = self.operand
        elements = planner.streaming_elements(x.size, x.dtype.itemsize)
        most = ceil_div(planner.cap(elements // x.shape[1]), self.leaf)

        def propose(operand: Node) -> Iterator[LeafTiles]:
            shared = operand, self.leaf, self.dtype, self.triangles, self.weights
            return (LeafTiles(*shared, most >> halvings) for halvings in range(most.bit_length()))

        def count_passes(stage: LeafTiles) -> list[tuple[float, tuple[int, int]]]:
            return [(1, (stage.count * self.leaf, x.shape[1]))]

        return choose_streaming_stage(planner, propose, [x], count_passes)


@node
class LeafTiles(Leaves, Stage):
    """Each tile covers `count` leaves."""

    count: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        height = self.count * (self.leaf if self.weights else self.operand.shape[1])
        self.set_layout(Layout(Grid.regular(self.shape, (height, self.shape[1])), self.dtype))

    def reads(self, coord: Coord) -> list[Read]:
        def cut(x: Node, height: int) -> Read:
            rows = range(x.shape[0])[coord[0] * self.count * height :][: self.count * height]
            return Read(x, (rows, range(x.shape[1])))

        stacks = filter(None, (self.triangles, self.weights))
        return [cut(self.operand, self.leaf), *(cut(x, self.operand.shape[1]) for x in stacks)]

    def work(self, coord: Coord) -> Work:
        flops = count_flops(len(self.reads(coord)[0].region[0]), self.operand.shape[1], self.dtype)
        return Work(flops * (3 if self.weights else 1), SLOWNESS)

    def working_bytes(self) -> int:
        (rows, columns), size = self.operand.shape, widest(self.dtype).itemsize
        leaf, square = (min(rows, height) * columns * size for height in (self.leaf, columns))
        panels = 3 * min(rows, householder.PANEL) * columns * size
        kernel = leaf * (2 if self.weights else 1) + 3 * square + panels + packing_bytes(leaf)
        return joint_footprint(*(read[:2] for read in self.reads((0, 0)))) + kernel

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        block, *stacks = reader
        size, wide = block.shape[1], widest(self.dtype)
        for at, span in enumerate(split(range(len(block)), self.leaf)):
            rows, own = slice(span.start, span.stop), slice(at * size, (at + 1) * size)
            factored = householder.Reflectors(householder.copy_to_columns([block[rows]], wide))
            if stacks:
                _check_same(factored.triangle, stacks[0][own])
                out[rows] = factored.multiply(stacks[1][own])
            else:
                out[own] = factored.triangle
            del factored
        return out


def _check_same(again: np.ndarray, first: np.ndarray) -> None:
    """A leaf is factored twice, which is cheaper than storing it, and must come out alike."""
    if (abs(again - first).max(0) > 1e-13 * len(first) * abs(first).max(0)).any():
        raise InputChangedError(
            "qr: the matrix is nearly singular, and its rows were factored differently the second "
            "time; persist it first, and use workers that have one kind of processor"
        )


@node
class QrFactor(Node):
    """Q or R of `operand`, which `value` computes. This node only gives it a gradient."""

    operand: Node
    value: Node
    is_q: bool
    name = "qr"

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.value.shape, self.value.dtype

    @property
    def evaluated(self) -> tuple[Node, ...]:
        return (self.value,)

    def lower(self, planner: Planner) -> Node:
        return self.value

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        return [0]

    def gradient(self, upstream: Node, position: int) -> Node:
        if self.operand.shape[0] < self.operand.shape[1]:
            raise UnsupportedError("grad: qr has a gradient only if there are enough rows")
        # M = R dRᴴ - dQᴴ Q;  H is Hermitian, with the lower triangle of M;  dX = (dQ + Q H) R⁻ᴴ
        q, r = qr(self.operand)
        if self.is_q:
            mixed = ufunc(np.negative, matmul(adjoint(upstream), q))
        else:
            mixed = matmul(r, adjoint(triu(upstream)))
        below = Tril(mixed, -1)
        hermitian = ufunc(np.add, below, adjoint(below))
        product = matmul(q, add_diagonal(hermitian, elementwise(REAL, Diagonal(mixed))))
        total = ufunc(np.add, upstream, product) if self.is_q else product
        return adjoint(solve(r, adjoint(total), False, "grad of qr"))


def qr(x: Node) -> tuple[Node, Node]:
    """Return Q and R of a dense matrix of floats, in its dtype. R's diagonal is not negative."""
    (rows, columns), size = x.shape, min(x.shape)
    if not x.size:
        return Full((rows, size), x.dtype, 0), Full((size, columns), x.dtype, 0)
    leaf = max(LEAF_ELEMENTS // columns, (4 if columns <= 512 else 2) * columns)
    wide = widest(x.dtype)
    levels = [x, Leaves(x, leaf, wide)]
    while levels[-2].shape[0] > leaf:
        levels.append(Leaves(levels[-1], leaf, wide))
    q: Node = DiagonalMatrix(Full((size,), wide, 1), (size, size))
    for level, triangles in zip(levels[-2::-1], levels[:0:-1], strict=True):
        q = Leaves(level, leaf, level.dtype, triangles, q)
    return QrFactor(x, q, True), QrFactor(x, cast(levels[-1], x.dtype), False)
