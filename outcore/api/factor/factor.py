"""A Cholesky factorization as an object, which solves and samples in the user's row order."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from outcore.api.core.conversion import TensorLike, as_integer, as_node, is_flag
from outcore.api.core.options import RunOptions, new_session
from outcore.api.factor.error import estimate_error
from outcore.api.factor.refinement import refine_solution
from outcore.api.tensor import Tensor
from outcore.base.dtypes import LINALG, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.display import factor_view
from outcore.graph.array import elementwise
from outcore.graph.array.elementwise import cast
from outcore.graph.array.views import dense, unit_axes
from outcore.graph.core.leaves import Constant, Full, constant
from outcore.graph.core.node import Node
from outcore.graph.core.records import RecordCopy
from outcore.graph.gradients.origins import Stored
from outcore.graph.linalg.cholesky.checks import choose_checks
from outcore.graph.linalg.cholesky.low_rank.kernel_matrices import find_points
from outcore.graph.linalg.cholesky.low_rank.op import (
    LowRankPart,
    LowRankSweeps,
    factor_to_tolerance,
)
from outcore.graph.linalg.cholesky.op import Cholesky, cho_inverse, logdet
from outcore.graph.linalg.cholesky.sparse.op import SparseCholesky, SparsePart, SparseSweeps
from outcore.graph.linalg.matrices import DiagonalMatrix
from outcore.graph.linalg.solve import solve
from outcore.scheduling import computing

_REFINING_STEPS = 2


def cho_factor(
    a: TensorLike,
    ordering: Any = "auto",
    tolerance: float | None = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = False,
    allow_singular: bool = False,
) -> Factor:
    """The Cholesky factorization of a symmetric or Hermitian positive definite matrix.

    A sparse matrix is reordered to reduce its fill. `ordering` is "auto", which uses nested
    dissection unless the given order is as good; "natural"; or a permutation `p`, for which
    `a[p][:, p]` is factored. Planning holds a sparse matrix in this process, but never its factor.

    With a `tolerance`, a dense or `pairwise` matrix gets a factor of low-rank tiles. If both are
    scaled so that the matrix has a diagonal of ones, each tile of L Lᴴ is within twice `tolerance`
    of the matrix's, in the 2-norm. For a `pairwise` matrix, "auto" then sorts the points.

    Nothing runs until a result is computed, and every run factors anew: `oc.save` and `persist`
    factor once. A run raises if the two triangles differ, unless the upper one is empty:
    `oc.tril(a)` says that the lower one is meant. With `lower=False`, they swap roles. It raises
    `numpy.linalg.LinAlgError`, naming a row, if `a` is not finite and positive definite, whatever
    `check_finite` is. A pivot as small as its own error counts as zero; `allow_singular` accepts
    it, which is sound for drawing samples. `a` is never overwritten.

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
    matrix = matrix if lower else elementwise.adjoint(matrix)
    check_dtype(op, "the matrix", matrix.dtype, LINALG)
    order = _check_ordering(ordering, matrix.shape[0])
    checks = choose_checks(op, matrix, "hermitian or lower", bool(allow_singular))
    if tolerance is not None:
        _check_tolerance(tolerance, matrix)
        if matrix.size and (isinstance(order, str) or find_points(matrix)):
            low_rank = factor_to_tolerance(matrix, order, float(tolerance), checks)
            return LowRankFactor(low_rank, matrix.shape[0], matrix)
    if matrix.sparse and matrix.size:
        return SparseFactor(SparseCholesky(matrix, order, checks), matrix.shape[0], matrix)
    if isinstance(order, Node) and matrix.size:
        raise InvalidArgumentError(
            f"{op}: a dense matrix keeps its order, unless it is made by oc.pairwise and has a "
            "tolerance; leave out `ordering`"
        )
    return Factor(Cholesky(dense(matrix), True, checks), matrix.shape[0], matrix)


def _check_tolerance(tolerance: Any, matrix: Node) -> None:
    least = 100 * np.finfo(matrix.dtype).eps
    if not isinstance(tolerance, Real) or not least <= tolerance < 1:
        wider = ", or use double precision" if least > 1e-10 else ""
        raise InvalidArgumentError(
            f"cho_factor: tolerance is {tolerance!r}; for {matrix.dtype.name}, give a number from "
            f"{1.05 * least:.2g} up to 1{wider}"
        )
    if matrix.sparse:
        raise InvalidArgumentError(
            "cho_factor: the factor of a sparse matrix is exact; leave out `tolerance`"
        )


