"""QR and least squares, for matrices of any number of rows."""

from __future__ import annotations

from numbers import Real

import numpy as np

from outcore.api.conversion import TensorLike, as_node, as_nodes
from outcore.api.tensor import Tensor
from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError, SingularMatrixError
from outcore.graph.array.elementwise import cast
from outcore.graph.array.reduce import FLOAT64
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.node import Node
from outcore.graph.linalg.tall import qr as factors
from outcore.graph.linalg.tall.least_squares import LeastSquares, fit_least_squares

EPSILON = float(np.finfo(np.float64).eps)


def find_float_dtype(*operands: Node) -> np.dtype:
    """Return the dtype in which NumPy's linear algebra gives results for these operands."""
    return np.result_type(*(FLOAT64 if x.dtype.kind in "biu" else widen(x.dtype) for x in operands))


def as_float_matrix(x: Node, op: str) -> Node:
    """Check that `x` is one matrix, and convert it to a type that LAPACK takes."""
    if x.ndim != 2:
        raise InvalidArgumentError(f"{op}: expected one matrix, got shape {x.shape}; reshape it")
    return cast(x, find_float_dtype(x))


def qr(x: TensorLike) -> tuple[Tensor, Tensor]:
    """The reduced factors `(q, r)` of a tall matrix, with `q @ r == x`.

    `q` has orthonormal columns at any condition or rank, and the diagonal of `r` is not negative.
    `r` takes one pass over `x`, and `q` a second. Both are dense. A task holds about ten matrices
    of the size of `r`.

    >>> q, r = oc.qr([[3.0], [4.0]])
    >>> oc.compute(q.T, r)
    (array([[0.6, 0.8]]), array([[5.]]))
    """
    q, r = factors.qr(dense(as_float_matrix(as_node(x, "qr"), "qr")))
    return Tensor(q), Tensor(r)


def lstsq(x: TensorLike, y: TensorLike, ridge: float = 0, *, shortest: bool = False) -> Tensor:
    """The coefficients `w` that minimise ‖x @ w - y‖² + ridge ‖w‖², for a vector or a matrix `y`.

    It is backward stable, works in double precision, and reads `x` and `y` once. If the columns of
    `x` are dependent to within rounding, whatever their scales, that is an error, unless there is
    a `ridge`, or `shortest` asks for the shortest of the many solutions.

    >>> oc.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0]).compute()
    array([1., 2.])
    """
    if not isinstance(ridge, Real) or not 0 <= float(ridge) < np.inf:
        raise InvalidArgumentError(f"lstsq: ridge is {ridge!r}; give a finite number from 0 up")
    if shortest not in (True, False):
        raise InvalidArgumentError(f"lstsq: shortest is {shortest!r}; give True or False")
    return fit_coefficients(*as_nodes("lstsq", x, y), float(ridge), None, bool(shortest))[0]


def fit_coefficients(
    x: Node, y: Node, ridge: float, cutoff: float | None, shortest: bool = True
) -> tuple[Tensor, LeastSquares]:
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
    fit = fit_least_squares(matrix, targets, ridge, cutoff, scales, shortest)
    return Tensor(unit_axes(cast(fit, find_float_dtype(x, y)), x.shape[1:] + y.shape[1:])), fit
