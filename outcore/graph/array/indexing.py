"""Indexing with integers and slices, and its gradient."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.base.errors import InvalidIndexError, UnsupportedError
from outcore.base.regions import Grid, Region, Shape, band, ceil_div, extent
from outcore.graph.array.candidates import drop_futile
from outcore.graph.array.views import WORST_PART_LEVELS, Needs, unit_axes
from outcore.graph.core import cost
from outcore.graph.core.footprint import Selective
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.materialize import Materialize, materialize
from outcore.graph.core.node import Fused, Node, node
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class Slice(Fused):
    """The elements of `operand` at the positions `taken` along each axis."""

    operand: Node
    taken: tuple[range, ...]
    name = "slice"

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.sparse = extent(self.taken), x.dtype, x.sparse
        self.pattern = x.pattern and x.pattern.slice(*self.taken[-2:])
        self._spread = math.prod(abs(span.step) for span in self.taken if len(span) > 1)
        self.cost = cost.SIMPLE if self._spread > 1 else 0

    @property
    def grain(self) -> Shape:
        steps = (abs(span.step) for span in self.taken)
        return tuple(map(ceil_div, self.operand.grain, steps))

    @property
    def is_column_major(self) -> bool:
        return self.operand.is_column_major

    def _pick(self, region: Region) -> list[range]:
        return [span[part.start : part.stop] for span, part in zip(self.taken, region, strict=True)]

    def needs(self, region: Region) -> Needs:
        ends = [sorted((span[0], span[-1])) for span in self._pick(region)]
        return [(self.operand, tuple(range(low, high + 1) for low, high in ends))]

    def working_bytes(self, region: Region) -> int:
        return 2 * self.block_bytes(region) if self.sparse else 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if all(span.step == 1 for span in self.taken):
            return blocks[0]
        block = blocks[0][tuple(slice(None, None, span.step) for span in self.taken)]
        return block.sorted_indices() if self.sparse else block

    def lower(self, planner: Planner) -> Node:
        # A wide step reads far more than it yields. Storing the slice lets its tiles be small
        # enough for that, whatever size its readers ask for.
        if self._spread <= 16:
            return self
        try:
            return materialize(planner, self)
        except TaskTooLargeError:
            if self.sparse:
                raise
        grids = (Grid.regular(self.shape, band(self.shape, 2**n)) for n in reversed(range(10)))
        stages = (Materialize(self, Layout(grid, self.dtype)) for grid in grids)
        return planner.first_fitting(drop_futile(stages))

    def gradient(self, upstream: Node, position: int) -> Node:
        return Embed(upstream, self.taken, self.operand.shape)


@node
class Embed(Selective):
    """Zeros with `operand` at the places `taken`. This is the gradient of a slice."""

    operand: Node
    taken: tuple[range, ...]
    shape: Shape
    name = "embed"
    levels = WORST_PART_LEVELS
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    def _find_inside(self, region: Region) -> Region:
        spans = []
        for taken, part in zip(self.taken, region, strict=True):
            first, last = (part[0], part[-1]) if taken.step > 0 else (part[-1], part[0])
            start = max(0, ceil_div(first - taken.start, taken.step))
            spans.append(range(start, min(len(taken), (last - taken.start) // taken.step + 1)))
        return tuple(spans)

    def needs(self, region: Region) -> Needs:
        inside = self._find_inside(region)
        return [(self.operand, inside)] if all(inside) else []

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        result = np.zeros(extent(region), self.dtype)
        if blocks:
            spans = zip(self.taken, self._find_inside(region), region, strict=True)
            places = [np.array(taken[i.start : i.stop]) - part.start for taken, i, part in spans]
            result[np.ix_(*places)] = blocks[0]
        return result

    def gradient(self, upstream: Node, position: int) -> Node:
        return Slice(upstream, self.taken)


def getitem(x: Node, key: Any) -> Node:
    """Index `x` with integers, slices, None and an ellipsis, as NumPy does."""
    items = list(key) if isinstance(key, tuple) else [key]
    given = sum(item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if given > x.ndim or len(ellipses) > 1:
        raise InvalidIndexError(f"index {key!r} does not fit a tensor of shape {x.shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (x.ndim - given)
    taken: list[range] = []
    shape = []
    for item in items:
        if item is not None:
            taken.append(_parse_index(item, x.shape[len(taken)]))
        if item is None or isinstance(item, slice):
            shape.append(1 if item is None else len(taken[-1]))
    unchanged = all(span == range(size) for span, size in zip(taken, x.shape, strict=True))
    return unit_axes(x if unchanged else Slice(x, tuple(taken)), tuple(shape))


def _parse_index(item: Any, size: int) -> range:
    try:
        if isinstance(item, slice):
            span = range(size)[item]
            return span if len(span) > 1 else range(span[0], span[0] + 1) if span else range(0)
        if isinstance(item, bool | np.bool_):
            raise TypeError
        position = range(size)[operator.index(item)]
    except IndexError:
        raise InvalidIndexError(f"index {item} is outside an axis of size {size}") from None
    except (TypeError, ValueError):
        raise UnsupportedError(
            f"a tensor is indexed by integers, slices, None, ..., and arrays of integers or "
            f"booleans, not by {item!r}"
        ) from None
    return range(position, position + 1)
