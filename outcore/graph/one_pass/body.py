"""What a pass does with each band, and doing it on blocks in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.pattern import Pattern
from outcore.base.regions import Grid, Region, Shape, band, extent, index
from outcore.graph.array.rearrange import Reshape, ReshapeView
from outcore.graph.array.views import Transpose
from outcore.graph.core.fold import Fold
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Fused, Node, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads, list_streamed
from outcore.graph.linalg.matmul.dense import ProductTiles
from outcore.graph.linalg.matmul.integers import IntegerProductTiles
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.linalg.matmul.rule import symmetry
from outcore.graph.one_pass.axes import describe_reduction
from outcore.graph.reductions.tiles import (
    ReduceTiles,
    ReductionFold,
    SparseReduceTiles,
    SparseSumTiles,
    collapse,
)
from outcore.kernels.reductions.declared import is_sum
from outcore.storage.source import Block

Held = dict[Node, tuple[Region, Block]]

_REDUCED_AT_ONCE = 2**18
# A deeper slab of a wide band would be multiplied only a few rows at a time.
_DEEPEST_SLAB = 2048


@dataclass(frozen=True, eq=False)
class Body:
    """The `steps` that lead from `sources` to `results`. The first source is the shared input.

    `axes` says along which axis each source and step is cut. A source that has None is read whole,
    and a step that has None is a total over all bands.
    """

    sources: tuple[Node, ...]
    steps: tuple[Node, ...]
    results: tuple[Node, ...]
    axes: Mapping[Node, int | None]

    @property
    def length(self) -> int:
        """The size of the axis that is cut."""
        return self.measure(self.sources[0])[0]

    @cached_property
    def fused(self) -> list[Fused]:
        """The steps of a lowered body that are neither products nor reductions."""
        return [each for each in self.steps if isinstance(each, Fused)]

    @cached_property
    def folds(self) -> list[Fold]:
        """The products and reductions of a body that is lowered."""
        return [each for each in self.steps if isinstance(each, Fold)]

    @cached_property
    def totals(self) -> list[Fold]:
        """Those of them that accumulate over the bands."""
        return [each for each in self.folds if self.axes[each] is None]

    def measure(self, each: Node) -> tuple[int, int]:
        """Return the length and the grain of a node along the axis that is cut."""
        axis = self.axes[each]
        assert axis is not None
        return each.shape[axis], each.grain[axis]

    def locate(self, each: Node, span: range) -> Region:
        """Return the region of a source or a step that goes with the band `span`."""
        return tuple(span if a == self.axes[each] else range(n) for a, n in enumerate(each.shape))

    def find_work(self, fold: Fold, span: range) -> tuple[Region, range]:
        """Return the region of `fold` that a band goes into, and the inner range that it takes."""
        region = self.locate(fold, span)
        return region, span if self.axes[fold] is None else fold.enclose(region)

    def estimate_work(self, span: range) -> Work:
        """Return the arithmetic of all steps for the band `span`."""
        works = [each.span_work(*self.find_work(each, span)) for each in self.folds]
        fused = sum(
            each.cost * each.block_bytes(self.locate(each, span)) / each.dtype.itemsize
            for each in self.fused
        )
        flops = max(1, sum(each.flops for each in works))
        return Work(flops, (fused + sum(each.flops * each.slowness for each in works)) / flops)

    def lower(self, planner: Planner, sources: Sequence[Node], batch: int) -> Body:
        """Return the body over other `sources`, with steps for bands of up to `batch`."""
        new: dict[Node, Node] = {}
        for old, source in zip(self.sources, sources, strict=True):
            # Two sources can have been lowered to one node, and yet be cut differently.
            is_taken = source in new.values()
            new[old] = Transpose(source, tuple(range(source.ndim))) if is_taken else source
        for step in self.steps:
            op = step.rewire(new.__getitem__)
            if isinstance(op, Reshape):
                op = ReshapeView(op.operand, op.shape, 1)
            elif not isinstance(op, Fused):
                boxes = [extent(self.locate(x, range(batch))) for x in (step, step.inputs[0])]
                op = _make_fold(planner, op, *boxes)
            new[step] = op
        sources, steps, results = (
            tuple(map(new.__getitem__, each)) for each in (self.sources, self.steps, self.results)
        )
        return Body(sources, steps, results, {new[x]: axis for x, axis in self.axes.items()})

    @cached_property
    def _last_users(self) -> dict[Node, Node]:
        return {x: step for step in self.steps for x in step.inputs if x not in self.results}

    def advance(self, held: Held, span: range, states: Mapping[Fold, np.ndarray]) -> None:
        """Work through the band `span`. A total goes into `states`, and the rest into `held`."""
        for step in self.steps:
            region = self.locate(step, span)
            if isinstance(step, Fused):
                blocks = [_take(held, *need) for need in step.needs(region)]
                held[step] = region, step.apply(region, blocks, None)
                del blocks
            else:
                assert isinstance(step, Fold)
                self._advance_fold(step, held, span, states.get(step))
            # The next step then gets a buffer that is still in the cache.
            for each in step.inputs:
                if self._last_users.get(each) is step:
                    held.pop(each, None)

    def _advance_fold(self, fold: Fold, held: Held, span: range, state: np.ndarray | None) -> None:
        region, inner = self.find_work(fold, span)
        reader = _HeldReader(held, fold.span_reads(region, inner))
        if state is None:
            out = buffers.empty(extent(region), fold.dtype)
            fold.finish(fold.state_over(region, inner, reader, out), region, out)
            held[fold] = region, out
        elif adds_in_place(fold):
            fold.absorb(state, region, inner, reader)
        else:
            fold.merge(state, fold.state_over(region, inner, reader, None))


def adds_in_place(fold: Fold) -> bool:
    """Whether a band goes straight into a total. A sparse one touches only a few of its rows."""
    return isinstance(fold, ReductionFold) or (type(fold) is ProductTiles and fold.a.sparse)


@node
class _HeldBlock(Fused):
    """Stands for a block that the pass already holds, when a fold's own memory is measured."""

    shape: Shape
    dtype: np.dtype
    sparse: bool = False
    pattern: Pattern | None = None
    name = "held"

    def working_bytes(self, region: Region) -> int:
        return 0


