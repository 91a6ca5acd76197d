"""Refining a solution against the true matrix, with a factor as the preconditioner."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from outcore.api.tensor import Tensor
from outcore.graph.array.elementwise import Function, elementwise
from outcore.kernels.elementwise import warn_if_unconverged

Product = Callable[[Tensor], Tensor]

_CHECK = Function("refine", warn_if_unconverged)


def refine_solution(multiply: Product, solve: Product, b: Tensor, steps: int) -> Tensor:
    """Solve for the columns of `b`, and then take `steps` of conjugate gradients.

    Unlike plain refinement, these converge however rough the factor is.
    """
    # Scaling first keeps the squares of very large or small entries within range.
    scales = np.maximum(abs(b).max(0), np.finfo(b.dtype).tiny)
    b = b / scales
    x = solve(b)
    residual, direction, previous = b - multiply(x), None, None
    for _ in range(steps):
        correction = solve(residual)
        weight = _dot(residual, correction)
        if direction is not None and previous is not None:
            correction = correction + _divide(weight, previous) * direction
        direction, previous = correction, weight
        image = multiply(direction)
        length = _divide(weight, _dot(direction, image))
        x, residual = x + length * direction, residual - length * image
    return Tensor(elementwise(_CHECK, (x * scales)._node, abs(residual).max(0)._node))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).real.sum(0)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Both are zero for a column that is solved exactly, which must then stay as it is."""
    return a / np.where(b == 0, 1, b)
