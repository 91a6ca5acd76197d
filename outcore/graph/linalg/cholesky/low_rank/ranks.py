"""Estimating a factor's ranks for its plan. No result depends on the estimate."""

from __future__ import annotations

import numpy as np

from outcore.base.regions import split
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node
from outcore.graph.linalg.cholesky.low_rank import accuracy
from outcore.graph.linalg.cholesky.low_rank.factorization import LowRankInputs, Ranks
from outcore.graph.linalg.cholesky.low_rank.kernel_matrices import uses_arguments
from outcore.graph.linalg.cholesky.low_rank.records import Tiling
from outcore.kernels.dense import low_rank
from outcore.kernels.dense.triangular import adjoint

_SAMPLED_DIAGONAL = 64


def assume_ranks(tiling: Tiling) -> Ranks:
    """Return ranks for a matrix that cannot be sampled without running other ops."""
    return Ranks(np.full(tiling.count, tiling.edge / 8), "a guess, as the matrix is not made yet")


def estimate_ranks(
    planner: Planner, given: LowRankInputs, tiling: Tiling, tolerance: float
) -> Ranks:
    """Compress a few tiles of the matrix, at each power of two of the distance from the diagonal.

    The factor's tiles tend to have about the same ranks as the matrix's.
    """
    corner = (range(min(_SAMPLED_DIAGONAL, tiling.size)),) * 2
    if tiling.count == 1 or uses_arguments(given[:2]):
        return assume_ranks(tiling)
    with np.errstate(all="ignore"):
        corners = [planner.peek(each, [corner]) for each in given[:2]]
    if corners[0] is None or corners[1] is None:
        return assume_ranks(tiling)
    diagonal, plain = (each[0].diagonal().real for each in corners)  # type: ignore[index]
    with np.errstate(all="ignore"):  # Ranks are those of the matrix with a diagonal of ones.
        nugget = float((1 - plain / diagonal).min())
    error = accuracy.choose_accuracy(tolerance, nugget, tiling.count).error

    @np.errstate(all="ignore")
    def sample() -> Arrays:
        rng, ranks, tried = np.random.default_rng(0), np.full(tiling.count, float(tiling.edge)), 0
        distances = tiling.places[:, 0] - tiling.places[:, 1]
        for least in 2 ** np.arange((tiling.count - 1).bit_length()):
            places = tiling.places[(least <= distances) & (distances < 2 * least)]
            chosen = rng.permutation(places)[: min(3, 1 + tiling.count // 32)].tolist()
            found = [_find_rank(planner, given, tiling, i, j, error) for i, j in chosen]
            ranks[least : 2 * least], tried = np.mean(found), tried + len(found)
        return {"ranks": ranks, "tried": np.array(tried)}

    found = planner.analysis(("ranks", tiling.count), sample)
    return Ranks(found["ranks"], f"estimated from a sample of {int(found['tried'])}")


def _peek_roots(planner: Planner, matrix: Node, span: range) -> np.ndarray:
    """Return the square roots of a `span` of the diagonal."""
    squares = planner.peek(matrix, [(part, part) for part in split(span, _SAMPLED_DIAGONAL)])
    assert squares is not None
    return np.sqrt(np.concatenate([square.diagonal().real for square in squares]))


def _find_rank(
    planner: Planner, given: LowRankInputs, tiling: Tiling, i: int, j: int, error: float
) -> int:
    rows, columns = tiling.get_span(j), tiling.get_span(i)
    found = planner.peek(given.above, [(rows, columns)])
    assert found is not None
    tile = found[0]
    tile /= _peek_roots(planner, given.matrix, rows)[:, None]
    tile /= _peek_roots(planner, given.matrix, columns)
    basis = low_rank.find_row_basis(
        lambda x: x @ tile, tile.shape, tile.dtype, error / 2, tiling.most_rank, 0
    )
    if basis is None:
        return tiling.edge
    return len(low_rank.truncate(tile @ adjoint(basis), basis, error / 2)[1])
