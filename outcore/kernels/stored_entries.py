"""Lining up the values of other blocks with the stored entries of a sparse one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from outcore.kernels.reductions.entries import locate_entries

Compressed: TypeAlias = sp.csr_array | sp.csc_array

# Looking up the entries of one block in another holds this much for each entry of both.
LOOKUP_BYTES = 32

# SciPy merges two matrices for these in one pass.
MERGES: dict[str, Callable[[Any, Any], Compressed]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a.multiply(b),
    "maximum": lambda a, b: _with_nans_of(a.maximum(b), b),
    "minimum": lambda a, b: _with_nans_of(a.minimum(b), b),
}


def _with_nans_of(result: Compressed, matrix: Compressed) -> Compressed:
    """SciPy's maximum and minimum drop the NaNs of their second operand. This puts them back."""
    if not (nans := np.isnan(matrix.data)).any():
        return result
    return result + with_values(matrix, np.where(nans, matrix.data, 0))


def with_values(matrix: Compressed, values: np.ndarray) -> Compressed:
    """Return a matrix with other values, which shares the indices of `matrix`."""
    result = type(matrix)(matrix.shape, dtype=values.dtype)
    # SciPy's constructor would copy vectors that view a larger array.
    result.data, result.indices, result.indptr = values, matrix.indices, matrix.indptr
    return result


def without_zeros(matrix: Compressed, keeps_signs: bool = False) -> Compressed:
    """Return `matrix` with no stored zero, unless it `keeps_signs` and has a negative one.

    Its vectors may be shared, so they are left alone.
    """
    if not matrix.data.all() and not (keeps_signs and has_negative_zero(matrix.data)):
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    return matrix


def has_negative_zero(values: np.ndarray) -> bool:
    """Whether any of `values` equals zero although one of its bits is set."""
    return bool(values[values == 0].view(np.uint8).any())


def have_same_entries(a: Compressed, b: Compressed) -> bool:
    """Whether two blocks of one shape store the same positions in the same order."""
    pairs = (a.indptr, b.indptr), (a.indices, b.indices)
    return a.format == b.format and all(x is y or np.array_equal(x, y) for x, y in pairs)


def unite(matrices: Sequence[Compressed]) -> Compressed:
    """Return a matrix that has an entry wherever any of `matrices` has one."""
    union, *others = matrices
    for each in others:
        if not have_same_entries(union, each):
            first, second = (with_values(x, np.ones(x.nnz, bool)) for x in (union, each))
            union = first + second
    return union


def at_entries(block: Any, matrix: Compressed) -> np.ndarray:
    """Return the values of a block, broadcast over `matrix` if dense, at each stored entry."""
    if sp.issparse(block):
        return _look_up(block.asformat(matrix.format), matrix)
    spread = np.broadcast_to(block, matrix.shape)
    if not any(spread.strides) and spread.size:
        return np.broadcast_to(spread[0, 0], matrix.nnz)
    lines = spread if matrix.format == "csr" else spread.T
    if not lines.strides[0] and lines.size:
        return lines[0][matrix.indices]
    if not lines.strides[1] and lines.size:
        return np.repeat(lines[:, 0], np.diff(matrix.indptr))
    return spread[locate_entries(matrix, 0), locate_entries(matrix, 1)]


def _look_up(block: Compressed, matrix: Compressed) -> np.ndarray:
    if have_same_entries(block, matrix):
        return block.data
    if not block.nnz:
        return np.zeros(matrix.nnz, block.dtype)
    axis = int(matrix.format == "csc")
    length = np.int64(matrix.shape[1 - axis])
    stored, wanted = (locate_entries(x, axis) * length + x.indices for x in (block, matrix))
    found = stored.searchsorted(wanted)
    values = block.data.take(found, mode="clip")
    values[stored.take(found, mode="clip") != wanted] = 0
    return values
