"""Householder QR of one block of rows. Blocks here are column-major, as LAPACK wants them."""

from collections.abc import Sequence

import numpy as np

from outcore.base import buffers
from outcore.kernels.dense.blas import call_routine

# This many reflectors are applied together, as matrix products.
PANEL = 32
# Rows are transposed this many at a time, so that their cache lines are used up while loaded.
_COPIED_ROWS = 128


def copy_to_columns(blocks: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Return the blocks side by side, in a new column-major matrix."""
    rows, edges = len(blocks[0]), np.cumsum([0, *(block.shape[1] for block in blocks)])
    joined = buffers.empty((int(edges[-1]), rows), dtype).T
    for block, start, stop in zip(blocks, edges, edges[1:], strict=False):
        step = max(_COPIED_ROWS, 2**14 // max(1, block.shape[1]))
        for first in range(0, rows, step):
            joined[first : first + step, start:stop] = block[first : first + step]
    return joined


def _make_workspace(panel: int, columns: int, dtype: np.dtype) -> np.ndarray:
    return np.empty((panel, columns), dtype, order="F")


def absorb_rows(triangle: np.ndarray, block: np.ndarray) -> None:
    """Replace `triangle` by the R of itself stacked on `block`, which is destroyed."""
    (rows, size), dtype = block.shape, block.dtype
    panel = min(PANEL, size)
    scales, work = (_make_workspace(panel, size, dtype) for _ in range(2))
    sizes, matrices = (rows, size, 0, panel), (triangle, size, block, rows, scales, panel)
    call_routine("tpqrt", dtype, *sizes, *matrices, work, np.zeros((), np.int32))


def find_signs(triangle: np.ndarray) -> np.ndarray:
    """Return the column of factors that make the diagonal of R, which is real, non-negative."""
    return np.where(triangle.diagonal().real < 0, -1.0, 1.0)[:, np.newaxis]


class Reflectors:
    """The QR factorization of `block`, which it overwrites. The diagonal of R is not negative."""

    def __init__(self, block: np.ndarray) -> None:
        (rows, columns), dtype = block.shape, block.dtype
        self.block, self.count = block, min(rows, columns)
        self.panel = min(PANEL, self.count)
        self.scales, work = (_make_workspace(self.panel, columns, dtype) for _ in range(2))
        matrices = block, rows, self.scales, self.panel, work
        call_routine("geqrt", dtype, rows, columns, self.panel, *matrices, np.zeros((), np.int32))

    @property
    def triangle(self) -> np.ndarray:
        """R, with as many rows as Q has columns."""
        return np.triu(self.block[: self.count] * find_signs(self.block))

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        """Return Q times `coefficients`."""
        rows, columns, dtype = len(self.block), coefficients.shape[1], self.block.dtype
        product = buffers.empty((columns, rows), dtype).T
        product[: self.count], product[self.count :] = coefficients * find_signs(self.block), 0
        sizes = b"L", b"N", rows, columns, self.count, self.panel
        matrices = self.block, rows, self.scales, self.panel, product, rows
        work = _make_workspace(self.panel, columns, dtype)
        call_routine("gemqrt", dtype, *sizes, *matrices, work, np.zeros((), np.int32))
        return product
