"""Choosing the accumulator and the slabs of a product with a dense result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from outcore.base.pattern import MAX_SPARSE_EDGE
from outcore.base.regions import Grid, Shape, align, band, ceil_div, round_up, whole
from outcore.graph.array.views import broadcast_shape
from outcore.graph.core import cost
from outcore.graph.core.fold import spread
from outcore.graph.core.footprint import heaviest_region, tile_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import MOST_TILES, SLAB_EDGE, Planner, check_tile_count
from outcore.graph.core.materialize import choose_streaming_stage
from outcore.graph.core.node import Node
from outcore.graph.core.traffic import count_decodings, count_fetched, find_chunk
from outcore.graph.linalg.matmul.broadcasts import refine_small_operands
from outcore.graph.linalg.matmul.dense import ProductTiles
from outcore.graph.linalg.matmul.integers import IntegerProductTiles
from outcore.graph.linalg.matmul.rule import ProductRule, rewrap, symmetry, unwrap
from outcore.graph.linalg.matmul.thin import propose_thin_tiling, refine_vectors
from outcore.graph.linalg.matrices import Mirror
from outcore.kernels.sparse.products import working_bytes

Candidate = tuple[Shape, int]  # This is a tile of the result, and the depth of the slabs.

_SLAB_ELEMENTS = 2**21
# Operands that are searched for zeros are taken to be this dense. That favours large tiles, which
# do no harm if the operands turn out to be full.
_MEASURED_DENSITY = 0.02
_PANEL_DEPTH = 2048  # The sparse kernel takes this much in one pass over the accumulator.


def dense_product(planner: Planner, a: Node, b: Node, rule: ProductRule) -> Node:
    """Lower `a @ b` with a dense result, in the quickest tiling that fits the budget."""
    shape = (*broadcast_shape(rule.name, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if not a.size or not b.size:
        return Full(shape, a.dtype, 0)
    a, b = refine_vectors(planner, a, b, rule)
    stage = fit_product(planner, a, b, rule, shape, _list_tilings)
    return mirror_if_halved(stage, spread(planner, stage))


def mirror_if_halved(stage: ProductTiles, values: Node) -> Node:
    """Return the whole product, given the `values` of the tiles that `stage` makes."""
    is_halved = stage.symmetry and stage.grid.counts[-1] > 1
    return Mirror(values, stage.symmetry == "hermitian") if is_halved else values


def fit_product(
    planner: Planner,
    a: Node,
    b: Node,
    rule: ProductRule,
    shape: Shape,
    list_tilings: Callable[[Planner, Node, Node, ProductRule, Shape], Iterable[Candidate]],
) -> ProductTiles:
    """Return the stage for the first tiling that fits, with operands stored where that pays."""
    a, b = refine_small_operands(planner, [a, b])
    kind, kernel = symmetry(a, b, rule), planner.limits.sparse_kernel
    make = IntegerProductTiles if a.dtype.kind in "iu" and not rule.wraps else ProductTiles

    def propose(a: Node, b: Node) -> Iterator[ProductTiles]:
        for tile, depth in list_tilings(planner, a, b, rule, shape):
            yield make(a, b, rule, Grid.regular(shape, tile), depth, kind, kernel)

    def count_passes(stage: ProductTiles) -> list[tuple[float, Shape]]:
        (*batch, height, width), (*_, down, across) = stage.grid.tile, stage.grid.counts
        uses = [
            (float(across), (*batch, height, stage.step)[-a.ndim :]),
            (float(down), (*batch, stage.step, width)[-b.ndim :]),
        ]
        # A shared operand lies the same way as the side that is not transposed.
        return [uses[1] if unwrap(a)[1] else uses[0]] if kind else uses

    def propose_shared(base: Node) -> Iterator[ProductTiles]:
        return propose(rewrap(a, base), rewrap(b, base))

    if kind:
        return choose_streaming_stage(planner, propose_shared, [unwrap(a)[0]], count_passes)
    return choose_streaming_stage(planner, propose, [a, b], count_passes)


def _list_tilings(
    planner: Planner, a: Node, b: Node, rule: ProductRule, shape: Shape
) -> Iterator[Candidate]:
    yield from propose_thin_tiling(planner, a, b, rule)
    yield from _rank_tilings(planner, a, b, rule, shape)


def _rank_tilings(
    planner: Planner, a: Node, b: Node, rule: ProductRule, shape: Shape
) -> list[Candidate]:
    """Return the tilings that are worth running, the quickest first."""
    square = symmetry(a, b, rule) is not None
    tilings = list(dict.fromkeys(_propose_tilings(planner, a, b, shape, square)))
    if _scans_for_zeros(a, b, rule) and not square:
        tilings += [each for tile, _ in tilings for each in _propose_panels(planner, a, tile)]
    chunks = find_chunk(a), find_chunk(b)
    # Only an operand in chunks can be fetched more often than it is read.
    sizes = [
        count_fetched(x, whole(x.shape)) if max(c) > 1 else 0
        for x, c in zip((a, b), chunks, strict=True)
    ]
    if any(sizes):
        tilings += [
            new for old in tilings for new in _align(planner, shape, a.shape[-1], chunks, *old)
        ]

    def estimate(tile: Shape, depth: int) -> float:
        pieces = (*tile[:-1], depth)[-a.ndim :], (*tile[:-2], depth, tile[-1])[-b.ndim :]
        passes = ceil_div(shape[-1], tile[-1]), ceil_div(shape[-2], tile[-2])
        again = sum(
            size * times * (count_decodings(x.shape, chunk, piece) - 1)
            for x, size, chunk, piece, times in zip(
                (a, b), sizes, chunks, pieces, passes, strict=True
            )
            if size
        )
        again *= cost.DECODING_SLOWNESS / (2 if square else 1)
        return _estimate_seconds(planner, a, b, rule, shape, tile, depth, again)

    counts = {each: math.prod(map(ceil_div, shape, each[0])) // (1 + square) for each in tilings}
    if not (a.pattern and b.pattern):
        check_tile_count(rule.name, shape, min(counts.values()))
        counts = {each: count for each, count in counts.items() if count <= MOST_TILES}
    times = {each: estimate(*each) for each in counts}
    slowest = _limit_seconds(planner, a, b, min(times.values()))
    return sorted((each for each in times if times[each] <= slowest), key=times.__getitem__)


def _limit_seconds(planner: Planner, a: Node, b: Node, quickest: float) -> float:
    """Return the time above which a tiling is refused, so that the planner tries fewer threads.

    Narrow slabs of a sparse operand fit any budget, but fetch its rows thousands of times.
    """
    needs = [
        tile_footprint(x, 0) + working_bytes(x.block_bytes(heaviest_region(x)), 0, 0)
        for x in (a, b)
        if x.sparse
    ]
    if needs and max(needs) > planner.memory:
        # Not even one stored tile fits beside the kernel, so a little more memory would do.
        return 0.02 + 2.5 * quickest
    # On the last thread, a slow tiling is better than none.
    return 1 + 32 * quickest if needs and planner.slots > 1 else math.inf


def _align(
    planner: Planner, shape: Shape, inner: int, chunks: tuple[Shape, Shape], tile: Shape, depth: int
) -> Iterator[Candidate]:
    """Yield tilings near the given one whose slabs do not cut through the operands' chunks."""

    def snap(edge: int, chunk: int, size: int) -> int:
        return planner.cap(min(size, edge if edge >= size else align(edge, chunk)))

    (*_, height, left), (*_, right, width) = chunks
    edges = snap(tile[-2], height, shape[-2]), snap(tile[-1], width, shape[-1])
    depths = [depth]
    for chunk in {left, right} - {1}:
        depths += [
            snap(each, chunk, inner)
            for each in (depth, chunk, chunk // 2, chunk // 4)
            if each >= depth
        ]
    # The stacks of a batch grow to a chunk, or to a part of one.
    stack = max(((1,) * (len(shape) - len(c)) + c[:-2] for c in chunks), key=math.prod)
    stacks = [tuple(map(snap, tile, stack, shape))]
    stacks += [
        band(stack, math.prod(stack) // parts)
        for parts in (1, 4)
        if math.prod(stack) > parts * math.prod(tile[:-2])
    ]
    for each in depths:
        yield tile, each
        yield from (((*map(planner.cap, box), *edges), each) for box in stacks)


def _propose_tilings(
    planner: Planner, a: Node, b: Node, shape: Shape, square: bool
) -> Iterator[Candidate]:
    (*batch, rows, columns), inner = shape, a.shape[-1]
    longest = 2**14 if not (a.sparse or b.sparse) else 2**13
    for edge in planner.edges(min(max(rows, columns, inner), longest)):
        height, width = min(rows, edge), min(columns, edge)
        if not square:
            # A thin result gets long tiles, as long as its slabs can stay deep enough to read.
            height = _cut_evenly(rows, _lengthen(edge, width, 1 if a.sparse else inner), planner)
            width = _cut_evenly(columns, _lengthen(edge, height, 1 if b.sparse else inner), planner)
        elif edge < rows:
            height = width = _cut_evenly(rows, edge, planner)
        dense_edges = (0 if a.sparse else height) + (0 if b.sparse else width)
        # A small result does little work on each slab, which should then come from the cache.
        is_small = dense_edges <= 2 * SLAB_EDGE and not (a.sparse or b.sparse)
        shrinking = max(1, a.dtype.itemsize // (1 + square)) if is_small else 1
        depths = _propose_depths(planner, inner, dense_edges * shrinking, edge)
        if a.sparse != b.sparse:
            # The first never cuts a stored tile of the sparse one, and the others seldom do.
            depths += [planner.cap(ceil_div(inner, parts)) for parts in (1, 2, 4, 8)]
        for depth in dict.fromkeys(depths):
            many = _SLAB_ELEMENTS // (height * width + dense_edges * depth)
            for count in (many, many // 4, many // 16, many // 64, 1) if batch else (1,):
                yield (*map(planner.cap, band(tuple(batch), count)), height, width), depth


def _scans_for_zeros(a: Node, b: Node, rule: ProductRule) -> bool:
    return rule.measured and not a.sparse and not b.sparse


def _propose_panels(planner: Planner, a: Node, tile: Shape) -> list[Candidate]:
    """Return deep slabs and tall tiles, so that the sparse kernel packs each panel less often."""
    *batch, height, width = tile
    depth = planner.cap(min(a.shape[-1], _PANEL_DEPTH))
    taller = _cut_evenly(a.shape[-2], 2 * height, planner)
    return [(tile, depth), ((*batch, taller, width), depth)] if height >= SLAB_EDGE else []


def _lengthen(edge: int, other: int, inner: int) -> int:
    return max(edge, min(2**20, edge * edge // max(other, min(inner, 2 * SLAB_EDGE))))


def _cut_evenly(size: int, edge: int, planner: Planner) -> int:
    even = ceil_div(size, ceil_div(size, edge))
    return planner.cap(min(size, round_up(even, SLAB_EDGE if edge >= SLAB_EDGE else 32)))


def _propose_depths(planner: Planner, inner: int, dense_edges: int, edge: int) -> list[int]:
    if not dense_edges:
        return [planner.cap(MAX_SPARSE_EDGE)]
    deepest = max(4 * SLAB_EDGE, 2 ** int(math.log2(max(1, 2 * _SLAB_ELEMENTS // dense_edges))))
    depths = [deepest, deepest // 2, deepest // 8, SLAB_EDGE, min(edge, SLAB_EDGE)]
    return [planner.cap(min(inner, d)) for d in depths if d >= min(edge, SLAB_EDGE)]


def _estimate_seconds(
    planner: Planner,
    a: Node,
    b: Node,
    rule: ProductRule,
    shape: Shape,
    tile: Shape,
    depth: int,
    reads: float,
) -> float:
    """Estimate the time of all slots together, with `reads` bytes on top of the slabs' own."""
    counts, inner = list(map(ceil_div, shape, tile)), a.shape[-1]
    share = (counts[-1] + 1) / (2 * counts[-1]) if symmetry(a, b, rule) else 1
    tiles, result_bytes = math.prod(counts) * share, math.prod(shape) * a.dtype.itemsize * share
    flops = 2.0 * math.prod(shape) * inner * share
    for operand, times, piece in (
        (a, counts[-1], (tile[-2], depth)),
        (b, counts[-2], (depth, tile[-1])),
    ):
        if operand.sparse:  # A stored row is read whole, and picking columns from it is slow.
            cuts = math.prod(map(ceil_div, operand.grain, piece))
            times *= 4 * cuts if cuts > 1 else 1
        density = operand.pattern.total / operand.size if operand.sparse and operand.pattern else 1
        flops *= density * (3 if operand.sparse else 1)
        reads += operand.size * density * operand.dtype.itemsize * times * share
    if _scans_for_zeros(a, b, rule):
        flops *= _MEASURED_DENSITY
    elif not a.sparse and not b.sparse and a.dtype == np.float32:
        flops /= 2  # Twice as many fit into a register.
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
