"""The largest eigenpairs of a Hermitian tensor, in memory if it fits and by passes if not."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from outcore.api.spectra.lanczos import Lanczos, Pairs, Problem, check_hermitian
from outcore.api.spectra.passes import Array, Passes
from outcore.api.tensor import Tensor
from outcore.graph.core.leaves import Counter

# LAPACK takes a fraction of a second for a matrix of this size, and gives every digit.
_SMALL_SIZE = 1024
# Entries whose sizes differ by less than this share are tied, since rounding could reorder them.
_TIE = 1e-3


def is_loadable(problem: Problem) -> bool:
    """Whether the whole matrix fits into this process's memory."""
    return problem.passes.fits(_count_bytes(problem))


def _count_bytes(problem: Problem) -> int:
    return problem.size * (problem.size + 2 * problem.count + 300) * problem.dtype.itemsize


def solve_hermitian(problem: Problem, matrix: Tensor, most_passes: int) -> Pairs:
    """Return the largest pairs of `matrix`."""
    is_worth_loading = problem.size <= _SMALL_SIZE or not matrix.is_sparse
    if problem.can_iterate and not (is_loadable(problem) and is_worth_loading):
        settled = problem.passes.settle(matrix)
        return Lanczos(problem, lambda block: settled @ block).run(most_passes)
    loaded = problem.passes.load(matrix.todense().astype(problem.dtype))
    check_hermitian(problem.passes.op, loaded)
    problem.passes.reserve(loaded.nbytes)
    try:
        return _solve_in_memory(problem, loaded)
    finally:
        problem.passes.reserve(-loaded.nbytes)


def _solve_in_memory(problem: Problem, matrix: np.ndarray) -> Pairs:
    size, count = problem.size, problem.count
    if size > _SMALL_SIZE and (lanczos := Lanczos(problem, matrix.__matmul__)).is_in_memory:
        # After this many passes, LAPACK would have finished.
        pairs = lanczos.run(max(1, size // (2 * problem.block)))
        if problem.is_accurate(pairs):
            return pairs
    # The transpose is column-major, so LAPACK needs no copy. It is also the conjugate.
    values, vectors = scipy.linalg.eigh(
        matrix.T, overwrite_a=True, check_finite=False, subset_by_index=(size - count, size - 1)
    )
    return Pairs(values[::-1], vectors[:, ::-1].conj(), np.zeros(count), abs(values).max())


def find_phases(passes: Passes, vectors: Array) -> np.ndarray:
    """Return for each column the factor that makes the first of its largest entries positive."""
    sizes = abs(vectors)
    rows = passes.load((sizes >= (1 - _TIE) * sizes.max(0)).argmax(0))
    counter = Tensor(Counter((len(vectors), 1)))
    positions = counter if isinstance(vectors, Tensor) else np.arange(len(vectors))[:, np.newaxis]
    pivots = passes.load(np.where(positions == rows, vectors, 0).sum(0))
    return pivots.conj() / abs(pivots)
