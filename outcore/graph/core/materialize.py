"""Storing a fused expression, and deciding when that pays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from outcore.base.pattern import MAX_SPARSE_EDGE, subdivide
from outcore.base.regions import Coord, Grid, Shape, round_up, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.lowering import SLAB_EDGE, AnyStage, Planner, TaskTooLargeError, matrix_slab
from outcore.graph.core.node import Fused, Node, Read, Stage, Work, ancestors, node
from outcore.graph.core.reader import Reader, footprint, heaviest_region, read_seconds
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


def fused_behind(target: Node) -> list[Node]:
    """The fused nodes that a read of `target` evaluates, and the nodes that they rest on."""
    return list(ancestors([target], lambda each: each.inputs if isinstance(each, Fused) else ()))


@node
class Materialize(Stage):
    operand: Node
    layout: Layout

    def __post_init__(self) -> None:
        self.set_layout(self.layout)
        costly = [n for n in fused_behind(self.operand) if isinstance(n, Fused) and n.cost]
        self.name = costly[-1].name if costly else "copy"

    def work(self, coord: Coord) -> Work:
        return Work(0, [Read(self.operand, self.layout.grid.region(coord))])

    def working_bytes(self) -> int:
        if self.sparse:
            return footprint(self.operand, heaviest_region(self))
        return footprint(self.operand, whole(self.layout.grid.tile), into=True)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        if self.sparse:
            return reader.read(self.operand, region).tocsr()
        return reader.read_into(self.operand, region, out)


def materialize(planner: Planner, target: Node) -> Stage:
    """A stage that holds `target`."""
    if isinstance(target, Stage):
        return target
    layouts = _sparse_layouts if target.sparse else _dense_layouts
    stage = planner.first_fitting(Materialize(target, each) for each in layouts(planner, target))
    if not planner.max_tile and not stage.sparse and stage.size and _is_light(target):
        # Such a tile can take less time than a cluster needs to hand out a task.
        seconds = read_seconds(target, whole(stage.layout.grid.tile))
        seconds += cost.seconds(written=stage.tile_bytes)
        most = max(1, stage.tile_count // (8 * planner.slots))
        stage.tiles_per_task = min(most, cost.tiles_per_task(seconds))
    return stage


def _is_light(target: Node) -> bool:
    """False for users' functions too, which may take any time."""
    fused = (each for each in fused_behind(target) if isinstance(each, Fused))
    return all(each.cost < cost.TRANSCENDENTAL for each in fused)


def in_row_order(planner: Planner, target: Node) -> Stage:
    """A stage that holds a dense `target` in bands of rows, to be written to a flat file."""
    elements = planner.streaming_elements(target.size, target.dtype.itemsize)
    grids = (Grid.regular(target.shape, tile) for tile in planner.bands(target.shape, elements))
    return planner.first_fitting(Materialize(target, Layout(g, target.dtype)) for g in grids)


def _dense_layouts(planner: Planner, target: Node) -> Iterator[Layout]:
    grain, slab = target.grain, None
    if target.ndim >= 2 and target.shape[-2] >= SLAB_EDGE and target.shape[-1] >= 8 * SLAB_EDGE:
        # Square slabs let a later op stream a large matrix along either axis.
        slab = matrix_slab(target.ndim)
        grain = tuple(map(round_up, grain, slab))
    elements = planner.streaming_elements(target.size, target.dtype.itemsize)
    tiles: Iterator[Shape] = planner.bands(target.shape, elements, grain)
    if target.pattern is not None and slab is not None:
        # Square tiles keep a triangular or banded matrix's zeros out of the store.
        squares = ((*slab[:-2], *(planner.cap(edge),) * 2) for edge in (1024, 512, SLAB_EDGE))
        tiles = iter([*squares, *tiles])
    for tile in tiles:
        grid = Grid.regular(target.shape, tile)
        pattern = target.pattern and target.pattern.regrid(grid.select((-2, -1)))
        yield Layout(grid, target.dtype, pattern=pattern, slab=slab)


def _sparse_layouts(planner: Planner, target: Node) -> Iterator[Layout]:
    assert target.pattern is not None
    (rows, columns), (row_starts, column_starts) = target.shape, target.pattern.grid.starts
    if planner.max_tile:
        column_starts = subdivide(column_starts, columns, planner.max_tile)
    height = planner.cap(min(MAX_SPARSE_EDGE, target.pattern.grid.tile[0]))
    while height:
        grid = Grid(target.shape, (subdivide(row_starts, rows, height), column_starts))
        yield Layout(grid, target.dtype, True, target.pattern.regrid(grid))
        # Shorter tiles help only if a dense operand is read beside the sparse one.
        height = height // 2 if height > 16 and grid.counts[0] < 2**14 else 0


def worth_storing(target: Node, times: float, piece: Shape | None = None) -> bool:
    """Whether storing `target` beats reading it `times` over, in pieces of the given shape."""
    if isinstance(target, Stage) or not target.size:
        return False
    everything = whole(target.shape)
    once = pieced = read_seconds(target, everything)
    if piece is not None and not target.sparse:
        first = whole([min(size, edge) for size, edge in zip(target.shape, piece, strict=True)])
        pieced = read_seconds(target, first) * target.size / volume(first)
    size = target.block_bytes(everything)
    return times * pieced > 1.25 * (once + cost.seconds(0, times * size, size, tasks=5))


def store_if_cheaper(
    planner: Planner, target: Node, times: float, piece: Shape | None = None
) -> Node:
    """`target`, stored first if it is costly to evaluate or chunked against the way it is read."""
    return materialize(planner, target) if worth_storing(target, times, piece) else target


def choose_streaming_stage(
    planner: Planner,
    candidates: Callable[..., Iterable[AnyStage]],
    operands: Sequence[Node],
    passes: Callable[[AnyStage], Sequence[tuple[float, Shape]]],
) -> AnyStage:
    """The first of `candidates(*operands)` that fits, with operands stored first where that pays.

    `passes` says, for each operand, how often a stage reads it and in pieces of what shape.
    """
    try:
        stage = planner.first_fitting(candidates(*operands))
    except TaskTooLargeError as error:
        # Reading a stored operand may take less memory, so the work can still fit.
        stage = cast(AnyStage, error.smallest)
    uses = zip(operands, passes(stage), strict=True)
    stored = [store_if_cheaper(planner, operand, *use) for operand, use in uses]
    if stored == list(operands) and stage.peak <= planner.memory:
        return stage
    return planner.first_fitting(candidates(*stored))
