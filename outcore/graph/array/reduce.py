"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Grid, Region, Shape, band, boxes, index, overlap, volume, whole
from outcore.graph.array.elementwise import Function, cast, conjugate, elementwise, ufunc, where
from outcore.graph.array.views import broadcast_to, dense, normal_axes, unit_axes
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader, footprint, tile_footprint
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
from outcore.storage.tiles.layout import Layout

INT64, FLOAT64 = np.dtype("int64"), np.dtype("float64")
_REGULAR_PART = Function("regular_part", kernels.regular_part, temporary_bytes=32)
_PRODUCT_OF_OTHERS = Function(
    "product_of_others", kernels.product_of_others, 2 * cost.TRANSCENDENTAL, temporary_bytes=128
)


class ReductionFold(Fold):
    """A fold whose states are those of a declared reduction."""

    operand: Node
    reduction: Reduction

    def set_layout(self, layout: Layout) -> None:
        super().set_layout(layout)
        self.planes, self.state_dtype = self.reduction.state_type(self.operand.dtype)

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        return self.reduction.start(shape, self.operand.dtype)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        self.reduction.merge(state, other)

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        self.reduction.finish(state, out)


@node
class Reduce(Node):
    """Keeps the reduced axes, with size 1."""

    operand: Node
    reduction: Reduction
    axes: tuple[int, ...]
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.name = self.reduction.name
        self.shape = tuple(1 if a in self.axes else n for a, n in enumerate(self.operand.shape))

    def lower(self, planner: Planner) -> Node:
        return spread(planner, planner.first_fitting(self._candidates(planner)))

    def _candidates(self, planner: Planner) -> Iterator[ReduceTiles]:
        x = self.operand
        if x.sparse and self.reduction is SUM:
            for tile in planner.bands(self.shape, 2**20):
                yield SparseSumTiles(x, SUM, self.axes, self.dtype, tile, x.shape)
            return
        x = dense(x)
        for piece in planner.bands(x.shape, 2**20, x.grain):
            tile = tuple(1 if axis in self.axes else size for axis, size in enumerate(piece))
            # A task should read many pieces, also when few of them make one output element.
            repeats = 16 * math.prod(piece) * self.size // max(1, math.prod(tile) * x.size)
            if not planner.max_tile and x.size > 64 * planner.slots * math.prod(piece):
                tile = band(self.shape, max(1, min(repeats * math.prod(tile), 2**18)), tile)
            yield ReduceTiles(x, self.reduction, self.axes, self.dtype, tile, piece)

    def gradient(self, upstream: Node, position: int) -> Node:
        return reduction_gradient(
            self,
            self.operand,
            self.reduction,
            upstream,
            lambda x, reduction, dtype: Reduce(x, reduction, self.axes, dtype),
            lambda totals: broadcast_to(totals, self.operand.shape),
        )


@node
class ReduceTiles(ReductionFold):
    operand: Node
    reduction: Reduction
    axes: tuple[int, ...]
    dtype: np.dtype
    tile: Shape
    piece: Shape

    def __post_init__(self) -> None:
        x, self.name = self.operand, self.reduction.name
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        self.set_layout(Layout(Grid.regular(shape, self.tile), self.dtype))
        self._inner = max(self.axes, key=lambda axis: x.shape[axis] / max(1, self.piece[axis]))
        self.step = max(1, self.piece[self._inner])
        self.compiled = self.reduction in (PROD, PROD_MANTISSA, PROD_EXPONENT)

    def _behind(self, region: Region, span: range) -> Region:
        everything = whole(self.operand.shape)
        return tuple(
            span if axis == self._inner else everything[axis] if axis in self.axes else kept
            for axis, kept in enumerate(region)
        )

    def _place(self, state: np.ndarray, region: Region, piece: Region) -> np.ndarray:
        """The view of `state`, without the reduced axes, that `piece` contributes to."""
        within = index(piece, region)[:-1]
        return state[:, *(0 if axis in self.axes else kept for axis, kept in enumerate(within))]

    def spans(self, region: Region) -> Sequence[range]:
        return [range(self.operand.shape[self._inner])] if self.operand.size else []

    def span_work(self, region: Region, span: range) -> Work:
        behind = self._behind(region, span)
        return Work(volume(behind), [Read(self.operand, behind)], cost.SIMPLE)

    def working_bytes(self) -> int:
        widened = 2 * math.prod(self.piece) * self.state_dtype.itemsize
        return 3 * self.state_bytes + widened + footprint(self.operand, whole(self.piece))

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        for piece in boxes(self._behind(region, span), self.piece):
            place = self._place(state, region, piece)
            part = self.start(place.shape[1:], None)
            self.reduction.absorb_axes(part, reader.read(self.operand, piece), self.axes)
            self.merge(place, part)


