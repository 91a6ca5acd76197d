"""QR and least squares, for matrices of any number of rows."""

from __future__ import annotations

from numbers import Real

import numpy as np

from outcore.api.core.conversion import TensorLike, as_node, as_nodes
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.views import dense
from outcore.graph.linalg.matrices import as_float_matrix
from outcore.graph.linalg.tall import qr as factors
from outcore.graph.linalg.tall.least_squares import fit_coefficients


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
    matrix, targets = as_nodes("lstsq", x, y)
    return Tensor(fit_coefficients(matrix, targets, float(ridge), None, bool(shortest))[0])
