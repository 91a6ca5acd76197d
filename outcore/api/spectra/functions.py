"""`oc.svd` and `oc.eigh`."""

from __future__ import annotations

from numbers import Real
from typing import Any, Unpack

import numpy as np

from outcore.api.core.conversion import TensorLike, as_integer, as_node
from outcore.api.core.options import RunOptions
from outcore.api.spectra.hermitian import find_phases, solve_hermitian
from outcore.api.spectra.pairs import ROUNDING, TINY, Pairs, Problem
from outcore.api.spectra.passes import Array, Passes
from outcore.api.spectra.singular import TallForm, find_triplets
from outcore.api.tensor import Tensor
from outcore.base.dtypes import real_of, widest
from outcore.base.errors import ConvergenceError, InvalidArgumentError
from outcore.graph.core.node import Node
from outcore.graph.gradients.origins import Stored
from outcore.graph.linalg.matrices import as_float_matrix, check_matrices
from outcore.graph.linalg.spectrum import Values, Vectors
from outcore.storage.formats.in_memory.arrays import MemoryArray

# Whatever the tolerance, the share by which two triangles may differ is in this range.
_ASYMMETRIES = 1e-12, 1e-6


def svd(
    x: TensorLike,
    k: int,
    center: bool = False,
    *,
    tolerance: float = 1e-7,
    max_passes: int = 300,
    checkpoint: Any = None,
    **options: Unpack[RunOptions],
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest singular values `s`, largest first, and their vectors, as `(u, s, vh)`.

    This runs when it is called, with the options of `compute`. `center` first subtracts the
    columns' means, without making a sparse `x` dense, so `u * s` are the principal components.

    Each triplet is exact for a matrix within `tolerance * s[0]` of `x`, and a small value is also
    judged by its own size. Otherwise there is a `ConvergenceError`, whose `reached` is the result
    so far. In each row of `vh`, the first of the largest entries is positive. With a `checkpoint`
    folder, the same call carries on after a crash. `oc.grad` flows through `s`.

    >>> u, s, vh = oc.svd([[3.0, 0.0], [0.0, -4.0], [0.0, 0.0]], 1)
    >>> s.compute(), (u * s @ vh)[1].compute().round(9) + 0
    (array([4.]), array([ 0., -4.]))
    """
    op, matrix = "svd", as_float_matrix(as_node(x, "svd"), "svd")
    count, most_passes = _check_request(op, matrix, k, tolerance, max_passes)
    passes = Passes(op, options, checkpoint)
    form = TallForm(Tensor(matrix), bool(center), passes)
    with np.errstate(all="ignore"):  # What overflows is noticed, and found in another way.
        pairs = find_triplets(form, count, tolerance, most_passes)
    u, v = (pairs.vectors, pairs.left) if form.is_flipped else (pairs.left, pairs.vectors)
    phases = find_phases(passes, v)
    left, right = (_hold_vectors(passes, matrix, each, phases) for each in (u, v))
    result = left, _hold_values(op, matrix, pairs.values, left, right), right.conj().T
    _check_accuracy(passes, form.uncentred, pairs, tolerance, result)
    return result


def eigh(
    a: TensorLike,
    k: int,
    *,
    tolerance: float = 1e-7,
    max_passes: int = 300,
    checkpoint: Any = None,
    **options: Unpack[RunOptions],
) -> tuple[Tensor, Tensor]:
    """The `k` highest eigenvalues of a Hermitian matrix, highest first, and their vectors.

    The result is `(w, v)`. This runs when it is called, as `svd` does, and takes the same options.
    Each pair is exact for a matrix within `tolerance` times the 2-norm of `a`, or there is a
    `ConvergenceError`. In each column of `v`, the first of the largest entries is positive.
    For the lowest eigenvalues, pass `-a`.

    >>> w, v = oc.eigh([[2.0, 1.0], [1.0, 2.0]], 1)
    >>> w.compute(), v.compute().round(3).T
    (array([3.]), array([[0.707, 0.707]]))
    """
    op, matrix = "eigh", as_float_matrix(as_node(a, "eigh"), "eigh")
    check_matrices(op, matrix, square=True)
    count, most_passes = _check_request(op, matrix, k, tolerance, max_passes)

    def is_accurate(pairs: Pairs) -> bool:
        return pairs.measure_error(tolerance) <= tolerance

    passes = Passes(op, options, checkpoint)
    problem = Problem(matrix.shape[0], widest(matrix.dtype), count, is_accurate, passes)
    asymmetry = float(np.clip(4 * tolerance, *_ASYMMETRIES))
    with np.errstate(all="ignore"):  # What overflows is noticed, and refused.
        pairs = solve_hermitian(problem, Tensor(matrix), most_passes, asymmetry)
    vectors = _hold_vectors(passes, matrix, pairs.vectors, find_phases(passes, pairs.vectors))
    result = _hold_values(op, matrix, pairs.values, vectors, vectors), vectors
    _check_accuracy(passes, Tensor(matrix), pairs, tolerance, result)
    return result


def _check_request(op: str, x: Node, k: Any, tolerance: Any, max_passes: Any) -> tuple[int, int]:
    if (count := as_integer(k, op, "k", 1)) > min(x.shape):
        raise InvalidArgumentError(
            f"{op}: k is {count}, and the shape is {x.shape}; give at most {min(x.shape)}"
        )
    if not isinstance(tolerance, Real) or not ROUNDING <= float(tolerance) < 1:
        raise InvalidArgumentError(
            f"{op}: tolerance is {tolerance!r}; give a number between {ROUNDING:.0e} and 1"
        )
    return count, as_integer(max_passes, op, "max_passes", 1)


def _check_accuracy(
    passes: Passes, matrix: Tensor, pairs: Pairs, tolerance: float, result: tuple[Tensor, ...]
) -> None:
    if not (error := pairs.measure_error(tolerance)) <= tolerance:
        raise ConvergenceError(
            f"{passes.op}: the error may be {error:.1e}, above the tolerance of {tolerance:g}; "
            "raise max_passes or the tolerance. A larger k also helps if the values lie close "
            "together",
            result,
        )
    # Below this, rounding errors leave a value too few digits. That suits one that is zero because
    # the columns are dependent, but not one that is small because a row or a column is.
    limit = max(ROUNDING * pairs.norm / tolerance**0.5, TINY)
    if (is_lost := abs(pairs.values) < limit).any():
        sizes = (abs(matrix).max(axis).todense() for axis in range(1 + (passes.op == "svd")))
        if any(passes.load(((size > 0) & (size < limit)).any()) for size in sizes):
            known = int(is_lost.argmax())
            raise ConvergenceError(
                f"{passes.op}: a row or a column is below {limit:.1e}, and a value that small is "
                "lost to rounding; scale the rows and the columns alike, and nearer to 1"
                + (f", or give a k of {known}" if known else ""),
                result,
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
    if abs(values).max() > np.finfo(origin.dtype).max:
        raise InvalidArgumentError(f"{op}: a value overflows {origin.dtype}; scale the matrix down")
    return Tensor(Stored(MemoryArray(values.astype(origin.dtype)), origin))
