"""Factor and solve within one tile. Both recurse, so that gemm does nearly all the work."""

import math

import numpy as np

from outcore.kernels.dense import blas

# OpenBLAS's own trsm and potrf run well below its gemm; they get only blocks this small.
_SOLVE_LEAF = 32
_FACTOR_LEAF = 512
# A call from Python costs about as much as this many flops.
_CALL_FLOPS = 2**20
# Multiplying by an inverse is twice as fast as substituting, but loosens the error bound by the
# triangle's (Skeel) condition number. So only small, well-conditioned blocks are inverted.
_LEAST_INVERTED, _MOST_INVERTED = 128, 256
_MOST_CONDITION = 32


def adjoint(matrix: np.ndarray) -> np.ndarray:
    """Return the conjugate transpose, which is a view if the matrix is real."""
    return matrix.T.conj() if matrix.dtype.kind == "c" else matrix.T


def _half(size: int) -> int:
    return (size // 2 + 15) // 16 * 16


def solve(t: np.ndarray, b: np.ndarray, *, lower: bool, left: bool) -> None:
    """Replace b by t⁻¹ b if `left`, or else by b t⁻¹, reading only one triangle of t."""
    size = len(t)
    if size <= _SOLVE_LEAF or b.size * size <= 4 * _CALL_FLOPS:
        blas.trsm(t, b, lower=lower, left=left)
        return
    first, second = slice(_half(size)), slice(_half(size), size)
    if lower != left:
        first, second = second, first
    solved, rest = (b[first], b[second]) if left else (b[:, first], b[:, second])
    solve(t[first, first], solved, lower=lower, left=left)
    if left:
        blas.gemm(rest, t[second, first], solved, -1)
    else:
        blas.gemm(rest, solved, t[first, second], -1)
    solve(t[second, second], rest, lower=lower, left=left)


def divide_by_adjoint(b: np.ndarray, lower: np.ndarray) -> None:
    """Replace b by b lower⁻ᴴ, for a Cholesky factor that has zeros above its diagonal."""
    size = len(lower)
    if size > _MOST_INVERTED:
        half = _half(size)
        divide_by_adjoint(b[:, :half], lower[:half, :half])
        blas.gemm(b[:, half:], b[:, :half], adjoint(lower[half:, :half]), -1)
        divide_by_adjoint(b[:, half:], lower[half:, half:])
    elif _LEAST_INVERTED <= size <= len(b) // 3 and (inverse := _invert_if_safe(lower)) is not None:
        blas.trmm(adjoint(inverse), b, lower=False, left=False)
    else:
        solve(adjoint(lower), b, lower=False, left=False)


def _invert_if_safe(lower: np.ndarray) -> np.ndarray | None:
    inverse = np.array(lower, order="C")
    if blas.trtri(inverse):
        return None
    condition = (abs(inverse) @ abs(lower).sum(axis=1)).max()
    return inverse if condition <= _MOST_CONDITION else None


def solve_stack(t: np.ndarray, b: np.ndarray, *, lower: bool) -> None:
    """Replace b by t⁻¹ b, for stacks of matrices with `t` broadcast."""
    batch = b.shape[:-2]
    if t.shape[-1] * math.prod(b.shape[-2:]) <= 2**13 and math.prod(batch) > t.shape[-1]:
        _substitute(t, b, lower=lower)
        return
    t = t if t.shape[:-2] == batch else np.broadcast_to(t, (*batch, *t.shape[-2:]))
    for position in np.ndindex(batch):
        solve(t[position], b[position], lower=lower, left=True)


def _substitute(t: np.ndarray, b: np.ndarray, *, lower: bool) -> None:
    """Solve many small systems together, a row of all of them at a time."""
    size = t.shape[-1]
    for row in range(size) if lower else reversed(range(size)):
        known = slice(row) if lower else slice(row + 1, size)
        b[..., row, :] -= np.einsum("...k,...kj->...j", t[..., row, known], b[..., known, :])
        b[..., row, :] /= t[..., row, row, None]


def factor(a: np.ndarray) -> int:
    """Overwrite `a` with its Cholesky factor. Return 0, or the first bad pivot, from 1."""
    size = len(a)
    if size <= _FACTOR_LEAF:
        info = blas.potrf(a)
        blas.clear_upper(a)
        # LAPACK lets NaN and infinite pivots through.
        unbounded = np.flatnonzero(~np.isfinite(a.diagonal()[: info - 1 if info else size]))
        return int(unbounded[0]) + 1 if unbounded.size else info
    half = _half(size)
    top, below, corner = a[:half, :half], a[half:, :half], a[half:, half:]
    a[:half, half:] = 0
    if pivot := factor(top):
        return pivot
    divide_by_adjoint(below, top)
    blas.rank_update(corner, below, -1, conjugate=True)
    pivot = factor(corner)
    return half + pivot if pivot else 0


def fill_failed(a: np.ndarray) -> None:
    """Write TensorFlow's result for a matrix that is not positive definite."""
    a[...] = 0
    np.copyto(a, not_a_number(a.dtype), where=np.tri(len(a), dtype=bool))


def not_a_number(dtype: np.dtype) -> np.ndarray:
    """Return a NaN of `dtype`. A complex one is NaN in both components."""
    return np.array(complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)


def used_rows(block: np.ndarray) -> int:
    """Count the rows that are left once the zero rows at the end are trimmed."""
    if block[-1, -1] != 0:
        return len(block)
    # In a banded matrix the last column reaches furthest, so only the rows below it are searched.
    known = _count_to_last_nonzero(block[:, -1])
    return known + _count_to_last_nonzero(np.asarray(block[known:].any(axis=1)))


def _count_to_last_nonzero(values: np.ndarray) -> int:
    occupied = np.flatnonzero(values)
    return int(occupied[-1]) + 1 if occupied.size else 0


def factor_each(stack: np.ndarray) -> np.ndarray:
    """Factor each matrix of a stack, filling the failed ones with NaN. Return the pivots."""
    pivots = np.zeros(stack.shape[:-2], int)
    for position in np.ndindex(pivots.shape):
        pivots[position] = factor(stack[position])
        if pivots[position]:
            fill_failed(stack[position])
    return pivots
