"""Matrix products with 8-bit codes: of two such matrices, or of float rows and one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Grid, Region, Shape, band, ceil_div, index, round_up, split, whole
from outcore.graph.array.views import Transpose, transpose, unbroadcast
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import choose_streaming_stage, fused_behind
from outcore.graph.core.node import Fused, Leaf, Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.quantized.grouped import RANGE_BYTES, find_groups
from outcore.graph.quantized.ops import FLOAT32, QINT32
from outcore.kernels.dense import products as dense_products
from outcore.kernels.quantized import products as kernels
from outcore.kernels.quantized.grouped import find_line
from outcore.storage.tiles.layout import Layout

_INT32 = np.iinfo(np.int32)
_LARGEST_EDGE = 2048
# A piece of the weights that comes from a file should still be in the cache when it is used.
_READ_PIECE, _VIEWED_PIECE = 2**22, 2**25


def _check_shapes(a: Node, b: Node) -> Shape:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise InvalidArgumentError(
            f"quantized_matmul: shapes {a.shape} and {b.shape} do not multiply; give matrices "
            "whose inner sizes agree"
        )
    return a.shape[0], b.shape[1]


@node
class CodeProduct(Node):
    """`(a - a_zeros) @ (b - b_zeros)`, where the zeros are a column and a row, or single."""

    a: Node
    b: Node
    a_zeros: Node
    b_zeros: Node
    wraps: bool  # If false, a sum that does not fit 32 bits is an error.
    name, dtype, compiled, quantizes = "quantized_matmul", QINT32, True, True

    def __post_init__(self) -> None:
        self.shape = _check_shapes(self.a, self.b)

    def lower(self, planner: Planner) -> Node:
        def propose(a: Node, b: Node) -> Iterator[_ProductFold]:
            for tile in _list_tiles(planner, self.shape):
                box = planner.cap(min(kernels.CODE_DEPTH, a.shape[1])), tile[1]
                yield CodeTiles(a, b, tile, box, self.a_zeros, self.b_zeros, self.wraps)

        return _lower(planner, self, propose)


@node
class WeightProduct(Node):
    """`a` times the values of the codes `b`, which have a range for each of their `groups`."""

    a: Node
    b: Node
    low: Node
    high: Node
    groups: Shape
    coding: tuple[str, bool]  # These are the mode, and whether the range is narrow.
    name, dtype, compiled = "quantized_matmul", FLOAT32, True

    def __post_init__(self) -> None:
        self.shape = _check_shapes(self.a, self.b)

    def lower(self, planner: Planner) -> Node:
        def propose(a: Node, b: Node) -> Iterator[_ProductFold]:
            has_few_rows = self.shape[0] <= kernels.MOST_PACKED_ROWS
            tilings = _list_thin_tilings if has_few_rows else _list_square_tilings
            for tile, box in tilings(planner, self.shape, b):
                yield WeightTiles(a, b, tile, box, self.low, self.high, self.groups, self.coding)

        return _lower(planner, self, propose)

    def gradient(self, upstream: Node, position: int) -> Node | None:
        if position:
            return super().gradient(upstream, position)
        b, low, high = map(transpose, (self.b, self.low, self.high))
        return WeightProduct(upstream, b, low, high, self.groups[::-1], self.coding)


def _lower(planner: Planner, op: Any, propose: Callable[..., Iterator[_ProductFold]]) -> Node:
    if not op.size or not op.a.size:
        return Full(op.shape, op.dtype, 0)

    def count_passes(stage: _ProductFold) -> list[tuple[float, Shape]]:
        down, across = stage.layout.grid.counts
        return [(across, (stage.tile[0], stage.step)), (down, stage.box)]

    return spread(planner, choose_streaming_stage(planner, propose, (op.a, op.b), count_passes))


def _list_tiles(planner: Planner, shape: Shape) -> Iterator[Shape]:
    """Yield ever smaller square tiles, the first of which give every slot some work."""
    share = math.isqrt(math.prod(shape) // planner.slots)
    for edge in (_LARGEST_EDGE >> halvings for halvings in range(7)):
        if edge <= max(512, share):
            yield tuple(
                planner.cap(min(n, round_up(ceil_div(n, ceil_div(n, edge)), 32))) for n in shape
            )


def _list_square_tilings(planner: Planner, shape: Shape, b: Node) -> Iterator[tuple[Shape, Shape]]:
    for tile in _list_tiles(planner, shape):
        yield tile, (planner.cap(min(b.shape[0], 1024, max(tile))), tile[1])


def _list_thin_tilings(planner: Planner, shape: Shape, b: Node) -> Iterator[tuple[Shape, Shape]]:
    """For a few rows, the weights are read once, in the order in which they are stored."""
    stored = [each for each in fused_behind(b) if not isinstance(each, Fused)]
    is_viewed = all(isinstance(each, Leaf) and each.data.is_resident for each in stored)
    by_columns = b.grain[0] > b.grain[1] or (b.grain[0] == b.grain[1] and isinstance(b, Transpose))
    rows, (depth, columns) = planner.cap(shape[0]), b.shape
    elements = _VIEWED_PIECE if is_viewed else _READ_PIECE
    while elements >= 2**10:
        # Activations and sums are held in 32 bits for up to 64 rows, so neither side may be long.
        longest = max(64, elements // 64)
        if by_columns:
            tasks = max(1, min(planner.slots * (1 if is_viewed else 4), b.size // 2**21))
            width = planner.cap(min(longest, ceil_div(columns, tasks)))
            box = band((width, min(depth, longest)), elements, b.grain[::-1])[::-1]
        else:
            width = planner.cap(min(longest, columns))
            box = band((min(longest, ceil_div(depth, 4 * planner.slots)), width), elements)
        yield (rows, width), tuple(map(planner.cap, box))
        elements //= 2


@node
class _ProductFold(Fold):
    a: Node
    b: Node
    tile: Shape
    box: Shape  # `b` is read in pieces of this shape.
    name, compiled = "quantized_matmul", True

    def _lay_out(self, dtype: np.dtype) -> None:
        self.set_layout(Layout(Grid.regular((self.a.shape[0], self.b.shape[1]), self.tile), dtype))
        self.step = self.box[0]

    def enclose(self, region: Region) -> range:
        return range(self.a.shape[1])

    def span_work(self, region: Region, span: range) -> Work:
        # Widening a code takes as long as a few rows of products.
        flops = 2 * (len(region[0]) + 2) * len(region[1]) * len(span)
        return Work(flops)

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        return super().start(shape, None)  # The kernels need a contiguous state.

    def _measure_reads(self) -> int:
        """Return the bytes of the blocks that one step holds."""
        reads = self.span_reads(whole((self.tile[0], self.box[1])), range(self.step))
        return joint_footprint(*(read[:2] for read in reads if isinstance(read, Read)))


@node
class CodeTiles(_ProductFold):
    """The tiles of a `CodeProduct`, summed in 64 bits."""

    a_zeros: Node
    b_zeros: Node
    wraps: bool
    state_dtype = np.dtype("int64")

    def __post_init__(self) -> None:
        self._lay_out(QINT32)

    def span_reads(self, region: Region, span: range) -> Iterator[Read]:
        for zeros in self.a_zeros, self.b_zeros:
            yield Read(zeros, unbroadcast(region, zeros.shape))
        for part in split(span, self.step):
            yield Read(self.a, (region[0], part))
            yield Read(self.b, (part, region[1]))

    def working_bytes(self) -> int:
        packed = 2 * (sum(self.tile) + 64) * (self.step + 64) + 64 * sum(self.tile)
        # Only zeros far outside the codes need the second state.
        return 2 * self.state_bytes + packed + self._measure_reads()

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        zeros = next(reader), next(reader)
        for _ in split(span, self.step):
            kernels.add_code_product(state[0], next(reader), next(reader), *zeros)

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        if not self.wraps and not _INT32.min <= state.min() <= state.max() <= _INT32.max:
            raise InvalidArgumentError(
                f"quantized_matmul: a sum of {self.a.shape[1]:,} products does not fit qint32; "
                "pass oc.dequantize(a) for a float32 result"
            )
        super().finish(state, region, out)


@node
class WeightTiles(_ProductFold):
    """The tiles of a `WeightProduct`."""

    low: Node
    high: Node
    groups: Shape
    coding: tuple[str, bool]
    state_dtype = FLOAT32

    def __post_init__(self) -> None:
        self._lay_out(FLOAT32)
        self._uses_blas = self.a.shape[0] > kernels.MOST_PACKED_ROWS

    def _cut_columns(self, columns: range) -> list[range]:
        return [columns[at : at + self.box[1]] for at in range(0, len(columns), self.box[1])]

    def span_reads(self, region: Region, span: range) -> Iterator[Read]:
        for part in split(span, self.step):
            yield Read(self.a, (region[0], part))
            for columns in self._cut_columns(region[1]):
                yield Read(self.b, (part, columns))
                bounds = find_groups((part, columns), self.groups)
                yield from (Read(self.low, bounds), Read(self.high, bounds))

    def working_bytes(self) -> int:
        piece = math.prod(self.box)
        ranges = math.prod(
            ceil_div(n - 1, g) + 1 for n, g in zip(self.box, self.groups, strict=True)
        )
        if self._uses_blas:
            operands = 4 * (piece + self.tile[0] * self.step)
            widened = operands + dense_products.packing_bytes(operands)
        else:
            widened = 4 * round_up(self.tile[0], 16) * (sum(self.box) + 8) + 2**17
        return self.state_bytes + piece + widened + RANGE_BYTES * ranges + self._measure_reads()

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        for part in split(span, self.step):
            self._absorb_step(state[0], region, part, reader)

    def _absorb_step(self, state: np.ndarray, region: Region, part: range, reader: Reader) -> None:
        take = partial(next, reader)
        rows = take() if self._uses_blas else kernels.pack_rows(take())
        for columns in self._cut_columns(region[1]):
            offsets = part.start % self.groups[0], columns.start % self.groups[1]
            weights = kernels.Weights(
                take(), find_line(take(), take(), self.b.dtype, *self.coding), self.groups, offsets
            )
            total = state[index((region[0], columns), region)]
            if self._uses_blas:
                dense_products.add_product(total, rows, kernels.decode_weights(weights), None)
            else:
                kernels.add_weight_product(total, rows, weights)
            del weights
