"""A Cholesky factorization as an object, which solves and samples in the user's row order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from outcore.api import linalg
from outcore.api.conversion import TensorLike, as_node, new_session
from outcore.api.sources import eye
from outcore.api.tensor import Tensor
from outcore.base.dtypes import LINALG, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.elementwise import cast
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.leaves import Constant, constant
from outcore.graph.core.node import Node
from outcore.graph.linalg.cholesky.sparse.op import FactorPart, FactorSweeps, SparseCholesky
from outcore.scheduling.computing import guard_call
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.lowering import end_in_stores, lower_graph
from outcore.scheduling.run import plan_run

# `error` runs this many steps of the power method, on this many random vectors at once.
_POWER_STEPS, _PROBES = 3, 4


def cho_factor(a: TensorLike, ordering: Any = "auto") -> Factor:
    """The Cholesky factorization of a positive definite matrix, from its lower triangle.

    A sparse matrix is reordered to reduce its fill. `ordering` is "auto", which uses nested
    dissection unless the given order is as good; "natural"; or a permutation `p`, for which
    `a[p][:, p]` is factored. Planning holds a sparse matrix in this process, but never its factor.

    Nothing runs until a result is computed, and every run factors anew: use `persist` to factor
    once. A run raises `numpy.linalg.LinAlgError`, naming a row, if `a` is not positive definite.

    >>> import scipy.sparse as sp
    >>> f = oc.cho_factor(sp.csr_array([[4.0, 2.0], [2.0, 10.0]]))
    >>> f.solve([6.0, 12.0]).compute()
    array([1., 1.])
    """
    op, matrix = "cho_factor", as_node(a, "cho_factor")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InvalidArgumentError(
            f"{op}: expected one square matrix, got shape {matrix.shape}; "
            "for a batch, use oc.cholesky"
        )
    matrix = cast(matrix, np.dtype(np.float64)) if matrix.dtype.kind in "biu" else matrix
    check_dtype(op, "the matrix", matrix.dtype, LINALG)
    order = _check_ordering(ordering, matrix.shape[0])
    if matrix.sparse and matrix.size:
        return _SparseFactor(SparseCholesky(matrix, order), matrix)
    if isinstance(order, Node) and matrix.size:
        raise InvalidArgumentError(
            f"{op}: a dense matrix has no fill to reduce, and keeps its order; leave out `ordering`"
        )
    return Factor(linalg.cholesky(Tensor(dense(matrix)))._node, matrix)


def _check_ordering(ordering: Any, size: int) -> str | Node:
    if isinstance(ordering, str) and ordering in ("auto", "natural"):
        return ordering
    order = np.array(ordering)
    is_integral = order.shape == (size,) and (order.dtype.kind in "iu" or not size)
    if not is_integral or not np.array_equal(np.sort(order), np.arange(size)):
        given = repr(ordering) if order.size < 9 else f"{order.dtype} of shape {order.shape}"
        raise InvalidArgumentError(
            f'cho_factor: ordering is {given}; give "auto", "natural", or each integer from 0 to '
            f"{size - 1} once"
        )
    return constant(order, np.dtype(np.int64))


class Factor:
    """The lazy factorization `A[p][:, p] = L Lᴴ` that `oc.cho_factor` returns.

    Only `lower` has the order `p`. All other arguments and results have the rows of `A`.

    >>> f = oc.cho_factor(np.diag([4.0, 16.0]))
    >>> f.inverse_diagonal().compute()
    array([0.25  , 0.0625])
    """

    def __init__(self, node: Node, matrix: Node) -> None:
        if not isinstance(node, Node):
            raise UnsupportedError("a Factor is not made directly; use oc.cho_factor")
        self._node, self._matrix = node, matrix
        self.shape, self.dtype = matrix.shape, matrix.dtype

    def __repr__(self) -> str:
        kind = "sparse" if self._matrix.sparse else "dense"
        return (
            f"<Factor of a {kind} {self.shape[0]:,} × {self.shape[1]:,} {self.dtype.name} matrix>"
        )

    def _as_operand(self, op: str) -> Node:
        if op != "plan":
            raise UnsupportedError(
                f"{op}: a Factor is not a tensor; use its solve, logdet or sample, or its .lower"
            )
        return self._node

    @property
    def lower(self) -> Tensor:
        """`L`, which is sparse if the matrix is.

        >>> oc.cho_factor([[4.0, 2.0], [2.0, 10.0]]).lower.compute()
        array([[2., 0.],
               [1., 3.]])
        """
        return self._get_part("lower")

    @property
    def permutation(self) -> Tensor:
        """`p`, as a tensor of integers. Computing it factors nothing.

        >>> oc.cho_factor(np.eye(3)).permutation.compute()
        array([0, 1, 2])
        """
        return self._get_part("permutation")

    def logdet(self) -> Tensor:
        """log det `A`.

        >>> round(float(oc.cho_factor(np.e * np.eye(3)).logdet()), 9)
        3.0
        """
        return self._get_part("logdet")

    def inverse_diagonal(self) -> Tensor:
        """The diagonal of `A`⁻¹, which holds the variances if `A` is a precision matrix.

        For a sparse matrix it takes about twice the factorization's flops, and as much scratch.

        >>> oc.cho_factor([[4.0]]).inverse_diagonal().compute()
        array([0.25])
        """
        return self._get_part("inverse_diagonal")

    def solve(self, b: TensorLike) -> Tensor:
        """Solve `A @ x = b`, for a vector or a matrix `b`. `x` is dense, even if `b` is sparse.

        >>> oc.cho_factor(4 * np.eye(2)).solve([4.0, 8.0]).compute()
        array([1., 2.])
        """
        return self._apply("solve", b, solves=True, adjoints=(False, True))

    def sample(self, z: TensorLike, precision: bool = False) -> Tensor:
        """Turn standard normal columns `z` into draws with covariance `A`, or `A`⁻¹ if `precision`.

        >>> oc.cho_factor([[4.0]]).sample([1.0], precision=True).compute()
        array([0.5])
        """
        return self._apply("sample", z, solves=bool(precision), adjoints=(bool(precision),))

    def error(self) -> Tensor:
        """An estimate of ‖A - L Lᴴ‖₂ / ‖A‖₂, from a few products with `A` in double precision.

        >>> float(oc.cho_factor([[4.0, 2.0], [2.0, 10.0]]).error()) < 1e-15
        True
        """
        if not self.shape[0]:
            return Tensor(constant(0.0))
        a = Tensor(self._matrix)
        below, diagonal = linalg.tril(a, -1), linalg.diagonal(a).real[:, None]

        def multiply(x: Tensor) -> Tensor:
            return below @ x + below.conj().T @ x + diagonal * x

        def multiply_gap(x: Tensor) -> Tensor:
            return multiply(x) - self._apply("error", x, solves=False, adjoints=(True, False))

        start = np.random.default_rng(0).standard_normal((self.shape[0], _PROBES))
        probes = Tensor(constant(start / np.linalg.norm(start, axis=0)))
        return _estimate_norm(multiply_gap, probes) / _estimate_norm(multiply, probes)

    def persist(self, **options: Any) -> Factor:
        """Factor into scratch, for use in several runs. The scratch goes when the result does.

        >>> f = oc.cho_factor(4 * np.eye(2)).persist()
        >>> f.solve([4.0, 8.0]).compute()
        array([1., 2.])
        """
        return Factor(self.lower.persist(**options)._node, self._matrix)

    def _get_part(self, part: str) -> Tensor:
        lower = Tensor(self._node)
        if part == "permutation":
            return Tensor(constant(np.arange(self.shape[0], dtype=np.int64)))
        if part == "inverse_diagonal":
            inverse = linalg.solve_triangular(lower, eye(self.shape[0], dtype=self.dtype))
            return (inverse * inverse.conj()).real.sum(0)
        return linalg.logdet(lower) if part == "logdet" else lower

    def _apply(self, op: str, b: TensorLike, solves: bool, adjoints: tuple[bool, ...]) -> Tensor:
        """Multiply `b` by L or Lᴴ for each of `adjoints` in turn, or by their inverses."""
        operand = as_node(b, op)
        if operand.ndim not in (1, 2) or operand.shape[0] != self.shape[0]:
            raise InvalidArgumentError(
                f"{op}: expected a vector or a matrix with {self.shape[0]} rows, got shape "
                f"{operand.shape}"
            )
        if operand.dtype.kind not in "biu":
            check_dtype(op, "the argument", operand.dtype, LINALG)
        columns = cast(dense(operand), np.result_type(self.dtype, operand.dtype))
        columns = unit_axes(columns, (*operand.shape, 1)[:2])
        return Tensor(unit_axes(self._sweep(columns, solves, adjoints), operand.shape))

    def _sweep(self, columns: Node, solves: bool, adjoints: tuple[bool, ...]) -> Node:
        lower, x = Tensor(self._node), Tensor(columns)
        for adjoint in adjoints:
            if solves:
                x = linalg.solve_triangular(lower, x, adjoint=adjoint)
            else:
                x = (lower.conj().T if adjoint else lower) @ x
        return x._node


class _SparseFactor(Factor):
    """Its node stands for the records of a supernodal factor."""

    def persist(self, **options: Any) -> Factor:
        if isinstance(self._node, Constant):
            return self
        session = new_session("persist", options)
        with guard_call(session, inputs_of([self._node])):
            lowered = lower_graph(
                session, [self._node], end_in_stores, bool(session.budget.workers)
            )
            run = plan_run(session, lowered, stored=lowered.results)
            run.execute()
            store: Any = run.schedule.places[lowered.results[0]]
            store.lease = session.hand_over_scratch()
        return _SparseFactor(Constant(store), self._matrix)

    def _get_part(self, part: str) -> Tensor:
        return Tensor(FactorPart(self._node, part, self.shape[0], self.dtype))

    def _sweep(self, columns: Node, solves: bool, adjoints: tuple[bool, ...]) -> Node:
        return FactorSweeps(self._node, columns, solves, adjoints)


def _estimate_norm(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run the power method for a Hermitian matrix on the unit columns of `x`."""
    for _ in range(_POWER_STEPS):
        x = multiply(x)
        # Scaling first keeps the squares of very large or small entries within range.
        scales = np.maximum(abs(x).max(0), np.finfo(np.float64).tiny)
        lengths = np.sqrt((abs(x / scales) ** 2).sum(0))
        x = x / scales / np.maximum(lengths, 1)
    return (scales * lengths).max()
