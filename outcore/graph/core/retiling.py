"""Copying stored data once, when its chunks would make the stages fetch much that they do not use.

Ops choose their tiles without regard to this. The lowered graph is measured as a whole, since each
of many stages may waste only a little, and is then lowered again over the copies.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product

from outcore.base.regions import Grid, Region, Shape, band, extent, sample_boxes, whole
from outcore.base.units import KiB, MiB
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import Materialize, fused_behind
from outcore.graph.core.needs import choose_band, expand, is_banded
from outcore.graph.core.node import Leaf, Node, Read, Stage, node
from outcore.graph.core.reads import Bound, Pieces, Slabs
from outcore.graph.core.traffic import count_bytes, count_decodings, sample_tiles
from outcore.storage.formats.csr_rows import CsrRows
from outcore.storage.tiles.layout import Layout

_WRITING = 1.5  # Writing a byte costs as much as fetching and decoding this many.
# A copy costs this many passes. So no op makes more than four, even if the estimate is a bit low.
_MOST_WASTED_PASSES = 1 + _WRITING
_MOST_PASSES = 4
_MOST_FETCHED_REMOTELY = 1.5  # Reads from a server may fetch this many times what they use.
# A job that writes little may have little disk, so it makes no larger copy only to spare a server.
_SMALL_COPY_BYTES = 1024 * MiB
_NEGLIGIBLE_BYTES = 256 * KiB
_LEAST_SLAB_BYTES, _MOST_SLAB_BYTES = 8 * KiB, 64 * KiB
_FEW_ELEMENTS = 2**12
_SAMPLES = 4


@node
class Retile(Materialize):
    """A copy of stored data, in tiles that suit its chunks and slabs that suit its readers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = "retile"


@dataclass
class _Traffic:
    """What the stages take from one stored node. The first two are in bytes."""

    fetched: float = 0
    used: float = 0
    regions: set[Region] = field(default_factory=set)  # The stages rest on no more than these.
    pieces: dict[Stage, Shape] = field(default_factory=dict)  # These hold each reader's blocks.


def find_wasteful(planner: Planner, stages: Sequence[Stage]) -> dict[Node, Shape]:
    """Map each stored node that is worth a copy to the thinnest box in which it is read."""
    traffic: dict[Node, _Traffic] = defaultdict(_Traffic)
    for stage in stages:
        behind = {each for operand in stage.inputs for each in fused_behind(operand)}
        if watched := {each: traffic[each] for each in behind if _may_waste(planner, each)}:
            _measure(stage, watched)
    written = _count_written(stages) if traffic else 0
    return {
        stored: tuple(map(min, zip(stored.shape, *each.pieces.values(), strict=True)))
        for stored, each in traffic.items()
        if _is_wasteful(stored, each, written)
    }


def _may_waste(planner: Planner, each: Node) -> bool:
    if isinstance(each, Leaf) and isinstance(each.data, CsrRows):
        return True
    if each.sparse or each.pattern is not None or not each.size:
        return False
    size = each.size * each.dtype.itemsize
    if isinstance(each, Leaf):
        is_chunked = each.source.fetched_bytes(whole((1,) * each.ndim)) > each.dtype.itemsize
        return size > _NEGLIGIBLE_BYTES and (is_chunked or each.source.is_on_server)
    # A smaller stage is likely to stay in memory.
    is_large = isinstance(each, Stage) and size > planner.memory and not each.resident
    return is_large and not (each.layout.fields or each.is_packed)  # type: ignore[attr-defined]


def _measure(stage: Stage, watched: Mapping[Node, _Traffic]) -> None:
    def select(reads: Iterable[Read]) -> Iterator[tuple[_Traffic, Read]]:
        return ((watched[read.node], read) for read in expand(reads)[1] if read.node in watched)

    for traffic, read in select(Read(x, whole(x.shape)) for x in stage.inputs):
        traffic.regions.add(read.region)
    for read, box, is_exact in _sample_reads(stage):
        # Where values decide what is read, only a trial of the copy tells how much is used.
        for traffic, (stored, region, times) in select([read] if is_exact else []):
            traffic.used += times * stored.block_bytes(region)
        for traffic, piece in select(_sample_pieces(read, box)):
            traffic.fetched += count_bytes([piece])
            # Values pick rows, so slabs for such a read had better be short.
            shape = band(extent(piece.region), piece.node.size if is_exact else _FEW_ELEMENTS)
            traffic.pieces[stage] = tuple(map(max, shape, traffic.pieces.get(stage, shape)))


def count_moved_bytes(stages: Sequence[Stage]) -> float:
    """Estimate what the stages fetch, plus a charge for what they write."""
    reads = (read for stage in stages for read in _sample_reads(stage))
    pieces = (piece for read, box, _ in reads for piece in _sample_pieces(read, box))
    return count_bytes(expand(pieces)[1]) + _WRITING * _count_written(stages)


def _count_written(stages: Sequence[Stage]) -> int:
    return sum(stage.block_bytes(whole(stage.shape)) for stage in stages)


