"""Estimating how far the product of a factor is from its matrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from outcore.api.tensor import Tensor
from outcore.graph.core.leaves import constant
from outcore.graph.core.node import Node
from outcore.graph.linalg.matrices import Diagonal, Tril

# The power method runs this many steps, on this many random vectors at once.
_POWER_STEPS, _PROBES = 3, 4


def multiply_hermitian(matrix: Node, x: Tensor) -> Tensor:
    """Multiply the columns of `x` by the Hermitian matrix whose lower triangle is `matrix`'s."""
    below, diagonal = Tensor(Tril(matrix, -1)), Tensor(Diagonal(matrix)).real[:, None]
    return below @ x + below.conj().T @ x + diagonal * x


def estimate_error(matrix: Node, multiply_factors: Callable[[Tensor], Tensor]) -> Tensor:
    """Estimate ‖A - B‖₂ / ‖A‖₂, given A's lower triangle and a function that multiplies by B."""
    if not matrix.size:
        return Tensor(constant(0.0))
    multiply = partial(multiply_hermitian, matrix)
    start = np.random.default_rng(0).standard_normal((matrix.shape[0], _PROBES))
    probes = Tensor(constant(start / np.linalg.norm(start, axis=0)))
    gap = _estimate_norm(lambda x: multiply(x) - multiply_factors(x), probes)
    return gap / _estimate_norm(multiply, probes)


def _estimate_norm(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run the power method for a Hermitian matrix on the unit columns of `x`."""
    for _ in range(_POWER_STEPS):
        x = multiply(x)
        # Scaling first keeps the squares of very large or small entries within range.
        scales = np.maximum(abs(x).max(0), np.finfo(np.float64).tiny)
        lengths = np.sqrt((abs(x / scales) ** 2).sum(0))
        x = x / scales / np.maximum(lengths, 1)
    return (scales * lengths).max()
