"""Reverse-mode differentiation. A gradient is a graph of ordinary ops, so it is out of core too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from functools import reduce as fold_left

import numpy as np

from outcore.base.dtypes import INEXACT, check_dtype
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.reduce import reduce
from outcore.graph.array.views import broadcast_to, dense, unit_axes, zeros_like
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Node, ancestors
from outcore.kernels.reductions.declared import SUM


def gradients(y: Node, xs: Sequence[Node], upstream: Node | None) -> list[Node]:
    for what, each in (("y", y), *((f"xs[{i}]", x) for i, x in enumerate(xs))):
        check_dtype("grad", what, each.dtype, INEXACT)
    order, wanted = list(ancestors([y])), set(xs)
    on_path = set(wanted)
    for each in order:
        # Comparisons and ids end a path. Codes do not: they have no gradient, which is an error.
        reached = on_path.intersection(each.inputs)
        coded = each.quantizes or any(operand.dtype not in INEXACT for operand in reached)
        if reached and (each.dtype in INEXACT or coded):
            on_path.add(each)
    seed = Full(y.shape, y.dtype, 1) if upstream is None else dense(upstream)
    flowing: dict[Node, list[Node]] = {y: [broadcast_to(cast(seed, y.dtype), y.shape)]}
    totals = {}
    for each in reversed(order):
        if each not in flowing:
            continue
        totals[each] = total = fold_left(partial(ufunc, np.add), flowing.pop(each))
        for position in each.select_differentiated(wanted):
            operand = each.inputs[position]
            if operand in on_path and (share := each.gradient(total, position)) is not None:
                flowing.setdefault(operand, []).append(_shaped_like(operand, dense(share)))
    return [totals.get(x) or zeros_like(x) for x in xs]


def _shaped_like(x: Node, gradient: Node) -> Node:
    """Sum a gradient over the axes along which `x` was broadcast."""
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = [a for a, size in enumerate(gradient.shape) if size != padded[a]]
    summed = reduce(gradient, SUM, axes, keepdims=True) if axes else gradient
    return cast(unit_axes(summed, x.shape), x.dtype)
