"""Choosing the tiles of a product that is made and dropped in the tasks that read it, and of
one that reads such an operand.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from outcore.base.regions import Shape, align, band, ceil_div, round_up
from outcore.graph.core.fold import spread
from outcore.graph.core.lowering import SLAB_EDGE, Planner, TaskTooLargeError
from outcore.graph.core.node import Node
from outcore.graph.core.streamed import InBatches, Streamed, in_batches
from outcore.graph.linalg.matmul.rule import ProductRule, rewrap, symmetry, unwrap
from outcore.graph.linalg.matmul.tiling import Candidate, fit_product, mirror_if_halved

# A tile of this edge stays in the cache while it is used, and repays reading its operands.
_EDGE = 1024
# With a longer inner dimension, reading the operands costs more than leaving the cache.
_LONGEST_CACHED = 512
_SLAB_ELEMENTS = 2**21


def stream_product(
    planner: Planner, a: Node, b: Node, rule: ProductRule, shape: Shape, grain: Shape
) -> Iterator[Node]:
    """Yield `a @ b` in ever smaller tiles, which line up with `grain` if they can."""
    if not a.size or not b.size:
        return
    a, b = _share_batches(a, b)
    edges = [2 * _EDGE] * (a.shape[-1] > _LONGEST_CACHED) + [_EDGE, _EDGE // 2, _EDGE // 4]
    for edge in dict.fromkeys(map(planner.cap, edges)):
        try:
            stage = fit_product(planner, a, b, rule, shape, partial(_list_tilings, edge, grain))
        except TaskTooLargeError:
            continue
        yield mirror_if_halved(stage, Streamed(stage))


def multiply_streamed(planner: Planner, a: Node, b: Node, rule: ProductRule, shape: Shape) -> Node:
    """Lower a stored product of which an operand is streamed."""
    a, b = _share_batches(a, b)

    def list_tilings(*arguments: Any) -> Iterator[Candidate]:
        for edge in planner.edges(min(max(shape[-2:]), 8 * _EDGE)):
            yield from _list_tilings(edge, (1,) * len(shape), *arguments)

    stage = fit_product(planner, a, b, rule, shape, list_tilings)
    return mirror_if_halved(stage, spread(planner, stage))


def _share_batches(a: Node, b: Node) -> tuple[Node, Node]:
    """If `a` and `b` are views of one streamed expression, let their product see its symmetry."""
    left, right = (x.operand if isinstance(x, InBatches) else x for x in (a, b))
    if (base := unwrap(left)[0]) is not unwrap(right)[0] or not base.streamed:
        return a, b
    base = in_batches(base)
    return rewrap(left, base), rewrap(right, base)


def _list_tilings(
    edge: int, grain: Shape, planner: Planner, a: Node, b: Node, rule: ProductRule, shape: Shape
) -> Iterator[Candidate]:
    (*batch, rows, columns), inner = shape, a.shape[-1]
    height = width = min(rows, edge)
    if not symmetry(a, b, rule):
        # A thin result gets long tiles, as long as its slabs can stay deep enough to read.
        longest = max(edge, _SLAB_ELEMENTS // (1 if a.sparse or b.sparse else min(inner, _EDGE)))
        width = _cut(planner, columns, min(longest, edge * edge // height), grain[-1])
        height = _cut(planner, rows, min(longest, edge * edge // width), grain[-2])
        if thin := _follow_thin_chunks(edge, grain[-2:], (rows, columns), inner):
            height, width = map(planner.cap, thin)
        # The slabs of a streamed operand are its batches, so that no two tiles share one.
        height = min(rows, a.grain[-2]) if a.streamed else height
        width = min(columns, b.grain[-1]) if b.streamed else width
    elif a.streamed:
        height = width = min(rows, max(edge, a.grain[-2]) // a.grain[-2] * a.grain[-2])
    unit = max(a.grain[-1] if a.streamed else 0, b.grain[-2] if b.streamed else 0)
    dense_edges = (0 if a.sparse else height) + (0 if b.sparse else width)
    deepest = max(SLAB_EDGE, 2 * _SLAB_ELEMENTS // dense_edges if dense_edges else inner)
    depths = [_round_to_slabs(deepest // parts) for parts in (1, 4, 16)]
    for depth in (min(unit, align(each, unit)) for each in depths) if unit else depths:
        count = min(edge * edge // (height * width), _SLAB_ELEMENTS // (min(depth, inner) * edge))
        stack = band(tuple(batch), max(1, count), grain[:-2] if count > math.prod(grain) else None)
        yield (*map(planner.cap, stack), height, width), planner.cap(min(inner, depth))


def _follow_thin_chunks(edge: int, grain: Shape, shape: Shape, inner: int) -> Shape | None:
    """Return a tile of whole chunks, if a square one would fetch each of them too often."""
    tile, decodings = band(shape, 2 * edge * edge, grain), max(map(min, grain, shape)) / edge
    # Such a tile is thin, so it reads more of the product's own operands.
    is_better = decodings > max(4, inner / min(tile))
    return tile if is_better and math.prod(tile) <= 4 * edge * edge else None


def _round_to_slabs(depth: int) -> int:
    return max(SLAB_EDGE, depth - depth % SLAB_EDGE)


def _cut(planner: Planner, size: int, edge: int, grain: int) -> int:
    """Return an edge near `edge` that cuts `size` into whole grains, or else evenly."""
    if size <= edge:
        return planner.cap(size)
    if grain > SLAB_EDGE // 2:
        return planner.cap(min(size, grain if edge < grain <= 4 * edge else align(edge, grain)))
    return planner.cap(min(edge, round_up(ceil_div(size, ceil_div(size, edge)), SLAB_EDGE // 2)))
