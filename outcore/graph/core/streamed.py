"""Stages that are never stored: the task that reads a tile makes it, uses it and drops it.

A streamed stage keeps its grid, so every reader sees the same bits, as `x == x.max(1)` requires.
A task holds one tile of it at a time, which `Stage.peak` counts.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np

from outcore.base import buffers
from outcore.base.regions import (
    Coord,
    Region,
    Shape,
    band,
    boxes,
    extent,
    index,
    overlap,
    sample_boxes,
    volume,
    whole,
)
from outcore.base.traversal import ancestors
from outcore.graph.core.footprint import footprint
from outcore.graph.core.materialize import fused_behind
from outcore.graph.core.needs import choose_band, expand, is_banded, list_needs
from outcore.graph.core.node import Fused, Node, Read, SelfReading, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.traffic import count_bytes, sample_reads, sample_tiles
from outcore.storage.source import Block

# No grain is this large, so a multiple of it shows which axes follow those of a streamed tile.
_MARK = 2**64


class _CostedByElement(SelfReading):
    """Every element costs the same, and waits for all of each input. So planning is quick."""

    flops = weighted_flops = 0.0  # These are for one element, without those of its reads.

    def sample_reads(self, are_fetches: bool) -> list[Read]:
        """Return the reads of an average element: as they are fetched, or else as evaluated."""
        raise NotImplementedError

    @cached_property
    def all_flops(self) -> float:
        """The flops of the streamed stages for one element."""
        return self.flops + sum(map(count_streamed_flops, self.sample_reads(are_fetches=False)))

    @cached_property
    def _rates(self) -> tuple[float, list[Read]]:
        flops = expand(self.sample_reads(are_fetches=False))[0]
        fetched = defaultdict[Node, float](float)
        for read in expand(self.sample_reads(are_fetches=True))[1]:
            fetched[read.node] += _weigh(read)
        wholes = [Read(x, whole(x.shape)) for x in fused_behind(self) if not isinstance(x, Fused)]
        shares = [r._replace(times=fetched[r.node] / (_weigh(r) or 1)) for r in wholes]
        return self.weighted_flops + flops, [read for read in shares if read.node.size]

    def plan(self, region: Region) -> tuple[float, list[Read]]:
        (flops, reads), count = self._rates, volume(region)
        return flops * count, [Read(x, part, times * count) for x, part, times in reads]


def _weigh(read: Read) -> float:
    """Return the bytes that a read fetches. Cutting a sparse matrix is slow even in memory."""
    in_memory = read.node.block_bytes(read.region) * read.times if read.node.sparse else 0
    return count_bytes([read]) or in_memory


@node
class Streamed(_CostedByElement):
    """The values of `stage`, none of whose tiles reads another."""

    stage: Stage

    def __post_init__(self) -> None:
        stage = self.stage
        self.shape, self.dtype, self.name = stage.shape, stage.dtype, stage.name
        self.inputs, self.compiled = stage.inputs, stage.compiled
        coords = sample_tiles(stage)[0]
        works = list(map(stage.work, coords))
        self._sampled = max(1, sum(volume(stage.layout.grid.region(at)) for at in coords))
        self.flops = sum(work.flops for work in works) / self._sampled
        self.weighted_flops = sum(work.flops * work.slowness for work in works) / self._sampled

    @property
    def streamed(self) -> tuple[Streamed, ...]:
        return (self,)

    def rewire(self, replace: Callable[[Node], Node]) -> Self:
        stage = self.stage.rewire(replace)
        return self if stage is self.stage else type(self)(stage)

    def sample_reads(self, are_fetches: bool) -> list[Read]:
        # Pieces may fetch their operands many times, but each element is evaluated once.
        return [
            Read(x, region, (times if are_fetches or x.streamed else min(1, times)) / self._sampled)
            for x, region, times in sample_reads(self.stage)[0]
        ]

    def evaluate(self, region: Region, reader: Reader, out: np.ndarray | None) -> Block:
        for within, block in reader.held.get((self, "batch"), ()):
            if overlap(region, within) == region:
                return block[index(region, within)]
        grid = self.stage.layout.grid
        coords = list(itertools.product(*grid.touching(region)))
        if len(coords) == 1 and grid.region(coords[0]) == region:
            return self._hold_tile(coords[0], reader)
        # A view of a part would keep its whole tile alive.
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        for coord in coords:
            part = overlap(tile := grid.region(coord), region)
            out[index(part, region)] = self._hold_tile(coord, reader)[index(part, tile)]
        return out

    def _hold_tile(self, coord: Coord, reader: Reader) -> np.ndarray:
        if reader.held.get(self, (None,))[0] != coord:
            reader.held.pop(self, None)
            stage, region = self.stage, self.stage.layout.grid.region(coord)
            tile = buffers.empty(extent(region), self.dtype)
            if stage.pattern is not None and stage.pattern.misses(region):
                tile[...] = 0
            else:
                tile = stage.compute(coord, reader.stream(stage.reads(coord)), tile)
            reader.held[self] = coord, tile
        return reader.held[self][1]


@node
class InBatches(_CostedByElement):
    """An expression over streamed stages, evaluated one `batch` at a time.

    A batch matches their tiles, and is the grain, so that readers finish one tile before the next.
    What it takes of the tiles is made first. The rest then goes in bands that suit the cache.
    """

    operand: Node
    batch: Shape
    levels = 0

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.name = self.operand.shape, self.operand.dtype, "batches"

    @property
    def grain(self) -> Shape:
        return self.batch

    def list_parts(self, region: Region) -> Iterable[tuple[Node, Region]]:
        return ((self.operand, part) for part in boxes(region, self.batch))

    def sample_reads(self, are_fetches: bool) -> list[Read]:
        x, parts, reads = self.operand, sample_boxes(whole(self.shape), self.batch, 16)[0], []
        for part in parts:
            box = choose_band(x, part) if is_banded(x, part) else x.shape
            bands = sample_boxes(part, box, 4)[0]
            share = volume(part) / sum(map(volume, bands)) / sum(map(volume, parts))
            reads += [Read(x, each, share) for each in bands]
        return reads

    def working_bytes(self, region: Region) -> int:
        part = whole(tuple(map(min, extent(region), self.batch)))
        # A triangle may need nothing at the first corner, and both its halves on the diagonal.
        largest = sum(volume(part) * each.dtype.itemsize for each in self.streamed)
        made = max(largest, sum(x.block_bytes(at) for x, at in self._list_streamed(part)))
        return self.block_bytes(region) + made + footprint(self.operand, part, into=True)

    def _list_streamed(self, part: Region) -> list[tuple[Node, Region]]:
        return [need for need in list_needs(self.operand, part) if isinstance(need[0], Streamed)]

    def evaluate(self, region: Region, reader: Reader, out: np.ndarray | None) -> Block:
        parts = list(boxes(region, self.batch))
        if len(parts) == 1:
            return self._evaluate_batch(region, reader, out)
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        for part in parts:
            self._evaluate_batch(part, reader, out[index(part, region)])
        return out

    @cached_property
    def _chain(self) -> list[Any]:
        """A streamed node and the steps from it to the operand, if all can work in its tile."""
        chain: list[Any] = [self.operand]
        while isinstance(step := chain[-1], Fused) and step.works_in_place:
            large = {x for x in step.inputs if x.streamed or 16 * x.size > self.size}
            if len(large) != 1 or any(
                (x.shape, x.dtype) != (self.shape, self.dtype) for x in large
            ):
                break
            chain += large
        return chain[::-1] if len(chain) > 1 and isinstance(chain[-1], Streamed) else []

    def _overwrite_tile(self, part: Region, reader: Reader) -> Block:
        """Evaluate the chain in a tile of its own. A second buffer would leave the cache."""
        source, *steps = self._chain
        reader.held.pop(source, None)
        block = reader.read(source, part)
        reader.held.pop(source)
        for step in steps:
            blocks = [block if x.streamed else reader.read(x, at) for x, at in step.needs(part)]
            block = step.apply(part, blocks, block)
        return block

    def _evaluate_batch(self, part: Region, reader: Reader, out: np.ndarray | None) -> Block:
        if out is None and self._chain and (self._chain[0], "batch") not in reader.held:
            grid = self._chain[0].stage.layout.grid
            if grid.region(tuple(each[0] for each in grid.touching(part))) == part:
                return self._overwrite_tile(part, reader)
        made: dict[tuple[Node, str], list[tuple[Region, Block]]] = {}
        for each, region in self._list_streamed(part):
            made.setdefault((each, "batch"), []).append((region, reader.read(each, region)))
        reader.held.update(made)
        try:
            return reader.stream([Read(self.operand, part)]).take(out)
        finally:
            for key in made:
                reader.held.pop(key, None)


def count_streamed_flops(read: Read) -> float:
    """Return the flops of the streamed stages behind a read."""
    target, region, times = read
    needs = list_needs(target, region) if target.streamed and volume(region) else ()
    costed = ((each, part) for each, part in needs if isinstance(each, _CostedByElement))
    return times * sum(each.all_flops * volume(part) for each, part in costed)


def in_batches(target: Node) -> Node:
    """Return `target` with the grain of the tiles that it streams, unless it has that already."""
    if target.sparse or not target.size or not target.streamed or isinstance(target, InBatches):
        return target

    def list_inputs(each: Node) -> tuple[Node, ...]:
        return () if isinstance(each, SelfReading) or not each.streamed else each.inputs

    marked: dict[Node, Node] = {}
    tiles = []
    for each in ancestors([target], list_inputs):
        if isinstance(each, Streamed | InBatches):
            tiles.append(each.stage.layout.grid.tile if isinstance(each, Streamed) else each.batch)
            marked[each] = InBatches(each, tuple(_MARK * edge for edge in tiles[-1]))
        else:
            marked[each] = each.rewire(marked.__getitem__) if list_inputs(each) else each
    # A batch has a tile's edges where it follows one, and grows to its size along other axes.
    edges = list(zip(marked[target].grain, target.shape, strict=True))
    bounds = tuple(min(size, edge // _MARK or size) for edge, size in edges)
    grain = tuple(edge // _MARK or edge for edge, _ in edges)
    return InBatches(target, band(bounds, min(map(math.prod, tiles)), grain))
