"""Least squares through QR, which does not square the condition number."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from outcore.base.dtypes import widest
from outcore.base.errors import InvalidArgumentError, SingularMatrixError
from outcore.graph.array.elementwise import adjoint, cast, ufunc
from outcore.graph.array.indexing import Slice
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.linalg.matmul.op import matmul
from outcore.graph.linalg.matrices import as_float_matrix, find_float_dtype
from outcore.graph.linalg.tall.qr import qr
from outcore.graph.linalg.tall.triangle import Triangle
from outcore.graph.linalg.whole import Whole
from outcore.kernels.dense.small_solves import solve_normal, solve_projected

EPSILON = float(np.finfo(np.float64).eps)
# Up to this many targets, or as many as there are columns, are factored along with the matrix.
_FEW_TARGETS = 64


@node
class LeastSquares(Node):
    """The coefficients, from the R of `x` and from Qᴴ `y`. It holds `x` and `y` for gradients."""

    x: Node
    y: Node
    triangle: Node
    projected: Node
    ridge: float
    cutoff: float  # Singular values up to this share of the largest count as zero.
    scales: bool  # If true, they are those of columns that are scaled to one length.
    shortest: bool
    name = "lstsq"

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.x.shape[1], self.y.shape[1]), self.projected.dtype

    @property
    def evaluated(self) -> tuple[Node, ...]:
        return self.triangle, self.projected

    def _solve(self, kernel: Callable[..., np.ndarray], rhs: Node, **options: float) -> Node:
        options |= {"ridge": self.ridge, "cutoff": self.cutoff, "scales": self.scales}
        operands = self.triangle, rhs
        return Whole(self.name, kernel, operands, self.shape, self.dtype, tuple(options.items()))

    def lower(self, planner: Planner) -> Node:
        return self._solve(solve_projected, self.projected, shortest=self.shortest).lower(planner)

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        return [0, 1]

    def gradient(self, upstream: Node, position: int) -> Node:
        # Z = (Xᴴ X + ridge)⁻¹ dW;  dY = X Z;  dX = (Y - X W) Zᴴ - dY Wᴴ
        weights = self._solve(solve_normal, upstream)
        for_y = matmul(self.x, weights)
        if position:
            return for_y
        residual = ufunc(np.subtract, dense(self.y), matmul(self.x, self))
        return ufunc(np.subtract, matmul(residual, adjoint(weights)), matmul(for_y, adjoint(self)))


def _fit_least_squares(
    x: Node, y: Node, ridge: float, cutoff: float, scales: bool, shortest: bool
) -> LeastSquares:
    """Return the coefficients for the columns of `y`, in double precision. `x` is not empty."""
    (rows, columns), count = x.shape, y.shape[1]
    if count <= max(_FEW_TARGETS, columns) and rows >= columns:
        # The R of [x y] holds the R of x, and beside it Qᴴ y.
        both, own = Triangle((dense(x), dense(y)), "lstsq"), range(columns)
        triangle, projected = (
            Slice(both, (own, at)) for at in (own, range(columns, columns + count))
        )
        return LeastSquares(x, y, triangle, projected, ridge, cutoff, scales, shortest)
    q, r = qr(cast(dense(x), widest(x.dtype)))
    return LeastSquares(x, y, r, matmul(adjoint(q), y), ridge, cutoff, scales, shortest)


def fit_coefficients(
    x: Node, y: Node, ridge: float, cutoff: float | None, shortest: bool = True
) -> tuple[Node, LeastSquares]:
    """Return the coefficients as users get them, and their op.

    A `cutoff` is NumPy's, which applies to the columns as they are.
    """
    matrix = as_float_matrix(x, "lstsq")
    if y.ndim not in (1, 2) or y.shape[0] != x.shape[0] or not x.size:
        raise InvalidArgumentError(
            f"lstsq: x has shape {x.shape} and y {y.shape}; give a matrix that is not empty, and "
            "a vector or a matrix with as many rows"
        )
    if x.shape[0] < x.shape[1] and not (ridge or shortest):
        raise SingularMatrixError(
            f"lstsq: x has shape {x.shape}, with fewer rows than columns, so there are many "
            "solutions; give a ridge, or pass shortest=True"
        )
    scales = cutoff is None
    if cutoff is None:
        # NumPy's cutoff grows with the rows, and would drop real information from millions of them.
        # Rounding errors grow only as their square root.
        cutoff = EPSILON * max(x.shape[1], 4 * x.shape[0] ** 0.5)
        # Columns of single precision are dependent if only their own rounding tells them apart.
        cutoff = cutoff if ridge else max(cutoff, float(np.finfo(matrix.dtype).eps) / 2)
    targets = unit_axes(y, (*y.shape, 1)[:2])
    fit = _fit_least_squares(matrix, targets, ridge, cutoff, scales, shortest)
    return unit_axes(cast(fit, find_float_dtype(x, y)), x.shape[1:] + y.shape[1:]), fit
