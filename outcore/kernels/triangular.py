"""Factoring and solving within one tile. Both recurse, so that gemm does nearly all the work."""

import numpy as np

from outcore.kernels import blas

# OpenBLAS's own trsm and potrf run well below its gemm; they get only blocks this small.
_SOLVE_LEAF = 32
_FACTOR_LEAF = 128
# A call from Python costs about as much as this many flops.
_CALL_FLOPS = 2**20


def adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.T.conj() if matrix.dtype.kind == "c" else matrix.T


def _half(size: int) -> int:
    return (size // 2 + 15) // 16 * 16


def solve(t: np.ndarray, b: np.ndarray, *, lower: bool, left: bool) -> None:
    """b = t⁻¹ b, or b t⁻¹, in place, reading only one triangle of t."""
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


def substitute(t: np.ndarray, b: np.ndarray, *, lower: bool) -> None:
    """b = t⁻¹ b in place for a stack of small matrices, a row of all of them at a time."""
    size = t.shape[-1]
    for row in range(size) if lower else reversed(range(size)):
        known = slice(row) if lower else slice(row + 1, size)
        b[..., row, :] -= np.einsum("...k,...kj->...j", t[..., row, known], b[..., known, :])
        b[..., row, :] /= t[..., row, row, None]


def factor(a: np.ndarray) -> int:
    """Overwrite `a` with its Cholesky factor. Returns 0, or the first bad pivot, from 1."""
    size = len(a)
    if size <= _FACTOR_LEAF:
        info = blas.potrf(a)
        np.copyto(a, 0, where=~np.tri(size, dtype=bool))
        # LAPACK lets NaN and infinite pivots through.
        unbounded = np.flatnonzero(~np.isfinite(a.diagonal()[: info - 1 if info else size]))
        return int(unbounded[0]) + 1 if unbounded.size else info
    half = _half(size)
    top, below, corner = a[:half, :half], a[half:, :half], a[half:, half:]
    a[:half, half:] = 0
    if pivot := factor(top):
        return pivot
    solve(adjoint(top), below, lower=False, left=False)
    blas.rank_update(corner, below, -1, conjugate=True)
    pivot = factor(corner)
    return half + pivot if pivot else 0


def fill_failed(a: np.ndarray) -> None:
    """TensorFlow's result for a matrix that is not positive definite."""
    a[...] = 0
    np.copyto(a, not_a_number(a.dtype), where=np.tri(len(a), dtype=bool))


def not_a_number(dtype: np.dtype) -> np.ndarray:
    return np.array(complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)


def zero_margins(block: np.ndarray) -> tuple[int, int]:
    """The rows and columns that are left, from the top right, once zero ones are trimmed.

    Returns (how many rows to keep, the first column to keep). Cheap when nothing can be trimmed.
    """
    if block[-1, 0] != 0:
        return len(block), 0
    occupied = block != 0
    rows, columns = np.flatnonzero(occupied.any(axis=1)), np.flatnonzero(occupied.any(axis=0))
    return (int(rows[-1]) + 1, int(columns[0])) if rows.size else (0, block.shape[1])
