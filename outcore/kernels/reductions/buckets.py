"""Ordering rows into buckets of 2**shift consecutive ids. The caller has checked the ids' range."""

import numpy as np

from outcore.base import buffers


def count_rows(ids: np.ndarray, shift: int, buckets: int) -> np.ndarray:
    """Return the number of rows in each bucket."""
    from outcore.kernels.reductions.unsorted_loops import count_buckets

    counts = np.zeros(buckets, np.int64)
    count_buckets(np.require(ids, None, ["C", "A"]), shift, counts)
    return counts


def sort_rows(ids: np.ndarray, shift: int, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows by bucket, each bucket's in their own order, and the buckets' edges.

    Rows with a negative id are left out.
    """
    from outcore.kernels.reductions.unsorted_loops import place_rows

    ids = np.require(ids, None, ["C", "A"])
    edges = np.concatenate([[0], count_rows(ids, shift, buckets).cumsum()])
    order = buffers.empty((int(edges[-1]),), np.intp)
    place_rows(ids, shift, edges[:-1].copy(), order)
    return order, edges


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]` in a pooled buffer. The rows are known to exist."""
    out = buffers.empty((len(rows), *array.shape[1:]), array.dtype)
    return np.take(array, rows, 0, out, "clip")
