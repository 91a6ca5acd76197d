"""Dropping the unused rows and columns of sparse operands that are too long to index densely."""

from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array

_ALWAYS_AFFORDABLE = 2**16


def as_rows(a: Any, b: Any) -> tuple[csr_array, csr_array]:
    """CSR operands with the same product, and nothing allocated per unused inner index."""
    if a.format == "csr" and b.format == "csc" and _is_mostly_unused(a.shape[1], a.nnz + b.nnz):
        used = np.union1d(a.indices, b.indices)
        a = csr_array(_renumbered(a, used), shape=(a.shape[0], len(used)))
        b = csc_array(_renumbered(b, used), shape=(len(used), b.shape[1]))
    return a.tocsr(), b.tocsr()


def without_empty_columns(block: csr_array) -> tuple[csr_array, np.ndarray | None]:
    """The block and the columns that it kept, or None if dropping any is not worth a sort."""
    if not _is_mostly_unused(block.shape[1], block.nnz):
        return block, None
    used, ranks = np.unique(block.indices, return_inverse=True)
    return csr_array((block.data, ranks, block.indptr), shape=(block.shape[0], len(used))), used


def _is_mostly_unused(length: int, entries: int) -> bool:
    return length > max(_ALWAYS_AFFORDABLE, 2 * entries)


def _renumbered(block: Any, used: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return block.data, used.searchsorted(block.indices), block.indptr
