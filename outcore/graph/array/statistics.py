"""Variances and norms, composed of reductions and element-wise ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outcore.base.dtypes import HALVES
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.reduce import FLOAT64, Reduce, reduce
from outcore.graph.array.views import dense, normal_axes, undo_dense
from outcore.graph.core.node import Node
from outcore.kernels.reductions.declared import MEAN, SUM
from outcore.kernels.reductions.moments import MOMENTS

Axis = int | Sequence[int] | None


def variance(x: Node, axis: Axis, ddof: float, keepdims: bool) -> Node:
    """Return NumPy's `var`. It is written with two passes, which planning merges into one."""
    count = math.prod(x.shape[each] for each in normal_axes("var", axis, x.ndim))

    def divide(wide: Node) -> Node:
        total = _sum_squared_deviations(wide, axis, keepdims)
        return ufunc(np.divide, total, max(0, count - ddof))

    return _apply_widely(divide, x)


def standard_deviation(x: Node, axis: Axis, ddof: float, keepdims: bool) -> Node:
    """Return NumPy's `std`."""
    return _apply_widely(lambda wide: ufunc(np.sqrt, variance(wide, axis, ddof, keepdims)), x)


def norm(x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    """Return the Euclidean norm over `axes`."""

    def measure(wide: Node) -> Node:
        squares = ufunc(np.square, ufunc(np.absolute, wide))
        return ufunc(np.sqrt, reduce(squares, SUM, axes, keepdims))

    return _apply_widely(measure, cast(x, FLOAT64) if x.dtype.kind in "biu" else x)


def _apply_widely(statistic: Callable[[Node], Node], x: Node) -> Node:
    """Work out a statistic of 16-bit floats in float64, where their squares cannot overflow."""
    return cast(statistic(cast(x, FLOAT64)), x.dtype) if x.dtype in HALVES else statistic(x)


def _sum_squared_deviations(x: Node, axis: Axis, keepdims: bool) -> Node:
    deviations = ufunc(np.absolute, ufunc(np.subtract, dense(x), reduce(x, MEAN, axis, True)))
    return reduce(ufunc(np.multiply, deviations, deviations), SUM, axis, keepdims)


def merge_variance_passes(order: Sequence[Node]) -> dict[Node, Node]:
    """Map each two-pass sum of squared deviations in a graph to its one-pass form."""
    replacements: dict[Node, Node] = {}
    for each in order:
        if isinstance(each, Reduce) and (data := _find_deviating(each.operand)) is not None:
            for x in {data, undo_dense(data)}:
                fits = x.shape == each.operand.shape and x.dtype not in HALVES
                if fits and _is_same(each, _sum_squared_deviations(x, each.axes, True)):
                    replacements[each] = Reduce(x, MOMENTS, each.axes, each.dtype)
    return replacements


def _find_deviating(squares: Node) -> Node | None:
    """Return `x` if `squares` has the form `abs(x - ...) * ...`."""
    for name in ("multiply", "absolute", "subtract"):
        if squares.name != name or not squares.inputs:
            return None
        squares = squares.inputs[0]
    return squares


def _is_same(a: Any, b: Any) -> bool:
    """Whether two nodes, or two of their arguments, are written alike."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Node):
        return _is_same(tuple(a.arguments().values()), tuple(b.arguments().values()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return bool(a == b)
