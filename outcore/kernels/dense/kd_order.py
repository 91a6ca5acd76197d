"""Ordering points so that near ones get near numbers."""

import numpy as np

_LEAF_POINTS = 32


def cut_evenly(size: int, parts: int) -> np.ndarray:
    """Return where `parts` runs of about one length start, and then `size`.

    Doubling `parts` cuts each run in two, so any power of two gives the nodes of one tree.
    """
    return np.arange(parts + 1) * size // parts


def order_by_kd_tree(points: np.ndarray) -> np.ndarray:
    """Halve the rows of `points` again and again, each run across its widest coordinate."""
    if points.dtype.kind == "c":
        points = np.hstack([points.real, points.imag])
    order, parts = np.arange(len(points)), 1
    while len(points) > _LEAF_POINTS * parts and points.size:
        starts, placed = cut_evenly(len(points), parts), points[order]
        highest, lowest = (f.reduceat(placed, starts[:-1]) for f in (np.fmax, np.fmin))
        with np.errstate(all="ignore"):
            axes = np.argmax(highest.astype(float) - lowest.astype(float), axis=1)
        runs = np.repeat(np.arange(parts), np.diff(starts))
        keys = placed[np.arange(len(points)), axes[runs]].astype(float)
        order, parts = order[np.lexsort((keys, runs))], 2 * parts
    return order
