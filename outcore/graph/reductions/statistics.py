"""Variances and norms. Their squares are scaled, so any result that the dtype holds is right."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from outcore.base.dtypes import INEXACT, real_of, widest
from outcore.graph.array.elementwise import cast, ufunc, where
from outcore.graph.array.views import dense, normal_axes, unit_axes
from outcore.graph.core.node import Node, node
from outcore.graph.reductions.op import FLOAT64, Reduce, reduce
from outcore.kernels.reductions.declared import MEAN
from outcore.kernels.reductions.moments import Moments
from outcore.kernels.reductions.squares import Squares

Axis = int | Sequence[int] | None


@node
class SumOfSquares(Reduce):
    """A reduction of the squares of `operand`, or of its deviations from their mean."""

    reduction: Squares | Moments

    def gradient(self, upstream: Node, position: int) -> Node:
        rule, x = self.reduction, cast(dense(self.operand), widest(self.operand.dtype))
        if isinstance(rule, Moments):
            x = ufunc(np.subtract, x, reduce(x, MEAN, self.axes, keepdims=True))
        # Where a root is zero, so is `x`, and the slope is taken to be zero as that of `abs` is.
        scale = where(ufunc(np.equal, self, 0), 1, self) if rule.is_root else 0.5
        slope = ufunc(np.divide, x, scale)
        return ufunc(np.multiply, ufunc(np.divide, slope, rule.divisor), upstream)


def norm(x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    """Return the Euclidean norm over `axes`."""
    return add_squares(Squares("norm", 1, is_root=True), x, axes, keepdims)


def add_squares(rule: Squares | Moments, x: Node, axis: Axis, keepdims: bool) -> Node:
    """Reduce `x` by `rule`, to a real float."""
    axes = tuple(sorted(normal_axes(rule.name, axis, x.ndim)))
    dtype = real_of(x.dtype) if x.dtype in INEXACT else FLOAT64
    remaining = tuple(size for at, size in enumerate(x.shape) if at not in axes)
    if not axes:  # Each element is then a group of its own.
        x, axes, keepdims = unit_axes(dense(x), (*x.shape, 1)), (x.ndim,), False
    kept = SumOfSquares(x, rule, axes, dtype)
    return kept if keepdims else unit_axes(kept, remaining)


def measure_spread(op: str, x: Node, axis: Axis, ddof: float, keepdims: bool) -> Node:
    """Return NumPy's "var" or "std", whichever `op` is."""
    count = math.prod(x.shape[each] for each in normal_axes(op, axis, x.ndim))
    return add_squares(Moments(op, float(max(0, count - ddof)), op == "std"), x, axis, keepdims)
