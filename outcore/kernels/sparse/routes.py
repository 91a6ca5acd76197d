"""Choose between BLAS and the sparse loops, by density and by what NaN and inf allow."""

from functools import cache
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from outcore.kernels.dense import blas
from outcore.kernels.sparse import by_dense, by_sparse
from outcore.kernels.sparse.strided import all_finite, is_vectorised
from outcore.kernels.sparse.window import Window, compress, cuts

# These costs are in units of one multiply-add within gemm.
_GATHER_COST = 3  # A multiply-add of CSR x dense.
_SCATTER_COST = 5  # One of CSC x dense.
_SCALAR_COST = 60  # One of sparse x sparse, or of a dtype without vector loops.
_ELEMENT_COST = 20  # Reading or writing an element of a dense matrix.
_ENTRY_COST = 60  # Moving an entry between the sparse and the dense form.

_DENSE_BYTES = 2**22  # The most that is densified or copied at a time, for each operand.
_DENSE_DEPTH = 512

# Irrational steps cover a matrix evenly, and fall in with no period of its data.
_SAMPLES = np.outer([0.7548776662466927, 0.5698402909980532], range(2048)) % 1


def add_sparse_product(acc: np.ndarray, a: Any, b: Any, lower: bool, overwrite: bool) -> None:
    """Do the work of `products.add_sparse_product` with the compiled loops."""
    if isinstance(b, np.ndarray):
        _add_sparse_dense(acc, Window.of(a), b, overwrite)
    elif isinstance(a, np.ndarray):
        _add_sparse_dense(acc.T, Window.of(b).T, a.T, overwrite)
    else:
        if overwrite:
            acc[...] = 0
        _add_sparse_sparse(acc, Window.of(a), Window.of(b), lower)


def _loop_cost(a: Window) -> float:
    """Return the cost of each term of a sparse x dense product, counting the absent ones."""
    if not is_vectorised(a.data.dtype):
        return a.density * _SCALAR_COST / 4
    return a.density * (_GATHER_COST if a.by_rows else _SCATTER_COST)


def _densifying_cost(block: Window) -> float:
    return _ELEMENT_COST + block.density * _ENTRY_COST


def _add_sparse_dense(acc: np.ndarray, a: Window, b: np.ndarray, overwrite: bool = False) -> None:
    blas_cost = 1 + _densifying_cost(a) / acc.shape[1]
    if acc.dtype.kind not in "fc" or _loop_cost(a) <= blas_cost or not all_finite(b):
        by_dense.add_product(acc, a, b, overwrite)
        return
    if overwrite:
        acc[...] = 0
    height = _DENSE_BYTES // acc.itemsize // _DENSE_DEPTH
    buffer = np.empty(min(height, len(acc)) * min(_DENSE_DEPTH, len(b)), acc.dtype)
    for rows, inner in product(cuts(len(acc), height), cuts(len(b), _DENSE_DEPTH)):
        _add_dense(acc[rows], a[rows, inner].densify(buffer), b[inner])


def _add_sparse_sparse(acc: np.ndarray, a: Window, b: Window, lower: bool) -> None:
    direct_cost = a.density * b.density * _SCALAR_COST
    densified_cost = min(1, _loop_cost(a)) + _densifying_cost(b) / len(acc)
    # Densifying b turns its absent entries into zeros, which only finite values ignore.
    if (
        not is_vectorised(acc.dtype)
        or direct_cost <= densified_cost
        or not all_finite(a.data[None])
    ):
        by_sparse.add_product(acc, a, b, lower)
        return
    depth, width = b.shape
    strip = min(width, _DENSE_DEPTH)
    height = min(depth, _DENSE_BYTES // acc.itemsize // strip)
    buffer = np.empty(height * strip, acc.dtype)
    for columns, inner in product(cuts(width, strip), cuts(depth, height)):
        rows = slice(columns.start if lower else 0, None)
        if rows.start < len(acc):
            right = b[inner, columns].densify(buffer)
            _add_sparse_dense(acc[rows, columns], a[rows, inner], right)


def _sample_density(matrix: np.ndarray) -> float:
    """Estimate the share of non-zeros from elements that depend only on the shape."""
    down, across = _SAMPLES[:, : 16 + matrix.size // 64]
    sample = matrix[(down * len(matrix)).astype(int), (across * matrix.shape[1]).astype(int)]
    return np.count_nonzero(sample) / len(sample)


def add_measured_product(
    acc: np.ndarray, a: np.ndarray, b: np.ndarray, skip_zeros_of: str | None, kernel: str
) -> None:
    """Do the work of `products.add_measured_product`."""
    operands, other = {"a": a, "b": b}, {"a": "b", "b": "a"}
    is_finite = cache(lambda name: all_finite(operands[name]))

    def is_exact(route: str | None) -> bool:
        # A route leaves out the zeros of one operand, or of none. Where that is not the rule
        # asked for, the zeros in dispute must meet only finite values.
        disputed = {route} ^ {skip_zeros_of}
        return all(is_finite(other[name]) for name in disputed if name)

    def cost(name: str, reuse: int) -> float:
        density = _sample_density(operands[name])
        term_cost = _GATHER_COST if is_vectorised(acc.dtype) else _SCALAR_COST / 4
        return density * term_cost + (_ELEMENT_COST + density * _ENTRY_COST) / reuse

    costs: dict[str | None, float] = {"a": cost("a", acc.shape[1]), "b": cost("b", len(acc))}
    if acc.dtype.kind in "fc":
        costs[None] = 1 + _ELEMENT_COST / 2 / min(acc.shape)
    route = next(filter(is_exact, sorted(costs, key=costs.__getitem__)))
    if route is None:
        _add_dense(acc, a, b)
        return
    if route == "b":
        acc, a, b = acc.T, b.T, a.T
    for rows, inner, part in compress(a):
        if kernel == "compiled":
            by_dense.add_product(acc[rows], part, b[inner])
        else:
            from outcore.kernels.sparse import pydata

            block = csr_array((part.data, part.indices, part.indptr), shape=part.shape)
            pydata.add_product(acc[rows], block, b[inner])


def _add_dense(acc: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    if not _is_row_major(acc):
        acc, a, b = acc.T, b.T, a.T
    if all(_is_row_major(matrix) or _is_row_major(matrix.T) for matrix in (a, b)):
        blas.gemm(acc, a, b)
        return
    # gemm copies an operand that BLAS cannot address, so give it a little at a time.
    edge = _DENSE_BYTES // 4 // acc.itemsize // _DENSE_DEPTH
    parts = cuts(len(acc), edge), cuts(acc.shape[1], edge), cuts(len(b), _DENSE_DEPTH)
    for rows, columns, inner in product(*parts):
        blas.gemm(acc[rows, columns], a[rows, inner], b[inner, columns])


def _is_row_major(matrix: np.ndarray) -> bool:
    (rows, columns), (row_step, column_step) = matrix.shape, matrix.strides
    size = matrix.itemsize
    rows_fit = rows == 1 or (row_step % size == 0 and columns <= row_step // size < 2**31)
    return matrix.flags.aligned and rows_fit and (columns == 1 or column_step == size)
