"""Reductions over segments of rows, with sorted or unsorted ids."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np

from outcore.base.dtypes import NUMERIC, REAL, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Grid, Shape, ceil_div
from outcore.graph.array.candidates import drop_futile, list_aligned_pieces
from outcore.graph.array.indexing import Slice
from outcore.graph.array.integers import check_wrapping
from outcore.graph.array.rearrange import concatenate, reshape
from outcore.graph.array.views import dense, undo_dense
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Arrays, Planner, TaskTooLargeError
from outcore.graph.core.materialize import choose_streaming_stage, materialize
from outcore.graph.core.node import Node, node
from outcore.graph.reductions.op import INT64, Reduce, reduction_gradient
from outcore.graph.segments.borders import Borders
from outcore.graph.segments.bucket_tiles import choose_fitting, list_bucket_stages
from outcore.graph.segments.gather import GatherTiles
from outcore.graph.segments.ids import (
    check_order,
    check_range,
    check_row_ids,
    check_segment_count,
    convert_ids,
)
from outcore.graph.segments.tiles import SegmentTiles, SparseSegmentTiles
from outcore.kernels.reductions.declared import MAX, MIN, SUM, Reduction
from outcore.kernels.reductions.entries import Reducer

# Smaller pieces would fit a core's own cache, but asking for each costs more than that saves.
_PIECE_ELEMENTS = 2**21
# A smaller piece takes less time to reduce than to ask for.
_LEAST_PIECE_ELEMENTS = 2**13
# Partitioning unsorted rows costs about as much as reading them this many times.
_MOST_PASSES = 4


def _name_op(reduction: Reduction, is_sorted: bool) -> str:
    return f"{'' if is_sorted else 'unsorted_'}segment_{reduction.name}"


@node
class SegmentReduce(Node):
    """Row `i` is the reduction of the rows of `operand` whose id is `i`."""

    operand: Node
    ids: Node
    reduction: Reduction
    segments: int
    is_sorted: bool
    dtype: np.dtype
    wraps: bool = True  # If it is false, an integer result that does not fit is an error.
    reads_once = True

    def __post_init__(self) -> None:
        self.name = _name_op(self.reduction, self.is_sorted)
        self.shape = (self.segments, *self.operand.shape[1:])
        self._arithmetic: Reducer = self.reduction
        if not self.wraps:
            x, rows = self.operand, self.ids.size
            self._arithmetic = check_wrapping(self.reduction, x, rows, self.dtype, self.name)

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            self._check_ids_alone(planner)
            return Full(self.shape, self.dtype, 0)
        check_segment_count(self.name, self.segments, self.ids.size)
        borders = self._sample_borders(planner) if self.is_sorted and self.ids.size else None

        def passes(stage: SegmentTiles) -> list[tuple[float, Shape]]:
            times = 1 if self.is_sorted else stage.layout.grid.counts[0]
            return [(times, (stage.step, *stage.tile[1:])), (times, (stage.step,))]

        candidates = partial(self._list_candidates, planner, borders=borders)
        operands = [undo_dense(self.operand), self.ids]
        if not self.is_sorted and (fold := self._partition_if_cheaper(planner, *operands)):
            # The zeros of a sparse operand follow from all of a tile's entries, not from a part.
            return fold if operands[0].sparse else spread(planner, fold)
        stage = choose_streaming_stage(planner, candidates, operands, passes)
        return spread(planner, stage)

    def _partition_if_cheaper(self, planner: Planner, x: Node, ids: Node) -> Fold | None:
        """Return a stage that reads buckets, if its tiles would otherwise reread the rows often."""
        try:
            direct = planner.first_fitting(self._list_candidates(planner, x, ids, None))
        except TaskTooLargeError:
            return None
        if direct.grid.counts[0] <= _MOST_PASSES or not ids.size:
            return None
        rule, sizes = self._arithmetic, None
        try:
            if x.sparse and self.reduction != SUM:
                ones = Full(ids.shape, INT64, 1)
                sizes = SegmentReduce(ones, ids, SUM, self.segments, False, INT64).lower(planner)
            candidates = list_bucket_stages(planner, self, x, ids, sizes, rule)
            return cast(Fold, choose_fitting(planner, self.name, candidates)[-1])
        except TaskTooLargeError:
            if planner.takes_slow_pieces:
                return None
            raise  # Fewer tasks at once, with room for buckets, are quicker than rereading.

    def _check_ids_alone(self, planner: Planner) -> None:
        """Check the ids now, because an empty result has no task that would notice bad ones."""
        if self.ids.size:
            ones = Full(self.ids.shape, np.dtype("int8"), 1)
            if self.segments:
                counted = SegmentReduce(
                    ones, self.ids, MAX, self.segments, self.is_sorted, ones.dtype
                )
                planner.probe(Slice(counted.lower(planner), (range(1),)))
            else:
                highest = planner.probe(Reduce(self.ids, MAX, (0,), self.ids.dtype).lower(planner))
                check_range(self.name, int(highest[0]) * self.is_sorted, int(highest[0]), 0)

    def _sample_borders(self, planner: Planner) -> Borders:
        """Read the ids at evenly spaced rows, which tell each output tile where its rows are."""
        rows, size = self.ids.size, self.operand.size * self.operand.dtype.itemsize
        wanted = max(16 * planner.slots, size // 2**26, self.size // 2**21)
        # Each tile reads the ids between its borders, so many ids or tiles need close borders.
        touched = size + rows * self.ids.dtype.itemsize + self.size * self.dtype.itemsize
        wanted = min(2**14, wanted, ceil_div(touched, 2**20))
        step = planner.cap(2 ** math.ceil(math.log2(ceil_div(rows, wanted))))
        positions = [*range(0, rows, step), rows - 1]
        blocks = planner.peek(self.ids, [(range(at, at + 1),) for at in positions])

        def probe() -> Arrays:
            spans = range(0, rows, step), range(rows - 1, rows)
            samples = [Slice(self.ids, (span,)).lower(planner) for span in spans]
            return {"ids": planner.probe(concatenate(samples, 0))}

        ids = np.concatenate(blocks) if blocks else planner.analysis(("ids", step), probe)["ids"]
        check_order(self.name, ids, positions)
        check_range(self.name, int(ids[0]), int(ids[-1]), self.segments)
        return Borders(step, rows, ids.tolist())

    def _list_candidates(
        self, planner: Planner, operand: Node, ids: Node, borders: Borders | None
    ) -> Iterator[SegmentTiles]:
        # Unsorted rows are read once for each output tile, so those are as large as can be.
        elements = 2**26
        if self.is_sorted:
            tasks = min(4 * planner.slots, ceil_div(operand.size + self.size, 2**20))
            elements = min(2**21, max(2**12, self.size // tasks))
        kind = SparseSegmentTiles if operand.sparse else SegmentTiles
        fields = operand, ids, self._arithmetic, self.name, self.is_sorted, borders, self.dtype
        for tile, step in self._list_aligned_sizes(planner, operand, elements):
            yield kind(*fields, Grid.regular(self.shape, tile), step)
        for tile in planner.bands(self.shape, elements):
            grid = Grid.regular(self.shape, tile)
            steps = _list_steps(planner, operand, tile)
            yield from (kind(*fields, grid, step) for step in steps)
        if planner.takes_slow_pieces:
            yield from (
                kind(*fields, grid, step) for step in _list_steps(planner, operand, tile, 2**9)
            )

    def _list_aligned_sizes(
        self, planner: Planner, x: Node, elements: int
    ) -> Iterator[tuple[Shape, int]]:
        """Yield tiles and steps that read a chunked operand in whole chunks."""
        if x.sparse or not x.size or x.grain[0] == 1:
            return
        pieces = list_aligned_pieces(planner, x.shape, _PIECE_ELEMENTS, x.grain)
        # A tile much smaller than a chunk saves little, and more tiles read each chunk more often.
        least = min(elements, math.prod(pieces[-1]) // 4)
        while elements >= max(1, least):
            for step, *widths in pieces:
                segments = planner.cap(min(self.segments, elements // math.prod(widths)))
                yield (segments, *widths), step
            elements = min(elements, self.size) // 2

    def gradient(self, upstream: Node, position: int) -> Node:
        def total(x: Node, reduction: Reduction, dtype: np.dtype) -> Node:
            return SegmentReduce(x, self.ids, reduction, self.segments, self.is_sorted, dtype)

        def to_members(totals: Node) -> Node:
            return Gather(totals, self.ids, self.is_sorted)

        return reduction_gradient(self, self.operand, self.reduction, upstream, total, to_members)


def _list_steps(planner: Planner, operand: Node, tile: Shape, least: int = 0) -> Iterator[int]:
    """Yield ever smaller numbers of rows to read at once for an output tile of this shape."""
    if operand.pattern is not None and operand.sparse:
        width, tallest = 1, operand.pattern.grid.tile[0]  # Only the ids take memory by the row.
    else:
        width, tallest = math.prod(tile[1:]), _PIECE_ELEMENTS
    # Once a piece is small beside the tile's state, it is the tile that has to shrink.
    least = least or max(_LEAST_PIECE_ELEMENTS, min(_PIECE_ELEMENTS, math.prod(tile)) // 4)
    # A piece that took up all the memory would leave none for reading the next one ahead.
    most = max(least, min(_PIECE_ELEMENTS, planner.memory // (6 * operand.dtype.itemsize)))
    pieces = (most >> n for n in range((most // least).bit_length()))
    steps = (2 ** int(math.log2(max(1, piece // (width + 1) * 2))) for piece in pieces)
    yield from dict.fromkeys(planner.cap(min(step, tallest)) for step in steps)


@node
class Gather(Node):
    """`table[ids]`, with zeros for an id outside the table. It is the gradient of a segment sum."""

    table: Node
    ids: Node
    is_sorted: bool
    name = "gather"

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.ids.size, *self.table.shape[1:]), self.table.dtype

    def lower(self, planner: Planner) -> Node:
        table = self.table if self.is_sorted else materialize(planner, self.table)
        elements = planner.streaming_elements(self.size, self.dtype.itemsize)
        tiles = planner.bands(self.shape, elements)
        stages = (GatherTiles(table, self.ids, self.is_sorted, tile) for tile in tiles)
        return planner.first_fitting(stages if planner.takes_slow_pieces else drop_futile(stages))

    def gradient(self, upstream: Node, position: int) -> Node:
        rows = self.table.shape[0]
        return SegmentReduce(upstream, self.ids, SUM, rows, self.is_sorted, upstream.dtype)


def _check_count(op: str, segments: int) -> int:
    try:
        count = operator.index(segments)
    except TypeError:
        count = -1
    if count < 0:
        raise InvalidArgumentError(f"{op}: num_segments is {segments!r}; give an integer from 0 up")
    return count


def sorted_segments(
    reduction: Reduction,
    data: Node,
    ids: Node,
    segments: int | None,
    last_id: Callable[[Node], int],
    wraps: bool,
) -> Node:
    """Reduce the rows that share a sorted id. Without `segments`, `last_id` reads the last one."""
    op = _name_op(reduction, True)
    ids = check_row_ids(op, data, ids)
    if reduction in (MIN, MAX):
        check_dtype(op, "the data", data.dtype, REAL)
    if segments is None:
        last = last_id(ids) if ids.size else -1
        check_range(op, last if ids.size else 0, last, last + 1)
        segments = last + 1
    return SegmentReduce(
        dense(data), ids, reduction, _check_count(op, segments), True, data.dtype, wraps
    )


def unsorted_segments(
    reduction: Reduction, data: Node, ids: Node, segments: int, wraps: bool
) -> Node:
    """Reduce the rows that share an id. The ids may have several axes, and be in any order."""
    op = _name_op(reduction, False)
    check_dtype(op, "the data", data.dtype, REAL if reduction in (MIN, MAX) else NUMERIC)
    if data.shape[: ids.ndim] != ids.shape:
        raise InvalidArgumentError(
            f"{op}: the data has shape {data.shape}, which must start with the ids' {ids.shape}"
        )
    rows = reshape(dense(data), (ids.size, *data.shape[ids.ndim :]))
    ids = reshape(convert_ids(op, ids), (ids.size,))
    return SegmentReduce(rows, ids, reduction, _check_count(op, segments), False, data.dtype, wraps)
