"""The stages that reduce a dense or a sparse tensor over axes, and the choice of their sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from outcore.base.regions import (
    Grid,
    Region,
    Shape,
    band,
    boxes,
    ceil_div,
    extent,
    index,
    overlap,
    volume,
    whole,
)
from outcore.graph.array.candidates import drop_futile
from outcore.graph.array.views import transpose, undo_dense
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.footprint import footprint, tile_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import fused_behind, is_light
from outcore.graph.core.needs import CACHED_BYTES, Unbanded, is_banded
from outcore.graph.core.node import Fused, Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads
from outcore.graph.reductions.bundle import Bundle
from outcore.graph.reductions.pieces import adapt_pieces, find_unit
from outcore.kernels.reductions.axes import copy_as, reduce_axes
from outcore.kernels.reductions.declared import MAX, MIN, Reduction, is_sum
from outcore.kernels.reductions.entries import (
    Reducer,
    absorb_zeros,
    locate_entries,
    reduce_stored_lines,
)
from outcore.kernels.reductions.ranking import Ranking
from outcore.kernels.reductions.state import WideSum
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

Arithmetic = Reducer | Bundle | Ranking

_PIECE_ELEMENTS = 2**20
# A reduction that visits its data several times takes it in batches that stay in the cache.
_CACHED_ELEMENTS = 2**19
# A state is slow to merge, so each merge should stand for this many elements.
_DEPTH = 32
# Handing out a task takes about as long as reducing a few pieces, so a task gets up to this many.
_MOST_PIECES = 32
# NumPy's loops are slow along rows that are shorter than this.
_SHORT_ROW = 32


class ReductionFold(Fold):
    """A fold whose states are those of a reduction."""

    operand: Node
    arithmetic: Arithmetic

    def set_layout(self, layout: Layout) -> None:
        super().set_layout(layout)
        self.planes, self.state_dtype = self.arithmetic.state_type(self.operand.dtype)

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        return self.arithmetic.start(shape, self.operand.dtype)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        self.arithmetic.merge(state, other)

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        self.arithmetic.finish(state, out)


@node
class ReduceTiles(ReductionFold):
    """Reads a `piece` of the operand at a time, and reduces it a `batch` at a time."""

    operand: Node
    arithmetic: Arithmetic
    axes: tuple[int, ...]
    dtype: np.dtype
    tile: Shape
    piece: Shape
    batch: Shape

    def __post_init__(self) -> None:
        x, arithmetic, self.name = self.operand, self.arithmetic, self.arithmetic.name
        bundle = arithmetic if isinstance(arithmetic, Bundle) else None
        self._words = _list_words(arithmetic)
        self.is_line_whole = bool(self._words)
        shape = (*collapse(x.shape, self.axes), *self._words)
        self.set_layout(Layout(Grid.regular(shape, (*self.tile, *self._words)), self.dtype))
        self._unit = unit = find_unit(x, self.piece)
        self._inner = max(self.axes, key=lambda axis: x.shape[axis] / max(1, unit[axis]))
        self.step = max(1, unit[self._inner])
        reductions, steps = (bundle.reductions, bundle.steps) if bundle else ((arithmetic,), [])
        self._slowness = cost.SIMPLE * len(reductions) + sum(each.cost for each in steps)
        self.compiled = any(each.name.startswith(("prod", "topk")) for each in reductions)
        self.compiled |= any(each.compiled for each in steps)

    def _find_inputs(self, region: Region, span: range) -> Region:
        return tuple(
            span if axis == self._inner else range(size) if axis in self.axes else region[axis]
            for axis, size in enumerate(self.operand.shape)
        )

    def _view_place(self, state: np.ndarray, region: Region, piece: Region) -> np.ndarray:
        """View the part of `state`, without the reduced axes, that `piece` contributes to."""
        within = index(piece, region[: len(piece)])[:-1]
        return state[:, *(0 if axis in self.axes else kept for axis, kept in enumerate(within))]

    def _split(
        self, state: np.ndarray, data: np.ndarray
    ) -> Iterable[tuple[Any, np.ndarray, np.ndarray]]:
        if isinstance(self.arithmetic, Bundle):
            return self.arithmetic.split(state, data)
        return [(self.arithmetic, state, data)]

    def enclose(self, region: Region) -> range:
        return range(self.operand.shape[self._inner] if self.operand.size else 0)

    def span_reads(self, region: Region, span: range) -> Reads:
        return [Pieces(self.operand, self._find_inputs(region, span), self.piece, self._unit)]

    def span_work(self, region: Region, span: range) -> Work:
        return Work(volume(self._find_inputs(region, span)), self._slowness)

    def working_bytes(self) -> int:
        temporaries = math.prod(self.batch) * _count_temporary_bytes(self.arithmetic, self.operand)
        results = math.prod(collapse(self.batch, self.axes))
        merging = 3 * self.state_bytes * results // math.prod(self.tile) + self.state_bytes // 4
        return self.state_bytes + merging + temporaries + footprint(self.operand, whole(self.piece))

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        for piece in reader.regions():
            self._absorb_block(self._view_place(state, region, piece), next(reader))

    def _absorb_block(self, state: np.ndarray, block: Block) -> None:
        for batch in map(index, boxes(whole(block.shape), self.batch)):
            kept = (part for axis, part in enumerate(batch[:-1]) if axis not in self.axes)
            data = _lengthen_rows(block[batch]) if self._words else block[batch]
            for reduction, own, values in self._split(state[:, *kept], data):
                reduction.absorb_axes(own, values, self.axes)


@node
class SparseSumTiles(ReduceTiles):
    """Adds up the occupied tiles of a sparse matrix with SciPy."""

    def _list_pieces(self, region: Region, span: range) -> list[Region]:
        behind, pattern = self._find_inputs(region, span), self.operand.pattern
        assert pattern is not None
        return [overlap(behind, pattern.grid.region(tile)) for tile in pattern.occupied(behind)]

    def spans(self, region: Region) -> Sequence[range]:
        pieces = self._list_pieces(region, self.enclose(region))
        return sorted({piece[self._inner] for piece in pieces}, key=lambda span: span.start)

    def span_reads(self, region: Region, span: range) -> Reads:
        return [Read(self.operand, piece) for piece in self._list_pieces(region, span)]

    def span_work(self, region: Region, span: range) -> Work:
        return Work(0)

    def working_bytes(self) -> int:
        return 4 * self.state_bytes + tile_footprint(self.operand, 4)

    def _follows_lines(self, block: Block) -> bool:
        """Whether the entries that make one result are stored next to each other."""
        return self.axes == (int(block.format == "csr"),)

    def _absorb_block(self, state: np.ndarray, block: Block) -> None:
        def add_up(values: np.ndarray) -> np.ndarray:
            if len(self.axes) == 2:
                return reduce_axes(np.add, values, [0], self.state_dtype)[np.newaxis]
            if values.dtype != self.state_dtype:
                values = copy_as(values, self.state_dtype)
            if self._follows_lines(block):
                totals = np.zeros(len(block.indptr) - 1, self.state_dtype)
                return reduce_stored_lines(np.add, values, block.indptr, totals)
            matrix = type(block)((values, block.indices, block.indptr), block.shape)
            return matrix.sum(self.axes[0])

        assert isinstance(self.arithmetic, Reduction)
        if isinstance(wide := self.arithmetic.accumulator(block.dtype), WideSum):
            sums = np.stack(wide.add_up(block.data, add_up))
            self.arithmetic.merge(state, sums.reshape(state.shape))
        else:
            state[0] += add_up(block.data).reshape(state.shape[1:])


@node
class SparseReduceTiles(SparseSumTiles):
    """Any reduction of a sparse matrix. It counts the entries, to know how many zeros remain."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.compiled |= len(self.axes) == 1

    spans = Fold.spans  # Its zeros count too.

    def working_bytes(self) -> int:
        assert self.operand.pattern is not None
        each_entry = 24 + _count_temporary_bytes(self.arithmetic, self.operand)
        reading = tile_footprint(self.operand, 0) + self.operand.pattern.most * each_entry
        return 5 * self.state_bytes + 32 * math.prod(self.tile) + reading

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        behind = self._find_inputs(region, span)
        depth = math.prod(len(behind[axis]) for axis in self.axes)
        zeros = np.full((1, *extent(region[:2])), depth, np.int64)
        for piece in reader.regions():
            block = next(reader)
            place, remaining = (self._view_place(each, region, piece) for each in (state, zeros))
            if len(self.axes) == 2:
                remaining -= block.nnz
                for reduction, own, values in self._split(place, block.data):
                    reduction.absorb_axes(own, values, (0,))
            else:
                self._absorb_lines(place, remaining[0], block)
            del block
        place, remaining = (self._view_place(each, region, behind) for each in (state, zeros))
        for reduction, own, values in self._split(place, np.empty(0, self.operand.dtype)):
            absorb_zeros(reduction, own, remaining[0, ...], values.dtype)

    def _absorb_lines(self, state: np.ndarray, zeros: np.ndarray, block: Block) -> None:
        """Add each entry of `block` to the state of its row or column."""
        locate = cache(partial(locate_entries, block, 1 - self.axes[0]))
        follows = self._follows_lines(block)
        counts = np.diff(block.indptr) if follows else np.bincount(locate(), minlength=len(zeros))
        zeros -= counts
        for reduction, own, values in self._split(state, block.data):
            if follows and reduction in (MIN, MAX):
                ufunc = reduction.accumulator(values.dtype).ufunc
                reduce_stored_lines(ufunc, values, block.indptr, own[0])
                own[-1] += counts.astype(own.dtype)
                continue
            part = reduction.start((len(zeros), 1), values.dtype)
            reduction.absorb_rows(part, values[:, np.newaxis], locate(), 0)
            reduction.merge(own, part[..., 0])


