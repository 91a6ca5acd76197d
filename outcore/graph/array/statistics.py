"""Variances and norms, composed of reductions and element-wise ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.reduce import FLOAT64, reduce
from outcore.graph.array.views import dense, normal_axes
from outcore.graph.core.node import Node
from outcore.kernels.reductions.declared import MEAN, SUM

Axis = int | Sequence[int] | None


def variance(x: Node, axis: Axis, ddof: float, keepdims: bool) -> Node:
    deviations = ufunc(np.absolute, ufunc(np.subtract, dense(x), reduce(x, MEAN, axis, True)))
    count = math.prod(x.shape[each] for each in normal_axes("var", axis, x.ndim))
    total = reduce(ufunc(np.multiply, deviations, deviations), SUM, axis, keepdims)
    return ufunc(np.divide, total, max(0, count - ddof))


def standard_deviation(x: Node, axis: Axis, ddof: float, keepdims: bool) -> Node:
    return ufunc(np.sqrt, variance(x, axis, ddof, keepdims))


def norm(x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    magnitudes = ufunc(np.absolute, cast(x, FLOAT64) if x.dtype.kind in "biu" else x)
    return ufunc(np.sqrt, reduce(ufunc(np.square, magnitudes), SUM, axes, keepdims))
