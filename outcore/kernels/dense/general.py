"""Solving with small matrices of any kind, by LAPACK's LU factorization."""

from contextlib import suppress

import numpy as np

from outcore.base.errors import SingularMatrixError

_EPSILON = np.finfo(np.float64).eps  # NumPy factors in double precision, whatever it is given.
# Up to the first condition number, scaling gains little. Up to the second, it may be done without.
_WELL_CONDITIONED, _TOLERABLY_CONDITIONED = 1e6, 1e10
_BACKWARD_ERROR = 2**18 * _EPSILON
_MOST_SCALINGS = 6
_PROBES = 4


def _invert(matrix: np.ndarray) -> np.ndarray | None:
    with suppress(np.linalg.LinAlgError):
        return np.linalg.inv(matrix)
    return None


def _is_well_conditioned(matrix: np.ndarray) -> bool:
    """Tell by the inverse's products with random vectors, at a third of the inverse's cost.

    They may understate it, but to hide a singular matrix all must be hundreds of times too small.
    """
    size = matrix.shape[-1]
    probes = np.random.default_rng(0).normal(size=(size, min(size, _PROBES)))
    with suppress(np.linalg.LinAlgError):
        products = np.linalg.solve(matrix, probes)
        largest = [abs(each).max((-2, -1), initial=0) for each in (matrix, products)]
        return bool((largest[0] * largest[1] <= _WELL_CONDITIONED).all())
    return False


def _find_exponents(sizes: np.ndarray) -> np.ndarray:
    """Return a column of the powers of two that make rows of these sizes alike."""
    largest = sizes.max(-1, keepdims=True)
    return (np.frexp(largest)[1] - np.frexp(np.where(sizes > 0, sizes, largest))[1])[..., None]


def _shift(x: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Multiply by powers of two, in two steps since one power may itself be out of range."""
    half = exponents // 2
    return x * np.ldexp(1.0, half) * np.ldexp(1.0, exponents - half) if exponents.any() else x


def _choose_scaling(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray | None:
    """Return the exponents for the rows with which pivoting solves for `rhs` accurately, if any.

    A large row takes pivots that it does not deserve, but large entries may as well belong to
    columns, whose scales do no harm. So each scaling is tried, and the next is Skeel's (1979).
    """
    sizes = abs(matrix)
    by_size = _find_exponents(sizes.max(-1))
    exponents = np.zeros_like(by_size)
    for attempt in range(_MOST_SCALINGS):
        try:
            x = np.linalg.solve(_shift(matrix, exponents), _shift(rhs, exponents))
        except np.linalg.LinAlgError:
            if attempt:
                return by_size
            exponents = by_size
            continue
        weights = sizes @ abs(x) + abs(rhs)
        is_off = abs(matrix @ x - rhs) > _BACKWARD_ERROR * weights
        if not is_off.any():
            return exponents
        shares = np.nan_to_num(weights / weights.max(-2, keepdims=True))
        following = _find_exponents(shares.max(-1)) if attempt else by_size
        exponents = np.where(is_off.any((-2, -1), keepdims=True), following, exponents)
    return None


def _scale_rows(op: str, matrix: np.ndarray, rhs: np.ndarray, remedy: str) -> np.ndarray:
    """Return the exponents by which to scale the rows. Raise if no result would be accurate."""
    matrix = matrix.astype(np.result_type(matrix, np.float64), copy=False)
    exponents = np.zeros((1, 1), int)
    if _is_well_conditioned(matrix):
        return exponents
    inverse, condition = _invert(matrix), np.inf
    if inverse is not None:
        largest = [abs(each).max((-2, -1), initial=0) for each in (matrix, inverse)]
        condition = np.fmax.reduce(largest[0] * largest[1], None, initial=0)
    if condition > _WELL_CONDITIONED:
        if (chosen := _choose_scaling(matrix, rhs)) is not None and chosen.any():
            exponents, matrix = chosen, _shift(matrix, chosen)
            inverse = _invert(matrix)
        elif chosen is None and condition > _TOLERABLY_CONDITIONED:
            raise SingularMatrixError(
                f"{op}: the matrix is scaled too badly for an accurate result; choose units in "
                "which its rows and its columns have entries of like size"
            )
    # This is the condition number of the determinant, which no scaling changes.
    if inverse is None or (abs(inverse * matrix.mT).sum((-2, -1)) * _EPSILON > 0.1).any():
        raise SingularMatrixError(f"{op}: the matrix is singular to working precision; {remedy}")
    return exponents


@np.errstate(all="ignore")
def solve_general(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Return NumPy's `solve`, unless a matrix is singular to working precision."""
    remedy = "use np.linalg.lstsq for the shortest solution"
    exponents = _scale_rows("numpy.linalg.solve", matrix, rhs, remedy)
    return np.linalg.solve(_shift(matrix, exponents), _shift(rhs, exponents))


@np.errstate(all="ignore")
def find_determinant(matrix: np.ndarray) -> np.ndarray:
    """Return the two results of NumPy's `slogdet`, along a new last axis."""
    found = np.stack(np.linalg.slogdet(matrix), axis=-1)
    if not matrix.size:
        return found
    # A determinant of exactly zero is an answer, unless large rows have swamped the small ones.
    is_zero = np.asarray(found[..., 0] == 0)
    suspects = matrix[is_zero]
    even = _shift(suspects, _find_exponents(abs(suspects).max(-1)))
    is_zero[is_zero.copy()] = np.linalg.slogdet(even).sign == 0
    regular, remedy = matrix[~is_zero], "add to its diagonal"
    probe = regular @ np.random.default_rng(0).normal(size=(matrix.shape[-1], 1))
    if (exponents := _scale_rows("numpy.linalg.slogdet", regular, probe, remedy)).any():
        sign, logarithm = np.linalg.slogdet(_shift(regular, exponents))
        found[~is_zero] = np.stack([sign, logarithm - np.log(2) * exponents.sum((-2, -1))], -1)
    return found
