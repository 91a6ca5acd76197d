"""How much a factorization may drop, and what it says when a pivot is bad."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outcore.base.errors import NotPositiveDefiniteError


class Accuracy(NamedTuple):
    """Each tile may be off by `error` in the 2-norm, and `shift` is added to the diagonal."""

    error: float
    shift: float


@np.errstate(all="ignore")
def find_scales(diagonal: np.ndarray, largest: np.ndarray, out: object = None) -> np.ndarray:
    """Return the powers of two that bring the diagonal to within a factor of 2 of its `largest`.

    Rows and columns are both multiplied by them, so that every row is equally accurate.
    """
    exponents = np.rint((np.log2(largest) - np.log2(diagonal)) / 2)
    exponents = np.where(np.isfinite(exponents), exponents, 0).astype(np.int32)
    limit = np.finfo(diagonal.dtype).maxexp - 2
    return np.ldexp(np.ones_like(diagonal), np.minimum(exponents, limit))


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


def find_last_floor(lower: np.ndarray, diagonal: np.ndarray, shifts: float) -> float:
    """Return the least share of its `diagonal` entry for the last pivot of the last tile.

    That pivot of a Laplacian should be zero. It gathers the `shifts` of all rows instead, given as
    a share of that entry, and then still stands out from its neighbours.
    """
    shares = np.square(lower.diagonal().real) / diagonal
    return float(min(2 * shifts, shares[:-1].min(initial=1) / 16))


def describe_small_pivot(row: int, share: float, tolerance: float) -> NotPositiveDefiniteError:
    """Return the error for a pivot that what was dropped or added may outweigh."""
    return NotPositiveDefiniteError(
        f"cho_factor: the pivot of row {row} (counting from 0) is {share:.2g} times its diagonal "
        f"entry, so results would depend on the tolerance of {tolerance:g} more than on the "
        "matrix. Lower it, or add a nugget with oc.add_diagonal. To draw samples from it, pass "
        "allow_singular=True"
    )
