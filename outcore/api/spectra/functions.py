"""`oc.svd` and `oc.eigh`."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from outcore.api.conversion import TensorLike, as_integer, as_node
from outcore.api.spectra.hermitian import find_phases, solve_hermitian
from outcore.api.spectra.lanczos import ROUNDING, Pairs, Problem
from outcore.api.spectra.passes import Array, Passes
from outcore.api.spectra.singular import TallForm, find_triplets
from outcore.api.tall import as_float_matrix
from outcore.api.tensor import Tensor
from outcore.base.dtypes import real_of
from outcore.base.errors import InvalidArgumentError
from outcore.base.warning import warn
from outcore.graph.array.reduce import widest
from outcore.graph.core.node import Node
from outcore.graph.linalg.matrices import check_matrices
from outcore.graph.linalg.spectrum import Values, Vectors
from outcore.graph.origins import Stored
from outcore.storage.formats.arrays import MemoryArray


def svd(
    x: TensorLike,
    k: int,
    center: bool = False,
    *,
    tolerance: float = 1e-7,
    max_passes: int = 300,
    checkpoint: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest singular values `s`, largest first, and their vectors, as `(u, s, vh)`.

    This runs when it is called, with the options of `compute`. `center` first subtracts the
    columns' means, without making a sparse `x` dense, so `u * s` are the principal components.

    Each triplet is exact for a matrix within `tolerance * s[0]` of `x`, or there is a warning. In
    each row of `vh`, the first of the largest entries is positive. With a `checkpoint` folder, the
    same call carries on after a crash. `oc.grad` flows through `s`.

    >>> u, s, vh = oc.svd([[3.0, 0.0], [0.0, -4.0], [0.0, 0.0]], 1)
    >>> s.compute(), (u * s @ vh)[1].compute().round(9) + 0
    (array([4.]), array([ 0., -4.]))
    """
    op, matrix = "svd", as_float_matrix(as_node(x, "svd"), "svd")
    count, most_passes = _check_request(op, matrix, k, tolerance, max_passes)
    passes = Passes(op, options, checkpoint)
    form = TallForm(Tensor(matrix), bool(center), passes)
    u, s, v, error = find_triplets(form, count, tolerance, most_passes)
    _warn_if_inaccurate(op, error, tolerance)
    u, v = (v, u) if form.is_flipped else (u, v)
    phases = find_phases(passes, v)
    left, right = (_hold_vectors(passes, matrix, each, phases) for each in (u, v))
    return left, _hold_values(op, matrix, s, left, right), right.conj().T


def eigh(
    a: TensorLike,
    k: int,
    *,
    tolerance: float = 1e-7,
    max_passes: int = 300,
    checkpoint: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The `k` highest eigenvalues of a Hermitian matrix, highest first, and their vectors.

    The result is `(w, v)`. This runs when it is called, as `svd` does, and takes the same options.
    Each pair is exact for a matrix within `tolerance` times the 2-norm of `a`, or there is a
    warning. In each column of `v`, the first of the largest entries is positive.
    For the lowest eigenvalues, pass `-a`.

    >>> w, v = oc.eigh([[2.0, 1.0], [1.0, 2.0]], 1)
    >>> w.compute(), v.compute().round(3).T
    (array([3.]), array([[0.707, 0.707]]))
    """
    op, matrix = "eigh", as_float_matrix(as_node(a, "eigh"), "eigh")
    check_matrices(op, matrix, square=True)
    count, most_passes = _check_request(op, matrix, k, tolerance, max_passes)

    def measure_error(pairs: Pairs) -> float:
        return max(ROUNDING, pairs.residuals.max() / (pairs.norm or 1))

    passes, size, dtype = Passes(op, options, checkpoint), matrix.shape[0], widest(matrix.dtype)
    problem = Problem(size, dtype, count, lambda pairs: measure_error(pairs) <= tolerance, passes)
    pairs = solve_hermitian(problem, Tensor(matrix), most_passes)
    _warn_if_inaccurate(op, measure_error(pairs), tolerance)
    vectors = _hold_vectors(passes, matrix, pairs.vectors, find_phases(passes, pairs.vectors))
    return _hold_values(op, matrix, pairs.values, vectors, vectors), vectors


def _check_request(op: str, x: Node, k: Any, tolerance: Any, max_passes: Any) -> tuple[int, int]:
    if (count := as_integer(k, op, "k", 1)) > min(x.shape):
        raise InvalidArgumentError(
            f"{op}: k is {count}, and the shape is {x.shape}; give at most {min(x.shape)}"
        )
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < 1:
        raise InvalidArgumentError(
            f"{op}: tolerance is {tolerance!r}; give a number between 0 and 1"
        )
    return count, as_integer(max_passes, op, "max_passes", 1)


def _warn_if_inaccurate(op: str, error: float, tolerance: float) -> None:
    if error > tolerance:
        warn(
            f"{op}: the error may be {error:.1e}, above the tolerance of {tolerance:g}; raise "
            "max_passes or the tolerance. A larger k also helps if the values lie close together"
        )


def _hold_vectors(passes: Passes, matrix: Node, vectors: Array, phases: np.ndarray) -> Tensor:
    """Return the vectors with their signs, as a tensor through which `grad` refuses to flow."""
    origin = Vectors(passes.op, matrix, vectors.shape, matrix.dtype)
    if isinstance(vectors, np.ndarray):
        return Tensor(Stored(MemoryArray((vectors * phases).astype(matrix.dtype)), origin))
    guarded = Stored(MemoryArray(phases), Vectors(passes.op, matrix, phases.shape, phases.dtype))
    return (vectors * Tensor(guarded)).astype(matrix.dtype)


def _hold_values(op: str, matrix: Node, values: np.ndarray, left: Tensor, right: Tensor) -> Tensor:
    origin = Values(op, matrix, left._node, right._node, real_of(matrix.dtype))
    return Tensor(Stored(MemoryArray(values.astype(origin.dtype)), origin))
