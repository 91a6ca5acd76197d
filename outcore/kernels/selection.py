"""Taking rows or columns of a sparse block."""

from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

Compressed: TypeAlias = sp.csr_array | sp.csc_array


def take_sparse(block: Compressed, indices: np.ndarray, axis: int) -> Compressed:
    """Return `np.take(block, indices, axis)` with sorted indices, in the format of `block`."""
    if block.format == "csc":
        return take_sparse(block.T, indices, 1 - axis).T
    if not axis:
        return block[indices]
    if block.shape[1] > 2 * (block.nnz + len(indices)):
        block, indices = _renumber_columns(block, indices)
    taken = block[:, indices]
    taken.sort_indices()
    return taken


def _renumber_columns(block: sp.csr_array, indices: np.ndarray) -> tuple[sp.csr_array, np.ndarray]:
    """SciPy allocates a counter for each column, so all unwanted ones are merged into a last."""
    wanted, positions = np.unique(indices, return_inverse=True)
    found = wanted.searchsorted(block.indices).astype(block.indices.dtype)
    found[wanted.take(found, mode="clip") != block.indices] = len(wanted)
    shape = block.shape[0], len(wanted) + 1
    return sp.csr_array((block.data, found, block.indptr), shape), positions
