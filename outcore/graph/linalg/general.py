"""`solve` and `slogdet` for small matrices of any kind, by LAPACK's LU factorization."""

from __future__ import annotations

import numpy as np

from outcore.graph.array.elementwise import REAL, adjoint, elementwise, ufunc
from outcore.graph.array.indexing import getitem
from outcore.graph.array.views import broadcast_shape
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.matmul.op import matmul
from outcore.graph.linalg.matrices import DiagonalMatrix
from outcore.graph.linalg.whole import Whole
from outcore.kernels.dense import general as kernels


@node
class GeneralSolve(Whole):
    """The second operand, divided from the left by the first."""

    def gradient(self, upstream: Node, position: int) -> Node:
        for_rhs = solve_general(adjoint(self.operands[0]), upstream)
        return for_rhs if position else ufunc(np.negative, matmul(for_rhs, adjoint(self)))


def solve_general(a: Node, b: Node) -> Node:
    """Solve with dense matrices `a`, for matrices `b` of the same dtype. Batches broadcast."""
    shape = (*broadcast_shape("solve", a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    return GeneralSolve("solve", kernels.solve_general, (a, b), shape, a.dtype, copies=5)


@node
class Determinant(Whole):
    """The sign of each determinant and the logarithm of its size, along the last axis."""

    def gradient(self, upstream: Node, position: int) -> Node:
        (a,) = self.operands
        weight = elementwise(REAL, getitem(upstream, (..., 1, None, None)))
        if a.dtype.kind == "c":  # The sign is exp(i Im log det), and so it varies too.
            sign, its_upstream = (getitem(x, (..., 0, None, None)) for x in (self, upstream))
            turn = ufunc(np.multiply, its_upstream, ufunc(np.conjugate, sign))
            weight = ufunc(np.add, weight, ufunc(np.subtract, turn, elementwise(REAL, turn)))
        identity = DiagonalMatrix(Full(a.shape[:-1], a.dtype, 1), a.shape)
        return ufunc(np.multiply, weight, solve_general(adjoint(a), identity))


def find_determinant(a: Node) -> Node:
    """Return the `Determinant` of dense matrices."""
    shape = (*a.shape[:-2], 2)
    return Determinant("slogdet", kernels.find_determinant, (a,), shape, a.dtype, copies=5)
