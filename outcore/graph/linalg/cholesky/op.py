"""The Cholesky factorization, and what is built directly on a factor."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from outcore.base.dtypes import LINALG, check_dtype, real_of
from outcore.graph.array.elementwise import REAL, adjoint, cast, elementwise, ufunc, where
from outcore.graph.array.reduce import FLOAT64, reduce
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.leaves import Full, constant
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.materialize import materialize
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.cholesky.batched import BatchedCholesky
from outcore.graph.linalg.cholesky.tiling import tiled_cholesky
from outcore.graph.linalg.matmul.op import structured_matmul
from outcore.graph.linalg.matrices import Diagonal, DiagonalMatrix, Tril, check_matrices
from outcore.graph.linalg.solve import solve
from outcore.kernels.dense.triangular import not_a_number
from outcore.kernels.reductions.declared import ANY, SUM

# Larger matrices are factored one at a time, in tiles.
_LARGEST_BATCHED = 512


@node
class Cholesky(Node):
    """A matrix that is not positive definite raises if `strict`, and gives NaNs otherwise."""

    a: Node
    strict: bool
    name = "cholesky"

    def __post_init__(self) -> None:
        check_matrices(self.name, self.a, square=True)
        check_dtype(self.name, "the matrix", self.a.dtype, LINALG)
        self.shape, self.dtype = self.a.shape, self.a.dtype

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        size = self.shape[-1]
        if size <= planner.cap(_LARGEST_BATCHED):
            elements = planner.streaming_elements(self.size, self.dtype.itemsize)
            boxes = planner.bands(self.shape[:-2], max(1, elements // size**2))
            try:
                return planner.first_fitting(
                    BatchedCholesky(dense(self.a), box, self.strict) for box in boxes
                )
            except TaskTooLargeError:
                if size <= 32:  # Tiles would be no smaller than one such matrix.
                    raise
        factor = tiled_cholesky(planner, self.a, self.strict)
        return factor if self.strict else _masked(planner, factor)

    def gradient(self, upstream: Node, position: int) -> Node:
        return _differentiate_factor(self, upstream)


def _differentiate_factor(factor: Node, upstream: Node) -> Node:
    # P = tril(Lᴴ G) with half its diagonal;  S = L⁻ᴴ P L⁻¹;  dA = (S + Sᴴ) / 2
    product = Tril(structured_matmul(adjoint(factor), Tril(upstream)))
    half_diagonal = DiagonalMatrix(ufunc(np.multiply, Diagonal(product), 0.5), factor.shape)
    left = solve(adjoint(factor), ufunc(np.subtract, product, half_diagonal), lower=False)
    both = solve(adjoint(factor), adjoint(left), lower=False)
    return ufunc(np.multiply, ufunc(np.add, both, adjoint(both)), 0.5)


def differentiate_stored_factor(factor: Node, upstream: Node) -> Node:
    """The gradient for the matrix, from its stored `factor` and the gradient for that.

    A diagonal gradient G, as `logdet` gives, needs only L⁻ᴴ diag(L G / 2) L⁻¹.
    """
    if not isinstance(upstream, DiagonalMatrix) or upstream.k:
        return _differentiate_factor(factor, upstream)
    halves = ufunc(np.multiply, ufunc(np.multiply, Diagonal(factor), upstream.operand), 0.5)
    weights = unit_axes(elementwise(REAL, halves), (*halves.shape, 1))
    inverse = _invert_factor(factor)
    return structured_matmul(adjoint(inverse), Tril(ufunc(np.multiply, weights, inverse)))


def _masked(planner: Planner, factor: Node) -> Node:
    """NaN throughout each matrix with a bad pivot, including the tiles made before it was met."""
    bad_pivots = ufunc(np.isnan, Diagonal(factor).lower(planner))
    status = reduce(bad_pivots, ANY, -1, keepdims=True).lower(planner)
    failed = unit_axes(materialize(planner, status), (*factor.shape[:-2], 1, 1))
    return Tril(where(failed, constant(not_a_number(factor.dtype)), factor))


def cholesky(a: Node) -> Node:
    return Cholesky(cast(a, FLOAT64) if a.dtype.kind in "biu" else a, strict=True)


@node
class LogDet(Node):
    """log det `a`, as a node of its own: its gradient is `a`⁻¹, at a fifth of the general cost."""

    a: Node
    value: Node
    factor: Node
    name = "logdet"

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.value.shape, self.value.dtype

    @property
    def evaluated(self) -> tuple[Node, ...]:
        return (self.value,)

    def lower(self, planner: Planner) -> Node:
        return self.value

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        return [1] if self.factor in wanted else [0]

    def gradient(self, upstream: Node, position: int) -> Node:
        if position:
            return upstream
        return ufunc(
            np.multiply, unit_axes(upstream, (*self.shape, 1, 1)), cho_inverse(self.factor)
        )


def logdet(factor: Node) -> Node:
    check_matrices("logdet", factor, square=True)
    diagonal = cast(elementwise(REAL, Diagonal(factor)), FLOAT64)
    total = ufunc(np.multiply, reduce(ufunc(np.log, diagonal), SUM, -1), 2)
    value = cast(total, real_of(factor.dtype)) if factor.dtype in LINALG else total
    return LogDet(factor.a, value, factor) if isinstance(factor, Cholesky) else value


def cho_solve(factor: Node, rhs: Node) -> Node:
    check_matrices("cho_solve", factor, square=True)
    columns = unit_axes(rhs, (*rhs.shape, 1)) if rhs.ndim == 1 else rhs
    solution = solve(adjoint(factor), solve(factor, columns, lower=True), lower=False)
    return unit_axes(solution, solution.shape[:-1]) if rhs.ndim == 1 else solution


def cho_inverse(factor: Node) -> Node:
    check_matrices("cho_inverse", factor, square=True)
    inverse = _invert_factor(factor)
    return structured_matmul(adjoint(inverse), inverse)


def _invert_factor(factor: Node) -> Node:
    identity = DiagonalMatrix(Full(factor.shape[:-1], factor.dtype, 1), factor.shape)
    return solve(factor, identity, lower=True)
