"""The largest eigenpairs or singular triplets of an operator, by block Lanczos with thick restarts.

A block is at least as wide as the number of pairs, so it finds repeated values, and one pass over
the data serves many vectors. The same lines run on NumPy arrays and on stored tensors. Nothing
here squares an entry, so the scale of the matrix does not matter.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from outcore.api.spectra.pairs import LEAST_BLOCKS, ROUNDING, Pairs, Problem, check_finite
from outcore.api.spectra.passes import Array
from outcore.api.tensor import Tensor
from outcore.base.errors import ConvergenceError
from outcore.graph.array.elementwise import Function, elementwise
from outcore.graph.core.leaves import Counter
from outcore.kernels.elementwise import scramble

Multiply = Callable[[Array], Array]
_SCRAMBLE = Function("noise", scramble, temporary_bytes=24)
_MOST_BLOCKS = 8


def make_noise(shape: tuple[int, int], dtype: np.dtype, seed: int = 0) -> Tensor:
    """Return numbers that look random, and are the same in any tiling."""
    counters = Tensor(Counter(shape)) + (seed << 44)
    return Tensor(elementwise(_SCRAMBLE, counters._node)).astype(dtype)


class Lanczos:
    """One iteration. Its basis is in memory if the budget has room, and otherwise on the disk.

    `check` sees the first block, which is random, and its product.
    """

    def __init__(
        self,
        problem: Problem,
        multiply: Multiply,
        check: Callable[[Array, Array], None] | None = None,
        more_rows: int = 0,
    ) -> None:
        self._problem, self._multiply, self._passes = problem, multiply, problem.passes
        self._check, self._seed = check, 0
        most = min(_MOST_BLOCKS, problem.size // problem.block - 2)
        block_bytes = (problem.size + more_rows) * problem.block * problem.dtype.itemsize
        # Joining the blocks copies them, and a step has a few blocks of its own.
        sizes = {n: (2 * n + 5) * block_bytes for n in range(most, LEAST_BLOCKS - 1, -1)}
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

    def _draw_block(self, rows: int) -> Array:
        self._seed += 1
        shape = rows, self._problem.block
        return self._keep(make_noise(shape, self._problem.dtype, self._seed - 1))

    def _start(self) -> Array:
        return self._keep(np.linalg.qr(self._draw_block(self._problem.size))[0])

    def _judge(self, values: np.ndarray, errors: np.ndarray, norm: float) -> tuple[Pairs, bool]:
        """Return the pairs whose residuals have the coordinates `errors`, and whether to stop."""
        problem, norm = self._problem, max(norm, abs(values).max())
        residuals = np.hypot.reduce(abs(errors[:, : problem.count]), axis=0)
        pairs = Pairs(values[: problem.count], None, residuals, norm)
        # A random block barely touches a value that stands just above a cluster. Its product does.
        is_finished = len(values) > problem.block and problem.is_finished(
            pairs := pairs._replace(beyond=abs(values[problem.block - 1]))
        )
        return pairs, is_finished or residuals.max() <= ROUNDING * norm

    def _iterate(self, most_passes: int) -> Pairs:
        problem, block = self._problem, self._problem.block
        basis, projected, norm = [self._start()], np.zeros((0, 0), problem.dtype), 0.0
        for step in range(most_passes):
            image = self._keep(self._multiply(basis[-1]))
            if self._check and not step:
                self._check(basis[0], image)
            joined: Array = np.concatenate(basis, axis=1)
            image, weights, coupling = self._extend(joined, image)
            projected = np.pad(projected, (0, block))
            projected[:, -block:] = weights
            values, rotation = np.linalg.eigh(projected, "U")
            values, rotation = values[::-1], rotation[:, ::-1]
            pairs, is_done = self._judge(values, coupling @ rotation[-block:], norm)
            if is_done or step + 1 == most_passes:
                break
            if len(values) >= self._blocks * block:
                kept = self._blocks // 2 * block
                basis, projected = [self._keep(joined @ rotation[:, :kept])], np.diag(values[:kept])
                projected = projected.astype(problem.dtype)
            basis.append(image)
            # The next step makes a new copy, and the budget holds only one.
            joined, norm = None, pairs.norm
        return pairs._replace(vectors=self._keep(joined @ rotation[:, : problem.count]))

    def _extend(self, basis: Array, q: Array) -> tuple[Array, np.ndarray, np.ndarray]:
        """Return orthonormal `new`, `weights` and `r`, with `q = basis @ weights + new @ r`."""
        op, load = self._passes.op, self._passes.load
        weights, r = np.zeros((basis.shape[1], q.shape[1])), np.eye(q.shape[1])
        # What is left of a vector may be mere rounding errors, so once is never enough.
        for attempt in range(6):
            overlap = check_finite(op, load(basis.conj().T @ q))
            q, triangle = self._factor(self._keep(q - basis @ overlap))
            weights, r = weights + overlap @ r, triangle @ r
            if attempt and np.linalg.norm(triangle, -2) > 0.5:
                return q, weights, r
            if attempt == 2:
                # These directions lie inside the basis, so random ones take their place.
                rotation, sizes, _ = np.linalg.svd(triangle)
                rotation = rotation * (sizes > 0.5)
                q = self._keep(q @ rotation + self._draw_block(len(q)) * (sizes <= 0.5))
                r = rotation.conj().T @ r
        raise ConvergenceError(f"{op}: the basis did not become orthogonal; give another k")

    def _factor(self, block: Array) -> tuple[Array, np.ndarray]:
        q, r = np.linalg.qr(block)
        return self._keep(q), check_finite(self._passes.op, self._passes.load(r))


class Bidiagonalization(Lanczos):
    """Golub and Kahan's iteration, which keeps a basis on each side of A and never forms Aᴴ A."""

    def __init__(self, problem: Problem, multiply: Multiply, adjoint: Multiply, rows: int) -> None:
        super().__init__(problem, multiply, more_rows=rows)
        self._adjoint = adjoint

    def _iterate(self, most_passes: int) -> Pairs:
        block, count = self._problem.block, self._problem.count
        short = self._start()
        long, projected = self._factor(self._keep(self._multiply(short)))
        for step in range(most_passes):
            image = self._keep(self._adjoint(long[:, -block:]))
            following, _, coupling = self._extend(short, image)
            left, values, right = np.linalg.svd(projected)
            right = right.conj().T
            pairs, is_done = self._judge(values, coupling @ left[-block:], 0)
            if is_done or step + 1 == most_passes:
                break
            if len(values) >= self._blocks * block:
                kept = self._blocks // 2 * block
                long, short = self._keep(long @ left[:, :kept]), self._keep(short @ right[:, :kept])
                projected = np.diag(values[:kept])
            image, weights, r = self._extend(long, self._keep(self._multiply(following)))
            projected = np.block([[projected, weights], [np.zeros((block, len(weights))), r]])
            long, short = np.concatenate([long, image], 1), np.concatenate([short, following], 1)
        vectors = self._keep(short @ right[:, :count])
        return pairs._replace(vectors=vectors, left=self._keep(long @ left[:, :count]))
