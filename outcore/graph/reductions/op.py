"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from outcore.base.dtypes import REAL, check_dtype, widest
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import Function, cast, conjugate, elementwise, ufunc, where
from outcore.graph.array.integers import check_wrapping, convert_exactly
from outcore.graph.array.views import broadcast_to, dense, normal_axes, unit_axes
from outcore.graph.core import cost
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.reductions.tiles import collapse, lower_reduction
from outcore.kernels import elementwise as kernels
from outcore.kernels.reductions.declared import (
    ALL,
    ANY,
    MAX,
    MEAN,
    MIN,
    PROD,
    PROD_EXPONENT,
    PROD_MANTISSA,
    SUM,
    Reduction,
)
from outcore.kernels.reductions.entries import Reducer

INT64, FLOAT64 = np.dtype("int64"), np.dtype("float64")
_REGULAR_PART = Function("regular_part", kernels.regular_part, temporary_bytes=32)
_PRODUCT_OF_OTHERS = Function(
    "product_of_others", kernels.product_of_others, 2 * cost.TRANSCENDENTAL, temporary_bytes=128
)


@node
class Reduce(Node):
    """A reduction over `axes`, which the result keeps with size 1."""

    operand: Node
    reduction: Reducer
    axes: tuple[int, ...]
    dtype: np.dtype
    reads_once = True

    def __post_init__(self) -> None:
        self.name = self.reduction.name
        self.shape = collapse(self.operand.shape, self.axes)

    def lower(self, planner: Planner) -> Node:
        return lower_reduction(planner, self.operand, self.reduction, self.axes, self.dtype)

    def gradient(self, upstream: Node, position: int) -> Node:
        return reduction_gradient(
            self,
            self.operand,
            self.reduction,
            upstream,
            lambda x, reduction, dtype: Reduce(x, reduction, self.axes, dtype),
            lambda totals: broadcast_to(totals, self.operand.shape),
        )


def reduce(
    x: Node,
    reduction: Reduction,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    dtype: np.dtype | None = None,
) -> Node:
    """Reduce `x` as NumPy does, with the same result type. An integer that does not fit raises."""
    axes = tuple(sorted(normal_axes(reduction.name, axis, x.ndim)))
    count = math.prod(x.shape[each] for each in axes)
    if reduction in (ANY, ALL):
        dtype = np.dtype(bool)
    if dtype is not None:
        # These accumulate in double precision anyway, so a cast to it would only cost a pass.
        is_widened = reduction in (SUM, MEAN) and x.dtype.kind in "fc" and dtype == widest(x.dtype)
        x = x if is_widened else convert_exactly(x, dtype, reduction.name)
    elif x.dtype.kind in "biu" and reduction not in (MIN, MAX):
        dtype = FLOAT64 if reduction == MEAN else np.empty(0, x.dtype).sum().dtype
    dtype = dtype or x.dtype
    if reduction in (MIN, MAX):
        check_dtype(reduction.name, "the tensor", x.dtype, (*REAL, np.dtype(bool)))
        if not count:
            raise InvalidArgumentError(f"{reduction.name}: axes {axes} of {x.shape} are empty")
    if not axes:
        return cast(x, dtype)
    if reduction == MEAN:
        may_wrap = x.dtype.kind in "biu" and count << 8 * x.dtype.itemsize >= 2**63
        x = cast(x, FLOAT64) if may_wrap else x
        kept = cast(ufunc(np.divide, Reduce(x, SUM, axes, widest(x.dtype)), count), dtype)
    else:
        kept = Reduce(x, check_wrapping(reduction, x, count, dtype, reduction.name), axes, dtype)
    remaining = tuple(size for each, size in enumerate(x.shape) if each not in axes)
    return kept if keepdims else unit_axes(kept, remaining)


def reduction_gradient(
    result: Node,
    x: Node,
    reduction: Reducer,
    upstream: Node,
    total: Callable[[Node, Reduction, np.dtype], Node],
    to_members: Callable[[Node], Node],
) -> Node:
    """Return the gradient of a reduction over groups, whether they are axes or segments.

    `total` reduces a tensor like `x` over the groups; `to_members` hands each group's value back.
    """
    x = dense(x)
    if reduction == SUM:
        return to_members(upstream)
    if reduction in (MEAN, MIN, MAX):
        sharing: Node = Full(x.shape, np.dtype(bool), True)
        if reduction != MEAN:
            sharing = ufunc(np.equal, x, to_members(result))
        shares = ufunc(np.divide, upstream, total(sharing, SUM, INT64))
        return where(sharing, to_members(shares), 0)
    if reduction != PROD:
        return Node.gradient(result, upstream, 0)  # type: ignore[return-value]
    regular = elementwise(_REGULAR_PART, x)
    special = ufunc(np.equal, x, 0), ufunc(np.isinf, x), ufunc(np.isnan, x)
    totals = [
        total(regular, PROD_MANTISSA, widest(x.dtype)),
        total(regular, PROD_EXPONENT, FLOAT64),
        *(total(each, SUM, INT64) for each in special),
    ]
    others = elementwise(_PRODUCT_OF_OTHERS, x, *map(to_members, totals))
    return ufunc(np.multiply, to_members(upstream), conjugate(others))
