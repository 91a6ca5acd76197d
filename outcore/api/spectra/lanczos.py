"""The largest eigenpairs of a Hermitian operator, by block Lanczos with thick restarts.

A block is at least as wide as the number of pairs, so it finds repeated eigenvalues, and one pass
over the data serves many vectors. The same lines run on NumPy arrays and on stored tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outcore.api.spectra.passes import Array, Passes
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError, SingularMatrixError
from outcore.graph.array.elementwise import Function, elementwise
from outcore.graph.core.leaves import Counter
from outcore.kernels.elementwise import scramble

_SCRAMBLE = Function("noise", scramble, temporary_bytes=24)
_LEAST_BLOCKS, _MOST_BLOCKS = 3, 8
# A residual of this many rounding errors is as small as one can be trusted to be.
ROUNDING = 16 * np.finfo(np.float64).eps


class Pairs(NamedTuple):
    """Eigenpairs, the largest first."""

    values: np.ndarray
    vectors: Array
    residuals: np.ndarray  # These are the lengths of A v - w v.
    norm: float  # This is the largest eigenvalue in size, as far as is known.


@dataclass(frozen=True)
class Problem:
    """What is wanted of a Hermitian matrix with `size` rows."""

    size: int
    dtype: np.dtype
    count: int
    is_accurate: Callable[[Pairs], bool]
    passes: Passes

    @property
    def block(self) -> int:
        """The number of vectors that each pass multiplies."""
        return self.count + max(8, self.count // 5)

    @property
    def can_iterate(self) -> bool:
        """Whether the basis of an iteration would be much smaller than the matrix."""
        return self.size >= 2 * _LEAST_BLOCKS * self.block


def check_hermitian(op: str, matrix: np.ndarray) -> None:
    """Raise unless `matrix` is finite, and Hermitian but for rounding in single precision."""
    scale = gap = 0.0
    for first in range(0, len(matrix), 128):  # Whole temporaries would not be in the budget.
        rows = matrix[first : first + 128]
        if not np.isfinite(rows).all():
            raise SingularMatrixError(
                f"{op}: the matrix holds a NaN or an infinity, or its products overflow; drop or "
                "fill those entries, or scale it down"
            )
        scale = max(scale, abs(rows).max())
        gap = max(gap, abs(rows - matrix[:, first : first + 128].conj().T).max())
    if op == "eigh" and gap > 1e-5 * scale:
        raise InvalidArgumentError(
            "eigh: the matrix is not symmetric; give both of its triangles, or use oc.svd"
        )


class Lanczos:
    """One iteration. Its basis is in memory if the budget has room, and otherwise on the disk."""

    def __init__(self, problem: Problem, multiply: Callable[[Array], Array]) -> None:
        self._problem, self._multiply, self._passes = problem, multiply, problem.passes
        most = min(_MOST_BLOCKS, problem.size // problem.block - 2)
        # Joining the blocks copies them, and a step has a few blocks of its own.
        sizes = {
            blocks: (2 * blocks + 5) * problem.size * problem.block * problem.dtype.itemsize
            for blocks in range(most, _LEAST_BLOCKS - 1, -1)
        }
        self._blocks, self._bytes = next(
            (pair for pair in sizes.items() if self._passes.fits(pair[1])), (most, 0)
        )

    @property
    def is_in_memory(self) -> bool:
        """Whether the basis is made of NumPy arrays."""
        return bool(self._bytes)

    def run(self, most_passes: int) -> Pairs:
        """Return the pairs once they are accurate, can get no better, or have had enough passes."""
        self._passes.reserve(self._bytes)
        try:
            return self._iterate(most_passes)
        finally:
            self._passes.reserve(-self._bytes)

    def _keep(self, value: Array) -> Array:
        return self._passes.load(value) if self.is_in_memory else self._passes.store(value)

    def _iterate(self, most_passes: int) -> Pairs:
        problem, block, count = self._problem, self._problem.block, self._problem.count
        noise = Tensor(elementwise(_SCRAMBLE, Counter((problem.size, block))))
        basis = [self._keep(np.linalg.qr(self._keep(noise.astype(problem.dtype)))[0])]
        projected = np.zeros((0, 0), problem.dtype)
        for remaining in reversed(range(most_passes)):
            joined: Array = np.concatenate(basis, axis=1)
            following, weights, coupling = self._extend(joined, self._multiply(basis[-1]))
            projected = np.pad(projected, (0, block))
            projected[:, -block:] = weights
            values, rotation = np.linalg.eigh(projected, "U")
            values, rotation = values[::-1], rotation[:, ::-1]
            residuals = np.linalg.norm(coupling @ rotation[-block:, :count], axis=0)
            pairs = Pairs(values[:count], None, residuals, abs(values).max())
            is_done = problem.is_accurate(pairs) or residuals.max() <= ROUNDING * pairs.norm
            if is_done or not remaining:
                break
            if len(values) >= self._blocks * block:
                kept = self._blocks // 2 * block
                basis, projected = [self._keep(joined @ rotation[:, :kept])], np.diag(values[:kept])
                projected = projected.astype(problem.dtype)
            basis.append(following)
            joined = None  # The next step makes a new copy, and the budget holds only one.
        return pairs._replace(vectors=self._keep(joined @ rotation[:, :count]))

    def _extend(self, basis: Array, image: Array) -> tuple[Array, np.ndarray, np.ndarray]:
        """Return orthonormal `q`, `weights` and `r`, with `image = basis @ weights + q @ r`."""
        load, q = self._passes.load, self._keep(image)
        weights, r = np.zeros((basis.shape[1], q.shape[1])), np.eye(q.shape[1])
        # What is left of a vector may be mere rounding errors, so once is never enough.
        for attempt in range(6):
            overlap = load(basis.conj().T @ q)
            if not attempt:
                check_hermitian(self._passes.op, overlap[-q.shape[1] :])
            orthonormal, triangle = np.linalg.qr(self._keep(q - basis @ overlap))
            q, triangle = self._keep(orthonormal), load(triangle)
            weights, r = weights + overlap @ r, triangle @ r
            if attempt and np.linalg.norm(triangle, -2) > 0.5:
                break
        return q, weights, r
