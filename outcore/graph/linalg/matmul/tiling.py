"""Choosing the accumulator and the slabs of a product with a dense result."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from outcore.base.pattern import MAX_SPARSE_EDGE
from outcore.base.regions import Grid, Shape, ceil_div, round_up
from outcore.graph.array.views import broadcast_shape
from outcore.graph.core import cost
from outcore.graph.core.fold import spread
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.materialize import choose_streaming_stage
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.dense import ProductTiles
from outcore.graph.linalg.matmul.rule import ProductRule, rewrap, symmetry, unwrap
from outcore.graph.linalg.matrices import Mirror

_SLAB_ELEMENTS = 2**21
# Assumed of operands that may be full of zeros. It favours large tiles, which suit dense ones too.
_MEASURED_DENSITY = 0.02
_PANEL_DEPTH = 2048  # what the sparse kernel takes in one pass over the accumulator


def dense_product(planner: Planner, a: Node, b: Node, rule: ProductRule) -> Node:
    shape = (*broadcast_shape(rule.name, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if not a.size or not b.size:
        return Full(shape, a.dtype, 0)
    kind, kernel = symmetry(a, b, rule), planner.limits.sparse_kernel

    def candidates(a: Node, b: Node) -> Iterator[ProductTiles]:
        tilings = list(dict.fromkeys(_tilings(planner, a, b, shape, square=kind is not None)))
        smallest = tilings[-1]
        if _scans_for_zeros(a, b, rule) and not kind:
            tilings += [each for tile, _ in tilings for each in _for_panels(planner, a, tile)]
        tilings.sort(key=lambda tiling: _seconds(planner, a, b, rule, shape, *tiling))
        return (
            ProductTiles(a, b, rule, Grid.regular(shape, tile), depth, kind, kernel)
            for tile, depth in [*dict.fromkeys(tilings), smallest]
        )

    def passes(stage: ProductTiles) -> list[tuple[float, Shape]]:
        (*batch, height, width), (*_, down, across) = stage.grid.tile, stage.grid.counts
        uses = [
            (float(across), (*batch, height, stage.step)[-a.ndim :]),
            (float(down), (*batch, stage.step, width)[-b.ndim :]),
        ]
        return [uses[unwrap(a)[1]]] if kind else uses

    def on_shared(base: Node) -> Iterator[ProductTiles]:
        return candidates(rewrap(a, base), rewrap(b, base))

    if kind:
        stage = choose_streaming_stage(planner, on_shared, [unwrap(a)[0]], passes)
    else:
        stage = choose_streaming_stage(planner, candidates, [a, b], passes)
    product = spread(planner, stage)
    return Mirror(product, kind == "hermitian") if kind and stage.grid.counts[-1] > 1 else product


def _tilings(
    planner: Planner, a: Node, b: Node, shape: Shape, square: bool
) -> Iterator[tuple[Shape, int]]:
    """Candidate (tile, slab depth) pairs, the smallest last."""
    (*batch, rows, columns), inner = shape, a.shape[-1]
    longest = 2**14 if not (a.sparse or b.sparse) else 2**13
    for edge in planner.edges(min(max(rows, columns, inner), longest)):
        height, width = min(rows, edge), min(columns, edge)
        if not square:
            # A thin result gets long tiles, as long as its slabs can stay deep enough to read.
            height = _even(rows, _lengthened(edge, width, 1 if a.sparse else inner), planner)
            width = _even(columns, _lengthened(edge, height, 1 if b.sparse else inner), planner)
        elif edge < rows:
            height = width = _even(rows, edge, planner)
        dense_edges = (0 if a.sparse else height) + (0 if b.sparse else width)
        for depth in _depths(planner, inner, dense_edges, edge):
            elements = height * width + dense_edges * depth
            many = min(_SLAB_ELEMENTS, max(2**16, edge**3)) // elements
            for count in dict.fromkeys([many, many // 16, 1]) if batch else [1]:
                box = next(planner.bands(tuple(batch), max(1, count)))
                yield (*box, height, width), depth


def _scans_for_zeros(a: Node, b: Node, rule: ProductRule) -> bool:
    return rule.measured and not a.sparse and not b.sparse


def _for_panels(planner: Planner, a: Node, tile: Shape) -> list[tuple[Shape, int]]:
    """Deep slabs and tall tiles, so that the sparse kernel packs each panel less often."""
    *batch, height, width = tile
    depth = planner.cap(min(a.shape[-1], _PANEL_DEPTH))
    taller = _even(a.shape[-2], 2 * height, planner)
    return [(tile, depth), ((*batch, taller, width), depth)] if height >= SLAB_EDGE else []


def _lengthened(edge: int, other: int, inner: int) -> int:
    return max(edge, min(2**20, edge * edge // max(other, min(inner, 2 * SLAB_EDGE))))


def _even(size: int, edge: int, planner: Planner) -> int:
    even = ceil_div(size, ceil_div(size, edge))
    return planner.cap(min(size, round_up(even, SLAB_EDGE if edge >= SLAB_EDGE else 32)))


def _depths(planner: Planner, inner: int, dense_edges: int, edge: int) -> list[int]:
    if not dense_edges:
        return [planner.cap(MAX_SPARSE_EDGE)]
    deepest = max(4 * SLAB_EDGE, 2 ** int(math.log2(max(1, 2 * _SLAB_ELEMENTS // dense_edges))))
    depths = [deepest, deepest // 2, deepest // 8, SLAB_EDGE, min(edge, SLAB_EDGE)]
    return [planner.cap(min(inner, d)) for d in depths if d >= min(edge, SLAB_EDGE)]


def _seconds(
    planner: Planner, a: Node, b: Node, rule: ProductRule, shape: Shape, tile: Shape, depth: int
) -> float:
    counts, inner = list(map(ceil_div, shape, tile)), a.shape[-1]
    share = (counts[-1] + 1) / (2 * counts[-1]) if symmetry(a, b, rule) else 1
    tiles, result_bytes = math.prod(counts) * share, math.prod(shape) * a.dtype.itemsize * share
    flops, reads = 2.0 * math.prod(shape) * inner * share, 0.0
    for operand, times, piece in (
        (a, counts[-1], (tile[-2], depth)),
        (b, counts[-2], (depth, tile[-1])),
    ):
        if operand.sparse:  # a stored row is read whole, and picking columns from it is slow
            cuts = math.prod(map(ceil_div, operand.grain, piece))
            times *= 4 * cuts if cuts > 1 else 1
        density = operand.pattern.total / operand.size if operand.sparse and operand.pattern else 1
        flops *= density * (3 if operand.sparse else 1)
        reads += operand.size * density * operand.dtype.itemsize * times * share
    if _scans_for_zeros(a, b, rule):
        flops *= _MEASURED_DENSITY
    elif not a.sparse and not b.sparse and a.dtype == np.float32:
        flops /= 2  # twice as many fit a register
    slabs = ceil_div(inner, depth)
    # Each slab costs a pass over the accumulator, and some calls.
    time = cost.seconds(flops, reads + result_bytes * slabs / 8, tasks=tiles * (1 + slabs / 8))
    idle = math.ceil(tiles / planner.slots) * planner.slots / tiles
    parts = math.ceil(planner.slots / tiles)
    split = cost.seconds(
        0, result_bytes * parts * planner.slots, result_bytes * parts, planner.slots
    )
    can_split = slabs >= 2 * parts or a.sparse or b.sparse
    if can_split and parts > 1:
        return min(time * idle, (time + split) * (1 + 0.2 * (planner.slots - 1) / (tiles * parts)))
    return time * idle * (1 + 0.2 * (planner.slots - 1) / tiles)
