"""Solves whose matrices are small enough for one task."""

import numpy as np
import scipy.linalg

from outcore.base.errors import SingularMatrixError

# A shortest solution that rounding errors would move by more than this share is refused.
_LARGEST_ERROR = 1e-4


def find_singular_values(triangle: np.ndarray) -> np.ndarray:
    """Return the singular values of the R of a least-squares problem, the largest first."""
    if not np.isfinite(triangle).all():
        raise SingularMatrixError(
            "lstsq: the matrix holds a NaN or an infinity; drop those rows, or fill them in"
        )
    return np.linalg.svd(triangle, compute_uv=False)


def _scale_columns(triangle: np.ndarray, scales: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return R with columns of length 1, if it `scales`, and what each was divided by."""
    lengths = np.hypot.reduce(abs(triangle), axis=0) if scales else np.ones(triangle.shape[1])
    lengths[lengths == 0] = 1
    with np.errstate(invalid="ignore"):
        return triangle / lengths, lengths


def _count_rank(triangle: np.ndarray, cutoff: float, scales: bool) -> int:
    values = find_singular_values(_scale_columns(triangle, scales)[0])
    return int((values > cutoff * values[0]).sum())


def solve_projected(
    triangle: np.ndarray,
    projected: np.ndarray,
    *,
    ridge: float,
    cutoff: float,
    scales: bool,
    shortest: bool,
) -> np.ndarray:
    """Return the minimiser of ‖R w - `projected`‖² + `ridge` ‖w‖², or the `shortest` of many."""
    rank, size = _count_rank(triangle, cutoff, scales), triangle.shape[1]
    if rank == size and not ridge:
        return scipy.linalg.solve_triangular(triangle, projected, check_finite=False)
    if not ridge and not shortest:
        raise SingularMatrixError(
            f"lstsq: the {size} columns have rank {rank} to within rounding, so there are many "
            "solutions; drop the dependent columns, give a ridge, or pass shortest=True. If a few "
            "rows are far larger than the rest, scale those down"
        )
    if not rank:
        return np.zeros((size, projected.shape[1]))
    if rank == len(triangle):
        return _solve_shortest(triangle, projected, ridge)
    scaled, lengths = _scale_columns(triangle, scales)
    left, values, right = scipy.linalg.svd(scaled, False, overwrite_a=True, check_finite=False)
    rhs, rows = left[:, :rank].conj().T @ projected, values[:rank, np.newaxis] * right[:rank]
    del scaled, left, right
    solution = _solve_shortest(rows * lengths, rhs, ridge)
    if scales:
        # Which solution is the shortest can hang on rounding errors, so others are tried.
        rows += np.random.default_rng(0).normal(0, np.finfo(float).eps, rows.shape)
        moved = _solve_shortest(rows * lengths, rhs, ridge) - solution
        error, whole = (abs(lengths[:, np.newaxis] * w).max(0) for w in (moved, solution))
        if (error > _LARGEST_ERROR * whole).any():
            raise SingularMatrixError(
                f"lstsq: the {size} columns have rank {rank}, and rounding errors decide which "
                "solution is the shortest; drop the dependent columns, or scale the columns alike"
            )
    return solution


def _solve_shortest(rows: np.ndarray, rhs: np.ndarray, ridge: float) -> np.ndarray:
    """Return `w` of the shortest `[w, z]` with `rows @ w + √ridge z == rhs`."""
    count, size = rows.shape
    stacked = np.vstack([rows.conj().T, ridge**0.5 * np.eye(count if ridge else 0, count)])
    # With sorted rows and pivoted columns, QR is accurate whatever the sizes of the rows.
    order = np.argsort(-abs(stacked).max(1), kind="stable")
    stacked = np.asfortranarray(stacked[order])
    q, r, pivots = scipy.linalg.qr(stacked, True, None, "economic", True, check_finite=False)
    solution = q @ scipy.linalg.solve_triangular(r, rhs[pivots], "C", check_finite=False)
    return solution[np.argsort(order)[:size]]


def solve_normal(
    triangle: np.ndarray, rhs: np.ndarray, *, ridge: float, cutoff: float, scales: bool
) -> np.ndarray:
    """Return (Rᴴ R + `ridge`)⁻¹ `rhs`."""
    size = triangle.shape[1]
    if ridge:
        triangle = np.linalg.qr(np.vstack([triangle, ridge**0.5 * np.eye(size)])).R
    elif _count_rank(triangle, cutoff, scales) < size:
        raise SingularMatrixError(
            "grad: lstsq has no gradient where the columns are dependent; give it a ridge"
        )
    return scipy.linalg.cho_solve((triangle, False), rhs, check_finite=False)
