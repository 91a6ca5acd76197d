"""`numpy.linalg`, and the parts of a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcore.api.core.conversion import as_integer, as_node, as_nodes
from outcore.api.core.expression import Axis, Expression
from outcore.api.numpy_functions.refusals import make_refusal
from outcore.api.numpy_functions.shapes import broadcast_to, concatenate
from outcore.api.numpy_functions.values import where
from outcore.base.dtypes import real_of
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array import views
from outcore.graph.array.elementwise import adjoint, cast
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Node
from outcore.graph.linalg import general
from outcore.graph.linalg.cholesky import op as factors
from outcore.graph.linalg.cholesky.checks import choose_checks
from outcore.graph.linalg.cholesky.sparse.op import SparseCholesky, SparsePart, SparseSweeps
from outcore.graph.linalg.matrices import (
    Diagonal,
    DiagonalMatrix,
    Tril,
    as_float_matrix,
    check_matrices,
    find_float_dtype,
    triu,
)
from outcore.graph.linalg.tall.least_squares import EPSILON, fit_coefficients
from outcore.graph.linalg.tall.qr import qr
from outcore.graph.linalg.whole import Whole
from outcore.graph.reductions import statistics
from outcore.kernels.dense.small_solves import find_singular_values

# Matrices of up to this many elements are factored by one task, and so may be of any kind.
_MOST_GENERAL = 2**20


class QRResult(NamedTuple):
    Q: Expression
    R: Expression


class SlogdetResult(NamedTuple):
    sign: Expression
    logabsdet: Expression


def diagonal(a: Expression, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expression:
    """As in NumPy."""
    pair = views.normal_axes("diagonal", (axis1, axis2), a.ndim)
    order = *(axis for axis in range(a.ndim) if axis not in pair), *pair
    matrix = as_node(a.transpose(order), "diagonal")
    return Expression(Diagonal(matrix, as_integer(offset, "diagonal", "offset")))


def _take_triangle(
    op: str, make: Callable[[Node, int], Node], m: Expression, k: int = 0
) -> Expression:
    return Expression(make(as_node(m, op), as_integer(k, op, "k")))


def _cholesky(a: Expression, *, upper: bool = False) -> Expression:
    matrix = as_node(a, "cholesky")
    return Expression(
        adjoint(factors.cholesky(adjoint(matrix))) if upper else factors.cholesky(matrix)
    )


def _diag(v: Expression, k: int = 0) -> Expression:
    if v.ndim not in (1, 2):
        raise make_refusal(f"numpy.diag of shape {v.shape}")
    if v.ndim == 2:
        return diagonal(v, k)
    return Expression(DiagonalMatrix(as_node(v, "diag"), (v.size + abs(k),) * 2, k))


def _norm(x: Expression, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    axes = views.normal_axes("norm", axis, x.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return Expression(statistics.norm(as_node(x, "norm"), axes, keepdims))
    if len(axes) != 1 or ord not in (1, np.inf):
        raise make_refusal(
            f"numpy.linalg.norm with ord={ord!r}", np.linalg.svd if ord == 2 else None
        )
    sizes = abs(x.astype(find_float_dtype(x._node)))
    return (sizes.sum if ord == 1 else sizes.max)(axes, keepdims=keepdims)


def _qr(a: Expression, mode: str = "reduced") -> QRResult | Expression:
    if mode not in ("reduced", "r"):
        raise make_refusal(f"numpy.linalg.qr with mode={mode!r}")
    q, r = map(Expression, qr(views.dense(as_float_matrix(as_node(a, "qr"), "qr"))))
    return r if mode == "r" else QRResult(q, r)


def _lstsq(
    a: Any, b: Any, rcond: float | None = None
) -> tuple[Expression, Expression, Expression, Expression]:
    x, y = as_nodes("lstsq", a, b)
    cutoff = EPSILON * max(x.shape, default=1) if rcond is None else float(rcond)
    cutoff = EPSILON if cutoff < 0 else cutoff
    coefficients, fit = fit_coefficients(x, y, 0.0, cutoff)
    solution = Expression(coefficients)
    real = real_of(solution.dtype)
    squares = (abs(Expression(y).todense() - Expression(x) @ solution) ** 2).sum(0).reshape(-1)
    shape, wide = (min(x.shape),), real_of(fit.dtype)
    values = Expression(
        Whole("lstsq", find_singular_values, (fit.triangle,), shape, wide, copies=2)
    )
    residuals = (squares if x.shape[0] > x.shape[1] else squares[:0]).astype(real)
    return (
        solution,
        residuals,
        (values > cutoff * values[0]).sum(dtype="int32"),
        values.astype(real),
    )


def _factor_large(op: str, matrix: Node, is_single: bool) -> Node:
    """A Cholesky factor reads one triangle, and NumPy's functions must not ignore the other."""
    if is_single and matrix.sparse:
        return SparseCholesky(matrix, "auto", choose_checks(op, matrix, "hermitian", False))
    return factors.cholesky(matrix, op, "hermitian")


