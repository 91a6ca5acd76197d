"""Products, factorizations, solves, and the parts of a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.api.core.conversion import (
    TensorLike,
    as_integer,
    as_node,
    as_nodes,
    as_operand,
    is_flag,
)
from outcore.api.factor.factor import Factor
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array import elementwise
from outcore.graph.array.views import dense, matrix_transpose
from outcore.graph.core.leaves import constant
from outcore.graph.core.node import Node
from outcore.graph.linalg import matrices
from outcore.graph.linalg.checks.structure import find_triangles
from outcore.graph.linalg.cholesky import op as factors
from outcore.graph.linalg.matmul import op as products
from outcore.graph.linalg.solve import solve

# These are SciPy's names for whether a matrix is transposed, and whether it is the adjoint.
_TRANS: dict[Any, tuple[bool, bool]] = {
    name: (at == 1, at == 2) for at, letter in enumerate("NTC") for name in (at, letter)
}


def _transpose_if(x: Node, wanted: Any) -> Node:
    return matrix_transpose(x) if wanted and x.ndim > 1 else x


def matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    sparse: bool | None = None,
) -> Tensor:
    """`a @ b` as in NumPy, for vectors, matrices and batches, dense or sparse.

    A product of two sparse matrices is sparse unless it is expected to fill in, and any other is
    dense. `sparse=True` or `sparse=False` fixes the kind of the result, whatever the data.

    >>> oc.matmul(np.ones((3, 2)), np.ones(3), transpose_a=True).compute()
    array([3., 3.])
    """
    left, right = as_nodes("matmul", a, b)
    left, right = _transpose_if(left, transpose_a), _transpose_if(right, transpose_b)
    return Tensor(products.matmul(left, right, sparse=sparse))


def sparse_matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    *,
    sparse: bool | None = None,
) -> Tensor:
    """A product that skips zeros, of sparse operands or of dense ones that hold many.

    Each tile's density is measured, so the hints do not affect finite results. They say whose
    zeros cancel a NaN or an infinity, as in TensorFlow. A sparse operand's always do, so it is an
    error to hint only a dense one beside it. 16-bit floats give float32. `sparse` fixes the kind of
    the result, as in `matmul`.

    >>> a, b = np.array([[0.0, 2.0]]), np.array([[np.nan], [3.0]])
    >>> oc.sparse_matmul(a, b, a_is_sparse=True).compute()
    array([[6.]])
    """
    left, right = as_nodes("sparse_matmul", a, b)
    if bool(a_is_sparse) == right.sparse != left.sparse == bool(b_is_sparse):
        hinted, other = "ab" if a_is_sparse else "ba"
        raise InvalidArgumentError(
            f"sparse_matmul: only the zeros of {other} are skipped, since it is sparse and "
            f"{hinted} is dense; leave out {hinted}_is_sparse (--{hinted}-is-sparse)"
        )
    left, right = _transpose_if(left, transpose_a), _transpose_if(right, transpose_b)
    return Tensor(products.sparse_matmul(left, right, a_is_sparse, b_is_sparse, sparse))


def cholesky(
    a: TensorLike,
    lower: bool = True,
    *,
    overwrite_a: bool = False,
    check_finite: bool = False,
    allow_singular: bool = False,
) -> Tensor:
    """The lower factor `L` of each matrix, with `L @ L.conj().mT == a`.

    Only the lower triangle is used, as in NumPy. It is an error if that is empty and the upper one
    is not, and a warning if they are seen to differ. With `lower=False`, it is the upper factor,
    from the upper triangle. A sparse matrix costs only the tiles that fill in, but keeps its order:
    `cho_factor` reorders it.

    Computing the factor raises `numpy.linalg.LinAlgError`, naming the pivot, if a matrix is not
    finite and positive definite, whatever `check_finite` is. A pivot as small as its rounding error
    counts as zero; `allow_singular` accepts it, which is sound for drawing samples. `a` is never
    overwritten.

    >>> oc.cholesky([[4.0, 0.0], [2.0, 10.0]]).compute()
    array([[2., 0.],
           [1., 3.]])
    """
    matrix = as_node(a, "cholesky")
    factor = factors.cholesky(
        matrix if lower else elementwise.adjoint(matrix), allow_singular=bool(allow_singular)
    )
    return Tensor(factor if lower else elementwise.adjoint(factor))


def _require_finite(op: str, x: Node, wanted: bool) -> Node:
    return elementwise.elementwise(elementwise.REQUIRE_FINITE, x, op=op) if wanted else x


def solve_triangular(
    a: TensorLike,
    b: TensorLike,
    lower: bool | None = None,
    transpose: bool = False,
    adjoint: bool = False,
    *,
    trans: int | str = "N",
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = False,
) -> Tensor:
    """Solve `T @ x = b` for the `lower` or upper triangle of `a`, or its transpose or adjoint.

    Without `lower`, `a` must be lower triangular, and an entry above its diagonal is an error.
    `b` is a vector or a matrix, and batches broadcast. If the diagonal holds a zero, computing the
    solution raises `numpy.linalg.LinAlgError`, naming the row. `trans`, `unit_diagonal` and
    `check_finite` are SciPy's, and `b` is never overwritten.

    >>> oc.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [4.0, 3.0]).compute()
    array([2., 1.])
    """
    matrix, rhs = as_nodes("solve_triangular", a, b)
    if lower is not None and not is_flag(lower):  # SciPy has `trans` in this place.
        raise InvalidArgumentError(
            f"solve_triangular: lower is {lower!r}; give True or False, and give trans= by name"
        )
    if trans not in _TRANS or (_TRANS[trans] != (False, False) and (transpose or adjoint)):
        raise InvalidArgumentError(
            f"solve_triangular: trans is {trans!r}; give 'N', 'T' or 'C', and then leave out "
            "transpose and adjoint"
        )
    transpose, adjoint = transpose or _TRANS[trans][0], adjoint or _TRANS[trans][1]
    op, held = "solve_triangular", find_triangles(matrix)
    checks_triangle, is_lower = lower is None and "upper" in held, lower is None or bool(lower)
    if held == {"upper" if is_lower else "lower"}:
        raise InvalidArgumentError(
            f"{op}: the matrix is {held.pop()} triangular, so pass lower={not is_lower}; to solve "
            "with its transpose, pass transpose=True as well"
        )
    matrix, rhs = (_require_finite(op, each, check_finite) for each in (matrix, rhs))
    if unit_diagonal:
        strict = matrices.Tril(matrix, -1) if is_lower else matrices.triu(matrix, 1)
        if checks_triangle:
            strict = elementwise.ufunc(np.add, strict, matrices.triu(matrix, 1))
        matrix = matrices.add_diagonal(strict, constant(1, matrix.dtype))
    flipped = bool(transpose) != bool(adjoint)
    matrix = _transpose_if(elementwise.conjugate(matrix) if adjoint else matrix, flipped)
    return Tensor(solve(matrix, rhs, is_lower != flipped, op, checks_triangle))


def cho_solve(
    factor: TensorLike, b: TensorLike, *, overwrite_b: bool = False, check_finite: bool = False
) -> Tensor:
    """Solve `A @ x = b`, given the lower Cholesky factor of `A`, or a `Factor`.

    An entry above the diagonal is an error, unless SciPy's pair `(factor, lower)` says which
    triangle is meant. `check_finite` is SciPy's, and `b` is never overwritten.

    >>> oc.cho_solve(oc.cholesky(4 * oc.eye(2)), [4.0, 8.0]).compute()
    array([1., 2.])
    """
    op = "cho_solve"
    if isinstance(factor, Factor):
        return factor.solve(Tensor(_require_finite(op, as_node(b, op), check_finite)))
    operands = as_nodes(op, _unpack_pair(op, factor), b)
    return Tensor(factors.cho_solve(*(_require_finite(op, x, check_finite) for x in operands)))


def _unpack_pair(op: str, factor: TensorLike) -> TensorLike:
    """Turn SciPy's `(factor, lower)` into a lower factor, and leave anything else as it is."""
    if type(factor) is not tuple or len(factor) != 2 or not is_flag(factor[1]):
        return factor
    # SciPy leaves the matrix's own entries in the other triangle.
    stored = as_node(factor[0], op)
    return Tensor(matrices.Tril(stored if factor[1] else elementwise.adjoint(stored)))


