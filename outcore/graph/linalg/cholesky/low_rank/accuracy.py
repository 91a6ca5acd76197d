"""How much a factorization may drop, and what it says when a pivot is bad."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outcore.base.errors import NotPositiveDefiniteError
from outcore.base.warning import warn


class Accuracy(NamedTuple):
    """Each tile may be off by `error` in the 2-norm, and `shift` is added to the diagonal."""

    error: float
    shift: float


def choose_accuracy(tolerance: float, nugget: float, count: int) -> Accuracy:
    """Keep the matrix positive definite, for an absolute `tolerance` and `count` tiles a side.

    Errors of ε in every tile move no eigenvalue by more than `count` ε. A nugget that is twice as
    large absorbs that. Otherwise the diagonal is raised to make up for it, within the tolerance.
    """
    if count == 1:
        return Accuracy(tolerance, 0)
    if nugget >= tolerance / 2:
        return Accuracy(min(tolerance, nugget / (2 * count)), 0)
    return Accuracy(tolerance / (4 * count), tolerance / 4)


def refuse_duplicates(
    tile: np.ndarray, diagonals: list[np.ndarray], users: list[np.ndarray]
) -> None:
    """Raise if an entry equals both its diagonal entries, a singularity that a shift would hide.

    Each list has a vector for the tile's rows, and one for its columns.
    """
    for row in np.flatnonzero((tile == diagonals[1]).any(axis=1) & (diagonals[0] > 0)):
        is_same = (tile[row] == diagonals[1]) & (diagonals[1] == diagonals[0][row])
        if (others := users[1][is_same & (users[1] != users[0][row])]).size:
            first, second = sorted((users[0][row], others[0]))
            raise NotPositiveDefiniteError(
                f"cho_factor: the matrix is singular: rows {first} and {second} (counting from 0) "
                "are the same, as duplicate points make them. Remove one, or add a nugget with "
                "oc.add_diagonal"
            )


def warn_if_singular(pivots: np.ndarray, tolerance: float) -> None:
    """Warn if what was dropped or added may outweigh a pivot."""
    if (pivots**2 <= 4 * tolerance).any():
        warn(
            "cho_factor: a pivot is as small as the tolerance, so the determinant and solutions "
            "depend on the tolerance more than on the matrix. Lower it, or add a nugget with "
            "oc.add_diagonal"
        )