def _cut(x: Expression, axis: int, size: int) -> list[Any]:
    """List the keys that cut `x` along `axis`, so that each share of `size` suits a task."""
    step = max(1, x.shape[axis] * _MOST_GENERAL // size)
    return [(*[slice(None)] * axis, slice(n, n + step)) for n in range(0, x.shape[axis], step)]


def _solve_in_parts(a: Expression, b: Expression) -> Expression:
    batch = views.broadcast_shape("solve", a.shape[:-2], b.shape[:-2])
    size = math.prod(batch) * max(math.prod(each.shape[-2:]) for each in (a, b))
    if size <= _MOST_GENERAL or not a.size or not b.size:
        return Expression(general.solve_general(a._node, b._node))
    a, b = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    axis = next((at for at, length in enumerate(batch) if length > 1), b.ndim - 1)
    parts = [(a[key] if axis < len(batch) else a, b[key]) for key in _cut(b, axis, size)]
    return concatenate([_solve_in_parts(*part) for part in parts], axis)


def _find_determinants(a: Expression) -> Expression:
    if a.size <= _MOST_GENERAL:
        return Expression(general.find_determinant(a._node))
    axis = next(at for at, length in enumerate(a.shape) if length > 1)
    return concatenate([_find_determinants(a[key]) for key in _cut(a, axis, a.size)], axis)


def _solve(a: Any, b: Any) -> Expression:
    op, operands = "numpy.linalg.solve", as_nodes("solve", a, b)
    matrix, rhs = (cast(each, find_float_dtype(*operands)) for each in operands)
    check_matrices(op, matrix, square=True)
    columns = views.unit_axes(rhs, (*rhs.shape, 1)) if rhs.ndim == 1 else views.dense(rhs)
    if columns.shape[-2:-1] != matrix.shape[-1:]:
        raise InvalidArgumentError(
            f"{op}: the shapes are {matrix.shape} and {rhs.shape}; give b one row for each of a's"
        )
    if matrix.shape[-1] ** 2 <= _MOST_GENERAL or not matrix.size or not rhs.size:
        x = _solve_in_parts(Expression(matrix).todense(), Expression(columns))
    else:
        factor = _factor_large(op, matrix, matrix.ndim == columns.ndim == 2)
        if isinstance(factor, SparseCholesky):
            x = Expression(SparseSweeps(factor, columns, True, (False, True)))
        else:
            x = Expression(factors.cho_solve(factor, columns))
    return x[..., 0] if rhs.ndim == 1 else x


def _slogdet(a: Expression) -> SlogdetResult:
    op, matrix = "numpy.linalg.slogdet", as_node(a, "slogdet")
    matrix = cast(matrix, find_float_dtype(matrix))
    check_matrices(op, matrix, square=True)
    if matrix.shape[-1] ** 2 <= _MOST_GENERAL or not matrix.size:
        both = _find_determinants(Expression(matrix).todense())
        return SlogdetResult(both[..., 0], both[..., 1].real)
    factor = _factor_large(op, matrix, matrix.ndim == 2)
    if isinstance(factor, SparseCholesky):
        logarithm = Expression(SparsePart(factor, "logdet", matrix.shape[0], matrix.dtype))
    else:
        logarithm = Expression(factors.logdet(factor))
    # Only the factorization can tell that the sign is 1, so the sign depends on it.
    sign = where(np.isnan(logarithm), np.nan, Expression(Full(logarithm.shape, matrix.dtype, 1)))
    return SlogdetResult(sign, logarithm)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.diag: _diag,
    np.diagonal: diagonal,
    np.trace: lambda a, offset=0, axis1=0, axis2=1: diagonal(a, offset, axis1, axis2).sum(-1),
    np.tril: partial(_take_triangle, "tril", Tril),
    np.triu: partial(_take_triangle, "triu", triu),
    np.linalg.diagonal: lambda x, *, offset=0: diagonal(x, offset, -2, -1),
    np.linalg.trace: lambda x, *, offset=0: diagonal(x, offset, -2, -1).sum(-1),
    np.linalg.matrix_transpose: lambda x: x.mT,
    np.linalg.cholesky: _cholesky,
    np.linalg.norm: _norm,
    np.linalg.qr: _qr,
    np.linalg.lstsq: _lstsq,
    np.linalg.solve: _solve,
    np.linalg.slogdet: _slogdet,
}
