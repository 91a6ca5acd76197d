"""Loading a small file that cannot be read by region."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from outcore.base.units import KiB, MiB
from outcore.storage.source import Entries
from outcore.storage.tiles.sparse import index_dtype
from outcore.storage.triplets.sort import as_csr, sort_batches, sorting_bytes


def load_entries(entries: Entries) -> np.ndarray | sp.csr_array:
    """Load the whole matrix. If it is sparse, its indices are sorted and unique."""
    batches = entries.batches(_reading_bytes(entries))
    if not entries.sparse:
        dense = np.zeros(entries.shape, entries.dtype)
        for batch in batches:  # A dense file gives each element at most once.
            dense[batch.rows, batch.columns] = batch.values
        return dense
    found = sort_batches(batches, entries.shape, entries.dtype, entries.label, entries.count)
    assert found is not None, "no file has more entries than its count"
    return as_csr(found, entries.shape)


def load_arrays(entries: Entries) -> dict[str, np.ndarray]:
    """The whole matrix as named arrays, in which form it can be kept."""
    matrix = load_entries(entries)
    if isinstance(matrix, np.ndarray):
        return {"values": matrix}
    return {"values": matrix.data, "columns": matrix.indices, "offsets": matrix.indptr}


def loaded_bytes(entries: Entries) -> int:
    """The peak memory of `load_entries`."""
    reading = _reading_bytes(entries) + entries.overhead
    if not entries.sparse:
        return reading + math.prod(entries.shape) * entries.dtype.itemsize
    offsets = (entries.shape[0] + 1) * index_dtype(max(*entries.shape, entries.count)).itemsize
    return reading + entries.count * sorting_bytes(entries.dtype) + offsets


def _reading_bytes(entries: Entries) -> int:
    return min(256 * KiB + 64 * entries.count, 8 * MiB)
