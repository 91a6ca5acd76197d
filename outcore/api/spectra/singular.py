"""The largest singular triplets of A, which is the tall form of a matrix.

They come from the eigenpairs of Aᴴ A, which is the quickest way. Where its squares overflow,
underflow or hide a value that is asked for, they are found again from A itself.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from outcore.api.ops.linalg import matmul
from outcore.api.spectra.hermitian import is_loadable, solve_hermitian
from outcore.api.spectra.lanczos import Bidiagonalization, Lanczos
from outcore.api.spectra.pairs import ROUNDING, TINY, Pairs, Problem, check_finite
from outcore.api.spectra.passes import Array, Passes
from outcore.api.tensor import Tensor
from outcore.base.dtypes import widest
from outcore.base.errors import SingularMatrixError
from outcore.graph.core.leaves import Full

# Few iterations take fewer passes than this, so a Gram matrix that costs no more is made at once.
_FEW_PASSES = 8
# A Gram matrix that does not fit in memory is stored only up to this size.
_LARGEST_STORED_GRAM = 2**14
# Dividing by singular values loses orthogonality as the square of their spread.
_WIDEST_SPREAD = 1e3
# With up to this many columns, QR costs less than an iteration.
_FEW_COLUMNS = 256
# LAPACK's singular value decomposition holds this many matrices of the size of its own.
_SVD_COPIES = 8


class TallForm:
    """A is `x` or its adjoint, whichever is tall, with the means of `x` subtracted if `center`.

    A sparse matrix is centred in its products alone: A = `matrix` - `left` `right`ᴴ.
    """

    def __init__(self, x: Tensor, center: bool, passes: Passes) -> None:
        self.passes, self.is_flipped = passes, x.shape[0] < x.shape[1]
        self.dtype, self._is_shifted = widest(x.dtype), center and x.is_sparse
        self.uncentred = x = passes.prepare(x).astype(self.dtype)
        self._means = means = passes.store(x.mean(0, keepdims=True)) if center else None
        x = x - means if center and not x.is_sparse else x
        self.matrix, self._mean_squares = x.conj().T if self.is_flipped else x, 0.0
        if means is not None:
            ones, column = Tensor(Full((len(x), 1), self.dtype, 1)), means.conj().T
            self._left, self._right = (column, ones) if self.is_flipped else (ones, column)
            self._mean_squares = float(passes.load((abs(means) ** 2).sum()))
        # This is the norm of what is subtracted, and the next is the part that cancels in Aᴴ A.
        self._shift = (len(x) * self._mean_squares) ** 0.5
        self.cancelled = self._shift if self._is_shifted else 0.0

    @cached_property
    def _half(self) -> Tensor:
        """The `half` in Aᴴ A = matrixᴴ matrix - right halfᴴ - half rightᴴ."""
        if self.is_flipped:
            return self.passes.store(self.uncentred @ self._left - self._mean_squares / 2)
        return self._right * (len(self.uncentred) / 2)

    def centre_again(self) -> TallForm:
        """Return the same A, from a matrix whose means are too small to cost any digits."""
        x, means = self.uncentred, self._means
        if means is None:
            return self
        if x.is_sparse:
            # Only a column that is mostly filled can have a mean far above its deviation.
            is_filled = 2 * np.count_nonzero(x, axis=0) > len(x)
            ones = Tensor(Full((len(x), 1), self.dtype, 1))
            # A product with [[1]] leaves out the zeros, and the product of the two stays sparse.
            column = matmul(ones, [[1]], sparse=True)
            means = matmul(column, matmul([[1]], means * is_filled, sparse=True), sparse=True)
        return TallForm(x - means, True, self.passes)

    def todense(self) -> Tensor:
        """Return A."""
        dense = self.matrix.todense()
        return dense - self._left * self._right.conj().T if self._is_shifted else dense

    def multiply(self, block: Array) -> Tensor:
        """Return A `block`."""
        product = self.matrix @ block
        return (
            product - self._left * (self._right.conj().T @ block) if self._is_shifted else product
        )

    def multiply_adjoint(self, block: Array) -> Tensor:
        """Return Aᴴ `block`."""
        product = self.matrix.conj().T @ block
        return (
            product - self._right * (self._left.conj().T @ block) if self._is_shifted else product
        )

    def multiply_gram(self, block: Array) -> Tensor:
        """Return Aᴴ A `block`."""
        x, image = self.matrix, self.matrix @ block
        if x.is_sparse or self.is_flipped:
            product = x.conj().T @ image
        else:  # BLAS is quicker with the thin operand on the left.
            product = (image.conj().T @ x).conj().T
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

    def take_roots(self, squared: Pairs) -> Pairs:
        """Return the values and residuals of A from those of Aᴴ A, with rounding allowed for."""
        floor = max(ROUNDING * (squared.norm + self.cancelled * self.cancelled), TINY)
        residuals = np.maximum(squared.residuals, floor)
        residuals = residuals / np.sqrt(np.maximum(squared.values, residuals))
        residuals = np.maximum(residuals, ROUNDING * self._shift)
        values = np.sqrt(np.maximum(squared.values, 0))
        return Pairs(values, squared.vectors, residuals, squared.norm**0.5)


def find_triplets(form: TallForm, count: int, tolerance: float, most_passes: int) -> Pairs:
    """Return the `count` largest triplets of A."""

    def is_accurate(pairs: Pairs) -> bool:
        return pairs.measure_error(tolerance) <= tolerance

    def is_hopeless(squared: Pairs) -> bool:
        return not is_accurate(form.take_roots(squared._replace(residuals=np.zeros(count))))

    def is_finished(squared: Pairs) -> bool:
        return is_accurate(form.take_roots(squared)) or is_hopeless(squared)

    problem = Problem(form.matrix.shape[1], form.dtype, count, is_finished, form.passes)
    with suppress(SingularMatrixError):  # If it is not the squares that overflow, it comes again.
        if not is_hopeless(squared := _find_pairs(form, problem, most_passes)):
            return _add_left_vectors(form, form.take_roots(squared))
        del squared
    return _find_unsquared(
        form.centre_again(), replace(problem, is_finished=is_accurate), most_passes
    )


def _add_left_vectors(form: TallForm, pairs: Pairs) -> Pairs:
    passes, images = form.passes, form.multiply(pairs.vectors)
    if pairs.values[-1] * _WIDEST_SPREAD > np.hypot(pairs.norm, form.cancelled):
        return pairs._replace(left=passes.store(images / pairs.values))
    # The small values have lost digits in the squares, which one more pass restores.
    q, r = np.linalg.qr(passes.store(images))
    left, values, right = np.linalg.svd(passes.load(r))
    vectors = pairs.vectors @ right.conj().T
    return pairs._replace(values=values, vectors=vectors, left=passes.store(q @ left))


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
        if affordable >= most_passes or problem.is_finished(pairs):
            return pairs
        del pairs
    return solve_hermitian(problem, form.form_gram(), most_passes)


def _find_unsquared(form: TallForm, problem: Problem, most_passes: int) -> Pairs:
    passes, count = form.passes, problem.count
    if problem.can_iterate and problem.size > _FEW_COLUMNS:
        products = form.multiply, form.multiply_adjoint
        return Bidiagonalization(problem, *products, len(form.matrix)).run(most_passes)
    passes.require(_SVD_COPIES * problem.size**2 * problem.dtype.itemsize)
    q, r = np.linalg.qr(form.todense())
    left, values, right = np.linalg.svd(check_finite("svd", passes.load(r)))
    long, short = passes.store(q @ left[:, :count].copy()), right[:count].conj().T.copy()
    return Pairs(values[:count], short, np.zeros(count), values[0], left=long)
