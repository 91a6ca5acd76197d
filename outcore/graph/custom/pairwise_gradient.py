"""The gradients of `pairwise`. One pass over the matrix gives those of all its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, ceil_div, index, overlap, volume, whole
from outcore.graph.array.indexing import getitem
from outcore.graph.array.rearrange import reshape
from outcore.graph.array.views import zeros_like
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, tile_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, check_field, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.reductions.op import reduce
from outcore.kernels.reductions.declared import SUM
from outcore.kernels.reductions.entries import locate_entries
from outcore.kernels.sampling import cut_runs
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# A task covers a square with about this edge. Larger matrices get larger squares, to limit tasks.
_LEAST_EDGE, _MOST_EDGE, _SQUARES_A_SIDE = 1024, 8192, 32
# A square is evaluated in blocks with one of these edges.
_STEPS = (1024, 512, 256, 128, 64, 32)
# For a sparse matrix, a square's points have at most so many numbers, and a block this edge.
_MOST_SAMPLED_NUMBERS, _SAMPLED_STEP = 2**18, 256
# Going backward through a function holds up to this many times as much as going forward.
_TEMPORARIES = 4


@node
class PairwiseShares(Node):
    """Element [i, j] has the gradients that come from one square of the matrix, end to end.

    `operands` are the two sets of points and then the parameters. Those at `positions` are wanted.
    `pull_back(function, derivative, blocks, upstream, positions)` gives one block's gradients.
    """

    function: Callable[..., Any]
    derivative: Callable[..., Any] | None
    operands: tuple[Node, ...]
    upstream: Node
    positions: tuple[int, ...]
    edge: int
    pull_back: Any = check_field(None)
    name = "pairwise_gradient"

    def __post_init__(self) -> None:
        self.squares = Grid.regular(self.upstream.shape, (self.edge, self.edge))
        self.shapes = [
            (self.squares.tile[at], *self.operands[at].shape[1:])
            if at < 2
            else self.operands[at].shape
            for at in self.positions
        ]
        self.starts = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        self.shape = (*self.squares.counts, self.starts[-1])
        self.dtype = np.result_type(np.float64, *(self.operands[at].dtype for at in self.positions))

    def lower(self, planner: Planner) -> Node:
        kind = _SampledShareTiles if self.upstream.sparse else _ShareTiles
        return planner.first_fitting(kind(self, planner.cap(step)) for step in _STEPS)


class _ShareTiles(Stage):
    name = PairwiseShares.name

    def __init__(self, op: PairwiseShares, step: int) -> None:
        self.op, self.step, self.inputs = op, step, op.inputs
        self._features = math.prod(op.operands[0].shape[1:])
        self.set_layout(Layout(Grid.regular(op.shape, (1, 1, op.shape[2])), op.dtype))

    def _list_reads(self, region: Region) -> list[Read]:
        points = zip(self.op.operands, region, strict=False)
        return [
            Read(self.op.upstream, region),
            *(Read(each, (span, *whole(each.shape[1:]))) for each, span in points),
            *(Read(each, whole(each.shape)) for each in self.op.operands[2:]),
        ]

    def reads(self, coord: Coord) -> Reads:
        square, step = self.op.squares.region(coord[:2]), self.step
        upstream, *small = self._list_reads(square)
        times = [ceil_div(len(span), self.step) for span in square[::-1]]
        times += [math.prod(times)] * (len(small) - 2)
        yield from (Bound(*read[:2], n) for read, n in zip(small, times, strict=True))
        cuts = ([span[at : at + step] for at in range(0, len(span), step)] for span in square)
        listed = (read for block in product(*cuts) for read in self._list_reads(block))
        yield Bound(*upstream, listed=listed)

    def work(self, coord: Coord) -> Work:
        rows, columns = self.op.squares.region(coord[:2])
        return Work(len(rows) * len(columns), 3 * (cost.TRANSCENDENTAL + 2 * self._features))

    def working_bytes(self) -> int:
        block = tuple(range(min(self.step, size)) for size in self.op.squares.tile)
        reading = sum(footprint(each, part) for each, part, _ in self._list_reads(block))
        return reading + self._count_arithmetic_bytes(volume(block))

    def _count_arithmetic_bytes(self, elements: int) -> int:
        arrays = _TEMPORARIES * (6 + 2 * min(self._features, 16))
        arrays += sum(each.size for each in self.op.operands[2:]) * bool(self.op.derivative)
        itemsize = max(self.dtype.itemsize, self.op.upstream.dtype.itemsize)
        return arrays * elements * itemsize + 2 * self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        op = self.op
        totals = np.zeros(op.starts[-1], self.dtype)
        parts = map(np.reshape, np.split(totals, op.starts[1:-1]), op.shapes)
        sums = dict(zip(op.positions, parts, strict=True))
        self._add_shares(sums, op.squares.region(coord[:2]), reader)
        out[...] = totals
        return out

    def _add_shares(self, sums: dict[int, np.ndarray], square: Region, reader: Reader) -> None:
        op = self.op
        for block in reader.regions():
            upstream, operands = next(reader), [next(reader) for _ in op.operands]
            shares = op.pull_back(op.function, op.derivative, operands, upstream, op.positions)
            for at, share in zip(op.positions, shares, strict=True):
                place = index((block[at],), (square[at],)) if at < 2 else ...
                sums[at][place] += share
            del upstream, operands, shares


class _SampledShareTiles(_ShareTiles):
    """For a sparse `upstream`, a block has a few rows, and a column for each of their entries."""

    estimated = True

    def __init__(self, op: PairwiseShares, step: int) -> None:
        assert op.upstream.pattern is not None
        super().__init__(op, step)
        self._entries, self._elements = op.upstream.pattern, min(step, _SAMPLED_STEP) ** 2

    def reads(self, coord: Coord) -> Reads:
        square = self.op.squares.region(coord[:2])
        tiles = map(self._entries.grid.region, self._entries.occupied(square))
        parts = [Read(self.op.upstream, overlap(square, tile)) for tile in tiles]
        return [*self._list_reads(square)[1:], *parts] if parts else []

    def work(self, coord: Coord) -> Work:
        square = self.op.squares.region(coord[:2])
        entries = self._entries.bound(square) / self.op.squares.counts[1]
        return Work(entries, 64 * super().work(coord).slowness)

    def working_bytes(self) -> int:
        op, most = self.op, self._entries.most
        points = sum(footprint(*read[:2]) for read in self._list_reads(whole(op.squares.tile))[1:])
        gathered = 8 * min(most, self._elements) * self._features * self.dtype.itemsize
        entries = tile_footprint(op.upstream, 2) + 48 * most
        return points + gathered + entries + self._count_arithmetic_bytes(self._elements)

    def _add_shares(self, sums: dict[int, np.ndarray], square: Region, reader: Reader) -> None:
        op, points = self.op, list(islice(reader, len(self.op.operands)))
        for part in reader.regions():
            block = next(reader).tocsr()
            top, left = (span.start - edge.start for span, edge in zip(part, square, strict=True))
            for run, rows, ranks in cut_runs(locate_entries(block, 0), self._elements):
                places = rows + top, block.indices[run] + left
                upstream = np.zeros((len(rows), len(ranks)), block.dtype)
                upstream[ranks, np.arange(len(ranks))] = block.data[run]
                operands = [points[0][places[0]], points[1][places[1]], *points[2:]]
                shares = op.pull_back(op.function, op.derivative, operands, upstream, op.positions)
                for at, share in zip(op.positions, shares, strict=True):
                    if at < 2:
                        np.add.at(sums[at], places[at], share)
                    else:
                        sums[at] += share
            del block


def differentiate_pairwise(pairwise: Any, upstream: Node, positions: Sequence[int]) -> list[Node]:
    """Return the gradient for each input of a `Pairwise` node that is at one of `positions`."""
    operands, longest = pairwise.inputs, max(upstream.shape)
    if not upstream.size or not any(operands[at].size for at in positions):
        return [zeros_like(operands[at]) for at in positions]
    wanted = min(_MOST_EDGE, max(_LEAST_EDGE, longest // _SQUARES_A_SIDE))
    if upstream.sparse:  # Each square stores shares for all its points, however few entries it has.
        room = _MOST_SAMPLED_NUMBERS // max(1, math.prod(operands[0].shape[1:]))
        wanted = max(wanted, min(room, longest // 8))
    edge = ceil_div(longest, ceil_div(longest, wanted))
    functions = pairwise.function, pairwise.derivative
    shares = PairwiseShares(
        *functions, operands, upstream, tuple(positions), edge, pairwise.pull_back
    )
    found = []
    for at, start, stop in zip(positions, shares.starts, shares.starts[1:], strict=False):
        # The squares are summed across for `x`, down for `y`, and both ways for a parameter.
        total = reduce(getitem(shares, np.s_[..., start:stop]), SUM, 1 - at if at < 2 else (0, 1))
        padded = reshape(total, (total.size,))
        found.append(reshape(getitem(padded, np.s_[: operands[at].size]), operands[at].shape))
    return found
