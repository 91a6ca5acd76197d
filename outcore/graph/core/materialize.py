"""Storing a fused expression, and deciding when that pays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

from outcore.base.pattern import MAX_SPARSE_EDGE, subdivide
from outcore.base.regions import Coord, Grid, Shape, band, boxes, index, round_up, volume, whole
from outcore.base.traversal import ancestors
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, heaviest_region
from outcore.graph.core.lowering import (
    SLAB_EDGE,
    AnyStage,
    Planner,
    TaskTooLargeError,
    check_tile_count,
    matrix_slab,
    shorten_slab,
)
from outcore.graph.core.needs import choose_band
from outcore.graph.core.node import Fused, Node, Read, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads
from outcore.graph.core.traffic import (
    find_chunk,
    read_seconds,
    sample_tiles,
    sum_over_boxes,
)
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_LONG_COLUMN = 2048
# No copy is made to save less than this share of its reader's time.
_NEGLIGIBLE_SHARE = 0.05


def fused_behind(target: Node) -> list[Node]:
    """List the fused nodes that a read of `target` evaluates, and the nodes that they rest on."""
    return list(ancestors([target], lambda each: each.inputs if isinstance(each, Fused) else ()))


@node
class Materialize(Stage):
    """A stage whose tiles hold the values of a fused expression or a leaf."""

    operand: Node
    layout: Layout
    tiles_per_task: int = 1

    def __post_init__(self) -> None:
        self.set_layout(self.layout)
        fused = [each for each in fused_behind(self.operand) if isinstance(each, Fused)]
        self.name = next((each.name for each in reversed(fused) if each.cost), "copy")
        self._is_irregular = not self.sparse and any(each.levels > 1 for each in fused)

    def reads(self, coord: Coord) -> Reads:
        x, region = self.operand, self.layout.grid.region(coord)
        # After a reshape or a concatenation, chunk borders differ between tiles, so no tile's cost
        # stands for another's. Each band is then costed as a read of its own.
        if self._is_irregular and volume(region):
            box = choose_band(x, region)
            if math.prod(map(min, box, map(len, region))) < 2 * math.prod(x.grain):
                return [Read(x, part) for part in boxes(region, box)]
        return [Read(x, region)]

    def working_bytes(self) -> int:
        if self.sparse:
            return footprint(self.operand, heaviest_region(self))
        return footprint(self.operand, whole(self.layout.grid.tile), into=True)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        if self.sparse:
            return next(reader).tocsr()
        if not self._is_irregular:
            return reader.take(out)
        for part in reader.regions():
            reader.take(out[index(part, self.layout.grid.region(coord))])
        return out


def materialize(planner: Planner, target: Node) -> Stage:
    """Return a stage that holds `target`."""
    return target if isinstance(target, Stage) else fit_tiles(planner, target)


def fit_tiles(planner: Planner, target: Node) -> Materialize:
    """Return a new stage that holds `target`, even if that is a stage already."""
    layouts = _propose_sparse_layouts if target.sparse else _propose_dense_layouts
    stage = planner.first_fitting(Materialize(target, each) for each in layouts(planner, target))
    most = stage.tile_count // (8 * planner.slots)
    if most < 2 or stage.sparse or not is_light(target):
        return stage
    # Such a tile can take less time than a cluster needs to hand out a task.
    seconds = read_seconds(target, whole(stage.layout.grid.tile))
    seconds += cost.seconds(written=stage.tile_bytes)
    return Materialize(target, stage.layout, min(most, cost.tiles_per_task(seconds)))


def is_light(target: Node) -> bool:
    """Whether every op in the expression is quick. A user's function may take any time."""
    fused = (each for each in fused_behind(target) if isinstance(each, Fused))
    return all(each.cost < cost.TRANSCENDENTAL for each in fused)


def in_row_order(planner: Planner, target: Node) -> Stage:
    """Return a stage that holds a dense `target` in bands of rows, as a flat file needs."""
    elements = planner.streaming_elements(target.size, target.dtype.itemsize)
    grids = (Grid.regular(target.shape, tile) for tile in planner.bands(target.shape, elements))
    return planner.first_fitting(Materialize(target, Layout(g, target.dtype)) for g in grids)