@node
class SparseSumTiles(ReduceTiles):
    def _pieces(self, region: Region, span: range) -> list[Region]:
        behind, pattern = self._behind(region, span), self.operand.pattern
        assert pattern is not None
        return [overlap(behind, pattern.grid.region(tile)) for tile in pattern.occupied(behind)]

    def spans(self, region: Region) -> Sequence[range]:
        pieces = self._pieces(region, range(self.operand.shape[self._inner]))
        return sorted({piece[self._inner] for piece in pieces}, key=lambda span: span.start)

    def span_work(self, region: Region, span: range) -> Work:
        return Work(0, [Read(self.operand, piece) for piece in self._pieces(region, span)])

    def working_bytes(self) -> int:
        return 4 * self.state_bytes + tile_footprint(self.operand, 4)

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        for piece in self._pieces(region, span):
            block = reader.read(self.operand, piece).astype(self.state_dtype)
            total = block.data.sum() if len(self.axes) == 2 else block.sum(self.axes[0])
            self._place(state, region, piece)[0] += total


def reduce(
    x: Node,
    reduction: Reduction,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    dtype: np.dtype | None = None,
) -> Node:
    """NumPy's reduction, with its result type."""
    axes = tuple(sorted(normal_axes(reduction.name, axis, x.ndim)))
    count = math.prod(x.shape[each] for each in axes)
    if reduction in (ANY, ALL):
        dtype = np.dtype(bool)
    if dtype is not None:
        x = cast(x, dtype)
    elif x.dtype.kind in "biu" and reduction not in (MIN, MAX):
        dtype = FLOAT64 if reduction is MEAN else np.empty(0, x.dtype).sum().dtype
    dtype = dtype or x.dtype
    if reduction in (MIN, MAX):
        check_dtype(reduction.name, "the tensor", x.dtype, (*REAL, np.dtype(bool)))
        if not count:
            raise InvalidArgumentError(f"{reduction.name}: axes {axes} of {x.shape} are empty")
    if not axes:
        return cast(x, dtype)
    if reduction is MEAN:
        x = cast(x, FLOAT64) if x.dtype.kind in "biu" else x
        kept = cast(ufunc(np.divide, Reduce(x, SUM, axes, widest(x.dtype)), count), dtype)
    else:
        kept = Reduce(x, reduction, axes, dtype)
    remaining = tuple(size for each, size in enumerate(x.shape) if each not in axes)
    return kept if keepdims else unit_axes(kept, remaining)


def widest(dtype: np.dtype) -> np.dtype:
    return np.dtype("complex128") if dtype.kind == "c" else FLOAT64


def reduction_gradient(
    result: Node,
    x: Node,
    reduction: Reduction,
    upstream: Node,
    total: Callable[[Node, Reduction, np.dtype], Node],
    to_members: Callable[[Node], Node],
) -> Node:
    """The gradient of a reduction over groups, whether they are axes or segments.

    `total` reduces a tensor like `x` over the groups; `to_members` hands each group's value back.
    """
    x = dense(x)
    if reduction is SUM:
        return to_members(upstream)
    if reduction in (MEAN, MIN, MAX):
        sharing: Node = Full(x.shape, np.dtype(bool), True)
        if reduction is not MEAN:
            sharing = ufunc(np.equal, x, to_members(result))
        shares = ufunc(np.divide, upstream, total(sharing, SUM, INT64))
        return where(sharing, to_members(shares), 0)
    if reduction is not PROD:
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