def _sample_reads(stage: Stage) -> Iterator[tuple[Read, Shape | None, bool]]:
    """Yield reads that stand for a stage's, each with its pieces' box and whether it is exact."""
    coords, scale = sample_tiles(stage, _SAMPLES)
    for declared in chain.from_iterable(map(stage.reads, coords)):
        reads = declared.list_reads(declared.span) if isinstance(declared, Slabs) else [declared]
        for x in reads:
            if isinstance(x, Bound):
                yield Read(x.node, x.likely or x.region, scale * x.times), x.box, False
            elif isinstance(x, Pieces):
                yield Read(x.node, x.region, scale), x.box, True
            elif isinstance(x, Read):
                yield Read(x.node, x.region, scale * x.times), None, True


def _sample_pieces(read: Read, box: Shape | None) -> Iterator[Read]:
    """Yield a few of the pieces in which a region is evaluated, each standing for many."""

    def sample(each: Read, box: Shape) -> list[Read]:
        parts, count = sample_boxes(each.region, box, _SAMPLES)
        return [Read(each.node, part, each.times * count / len(parts)) for part in parts]

    for piece in sample(read, box) if box and not read.node.sparse else [read]:
        is_cut = is_banded(piece.node, piece.region)
        yield from sample(piece, choose_band(piece.node, piece.region)) if is_cut else [piece]


def _is_wasteful(stored: Node, traffic: _Traffic, written: int) -> bool:
    # Only those tiles of a copy are made that something reads.
    regions = [Read(stored, region) for region in traffic.regions]
    size = min(count_bytes(regions), count_bytes([Read(stored, whole(stored.shape))]))
    if stored.sparse:  # An import costs more than a copy, but spares every check of a later pass.
        return traffic.fetched > _MOST_PASSES * size
    if traffic.fetched > max(size, traffic.used) + _MOST_WASTED_PASSES * size:
        return True
    is_remote = isinstance(stored, Leaf) and stored.source.is_on_server
    is_lavish = traffic.fetched > max(_MOST_FETCHED_REMOTELY * traffic.used, size + MiB)
    return is_remote and is_lavish and size <= max(_SMALL_COPY_BYTES, 4 * written)


def retile(planner: Planner, stored: Node, piece: Shape) -> Node:
    """Return a copy of `stored` that suits reads of `piece`, or else `stored` if none fits."""
    for tile in _propose_tiles(planner, stored, piece):
        if count_bytes([Read(stored, whole(tile))]) <= 1.25 * stored.block_bytes(whole(tile)):
            stage = _align_slabs(stored, tile, _choose_slab(tile, piece, stored.dtype.itemsize))
            if stage.peak <= planner.memory:
                return stage
    return stored


def _align_slabs(stored: Node, tile: Shape, slab: Shape) -> Retile:
    """A slab must divide its tile, so either the tile cuts through chunks or the slab changes."""

    def trim(units: Iterable[int]) -> Retile:
        sizes = zip(tile, units, stored.shape, strict=True)
        edges = [n if n == size or n < unit else n - n % unit for n, unit, size in sizes]
        return Retile(stored, Layout(Grid.regular(stored.shape, edges), stored.dtype, slab=slab))

    def count_harm(stage: Retile) -> float:
        misfit = sum(abs(math.log2(a / b)) for a, b in zip(stage.grain, slab, strict=True))
        return misfit + count_decodings(stored.shape, stored.grain, stage.layout.grid.tile)

    return min(trim(map(math.lcm, stored.grain, slab)), trim(slab), key=count_harm)


def _choose_slab(tile: Shape, piece: Shape, itemsize: int) -> Shape:
    """Return a box as even as `piece` allows, since readers may go along any axis of that."""
    slab = [1] * len(tile)
    for most, size in (tuple(map(min, tile, piece)), _MOST_SLAB_BYTES), (tile, _LEAST_SLAB_BYTES):
        while math.prod(slab) * itemsize < size:
            short = [
                axis
                for axis, n in enumerate(slab)
                if 2 * n <= most[axis] or n < most[axis] == tile[axis]
            ]
            if not short:
                break
            axis = min(reversed(short), key=slab.__getitem__)
            slab[axis] = min(2 * slab[axis], tile[axis])
    return tuple(slab)


def _propose_tiles(planner: Planner, stored: Node, piece: Shape) -> Iterator[Shape]:
    """Yield ever smaller tiles of whole chunks. `max_tile` does not apply to them."""
    shape, axes = stored.shape, tuple(range(stored.ndim))
    elements = planner.streaming_elements(stored.size, stored.dtype.itemsize)
    # A tile that is long where the reads are has large slabs, and each read opens few tiles.
    along_reads = tuple(sorted(axes, key=lambda axis: piece[axis] / shape[axis]))
    for halvings, order in product(range(elements.bit_length()), (along_reads, axes, axes[::-1])):
        sizes, grain = (tuple(each[axis] for axis in order) for each in (shape, stored.grain))
        tile = band(sizes, elements >> halvings, grain)
        yield tuple(tile[order.index(axis)] for axis in axes)