def count_folding_bytes(fold: Fold) -> int:
    """Return what a fold allocates for a band, given the blocks of its operands."""
    if not getattr(fold, "symmetry", None):
        fold = fold.rewire(lambda x: _HeldBlock(x.shape, x.dtype, x.sparse, x.pattern))
    return fold.working_bytes() + (0 if adds_in_place(fold) else fold.state_bytes)


def _make_fold(planner: Planner, op: Node, tile: tuple[int, ...], piece: tuple[int, ...]) -> Fold:
    """Return the stage that would make `op` a `tile` at a time, from a `piece` of its operand."""
    if isinstance(op, MatMul):
        a, b, rule = op.a, op.b, op.rule
        kind = IntegerProductTiles if a.dtype.kind in "iu" and not rule.wraps else ProductTiles
        # The bands of a sparse matrix are its tiles, which no slab should cut.
        step = a.shape[1] if a.sparse or b.sparse else piece[1]
        if tile != op.shape and not (a.sparse or b.sparse):
            step = min(step, _DEEPEST_SLAB)
        mirrored = symmetry(a, b, rule) if tile == op.shape else None
        grid = Grid.regular(op.shape, tile)
        return kind(a, b, rule, grid, step, mirrored, planner.limits.sparse_kernel)
    reduction, (x,) = describe_reduction(op), op.inputs
    assert reduction is not None
    sizes = collapse(piece, reduction[1]), piece, band(piece, _REDUCED_AT_ONCE)
    sparse_kind = SparseSumTiles if is_sum(reduction[0]) else SparseReduceTiles
    return (sparse_kind if x.sparse else ReduceTiles)(x, *reduction, op.dtype, *sizes)


def _take(held: Held, target: Node, region: Region) -> Block:
    within, block = held[target]
    return (
        block if region == within else block[index(region, within)[: 2 if target.sparse else None]]
    )


class _HeldReader(Reader):
    """Streams `reads` to a fold from the blocks that the task holds."""

    def __init__(self, held: Held, reads: Reads) -> None:
        self._held = held
        self._reads: list[Any] = [each[:2] for each in list_streamed(reads)][::-1]

    def stream(self, reads: Reads) -> Reader:
        return _HeldReader(self._held, reads)

    def take(self, out: np.ndarray | None = None) -> Block:
        if not self._reads:
            raise StopIteration
        block = _take(self._held, *self._reads.pop())
        if out is not None:
            out[...] = block
        return block if out is None else out

    __next__ = take

    def regions(self) -> Iterator[Region]:
        while self._reads:
            yield self._reads[-1][1]
