"""Finding a tile's low-rank form, from its products with random vectors.

This is the adaptive range finder of Halko, Martinsson and Tropp (2011), in blocks.
"""

import math
from collections.abc import Callable

import numpy as np

from outcore.kernels.dense.triangular import adjoint

Product = Callable[[np.ndarray], np.ndarray]

# At least this many random vectors test a basis that they took no part in. The chance that their
# root mean square is under a quarter of the residual's 2-norm is below 1e-7.
_TESTS, _SAFETY = 16, 4
_FIRST_BLOCK = 32
WIDEST_BLOCK = 128


def find_row_basis(
    sample: Product, shape: tuple[int, int], dtype: np.dtype, error: float, most: int, seed: int
) -> np.ndarray | None:
    """Return orthonormal rows Q with ‖D - D Qᴴ Q‖₂ ≤ `error`, where `sample(x)` is x D.

    Return None if that takes more than `most` rows, or if D is not finite.
    """
    rng, basis, block = np.random.default_rng(seed), np.empty((0, shape[1]), dtype), _FIRST_BLOCK
    enough = error / _SAFETY
    while True:
        rows = sample(rng.standard_normal((block, shape[0])).astype(dtype, copy=False))
        if not np.isfinite(rows).all():
            return None
        q, r = np.linalg.qr(_project_out(basis, rows).T)
        residuals = _measure_residuals(r, enough)
        passing = np.flatnonzero(residuals <= 1)
        new = q[:, : passing[0] if passing.size else block].T
        if len(basis) + len(new) > most:
            return None
        if len(basis) and len(new):
            # Normalising what was left of the samples has magnified its rounding errors.
            new = np.linalg.qr(_project_out(basis, new).T)[0].T
        basis = np.concatenate([basis, new])
        if passing.size:
            return basis
        if 3 * len(basis) >= most and len(basis) + _extrapolate(residuals) > 2 * most:
            return None
        block = min(WIDEST_BLOCK, max(_FIRST_BLOCK, len(basis)))


def _project_out(basis: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows - (rows @ adjoint(basis)) @ basis if len(basis) else rows


@np.errstate(all="ignore")
def _measure_residuals(r: np.ndarray, unit: float) -> np.ndarray:
    """Return, for each m, how far the later samples lie from the span of the first m."""
    count = r.shape[1]
    squares = np.zeros(count)
    # Dividing first keeps the squares of very large or small entries within range.
    squares[: len(r)] = np.square(abs(r).astype(np.float64) / unit).sum(axis=1)
    tails = np.cumsum(squares[::-1])[::-1]
    return np.sqrt(tails / np.arange(count, 0, -1))[: count - _TESTS + 1]


def _extrapolate(residuals: np.ndarray) -> float:
    """Return how many more rows would bring the residual down to 1, at the present rate."""
    if not np.isfinite(residuals[0]):
        return math.inf
    rate = math.log(residuals[0] / residuals[-1]) / len(residuals)
    return math.log(residuals[-1]) / rate if rate > 0 else math.inf


def truncate(image: np.ndarray, basis: np.ndarray, error: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest V and R whose product is within `error` of `image @ basis`.

    R has orthonormal rows, of which the weightiest comes first.
    """
    if not len(basis):
        return image, basis
    _, values, directions = np.linalg.svd(np.linalg.qr(image, mode="r"))
    kept = directions[: np.count_nonzero(values > error)]
    return image @ adjoint(kept), kept @ basis


def trim(core: np.ndarray, allowance: float) -> tuple[np.ndarray, float]:
    """Drop the last rows and columns of `core` within `allowance`, in the Frobenius norm.

    Return what is left, and a bound on the norm of what was dropped.
    """
    if not allowance > 0:
        return core, 0
    squares, dropped, kept = np.square(abs(core) / allowance), 0.0, []
    for axis in (1, 0):
        tails = squares.sum(axis)[::-1].cumsum()
        count = int(tails.searchsorted(0.5))
        dropped += float(tails[count - 1]) if count else 0
        kept.append(slice(len(tails) - count))
    return core[tuple(kept)], allowance * math.sqrt(dropped)