def _check_ordering(ordering: Any, size: int) -> str | Node:
    if isinstance(ordering, str) and ordering in ("auto", "natural"):
        return ordering
    if is_flag(ordering):  # SciPy has `lower` in this place.
        raise InvalidArgumentError(f"cho_factor: ordering is {ordering}; write lower={ordering}")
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
    """The lazy factorization `A[p][:, p] = L Lᴴ` from `oc.cho_factor`, `oc.save` or `oc.open`.

    Only `lower` has the order `p`. All other arguments and results have the rows of `A`.

    >>> f = oc.cho_factor(np.diag([4.0, 16.0]))
    >>> f.inverse_diagonal().compute()
    array([0.25  , 0.0625])
    """

    _kind = "dense"
    __array_ufunc__ = None  # Otherwise NumPy would take a factor for an element of an array.

    def __init__(self, node: Node, size: int = 0, matrix: Node | None = None) -> None:
        if not isinstance(node, Node):
            raise UnsupportedError("a Factor is not made directly; use oc.cho_factor")
        self._node, self._matrix = node, matrix
        self.shape, self.dtype = (size, size), node.dtype

    def __repr__(self) -> str:
        return factor_view.factor_text(self._node, self.shape, self._kind)

    def _repr_html_(self) -> str:
        return factor_view.factor_html(self._node, self.shape, self._kind)

    def _as_operand(self, op: str) -> Node:
        if op not in ("plan", "save"):
            raise UnsupportedError(
                f"{op}: a Factor is not a tensor; use its solve, logdet or sample, or its .lower"
            )
        is_records = self._kind != "dense" and isinstance(self._node, Constant)
        return RecordCopy(self._node) if is_records else self._node  # type: ignore[arg-type]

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
        With a tolerance it takes about a third as many flops as solving for the whole identity.

        >>> oc.cho_factor([[4.0]]).inverse_diagonal().compute()
        array([0.25])
        """
        return self._get_part("inverse_diagonal")

    def solve(self, b: TensorLike, refine: bool | int = False) -> Tensor:
        """Solve `A @ x = b`, for a vector or a matrix `b`. `x` is dense, even if `b` is sparse.

        `refine=True` improves `x` by two steps against `A` itself, and a number gives that many
        steps. Each is a product and a solve. A run raises `ConvergenceError` if they were too few.

        >>> oc.cho_factor(4 * np.eye(2)).solve([4.0, 8.0]).compute()
        array([1., 2.])
        """
        steps = refine * _REFINING_STEPS if isinstance(refine, bool | np.bool_) else refine
        steps = as_integer(steps, "solve", "refine", 0)
        solve = partial(self._apply, "solve", solves=True, adjoints=(False, True))
        operand = Tensor(as_node(b, "solve"))
        x = solve(operand)
        if not steps or not x.size:
            return x
        matrix = self._require_matrix("solve")
        columns = Tensor(unit_axes(cast(dense(operand._node), x.dtype), (*x.shape, 1)[:2]))
        return Tensor(unit_axes(refine_solution(matrix, solve, columns, steps)._node, x.shape))

    def sample(self, z: TensorLike, precision: bool = False) -> Tensor:
        """Turn standard normal columns `z` into draws with covariance `A`, or `A`⁻¹ if `precision`.

        >>> oc.cho_factor([[4.0]]).sample([1.0], precision=True).compute()
        array([0.5])
        """
        return self._apply("sample", z, solves=bool(precision), adjoints=(bool(precision),))

    def whiten(self, b: TensorLike) -> Tensor:
        """`w` with `wᴴ w = bᴴ A⁻¹ b`, at half the cost of `solve`. It undoes `sample`.

        >>> oc.cho_factor(4 * np.eye(2)).whiten([4.0, 8.0]).compute()
        array([2., 4.])
        """
        return self._apply("whiten", b, solves=True, adjoints=(False,))

    def error(self) -> Tensor:
        """An estimate of ‖A - L Lᴴ‖₂ / ‖A‖₂, from a few products with `A` in double precision.

        >>> float(oc.cho_factor([[4.0, 2.0], [2.0, 10.0]]).error()) < 1e-15
        True
        """
        product = partial(self._apply, "error", solves=False, adjoints=(True, False))
        return estimate_error(self._require_matrix("error"), product)

    def _require_matrix(self, op: str) -> Node:
        if self._matrix is None:
            raise UnsupportedError(
                f"{op}: a factor's store does not hold the matrix; use the factor that "
                "oc.save(oc.cho_factor(a), path) returns, which costs little if it is finished"
            )
        return self._matrix

    def persist(self, **options: Unpack[RunOptions]) -> Factor:
        """Factor into scratch, for use in several runs. The scratch goes when the result does.

        >>> f = oc.cho_factor(4 * np.eye(2)).persist()
        >>> f.solve([4.0, 8.0]).compute()
        array([1., 2.])
        """
        session = new_session("persist", options)
        (store,) = computing.persist(session, [self._as_operand("save")])
        return type(self)(Stored(store, self._node), self.shape[0], self._matrix)

    def _make_identity(self) -> Node:
        return DiagonalMatrix(Full(self.shape[:1], self.dtype, 1), self.shape)

    def _invert(self) -> Tensor:
        if self._kind == "dense":
            return Tensor(cho_inverse(self._node, is_trusted=True))
        return self.solve(Tensor(self._make_identity()))

    def _get_part(self, part: str) -> Tensor:
        if part == "permutation":
            return Tensor(constant(np.arange(self.shape[0], dtype=np.int64)))
        if part == "inverse_diagonal":
            inverse = Tensor(solve(self._node, self._make_identity(), lower=True))
            return (inverse * inverse.conj()).real.sum(0)
        return Tensor(logdet(self._node, is_trusted=True) if part == "logdet" else self._node)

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
        for adjoint in adjoints:
            triangle = elementwise.adjoint(self._node) if adjoint else self._node
            if solves:
                columns = solve(triangle, columns, lower=not adjoint)
            else:
                columns = (Tensor(triangle) @ Tensor(columns))._node
        return columns


class SparseFactor(Factor):
    """A factor whose node stands for the records of a supernodal factorization."""

    _kind = "sparse"

    def _get_part(self, part: str) -> Tensor:
        return Tensor(SparsePart(self._node, part, self.shape[0], self.dtype))

    def _sweep(self, columns: Node, solves: bool, adjoints: tuple[bool, ...]) -> Node:
        return SparseSweeps(self._node, columns, solves, adjoints)


class LowRankFactor(Factor):
    """A factor whose node stands for the records of a tile low-rank factorization."""

    _kind = "low-rank"

    def _get_part(self, part: str) -> Tensor:
        return Tensor(LowRankPart(self._node, part, self.shape[0], self.dtype))

    def _sweep(self, columns: Node, solves: bool, adjoints: tuple[bool, ...]) -> Node:
        return LowRankSweeps(self._node, columns, solves, adjoints)