def _propose_batched_layouts(planner: Planner, target: Node) -> Iterator[Layout]:
    """Yield tiles of whole batches. A small one may take long, so time decides their size too."""
    seconds = read_seconds(target, whole(target.shape))
    tasks = max(4 * planner.slots, math.ceil(4 * seconds / cost.LONGEST_TASK_SECONDS))
    elements = planner.streaming_elements(target.size, target.dtype.itemsize)
    elements = min(elements, target.size // tasks)
    for size in (elements, elements // 4, 1):
        tile = tuple(map(planner.cap, band(target.shape, size, target.grain)))
        slab = matrix_slab(target.ndim) if target.ndim > 1 and min(tile[-2:]) >= SLAB_EDGE else None
        yield Layout(Grid.regular(target.shape, tile), target.dtype, slab=slab)


def _propose_dense_layouts(planner: Planner, target: Node) -> Iterator[Layout]:
    if target.streamed:
        yield from _propose_batched_layouts(planner, target)
    chunk, slab = find_chunk(target), None
    grain = chunk if math.prod(chunk) > 1 else target.grain
    if target.ndim >= 2 and target.shape[-2] >= SLAB_EDGE and target.shape[-1] >= 8 * SLAB_EDGE:
        # Square slabs let a later op stream a large matrix along either axis.
        slab = matrix_slab(target.ndim)
        # A tile that cuts through large chunks would decode them again, so those decide its edges.
        grain = tuple(
            round_up(edge, unit) if unit > SLAB_EDGE // 4 else round_up(size, edge)
            for size, edge, unit in zip(grain, slab, chunk, strict=True)
        )
    if target.is_column_major and math.prod(chunk) == 1:
        # Each column of a tile is a read of its own, so the columns should be long.
        grain = (round_up(_LONG_COLUMN, grain[0]), *grain[1:])
    elements = planner.streaming_elements(target.size, target.dtype.itemsize)
    tiles: Iterator[Shape] = planner.bands(target.shape, elements, grain)
    if slab is not None and isinstance(target, Fused) and max(chunk) > SLAB_EDGE:
        # A tile of whole chunks that is thinner than a slab beats one that cuts through them.
        size, rest = math.prod(band(target.shape, 1, grain)), list(tiles)
        thin = (tuple(map(planner.cap, band(target.shape, size >> n, chunk))) for n in (1, 2))
        tiles = iter([*(tile for tile in rest if math.prod(tile) >= size), *thin, *rest])
    if target.pattern is not None and slab is not None:
        # Square tiles keep a triangular or banded matrix's zeros out of the store.
        squares = ((*slab[:-2], *(planner.cap(edge),) * 2) for edge in (1024, 512, SLAB_EDGE))
        tiles = iter([*squares, *tiles])
    for tile in tiles:
        grid = Grid.regular(target.shape, tile)
        if target.pattern is not None:
            check_tile_count(
                target.name, target.shape, target.pattern.total // math.prod(tile[-2:])
            )
        pattern = target.pattern and target.pattern.regrid(grid.select((-2, -1)))
        # A reader of whole rows fetches a slab of each tile across, so those should be short.
        is_strip = slab is None and chunk[:1] > (SLAB_EDGE,) and tile[1:] != target.shape[1:]
        wanted = shorten_slab(tile) if is_strip else slab
        yield Layout(grid, target.dtype, pattern=pattern, slab=wanted)


def _propose_sparse_layouts(planner: Planner, target: Node) -> Iterator[Layout]:
    assert target.pattern is not None
    (rows, columns), (row_starts, column_starts) = target.shape, target.pattern.grid.starts
    if planner.max_tile:
        column_starts = subdivide(column_starts, columns, planner.max_tile)
    height = planner.cap(min(MAX_SPARSE_EDGE, target.pattern.grid.tile[0]))
    planner.check_tasks(target.name, target.shape, rows // MAX_SPARSE_EDGE)
    while height:
        grid = Grid(target.shape, (subdivide(row_starts, rows, height), column_starts))
        yield Layout(grid, target.dtype, True, target.pattern.regrid(grid))
        # Shorter tiles help only if a dense operand is read beside the sparse one.
        height = height // 2 if height > 16 and grid.counts[0] < 2**14 else 0


def _is_worth_storing(target: Node, times: float, piece: Shape | None, beside: float) -> bool:
    if isinstance(target, Stage) or not target.size:
        return False
    everything = whole(target.shape)
    once = pieced = read_seconds(target, everything)
    if piece is not None and not target.sparse:
        pieced = sum_over_boxes(partial(read_seconds, target), everything, piece, 8)
    size = target.block_bytes(everything)
    storing = once + cost.seconds(0, times * size, size, tasks=5)
    negligible = 0 if target.is_opaque else _NEGLIGIBLE_SHARE * beside
    return times * pieced > max(1.25 * storing, storing + negligible)


def store_if_cheaper(
    planner: Planner, target: Node, times: float, piece: Shape | None = None, beside: float = 0
) -> Node:
    """Return `target`, stored first if that beats evaluating it `times` over in such pieces.

    The saving must also matter `beside` so many seconds of the reader's own arithmetic.
    """
    is_cheaper = _is_worth_storing(target, times, piece, beside)
    return materialize(planner, target) if is_cheaper else target


def choose_streaming_stage(
    planner: Planner,
    candidates: Callable[..., Iterable[AnyStage]],
    operands: Sequence[Node],
    passes: Callable[[AnyStage], Sequence[tuple[float, Shape]]],
) -> AnyStage:
    """Return the first of `candidates(*operands)` that fits, storing operands where that pays.

    `passes` says, for each operand, how often a stage reads it and in pieces of what shape.
    """
    try:
        stage = planner.first_fitting(candidates(*operands))
    except TaskTooLargeError as error:
        if error.smallest is None:
            raise
        # Reading a stored operand may take less memory, so the work can still fit.
        stage = cast(AnyStage, error.smallest)
    coords, scale = sample_tiles(stage)
    arithmetic = cost.seconds(scale * sum(stage.work(coord).flops for coord in coords))
    stored = [
        store_if_cheaper(planner, operand, times, piece, arithmetic)
        for operand, (times, piece) in zip(operands, passes(stage), strict=True)
    ]
    if stored == list(operands):
        return planner.first_fitting([stage])
    return choose_streaming_stage(planner, candidates, stored, passes)