def collapse(shape: Shape, axes: Sequence[int]) -> Shape:
    """Return `shape` with size 1 along `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _list_words(arithmetic: Arithmetic) -> Shape:
    """Return the size of the axis that the result has besides those of the operand, if any."""
    return (arithmetic.words,) if isinstance(arithmetic, Bundle | Ranking) else ()


def _is_simple(arithmetic: Arithmetic) -> bool:
    """Whether the reduction visits its data only once."""
    return isinstance(arithmetic, Reduction)


def _lengthen_rows(data: np.ndarray) -> np.ndarray:
    """If the rows are short, return a copy in which the longest axis is contiguous."""
    if data.shape[-1] >= min(_SHORT_ROW, max(data.shape)):
        return data
    longest = int(np.argmax(data.shape))
    return np.ascontiguousarray(data.swapaxes(longest, -1)).swapaxes(longest, -1)


def _count_temporary_bytes(arithmetic: Arithmetic, x: Node) -> int:
    """Bound the bytes that reducing allocates for each element of `x`."""
    steps = arithmetic.steps if isinstance(arithmetic, Bundle) else []
    widened = 32 if any(each.dtype.kind == "c" for each in (x, *steps)) else 16
    if not _is_simple(arithmetic):
        widened += 12  # Squares that need scaling take their sizes and masks too.
    copied = 0 if _is_simple(arithmetic) or x.sparse else x.dtype.itemsize
    return widened + copied + sum(s.dtype.itemsize + s.function.temporary_bytes for s in steps)


def lower_reduction(
    planner: Planner,
    x: Node,
    arithmetic: Arithmetic,
    axes: tuple[int, ...],
    dtype: np.dtype,
    skips_zeros: bool = True,
) -> Node:
    """Return the stage that reduces `x` over `axes`, and keeps them with size 1."""
    if skips_zeros and (not isinstance(arithmetic, Bundle) or not arithmetic.steps):
        x = undo_dense(x)  # An expression, in contrast, might not map the zeros to zero.
    kind, list_sizes = ReduceTiles, _size_dense
    if x.sparse:
        kind, list_sizes = SparseSumTiles if is_sum(arithmetic) else SparseReduceTiles, _size_sparse
    sizes = list_sizes(planner, x, arithmetic, axes)
    stages = (kind(_unband(x, each[1]), arithmetic, axes, dtype, *each) for each in sizes)
    fold = planner.first_fitting(stages if planner.takes_slow_pieces else drop_futile(stages))
    return spread(planner, fold)


def _unband(x: Node, piece: Shape) -> Node:
    """Spare a piece of many grains the cutting into bands. A smaller piece saves as much memory."""
    is_small = 4 * math.prod(x.grain) <= math.prod(piece) <= 2 * _PIECE_ELEMENTS
    return Unbanded(x) if is_small and is_banded(x, whole(piece)) else x


def _size_sparse(
    planner: Planner, x: Node, arithmetic: Arithmetic, axes: tuple[int, ...]
) -> Iterator[tuple[Shape, Shape, Shape]]:
    assert x.pattern is not None
    average = tuple(n // max(1, c) for n, c in zip(x.shape, x.pattern.grid.counts, strict=True))
    piece = x.shape if is_sum(arithmetic) else average
    shape, elements = collapse(x.shape, axes), _PIECE_ELEMENTS
    if math.prod(collapse(x.grain, axes)) == 1:  # The slots can then share out the lines.
        tasks = max(1, min(2 * planner.slots, x.pattern.total // _CACHED_ELEMENTS))
        elements = min(elements, ceil_div(math.prod(shape), tasks) or 1)
    for tile in planner.bands(shape, elements):
        yield tile, piece, piece


def _size_dense(
    planner: Planner, x: Node, arithmetic: Arithmetic, axes: tuple[int, ...]
) -> Iterator[tuple[Shape, Shape, Shape]]:
    """Yield ever smaller shapes for a tile, a piece and a batch."""
    if x.is_column_major:
        mirrored = tuple(x.ndim - 1 - axis for axis in reversed(axes))
        for tile, piece, batch in _size_dense(planner, transpose(x), arithmetic, mirrored):
            yield tile[::-1], piece[::-1], batch[::-1]
        return
    most = 2 * _PIECE_ELEMENTS if _is_simple(arithmetic) else _CACHED_ELEMENTS
    most = min(most, max(2**10, planner.memory // 8 // _count_temporary_bytes(arithmetic, x)))
    planes, state_dtype = arithmetic.state_type(x.dtype)
    # Merging a batch takes three copies of its state, which must not crowd out the tile's own.
    words = math.prod(_list_words(arithmetic))
    most_results = max(2**10, planner.memory // 8 // (3 * planes * state_dtype.itemsize)) // words
    # Fewer rows make longer reads, and a simple state merges quickly.
    depth = min(_DEPTH, 64 // x.dtype.itemsize) if _is_simple(arithmetic) else _DEPTH
    depth = max(depth, words)  # Otherwise a state could be far larger than its piece.
    shape = collapse(x.shape, axes)
    pieces = _shape_pieces(x, axes, depth, not _is_simple(arithmetic), planner.takes_slow_pieces)
    capped = (tuple(map(planner.cap, each)) for each in adapt_pieces(planner, x, pieces))
    tasks = planner.slots * (2 if is_light(x) else 8)
    for piece, _ in itertools.groupby(capped):
        tile = collapse(unit := find_unit(x, piece), axes)
        count = min(_MOST_PIECES, ceil_div(x.size, tasks * math.prod(piece)))
        if count > 1 and unit == piece:
            # A task should read many pieces, also when few of them make one output element.
            repeats = count * math.prod(piece) * math.prod(shape) // (math.prod(tile) * x.size)
            elements = max(1, min(repeats * math.prod(tile), 2**18, 2**21 // words))
            tile = tuple(map(planner.cap, band(shape, elements, tile)))
        batch = band(piece, most, _deepen(piece, (1,) * x.ndim, axes, depth))
        kept = band(collapse(batch, axes), most_results)
        yield tile, piece, tuple(batch[a] if a in axes else kept[a] for a in range(x.ndim))


def _shape_pieces(
    x: Node, axes: tuple[int, ...], depth: int, is_deep: bool, is_slow: bool
) -> Iterator[Shape]:
    """Yield pieces of many grains first, then of one grain, and then parts of a grain."""
    grain = band(x.shape, 1, x.grain)
    size, across = math.prod(grain), math.prod(collapse(grain, axes))
    elements = _count_cached_elements(x)
    if depth * across > _PIECE_ELEMENTS and is_deep:
        elements = 4 * _PIECE_ELEMENTS
    while elements >= 2**10:
        yield band(x.shape, elements, _deepen(x.shape, grain, axes, min(depth, elements // across)))
        elements //= 2
    for halvings in range(1, size.bit_length() if is_slow else 5):
        yield band(grain, max(2**10, size >> halvings))
    # The states of long lines may not fit even for one grain, so narrow strips come last.
    for halvings in range(1, across.bit_length() if depth > 2 * _DEPTH else 0):
        yield _deepen(x.shape, band(collapse(grain, axes), across >> halvings), axes, depth)


def _count_cached_elements(x: Node) -> int:
    """Size a piece so that the few blocks that are in use at once fit the cache together."""
    large = (each for each in fused_behind(x) if 16 * each.size >= x.size)
    made = [each.dtype.itemsize for each in large if not isinstance(each, Fused) or each.cost]
    sizes = sorted([2, *made], reverse=True)[: max(1, min(4, len(made)))]
    return CACHED_BYTES // max(sizes[0], sum(sizes) // 2)


def _deepen(shape: Shape, grain: Shape, axes: tuple[int, ...], depth: int) -> Shape:
    """Return a box of whole grains that has about `depth` elements along `axes`."""
    reduced = tuple(size if axis in axes else grain[axis] for axis, size in enumerate(shape))
    return band(reduced, depth * math.prod(collapse(grain, axes)), grain)
