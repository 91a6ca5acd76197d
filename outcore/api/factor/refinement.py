"""Refining a solution against the true matrix, with a factor as the preconditioner."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from outcore.api.factor.error import multiply_hermitian
from outcore.api.tensor import Tensor
from outcore.base.errors import ConvergenceError
from outcore.graph.array.elementwise import Function, elementwise
from outcore.graph.core.node import Node
from outcore.graph.linalg.matrices import Diagonal

Product = Callable[[Tensor], Tensor]


def _require_converged(
    x: np.ndarray, residual: np.ndarray, *, steps: int, out: object
) -> np.ndarray:
    """Return `x`, unless the relative residual has under half the digits of its dtype."""
    wanted = np.finfo(residual.dtype).eps ** 0.5
    if (residual > wanted).any():
        raise ConvergenceError(
            f"solve: refining has not converged: with refine={steps} the relative residual is "
            f"{np.nanmax(residual):.2g}, and at most {wanted:.2g} is needed. Give `refine` more "
            "steps, or factor with a lower tolerance",
            reached=float(np.nanmax(residual)),
        )
    return x


_CHECK = Function("refine", _require_converged)


def refine_solution(matrix: Node, solve: Product, b: Tensor, steps: int) -> Tensor:
    """Solve for the columns of `b`, and then take `steps` of conjugate gradients.

    Unlike plain refinement, these converge however rough the factor is.
    """
    multiply = partial(multiply_hermitian, matrix)
    # Each row is measured against its diagonal entry, so that large rows hide no error in small
    # ones. That also keeps the products of very large or small entries within range.
    roots = np.sqrt(Tensor(Diagonal(matrix)).real)[:, None]
    scales = np.maximum(abs(b / roots).max(0), np.finfo(b.dtype).tiny)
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
    reached = abs(residual / roots).max(0)
    return Tensor(elementwise(_CHECK, (x * scales)._node, reached._node, steps=steps))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).real.sum(0)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Divide, taking 0 / 0 as 0, so that a column that is already solved stays as it is."""
    return a / np.where(b == 0, 1, b)
