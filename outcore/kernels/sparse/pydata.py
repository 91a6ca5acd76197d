"""The sparse products through pydata/sparse, whose GCXS arrays share SciPy's buffers."""

from typing import Any

import numpy as np
import sparse
from scipy.sparse import csr_array

from outcore.kernels.sparse.window import cuts

# A sparse result takes several times the bytes of a dense one, so it is made in parts.
_PART_ENTRIES = 2**17


@np.errstate(invalid="ignore", over="ignore")
def add_product(acc: np.ndarray, a: Any, b: Any) -> None:
    """Add `a @ b` to `acc`. If both operands are sparse, they must be CSR."""
    if isinstance(a, np.ndarray):
        acc, a, b = acc.T, b.T, a.T
    if isinstance(b, np.ndarray):
        acc += sparse.tensordot(_share_buffers(a), np.asarray(b), axes=1, return_type=np.ndarray)
        return
    width = min(acc.shape[1], _PART_ENTRIES)
    for columns in cuts(acc.shape[1], width):
        right = b if width == acc.shape[1] else b[:, columns]
        for rows in cuts(len(acc), _PART_ENTRIES // width):
            acc[rows, columns] += _multiply(a[rows], right).toarray()


def multiply(a: csr_array, b: csr_array, columns: np.ndarray | None, width: int) -> csr_array:
    """Return `a @ b` in canonical form, `width` wide. Column j of b becomes `columns[j]`."""
    result = _multiply(a, b)
    result.sum_duplicates()
    indices = result.indices if columns is None else columns[result.indices]
    return csr_array((result.data, indices, result.indptr), shape=(a.shape[0], width))


def _multiply(a: csr_array, b: csr_array) -> csr_array:
    if not a.nnz or not b.nnz:
        return csr_array((a.shape[0], b.shape[1]), dtype=a.dtype)
    result = sparse.tensordot(_share_buffers(a), _share_buffers(b), axes=1)
    return csr_array(result.to_scipy_sparse())


def _share_buffers(block: Any) -> Any:
    # `GCXS.from_scipy_sparse` may sort its argument in place.
    buffers = block.data, block.indices, block.indptr
    return sparse.GCXS(buffers, shape=block.shape, compressed_axes=(int(block.format == "csc"),))
