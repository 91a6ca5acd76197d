"""The stage of a pass, and the nodes that take its results out of it.

A tile is a row of bytes for one part of the axis. It holds a state for each total, and the part's
elements of each other result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    extent,
    index,
    meet,
    round_up,
    shift,
    split,
    whole,
)
from outcore.graph.array.views import Needs
from outcore.graph.core.fold import Fold
from outcore.graph.core.footprint import heaviest_region, joint_footprint
from outcore.graph.core.node import Fused, Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads, Slabs
from outcore.graph.linalg.matmul.dense import ProductTiles
from outcore.graph.one_pass.body import Body, Held, count_folding_bytes
from outcore.graph.selection.sampling.views import SampledView
from outcore.kernels.stored_entries import LOOKUP_BYTES
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_BYTE = np.dtype("uint8")


@node
class PassTiles(Stage):
    """Each of the `parts` reads its `bands` in turn, and works through them a `batch` at a time."""

    sources: tuple[Node, ...]
    body: Body
    bands: Grid
    parts: Grid
    batch: int
    is_packed = True

    def __post_init__(self) -> None:
        body, self._height = self.body, self.parts.tile[0]
        self.name = "_".join(dict.fromkeys(each.name for each in body.folds))
        self.compiled = any(each.compiled for each in body.steps)
        self.estimated = any(each.estimated for each in body.folds)
        sizes = [round_up(self._count_bytes(each), 64) for each in body.results]
        *self._offsets, size = itertools.accumulate(sizes, initial=0)
        self.set_layout(Layout(Grid.regular((self.parts.counts[0], size), (1, size)), _BYTE))
        self._in_tile = [x for x in body.totals if type(x) is ProductTiles and x in body.results]
        self._cut = [each for each in body.sources if body.axes[each] is not None]
        self._whole = [each for each in body.sources if body.axes[each] is None]

    def _count_bytes(self, result: Any) -> int:
        if result in self.body.totals:
            return result.state_bytes
        return result.block_bytes(self.body.locate(result, range(self._height)))

    def extract(self, position: int) -> Node:
        """Return a node that has the values of one result."""
        result, offset = self.body.results[position], self._offsets[position]
        if (axis := self.body.axes[result]) is None:
            assert isinstance(result, Fold)
            return MergedStates(self, offset, _Arithmetic(result))
        return JoinedParts(self, offset, self.parts, axis, result.shape, result.dtype)

    def _list_bands(self, span: range) -> Iterator[range]:
        return (self.bands.span(0, at) for at in self.bands.touching((span,))[0])

    def _declare(self, span: range) -> Iterator[Read | Pieces]:
        for each in self._cut:
            box = extent(self.body.locate(each, range(self.bands.tile[0])))
            region = self.body.locate(each, span)
            yield Read(each, region) if each.sparse else Pieces(each, region, box)

    def reads(self, coord: Coord) -> Reads:
        bands = Slabs(self._declare, self.parts.span(0, coord[0]), self._list_bands)
        return [*(Read(each, whole(each.shape)) for each in self._whole), bands]

    def work(self, coord: Coord) -> Work:
        return self.body.estimate_work(self.parts.span(0, coord[0]))

    def working_bytes(self) -> int:
        body, shared = self.body, self.body.sources[0]
        read, batch = range(self.bands.tile[0]), range(self.batch)
        if shared.sparse:
            batch = heaviest_region(shared)[body.axes[shared] or 0]
        places = [(x, body.locate(x, batch if x.sparse else read)) for x in body.sources]
        steps = sum(each.working_bytes(body.locate(each, batch)) for each in body.fused)
        steps += sum(each.tile_bytes for each in body.folds if each not in body.totals)
        states = sum(each.state_bytes for each in body.totals if each not in self._in_tile)
        folding = max(map(count_folding_bytes, body.folds))
        if any(isinstance(each, SampledView) for each in body.fused):
            folding = max(folding, LOOKUP_BYTES * shared.pattern.most)  # type: ignore[union-attr]
        return joint_footprint(*places) + steps + states + folding

    def _start(self, total: Fold, out: np.ndarray) -> np.ndarray:
        """Return an empty state. That of a product lies in the tile from the start."""
        if total not in self._in_tile:
            return total.start(total.shape, None)
        offset = self._offsets[self.body.results.index(total)]
        return _view(out[0, offset:], (1, *total.shape), total.state_dtype)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        body, part = self.body, self.parts.span(0, coord[0])
        # The entries of a sparse band gather whole rows of what is held.
        order: Any = "C" if body.sources[0].sparse else "K"
        fixed: Held = {
            x: (whole(x.shape), np.asarray(next(reader), order=order)) for x in self._whole
        }
        out[...] = 0
        states = {each: self._start(each, out) for each in body.totals}
        for band in self._list_bands(part):
            read = fixed | {each: (body.locate(each, band), next(reader)) for each in self._cut}
            for batch in [band] if body.sources[0].sparse else split(band, self.batch):
                body.advance(held := dict(read), batch, states)
                for each, offset in zip(body.results, self._offsets, strict=True):
                    if each not in states:
                        rows = np.moveaxis(held[each][1], body.axes[each] or 0, 0)
                        start = offset + (batch.start - part.start) * rows[:1].nbytes
                        _view(out[0, start:], rows.shape, rows.dtype)[...] = rows
                del held
            del read
        for each, offset in zip(body.results, self._offsets, strict=True):
            if (state := states.get(each)) is not None:  # type: ignore[call-overload]
                _view(out[0, offset:], state.shape, state.dtype)[...] = state
        return out


def _view(packed: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    return packed[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class _Arithmetic:
    """Holds a fold whose methods are used, so that it does not count as an input."""

    fold: Fold


@node
class MergedStates(Stage):
    """A total, from the states that begin at `offset` in the tiles of a pass, in their order."""

    packed: Node
    offset: int
    arithmetic: _Arithmetic

    def __post_init__(self) -> None:
        fold = self.arithmetic.fold
        self.set_layout(fold.layout)
        self.name, self.compiled = fold.name, fold.compiled
        self._bytes = range(self.offset, self.offset + fold.state_bytes)

    def reads(self, coord: Coord) -> Reads:
        parts, size = self.packed.shape
        return [Pieces(self.packed, (range(parts), self._bytes), (1, size))]

    def working_bytes(self) -> int:
        return joint_footprint((self.packed, (range(1), self._bytes))) + 4 * len(self._bytes)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        fold = self.arithmetic.fold
        state = fold.start(self.shape, out)
        for _ in reader.regions():
            fold.merge(state, _view(next(reader)[0], state.shape, state.dtype))
        fold.finish(state, whole(self.shape), out)
        return out


@node
class JoinedParts(Fused):
    """A result that is cut along `axis`. Each part begins at `offset`, with that axis first."""

    packed: Node
    offset: int
    parts: Grid
    axis: int
    shape: Shape
    dtype: np.dtype
    name = "join"

    def __post_init__(self) -> None:
        self._across = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        self._row_bytes = math.prod(self._across) * self.dtype.itemsize

    @property
    def grain(self) -> Shape:
        rows = max(1, self.packed.grain[1] // self._row_bytes)
        return (*self._across[: self.axis], rows, *self._across[self.axis :])

    def needs(self, region: Region) -> Needs:
        span, needs = region[self.axis], []
        for at in self.parts.touching((span,))[0]:
            part = self.parts.span(0, at)
            rows = shift(meet(span, part), -part.start)
            own = range(rows.start * self._row_bytes, rows.stop * self._row_bytes)
            needs.append((self.packed, (range(at, at + 1), shift(own, self.offset))))
        return needs

    def working_bytes(self, region: Region) -> int:
        return len(region[self.axis]) * self._row_bytes

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        joined = np.concatenate(blocks, 1).view(self.dtype).reshape(-1, *self._across)
        within = [span if a == self.axis else range(self.shape[a]) for a, span in enumerate(region)]
        return np.moveaxis(joined, 0, self.axis)[index(region, tuple(within))]
