"""The Cholesky factorization, and what is built directly on a factor."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from outcore.base.dtypes import LINALG, check_dtype, real_of
from outcore.graph.array.elementwise import REAL, adjoint, cast, elementwise, ufunc, where
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.leaves import Full, Upload, constant
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.materialize import materialize
from outcore.graph.core.node import Node, check_field, node
from outcore.graph.linalg.checks.blocks import Form, warn_if_asymmetric
from outcore.graph.linalg.checks.scan import Checked, scan_triangles
from outcore.graph.linalg.checks.structure import find_triangles
from outcore.graph.linalg.cholesky.batched import BatchedCholesky
from outcore.graph.linalg.cholesky.checks import Checks, choose_checks
from outcore.graph.linalg.cholesky.sparse.advice import warn_of_heavy_fill
from outcore.graph.linalg.cholesky.tiling import tiled_cholesky
from outcore.graph.linalg.matmul.op import structured_matmul
from outcore.graph.linalg.matrices import Diagonal, DiagonalMatrix, Tril, check_matrices
from outcore.graph.linalg.solve import solve
from outcore.graph.reductions.op import FLOAT64, reduce
from outcore.kernels.dense.triangular import not_a_number
from outcore.kernels.reductions.declared import ANY, SUM
from outcore.storage.formats.in_memory.arrays import MemorySparse

# Larger matrices are factored one at a time, in tiles.
_LARGEST_BATCHED = 512


@node
class Cholesky(Node):
    """The lower factor of each matrix in `a`.

    If `strict`, a matrix that is not positive definite or fails the `checks` raises. Otherwise the
    first gives NaNs, as in TensorFlow.
    Its gradient is `differentiate_matrix`, which `grad` calls for a lazy or a stored factor.
    """

    a: Node
    strict: bool
    checks: Checks = Checks()
    name = "cholesky"
    is_lower_factor = True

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
                    BatchedCholesky(dense(self.a), box, self.strict, self.checks) for box in boxes
                )
            except TaskTooLargeError:
                if size <= 32:  # Tiles would be no smaller than one such matrix.
                    raise
        if not self.strict:
            return _mask_failures(planner, tiled_cholesky(planner, self.a, False, self.checks))
        factor = tiled_cholesky(planner, self.a, True, self.checks)
        # A sparse matrix in memory can be judged row by row, which is finer than the probe's sum.
        data = getattr(self.a.operand if isinstance(self.a, Upload) else self.a, "data", None)
        if isinstance(data, MemorySparse):
            warn_if_asymmetric(data.matrix)
        warn_of_heavy_fill(self.a, factor)
        return factor


def differentiate_factor(factor: Node, upstream: Node) -> Node:
    """Return the gradient for a matrix, given its factor and any gradient for that."""
    # P = tril(Lᴴ G) with half its diagonal;  S = L⁻ᴴ P L⁻¹;  dA = (S + Sᴴ) / 2
    product = Tril(structured_matmul(adjoint(factor), Tril(upstream)))
    half_diagonal = DiagonalMatrix(ufunc(np.multiply, Diagonal(product), 0.5), factor.shape)
    left = solve(adjoint(factor), ufunc(np.subtract, product, half_diagonal), lower=False)
    both = solve(adjoint(factor), adjoint(left), lower=False)
    return ufunc(np.multiply, ufunc(np.add, both, adjoint(both)), 0.5)


def _mask_failures(planner: Planner, factor: Node) -> Node:
    """Fill each matrix that has a bad pivot with NaN, including the tiles before that pivot."""
    bad_pivots = ufunc(np.isnan, Diagonal(factor).lower(planner))
    status = reduce(bad_pivots, ANY, -1, keepdims=True).lower(planner)
    failed = unit_axes(materialize(planner, status), (*factor.shape[:-2], 1, 1))
    return Tril(where(failed, constant(not_a_number(factor.dtype)), factor))


def cholesky(
    a: Node, op: str = "cholesky", form: Form | None = None, allow_singular: bool = False
) -> Node:
    """The lower factor of each matrix, which must have that `form`. Integers become float64."""
    check_matrices(op, a, square=True)
    a = cast(a, FLOAT64) if a.dtype.kind in "biu" else a
    return Cholesky(
        a if form is None else dense(a), True, choose_checks(op, a, form, allow_singular)
    )


@node
class LogDet(Node):
    """log det `a`. Its gradient is `a`⁻¹, which costs a fifth of going back through `factor`."""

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


@node
class _FactorDiagonal(Diagonal):
    """The diagonal of a factor. If it `checks_triangle`, a full matrix is an error."""

    checks_triangle: bool = False

    def lower(self, planner: Planner) -> Node:
        diagonal = super().lower(planner)
        if not self.checks_triangle or not self.size:
            return diagonal
        return Checked(diagonal, scan_triangles(planner, self.operand, "logdet", "triangular"))

    def gradient(self, upstream: Node, position: int) -> Node:
        return LogDetGradient(upstream, self.operand.shape, argument_id=id(self.operand))


@node
class LogDetGradient(DiagonalMatrix):
    """The gradient that `logdet` gives its argument, marked for `differentiate_matrix`.

    A sum hands its gradient on unchanged, so the mark says which node the argument was.
    """

    argument_id: int = check_field(0)


def logdet(factor: Node, is_trusted: bool = False) -> Node:
    """log det A, from a lower or upper Cholesky factor of A."""
    check_matrices("logdet", factor, square=True)
    if isinstance(factor, Cholesky):
        diagonal = cast(elementwise(REAL, Diagonal(factor)), FLOAT64)
    else:
        pivots = _FactorDiagonal(factor, 0, not is_trusted and len(find_triangles(factor)) > 1)
        # Another factorization, such as QR, leaves signs or phases on the diagonal.
        wide = np.dtype(np.complex128) if factor.dtype.kind == "c" else FLOAT64
        diagonal = ufunc(np.absolute, cast(pivots, wide))
    total = ufunc(np.multiply, reduce(ufunc(np.log, diagonal), SUM, -1), 2)
    value = cast(total, real_of(factor.dtype)) if factor.dtype in LINALG else total
    return LogDet(factor.a, value, factor) if isinstance(factor, Cholesky) else value


def _solve_with_factor(op: str, factor: Node, rhs: Node, is_trusted: bool = False) -> Node:
    if is_trusted or isinstance(factor, Cholesky):
        return solve(factor, rhs, True)
    return solve(factor, rhs, True, op, "upper" in find_triangles(factor))


def cho_solve(factor: Node, rhs: Node) -> Node:
    """A⁻¹ `rhs`, from the lower Cholesky factor of A."""
    check_matrices("cho_solve", factor, square=True)
    columns = unit_axes(rhs, (*rhs.shape, 1)) if rhs.ndim == 1 else rhs
    halfway = _solve_with_factor("cho_solve", factor, columns)
    solution = solve(adjoint(factor), halfway, lower=False)
    return unit_axes(solution, solution.shape[:-1]) if rhs.ndim == 1 else solution


def cho_inverse(factor: Node, is_trusted: bool = False) -> Node:
    """A⁻¹, from the lower Cholesky factor of A."""
    check_matrices("cho_inverse", factor, square=True)
    identity = DiagonalMatrix(Full(factor.shape[:-1], factor.dtype, 1), factor.shape)
    inverse = _solve_with_factor("cho_inverse", factor, identity, is_trusted)
    return structured_matmul(adjoint(inverse), inverse)
