"""Solves whose matrices are small enough for one task."""

import numpy as np
import scipy.linalg

from outcore.base.errors import SingularMatrixError
from outcore.base.warning import warn


def find_singular_values(triangle: np.ndarray) -> np.ndarray:
    """Return the singular values of the R of a least-squares problem, the largest first."""
    if not np.isfinite(triangle).all():
        raise SingularMatrixError(
            "lstsq: the matrix holds a NaN or an infinity; drop those rows, or fill them in"
        )
    return np.linalg.svd(triangle, compute_uv=False)


def _count_rank(triangle: np.ndarray, cutoff: float) -> int:
    values = find_singular_values(triangle)
    return int((values > cutoff * values[0]).sum())


def solve_projected(
    triangle: np.ndarray, projected: np.ndarray, *, ridge: float, cutoff: float, warns: bool
) -> np.ndarray:
    """Return the shortest minimiser of ‖R w - `projected`‖² + `ridge` ‖w‖²."""
    rank, size = _count_rank(triangle, cutoff), triangle.shape[1]
    if rank == size and not ridge:
        return scipy.linalg.solve_triangular(triangle, projected, check_finite=False)
    if warns and not ridge:
        warn(
            f"lstsq: the {size} columns have rank {rank}, so this is the shortest of many "
            "solutions; drop the dependent columns, scale the columns alike, or give a ridge"
        )
    left, values, right = np.linalg.svd(triangle, full_matrices=False)
    weights = 1 / (values[:rank] + ridge / values[:rank])
    return right[:rank].conj().T @ (weights[:, np.newaxis] * (left[:, :rank].conj().T @ projected))


def solve_normal(
    triangle: np.ndarray, rhs: np.ndarray, *, ridge: float, cutoff: float
) -> np.ndarray:
    """Return (Rᴴ R + `ridge`)⁻¹ `rhs`."""
    size = triangle.shape[1]
    if ridge:
        triangle = np.linalg.qr(np.vstack([triangle, ridge**0.5 * np.eye(size)])).R
    elif _count_rank(triangle, cutoff) < size:
        raise SingularMatrixError(
            "grad: lstsq has no gradient where the columns are dependent; give it a ridge"
        )
    return scipy.linalg.cho_solve((triangle, False), rhs, check_finite=False)


def solve_general(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Return NumPy's `solve`."""
    try:
        return np.linalg.solve(matrix, rhs)
    except np.linalg.LinAlgError:
        raise SingularMatrixError(
            "numpy.linalg.solve: the matrix is singular; use oc.lstsq for the shortest solution"
        ) from None


def find_determinant(matrix: np.ndarray) -> np.ndarray:
    """Return the two results of NumPy's `slogdet`, along a new last axis."""
    return np.stack(np.linalg.slogdet(matrix), axis=-1)
