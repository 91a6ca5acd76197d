"""The largest eigenpairs of a Hermitian tensor, in memory if it fits and by passes if not."""

from __future__ import annotations

from functools import partial

import numpy as np
import scipy.linalg

from outcore.api.spectra.lanczos import Lanczos, make_noise
from outcore.api.spectra.pairs import TINY, Pairs, Problem, check_finite
from outcore.api.spectra.passes import Array, Passes
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError
from outcore.graph.core.leaves import Counter

# LAPACK takes a fraction of a second for a matrix of this size, and gives every digit.
_SMALL_SIZE = 1024
# Entries whose sizes differ by less than this share are tied, since rounding could reorder them.
_TIE = 1e-3
# With this many random vectors, no row's product is likely to be small by chance.
_PROBES = 9


def is_loadable(problem: Problem) -> bool:
    """Whether the whole matrix fits into this process's memory."""
    return problem.passes.fits(_count_bytes(problem))


def _count_bytes(problem: Problem) -> int:
    return problem.size * (problem.size + 2 * problem.count + 300) * problem.dtype.itemsize


def solve_hermitian(
    problem: Problem, matrix: Tensor, most_passes: int, asymmetry: float | None = None
) -> Pairs:
    """Return the largest pairs of `matrix`. Its triangles may differ by the share `asymmetry`."""
    passes, epsilon = problem.passes, float(np.finfo(matrix.dtype).eps)

    def check(held: Array, block: Array, image: Array) -> None:
        if asymmetry is not None:
            _check_hermitian(
                passes, held, block[:, :_PROBES], image[:, :_PROBES], asymmetry, epsilon
            )

    is_worth_loading = problem.size <= _SMALL_SIZE or not matrix.is_sparse
    if problem.can_iterate and not (is_loadable(problem) and is_worth_loading):
        prepared = passes.prepare(matrix)
        return Lanczos(problem, prepared.__matmul__, partial(check, prepared)).run(most_passes)
    passes.require(problem.size * (problem.size + 2 * problem.count) * problem.dtype.itemsize)
    loaded = check_finite(passes.op, passes.load(matrix.todense().astype(problem.dtype)))
    passes.reserve(loaded.nbytes)
    try:
        if asymmetry is not None:
            probes = passes.load(make_noise((problem.size, _PROBES), problem.dtype))
            check(loaded, probes, loaded @ probes)
        return _solve_in_memory(problem, loaded)
    finally:
        passes.reserve(-loaded.nbytes)


def _check_hermitian(
    passes: Passes, matrix: Array, block: Array, image: Array, share: float, epsilon: float
) -> None:
    """Compare each row's products with a random block, `image`, with those of its column.

    A row is judged by its own size, so that large entries hide no mistake among small ones.
    """
    gaps, sizes = abs(image - (matrix.T @ block.conj()).conj()).max(1), abs(image).max(1)
    allowed = max(share, 100 * epsilon) * sizes + (4 * epsilon * sizes.max() + TINY)
    if passes.load((gaps > allowed).any()):
        raise InvalidArgumentError(
            "eigh: the matrix is not symmetric, or not Hermitian; give both of its triangles, "
            "pass (a + a.conj().T) / 2 if they differ only by rounding, or use oc.svd"
        )


def _solve_in_memory(problem: Problem, matrix: np.ndarray) -> Pairs:
    size, count = problem.size, problem.count
    if size > _SMALL_SIZE and (lanczos := Lanczos(problem, matrix.__matmul__)).is_in_memory:
        # After this many passes, LAPACK would have finished.
        pairs = lanczos.run(max(1, size // (2 * problem.block)))
        if problem.is_finished(pairs):
            return pairs
    # The values that are not asked for may be the largest in size, and no entry exceeds those.
    largest = max(abs(matrix[at : at + 128]).max() for at in range(0, size, 128))
    # The transpose is column-major, so LAPACK needs no copy. It is also the conjugate.
    values, vectors = scipy.linalg.eigh(
        matrix.T, overwrite_a=True, check_finite=False, subset_by_index=(size - count, size - 1)
    )
    norm = max(largest, abs(check_finite(problem.passes.op, values)).max())
    return Pairs(values[::-1], vectors[:, ::-1].conj(), np.zeros(count), norm)


def find_phases(passes: Passes, vectors: Array) -> np.ndarray:
    """Return for each column the factor that makes the first of its largest entries positive."""
    sizes = abs(vectors)
    rows = passes.load((sizes >= (1 - _TIE) * sizes.max(0)).argmax(0))
    counter = Tensor(Counter((len(vectors), 1)))
    positions = counter if isinstance(vectors, Tensor) else np.arange(len(vectors))[:, np.newaxis]
    pivots = passes.load(np.where(positions == rows, vectors, 0).sum(0))
    return pivots.conj() / abs(pivots)
