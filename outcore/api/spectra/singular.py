"""The largest singular triplets, from the eigenpairs of Aᴴ A, where A is the tall form."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from outcore.api.conversion import as_node
from outcore.api.linalg import matmul
from outcore.api.spectra.hermitian import is_loadable, solve_hermitian
from outcore.api.spectra.lanczos import ROUNDING, Lanczos, Pairs, Problem
from outcore.api.spectra.passes import Array, Passes
from outcore.api.tensor import Tensor
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.reduce import widest
from outcore.graph.core.leaves import Full
from outcore.graph.linalg.tall.gram_product import count_working_bytes, multiply_gram

# Few iterations take fewer passes than this, so a Gram matrix that costs no more is made at once.
_FEW_PASSES = 8
# A Gram matrix that does not fit in memory is stored only up to this size.
_LARGEST_STORED_GRAM = 2**14
# Dividing by singular values loses orthogonality as the square of their spread.
_WIDEST_SPREAD = 1e3


class Triplets(NamedTuple):
    """`A @ short == long * values`."""

    long: Array
    values: np.ndarray
    short: Array
    error: float


class TallForm:
    """A is `x` or its adjoint, whichever is tall, with the means of `x` subtracted if `center`.

    A sparse matrix is centred in its products alone: A = `matrix` - `left` `right`ᴴ.
    """

    def __init__(self, x: Tensor, center: bool, passes: Passes) -> None:
        self.passes, self.is_flipped = passes, x.shape[0] < x.shape[1]
        self.dtype, self._is_shifted = widest(x.dtype), center and x.is_sparse
        x = passes.settle(x).astype(self.dtype)
        means = passes.store(x.mean(0, keepdims=True)) if center else None
        x = x - means if center and not x.is_sparse else x
        self.matrix, self.shift_size = x.conj().T if self.is_flipped else x, 0.0
        if means is not None and self._is_shifted:
            ones, column = Tensor(Full((len(x), 1), self.dtype, 1)), means.conj().T
            self._left, self._right = (column, ones) if self.is_flipped else (ones, column)
            squares = float(passes.load((abs(means) ** 2).sum()))
            self.shift_size = len(x) * squares
            # With this, Aᴴ A = matrixᴴ matrix - right halfᴴ - half rightᴴ.
            flipped = x @ column - squares / 2
            self._half = passes.store(flipped) if self.is_flipped else column * (len(x) / 2)

    def multiply(self, block: Array) -> Tensor:
        """Return A `block`."""
        product = self.matrix @ block
        return (
            product - self._left * (self._right.conj().T @ block) if self._is_shifted else product
        )

    def multiply_gram(self, block: Array) -> Tensor:
        """Return Aᴴ A `block`."""
        x = self.matrix._node
        has_cheap_rows = not (x.sparse or self.is_flipped)
        if has_cheap_rows and self.passes.fits_a_task(count_working_bytes(x, block.shape[1])):
            return Tensor(multiply_gram(x, as_node(block, "svd")))
        product = self.matrix.conj().T @ (self.matrix @ block)
        for a, b in self._list_corrections():
            product = product - a * (b.conj().T @ block)
        return product

    def form_gram(self) -> Tensor:
        """Return Aᴴ A."""
        product = matmul(self.matrix.conj().T, self.matrix, sparse=False)
        for a, b in self._list_corrections():
            product = product - a * b.conj().T
        return product

    def _list_corrections(self) -> list[tuple[Tensor, Tensor]]:
        return [(self._right, self._half), (self._half, self._right)] if self._is_shifted else []

    def measure_error(self, pairs: Pairs) -> float:
        """Return the longest Aᴴ u - s v as a share of the largest s, with rounding allowed for."""
        floor = max(ROUNDING * (pairs.norm + self.shift_size), np.finfo(np.float64).tiny)
        residuals = np.maximum(pairs.residuals, floor)
        errors = residuals / np.sqrt(np.maximum(pairs.values, residuals))
        return errors.max() / pairs.norm**0.5 if pairs.norm else 0


def find_triplets(form: TallForm, count: int, tolerance: float, most_passes: int) -> Triplets:
    """Return the `count` largest triplets of A."""
    passes, size = form.passes, form.matrix.shape[1]
    problem = Problem(
        size, form.dtype, count, lambda pairs: form.measure_error(pairs) <= tolerance, passes
    )
    pairs = _find_pairs(form, problem, most_passes)
    if pairs.norm < 1e-250 and passes.load(form.matrix.any()) and not form.shift_size:
        raise InvalidArgumentError("svd: the squares of the entries underflow; scale them up")
    values, short = np.sqrt(np.maximum(pairs.values, 0)), pairs.vectors
    images, error = form.multiply(short), form.measure_error(pairs)
    if values[-1] * _WIDEST_SPREAD > (pairs.norm + form.shift_size) ** 0.5:
        return Triplets(passes.store(images / values), values, short, error)
    # The small values have lost digits in the squares, which one more pass restores.
    q, r = np.linalg.qr(passes.store(images))
    left, values, right = np.linalg.svd(passes.load(r))
    return Triplets(passes.store(q @ left), values, short @ right.conj().T, error)


def _find_pairs(form: TallForm, problem: Problem, most_passes: int) -> Pairs:
    """Iterate on A until that has cost as much as its Gram matrix would, and then form that."""
    passes, affordable = form.passes, float(most_passes)
    if not problem.can_iterate:
        affordable = 0
    elif is_loadable(problem) or problem.size <= _LARGEST_STORED_GRAM:
        block = Tensor(Full((problem.size, problem.block), form.dtype, 1))
        one_pass = passes.estimate_seconds(form.multiply_gram(block))
        affordable = passes.estimate_seconds(form.form_gram()) / one_pass
    if affordable >= _FEW_PASSES or affordable >= most_passes:
        pairs = Lanczos(problem, form.multiply_gram).run(min(most_passes, int(affordable)))
        if affordable >= most_passes or problem.is_accurate(pairs):
            return pairs
        del pairs
    return solve_hermitian(problem, form.form_gram(), most_passes)
