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


def partition_rows(
    ids: np.ndarray, rows: np.ndarray, shift: int, buckets: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `rows` as `sort_rows` orders them, their ids within the buckets, and the edges."""
    from outcore.kernels.reductions.unsorted_loops import make_row_mover

    ids, rows = (np.require(each, None, ["C", "A"]) for each in (ids, rows))
    edges = np.concatenate([[0], count_rows(ids, shift, buckets).cumsum()])
    places = buffers.empty((int(edges[-1]),), np.int32)
    moved = buffers.empty((len(places), *rows.shape[1:]), rows.dtype)
    if moved.size:
        # One loop for each size of word serves every dtype.
        word = f"u{min(8, rows.dtype.alignment)}"
        source, target = (each.reshape(len(each), -1).view(word) for each in (rows, moved))
        move_rows = make_row_mover(int(source.shape[1] == 1))
        move_rows(ids, source, shift, edges[:-1].copy(), places, target)
    return moved, places, edges
