"""Taking rows or columns of a sparse block, and the non-zeros of a dense one."""

import numpy as np
import scipy.sparse as sp

from outcore.kernels.stored_entries import Compressed


def compress_rows(block: np.ndarray) -> sp.csr_array:
    """Do as `sp.csr_array(block)` does. Searching a flat mask is several times as fast."""
    (height, width), found = block.shape, np.flatnonzero(block.astype(bool, order="C", copy=False))
    offsets = found.searchsorted(width * np.arange(height + 1)).astype(np.int32)
    rows = np.repeat(np.arange(height, dtype=np.int32), np.diff(offsets))
    found -= np.int64(width) * rows
    return sp.csr_array((block[rows, found], found.astype(np.int32), offsets), shape=block.shape)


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
