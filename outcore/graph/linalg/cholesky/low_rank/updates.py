"""Subtracting the tiles to the left from one tile, without multiplying thin factors out."""

from __future__ import annotations

import numpy as np

from outcore.base import buffers
from outcore.graph.linalg.cholesky.low_rank.records import TileReader, Tiling
from outcore.kernels.dense import blas, low_rank
from outcore.kernels.dense.triangular import adjoint


def count_pending_rows(tiling: Tiling) -> int:
    """Return the total rank of the terms that a task can hold as thin factors."""
    return min(1536, tiling.edge)


class Remainder:
    """The matrix `dense` - Pᵀ W, where P and W are the rows of the pending terms."""

    def __init__(self, dense: np.ndarray, capacity: int) -> None:
        self.dense, self._used = dense, 0
        self._p, self._w = (buffers.empty((capacity, size), dense.dtype) for size in dense.shape)

    def subtract(self, left: np.ndarray, right: np.ndarray) -> None:
        """Subtract `left`ᴴ `right`, for two matrices of few rows."""
        if self._used + len(left) > len(self._p):
            self.flush()
        rows = slice(self._used, self._used + len(left))
        np.conjugate(left, out=self._p[rows])
        self._w[rows], self._used = right, rows.stop

    def flush(self) -> np.ndarray:
        """Multiply the pending terms out, and return the whole matrix."""
        blas.gemm(self.dense, self._p[: self._used].T, self._w[: self._used], -1)
        self._used = 0
        return self.dense

    def multiply_left(self, x: np.ndarray) -> np.ndarray:
        product = x @ self.dense
        blas.gemm(product, x @ self._p[: self._used].T, self._w[: self._used], -1)
        return product

    def multiply_right(self, x: np.ndarray) -> np.ndarray:
        # BLAS is faster if the thin operand is on the left, so the transpose is worked out.
        product = x.T @ self.dense.T
        blas.gemm(product, x.T @ self._w[: self._used].T, self._p[: self._used], -1)
        return product.T


def update_below(tile: Remainder, source: TileReader, i: int, j: int, allowance: float) -> None:
    """Subtract Σ L(j, k) L(i, k)ᴴ, less parts whose norms add up to at most `allowance`."""
    for k in range(j):
        allowance -= _subtract_term(tile, source, i, j, k, allowance / (j - k))


def _subtract_term(
    tile: Remainder, source: TileReader, i: int, j: int, k: int, allowance: float
) -> float:
    """Subtract R(j, k)ᴴ V(j, k)ᴴ V(i, k) R(i, k), and return the norm of what was left out."""
    own = source.read_thin(i, k)
    if own and not own.rows.size:
        return 0
    pivot = source.read_thin(j, k)
    if pivot and not pivot.rows.size:
        return 0
    if own and pivot:
        core, dropped = low_rank.trim(adjoint(pivot.weights) @ own.weights, allowance)
        left, right = pivot.rows[: core.shape[0]], own.rows[: core.shape[1]]
        if len(left) <= len(right):
            tile.subtract(left, core @ right)
        else:
            tile.subtract(adjoint(core) @ left, right)
        return dropped
    if own:
        tile.subtract(_weigh_dense(source, j, k, own.weights), own.rows)
    elif pivot:
        tile.subtract(pivot.rows, _weigh_dense(source, i, k, pivot.weights))
    else:
        rights = source.stream_rows(i, k)
        for _, left in source.stream_rows(j, k):
            blas.gemm(tile.dense, adjoint(left), next(rights)[1], -1)
            del left
    return 0


def _weigh_dense(source: TileReader, i: int, k: int, weights: np.ndarray) -> np.ndarray:
    """Return `weights`ᴴ L(i, k)ᴴ, for a dense tile."""
    product = np.zeros((weights.shape[1], source.tiling.get_height(i)), weights.dtype)
    for own, slab in source.stream_rows(i, k):
        blas.gemm(product, adjoint(weights[own]), slab)
    return product


def update_diagonal(tile: np.ndarray, source: TileReader, j: int) -> None:
    """Subtract Σ L(j, k) L(j, k)ᴴ from the lower triangle of `tile`."""
    gathered: list[np.ndarray] = []

    def subtract_gathered() -> None:
        rows = np.concatenate(gathered) if len(gathered) > 1 else gathered[0]
        gathered.clear()
        blas.rank_update(tile, adjoint(rows), -1, conjugate=True)

    for k in range(j):
        if (thin := source.read_thin(j, k)) is None:
            for _, slab in source.stream_rows(j, k):
                blas.rank_update(tile, adjoint(slab), -1, conjugate=True)
        elif thin.rows.size:
            gathered.append(np.linalg.qr(thin.weights, mode="r") @ thin.rows)
        # Each update passes over the whole tile, so thin terms are subtracted together.
        if gathered and (k == j - 1 or sum(map(len, gathered)) >= source.tiling.depth):
            subtract_gathered()