def cho_inverse(factor: TensorLike) -> Tensor:
    """The inverse of `A`, given its factor in any form that `cho_solve` takes.

    >>> oc.cho_inverse([[2.0]]).compute()
    array([[0.25]])
    """
    if isinstance(factor, Factor):
        return factor._invert()
    return Tensor(factors.cho_inverse(as_node(_unpack_pair("cho_inverse", factor), "cho_inverse")))


def logdet(factor: TensorLike) -> Tensor:
    """log det `A`, given its lower or upper Cholesky factor, a `Factor`, or SciPy's pair.

    A matrix with entries in both triangles is an error.

    >>> round(float(oc.logdet(oc.cholesky(np.e * oc.eye(3)))), 9)
    3.0
    """
    if isinstance(factor, Factor):
        return factor.logdet()
    return Tensor(factors.logdet(as_node(_unpack_pair("logdet", factor), "logdet")))


def diagonal(a: TensorLike, offset: int = 0) -> Tensor:
    """A diagonal of each matrix, that is, of the last two axes.

    >>> oc.diagonal([[1, 2], [3, 4]]).compute()
    array([1, 4])
    """
    op = "diagonal"
    return Tensor(matrices.Diagonal(as_node(a, op), as_integer(offset, op, "offset")))


def trace(a: TensorLike, offset: int = 0) -> Tensor:
    """The sum of `diagonal`.

    >>> oc.trace([[1, 2], [3, 4]]).item()
    5
    """
    return diagonal(a, offset).sum(-1)


def tril(a: TensorLike, k: int = 0) -> Tensor:
    """Each matrix with zeros above diagonal `k`.

    >>> oc.tril([[1, 2], [3, 4]]).compute()
    array([[1, 0],
           [3, 4]])
    """
    return Tensor(matrices.Tril(as_node(a, "tril"), as_integer(k, "tril", "k")))


def triu(a: TensorLike, k: int = 0) -> Tensor:
    """Each matrix with zeros below diagonal `k`.

    >>> oc.triu([[1, 2], [3, 4]]).compute()
    array([[1, 2],
           [0, 4]])
    """
    return Tensor(matrices.triu(as_node(a, "triu"), as_integer(k, "triu", "k")))


def add_diagonal(a: TensorLike, values: TensorLike) -> Tensor:
    """`a` with a number or a vector added to its diagonal. A sparse matrix stays sparse.

    >>> oc.add_diagonal(np.ones((2, 2)), 0.5).compute()
    array([[1.5, 1. ],
           [1. , 1.5]])
    """
    matrix, added = as_node(a, "add_diagonal"), as_operand(values, "add_diagonal")
    if not isinstance(added, Node):
        added = constant(added, elementwise.ufunc(np.add, dense(matrix), added).dtype)
    return Tensor(matrices.add_diagonal(matrix, added))
